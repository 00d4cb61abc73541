"""Workarounds that run an operator on the CPU.

They replace its CUDA kernel in PyTorch's dispatcher. That is below every Python function and method, and below autograd
and TorchScript, so it covers every way of calling the operator, and the backward pass too.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ..patch import Patch
from .workaround import COMFY, FORK, GetMachine, replace, torch_internals, workaround

# Every FFT, STFT and inverse STFT ends in one of these.
FFT = ("_fft_r2c", "_fft_c2r", "_fft_c2c")


def override_cuda_kernels(patch: Patch, kernels: Mapping[str, Callable[..., Any]]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in kernels.items():
            patch._record(name, torch_internals().override_cuda_kernel(name, kernel))


def _cpu_kernel(operator: Any, x: Any, *arguments: Any, **named: Any) -> Any:
    import torch

    wider = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
    outs = [named.pop(name) for name in ("out", "values", "indices") if name in named]
    found = operator(x.cpu().to(wider.get(x.dtype, x.dtype)), *arguments, **named)
    results = [found] if isinstance(found, torch.Tensor) else list(found)
    if x.dtype in wider:
        real = x.dtype.to_real()
        results[0] = results[0].to(real.to_complex() if results[0].is_complex() else real)
    if outs:
        results = [out.resize_(result.shape).copy_(result) for out, result in zip(outs, results, strict=True)]
    else:
        results = [result.to(x.device) for result in results]
    return results[0] if len(results) == 1 else tuple(results)


def _run_on_cpu(patch: Patch, names: tuple[str, ...], out_overload: str) -> None:
    import torch

    kernels = {name: functools.partial(_cpu_kernel, getattr(torch.ops.aten, name).default) for name in names}
    override_cuda_kernels(patch, kernels | {f"{name}.{out_overload}": kernel for name, kernel in kernels.items()})


@workaround("Upstream ZLUDA, and its fork before 3.8.7, have no cuFFT.", "vosen/ZLUDA issue 634")
def fft_on_cpu(patch: Patch, get_machine: GetMachine) -> None:
    _run_on_cpu(patch, FFT, "out")


@workaround("Top-k, which beam search needs, is reported to fail on older ZLUDA.", FORK)
def topk_on_cpu(patch: Patch, get_machine: GetMachine) -> None:
    _run_on_cpu(patch, ("topk",), "values")


@workaround("A launcher for ZLUDA turns pinned memory off, and does not say why.", COMFY)
def pinned_memory_off(patch: Patch, get_machine: GetMachine) -> None:
    import torch

    replace(patch, torch.Tensor, "pin_memory", lambda self, device=None: self)
