"""Times whole third-party models, stock and accelerated: python scripts/measure_models.py [NAME ...]

"Mimi" has its real weights, which it downloads. The others have random ones, and are those that `accelerate` must not
slow down. Demucs and HTDemucs need the `demucs` package.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from scipy.signal import resample_poly

import workbench as wb
from workbench.bench.report import duration, machine_name, relative_error
from workbench.bench.runner import warm_up_fully
from workbench.kernels._common.torch_internals import tensors_in

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SOURCES = ["drums", "bass", "other", "vocals"]


def show(title: str, calls: dict[str, Callable[[], object]], check: str) -> None:
    for _ in range(3):  # the first calls trace, compile and capture
        for call in calls.values():
            call()
    warm_up_fully(DEVICE, calls["workbench"])
    timings = wb.bench.measure(calls, DEVICE, seconds=1 if DEVICE.type == "cuda" else 10)
    times = ", ".join(f"{name} {duration(timing['median'])}" for name, timing in timings.items())
    print(f"{title}: {times}; {timings['stock']['median'] / timings['workbench']['median']:.2f} ×; {check}", flush=True)


def mimi() -> None:
    load = importlib.import_module("transformers").MimiModel.from_pretrained
    stock, fast = (load("kyutai/mimi").to(DEVICE) for _ in range(2))
    wb.accelerate(fast)
    speech = torch.from_numpy(resample_poly(wb.bench.speech(10)[0], 3, 2)).to(DEVICE, torch.float32)[None, None]
    codes = stock.encode(speech).audio_codes
    different = int((fast.encode(speech).audio_codes != codes).sum())
    error = relative_error(fast.decode(codes).audio_values, stock.decode(codes).audio_values)
    checks = {"encode": f"{different} of {codes.numel()} codes differ", "decode": f"it differs by {error} of its norm"}
    for method, x in (("encode", speech), ("decode", codes)):
        functions = {"stock": getattr(stock, method), "torch.compile": torch.compile(getattr(stock, method))}
        functions["workbench"] = getattr(fast, method)
        show(f"Mimi, {method} 10 s", {name: functools.partial(f, x) for name, f in functions.items()}, checks[method])


def build(name: str) -> tuple[Any, Callable[[int, float], tuple[int, ...]]]:
    """Return the model, and a function that gives its input's shape for a number of clips and of seconds."""
    torch.manual_seed(0)
    if name == "wav2vec2":
        transformers = importlib.import_module("transformers")
        return transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()), lambda clips, s: (clips, round(16000 * s))
    options = {"use_train_segment": False} if name == "HTDemucs" else {}
    model = getattr(importlib.import_module(f"demucs.{name.lower()}"), name)(SOURCES, **options)
    return model, lambda clips, seconds: (clips, 2, round(44100 * seconds))


def other(name: str) -> None:
    dtype = torch.bfloat16 if DEVICE.type == "cuda" and name != "HTDemucs" else torch.float32  # for its STFT
    (stock, shape), (fast, _) = build(name), build(name)
    for model in (stock, fast):
        model.eval().to(DEVICE, dtype)
    wb.accelerate(fast)
    for clips, seconds in [(1, 0.35), (1, 10), (16, 10)] if DEVICE.type == "cuda" else [(1, 0.35), (1, 3)]:
        x = torch.randn(shape(clips, seconds)).to(DEVICE, dtype)
        error = relative_error(*(tensors_in(model(x))[0].float() for model in (fast, stock)))
        calls: Any = {"stock": functools.partial(stock, x), "workbench": functools.partial(fast, x)}
        show(f"{name}, {clips} × {seconds} s", calls, f"it differs by {error} of its norm")


if __name__ == "__main__":
    print(machine_name(DEVICE), torch.__version__)
    with torch.no_grad():
        for name in sys.argv[1:] or ["Mimi", "wav2vec2", "Demucs", "HTDemucs"]:
            mimi() if name == "Mimi" else other(name)
