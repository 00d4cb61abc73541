"""Argument checks that the kernels' public functions share."""

import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral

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


def dense_and_aligned(tensor: Tensor) -> Tensor:
    """Contiguous and 16-byte aligned, as vector loads need. It is copied only if it is not."""
    tensor = tensor.resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def check_backend(backend: str | None) -> None:
    if backend is not None and backend not in runtime.BACKENDS:
        raise ValueError(f"backend must be None or one of {list(runtime.BACKENDS)}, got {backend!r}")


Config = Mapping[str, int]


def powers_of_two(low: int, high: int) -> tuple[int, ...]:
    """
    >>> powers_of_two(4, 32)
    (4, 8, 16, 32)
    """
    return tuple(low << shift for shift in range((high // low).bit_length()))


def check_config(config: Config | None, allowed: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Validate `config=` against the allowed values.

    An unknown key only warns, so that a config saved today still works after a kernel's parameters change.
    """
    if config is None:
        return {}
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict with keys from {list(allowed)}, got {type(config).__name__}")
    known: dict[str, int] = {}
    for key, value in config.items():
        if key not in allowed:
            warnings.warn(f"workbench: config key {key!r} is ignored; the keys are {list(allowed)}", stacklevel=3)
        elif isinstance(value, bool) or not isinstance(value, Integral) or value not in allowed[key]:
            raise ValueError(f"config[{key!r}] must be one of {list(allowed[key])}, got {value!r}")
        else:
            known[key] = int(value)
    return known
