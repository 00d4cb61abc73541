"""Argument checks that the kernels' public functions share."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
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


def check_operand(name: str, value: Tensor, x: Tensor, *shapes: tuple[int, ...], note: str = "") -> None:
    """Raise unless `value` is a tensor on x's device with one of one or two `shapes`, which `note` explains."""
    check_tensor(name, value)
    # A shape of another rank is not compared, as a comparison of symbolic sizes leaves a guard in a compiled graph.
    if value.shape != shapes[0 if value.ndim == len(shapes[0]) else -1]:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must have shape {wanted}{note}, got {list(value.shape)}")
    if value.device != x.device:
        raise ValueError(f"{name} must be on x's device, {x.device}, got {value.device}")


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    if value not in (allowed := list(choices)):
        raise ValueError(f"{name} must be one of {allowed}, got {value!r}")


def dense_and_aligned(tensor: Tensor) -> Tensor:
    """Return the tensor contiguous and 16-byte aligned, as vector loads need. It is copied only if it is not."""
    tensor = tensor.resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def check_backend(backend: str | None) -> None:
    if backend is not None and backend not in runtime.BACKENDS:
        raise ValueError(f"backend must be None or one of {list(runtime.BACKENDS)}, got {backend!r}")


Config = Mapping[str, int]


def powers_of_two(low: int, high: int) -> tuple[int, ...]:
    """Return the powers of two from `low` to `high`, inclusive.

    >>> powers_of_two(4, 32)
    (4, 8, 16, 32)
    """
    return tuple(low << shift for shift in range((high // low).bit_length()))


def check_config(config: Config | None, allowed: Mapping[str, Sequence[int]], stacklevel: int = 3) -> dict[str, int]:
    """Check a user's `config` against the allowed values, and return its known keys.

    An unknown key only warns, so that a config saved today still works after a kernel's parameters change.
    """
    if config is None:
        return {}
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict with keys from {list(allowed)}, got {type(config).__name__}")
    known: dict[str, int] = {}
    for key, value in config.items():
        if key not in allowed:
            message = f"workbench: config key {key!r} is ignored; the keys are {list(allowed)}"
            warnings.warn(message, stacklevel=stacklevel)
        elif isinstance(value, bool) or not isinstance(value, Integral) or value not in allowed[key]:
            raise ValueError(f"config[{key!r}] must be one of {list(allowed[key])}, got {value!r}")
        else:
            known[key] = int(value)
    return known
