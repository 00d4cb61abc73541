"""Detects, from short calls, a dependence on the position in the clip that would show only in a long clip.

Calls at two lengths and on two signals show which values depend on the position alone. We track those to the output.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels._common.torch_internals import storages_in, tensors_in
from .probe import Inexact, call_model, intercepting, running_layer

STEP = 16  # the difference in length between two test clips, in periods
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_GATHERS = ("index", "index_select", "gather")
_FROM_SHAPES = ("_like", "new_zeros", "new_ones", "new_full")
_RELATIVE = ("softmax", "scaled_dot_product", "remainder", "fmod")  # their outputs hide the absolute position


class _Positions:
    """Records each operator's result. Given the records of two other calls, it tracks position-dependent values."""

    def __init__(self, shorter: "_Positions | None" = None, other: "_Positions | None" = None) -> None:
        self.notes: dict[tuple[str, int], tuple[torch.Size, float, list[Any]]] = {}  # shape, checksum, scalars
        self.signals = weakref.WeakSet[Any]()  # the storages that depend on the input
        self.drifting = weakref.WeakKeyDictionary[Any, str]()  # by storage: the layer where the drift began
        self._shorter, self._other, self._calls = shorter, other, Counter[str]()

    def __call__(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if not (outputs := tensors_in(result)) or not (y := outputs[0]).ndim:
            return result
        self._calls[name] += 1
        scalars = [each.item() if isinstance(each, Tensor) else each for each in args if _is_scalar(each)]
        key = name, self._calls[name]
        if is_signal := not self.signals.isdisjoint(storages_in(args)) and not name.endswith(_FROM_SHAPES):
            self.signals.update(storages_in(outputs))
        # A signal that went through NumPy or a custom kernel is not in `signals`, so only its checksum reveals it.
        checksum = math.nan if is_signal else hash((y * 1.0).abs().double().numpy(force=True).tobytes())
        self.notes[key] = y.shape, checksum, scalars
        if not (self._shorter and self._other) or any(word in name for word in _RELATIVE):
            return result
        shape, _, earlier = self._shorter.notes.get(key, self.notes[key])
        sources = storages_in(args[0] if name in _GATHERS else args)
        layer = next((self.drifting[each] for each in sources if each in self.drifting), None)
        if name in _COMPARISONS:  # a mask does not drift, unless its threshold is a position beyond this clip
            layer = layer if layer and scalars == earlier and any(each > args[0].max() for each in scalars) else None
        elif torch.Tag.pointwise in func.tags and y.is_floating_point() and scalars != earlier:
            layer = layer or running_layer()
        elif not layer and checksum == self._other.notes.get(key, (0, None))[1] and not _repeats(y, shape):
            layer = running_layer() if y.dtype != torch.bool else None
        if layer:
            self.drifting |= dict.fromkeys(storages_in(y), layer)
        return result


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and not value.ndim)


def _repeats(y: Tensor, shorter: torch.Size) -> bool:
    """Return whether y, away from its ends, is unchanged by a shift of its length minus its length in `shorter`."""
    for axis, (size, before) in enumerate(zip(y.shape, shorter, strict=False)):
        if size > before:
            first, second = (y.narrow(axis, before // 3 + shift, before // 3) for shift in (0, size - before))
            if not torch.allclose(first, second, rtol=1e-6, atol=0):
                return False
    return True


def check_no_drift(model: Callable[[Tensor], Any], x: Tensor, period: int) -> None:
    """Raise Inexact if the model's output depends on a value that changes with the position alone."""

    def call(frames: Tensor, positions: _Positions) -> Tensor:
        positions.signals.update(storages_in(frames := frames.clone(memory_format=torch.contiguous_format)))
        with intercepting(positions):
            return call_model(model, frames)

    call(x[..., : -STEP * period], shorter := _Positions())
    call(x.flip(-1), other := _Positions())
    y = call(x, positions := _Positions(shorter, other))
    if layer := positions.drifting.get(y.untyped_storage()):
        raise Inexact(f"{layer} computes with the position in the clip, or with the clip's length")
