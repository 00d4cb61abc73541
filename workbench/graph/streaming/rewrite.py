"""Rewrites an analysed graph as one that takes a chunk of each of several streams, and returns their new samples.

If the frames are codes, a second output says whether any of them is invalid.
Its inputs are the frames, the `rows` of `kernels/streaming/reference.py`, and a Step. In a call that has the periods p to
p + n, a value's chunk is its time steps from p · rate − delay to (p + n) · rate − delay. An operation asks for a window of
each operand, which is that range with both ends moved. Most values are computed once, chunk by chunk, and the part of a
window that lies before the chunk comes from the state. Padding, crops and what depends only on the position need no
state, and are computed for each window that is asked for.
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
from ..ir import Example, Graph, Node, Rewriter, example, meta, nodes_in
from ..tracing.functions import EXPANDS, FILLS, RESHAPES, operands
from . import state
from .analysis import Analysis
from .attention import MAX_KEYS, arguments_of
from .rules import Rule, Shift
from .shapes import BATCH, is_opaque, no_rule
from .state import Layout, Pool, Window

Ends = tuple[int, int]  # how far a window's start and end lie after those of the call's periods, in time steps
_MAX_STEPS = 64  # new time steps in one call of attention. Each KV cache has room for them besides its window


def _length(periods: int, rate: int, more: int) -> int:
    return periods * rate + more


def _arange(positions: Tensor, like: Example, start: float = 0, step: float = 1) -> Tensor:
    is_plain = (start, step) == (0, 1)
    return (
        positions if is_plain else start + step * (positions.double() if like.dtype.is_floating_point else positions)
    ).to(like.device, like.dtype)


def _look_up(table: Tensor, axis: int, positions: Tensor) -> Tensor:
    return table.index_select(axis, positions.clamp(0, table.shape[axis] - 1).to(table.device))


def _resized(x: Tensor, ratio: tuple[int, int], **settings: Any) -> Tensor:
    return F.interpolate(x, **settings | {"size": x.shape[2] * ratio[0] // ratio[1]})


def _any_differ(first: Tensor, second: Tensor) -> Tensor:
    return (first != second).any()


def _block(head: Tensor, block: Tensor) -> Tensor:
    return block.to(head.dtype).expand_as(head)


class StreamGraph(Rewriter):
    """Its `graph` is the new graph. The other attributes say which calls it takes."""

    def __init__(self, analysis: Analysis, windows: dict[Node, float], pool: Pool, backend: str) -> None:
        super().__init__(analysis.graph)
        self._analysis, self._shapes, self._times, self._rules = (
            analysis,
            analysis.shapes,
            analysis.times,
            analysis.rules,
        )
        self._windows, self._pool, self._backend, self._field = windows, pool, backend, analysis.field()
        self.start_periods = 0  # a call after fewer periods than this needs its Step's `start`
        self.needs_equal_counts = bool(analysis.of_kind("recurrent"))  # whether no row may end in padding
        self._rows, self._step = self.graph.input("rows"), self.graph.input("step")
        x, self._known = self.values[analysis.input], dict[object, Node]()
        self._batch = self.call(Tensor.size, x, analysis.rows_of(analysis.input), example=BATCH)
        frames = self.call(Tensor.size, x, -1, example=self._shapes.periods * self._field.period)
        self._periods = self.call(operator.floordiv, frames, self._field.period, example=self._shapes.periods)
        longest_flush = cdiv(self._field.delay + self._times[analysis.output].offset, self._field.hop) + 2
        steps = [max(_MAX_STEPS // self._times[node].rate, 1) for node in windows]
        self.max_periods = max(min(steps), longest_flush, self._field.min_periods) if windows else math.inf
        calls = [*analysis.of_kind("local"), *analysis.of_kind("recurrent")]
        self._containers = {result: node for node in calls if (result := analysis.result_of(node)[0]) is not node}
        outputs = []
        if bounds := analysis.valid_codes:  # on a GPU, looking up an invalid code would end the whole process
            self.values[analysis.input] = valid = self._emit(
                analysis.input, None, torch.clamp, x, *map(self.graph.constant, bounds)
            )
            outputs.append(
                self.call(_any_differ, valid, x, operation="any", example=Example((), torch.bool, example(x).device))
            )
        for node in self._rules:  # in order, so that the recursion stays shallow
            if node in self._times and self._is_chunked(node):
                self._chunk(node)
        self.finish([self.read(analysis.output, (-self._field.delay, -self._field.delay)), *outputs])

    # Making nodes

    def _once(self, key: object, make: Callable[[], Node]) -> Node:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _example(self, node: Node, ends: Ends | None) -> Any:
        found = example(node)
        if not isinstance(found, Example):
            return found
        shape = list(self._shapes.shape(node))
        if ends and (time := self._times.get(node)):
            shape[time.axis] = time.fold * _length(self._shapes.periods, time.rate, ends[1] - ends[0])
        return found._replace(shape=tuple(shape))

    def _emit(self, like: Node, ends: Ends | None, target: Any, *args: Any, operation: str = "", **known: Any) -> Node:
        """Add a call whose result is a window of the old node `like`."""
        found = self._example(like, ends)
        is_elsewhere = (
            isinstance(found, Example) and bool(found.shape) and found.device != example(self._analysis.input).device
        )
        defaults = {
            "layer": meta(like).layer,
            "example": found,
            "operation": operation or target.__name__,
            "needs_host": is_elsewhere,
        }
        return self.call(target, *args, **defaults | known)

    def _copy(self, node: Node, ends: Ends | None, replaced: dict[Node, Any], args: Any = None, **changes: Any) -> Node:
        """Copy a call. Its operands with no time axis are filled in."""
        is_flat = node in self._times and node not in self._analysis.signals
        given = map_arg(
            (node.args if args is None else args, node.kwargs),
            lambda x: replaced[x] if x in replaced else self._untimed(x, is_flat),
        )
        static = not meta(node).random and all(meta(each).static for each in nodes_in(given))
        known = vars(meta(node)) | {"example": self._example(node, ends), "static": static, "required": False} | changes
        copied = self.call(node.target, *given[0], **known)
        copied.kwargs = given[1]
        return copied

    def _size(self, per_unit: int, unit: Node, more: int = 0) -> Node:
        known = {"example": _length(example(unit), per_unit, more)}
        return self._once((per_unit, unit, more), lambda: self.call(_length, unit, per_unit, more, **known))

    def _width(self, node: Node, ends: Ends) -> Node:
        return self._size(self._times[node].rate, self._periods, ends[1] - ends[0])

    def _shape(self, node: Node, ends: Ends | None, is_flat: bool) -> list[Any]:
        """Return the sizes of a window. If it `is_flat`, it has a batch of one, and all the rows along its time axis."""
        shape: list[Any] = list(self._shapes.shape(node))
        if (axis := self._analysis.batch_axis(node)) is not None:
            shape[axis] = shape[axis] // BATCH if is_flat else self._size(shape[axis] // BATCH, self._batch)
        if ends and (time := self._times[node]).fold > 1:
            shape[time.axis] = -1
        elif ends:
            width = self._width(node, ends)
            shape[time.axis] = (
                self.call(operator.mul, width, self._batch, example=BATCH * example(width)) if is_flat else width
            )
        return shape

    def _operation(self, node: Node, ends: Ends | None, replaced: dict[Node, Any], is_flat: bool) -> Node:
        """Copy a framewise call. One that is given the shape of its result gets that of the window."""
        name, found = meta(node).operation, example(node)
        given = [replaced[x] if x in replaced else self._untimed(x, is_flat) for x in nodes_in(operands(node))[:1]]
        if name in (*RESHAPES, *EXPANDS) and not (name == "view" and found.dtype != example(node.args[0]).dtype):
            target = Tensor.expand if name in EXPANDS else Tensor.reshape
            return self._emit(node, ends, target, *given, self._shape(node, ends, is_flat))
        if name in FILLS or name in ops.NOISE:
            shape = self._shape(node, ends, is_flat)
            if name in ops.NOISE:
                draw = name.removesuffix("_like")
                known = {"operation": draw, "random": True, "static": False, "needs_host": meta(node).needs_host}
                made = self._emit(
                    node,
                    ends,
                    getattr(torch, draw) if known["needs_host"] else ops.drawing(getattr(torch, draw)),
                    shape,
                    **known,
                )
            else:
                value = [*given, operands(node)][0] if "full" in name else int("ones" in name)
                made = self._emit(node, ends, torch.full, shape, value)
            made.kwargs = {"dtype": found.dtype, "device": found.device}
            return made
        if name in ("to", "type_as") and len(node.all_input_nodes) > 1:
            return self._emit(
                node, ends, Tensor.to, *given, found.device, found.dtype, needs_host=meta(node).needs_host
            )
        if is_flat:
            replaced = {x: self._untimed(x, True) for x in node.all_input_nodes if x not in replaced} | replaced
        return self._copy(node, ends, replaced)

    def _untimed(self, node: Node, is_flat: bool = False) -> Any:
        """Return the new value of a node that has no time axis."""
        if node.graph is self.graph.fx or meta(node).attribute:
            return self.translate(node)
        if self._shapes.is_size(node):
            value = self._shapes.value(node)
            return self._once(node, lambda: self.graph.constant(value)) if isinstance(value, Tensor) else value
        is_flat = is_flat and self._analysis.batch_axis(node) is not None
        return self._once((node, is_flat), lambda: self._make_untimed(node, is_flat))

    def _make_untimed(self, node: Node, is_flat: bool) -> Node:
        if rule := self._rules.get(node):  # the clip's first time steps
            (x,), time = rule.sources, self._times[rule.sources[0]]
            delay = max(self._analysis.delays[x], 0)
            first = self._emit(x, None, state.head, self._signal(x, (-delay, -delay)), time.axis, delay, rule.details)
            value = self._copy(node, None, {x: first})
        else:
            value = self._operation(node, None, {}, is_flat)
        if node not in self._analysis.held:
            return value
        if not self._analysis.has_rows(node):
            raise decline("random_for_clip", layer=meta(node).layer)
        recalled, keep = self._carried(node, value, self._analysis.rows_of(node), until=0)
        return keep(recalled)

    # State

    def _state(
        self, key: object, like: Node, shape: list[int], dtype: torch.dtype | None = None, cache_rate: int = 0
    ) -> Node:
        layout = Layout(tuple(shape), dtype or example(like).dtype, example(like).device, cache_rate)
        return self.graph.constant(self._pool.state(key, layout), "state", static=False)

    def _row_shape(self, node: Node) -> list[int]:
        """Return the sizes of a node's axes, other than its batch axis and its time axis."""
        axes = self._analysis.batch_axis(node), self._times[node].axis if node in self._times else None
        return [size for axis, size in enumerate(self._shapes.shape(node)) if axis not in axes]

    def _carried(
        self, like: Node, initial: Node, axis: int, until: int, key: object = None
    ) -> tuple[Node, Callable[[Node], Node]]:
        """Return the value that the call before has kept, and a function that adds the node that keeps the next."""
        kept, self.start_periods = (
            self._state((like, key), like, self._row_shape(like)),
            max(self.start_periods, until + 1),
        )
        recalled = self._emit(like, None, state.recall, initial, self._step, until, kept, self._rows, axis)
        return recalled, lambda value: self._emit(like, None, state.keep, value, kept, self._rows, axis, required=True)

    def _window(self, node: Node, first: int, from_start: bool = True) -> Window:
        time = self._times[node]
        if from_start:
            self.start_periods = max(self.start_periods, cdiv(-first, time.rate))
        return Window(time.axis, time.rate, first, functools.partial(self._analysis.offset, node))

    # Windows

    def _is_chunked(self, node: Node) -> bool:
        """Return whether the node is computed chunk by chunk, and not for each window."""
        is_signal = node in self._analysis.signals and self._analysis.has_rows(node)
        # Computing a few more time steps of an alias-free Snake is quicker than joining its result to a state as well.
        is_recomputed = (
            node.target is ops.call_activation and self._rules[node].kind == "local" and len(node.users) == 1
        )
        return (
            is_signal and not is_recomputed and self._rules[node].kind != "shift" and self._analysis.delays[node] >= 0
        )

    def _chunk(self, node: Node) -> Node:
        delay = self._analysis.delays[node]
        return self.translate(node) if node is self._analysis.input else self._compute(node, (-delay, -delay))

    def _compute(self, node: Node, ends: Ends) -> Node:
        if node in self._containers:  # the call that returns the container makes the window
            self._compute(self._containers[node], ends)
        rule = self._rules[node]
        return self._once((node, ends), lambda: getattr(self, f"_{rule.kind}")(node, rule, ends))

    def read(self, node: Node, ends: Ends) -> Node:
        """Return a window of the node. If it depends only on the position, all the rows lie along its time axis."""
        if not self._is_chunked(node):
            return self._compute(node, ends)
        history, drop = (-self._analysis.delays[node] - end for end in ends)
        if history <= 0:
            return self._cropped(node, ends, self._chunk(node), -history, drop)

        def extended() -> Node:
            kept = self._state((node, ends), node, [history, math.prod(self._row_shape(node))])
            axes, rate = (self._analysis.rows_of(node), self._times[node].axis), self._times[node].rate
            return self._emit(
                node, ends, state.extend, self._chunk(node), kept, self._rows, self._backend, axes, rate, drop
            )

        return self._once((node, ends, "extended"), extended)

    def _cropped(self, node: Node, ends: Ends, x: Node, left: int, right: int) -> Node:
        if not left and not right:
            return x
        if node not in self._analysis.signals:
            raise no_rule(node)
        index = (*[slice(None)] * self._times[node].axis, slice(left, -right or None))
        return self._emit(node, ends, operator.getitem, x, index, operation="__getitem__")

    def _signal(self, node: Node, ends: Ends, user: Node | None = None) -> Node:
        """Return a window with a row for each stream. A value with no batch axis is broadcast to the `user`'s axes."""
        if node in self._analysis.signals:
            return self.read(node, ends)
        like = node if self._analysis.batch_axis(node) is not None or user is None else user
        settings = self._times[node].axis, self._batch, self._analysis.rows_of(like), len(self._shapes.shape(like))
        shape = list(self._example(node, ends).shape)
        shape = [1] * (settings[3] - len(shape)) + shape
        if (
            (like is user and shape[settings[2]] != 1)
            or not self._analysis.has_rows(like)
            or self._times[node].fold > 1
        ):
            raise no_rule(like)
        shape[settings[2]] = BATCH
        known = {"example": example(node)._replace(shape=tuple(shape))}
        return self._once(
            (node, ends, settings),
            lambda: self._emit(node, ends, state.by_row, self.read(node, ends), *settings, **known),
        )

    def _is_zero_before_clip(self, node: Node) -> bool:
        """Return whether a window of the node has zeros before the clip's start, as a new stream's state does."""
        if (rule := self._rules[node]).kind == "shift" and rule.details[:1] + rule.details[2:] == (
            0,
            None,
            0,
            None,
            None,
            None,
        ):
            return self._is_zero_before_clip(rule.sources[0])
        return self._is_chunked(node) and not self._analysis.delays[node]

    def _padded(self, node: Node, ends: Ends, mode: str = "constant", value: float = 0) -> Node:
        """Return a window of the node, with padding wherever it lies outside the clip."""
        is_zeros, rule = (mode, value) == ("constant", 0), self._rules[node]
        if (
            is_zeros
            and rule.kind == "shift"
            and rule.details[2:5] == (mode, value, None)
            and min(rule.details[:2]) >= 0
        ):
            return self.read(node, ends)
        window = self._window(node, ends[0], from_start=not (is_zeros and self._is_zero_before_clip(node)))
        return self._once(
            (node, ends, mode, value),
            lambda: self._emit(node, ends, state.fill, self._signal(node, ends), self._step, window, mode, value),
        )

    # A method for each kind of rule

    def _framewise(self, node: Node, rule: Rule, ends: Ends) -> Node:
        is_signal = node in self._analysis.signals
        windows = {x: self._signal(x, ends, node) if is_signal else self.read(x, ends) for x in rule.sources}
        return self._operation(node, ends, windows, not is_signal)

    _noise = _framewise

    def _positions(self, node: Node, ends: Ends) -> Node:
        width = self._width(node, ends)
        like = Example((BATCH * example(width),), torch.int64, example(self._analysis.input).device)
        return self.call(
            state.positions, self._rows, self._times[node].rate, ends[0], width, example=like, operation="positions"
        )

    def _arange(self, node: Node, rule: Rule, ends: Ends) -> Node:
        return self._emit(node, ends, _arange, self._positions(node, ends), example(node), *rule.details)

    def _table(self, node: Node, rule: Rule, ends: Ends) -> Node:
        table = self._copy(node, None, {}, (node.args[0], rule.details), example=example(node.args[0]))
        return self._emit(node, ends, _look_up, table, self._times[node].axis, self._positions(node, ends))

    def _reshape(self, node: Node, rule: Rule, ends: Ends) -> Node:
        reach = rule.reach
        inputs = (
            reach.first(ends[0]) // reach.down * reach.down,
            cdiv(reach.last(ends[1] - 1) + 1, reach.down) * reach.down,
        )
        whole = inputs[0] * reach.up // reach.down, inputs[1] * reach.up // reach.down
        y = self._operation(node, whole, {rule.sources[0]: self._signal(rule.sources[0], inputs)}, False)
        return self._cropped(node, ends, y, ends[0] - whole[0], whole[1] - ends[1])

    def _shift(self, node: Node, rule: Rule, ends: Ends) -> Node:
        (x,), shift = rule.sources, rule.details
        inputs = ends[0] - shift.left, ends[1] - shift.left
        y = self._filled(x, inputs, shift) if shift.mode else self.read(x, inputs)
        if shift.rest is not None:
            y = self._copy(node, ends, {x: y}, (x, shift.rest, *node.args[2:]))
        if shift.block:
            y = self._overwritten(node, ends, y, _block, shift.left, shift.block)
        return y

    def _overwritten(self, node: Node, ends: Ends, x: Node, assign: Any, length: int, *given: Any) -> Node:
        self.start_periods = max(self.start_periods, cdiv(length - ends[0], self._times[node].rate))
        window = self._window(node, ends[0])
        return self._emit(
            node, ends, state.overwrite, x, self._step, window, assign, length, *map_arg(given, self._untimed)
        )

    def _filled(self, x: Node, ends: Ends, shift: Shift) -> Node:
        """Return a padded window. For the padding to be copied from the clip, the window must hold what is copied."""
        if shift.mode == "constant":
            return self._padded(x, ends, "constant", shift.value)
        latest, copied = -self._analysis.delays[x], shift.right + 1 if shift.mode == "reflect" else 1
        wider = (
            min(ends[0], latest - copied if shift.right > 0 else ends[0]),
            min(ends[1] + 2 * max(shift.left, 0), latest),
        )
        return self._cropped(x, ends, self._padded(x, wider, str(shift.mode)), ends[0] - wider[0], wider[1] - ends[1])

    def _overwrite(self, node: Node, rule: Rule, ends: Ends) -> Node:
        return self._overwritten(
            node, ends, self._signal(rule.sources[0], ends), node.target, rule.details, *node.args[1:]
        )

    def _convolution(self, node: Node, rule: Rule, ends: Ends) -> Node:
        (x,), reach, given = rule.sources, rule.reach, rule.details
        inputs = reach.first(ends[0]), reach.last(ends[1] - 1) + 1
        chunk = self._padded(x, inputs) if reach.before or reach.after else self._signal(x, inputs)
        # A transposed convolution gives whole strides, and the partial sums at both ends, which are cropped.
        whole = (
            (inputs[0] * reach.up - reach.after, inputs[1] * reach.up + reach.before + 1 - reach.up)
            if "output_padding" in given
            else ends
        )
        y = self._copy(node, whole, {x: chunk}, (x, given["weight"], given["bias"]))
        y.kwargs = {key: value for key, value in given.items() if key not in ("weight", "bias", "padding")}
        return self._cropped(node, ends, y, ends[0] - whole[0], whole[1] - ends[1])

    def _clipped(self, node: Node, rule: Rule, ends: Ends) -> tuple[Node, Callable[[Node], Node]]:
        """Return the input for an operation that pads for itself, and a function that makes a window of its result."""
        (x,), (_, _, up, down), shortest = rule.sources, rule.reach, rule.details
        source, time, last = self._times[x], self._times[node], rule.reach.last(ends[1] - 1) + 1
        first = (
            min(rule.reach.first(ends[0]), -self._analysis.delays[x] - shortest if shortest > 1 else last)
            // down
            * down
        )
        # With this many inputs, its result is long enough. A scale factor may be rounded down, and so gets a step more.
        enough = source.offset + down * max(cdiv(ends[1] - time.offset, up), cdiv(last - source.offset, down))
        enough += down * (meta(node).operation == "interpolate")
        window = self._window(x, first)
        chunk = self._emit(
            x, (first, enough), state.clip, self._signal(x, (first, last)), self._step, window, enough - last, shortest
        )
        settings = window, (up, down), time.axis, ends[0] - first * up // down, self._width(node, ends)
        result = self._analysis.result_of(node)[0]
        return chunk, lambda y: self._emit(result, ends, state.place, y, self._step, *settings)

    def _item(self, node: Node, call: Node, index: int) -> Node:
        """Return a part of the container that a copied call returns."""
        parts = self._once((call, "parts"), lambda: self._copy(next(iter(node.users)), None, {node: call}))
        return self.call(operator.getitem, parts, index, needs_host=meta(node).needs_host)

    def _as_result(self, node: Node, ends: Ends, call: Node, place: Callable[[Node], Node]) -> Node:
        """Place a call's result. If the call returns a container, the old node of its one used part gets the window."""
        result, index = self._analysis.result_of(node)
        if index is None:
            return place(call)
        self._known[result, ends] = place(self._item(node, call, index))
        return call

    def _local(self, node: Node, rule: Rule, ends: Ends) -> Node:
        (x,), (chunk, place) = rule.sources, self._clipped(node, rule, ends)
        steps = example(chunk).shape[self._times[x].axis] * rule.reach.up // rule.reach.down
        whole = 0, steps - self._shapes.periods * self._times[node].rate
        if meta(node).operation == "interpolate" and node.kwargs["size"] is not None:
            call = self._emit(node, whole, _resized, chunk, rule.reach[2:])
            call.kwargs = node.kwargs | {"size": None}
        else:
            if is_opaque(node):  # a user's kernel may rely on the layout
                chunk = self.call(ops.as_stock, chunk, example(x).dtype, example(x).transposed, example=example(chunk))
            call = self._copy(node, whole, {x: chunk})
        return self._as_result(node, ends, call, place)

    def _recurrent(self, node: Node, rule: Rule, ends: Ends) -> Node:
        (x,), (chunk, place) = rule.sources, self._clipped(node, rule, ends)
        until = -ends[0] // self._times[node].rate  # until then, no time step of the clip has arrived
        carried = [
            self._carried(each, self._untimed(each), 1, until, (node, at))
            for at, each in enumerate(nodes_in(node.args[1]))
        ]
        recalled = [each[0] for each in carried]
        call = self._copy(node, ends, {x: chunk}, (x, recalled if len(carried) > 1 else recalled[0], *node.args[2:]))
        for at, (_, keep) in enumerate(carried):
            keep(self._item(node, call, at + 1))
        return self._as_result(node, ends, call, place)

    def _cumsum(self, node: Node, rule: Rule, ends: Ends) -> Node:
        found, time = example(node), self._times[node]
        # PyTorch sums in float64 on a CPU, and Apple's GPUs have no such type.
        wide = (
            torch.int64
            if not found.dtype.is_floating_point
            else torch.float32
            if found.device.type == "mps"
            else torch.float64
        )
        total, axes = self._state(node, node, self._row_shape(node), wide), (self._analysis.rows_of(node), time.axis)
        return self._emit(
            node,
            ends,
            state.running_total,
            self._padded(rule.sources[0], ends),
            total,
            self._rows,
            axes,
            time.rate,
            found.dtype,
        )

    def _attention(self, node: Node, rule: Rule, ends: Ends) -> Node:
        *heads, _, size = self._shapes.shape(rule.sources[1])[1:]
        rate, window = self._times[node].rate, int(min(self._windows[node], MAX_KEYS))
        capacity = window - 1 + int(self.max_periods) * rate
        cache = self._state(node, node, [2, *(heads or [1]), capacity, size], cache_rate=rate)
        scale = self._shapes.value(arguments_of(node)["scale"])
        settings = self._backend, rate, -ends[0], window, size**-0.5 if scale is None else float(scale)
        return self._emit(
            node, ends, state.attend, *[self._signal(x, ends) for x in rule.sources], cache, self._rows, *settings
        )


def copy_of(graph: Graph) -> Graph:
    """Return a copy of a graph, for the passes that change one in place."""
    rewriter = Rewriter(graph)
    for node in graph.calls:
        rewriter.copy(node)
    return rewriter.finish(graph.outputs)
