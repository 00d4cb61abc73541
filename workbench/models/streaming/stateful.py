"""Rewrites a fused graph so that it takes a few periods and a state, and returns their samples and the next state.

Each value becomes a chunk of its own signal, a fixed delay behind the input. A layer joins its chunk to the last
samples that it was given before, and computes only the outputs that need no padding. So nothing is computed twice, and
every call of one size has the same shapes. There is no logic for the clip's ends: `Stream` calls the model for those.
"""

import dataclasses
import math
import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ...kernels._common import cdiv
from ...kernels.conv.weights import Geometry
from ...runtime import Unsupported
from ..vocoder import steps
from ..vocoder.graph import Example, Graph, Node, live_nodes, map_leaves
from .probe import ALIAS_FREE_HALO
from .receptive_field import ReceptiveField
from .time_axes import TimeAxes, name_of


def _extend(state: Tensor, at: int, x: Tensor, axis: int, history: int, delayed: bool) -> tuple[Tensor, Tensor]:
    """x after its last `history` steps, or if `delayed` the start of that, at x's length; and the next history."""
    time = min(axis, 1)
    x = x.transpose(axis, time)  # a channels-last signal is now dense
    *outer, length = x.shape[: time + 1]
    shape = (*outer, history, *x.shape[time + 1 :])
    joined = torch.cat([state[at : at + math.prod(shape)].view(shape), x], time)
    result, tail = joined.narrow(time, 0, length) if delayed else joined, joined.narrow(time, length, history).flatten()
    # A view saves a GPU a launch. But it keeps every layer's signal until the end, which costs a CPU page faults.
    return result.transpose(time, axis), tail.clone() if tail.is_cpu else tail


def _periods(x: Tensor, period: int) -> int:
    return x.shape[-1] // period


def _window(geometry: Geometry, width: int, start: int, length: int) -> steps.Window:
    """A transposed convolution's output may end in zeros, if its filter is shorter than its stride."""
    return steps.Window(geometry, width, 0, 0, geometry.stride * geometry.transposed, slice(start, start + length))


class _Rewriter:
    def __init__(self, time: TimeAxes, field: ReceptiveField) -> None:
        self.time, (self.input,) = time, time.graph.inputs
        self.nodes: list[Node] = []
        self.new: dict[Node, Any] = {}
        self.delays = {self.input: 0}  # by how many of its own samples each value lags the end of the input
        self.states: defaultdict[torch.dtype, Node] = defaultdict(lambda: Node(None))  # one flat tensor for each type
        self.sizes: defaultdict[torch.dtype, int] = defaultdict(int)
        self.histories: defaultdict[torch.dtype, list[Node]] = defaultdict(list)
        self.periods = self.emit(_periods, self.input, field.period)

    def emit(self, target: Any, *args: Any) -> Node:
        self.nodes.append(Node(target, args))
        return self.nodes[-1]

    def renamed(self, value: Any, replaced: dict[Node, Node] | None = None) -> Any:
        new = replaced or {}
        return map_leaves(lambda x: new.get(x, self.new.get(x, x)) if isinstance(x, Node) else x, value)

    def extended(self, source: Node, history: int, delayed: bool = False) -> Node:
        if not history:
            return self.renamed(source)
        x, axis = self.time.values[source], self.time.axes[source].axis
        if not isinstance(x, Tensor):
            raise Unsupported(f"{name_of(source)} returns several signals that are used together")
        at = self.sizes[x.dtype]
        self.sizes[x.dtype] += x.numel() // x.shape[axis] * history
        both = self.emit(_extend, self.states[x.dtype], at, self.renamed(source), axis, history, delayed)
        self.histories[x.dtype].append(self.emit(operator.getitem, both, 1))
        return self.emit(operator.getitem, both, 0)

    def dense(self, chunk: Node, source: Node) -> Node:
        x = self.time.values[source]
        return self.emit(steps.as_signal, chunk, x.shape[1], x.dtype)

    def copy(self, node: Node, args: Any, replaced: dict[Node, Node]) -> Node:
        args, kwargs = self.renamed((args, node.kwargs), replaced)
        self.nodes.append(dataclasses.replace(node, args=args, kwargs=kwargs, required=False))
        return self.nodes[-1]

    def set_delay(self, node: Node, *delays: int) -> int:
        """A sample past the end of a clip of this length does not exist, even if its inputs do."""
        self.delays[node] = max(*delays, -self.time.axes[node].offset)
        return self.delays[node]

    def aligned(self, source: Node, delay: int) -> Node:
        return self.extended(source, delay - self.delays[source], delayed=True)

    def convolution(self, node: Node) -> Node:
        x, weight, _, epilogue, *settings = node.args
        window: steps.Window = self.time.evaluate(node.args[2])
        left, start, _ = window.locate(self.time.values[x].shape[2])
        (stride, dilation, _, transposed), given = window.geometry, self.delays[x]
        span, residuals = dilation * (window.width - 1) + 1, [self.delays[each] for each in epilogue.residuals]
        if transposed:
            delay = self.set_delay(node, given * stride + start, *residuals)
            history = (delay - start + span - 1) // stride - given
            first, skipped = start - delay + (given + history) * stride, 0
        else:
            left -= start * stride
            delay = self.set_delay(node, cdiv(given + span - left, stride) - 1, *residuals)
            first, history = 0, delay * stride + left - given
            history, skipped = max(history, 0), max(-history, 0)  # a filter shorter than its stride skips inputs
        chunk = self.extended(x, history)
        chunk = self.emit(steps.crop, chunk, slice(skipped, None)) if skipped else chunk
        length = self.emit(operator.mul, self.periods, self.time.axes[node].rate)
        late = {each: self.dense(self.aligned(each, delay), each) for each in epilogue.residuals}
        outputs = self.emit(_window, window.geometry, window.width, first, length)
        return self.copy(node, (self.dense(chunk, x), weight, outputs, epilogue, *settings), late)

    def alias_free_snake(self, node: Node) -> Node:
        self.set_delay(node, self.delays[x := node.args[0]] + ALIAS_FREE_HALO)
        whole = self.copy(node, node.args, {x: self.dense(self.extended(x, 2 * ALIAS_FREE_HALO), x)})
        return self.emit(steps.crop, whole, slice(ALIAS_FREE_HALO, -ALIAS_FREE_HALO))

    def shift(self, node: Node) -> Node:
        """Away from the clip's ends, a padding or a crop only renumbers the samples."""
        x, amount = node.args[0], self.time.evaluate(node.args[1])
        shift = -amount if node.target is steps.pad else amount.indices(self.time.values[x].shape[2])[0]
        return self.aligned(x, self.set_delay(node, self.delays[x] + shift) - shift)

    def framewise(self, node: Node) -> Node:
        """Its inputs are delayed to the latest of them. Noise is drawn for whichever samples need it."""
        axes, signals = self.time.axes, self.time.signals(node)
        placed, replaced = [each for each in signals if each in self.delays], {}
        if placed:
            rate = axes[node].rate
            unit = math.lcm(*(rate // math.gcd(rate, axes[each].rate) for each in placed))
            delay = max(-axes[node].offset, *(cdiv(self.delays[each] * rate, axes[each].rate) for each in placed))
            self.delays[node] = delay = cdiv(delay, unit) * unit
            replaced = {each: self.aligned(each, delay * axes[each].rate // rate) for each in placed}
        if node.target is steps.pointwise:
            gate = node.args[1].gate
            if gate in replaced:
                replaced[gate] = self.emit(Tensor.contiguous, replaced[gate])
            replaced |= {x: self.dense(replaced.get(x, self.renamed(x)), x) for x in signals if x is not gate}
        return self.copy(node, node.args, replaced)

    def size(self, node: Node) -> Any:
        value, longer = self.time.values[node], self.time.longer[node]
        if value == longer:
            return value
        if not isinstance(value, int):
            raise Unsupported(f"{name_of(node)} computes with the length of the clip")
        return self.emit(operator.mul, self.periods, longer - value)

    def rewrite(self, node: Node) -> Any:
        if node.static:
            self.nodes.append(node)
            return node
        if self.time.is_size(node):
            return self.size(node)
        if node.target in (steps.pad, steps.crop):
            return self.shift(node)
        if node.target is steps.convolve and node.args[0] in self.delays:
            return self.convolution(node)
        if node.target is steps.alias_free_snake and node.args[0] in self.delays:
            return self.alias_free_snake(node)
        if node.target in (steps.convolve, steps.alias_free_snake) and node in self.time.axes:
            raise Unsupported(f"{name_of(node)} filters noise")
        return self.framewise(node)


def stateful_graph(time: TimeAxes, field: ReceptiveField) -> tuple[Graph, list[Tensor]]:
    """The graph, whose output lags by `field.delay`, and a first state."""
    rewriter, (output,) = _Rewriter(time, field), time.graph.outputs
    for node in time.nodes:
        rewriter.new[node] = rewriter.rewrite(node)
    if rewriter.delays[output] > field.delay:
        raise Unsupported("its layers would wait for more frames than they need")
    outputs = [rewriter.aligned(output, field.delay)]
    outputs += [rewriter.emit(torch.cat, histories) for histories in rewriter.histories.values()]
    state = [time.x.new_zeros(size, dtype=dtype) for dtype, size in rewriter.sizes.items()]
    for node, tensor in zip(rewriter.states.values(), state, strict=True):
        node.example = Example.of(tensor)
    inputs = [rewriter.input, *rewriter.states.values()]
    return Graph(inputs, live_nodes(rewriter.nodes, outputs), list(outputs), list), state
