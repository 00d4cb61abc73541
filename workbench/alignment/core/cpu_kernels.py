"""Gives the large matmuls of Whisper's own layers to our kernels, on the CPUs where PyTorch's BLAS is slow.

The aligner calls the model's layers, so that hooks, adapters and quantised layers work. A function mode reaches the
operators inside them, and affects only this thread.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...kernels import attention, linear, load_backend
from ...kernels._common.torch_modes import is_recorded, why_no_custom_kernel

_MIN_QUERIES = 64  # with fewer, packing the keys and values costs more than our kernel saves


def _are_plain(*tensors: Tensor | None) -> bool:
    """Return whether these are dense float32 tensors on the CPU, and no mode of PyTorch has to see the call."""
    given = [each for each in tensors if each is not None]
    if is_recorded(given) or why_no_custom_kernel(given[0]) or torch.is_autocast_enabled("cpu"):
        return False
    return all(each.is_cpu and each.dtype == torch.float32 and each.layout == torch.strided for each in given)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    fits = weight.shape[1:] == x.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])
    return linear.fused_linear(x, weight, bias, backend="numba") if fits and _are_plain(x, weight, bias) else None


def _attention(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None = None) -> Tensor | None:
    if query.ndim != 4 or keys.ndim != 4 or not _are_plain(query, keys, values):
        return None
    (batch, heads, total, size), length, kernels = query.shape, keys.shape[2], load_backend(attention.__name__, "numba")
    fits = keys.shape == values.shape == (batch, heads, length, size) and length and kernels.has_attention(size)
    fits = fits and all(each.stride(3) == 1 for each in (query, keys, values))
    if visible is not None:
        fits = fits and (visible.dtype, visible.shape) == (torch.bool, (batch, 1, total, length))
    return kernels.attention(query, keys, values, visible) if fits and total >= _MIN_QUERIES else None


class _OurKernels(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        found, kwargs = None, kwargs or {}
        if func is F.linear and not kwargs:
            found = _linear(*args)
        elif func is F.scaled_dot_product_attention and len(args) <= 4 and kwargs in ({}, {"is_causal": False}):
            found = _attention(*args)
        return func(*args, **kwargs) if found is None else found


def our_kernels_for(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which our kernels run linear layers and attention, if they are faster for tensors like x."""
    return _OurKernels() if linear.beats_blas(x) else contextlib.nullcontext()
