"""Copies the nodes of an analysed graph into a stream's graph, where the batch size and the lengths are other ones."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_arg

from .. import ops
from ..ir import Example, Node, Rewriter, example, meta, nodes_in
from ..tracing.functions import EXPANDS, FILLS, RESHAPES, operands
from .analysis import Analysis
from .shapes import BATCH

Ends = tuple[int, int]  # how far a window's start and end lie after those of the call's periods, in time steps


def _length(periods: int, rate: int, more: int) -> int:
    return periods * rate + more


class Builder(Rewriter):
    """A new node is a window of an old one, or has no time axis, in which case its `ends` are None.

    A value that depends only on the position is `flat`: it has a batch of one, and each row's time steps in turn.
    """

    def __init__(self, analysis: Analysis) -> None:
        super().__init__(analysis.graph)
        self.analysis, self.shapes, self.times = analysis, analysis.shapes, analysis.times
        self.device, self.known = example(analysis.input).device, dict[object, Node]()
        x, period, periods = analysis.input, self.shapes.period, self.shapes.periods
        self.batch = self.call(Tensor.size, x, analysis.rows_of(x), example=BATCH)
        frames = self.call(Tensor.size, x, -1, example=periods * period)
        self.periods = self.call(operator.floordiv, frames, period, example=periods)

    def once(self, key: object, make: Callable[[], Node]) -> Node:
        if key not in self.known:
            self.known[key] = make()
        return self.known[key]

    # Sizes

    def _size(self, unit: Node, per_unit: int, more: int = 0) -> Node:
        value = _length(example(unit), per_unit, more)
        return self.once((unit, per_unit, more), lambda: self.call(_length, unit, per_unit, more, example=value))

    def width(self, node: Node, ends: Ends) -> Node:
        return self._size(self.periods, self.times[node].rate, ends[1] - ends[0])

    def _shape(self, node: Node, ends: Ends | None, is_flat: bool) -> list[Any]:
        shape: list[Any] = list(self.shapes.shape(node))
        if (axis := self.analysis.batch_axis(node)) is not None:
            shape[axis] = shape[axis] // BATCH if is_flat else self._size(self.batch, shape[axis] // BATCH)
        if ends:
            time, width = self.times[node], self.width(node, ends)
            if is_flat:
                width = self.call(operator.mul, width, self.batch, example=BATCH * example(width))
            shape[time.axis] = width if time.fold == 1 else -1
        return shape

    def example_of(self, node: Node, ends: Ends | None) -> Any:
        if not isinstance(found := example(node), Example):
            return found
        shape = list(self.shapes.shape(node))
        if ends and (time := self.times.get(node)):
            shape[time.axis] = time.fold * _length(self.shapes.periods, time.rate, ends[1] - ends[0])
        return found._replace(shape=tuple(shape))

    # Calls

    def emit(self, like: Node, ends: Ends | None, target: Any, *args: Any, **known: Any) -> Node:
        """Add a new call, whose result is a window of the old node `like`."""
        found = self.example_of(like, ends)
        is_elsewhere = isinstance(found, Example) and bool(found.shape) and found.device != self.device
        defaults = {"layer": meta(like).layer, "operation": target.__name__, "needs_host": is_elsewhere}
        return self.call(target, *args, example=found, **defaults | known)

    def copy_call(self, node: Node, ends: Ends | None, windows: dict[Node, Node], args: Any = None) -> Node:
        """Copy a call, perhaps with other arguments. `windows` has its operands that have a time axis."""
        is_flat = node in self.times and node not in self.analysis.signals
        given = node.args if args is None else args, node.kwargs
        args, kwargs = map_arg(given, lambda x: windows[x] if x in windows else self.untimed(x, is_flat))
        static = not meta(node).random and all(meta(each).static for each in nodes_in((args, kwargs)))
        changes = {"example": self.example_of(node, ends), "static": static, "required": False}
        copied = self.call(node.target, *args, **vars(meta(node)) | changes)
        copied.kwargs = kwargs
        return copied

    def _filled(self, node: Node, ends: Ends | None, shape: list[Any], values: list[Any]) -> Node:
        """Add the call that makes a tensor of one value, or of noise."""
        name, needs_host = meta(node).operation.removesuffix("_like"), meta(node).needs_host
        if name in ops.NOISE:
            draw = getattr(torch, name) if needs_host else ops.drawing(getattr(torch, name))
            made = self.emit(node, ends, draw, shape, operation=name, random=True, static=False, needs_host=needs_host)
        else:
            value = [*values, operands(node)][0] if "full" in name else int("ones" in name)
            made = self.emit(node, ends, torch.full, shape, value)
        made.kwargs = {"dtype": example(node).dtype, "device": example(node).device}
        return made

    def copy_framewise(self, node: Node, ends: Ends | None, windows: dict[Node, Node], is_flat: bool) -> Node:
        """Copy a framewise call. One that is given the shape of its result gets that of the window."""
        name, found = meta(node).operation, example(node)
        windows = {x: self.untimed(x, is_flat) for x in nodes_in(operands(node)) if x not in windows} | windows
        first = [windows[x] for x in nodes_in(operands(node))[:1]]
        if name == "repeat" and self.shapes.varies(node.args[1:], self.shapes.wider):  # over the batch, as for an RNN
            counts = [x for x in nodes_in(node.args[1:]) if self.shapes.varies(x, self.shapes.wider)]
            windows |= dict.fromkeys(counts, 1 if is_flat else self.batch)
        if name in (*RESHAPES, *EXPANDS) and found.dtype == example(node.args[0]).dtype:
            target = Tensor.expand if name in EXPANDS else Tensor.reshape
            return self.emit(node, ends, target, *first, self._shape(node, ends, is_flat))
        if name in (*FILLS, *ops.NOISE):
            return self._filled(node, ends, self._shape(node, ends, is_flat), first)
        if name in ("to", "type_as") and len(node.all_input_nodes) > 1:
            return self.emit(node, ends, Tensor.to, *first, found.device, found.dtype, needs_host=meta(node).needs_host)
        return self.copy_call(node, ends, windows)

    def untimed(self, node: Node, is_flat: bool = False) -> Any:
        """Return the new value of a node that has no time axis. The sizes that get here are constant."""
        if node.graph is self.graph.fx or meta(node).attribute:
            return self.translate(node)
        if self.shapes.is_size(node):
            value = self.shapes.value(node)
            return self.once(node, lambda: self.graph.constant(value)) if isinstance(value, Tensor) else value
        is_flat = is_flat and self.analysis.batch_axis(node) is not None
        return self.once((node, is_flat), lambda: self.make_untimed(node, is_flat))

    def make_untimed(self, node: Node, is_flat: bool) -> Node:
        return self.copy_framewise(node, None, {}, is_flat)
