"""Probes: small operations that audio models need, each compared with the CPU's float64 result."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import runtime
from ..kernels.dtw import dtw
from ..kernels.linear import linear
from ..kernels.median import median_filter
from ..kernels.snake import alias_free_snake, snake
from .findings import KERNELS, NO_ATTENTION, ONLY_THIS_KERNEL, Finding


class ProbeOutcome(Exception):
    """Ends a probe early. Its arguments are a status and a detail."""


class Probe(NamedTuple):
    function: Callable[..., Any]  # returns a tensor, or a tensor and a remark
    shapes: tuple[tuple[int, ...], ...]
    reference: Callable[..., Tensor] | None = None  # the default is the function itself
    half: bool = False  # use float16 on a GPU


class _Attempt(NamedTuple):
    backend: str
    device: torch.device
    error: str


def _convolution(x: Tensor, weight: Tensor) -> Tensor:
    return functional.conv_transpose1d(functional.conv1d(x, weight, dilation=3), weight, stride=2)


def _fft(x: Tensor) -> Tensor:
    spectra = [torch.view_as_real(spectrum).flatten() for spectrum in (torch.fft.rfft(x), torch.fft.fft(x * (1 + 1j)))]
    return torch.cat([*spectra, torch.fft.irfft(torch.fft.rfft(x)).flatten()])


def _stft(x: Tensor) -> Tensor:
    window = torch.hann_window(400, dtype=x.dtype, device=x.device)
    frames = torch.stft(x, 400, 160, window=window, return_complex=True)
    return torch.cat([frames.abs().flatten(), 10 * torch.istft(frames, 400, 160, window=window).flatten()])


def _topk(x: Tensor) -> Tensor:
    values, indices = x.topk(6)
    return torch.cat([values, x.gather(-1, indices)])


def _gate(a: Tensor, b: Tensor) -> Tensor:
    return torch.tanh(a + b) * torch.sigmoid(a - b)


def scripted_gate() -> Callable[[Tensor, Tensor], Tensor]:
    """Return a newly scripted function, which TorchScript has not yet fused."""
    source = "def gate(a, b):\n    return torch.tanh(a + b) * torch.sigmoid(a - b)\n"
    return torch.jit.CompilationUnit(source).gate


def _scripted(a: Tensor, b: Tensor) -> Tensor:
    if not hasattr(getattr(torch, "jit", None), "CompilationUnit"):
        raise ProbeOutcome("skipped", "this torch has no TorchScript")
    gate = scripted_gate()
    return [gate(a, b) for _ in range(3)][-1]  # it is fused after the first call


def _compiled(a: Tensor, b: Tensor) -> tuple[Tensor, str]:
    y, compiled = torch.compile(lambda a, b: (_gate(a, b), torch.compiler.is_compiling()))(a, b)
    return y, "" if compiled else "it ran uncompiled: compilation is turned off, or its errors are suppressed"


def _attention_reference(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1) @ value


def _attention(backend: SDPBackend, enabled: Callable[[], bool], half: bool) -> Probe:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, str]:
        with sdpa_kernel(backend, set_priority=True):
            held = "" if enabled() else "held off, and math attention serves"
            try:
                return functional.scaled_dot_product_attention(query, key, value), held
            except RuntimeError as error:
                if not str(error).startswith(("No available kernel", "No viable backend")):
                    raise
                if held:
                    raise ProbeOutcome("failed", NO_ATTENTION) from None
                raise ProbeOutcome("skipped", "PyTorch does not offer it on this device") from None

    return Probe(attend, ((1, 2, 64, 64),) * 3, _attention_reference, half)


def _snake(x: Tensor, alpha: Tensor, **options: Any) -> Tensor:
    return snake(x, alpha / 4, log_scale=True, **options)


def _reason(error: runtime.BackendError) -> str:
    return f"{error}{ONLY_THIS_KERNEL * isinstance(error, runtime.KernelError)}"


def _triton(x: Tensor, alpha: Tensor) -> Tensor:
    if x.device.type != "cuda":
        raise ProbeOutcome("skipped", "Triton needs a CUDA or ROCm device")
    try:
        return _snake(x, alpha, backend="triton")
    except runtime.BackendError as error:
        raise ProbeOutcome("fallback", _reason(error)) from None


def _distributed(x: Tensor) -> Tensor:
    if not torch.distributed.is_available():
        raise ProbeOutcome("failed", "this torch was built without torch.distributed, which speech packages import")
    return x


_flags = torch.backends.cuda
# Under ZLUDA, fused attention can crash the driver, so those probes come last.
PROBES = {
    "arithmetic": Probe(lambda a, b: (a @ b).sin(), ((16, 8), (8, 24))),
    "product with bias": Probe(functional.linear, ((32, 64), (48, 64), (48,))),
    "convolution": Probe(_convolution, ((2, 16, 101), (16, 16, 7))),
    "FFT": Probe(_fft, ((3, 400),)),
    "STFT": Probe(_stft, ((2, 4000),)),
    "top-k": Probe(_topk, ((5, 51865),)),
    "TorchScript": Probe(_scripted, ((64, 64),) * 2, _gate),
    "Triton": Probe(_triton, ((2, 4, 301), (4,)), _snake),
    "snake": Probe(_snake, ((2, 4, 301), (4,))),
    "alias_free_snake": Probe(lambda x, a: alias_free_snake(x, a / 4, log_scale=True), ((2, 4, 301), (4,))),
    "median_filter": Probe(lambda x: median_filter(x, 7), ((3, 301),)),
    "dtw": Probe(lambda cost: dtw([cost])[0].float(), ((9, 40),)),
    "linear": Probe(linear, ((1, 64), (48, 64))),
    "torch.distributed": Probe(_distributed, ((1,),)),
    "torch.compile": Probe(_compiled, ((64, 64),) * 2, _gate),
    "math attention": _attention(SDPBackend.MATH, _flags.math_sdp_enabled, False),
    "flash attention": _attention(SDPBackend.FLASH_ATTENTION, _flags.flash_sdp_enabled, True),
    "cuDNN attention": _attention(SDPBackend.CUDNN_ATTENTION, _flags.cudnn_sdp_enabled, True),
    "efficient attention": _attention(SDPBackend.EFFICIENT_ATTENTION, _flags.mem_efficient_sdp_enabled, False),
}
CPU_ONLY = ("torch.distributed",)  # these probes test how torch was built, so one device is enough
QUICK = [name for name in PROBES if name != "torch.compile"]


@contextlib.contextmanager
def _watching_backends() -> Iterator[list[_Attempt]]:
    """Yield a list that collects each attempt to run a float32 kernel call on a back end, as that attempt ends."""
    attempts, run_on_backend = list[_Attempt](), runtime.run_on_backend

    def watched(backend: str | None, device: torch.device, dtype: torch.dtype, run: Callable[[str], Any]) -> Any:
        def attempt(chosen: str) -> Any:
            before = len(attempts)
            try:
                result = run(chosen)
            except runtime.BackendError as error:
                attempts.append(_Attempt(chosen, device, _reason(error)))
                raise
            if len(attempts) == before:  # otherwise `run` delegated the call, as DTW does to the CPU
                attempts.append(_Attempt(chosen, device, ""))
            return result

        return run_on_backend(backend, device, dtype, attempt if dtype == torch.float32 else run)

    with mock.patch.object(runtime, "run_on_backend", watched):
        yield attempts


def _served_by(attempts: list[_Attempt], device: torch.device) -> tuple[str, str, str]:
    """Return a kernel's status, the reason for it, and the back end that gave the result."""
    backend, place, _ = attempts[-1] if attempts else ("torch", device, "")
    if backend != "torch" and place.type == device.type:
        return "ok", "our kernel served this call", backend
    problem = next((each.error for each in attempts if each.error), runtime.why_no_kernel(device, torch.float32))
    backend += " on the CPU" * (place.type != device.type)
    return ("fallback", problem, backend) if problem else ("ok", "PyTorch's own operator serves this call", backend)


def _check(probe: Probe, device: torch.device) -> str:
    """Run a probe, and return its remark. Raises ProbeOutcome if the result is wrong."""
    dtype = torch.float16 if probe.half and device.type != "cpu" else torch.float32
    seeded = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=seeded).to(dtype) for shape in probe.shapes]
    expected = (probe.reference or probe.function)(*(x.double() for x in inputs)).double()
    result = probe.function(*(x.to(device) for x in inputs))
    found, remark = result if isinstance(result, tuple) else (result, "")
    if found.device.type != device.type or found.shape != expected.shape:
        raise ProbeOutcome("wrong", f"it gave {[*found.shape]} on {found.device}, for {[*expected.shape]} on {device}")
    error = float((found.cpu().double() - expected).norm() / expected.norm())
    if not error < 5e-3:  # TF32 and float16 give about 5e-4
        raise ProbeOutcome("wrong", f"it differs from the CPU's result by {error:.2g} of its norm")
    return remark


def run(name: str, device: str) -> Finding:
    """Run one probe in this process, with no time limit."""
    where, backend = torch.device(device), None
    try:  # warnings are hidden, since the findings report the same things
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), _watching_backends() as attempts:
            status, detail = "ok", _check(PROBES[name], where)
        if name in KERNELS:
            status, detail, backend = _served_by(attempts, where)
    except ProbeOutcome as note:
        status, detail = note.args
    except Exception as error:
        status, detail = "failed", runtime.describe(error)
    return Finding(device, name, status, detail, backend=backend)


def usable(device: str) -> bool:
    """Return whether the device still works. Some CUDA errors are sticky, and fail every later call in the process."""
    with contextlib.suppress(Exception):
        return bool(torch.ones(1).to(device).add(1).item() == 2)
    return False
