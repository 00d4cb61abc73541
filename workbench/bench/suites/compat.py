"""`workbench bench compat`: start-up time, and the cost of each workaround."""

import functools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ... import compat, runtime
from ...compat.probes import scripted_gate
from ...compat.workaround import active
from ..bigvgan import vocoder
from ..report import Case, type_name
from ..runner import CannotCompare, Comparison, Options, Suite, single_time
from ..timing import Timing, measure, run_in_subprocess, run_python

_FUSED_ATTENTION = ("flash_attention_off", "efficient_attention_off", "cudnn_attention_off")


class Workload(NamedTuple):
    """Describes work that a workaround slows down. `prepare(x)` runs under the workaround and returns what to time."""

    description: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    prepare: Callable[[Tensor], Callable[[], object]]
    along_with: tuple[str, ...] = ()


def _linear(x: Tensor) -> Callable[[], object]:
    layer = torch.nn.Linear(1280, 5120, device=x.device, dtype=x.dtype)
    return lambda: layer(x)


def _vocoder(x: Tensor) -> Callable[[], object]:
    model = vocoder().to(x.device)
    return lambda: model(x)


def _attention(x: Tensor) -> Callable[[], object]:
    return lambda: functional.scaled_dot_product_attention(x, x, x)


def _stft(x: Tensor) -> Callable[[], object]:
    window = torch.hann_window(400, device=x.device)
    return lambda: torch.stft(x, 400, 160, window=window, return_complex=True)


def _scripted(x: Tensor) -> Callable[[], object]:
    gate, y = scripted_gate(), x.flip(-1)
    with torch.no_grad():
        gate(x, y), gate(x, y)  # profiled, then fused
    return lambda: gate(x, y)


def _upload(x: Tensor) -> Callable[[], object]:
    pinned = x.cpu().pin_memory()
    return lambda: x.copy_(pinned)


_HEADS = (1, 20, 1500, 64)
_GPU_WORKLOADS = {
    "cublaslt_off": Workload("a layer of large-v3's encoder", (1500, 1280), torch.float16, _linear),
    "cudnn_off": Workload("stock BigVGAN base", (1, 100, 256), torch.float32, _vocoder),
    "flash_attention_off": Workload("attention", _HEADS, torch.float16, _attention),
    "cudnn_attention_off": Workload("attention", _HEADS, torch.float16, _attention),
    "efficient_attention_off": Workload("attention", _HEADS, torch.float32, _attention),
    "math_attention_on": Workload("attention, with the others off", _HEADS, torch.half, _attention, _FUSED_ATTENTION),
    "fft_on_cpu": Workload("Whisper's STFT of 30 s", (480000,), torch.float32, _stft),
    "topk_on_cpu": Workload("a step of beam search", (5, 51866), torch.float32, lambda x: lambda: x.topk(6)),
    "script_fusion_off": Workload("a scripted gate", (4, 96, 65536), torch.float32, _scripted),
    "pinned_memory_off": Workload("an upload", (16, 1 << 20), torch.float32, _upload),
}
# No other workaround acts on a CPU.
_CPU_WORKLOADS = {"flash_attention_off": Workload("attention", (1, 6, 1500, 64), torch.float32, _attention)}


def _time(name: str, applied: bool, device: str, seconds: float) -> Timing:
    work = (_CPU_WORKLOADS if device == "cpu" else _GPU_WORKLOADS)[name]
    wanted = (name, *work.along_with) if applied else ()
    others = [each.name for each in compat.workarounds("zluda") if each.name not in wanted]
    with warnings.catch_warnings():
        # the function is scripted afresh, so it is not too late
        warnings.filterwarnings("ignore", "workbench: too late")
        with compat.apply("zluda", skip=others, quiet=True):
            x = torch.randn(work.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device, work.dtype)
            return measure({name: work.prepare(x)}, device, seconds=seconds)[name]


def _costs(options: Options) -> Iterator[Comparison]:
    device = options.device
    if device.type not in ("cpu", "cuda") or runtime.under_zluda(device):
        raise CannotCompare(f"the work must also run without workarounds, which it does not on {device}; use the CPU")
    if active:
        raise CannotCompare("workarounds are in force, so nothing can be timed without them; undo them first")
    for name, work in (_GPU_WORKLOADS if options.on_gpu else _CPU_WORKLOADS).items():
        clock: Callable[..., Timing] = _time
        if name == "cublaslt_off":  # PyTorch reads this environment variable only once per process
            clock = functools.partial(run_in_subprocess, _time, DISABLE_ADDMM_CUDA_LT="0")
        comparison = Comparison(name, device, work=work.description, shape=work.shape, dtype=type_name(work.dtype))
        for label in ("without", "with"):
            comparison.timings[label] = clock(name, label == "with", str(device), options.seconds)
        yield comparison


def workaround_costs(device: torch.device | str | None = None, *, seconds: float = 0.25) -> list[Case]:
    """Time the work that each workaround affects on this device, without it and with it. Return a case for each."""
    return [comparison.record() for comparison in _costs(Options(runtime.resolve_device(device), seconds))]


def _doctor_seconds() -> float:
    with tempfile.TemporaryDirectory() as empty:
        began = time.perf_counter()
        code = "from workbench.cli import main; main(['doctor'])"
        run_python(code, NUMBA_CACHE_DIR=empty, TRITON_CACHE_DIR=empty)
        return time.perf_counter() - began


def _doctor(options: Options, runs: int) -> Comparison:
    times = [_doctor_seconds() for _ in range(runs)]
    return single_time(options, "workbench doctor", "with empty compile caches", times)


def _import(options: Options, runs: int) -> Comparison:
    code = "from time import perf_counter as now; began = now(); import workbench; print(now() - began)"
    return single_time(options, "import workbench", "in a new process", [float(run_python(code)) for _ in range(runs)])


_IN_FULL = [(_import, 20), (_doctor, 3), (_costs,)]
SUITE = Suite(quick=[(_import, 2), (_costs,)], cpu=_IN_FULL, cuda=_IN_FULL, seconds={"cpu": 0.5, "cuda": 0.5})
