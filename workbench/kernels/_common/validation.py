"""Checks that the kernels' public functions share."""

import torch
from torch import Tensor

from ... import runtime

_TYPES = (*runtime.KERNEL_TYPES, torch.float64)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.dtype not in _TYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {value.dtype}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {value.layout}")


def check_backend(backend: str | None) -> None:
    if backend is not None and backend not in runtime.BACKENDS:
        raise ValueError(f"backend must be None or one of {list(runtime.BACKENDS)}, got {backend!r}")
