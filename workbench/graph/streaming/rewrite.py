"""Rewrites an analysed graph as one that takes a chunk of each of several streams, and returns their new samples.

Its inputs are the frames, the `rows` of `kernels/streaming/reference.py`, and a Step. If the frames are codes, a second
output says whether any of them is invalid.

In a call that has the periods p to p + n, a value's chunk is its time steps from p · rate − delay to
(p + n) · rate − delay. An operation asks for a window of each operand, which is the call's periods with both ends
moved. Most values are computed once, chunk by chunk, and the part of a window that lies before the chunk comes from the
state. Padding, crops and what depends only on the position need no state, and are computed for each window.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.node import map_arg

from ...kernels._common import cdiv
from ...reasons import decline
from .. import ops
from ..ir import Example, Node, example, meta, nodes_in
from . import state
from .analysis import Analysis
from .attention import MAX_KEYS
from .builder import Builder, Ends
from .codes import valid_codes
from .pool import Layout, Pool
from .rules import Rule, Shift
from .shapes import BATCH, is_opaque, no_rule
from .state import Window

_MAX_STEPS = 64  # new time steps in one call of attention. Each KV cache has room for them besides its window


def _arange(positions: Tensor, like: Example, start: float = 0, step: float = 1) -> Tensor:
    if (start, step) != (0, 1):
        positions = start + step * (positions.double() if like.dtype.is_floating_point else positions)
    return positions.to(like.device, like.dtype)


def _look_up(table: Tensor, axis: int, positions: Tensor) -> Tensor:
    return table.index_select(axis, positions.clamp(0, table.shape[axis] - 1).to(table.device))


def _resized(x: Tensor, up: int, down: int, mode: str) -> Tensor:
    return F.interpolate(x, x.shape[2] * up // down, mode=mode)


def _any_differ(first: Tensor, second: Tensor) -> Tensor:
    return (first != second).any()


def _block(head: Tensor, block: Tensor) -> Tensor:
    return block.to(head.dtype).expand_as(head)


class StreamGraph(Builder):
    """Its `graph` is the new graph. `windows` has the window of each attention node."""

    def __init__(self, analysis: Analysis, windows: dict[Node, float], pool: Pool, backend: str) -> None:
        super().__init__(analysis)
        self._rules, self._delays = analysis.rules, analysis.delays
        self._windows, self._pool, self._backend = windows, pool, backend
        self._rows, self._step = self.graph.input("rows"), self.graph.input("step")
        calls = [*analysis.of_kind("local"), *analysis.of_kind("recurrent")]
        self._containers = {result: node for node in calls if (result := analysis.result_of(node)[0]) is not node}

        field = analysis.field()
        self.start_periods = 0  # a call after fewer periods than this needs its Step's `start`
        self.needs_equal_counts = bool(analysis.of_kind("recurrent"))  # whether no row may end in padding
        needed = max(cdiv(field.delay + self.times[analysis.output].offset, field.hop) + 2, field.min_periods)
        allowed = min([_MAX_STEPS // self.times[node].rate for node in windows], default=math.inf)
        self.max_periods = max(allowed, needed)  # in a call. A clip's first chunk and its flush are one call each

        self.valid_codes = valid_codes(analysis)
        invalid = self._clamp_codes()
        for node in self._rules:  # in order, so that the recursion stays shallow
            if node in self.times and self._is_chunked(node):
                self._chunk(node)
        self.finish([self._read(analysis.output, (-field.delay, -field.delay)), *invalid])

    def _clamp_codes(self) -> list[Node]:
        """On a GPU, looking up an invalid code would end the whole process. Return the flag that there is one."""
        if not (bounds := self.valid_codes):
            return []
        codes = self.translate(x := self.analysis.input)
        self.values[x] = self.emit(x, None, torch.clamp, codes, *map(self.graph.constant, bounds))
        return [self.call(_any_differ, x, codes, operation="any", example=Example((), torch.bool, self.device))]

    # State

    def _state(self, key: object, like: Node, shape: list[int], dtype: Any = None, cache_rate: int = 0) -> Node:
        layout = Layout(tuple(shape), dtype or example(like).dtype, example(like).device, cache_rate)
        return self.graph.constant(self._pool.state(key, layout), "state", static=False)

    def _axes(self, node: Node) -> tuple[int, int]:
        return self.analysis.rows_of(node), self.times[node].axis

    def _row_shape(self, node: Node) -> list[int]:
        """Return the sizes of a node's axes, other than its batch axis and its time axis."""
        axes = self._axes(node) if node in self.times else [self.analysis.rows_of(node)]
        return [size for axis, size in enumerate(self.shapes.shape(node)) if axis not in axes]

    def _carried(self, key: object, like: Node, initial: Node, until: int) -> tuple[Node, Callable[[Node], Node]]:
        """Return the value that the call before has kept, and a function that adds the node that keeps the next."""
        self.start_periods = max(self.start_periods, until + 1)
        where = self._state(key, like, self._row_shape(like)), self._rows, self.analysis.rows_of(like)
        recalled = self.emit(like, None, state.recall, initial, self._step, until, *where)
        return recalled, lambda value: self.emit(like, None, state.keep, value, *where, required=True)

    def make_untimed(self, node: Node, is_flat: bool) -> Node:
        """Keep a value that a clip's first chunk decides: a random draw, or one of its first time steps."""
        if rule := self._rules.get(node):
            delay = max(self._delays[x := rule.sources[0]], 0)
            settings = self._signal(x, (-delay, -delay)), self.times[x].axis, delay, rule.details
            value = self.copy_call(node, None, {x: self.emit(x, None, state.cut, *settings)})
        else:
            value = super().make_untimed(node, is_flat)
        if node not in self.analysis.held:
            return value
        if not self.analysis.has_rows(node):
            raise decline("random_for_clip", layer=meta(node).layer)
        recalled, keep = self._carried(node, node, value, until=0)
        return keep(recalled)

    # Windows

    def _window(self, node: Node, first: int, settled_from: float = 0) -> Window:
        """Describe a window. The clip's start has an effect on it while it begins before time step `settled_from`."""
        time = self.times[node]
        if settled_from > first:
            self.start_periods = max(self.start_periods, cdiv(int(settled_from) - first, time.rate))
        return Window(time.axis, time.rate, first, functools.partial(self.analysis.offset, node))

    def _is_chunked(self, node: Node) -> bool:
        """Return whether the node is computed chunk by chunk, and not for each window."""
        kind = self._rules[node].kind
        # Computing a few more time steps of an alias-free Snake is quicker than joining its result to a state as well.
        if kind == "shift" or (node.target is ops.call_activation and kind == "local" and len(node.users) == 1):
            return False
        return node in self.analysis.signals and self.analysis.has_rows(node) and self._delays[node] >= 0

    def _chunk(self, node: Node) -> Node:
        delay = self._delays[node]
        return self.translate(node) if node is self.analysis.input else self._compute(node, (-delay, -delay))

    def _compute(self, node: Node, ends: Ends) -> Node:
        if node in self._containers:  # the call that returns the container makes the window
            self._compute(self._containers[node], ends)
        rule = self._rules[node]
        return self.once((node, ends), lambda: getattr(self, f"_{rule.kind}")(node, rule, ends))

    def _read(self, node: Node, ends: Ends) -> Node:
        """Return a window of the node, which is flat if it depends only on the position."""
        if not self._is_chunked(node):
            return self._compute(node, ends)
        history, drop = (-self._delays[node] - end for end in ends)
        if history <= 0:
            return self._cropped(node, ends, self._chunk(node), -history, drop)
        if (key := (node, ends, "extended")) not in self.known:
            kept = self._state(key, node, [history, math.prod(self._row_shape(node))])
            settings = self._rows, self._backend, self._axes(node), self.times[node].rate, drop
            self.known[key] = self.emit(node, ends, state.extend, self._chunk(node), kept, *settings)
        return self.known[key]

    def _cropped(self, node: Node, ends: Ends, x: Node, left: int, right: int) -> Node:
        if not left and not right:
            return x
        index = (*[slice(None)] * self.times[node].axis, slice(left, -right or None))
        return self.emit(node, ends, operator.getitem, x, index, operation="__getitem__")

    def _signal(self, node: Node, ends: Ends, user: Node | None = None) -> Node:
        """Return a window with a row for each stream. A value with no batch axis is broadcast to the `user`'s axes."""
        if node in self.analysis.signals:
            return self._read(node, ends)
        like = node if user is None or self.analysis.batch_axis(node) is not None else user
        axis, ndim, own = self.analysis.rows_of(like), len(self.shapes.shape(like)), self.example_of(node, ends).shape
        shape = [1] * (ndim - len(own)) + list(own)
        if (like is user and shape[axis] != 1) or self.times[node].fold > 1:
            raise no_rule(like)
        shape[axis] = BATCH
        if (key := (node, ends, axis, ndim)) not in self.known:
            settings = self._read(node, ends), self.times[node].axis, self.batch, axis, ndim
            self.known[key] = self.emit(node, ends, state.by_row, *settings)
            meta(self.known[key]).example = example(node)._replace(shape=tuple(shape))
        return self.known[key]

    def _is_zero_before_clip(self, node: Node) -> bool:
        """Return whether a window of the node has zeros before the clip's start, as a new stream's state does."""
        rule = self._rules[node]
        if rule.kind == "shift" and rule.details == Shift(0, rule.details.right):  # it only cuts the end off
            return self._is_zero_before_clip(rule.sources[0])
        return self._is_chunked(node) and not self._delays[node]

    def _padded(self, node: Node, ends: Ends, mode: str = "constant", value: float = 0) -> Node:
        """Return a window of the node, with padding wherever it lies outside the clip."""
        is_zeros, rule = (mode, value) == ("constant", 0), self._rules[node]
        if (
            is_zeros
            and rule.kind == "shift"
            and rule.details == Shift(abs(rule.details.left), abs(rule.details.right), mode)
        ):
            return self._read(node, ends)  # it is a padding with zeros itself
        window = self._window(node, ends[0], -math.inf if is_zeros and self._is_zero_before_clip(node) else 0)
        settings = self._signal(node, ends), self._step, window, mode, value
        return self.once((node, ends, mode, value), lambda: self.emit(node, ends, state.fill, *settings))

    # A method for each kind of rule

    def _framewise(self, node: Node, rule: Rule, ends: Ends) -> Node:
        is_signal = node in self.analysis.signals
        windows = {x: self._signal(x, ends, node) if is_signal else self._read(x, ends) for x in rule.sources}
        if size := self.analysis.table_sizes.get(node):  # a window may hold positions outside the clip
            least = 0 if meta(node).operation == "embedding" else -size
            windows = {x: self.emit(x, ends, torch.clamp, index, least, size - 1) for x, index in windows.items()}
        return self.copy_framewise(node, ends, windows, not is_signal)

    _noise = _framewise

    def _positions(self, node: Node, ends: Ends) -> Node:
        width = self.width(node, ends)
        known = {"example": Example((BATCH * example(width),), torch.int64, self.device), "operation": "positions"}
        return self.call(state.positions, self._rows, self.times[node].rate, ends[0], width, **known)

    def _arange(self, node: Node, rule: Rule, ends: Ends) -> Node:
        return self.emit(node, ends, _arange, self._positions(node, ends), example(node), *rule.details)

    def _table(self, node: Node, rule: Rule, ends: Ends) -> Node:
        table = self.copy_call(node, None, {}, (node.args[0], rule.details))
        return self.emit(node, ends, _look_up, table, self.times[node].axis, self._positions(node, ends))

    def _reshape(self, node: Node, rule: Rule, ends: Ends) -> Node:
        (x,), (_, _, up, down) = rule.sources, rule.reach
        blocks = rule.reach.first(ends[0]) // down, rule.reach.last(ends[1] - 1) // down + 1
        inputs, whole = (blocks[0] * down, blocks[1] * down), (blocks[0] * up, blocks[1] * up)
        y = self.copy_framewise(node, whole, {x: self._signal(x, inputs)}, False)
        return self._cropped(node, ends, y, ends[0] - whole[0], whole[1] - ends[1])

    def _shift(self, node: Node, rule: Rule, ends: Ends) -> Node:
        (x,), shift = rule.sources, rule.details
        inputs = ends[0] - shift.left, ends[1] - shift.left
        if shift.mode in ("reflect", "replicate"):
            y = self._padded_with_copies(x, inputs, shift)
        else:
            y = self._padded(x, inputs, shift.mode, shift.value) if shift.mode else self._read(x, inputs)
        if shift.rest is not None:
            y = self.copy_call(node, ends, {x: y}, (x, shift.rest, *node.args[2:]))
        return self._overwritten(node, ends, y, _block, shift.left, shift.block) if shift.block else y

    def _padded_with_copies(self, x: Node, ends: Ends, shift: Shift) -> Node:
        """Pad a window that is wide enough to hold the time steps that are copied, and crop it."""
        latest, copied = -self._delays[x], shift.right + 1 if shift.mode == "reflect" else 1
        first = min(ends[0], latest - copied) if shift.right > 0 else ends[0]
        last = min(ends[1] + 2 * max(shift.left, 0), latest)
        return self._cropped(x, ends, self._padded(x, (first, last), str(shift.mode)), ends[0] - first, last - ends[1])

    def _overwritten(self, node: Node, ends: Ends, x: Node, assign: Any, length: int, *given: Any) -> Node:
        settings = self._step, self._window(node, ends[0], length), assign, length
        return self.emit(node, ends, state.overwrite, x, *settings, *map_arg(given, self.untimed))

    def _overwrite(self, node: Node, rule: Rule, ends: Ends) -> Node:
        x = self._signal(rule.sources[0], ends)
        return self._overwritten(node, ends, x, node.target, rule.details, *node.args[1:])

    def _convolution(self, node: Node, rule: Rule, ends: Ends) -> Node:
        (x,), (before, after, up, _), given = rule.sources, rule.reach, rule.details
        first, last = rule.reach.first(ends[0]), rule.reach.last(ends[1] - 1) + 1
        chunk = self._padded(x, (first, last)) if before or after else self._signal(x, (first, last))
        # A transposed convolution also gives partial sums at both ends, which are cropped.
        is_transposed = meta(node).operation == "conv_transpose1d"
        whole = (first * up - after, (last - 1) * up + before + 1) if is_transposed else ends
        y = self.copy_call(node, whole, {x: chunk}, (x, given["weight"], given["bias"]))
        y.kwargs = {key: value for key, value in given.items() if key not in ("weight", "bias", "padding")}
        return self._cropped(node, ends, y, ends[0] - whole[0], whole[1] - ends[1])

    def _clipped(self, node: Node, rule: Rule, ends: Ends) -> tuple[Node, Callable[[Node], Node]]:
        """Return the input for an operation that pads for itself, and a function that makes its call a window."""
        (x,), (_, _, up, down), shortest = rule.sources, rule.reach, rule.details
        source, time = self.times[x], self.times[node]
        # The operation's first output is at the time of its first input, whichever inputs that output needs.
        first, last = min(rule.reach.first(ends[0]), ends[0] * down // up), rule.reach.last(ends[1] - 1) + 1
        # A flush must still have enough of the clip for it to run on, if it then gives any output.
        if shortest > 1 or time.offset * down > source.offset * up:
            first = min(first, -self._delays[x] - shortest)
        first -= first % down
        # With this many inputs, its result is long enough. A scale factor may be rounded down, and so gets a step more.
        enough = source.offset + down * max(cdiv(ends[1] - time.offset, up), cdiv(last - source.offset, down))
        enough += down * (meta(node).operation == "interpolate")
        window, given = self._window(x, first), self._signal(x, (first, last))
        chunk = self.emit(x, (first, enough), state.clip, given, self._step, window, enough - last, shortest)
        settings = self._step, window, (up, down), time.axis, ends[0] - first * up // down, self.width(node, ends)

        def placed(call: Node) -> Node:
            result, index = self.analysis.result_of(node)
            y = call if index is None else self._item(node, call, index)
            self.known[result, ends] = self.emit(result, ends, state.place, y, *settings)
            return self.known[result, ends] if index is None else call

        return chunk, placed

    def _item(self, node: Node, call: Node, index: int) -> Node:
        """Return a part of the container that a copied call returns."""
        parts = self.once((call, "parts"), lambda: self.copy_call(next(iter(node.users)), None, {node: call}))
        return self.call(operator.getitem, parts, index, needs_host=meta(node).needs_host)

    def _local(self, node: Node, rule: Rule, ends: Ends) -> Node:
        (x,), (_, _, up, down), (chunk, placed) = rule.sources, rule.reach, self._clipped(node, rule, ends)
        steps = example(chunk).shape[self.times[x].axis] * up // down
        whole = 0, steps - self.shapes.periods * self.times[node].rate
        if meta(node).operation == "interpolate" and node.kwargs["scale_factor"] is None:
            return placed(self.emit(node, whole, _resized, chunk, up, down, node.kwargs["mode"]))
        if is_opaque(node):  # a user's kernel may rely on the layout
            chunk = self.call(ops.as_stock, chunk, example(x).dtype, example(x).transposed, example=example(chunk))
        return placed(self.copy_call(node, whole, {x: chunk}))

    def _recurrent(self, node: Node, rule: Rule, ends: Ends) -> Node:
        (x,), (chunk, placed) = rule.sources, self._clipped(node, rule, ends)
        until = -ends[0] // self.times[node].rate  # until then, no time step of the clip has arrived
        initial = enumerate(nodes_in(node.args[1]))
        hidden, keepers = zip(*[self._carried((node, at), h, self.untimed(h), until) for at, h in initial], strict=True)
        call = self.copy_call(node, ends, {x: chunk}, (x, hidden if len(hidden) > 1 else hidden[0], *node.args[2:]))
        for at, keep in enumerate(keepers):
            keep(self._item(node, call, at + 1))
        return placed(call)

    def _cumsum(self, node: Node, rule: Rule, ends: Ends) -> Node:
        found = example(node)
        widest = torch.float32 if found.device.type == "mps" else torch.float64
        total = self._state(node, node, self._row_shape(node), widest if found.dtype.is_floating_point else found.dtype)
        settings = total, self._rows, self._axes(node), self.times[node].rate, found.dtype
        return self.emit(node, ends, state.running_total, self._padded(rule.sources[0], ends), *settings)

    def _attention(self, node: Node, rule: Rule, ends: Ends) -> Node:
        _, *heads, _, size = self.shapes.shape(rule.sources[1])
        rate, window = self.times[node].rate, int(min(self._windows[node], MAX_KEYS))
        capacity = window - 1 + int(self.max_periods) * rate
        cache = self._state(
            node, node, [2, *(heads or [1]), capacity, max(size, self.shapes.shape(node)[-1])], cache_rate=rate
        )
        settings = self._rows, self._backend, rate, -ends[0], window, float(rule.details)
        return self.emit(node, ends, state.attend, *[self._signal(x, ends) for x in rule.sources], cache, *settings)
