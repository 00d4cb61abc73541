"""Finds the time axis and the rate of every value in a fused graph, by running it at two lengths.

Our own steps have a known geometry. Any other operation must be framewise: each of its output's time steps depends on
one time step of its inputs. That is tested on its real operands, so no list of operations is needed.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime import Unsupported
from ..vocoder import steps
from ..vocoder.graph import Graph, Node, live_nodes, map_leaves, nodes_in
from ..vocoder.program import Program
from ..vocoder.recorder import tensors_in
from .probe import intercepting
from .receptive_field import ReceptiveField, random_frames

OUR_STEPS = (steps.convolve, steps.alias_free_snake, steps.pad, steps.crop)  # those that are not framewise


class TimeAxis(NamedTuple):
    """For k periods, its length is k · rate + offset."""

    axis: int
    rate: int
    offset: int


def name_of(node: Node) -> str:
    return f"{node.layer or 'the model'} ({node.name})" if node.name not in ("", "module") else node.layer


class TimeAxes:
    """`values` are those for `x`, with no noise. `axes` has each node whose tensors have a time axis."""

    def __init__(self, graph: Graph, field: ReceptiveField, like: Tensor) -> None:
        self.graph, self.periods = graph, field.span + 8
        every, longer = [*graph.inputs, *graph.nodes], random_frames(like, (self.periods + 1) * field.period)
        self.x = longer[..., : -field.period].contiguous()
        with intercepting():
            program = Program(graph.inputs, graph.nodes, list(every))
            self.values, self.longer = (dict(zip(every, program([x]), strict=True)) for x in (self.x, longer))
            self.nodes = live_nodes(graph.nodes, graph.outputs, self.operands, keep_required=False)
            self.axes = {node: axis for node in (*graph.inputs, *self.nodes) if (axis := self._axis(node))}
            for node in self.nodes:
                if node.target not in (*OUR_STEPS, steps.pointwise) and self.signals(node):
                    self._check_framewise(node)
                elif node in self.axes and not self.signals(node) and not node.random:
                    raise Unsupported(f"{name_of(node)} depends on the position in the clip")

    def is_size(self, node: Node) -> bool:
        return node in self.values and not node.static and not tensors_in(self.values[node])

    def operands(self, node: Node) -> list[Node]:
        """Without the sizes that only say where the clip ends."""
        if node.target is steps.convolve:
            return nodes_in((node.args[:2], node.args[3]))
        return [] if self.is_size(node) else node.inputs[:1] if node.target in OUR_STEPS[2:] else node.inputs

    def signals(self, node: Node) -> list[Node]:
        return [each for each in dict.fromkeys(self.operands(node)) if each in self.axes]

    def evaluate(self, value: Any, replaced: dict[Node, Any] | None = None) -> Any:
        def of(leaf: Any) -> Any:
            if not isinstance(leaf, Node):
                return leaf
            return replaced[leaf] if replaced and leaf in replaced else self.values.get(leaf, *leaf.args[:1])

        return map_leaves(of, value)

    def _axis(self, node: Node) -> TimeAxis | None:
        found = {
            TimeAxis(axis, new - old, old - (new - old) * self.periods)
            for pair in zip(tensors_in(self.values[node]), tensors_in(self.longer[node]), strict=False)
            for axis, (old, new) in enumerate(zip(pair[0].shape, pair[1].shape, strict=False))
            if old != new
        }
        if len(found) > 1:
            raise Unsupported(f"{name_of(node)} has more than one time axis")
        return next(iter(found), None)

    def _check_framewise(self, node: Node) -> None:
        """Reversing one half of its inputs must leave the other half of its output as it is, to the bit."""
        signals, own = self.signals(node), self.axes.get(node)
        refusal = Unsupported(f"{name_of(node)} mixes time steps, and is not one of our kernels")
        if not own or any(own.offset * self.axes[each].rate != self.axes[each].offset * own.rate for each in signals):
            raise refusal

        def halves(value: Tensor, time: TimeAxis) -> tuple[Tensor, ...]:
            return value.tensor_split([self.periods // 2 * time.rate], time.axis)

        def with_reversed_half(source: Node, half: int) -> Any:
            def reverse(value: Any) -> Any:
                if isinstance(value, Tensor):
                    part = halves(value := value.clone(), self.axes[source])[half]
                    part.copy_(part.flip(self.axes[source].axis))
                return value

            return map_leaves(reverse, self.values[source])

        assert node.target
        for half in range(2):
            args, kwargs = self.evaluate((node.args, node.kwargs), {x: with_reversed_half(x, half) for x in signals})
            for pair in zip(tensors_in(node.target(*args, **kwargs)), tensors_in(self.values[node]), strict=True):
                if not torch.equal(*(halves(each, own)[1 - half] for each in pair)):
                    raise refusal
