"""Workarounds that send an operator through the CPU.

They replace its CUDA kernel in PyTorch's dispatcher. That is below every Python function and method, and below
autograd and TorchScript, so each call form, and the backward pass, is covered.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ..patch import Patch
from .workaround import COMFY, FORK, Ask, replace, workaround

# Every FFT, STFT and inverse STFT ends in one of these.
FFT = ("_fft_r2c", "_fft_c2r", "_fft_c2c")


def override(patch: Patch, kernels: Mapping[str, Callable[..., Any]]) -> None:
    """Put kernels over those that serve CUDA tensors now."""
    import torch

    library = torch.library.Library("aten", "IMPL")
    patch._record("CUDA kernels", library._destroy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in kernels.items():
            # Python remembers one kernel for each key, and refuses a second. The dispatcher keeps a stack.
            key = f"aten/{name}/CUDA"
            if key in torch.library._impls:
                torch.library._impls.remove(key)
            library.impl(name, kernel, "CUDA")
            torch.library._impls.remove(key)
            library._op_impls.remove(key)


def _through_the_cpu(operator: Any, x: Any, *arguments: Any, **named: Any) -> Any:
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


def _send_through_the_cpu(patch: Patch, names: tuple[str, ...], with_out: str) -> None:
    import torch

    kernels = {name: functools.partial(_through_the_cpu, getattr(torch.ops.aten, name).default) for name in names}
    override(patch, kernels | {f"{name}.{with_out}": kernel for name, kernel in kernels.items()})


@workaround("Upstream ZLUDA, and its fork before 3.8.7, have no cuFFT.", "vosen/ZLUDA issue 634")
def fft_on_cpu(patch: Patch, ask: Ask) -> None:
    _send_through_the_cpu(patch, FFT, "out")


@workaround("Top-k, which beam search needs, is reported to fail on older ZLUDA.", FORK)
def topk_on_cpu(patch: Patch, ask: Ask) -> None:
    _send_through_the_cpu(patch, ("topk",), "values")


@workaround("A launcher for ZLUDA turns pinned memory off, and does not say why.", COMFY)
def pinned_memory_off(patch: Patch, ask: Ask) -> None:
    import torch

    replace(patch, torch.Tensor, "pin_memory", lambda self, device=None: self)
