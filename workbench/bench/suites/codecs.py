"""`workbench bench codecs`: other people's vocoders and codecs, accelerated, against eager and `torch.compile`."""

import contextlib
import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from ...graph import inductor
from ...graph.generators import PrivateDraws
from ...kernels._common.torch_internals import dynamo, map_tensors, tensors_in
from ...models import accelerate
from .. import codecs
from ..codecs import Codec, Inputs
from ..roofline import compute_floor, count_flops
from ..runner import Comparison, Options, Suite, checked_errors, first_calls, single_time, warm_up_fully

_FLOAT32_ONLY = ("Kokoro", "HiFT", "Vocos")  # their STFT has no bfloat16
# torch 2.11 cannot compile through `@torch.inference_mode()`, and every operator fails after it has tried.
# So the peer compiles these classes' methods without the decorator.
_DECORATED_WITH_INFERENCE_MODE = ("Vocos", "HiFTGenerator")
Contender = Callable[[Inputs], Tensor]


class _InFloat64(torch.overrides.TorchFunctionMode):
    """Makes a float64 model draw the same noise as it would in `dtype`, and casts its float32 operands to float64.

    A phase jumps by 2π where rounding moves it past π, which would swamp every other error. So `angle` returns the
    `angles` that the lower-precision model computed. With `dtype=None`, the mode only records those angles.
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


def inputs_for(codec: Codec, frames: int, device: torch.device, dtype: torch.dtype, clips: int = 1) -> Inputs:
    with PrivateDraws(frames):
        return _cast(codec.inputs(clips, frames), device, dtype)


def _seeded(function: Contender, inputs: Inputs) -> Tensor:
    with PrivateDraws():
        return function(inputs)


def errors_against_float64(codec: Codec, contenders: dict[str, Contender], inputs: Inputs) -> dict[str, float]:
    """Return each contender's error against float64. Raises WrongResult if one is over 1.5 times eager's error."""
    weight, angles = next(codec.model.parameters()), list[Tensor]()
    wide = functools.partial(codec.run, codec.copy().double())
    with _InFloat64(None, angles):
        _seeded(contenders["eager"], inputs)
    # The input stays float32 up to the first layer, so that a sine source's phase drifts as it does in the contenders.
    with _InFloat64(weight.dtype, angles):
        exact = _seeded(wide, _cast(inputs, weight.device, torch.float32))
    results = {name: _seeded(each, inputs) for name, each in {"eager": contenders["eager"], **contenders}.items()}
    return checked_errors("the accelerated model", results, exact, slack=0)


def _accelerated(codec: Codec, frozen: bool) -> Contender:
    accelerate(model := codec.copy(), frozen=frozen)
    return functools.partial(codec.run, model)


def _compiled(codec: Codec, device: torch.device, dynamic: bool) -> Contender:
    dynamo().reset()
    mode = "reduce-overhead" if device.type == "cuda" and not dynamic else None
    method = getattr(model := codec.copy(), codec.method)
    if type(model).__name__ in _DECORATED_WITH_INFERENCE_MODE:
        method = MethodType(method.__wrapped__, model)
    if type(model).__name__ == "HiFTGenerator":  # torch 2.11 fails to generate CUDA code for its sine source
        model.get_submodule("m_source").forward = torch.compiler.disable(model.get_submodule("m_source").forward)
        for layer in model.get_submodule("source_downs").children():  # NumPy's integers would break its graph
            vars(layer).update({key: (int(getattr(layer, key)[0]),) for key in ("stride", "padding")})
    function = torch.compile(method, mode=mode, dynamic=dynamic)

    def call(inputs: Inputs) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return function(**inputs)

    return call


def _dtype_for(name: str, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" and name not in _FLOAT32_ONLY else torch.float32


def _time_new_lengths(
    comparison: Comparison,
    contenders: dict[str, Contender],
    frames: Callable[[float], int],
    inputs: Callable[[int], Inputs],
) -> None:
    """Time one call of each contender on each of nine lengths. Also time ours on 8 s, once that has often come."""
    # The timed lengths are evenly spread, so that their median is the repeated length, plus one frame.
    lengths, shuffled = [frames(6.2 + 0.45 * step) + 1 for step in range(9)], random.Random(0)
    shuffled.shuffle(lengths)
    others = shuffled.sample([n for n in range(frames(6), frames(10)) if n not in (*lengths, frames(8))], 35)
    examples, before_compiling, after_compiling = (
        list(map(inputs, each)) for each in (lengths, others[:24] * 2, others[24:])
    )
    ours = [contenders["workbench"], contenders["frozen"]]
    for warm_up in (before_compiling, after_compiling):  # as a server's first calls do, these set up each bucket
        for contender, example in itertools.product(ours, warm_up):
            contender(example)
        inductor.wait()
    warm_up_fully(comparison.device, repeated := functools.partial(ours[0], inputs(frames(8))))
    comparison.timings = {name: [] for name in contenders}
    for example in examples:
        comparison.time_calls("eager", functools.partial(contenders["eager"], example))
        # Skip a length at which torch.compile would recompile, which takes half a minute.
        if peer := contenders.get("torch.compile"):
            with contextlib.suppress(RuntimeError), torch.compiler.set_stance("fail_on_recompile"):
                comparison.time_calls("torch.compile", functools.partial(peer, example))
    for example in examples:  # apart from eager, whose long calls would leave cold caches to whichever came next
        for name in ("workbench", "frozen"):
            comparison.time_calls(name, functools.partial(contenders[name], example))
        comparison.time_calls("length repeated", repeated)
    if "torch.compile" in contenders and len(comparison.timings["torch.compile"]) < 3:
        comparison.left_out["torch.compile"] = "it compiles again for most lengths"


@torch.no_grad()
def _codec(options: Options, name: str, cases: list[tuple[int, float | None]]) -> Iterator[Comparison]:
    """Yield each case: a number of clips, and their seconds, or None for a new length of 6 to 10 s on every call."""
    device, dtype = options.device, _dtype_for(name, options.device)
    codec = codecs.build(name, small=options.quick)
    weight = next(codec.model.to(device, dtype).parameters())
    eager = functools.partial(codec.run, codec.model)
    ours = {"workbench": _accelerated(codec, frozen=False), "frozen": _accelerated(codec, frozen=True)}

    def inputs(seconds: float, clips: int = 1) -> Inputs:
        return inputs_for(codec, codec.frames(seconds), device, dtype, clips)

    warm_up_fully(device, *[functools.partial(each, inputs(1)) for each in ours.values()])
    errors = errors_against_float64(codec, {"eager": eager, **ours}, inputs(1))
    for clips, seconds in cases:
        audio = f"{clips} × {seconds} s" if clips > 1 else f"{seconds} s"
        title = f"{name}, {audio}" if seconds else f"{name}, a new length on every call, about"
        example = inputs(seconds or 8, clips)
        comparison = Comparison(title, weight, shape=list(tensors_in(example)[0].shape))
        comparison.errors = errors
        makers = {} if options.quick else {"torch.compile": functools.partial(_compiled, codec, device, not seconds)}
        with codecs.importable():
            peers = comparison.build_peers(makers, example if seconds else inputs(5))
        contenders = {"eager": eager, **peers, **ours}
        if seconds:
            calls = {key: functools.partial(contender, example) for key, contender in contenders.items()}
            warm_up_fully(device, calls["workbench"], calls["frozen"])
            comparison.time(calls, options.seconds)
        else:
            _time_new_lengths(comparison, contenders, codec.frames, lambda n: inputs_for(codec, n, device, dtype))
        comparison.timings["arithmetic"] = [compute_floor(count_flops(functools.partial(eager, example)), device)]
        yield comparison


@torch.no_grad()
def first_call(name: str, device_name: str) -> float:
    """Return the seconds that `accelerate` and a call on 1 s of audio take. It is run in a process of its own."""
    device, codec = torch.device(device_name), codecs.build(name)
    codec.model.to(device, dtype := _dtype_for(name, device))
    inputs, began = inputs_for(codec, codec.frames(1), device, dtype), time.perf_counter()
    accelerate(codec.model)
    codec.run(codec.model, inputs).cpu()
    return time.perf_counter() - began


def _first_calls(options: Options, name: str) -> Iterator[Comparison]:
    codecs.build(name, small=True)  # so that a missing package leaves this row out, and does not fail in the child
    times = first_calls(first_call, name, str(options.device), count=2)
    for state, seconds in zip(("empty", "warm"), times, strict=True):
        yield single_time(options, f"{name}, first call", f"with {state} compile caches", [seconds])


_LONG, _SHORT, _BATCH, _NEW_LENGTHS = (1, 10), (1, 0.35), (16, 10), (1, None)
SUITE = Suite(
    quick=[(_codec, "SNAC", [_SHORT, _NEW_LENGTHS])],
    cpu=[*((_codec, name, [_LONG, _SHORT]) for name in ("Kokoro", "DAC decode", "SNAC")), (_first_calls, "DAC decode")],
    cuda=[
        *((_codec, name, [_LONG, _SHORT, _BATCH, _NEW_LENGTHS]) for name in codecs.BUILDERS),
        *((_codec, name, [_LONG, _SHORT, _BATCH]) for name in codecs.UNTUNED),
        (_first_calls, "DAC decode"),
    ],
)
