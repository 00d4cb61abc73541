"""Finds, in short calls, what would show only in a long clip: a branch on the length, or a drift with the position.

Sizes grow in proportion to the clip. So calls at two lengths tell what each size is at any length, and thereby where a
comparison of one would come out otherwise. They also tell which values depend on the position and not on the signal.
"""

import bisect
import math
import operator
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels._common.torch_internals import storages_in, tensors_in
from .probe import Inexact, call_model, intercepting, running_layer

STEP = 16  # periods between the two lengths
_ENDLESS = 1 << 30  # periods
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_GATHERS = ("index", "index_select", "gather")
_FROM_SHAPES = ("_like", "new_zeros", "new_ones", "new_full")
_RELATIVE = ("softmax", "scaled_dot_product", "remainder", "fmod")  # a position that goes in does not come out


class _Size:
    """A number that knows its value `at(periods)` in a clip that is so much longer."""

    at: Callable[[int], Any]
    watcher: "_Branches"


def _size(watcher: "_Branches", at: Callable[[int], Any]) -> Any:
    size = (_Int if isinstance(value := at(0), int) else _Float)(value)
    size.watcher, size.at = watcher, at
    return size


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: _Size, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)

        def at(periods: int) -> Any:
            return function(*[each.at(periods) if isinstance(each, _Size) else each for each in operands])

        return self.watcher.branch(at) if isinstance(at(0), bool) else _size(self.watcher, at)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv"):
    setattr(_Size, f"__{_name}__", _method(getattr(operator, _name)))
    setattr(_Size, f"__r{_name}__", _method(getattr(operator, _name), reflected=True))
for _function in (
    *(getattr(operator, name) for name in _COMPARISONS),
    bool,
    operator.neg,
    round,
    math.ceil,
    math.floor,
):
    setattr(_Size, f"__{_function.__name__}__", _method(_function))
_Int, _Float = (type("Size", (_Size, kind), {"__hash__": kind.__hash__}) for kind in (int, float))


class _Branches(torch.overrides.TorchFunctionMode):
    """`limit` is the most periods that can be added before a branch goes the other way, in `layer`."""

    def __init__(self, shorter: list[int]) -> None:
        super().__init__()
        self.sizes: list[int] = []  # as they are read
        self._shorter, self.limit, self.layer = shorter, _ENDLESS, ""

    def branch(self, at: Callable[[int], bool]) -> bool:
        now = at(0)
        if all(at(self.limit + more) != now for more in range(STEP)):  # a padding to a multiple comes and goes
            self.limit = bisect.bisect(range(self.limit), False, key=lambda periods: at(periods) != now) - 1
            self.layer = running_layer()
        return now

    def _read(self, size: int) -> Any:
        growth = size - self._shorter[len(self.sizes)] if len(self.sizes) < len(self._shorter) else 0
        self.sizes.append(size)
        return _size(self, lambda periods: size + growth * periods // STEP) if growth > 0 else size

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if isinstance(result, torch.Size):
            return torch.Size(list(map(self._read, result)))
        if name in ("size", "numel"):
            return self._read(result)
        if name in ("__getitem__", "split") and len(args) > 1 and args[0].ndim:  # chunks longer than this clip
            last = args[1][-1] if isinstance(args[1], tuple) and args[1] else args[1]
            stop, length = last if name == "split" else getattr(last, "stop", None), self._read(args[0].shape[-1])
            if type(stop) is int and stop > int(length):
                bool(length > stop)
        return result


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


def longest_clip(model: Callable[[Tensor], Any], x: Tensor, period: int) -> tuple[float, str]:
    """The most frames for which the model takes the branches that it takes for x, and the layer that limits them.

    Raises Inexact if its output drifts with the position.
    """

    def call(frames: Tensor, branches: _Branches, positions: _Positions) -> Tensor:
        positions.signals.update(storages_in(frames := frames.clone(memory_format=torch.contiguous_format)))
        with intercepting(positions), branches:
            return call_model(model, frames)

    call(x[..., : -STEP * period], first := _Branches([]), shorter := _Positions())
    call(x.flip(-1), _Branches([]), other := _Positions())
    y = call(x, branches := _Branches(first.sizes), positions := _Positions(shorter, other))
    if layer := positions.drifting.get(y.untyped_storage()):
        raise Inexact(f"{layer} computes with the position in the clip, or with the clip's length")
    return math.inf if branches.limit == _ENDLESS else x.shape[-1] + branches.limit * period, branches.layer
