"""Finds, in short calls, what would show only in a long clip: a branch on the length, or a drift with the position.

For a branch, the model is called on a very long clip on the meta device, which computes shapes and nothing else. For a
drift, the values that depend on the position and not on the signal are followed to the output.
"""

import bisect
import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels._common.torch_internals import dynamo, map_tensors, storages_in, tensors_in
from .probe import EarlyExit, Inexact, call_model, intercepting, running_layer

STEP = 16  # periods between two short clips
_LONGEST = 1 << 26  # frames or samples, which is most of an hour
_ROUND = 5040  # periods. It has many divisors, so a model that pads to a multiple pads alike at both lengths
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_GATHERS = ("index", "index_select", "gather")
_FROM_SHAPES = ("_like", "new_zeros", "new_ones", "new_full")
_RELATIVE = ("softmax", "scaled_dot_product", "remainder", "fmod")  # a position that goes in does not come out


class _Operation(NamedTuple):
    name: str
    numel: int
    scalars: list[float]


class _Shapes:
    """Runs each operator on the meta device. Given those of two short clips, it stops where this clip's depart."""

    def __init__(self, short: "_Shapes | None" = None, other: "_Shapes | None" = None, growth: float = 0) -> None:
        self.operations: list[_Operation] = []
        self.layer = ""  # in which they depart
        self._short, self._other, self._growth = short, other, growth

    def __call__(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        given = tensors_in((args, kwargs))
        if any(each.is_meta for each in given) or ("device" in kwargs and not given and args[0] != []):
            if name == "_local_scalar_dense":
                return args[0].new_zeros((), device="cpu").item()
            args, kwargs = map_tensors(lambda x: x.to("meta") if x.ndim else x, (args, kwargs))
            kwargs = kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {})
        outputs = tensors_in(result := func(*args, **kwargs))
        if outputs and outputs[0].is_meta and not func.is_view:
            scalars = [each for each in args if isinstance(each, float)] * (torch.Tag.pointwise in func.tags)
            self.operations.append(_Operation(name, outputs[0].numel(), scalars))
            if self._departs(len(self.operations) - 1):
                self.layer = running_layer()
                raise EarlyExit
        return result

    def _departs(self, index: int) -> bool:
        if not (self._short and self._other):
            return False
        if index >= len(self._short.operations):
            return True
        ours, short = self.operations[index], self._short.operations[index]
        other = next((each for each in self._other.operations[index : index + 1] if each.name == short.name), None)
        if ours.name != short.name or (ours.numel and not short.numel):
            return True
        is_cut_short = other and ours.numel < short.numel + self._growth * (short.numel - other.numel) / 2
        return bool(is_cut_short or (other and ours.scalars != short.scalars == other.scalars))


def _longest_clip(model: Callable[[Tensor], Any], x: Tensor, period: int, hop: int) -> tuple[float, str]:
    def call(more: int, shapes: _Shapes) -> _Shapes:
        with contextlib.suppress(EarlyExit), intercepting(shapes):
            call_model(model, x.new_empty((*x.shape[:-1], x.shape[-1] + more * period), device="meta"))
        return shapes

    def branching_layer(more: int) -> str:
        shapes = call(more, _Shapes(short, other, more / STEP))
        return shapes.layer or "it" * (len(shapes.operations) < len(short.operations))

    dynamo()  # the meta device imports it, which must not happen while its own tensors would go there too
    try:
        short, other = call(0, _Shapes()), call(-STEP, _Shapes())
    except Exception:  # it leaves PyTorch, for NumPy or a kernel of its own
        return math.inf, ""
    more = max(_LONGEST // max(period, hop) // _ROUND, 1) * _ROUND
    while more:
        try:
            if not branching_layer(more):
                break
            first = bisect.bisect(range(more), False, lo=1, key=lambda periods: bool(branching_layer(periods)))
            return x.shape[-1] + (first - 1) * period, branching_layer(first)
        except Exception:  # it refuses so long a clip itself
            more //= 4
    return math.inf, ""


class _Positions:
    """Notes each operator's result. Given the notes of two other calls, it follows the values that may drift."""

    def __init__(self, shorter: "_Positions | None" = None, other: "_Positions | None" = None) -> None:
        self.notes: dict[tuple[str, int], tuple[torch.Size, float, list[Any]]] = {}  # shape, checksum, scalars
        self.signals = weakref.WeakSet[Any]()  # the storages that depend on the input
        self.drifting = weakref.WeakKeyDictionary[Any, str]()  # by storage: the layer where that began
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
        # A signal that has been through NumPy or a kernel of its own shows only by its values.
        checksum = math.nan if is_signal else hash((y * 1.0).abs().double().numpy(force=True).tobytes())
        self.notes[key] = y.shape, checksum, scalars
        if not (self._shorter and self._other) or any(word in name for word in _RELATIVE):
            return result
        shape, _, earlier = self._shorter.notes.get(key, self.notes[key])
        sources = storages_in(args[0] if name in _GATHERS else args)
        layer = next((self.drifting[each] for each in sources if each in self.drifting), None)
        if name in _COMPARISONS:  # it makes a mask, unless it waits for a position that this clip does not reach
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
    """Whether, away from its ends, it stays the same if it is shifted by what it has grown."""
    for axis, (size, before) in enumerate(zip(y.shape, shorter, strict=False)):
        if size > before:
            first, second = (y.narrow(axis, before // 3 + shift, before // 3) for shift in (0, size - before))
            if not torch.allclose(first, second, rtol=1e-6, atol=0):
                return False
    return True


def longest_clip(model: Callable[[Tensor], Any], x: Tensor, period: int, hop: int) -> tuple[float, str]:
    """The most frames for which the model takes the branches that it takes for x, and the layer that limits them.

    Raises Inexact if its output drifts with the position.
    """

    def call(frames: Tensor, positions: _Positions) -> Tensor:
        positions.signals.update(storages_in(frames := frames.clone(memory_format=torch.contiguous_format)))
        with intercepting(positions):
            return call_model(model, frames)

    call(x[..., : -STEP * period], shorter := _Positions())
    call(x.flip(-1), other := _Positions())
    y = call(x, positions := _Positions(shorter, other))
    if layer := positions.drifting.get(y.untyped_storage()):
        raise Inexact(f"{layer} computes with the position in the clip, or with the clip's length")
    return _longest_clip(model, x, period, hop)
