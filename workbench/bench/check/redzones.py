"""Makes memory errors visible, as a sanitizer does: new memory is poisoned, and tensors lie between redzones.

Both hold bit patterns that are NaN in every floating-point type, and that no arithmetic produces by itself.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...kernels._common.torch_internals import storages_in

REDZONE_BYTES = 1 << 16  # on each side. An overrun by one block of 16384 float32 samples stays inside it
UNWRITTEN = -27
# Each tensor's redzones get a different pattern, or a copy that overruns both of its tensors would change nothing.
_OUTSIDE = range(-59, -27)
# Redzones are signalling NaNs: this bit is clear. Arithmetic sets it, so an in-place overrun changes them too.
_QUIET_NAN_BIT = {torch.float16: 1 << 9, torch.bfloat16: 1 << 6, torch.float32: 1 << 22, torch.float64: 1 << 51}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FACTORIES = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided}
_FILLED = {torch.zeros, torch.zeros_like, Tensor.new_zeros, torch.full, torch.full_like, Tensor.new_full}
_FILLED |= {torch.ones, torch.ones_like, Tensor.new_ones, torch.clone, Tensor.clone}


def bits(tensor: Tensor) -> Tensor:
    """Return a view of the tensor as integers, so that NaNs can be compared and told apart."""
    real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return real.view(_INTEGERS[real.itemsize])


def identical(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def _quiet_nan_bit(tensor: Tensor) -> int:
    return _QUIET_NAN_BIT.get(tensor.real.dtype, 0)


def from_redzone(tensor: Tensor) -> Tensor:
    """Return a mask of the items of `bits(tensor)` that came from a redzone. For an integer tensor it is all False."""
    quiet = bits(tensor) | _quiet_nan_bit(tensor)
    return (quiet >= _OUTSIDE.start) & (quiet < _OUTSIDE.stop) & bool(_quiet_nan_bit(tensor))


class Redzones:
    """Allocates tensors between redzones, and later reports which redzones were written to."""

    def __init__(self) -> None:
        self._zones: list[tuple[str, str, Tensor, int]] = []

    def like(self, tensor: Tensor, name: str, *, poison: bool = False) -> Tensor:
        """Return a new tensor with `tensor`'s shape, strides and alignment, between redzones outside its storage."""
        if not tensor.numel() or type(tensor) is not Tensor or tensor.layout != torch.strided:
            return tensor
        if tensor.device.type not in ("cpu", "cuda"):  # other devices' storages cannot be sliced
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        before = (REDZONE_BYTES + tensor.data_ptr() % 64) // tensor.itemsize
        memory = tensor.new_empty(before + span + REDZONE_BYTES // tensor.itemsize)
        pattern = _OUTSIDE[len(self._zones) // 2 % len(_OUTSIDE)] & ~_quiet_nan_bit(tensor)
        for side, zone in (("before the start", memory[:before]), ("past the end", memory[before + span :])):
            self._zones.append((name, side, bits(zone).fill_(pattern), pattern))
        if poison:
            bits(memory[before : before + span]).fill_(UNWRITTEN)
        storage = memory.untyped_storage()[before * tensor.itemsize : (before + span) * tensor.itemsize]
        return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())

    def copy(self, tensor: Tensor, name: str) -> Tensor:
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if (copied := self.like(tensor, name)) is tensor:
            return tensor.clone()
        # Copy through one element of each broadcast axis, as PyTorch refuses to write to overlapping memory.
        once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        if math.prod(tensor[once].shape) * tensor.itemsize > copied.untyped_storage().nbytes():
            return tensor.clone()
        copied[once] = tensor[once]
        return copied

    def overruns(self) -> list[str]:
        found = [  # a complex element is a row of two integers
            (name, side, int((zone != pattern).view(len(zone), -1).any(1).sum()))
            for name, side, zone, pattern in self._zones
            if (zone != pattern).any()
        ]
        return [f"out of bounds: it writes {_elements(count)} {side} of {name}" for name, side, count in found]


def _elements(count: int) -> str:
    return f"{count} element{'s' * (count > 1)}"


class PoisonedAllocations(TorchFunctionMode):
    """Makes `torch.empty` and its variants return poisoned memory between redzones.

    `zeros`, `ones`, `full` and `clone` keep their values, but get redzones too.
    """

    def __init__(self, redzones: Redzones) -> None:
        self._redzones = redzones

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if (func not in _FACTORIES and func not in _FILLED) or not storages_in(result):  # vmap has no storages
            return result
        if result.is_meta or result.requires_grad or kwargs.get("out") is not None or kwargs.get("pin_memory"):
            return result
        if result.is_cuda and torch.cuda.is_current_stream_capturing():  # the fills would be recorded, and not run
            return result
        name = f"the {list(result.shape)} tensor that it allocates"
        return self._redzones.copy(result, name) if func in _FILLED else self._redzones.like(result, name, poison=True)
