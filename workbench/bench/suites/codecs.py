"""`workbench bench codecs`: other people's vocoders and codecs, accelerated, against eager and `torch.compile`."""

import contextlib
import functools
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from ...graph.generators import PrivateDraws
from ...kernels._common.torch_internals import dynamo, map_tensors, tensors_in
from ...models import accelerate
from .. import codecs, report
from ..baselines import working_baselines
from ..codecs import Codec, Inputs
from ..report import Case, WrongResult, new_case, relative_error
from ..roofline import compute_floor, count_flops
from ..timing import measure, run_in_subprocess, summary, wall_times

ON_A_CPU = ("Kokoro", "DAC decode", "SNAC")
_FLOAT32_ONLY = ("Kokoro", "HiFT")  # their STFT has no bfloat16
Contender = Callable[[Inputs], Tensor]


class _InFloat64(torch.overrides.TorchFunctionMode):
    """Lets a float64 model draw the noise that it would in `dtype`, and widens the float32 tensors that it is given.

    A phase jumps by 2π where rounding moves it past π, which would swamp every other error. So it gets the `angles`
    that the narrow model computed. With `dtype=None`, the mode only records those.
    """

    def __init__(self, dtype: torch.dtype | None, angles: list[Tensor]) -> None:
        super().__init__()
        self.dtype, self.angles = dtype, angles

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if self.dtype is None:
            result = func(*args, **kwargs)
            self.angles += [result] * (name == "angle")
            return result
        if name == "angle":
            return self.angles.pop(0).double()
        if name.startswith("randn") and kwargs.get("dtype", getattr(args[0], "dtype", None)) == torch.float64:
            return func(*args, **kwargs | {"dtype": self.dtype}).double()
        if name in ("stft", "istft", "linear", "conv1d", "conv_transpose1d", "instance_norm"):
            args, kwargs = map_tensors(lambda x: x.double() if x.dtype == torch.float32 else x, (args, kwargs))
        return func(*args, **kwargs)


def _cast(inputs: Inputs, device: torch.device, dtype: torch.dtype) -> Inputs:
    return map_tensors(lambda x: x.to(device, dtype if x.is_floating_point() else None), inputs)


def inputs_for(codec: Codec, frames: int, device: torch.device, dtype: torch.dtype) -> Inputs:
    with PrivateDraws(frames):
        return _cast(codec.inputs(frames), device, dtype)


def _seeded(function: Contender, inputs: Inputs) -> Tensor:
    with PrivateDraws():
        return function(inputs)


def errors_against_float64(codec: Codec, contenders: dict[str, Contender], inputs: Inputs) -> dict[str, float]:
    """Raises WrongResult if one is more than 1.5 times as far from float64 as "eager" is."""
    weight, angles = next(codec.model.parameters()), list[Tensor]()
    wide = functools.partial(codec.run, codec.copy().double())
    with _InFloat64(None, angles):
        _seeded(contenders["eager"], inputs)
    # Up to its first layer the model stays in float32, where a sine source's phase drifts alike for every contender.
    with _InFloat64(weight.dtype, angles):
        exact = _seeded(wide, _cast(inputs, weight.device, torch.float32))
    errors = {name: relative_error(_seeded(each, inputs), exact) for name, each in contenders.items()}
    if not all(error <= 1.5 * errors["eager"] for error in errors.values()):
        raise WrongResult(f"the accelerated model is further from float64 than the stock one: {errors}")
    return errors


def _accelerated(codec: Codec, frozen: bool) -> Contender:
    accelerate(model := codec.copy(), frozen=frozen)
    return functools.partial(codec.run, model)


def _compiled(codec: Codec, device: torch.device, dynamic: bool) -> Contender:
    dynamo().reset()
    mode = "reduce-overhead" if device.type == "cuda" and not dynamic else None
    function = torch.compile(getattr(codec.copy(), codec.method), mode=mode, dynamic=dynamic)

    def call(inputs: Inputs) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return function(**inputs)

    return call


@torch.no_grad()
def cases(name: str, device: torch.device, dtype: torch.dtype, *, quick: bool = False) -> Iterator[Case]:
    """One model: 10 s, 0.35 s, and on a GPU a new length on every call."""
    codec, on_gpu = codecs.build(name, small=quick), device.type == "cuda"
    codec.model.to(device, dtype)
    ours: dict[str, Contender] = {"eager": functools.partial(codec.run, codec.model)}
    ours |= {"workbench": _accelerated(codec, frozen=False), "frozen": _accelerated(codec, frozen=True)}

    def inputs(seconds: float) -> Inputs:
        return inputs_for(codec, max(2, round(seconds * codec.frame_rate)), device, dtype)

    def with_peer(example: Inputs, dynamic: bool) -> tuple[dict[str, Contender], dict[str, str]]:
        makers = {} if quick else {"torch.compile": functools.partial(_compiled, codec, device, dynamic)}
        peer, left_out = working_baselines(makers, example)
        return {"eager": ours["eager"], **peer, **ours}, left_out

    def case(title: str, example: Inputs, timings: dict[str, Any], left_out: dict[str, str]) -> Case:
        timings["arithmetic"] = summary([compute_floor(count_flops(lambda: ours["eager"](example)), device)])
        shape = list(tensors_in(example)[0].shape)
        return new_case(title, next(codec.model.parameters()), timings, errors, left_out=left_out, shape=shape)

    errors = errors_against_float64(codec, ours, inputs(1))
    for seconds in [0.35] if quick else [10, 0.35]:
        contenders, left_out = with_peer(example := inputs(seconds), dynamic=False)
        calls = {key: functools.partial(each, example) for key, each in contenders.items()}
        yield case(f"{name}, {seconds} s", example, measure(calls, device, seconds=0.1 if quick else 1), left_out)
    if on_gpu and not quick:
        contenders, left_out = with_peer(inputs(5), dynamic=True)
        lengths = range(round(6 * codec.frame_rate), round(10 * codec.frame_rate))
        drawn = [inputs_for(codec, frames, device, dtype) for frames in random.Random(0).sample(lengths, 25)]
        examples = drawn[:9]
        for other in drawn[9:]:  # each bucket of lengths is captured once, as in a server's first calls
            ours["workbench"](other), ours["frozen"](other)
        times: dict[str, list[float]] = {key: [] for key in [*contenders, "length repeated"]}
        for example in examples:
            for key, each in contenders.items():
                if key != "torch.compile":
                    times[key] += wall_times(functools.partial(each, example), device, 1)
                else:  # a length at which it would compile again, for half a minute, is not counted against it
                    with contextlib.suppress(RuntimeError), torch.compiler.set_stance("fail_on_recompile"):
                        times[key] += wall_times(functools.partial(each, example), device, 1)
            times["length repeated"].append(wall_times(functools.partial(ours["workbench"], example), device, 4)[-1])
        if len(times.get("torch.compile", examples)) < 3:
            left_out["torch.compile"] = "it compiles again for most lengths"
        timings = {key: summary(samples) for key, samples in times.items() if key not in left_out}
        yield case(f"{name}, a new length on every call, about", inputs(8), timings, left_out)


@torch.no_grad()
def first_call(name: str, device_name: str, type_name: str) -> float:
    """Seconds for `accelerate` and a call on 1 s of audio. It is run in a process of its own."""
    device, dtype, codec = torch.device(device_name), getattr(torch, type_name), codecs.build(name)
    codec.model.to(device, dtype)
    inputs, began = inputs_for(codec, round(codec.frame_rate), device, dtype), time.perf_counter()
    accelerate(codec.model)
    codec.run(codec.model, inputs).cpu()
    return time.perf_counter() - began


def suite(device: torch.device, *, sweep: bool, quick: bool) -> Iterator[Case]:
    on_gpu, ran = device.type == "cuda", False
    for name in ["SNAC"] if quick else codecs.BUILDERS if on_gpu else ON_A_CPU:
        dtype = torch.bfloat16 if on_gpu and name not in _FLOAT32_ONLY else torch.float32
        try:
            codecs.build(name, small=True)
        except ImportError as error:
            runtime.warn_once(f"{name} is left out: {error}")
            continue
        yield from cases(name, device, dtype, quick=quick)
        ran = True
        if name == "DAC decode":
            with tempfile.TemporaryDirectory() as empty:
                caches = {"TRITON_CACHE_DIR": empty, "NUMBA_CACHE_DIR": empty}
                for state in ("empty", "warm"):
                    seconds = run_in_subprocess(first_call, name, str(device), report.type_name(dtype), **caches)
                    yield report.single_time(f"{name}, first call", f"with {state} compile caches", [seconds])
    if not ran:
        raise OSError("this benchmark takes its models from transformers, diffusers, snac, kokoro and chatterbox-tts")
