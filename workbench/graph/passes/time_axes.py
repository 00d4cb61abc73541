"""Finds the time axis and the rate of every value in a fused graph, by running it at two lengths.

Our own operations have a known geometry. Any other must be framewise: each of its output's time steps depends on one
time step of its inputs. That is tested on its real operands, so no list of operations is needed.
"""

from collections import ChainMap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...reasons import decline
from .. import ops
from ..ir import Graph, Node, Subgraph, ancestors, map_leaves, meta, nodes_in, tensors_in
from ..program import Program, evaluate

_SHIFTS = (ops.pad, ops.crop)
_KNOWN = (ops.convolve, ops.alias_free_snake, ops.pointwise, *_SHIFTS)


class TimeAxis(NamedTuple):
    """Says which axis of a value is time. For an input of k periods, its length is k · rate + offset."""

    axis: int
    rate: int
    offset: int

    def length(self, periods: int) -> int:
        return periods * self.rate + self.offset


def name_of(node: Node) -> str:
    """Return what a message calls the node."""
    info = meta(node)
    return f"{info.layer or 'the model'} ({info.operation})" if info.operation not in ("", "module") else info.layer


class TimeAxes:
    """Finds the time axes in a graph with one input. The graph must be deterministic, so turn its noise off.

    `longer` is an input of `periods` + 1 periods, each of `period` frames. `x` is that input without its last period,
    and `values` holds each node's value for x. `axes` has each node whose tensors have a time axis.
    """

    def __init__(self, graph: Graph, longer: Tensor, period: int) -> None:
        self.graph, self.period, self.periods = graph, period, longer.shape[-1] // period - 1
        self.x, every = longer[..., :-period].contiguous(), [*graph.inputs, *graph.calls]
        program = Program(Subgraph(graph.constants, graph.inputs, graph.calls, every))
        self.values, self.longer = (dict(zip(every, program([x]), strict=True)) for x in (self.x, longer))
        self.nodes = ancestors(graph.calls, nodes_in(graph.outputs), self._operands)
        self.axes = {node: axis for node in (*graph.inputs, *self.nodes) if (axis := self._axis(node))}
        for node in self.nodes:
            if node.target not in _KNOWN and self.signals(node):
                self._check_framewise(node)
            elif node in self.axes and not self.signals(node) and not meta(node).random:
                raise decline("uses_position", layer=name_of(node))

    def is_size(self, node: Node) -> bool:
        """Return whether the node computes with sizes alone."""
        is_computed = node in self.values and not meta(node).static and node.target is not torch.Size
        return is_computed and not tensors_in(self.values[node])

    def _operands(self, node: Node) -> list[Node]:
        """Return the node's inputs, without the sizes that only say where the clip ends."""
        if node.target is ops.convolve:
            return nodes_in((node.args[:2], node.args[3]))
        return [] if self.is_size(node) else [node.args[0]] if node.target in _SHIFTS else node.all_input_nodes

    def signals(self, node: Node) -> list[Node]:
        """Return the node's inputs that have a time axis."""
        return [each for each in dict.fromkeys(self._operands(node)) if each in self.axes]

    def evaluate(self, value: Any, replaced: dict[Node, Any] | None = None) -> Any:
        """Return arguments with each node's value for x, or its value in `replaced`."""
        return evaluate(self.graph, value, ChainMap(replaced or {}, self.values))

    def _axis(self, node: Node) -> TimeAxis | None:
        found = {
            TimeAxis(axis, new - old, old - (new - old) * self.periods)
            for pair in zip(tensors_in(self.values[node]), tensors_in(self.longer[node]), strict=False)
            for axis, (old, new) in enumerate(zip(pair[0].shape, pair[1].shape, strict=False))
            if old != new
        }
        if len(found) > 1:
            raise decline("two_time_axes", layer=name_of(node))
        return next(iter(found), None)

    def _check_framewise(self, node: Node) -> None:
        """Decline unless reversing one half of the node's inputs leaves the other half of its output as it is."""
        signals, own = self.signals(node), self.axes.get(node)
        if not own or any(own.offset * self.axes[each].rate != self.axes[each].offset * own.rate for each in signals):
            raise decline("mixes_time", layer=name_of(node))

        def halves(value: Tensor, time: TimeAxis) -> tuple[Tensor, ...]:
            return value.tensor_split([self.periods // 2 * time.rate], time.axis)

        def with_reversed_half(source: Node, half: int | None) -> Any:
            def reverse(value: Any) -> Any:
                if isinstance(value, Tensor):
                    value = value.clone()
                    if half is not None:
                        part = halves(value, self.axes[source])[half]
                        part.copy_(part.flip(self.axes[source].axis))
                return value

            return map_leaves(reverse, self.values[source])

        def run(half: int | None) -> list[Tensor]:
            args, kwargs = self.evaluate((node.args, node.kwargs), {x: with_reversed_half(x, half) for x in signals})
            return tensors_in(node.target(*args, **kwargs))

        expected = run(None)  # on clones too, as PyTorch may round a strided view differently
        for half in range(2):
            for pair in zip(run(half), expected, strict=True):
                if not torch.equal(*(halves(each, own)[1 - half] for each in pair)):
                    raise decline("mixes_time", layer=name_of(node))
