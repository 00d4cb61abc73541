"""The benchmark of Whisper's decoding, with random weights at the real sizes.

Whisper is imported late, as the other benchmarks do without it.
"""

import copy
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from ...models import accelerate
from .. import report
from ..baselines import compiled_whisper
from ..kernel_benchmark import WrongResult, type_name
from ..timing import in_a_new_process, measure, peak_bytes, summary
from . import linear

SIZES = {  # mel bands, width, heads, encoder layers, decoder layers, tokens
    "large-v3": (128, 1280, 20, 32, 32, 51866),
    "turbo": (128, 1280, 20, 32, 4, 51866),
    "base": (80, 512, 8, 6, 6, 51865),
    "tiny": (80, 384, 6, 4, 4, 51865),
    "quick": (80, 64, 1, 1, 2, 51865),
}
_END = 50257


def random_whisper(size: str, device: torch.device) -> tuple[Any, Tensor]:
    """In float32, as `whisper.load_model` gives it; and a spectrogram."""
    import whisper

    bands, width, heads, encoder, decoder, tokens = SIZES[size]
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        sizes = bands, 1500, width, heads, encoder, tokens, 448, width, heads, decoder
        model = whisper.Whisper(whisper.ModelDimensions(*sizes)).to(device).requires_grad_(False)
        model.decoder.token_embedding.weight.normal_(0, 0.05)
        model.decoder.positional_embedding.normal_(0, 0.05)
        return model, torch.randn(1, bands, 3000)


def _options(device: torch.device, tokens: int, beams: int | None = None) -> Any:
    """The end is suppressed, so that every contender makes all of the tokens."""
    from whisper import decoding

    choices = {"language": "en", "suppress_tokens": [-1, _END], "fp16": device.type == "cuda"}
    return decoding.DecodingOptions(sample_len=tokens, beam_size=beams, **choices)


def _twin(model: Any) -> Any:
    """Other modules, over the same weights."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _error(model: Any, mel: Tensor, options: Any, result: Any) -> float:
    """Have the stock model read a result's tokens in float32. Gives how far off its mean log-probability is."""
    from whisper import decoding

    task = decoding.DecodingTask(model, options)
    tokens = torch.tensor([[*task.initial_tokens, *result.tokens]], device=mel.device)
    logits, total, regret = model(mel, tokens), 0.0, 0.0
    for place in range(task.sample_begin, tokens.shape[1]):
        for rule in task.logit_filters:
            rule.apply(logits[:, place - 1], tokens[:, :place])
        chances = logits[0, place - 1].log_softmax(-1)
        total += (chosen := float(chances[tokens[0, place]]))
        regret = max(regret, 0 if options.beam_size else float(chances.max()) - chosen)
    error = abs(total / (len(result.tokens) + 1) - result.avg_logprob)
    if len(result.tokens) != options.sample_len or not (error < 0.01 and regret < 0.05):
        raise WrongResult(
            f"decoding is off by {error:.2g}, or took a token {regret:.2g} below the best, so it was not timed"
        )
    return float(f"{error:.2g}")


def _size(module: Any, *but_not: str) -> int:
    return sum(p.numel() for name, p in module.named_parameters() if not any(part in name for part in but_not))


def _case(name: str, mel: Tensor, timings: dict[str, Any], values: int, **more: Any) -> dict[str, Any]:
    """`values` is how many numbers must be read."""
    dtype = torch.float16 if mel.is_cuda else torch.float32
    backend = "triton" if mel.is_cuda and not runtime.why_no_kernel(mel.device, dtype) else "torch"
    timings = timings | {"floor": linear.floor(values * dtype.itemsize, mel.device)}
    head = {"name": name, "shape": list(mel.shape), "dtype": type_name(dtype), "backend": backend}
    return {**head, "timings": timings, "errors": {}, "left_out": {}, **more}


def _decoding(
    size: str,
    model: Any,
    mel: Tensor,
    tokens: int,
    beams: int | None = None,
    *,
    by_stages: bool = False,
    peer: bool = False,
) -> dict[str, Any]:
    from ...models.whisper import fast_path
    from .decode_stages import stages

    options, dims, more = _options(mel.device, tokens, beams), model.dims, dict[str, Any]()
    accelerate(fast := _twin(model))
    functions = {"Whisper": lambda: model.decode(mel, options), "workbench": lambda: fast.decode(mel, options)}
    if mel.is_cuda:
        more["peak_bytes"] = {name: 4 * _size(model) + peak_bytes(call, mel.device) for name, call in functions.items()}
        more["peak_bytes"]["allowed"] = (
            more["peak_bytes"]["Whisper"] + 2 * _size(model) + fast_path.kept(fast).engine.memory.nbytes
        )
    ours = stages(model, fast, mel, options) if by_stages else {}
    ours["workbench"] = functions.pop("workbench")
    more["errors"] = {name: _error(model, mel, options, call()[0]) for name, call in ours.items()}
    if peer:
        try:
            functions["transformers"] = compiled_whisper(dims, mel, tokens)
        except Exception as error:  # a peer that is missing or broken does not stop the others
            more["left_out"] = {"transformers": runtime.describe(error)}
    a_step = (
        _size(model.decoder, "cross_attn.key", "cross_attn.value") + 2 * dims.n_text_layer * 1500 * dims.n_text_state
    )
    name = f"{size}, {tokens} tokens, {f'beam of {beams}' if beams else 'greedy'}"
    return _case(
        name, mel, measure(functions | ours, mel.device, seconds=1), _size(model.encoder) + tokens * a_step, **more
    )


def _encoding(size: str, model: Any, mel: Tensor) -> dict[str, Any]:
    accelerate(fast := _twin(model))
    exact, half = model.encoder(mel), mel.half()
    functions = {"Whisper": lambda: model.encoder(half), "workbench": lambda: fast.encoder(half)}
    errors = {name: float(f"{(call() - exact).norm() / exact.norm():.2g}") for name, call in functions.items()}
    if not errors["workbench"] <= 1.5 * errors["Whisper"]:
        raise WrongResult(f"the encoder is off by {errors['workbench']} of float32's norm, so it was not timed")
    return _case(
        f"{size}, encoder", mel, measure(functions, mel.device, seconds=1), _size(model.encoder), errors=errors
    )


def compare_decoding(
    size: str = "base", *, tokens: int = 100, device: torch.device | str | None = None
) -> dict[str, Any]:
    """Greedy decoding by a Whisper with random weights, stock and accelerated; on a GPU, with the steps between."""
    if size not in SIZES or not 1 <= tokens <= 400:
        raise ValueError(f"size must be one of {list(SIZES)} and tokens from 1 to 400, got {size!r} and {tokens!r}")
    device = runtime.default_device() if device is None else torch.device(device)
    return _decoding(size, *random_whisper(size, device), tokens, by_stages=device.type == "cuda")


def first_call(size: str) -> float:
    model, mel = random_whisper(size, torch.device("cuda"))
    torch.cuda.synchronize()
    began = time.perf_counter()
    accelerate(model)
    model.decode(mel, _options(mel.device, 100))
    return time.perf_counter() - began


def suite(device: torch.device, *, sweep: bool, quick: bool) -> Iterator[dict[str, Any]]:
    """The cases of `workbench bench decode`, one at a time."""
    on_gpu, tokens = device.type == "cuda", 5 if quick else 100
    if on_gpu and not runtime.why_no_kernel(device, torch.float16):
        for shape in ((96, 64),) if quick else linear.SHAPES:
            yield linear.case(*shape, device, sweep=sweep)
    first, *others = ["quick"] if quick else ["large-v3", "turbo"] if on_gpu else ["base"]
    model, mel = random_whisper(first, device)
    yield _decoding(first, model, mel, tokens, by_stages=on_gpu, peer=on_gpu)
    yield _decoding(first, model, mel, tokens, 5)
    if on_gpu:
        yield _encoding(first, model, mel)
    del model
    for size in others:
        yield _decoding(size, *random_whisper(size, device), tokens)
    if on_gpu:
        with tempfile.TemporaryDirectory() as empty:
            seconds = in_a_new_process(first_call, first, TRITON_CACHE_DIR=empty)
        yield {
            "name": f"{first}, first call",
            "work": "with an empty compile cache",
            "timings": {"workbench": summary([seconds])},
        }


def table(case: dict[str, Any]) -> str:
    if "work" in case:
        return report.line(case)
    lines = [report.table(case)]
    if peaks := case.get("peak_bytes"):
        lines.append("  peak memory: " + ", ".join(f"{name} {size / 2**30:.2f} GiB" for name, size in peaks.items()))
    if curves := case.get("curves"):
        lines.append(f"  faster than the library up to {linear.crossover(case['library'], curves[0]['medians'])} rows")
    return "\n".join(lines)
