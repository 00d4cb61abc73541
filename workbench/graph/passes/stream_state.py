"""The stream-state pass: makes a graph take a chunk of input and a state, and return new samples and the next state.

Each value becomes a chunk of its own signal, a fixed delay behind the input. A layer prepends the last samples of its
earlier input to its chunk, and computes only the outputs that need no padding. So nothing is computed twice, and every
call of one size has the same shapes. The clip's start and end are not handled here: `Stream` calls the model for those.
"""

import math
import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ...kernels._common import cdiv
from ...kernels.conv.weights import Geometry
from ...reasons import decline
from .. import ops
from ..ir import Example, Graph, Node, Rewriter, meta
from .time_axes import TimeAxes, name_of


def _extend(state: Tensor, at: int, x: Tensor, axis: int, history: int, delayed: bool) -> tuple[Tensor, Tensor]:
    """Return x joined to the `history` time steps that came before it, and the history for the next call.

    The history lies in the flat `state`, from index `at`. With `delayed`, the joined signal is cut to x's length.
    """
    time = min(axis, 1)
    x = x.transpose(axis, time)  # a channels-last signal is now dense
    *outer, length = x.shape[: time + 1]
    shape = (*outer, history, *x.shape[time + 1 :])
    joined = torch.cat([state[at : at + math.prod(shape)].view(shape), x], time)
    result, tail = joined.narrow(time, 0, length) if delayed else joined, joined.narrow(time, length, history).flatten()
    # On a GPU, a view saves a launch. On a CPU, it would keep every layer's signal alive, which causes page faults.
    return result.transpose(time, axis), tail.clone() if tail.is_cpu else tail


def _periods(x: Tensor, period: int) -> int:
    return x.shape[-1] // period


def _window(geometry: Geometry, width: int, start: int, length: int) -> ops.Window:
    """Return a window with no padding. A transposed convolution ends in zeros if its stride exceeds its filter."""
    return ops.Window(geometry, width, 0, 0, geometry.stride * geometry.transposed, slice(start, start + length))


class _StreamState(Rewriter):
    def __init__(self, time: TimeAxes) -> None:
        super().__init__(time.graph)
        self.time, (x,) = time, time.graph.inputs
        self.delays = {x: 0}  # by how many of its own samples each value lags the end of the input
        self.states: dict[torch.dtype, Node] = {}  # the new inputs: one flat tensor for each type
        self.sizes: defaultdict[torch.dtype, int] = defaultdict(int)
        self.histories: defaultdict[torch.dtype, list[Node]] = defaultdict(list)
        self.periods = self.call(_periods, x, time.period)

    def extended(self, source: Node, history: int, delayed: bool = False) -> Node:
        """Return the source's chunk with its previous `history` samples prepended. Those are added to the state."""
        if not history:
            return self.translate(source)
        x, axis = self.time.values[source], self.time.axes[source].axis
        if not isinstance(x, Tensor):
            raise decline("several_signals", layer=name_of(source))
        if x.dtype not in self.states:
            self.states[x.dtype] = self.graph.input("state")
        at = self.sizes[x.dtype]
        self.sizes[x.dtype] += x.numel() // x.shape[axis] * history
        both = self.call(_extend, self.states[x.dtype], at, source, axis, history, delayed)
        self.histories[x.dtype].append(self.call(operator.getitem, both, 1))
        return self.call(operator.getitem, both, 0)

    def dense(self, chunk: Node, source: Node) -> Node:
        x = self.time.values[source]
        return self.call(ops.as_signal, chunk, x.shape[1], x.dtype)

    def set_delay(self, node: Node, *delays: int) -> int:
        """Give the node the longest of these delays, and at least enough to stay within the clip's own length."""
        self.delays[node] = max(*delays, -self.time.axes[node].offset)
        return self.delays[node]

    def aligned(self, source: Node, delay: int) -> Node:
        """Return the source's chunk, held back until it has this delay."""
        return self.extended(source, delay - self.delays[source], delayed=True)

    def convolution(self, node: Node) -> Node:
        x, weight, _, epilogue, *settings = node.args
        window: ops.Window = self.time.evaluate(node.args[2])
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
        chunk = self.call(ops.crop, chunk, slice(skipped, None)) if skipped else chunk
        length = self.call(operator.mul, self.periods, self.time.axes[node].rate)
        late = {each: self.dense(self.aligned(each, delay), each) for each in epilogue.residuals}
        outputs = self.call(_window, window.geometry, window.width, first, length)
        return self.copy(node, (self.dense(chunk, x), weight, outputs, epilogue, *settings), late, required=False)

    def alias_free_snake(self, node: Node) -> Node:
        x, parameters, variant = node.args[:3]
        before, after = variant.geometry(self.time.evaluate(parameters)).halo
        self.set_delay(node, self.delays[x] + after)
        whole = self.copy(node, replaced={x: self.dense(self.extended(x, before + after), x)})
        return self.call(ops.crop, whole, slice(before, -after or None))

    def shift(self, node: Node) -> Node:
        """Rewrite a padding or a crop, which only renumbers the samples that are away from the clip's ends."""
        x, amount = node.args[0], self.time.evaluate(node.args[1])
        shift = -amount if node.target is ops.pad else amount.indices(self.time.values[x].shape[2])[0]
        return self.aligned(x, self.set_delay(node, self.delays[x] + shift) - shift)

    def framewise(self, node: Node) -> Node:
        """Rewrite a framewise node, by delaying its inputs to match the most delayed one. Noise needs no delay."""
        axes, signals = self.time.axes, self.time.signals(node)
        placed, replaced = [each for each in signals if each in self.delays], {}
        if placed:
            rate = axes[node].rate
            unit = math.lcm(*(rate // math.gcd(rate, axes[each].rate) for each in placed))
            delay = max(-axes[node].offset, *(cdiv(self.delays[each] * rate, axes[each].rate) for each in placed))
            self.delays[node] = delay = cdiv(delay, unit) * unit
            replaced = {each: self.aligned(each, delay * axes[each].rate // rate) for each in placed}
        if node.target is ops.pointwise:
            gate = node.args[1].gate
            if gate in replaced:
                replaced[gate] = self.call(Tensor.contiguous, replaced[gate])
            replaced |= {x: self.dense(replaced.get(x, x), x) for x in signals if x is not gate}
        return self.copy(node, replaced=replaced, required=False)

    def size(self, node: Node) -> Any:
        value, longer = self.time.values[node], self.time.longer[node]
        if value == longer:
            return value
        if not isinstance(value, int):
            raise decline("uses_length", layer=name_of(node))
        return self.call(operator.mul, self.periods, longer - value)

    def rewrite(self, node: Node) -> Any:
        if meta(node).static:
            return self.copy(node)
        if self.time.is_size(node):
            return self.size(node)
        if node.target in (ops.pad, ops.crop):
            return self.shift(node)
        if node.target is ops.convolve and node.args[0] in self.delays:
            return self.convolution(node)
        if node.target is ops.alias_free_snake and node.args[0] in self.delays:
            return self.alias_free_snake(node)
        if node.target in (ops.convolve, ops.alias_free_snake) and node in self.time.axes:
            raise decline("filters_noise", layer=name_of(node))
        return self.framewise(node)


def with_stream_state(time: TimeAxes, delay: int) -> tuple[Graph, list[Tensor]]:
    """Return the new graph, whose output lags the end of its input by `delay` samples, and its first state."""
    rewriter, (output,) = _StreamState(time), time.graph.outputs
    for node in time.nodes:
        rewriter.values[node] = rewriter.rewrite(node)
    if rewriter.delays[output] > delay:
        raise decline("longer_delay")
    outputs = [rewriter.aligned(output, delay)]
    outputs += [rewriter.call(torch.cat, histories) for histories in rewriter.histories.values()]
    state = [time.x.new_zeros(size, dtype=dtype) for dtype, size in rewriter.sizes.items()]
    for node, tensor in zip(rewriter.states.values(), state, strict=True):
        meta(node).example = Example.of(tensor)
    return rewriter.finish(outputs), state
