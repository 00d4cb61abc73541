"""A simulated ZLUDA, with a Radeon's name and ZLUDA's known failures.

It is independent of the workarounds: it installs failing kernels in place of cuFFT, cuDNN and the rest, and reads only
the settings that PyTorch itself reads. The messages come from users' reports. Real ZLUDA prints the two attention
errors and continues, and crashes in TorchScript; the simulation raises an exception in all three cases.
"""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from ..patch import Patch
from .operators import FFT, override_cuda_kernels
from .workaround import active, replace, torch_internals

NAME = "AMD Radeon RX 6800 [ZLUDA]"
CUBLASLT = (
    "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasLtMatmulAlgoGetHeuristic( ltHandle, "
    "computeDesc.descriptor(), Adesc.descriptor(), Bdesc.descriptor(), Cdesc.descriptor(), Cdesc.descriptor(), "
    "preference.descriptor(), 1, &heuristicResult, &returnedResult)`"
)
CUDNN = "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"
UNSUPPORTED = "CUDA error: operation not supported"
_FAILURES = {
    **dict.fromkeys([*FFT, *(f"{name}.out" for name in FFT)], "cuFFT error: CUFFT_NOT_SUPPORTED"),
    **dict.fromkeys(["cudnn_convolution", "cudnn_convolution_transpose", "_scaled_dot_product_cudnn_attention"], CUDNN),
    **dict.fromkeys(["topk", "topk.values"], UNSUPPORTED),
    "_scaled_dot_product_flash_attention": (
        "FATAL: FlashAttention requires building with sm version sm80-sm90, but was built for < 8.0!"
    ),
    "_scaled_dot_product_efficient_attention": (
        "FATAL: kernel `fmha_cutlassF_f32_aligned_64x64_rf_sm80` is for sm80-sm100, but was built for sm37"
    ),
}

running: list[Patch] = []


def _fail(message: str, *arguments: object, **named: object) -> NoReturn:
    raise RuntimeError(message)


def _matmul_kernels() -> dict[str, Callable[..., Any]]:
    import torch

    lt_is_off = functools.cache(lambda: os.environ.get("DISABLE_ADDMM_CUDA_LT") == "1")  # read once, as in PyTorch

    def addmm(bias: Any, left: Any, right: Any, *, beta: float = 1, alpha: float = 1) -> Any:
        if not lt_is_off() and bias.ndim == 1 and beta == 1 and min(right.shape) > 1:
            raise RuntimeError(CUBLASLT)
        return torch.baddbmm(bias, left[None], right[None], beta=beta, alpha=alpha)[0]

    def activated(*tensors: Any, use_gelu: bool = False, **scales: float) -> Any:
        y = addmm(*tensors, **scales)
        return torch.nn.functional.gelu(y, approximate="tanh") if use_gelu else y.relu()

    return {"addmm": addmm, "_addmm_activation": activated}


def _crash_when_fused(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a scripted function's call so that it fails from the second call on, which is when TorchScript fuses it."""
    import torch

    profiled: weakref.WeakSet[Any] = weakref.WeakSet()

    def __call__(self: Any, *arguments: Any, **named: Any) -> Any:
        if any(isinstance(each, torch.Tensor) and each.is_cuda for each in arguments):
            # a CPU-only build always reports False for this flag
            allowed = torch_internals().get_flag("script_fuser_on_gpu") or not torch.backends.cuda.is_built()
            if self in profiled and torch_internals().get_flag("script_fuser") and allowed:
                _fail(f"The following operation failed in the TorchScript interpreter.\nRuntimeError: {UNSUPPORTED}")
            profiled.add(self)
        return call(self, *arguments, **named)

    return __call__


def simulate_zluda() -> Patch:
    """Make "cuda" behave as ZLUDA does at its worst, until the patch is undone. Start it before `apply`.

    Without a GPU, "cuda" is a fake device: its tensors live on the CPU, and only this thread sees them as CUDA's.
    """
    import torch

    if running or active:
        what = "a simulation is running" if running else "workarounds are in force, which it would hide"
        raise RuntimeError(f"cannot simulate ZLUDA: {what}; undo that first")
    patch = Patch()
    try:
        running.append(patch)
        patch._record("the simulation", running.clear)
        kernels = {name: functools.partial(_fail, message) for name, message in _FAILURES.items()} | _matmul_kernels()
        if torch.cuda.is_available():
            torch.cuda.init()
        else:
            from .fake_cuda import install_fake_cuda

            install_fake_cuda(patch, set(kernels))
        override_cuda_kernels(patch, kernels)
        replace(patch, torch.cuda, "get_device_name", lambda device=None: NAME)
        for scripted in torch_internals().script_callable_classes():
            replace(patch, scripted, "__call__", _crash_when_fused(scripted.__call__))
    except BaseException:
        patch.undo()
        raise
    return patch
