"""Finds a branch on the clip's length, by calling the model on a very long clip on the meta device.

The meta device computes only shapes. A branch shows up as a different sequence of operations than a short clip gets.
"""

import bisect
import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...graph.guards.reads import Reads
from ...graph.guards.watcher import watching
from ...graph.module_state import clone_module, restored
from ...kernels._common import torch_internals
from ...kernels._common.torch_internals import map_tensors, storages_in, tensors_in
from .drift import STEP
from .probe import EarlyExit, call_model, intercepting, owner_of, running_layer

_LONGEST = 1 << 26  # frames or samples, which is most of an hour
_ROUND = 5040  # periods. It has many divisors, so a model that pads to a multiple pads alike at both lengths
_MAX_REAL = 1 << 20  # a new tensor with more elements than this is put on the meta device, whatever the model asks for


class _Operation(NamedTuple):
    name: str
    numel: int
    scalars: list[float]


class _Shapes:
    """Lists the operations on the signal. Given the lists of two short clips, it stops at the first divergence."""

    def __init__(self, short: "_Shapes | None" = None, shorter: "_Shapes | None" = None, steps: float = 0) -> None:
        self.operations: list[_Operation] = []
        self.signals = weakref.WeakSet[Any]()  # the storages that depend on the input
        self.layer = ""  # the layer in which the operations diverge
        self._short, self._shorter, self._steps = short, shorter, steps

    def __call__(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        given, on_meta = tensors_in((args, kwargs)), kwargs | ({"device": "meta"} if "device" in kwargs else {})
        if any(each.is_meta for each in given):
            if name == "_local_scalar_dense":
                return args[0].new_zeros((), device="cpu").item()
            args, kwargs = map_tensors(lambda x: x.to("meta") if x.ndim else x, (args, on_meta))
        elif "device" in kwargs and not given and func(*args, **on_meta).numel() > _MAX_REAL:
            kwargs = on_meta
        outputs = tensors_in(result := func(*args, **kwargs))
        if outputs and not func.is_view and not self.signals.isdisjoint(storages_in(given)):
            self.signals.update(storages_in(outputs))
            scalars = [each for each in args if isinstance(each, float)] * (torch.Tag.pointwise in func.tags)
            self.operations.append(_Operation(name, outputs[0].numel(), scalars))
            if self._departs(len(self.operations) - 1):
                self.layer = running_layer()
                raise EarlyExit
        return result

    def _departs(self, index: int) -> bool:
        if not (self._short and self._shorter):
            return False
        if index >= len(self._short.operations):
            return True
        ours, short = self.operations[index], self._short.operations[index]
        if ours.name != short.name or (ours.numel and not short.numel):
            return True
        shorter = next((each for each in self._shorter.operations[index : index + 1] if each.name == short.name), None)
        if shorter is None:
            return False
        is_cut_short = ours.numel < short.numel + self._steps * (short.numel - shorter.numel) / 2
        return is_cut_short or ours.scalars != short.scalars == shorter.scalars


@contextlib.contextmanager
def _isolated(model: Any, roots: list[nn.Module]) -> Iterator[Any]:
    """Yield the model to call, so that no tensor of the meta device stays in a cache or reaches a forward hook.

    A module is cloned. A function cannot be, so the attributes of the modules that it calls are put back afterwards.
    """
    owner, method = owner_of(model)
    if owner is None:
        with restored(part for root in roots for part in root.modules()), watching(model, Reads(), undone=[]):
            yield model
        return
    for part in (clone := clone_module(owner)).modules():
        vars(part)[torch_internals.FORWARD_HOOKS].clear()
    with watching(owner, Reads(), undone=[]):  # this undoes the writes to caches in global variables
        yield getattr(clone, method)


def longest_clip(
    model: Callable[[Tensor], Any], roots: list[nn.Module], x: Tensor, period: int, hop: int
) -> tuple[float, str]:
    """Return the most frames for which the model takes the same branches as for x, and the layer that branches."""

    def call(more: int, shapes: _Shapes) -> _Shapes:
        clip = x.new_empty((*x.shape[:-1], x.shape[-1] + more * period), device="meta")
        shapes.signals.add(clip.untyped_storage())
        with contextlib.suppress(EarlyExit), _isolated(model, roots) as isolated, intercepting(shapes):
            call_model(isolated, clip)
        return shapes

    def branching_layer(more: int) -> str:
        shapes = call(more, _Shapes(short, shorter, more / STEP))
        return shapes.layer or "it" * (len(shapes.operations) < len(short.operations))

    torch_internals.dynamo()  # the meta device imports it, which must not happen under our dispatch mode
    try:
        short, shorter = call(0, _Shapes()), call(-STEP, _Shapes())
    except Exception:  # the model cannot run on the meta device, as when it uses NumPy or a custom kernel
        return math.inf, ""
    more = max(_LONGEST // max(period, hop) // _ROUND, 1) * _ROUND
    while more:
        try:
            if not branching_layer(more):
                break
            first = bisect.bisect(range(more), False, lo=1, key=lambda periods: bool(branching_layer(periods)))
            return x.shape[-1] + (first - 1) * period, branching_layer(first)
        except Exception:  # the model itself rejects a clip this long
            more //= 4
    return math.inf, ""
