"""Runs PyTorch's operations for their shapes alone, so that a clip of an hour takes no time and no memory.

A stand-in is a single zero, expanded to the shape of the tensor that it stands for. Small tensors keep their real
values, and so do integers up to a larger size, since a model may compute its sizes and its masks with them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels._common import torch_internals
from .ir import leaves, map_leaves, tensors_in
from .tracing.functions import RECURRENT

_MAX_FLOATS, _MAX_INTEGERS = 1 << 6, 1 << 22  # the most elements in a tensor that keeps its values
_MAX_RUN = 1 << 24  # an operation that the meta device lacks really runs, if no operand has more elements than this


def _keeps_values(x: Tensor) -> bool:
    return x.numel() <= (_MAX_FLOATS if x.is_floating_point() or x.is_complex() else _MAX_INTEGERS)


def stand_in(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    x = torch.zeros((), dtype=dtype, device=device).expand(shape)
    return x.clone() if x.numel() <= _MAX_FLOATS else x


def dense(value: Any) -> Any:
    """Return the value with a tensor of its own in place of each stand-in, as a user's kernel needs."""
    return map_leaves(lambda leaf: leaf.contiguous().clone() if isinstance(leaf, Tensor) else leaf, value)


def _on_meta_device(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return the result's shapes. If the function returns its first argument, so does this."""

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return "meta" if isinstance(leaf, torch.device) else leaf
        if leaf.dtype == torch.int64 and not leaf.ndim and leaf is not args[0]:  # it may be a size
            return leaf.cpu()
        is_cast = leaf.is_floating_point() and torch.is_autocast_enabled(leaf.device.type)  # autocast skips that device
        return torch.empty(leaf.shape, dtype=torch.float32 if is_cast else leaf.dtype, device="meta")

    given, named = map_leaves(moved, (args, kwargs))
    result = function(*given, **named if tensors_in((args, kwargs)) else named | {"device": "meta"})
    return args[0] if args and result is given[0] else result


def without_values(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """Return the function's result, with stand-ins for large tensors. `name` is what the tracer calls the function."""
    operands, run = tensors_in((args, kwargs)), functools.partial(function, *args, **kwargs)
    if operands and not any(each.ndim for each in operands) and not name.startswith("new"):
        return run()
    if name in RECURRENT:  # the meta device would run every time step
        x, states = args[0], tensors_in(args[1])
        if states[0].shape[1] != x.shape[not args[8]]:
            raise ValueError("the hidden state is for another batch")
        return stand_in((*x.shape[:2], states[0].shape[2] * (1 + args[7])), x.dtype, x.device), *dense(states)
    if name == "istft":  # it refuses a window of zeros
        args, kwargs = map_leaves(
            lambda x: torch.ones_like(x) if isinstance(x, Tensor) and x.ndim == 1 else x, (args, kwargs)
        )
    try:
        result = _on_meta_device(function, args, kwargs)
    except Exception:
        if any(each.numel() > _MAX_RUN for each in operands):
            raise
        return function(*dense(args), **dense(kwargs))
    if all(map(_keeps_values, [*operands, *torch_internals.tensors_in(result)])):
        return run()
    devices = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.device)]
    device = [*devices, *(each.device for each in operands), torch.device("cpu")][0]
    return torch_internals.map_tensors(lambda x: stand_in(x.shape, x.dtype, device) if x.is_meta else x, result)
