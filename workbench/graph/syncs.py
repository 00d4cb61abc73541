"""Finds the operators that make the host wait for the GPU. No CUDA graph can hold one.

PyTorch's own sync debug mode is a setting of the whole process. This looks only at the operators of the calling thread.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..kernels._common import torch_internals

UPLOAD = "lift_fresh"  # marks `torch.tensor(..., device="cuda")`, whose copy to the GPU is itself not dispatched to us
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_ALWAYS = (UPLOAD, "_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "histc")


class WouldSync(BaseException):
    """Aborts a capture before a sync invalidates it. It is a BaseException, so the model does not catch it."""


@functools.cache
def _name_if_it_may_wait(operator: Any) -> str | None:
    name = operator.name().partition(".")[0].removeprefix("aten::")
    reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(operator.tags)
    return name if reads_values or name in (*_ALWAYS, *_INDEXING, "_to_copy", "copy_") else None


def _waits(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    tensors = torch_internals.tensors_in(args)
    on_gpu = [tensor.is_cuda for tensor in tensors]
    if name == "_to_copy":
        return "device" in kwargs and on_gpu[0] != (torch.device(kwargs["device"] or args[0].device).type == "cuda")
    if not any(on_gpu):
        return False
    if name == "copy_":
        return not all(on_gpu)
    if name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
        if name != "index" and args[2].is_cpu:  # the value is uploaded, unless this is x[mask] = 0
            return not (has_mask and len(indices) == 1 and indices[0].is_cuda)
        return has_mask or not all(index.is_cuda for index in indices)
    return kwargs.get("output_size") is None


def waits_for_gpu(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether this call of an operator waits for the GPU."""
    return bool((name := _name_if_it_may_wait(operator)) and _waits(name, args, kwargs))


@contextlib.contextmanager
def watching_syncs(on_sync: Callable[[str], object]) -> Iterator[None]:
    """Call `on_sync` with the name of each operator in the block that waits for the GPU, before it runs."""

    def dispatch(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if waits_for_gpu(operator, args, kwargs):
            on_sync(_name_if_it_may_wait(operator) or "")
        return operator(*args, **kwargs)

    leave = torch_internals.push_transparent_mode(dispatch)
    try:
        yield
    finally:
        leave()


def refuse_sync(name: str) -> None:
    raise WouldSync(name)
