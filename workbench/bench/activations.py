"""The Snake benchmarks: our kernels beside their peers and their floor, alone and in a whole vocoder."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import runtime
from ..models import accelerate
from .generator import MELS, Activation, SnakeBeta, vocoder
from .peers import NvidiaActivation
from .timing import measure
from .trial import SnakeTrial, WrongResult, type_name

Case = dict[str, Any]
Contender = Callable[[], Tensor]


def _warm(makers: Mapping[str, Callable[[], Contender]]) -> tuple[dict[str, Contender], dict[str, str]]:
    """The peers that work on this machine, and why the others do not."""
    working, left_out = {}, {}
    for name, make in makers.items():
        try:
            function = make()
            function()
            working[name] = function
        except Exception as error:  # compilers fail in their own ways, and none of them is our result
            left_out[name] = runtime.describe(error)
    return working, left_out


def _direct(trial: SnakeTrial) -> Contender:
    if trial.backend != "triton":
        raise runtime.BackendError("it is a Triton kernel, and is timed only on a GPU")
    from ..kernels.snake import gpu

    def run() -> Tensor:
        y = torch.empty_like(trial.x)
        gpu.plan_direct(trial.x, y, trial.parameters(), True).run()
        return y

    return run


def _peak_bytes(function: Contender, device: torch.device) -> int:
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    function()
    return torch.cuda.max_memory_allocated(device) - before


@torch.no_grad()
def compare(
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    *,
    kernel: str = "alias_free_snake",
    device: torch.device | str | None = None,
    nvidia: bool = False,
    seconds: float = 0.25,
) -> Case:
    """Time a copy, eager PyTorch, torch.compile, the direct kernel and ours on one input, after checking ours.

    `nvidia=True` adds NVIDIA's CUDA kernel, which takes nvcc, the `bigvgan` package and a minute to build.
    Returns a case as described in docs/benchmarks.md; what cannot run here is under "left_out", with the reason.
    """
    device = runtime.default_device() if device is None else torch.device(device)
    if kernel not in ("alias_free_snake", "snake"):
        raise ValueError(f"kernel must be one of ['alias_free_snake', 'snake'], got {kernel!r}")
    trial = SnakeTrial(kernel, shape, dtype, device)
    x, alias_free = trial.x, kernel == "alias_free_snake"
    with torch.random.fork_rng(devices=[]):
        eager: Any = (Activation if alias_free else SnakeBeta)(shape[1]).to(device, dtype)
    act = eager.act if alias_free else eager
    act.alpha.copy_(trial.alpha)
    act.beta.copy_(trial.beta)

    def compiled() -> Contender:
        torch._dynamo.eval_frame.remove_from_cache(type(eager).forward.__code__)  # or the ninth shape would run eagerly
        return functools.partial(torch.compile(eager.forward, dynamic=False, fullgraph=True), x)

    makers = {"torch.compile": compiled}
    if alias_free:
        makers["direct"] = lambda: _direct(trial)
    if alias_free and nvidia and device.type == "cuda":
        makers["NVIDIA"] = lambda: functools.partial(NvidiaActivation(eager), x)
    peers, left_out = _warm(makers)
    functions = {"eager": lambda: eager(x), **peers, "workbench": trial.run}
    errors = {
        name: (trial.check if name in ("direct", "workbench") else trial.error)(f()) for name, f in functions.items()
    }
    timings = measure({**functions, "copy": trial.copy}, device, seconds=seconds, launches=False)
    case = {**trial.describe(), "timings": timings, "errors": errors, "left_out": left_out}
    if device.type == "cuda":
        case["peak_bytes"] = {name: _peak_bytes(function, device) for name, function in functions.items()}
    return case


def _with_activations(model: nn.Module, replace: Callable[[Activation], nn.Module]) -> nn.Module:
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, Activation):
            model.set_submodule(name, replace(module))
    return model


@torch.no_grad()
def compare_vocoders(size: str, frames: int, dtype: torch.dtype, device: torch.device, nvidia: bool) -> Case:
    """A whole vocoder, by the clock. Its floor is the same model with no activations at all."""
    eager = vocoder(size).to(device, dtype)
    mel = torch.randn(1, MELS, frames, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    exact = copy.deepcopy(eager).double()(mel.double())
    ours, bare = copy.deepcopy(eager), _with_activations(eager, nn.Identity)
    accelerate(ours)
    makers = {"NVIDIA": lambda: functools.partial(_with_activations(eager, NvidiaActivation), mel)}
    peers, left_out = _warm(makers if nvidia and device.type == "cuda" else {})
    functions = {"eager": lambda: eager(mel), **peers, "workbench": lambda: ours(mel)}
    errors = {name: float(f"{(f() - exact).norm() / exact.norm():.2g}") for name, f in functions.items()}
    if not errors["workbench"] <= 1.5 * errors["eager"] + 1e-6:
        raise WrongResult(f"the accelerated vocoder is further from float64 than the stock one: {errors}")
    timings = measure({**functions, "no activations": lambda: bare(mel)}, device, seconds=1)
    return {
        "name": f"BigVGAN {size}", "shape": list(mel.shape), "dtype": type_name(dtype),
        "backend": runtime.choose(None, mel.device, dtype), "timings": timings, "errors": errors, "left_out": left_out,
    }  # fmt: skip


def suite(device: torch.device, *, nvidia: bool, sweep: bool, quick: bool) -> Iterator[Case]:
    """The cases of `workbench bench snake`, one at a time."""
    on_gpu = device.type == "cuda"
    batch, channels, length = (1, 8, 4096) if quick else (4, 96, 131072) if on_gpu else (1, 96, 65536)
    dtypes = (torch.float32, torch.bfloat16) if on_gpu and not quick else (torch.float32,)
    seconds = 0.25 if on_gpu or quick else 2  # a CPU shares its cores and caches, so it needs more samples
    for dtype in dtypes:
        for kernel, samples in (("alias_free_snake", length), ("alias_free_snake", length - 1), ("snake", length)):
            shape = (batch, channels, samples)
            case = compare(shape, dtype, kernel=kernel, device=device, nvidia=nvidia, seconds=seconds)
            if sweep and samples == length:
                case["sweep"] = list(SnakeTrial(kernel, shape, dtype, device).sweep())
            yield case
    size, lengths = ("tiny", (8,)) if quick else ("v2", (2048, 256)) if on_gpu else ("base", (256,))
    for dtype in dtypes:
        for frames in lengths:
            yield compare_vocoders(size, frames, dtype, device, nvidia)
