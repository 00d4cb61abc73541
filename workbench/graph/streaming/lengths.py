"""Finds the lengths of clip for which a model computes what it did in its trace.

The guards say where it takes another branch. There it is traced again, for its shapes alone, and the two graphs are
compared. They often agree: transformers, for one, leaves out a mask until a clip is longer than the attention window.
"""

import bisect
import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ...reasons import Declined, Reason
from ..ir import Example, Graph, GuardFailure, Node, ancestors, example, expect, leaves, meta, nodes_in, traced_value
from ..tracing.functions import EXPANDS, FILLS, MAY_DO_NOTHING, RESHAPES, VIEWS, operands
from .analysis import Analysis
from .attention import ATTENTION, MAX_KEYS, arguments_of, windows_of
from .shapes import BATCH, Shapes

_LONGEST = 1 << 26  # frames or samples, which is most of an hour
_MAX_TRACES = 6  # a guard such as `length % 6` fails again and again
_NO_ARITHMETIC = {*VIEWS, *RESHAPES, *EXPANDS, *FILLS, *MAY_DO_NOTHING, "pad", "cat", "contiguous", "clone", "mask", ""}


class Limit(NamedTuple):
    frames: float  # the most in a clip
    reason: Reason  # why a longer one is refused


def _other_branch(frames: float, layer: str) -> Limit:
    return Limit(frames, Reason("other_branch", (frames,), layer))


def _steps(graph: Graph) -> list[Node]:
    """Return the operations that compute the output, without those that only move values, and without masks."""

    def inputs(node: Node) -> list[Node]:
        return nodes_in(node.args[:3] if meta(node).operation == ATTENTION else operands(node))

    nodes = ancestors(graph.calls, graph.outputs, inputs)
    tensors = [node for node in nodes if isinstance(example(node), Example) and example(node).shape]
    return [node for node in tensors if meta(node).operation not in _NO_ARITHMETIC]


def _numbers(node: Node, value_of: Callable[[Any], Any]) -> list[Any]:
    given = arguments_of(node)["scale"] if meta(node).operation == ATTENTION else (node.args, node.kwargs)
    return [value for value in map(value_of, leaves(given)) if isinstance(value, int | float | str)]


def _shapes_around(node: Node, shape_of: Callable[[Node], Any]) -> list[Any]:
    """Return the shapes of the node's result and its first operand, which a crop or a padding may have changed."""
    return [shape_of(each) for each in (node, *nodes_in(node.args)) if isinstance(example(each), Example)][:2]


class _Guards:
    """Evaluates a graph's guards on its length. Those that fix the length are left out, since they always fail."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes, from_length = shapes, set[Node]()
        for node in shapes.graph.calls:
            is_size = node.target is not expect and shapes.is_size(node) and shapes.varies(node, shapes.longer)
            if is_size or (node not in shapes.signals and not from_length.isdisjoint(node.all_input_nodes)):
                from_length.add(node)
        guards = [node for node in from_length if node.target is expect]
        fixed = {
            node for node in guards if shapes.varies(node.args[0], shapes.longer) and type(node.args[1]) is not bool
        }
        ranks = {node for node in guards if getattr(node.args[0].target, "__name__", "") == "dim"}
        self.fixes_length, self._nodes = bool(fixed), shapes.needed_for({*guards} - fixed - ranks)

    def fail(self, periods: int) -> bool:
        try:
            self._shapes.evaluate(self._nodes, periods, exactly=False)
        except (GuardFailure, RuntimeError, ArithmeticError):
            return True
        return False

    def first_failure(self, start: int, stop: int) -> int | None:
        """Return the first length after `start` at which they fail. It tries the next few, and then doublings."""
        lengths = sorted({*range(start + 1, start + 9), *(min(start << shift, stop) for shift in range(1, 27))})
        for good, periods in zip([start, *lengths], lengths if self._nodes else [], strict=False):
            if self.fail(periods):
                return bisect.bisect(range(periods), False, lo=good + 1, key=self.fail)
        return None


class OtherBranch(Declined):
    """The model takes another branch for one clip, or for a last period that has `frames` frames."""

    frames = 0


class Lengths:
    """`trace_at(batch, frames)` returns the model's graph for that shape, or raises Declined."""

    def __init__(self, analysis: Analysis, trace_at: Callable[[int, int], Graph]) -> None:
        self._shapes, self._trace_at, self._steps = analysis.shapes, functools.cache(trace_at), _steps(analysis.graph)
        self._attention, self._guards, field = analysis.of_kind("attention"), _Guards(self._shapes), analysis.field()
        self._limits = [_other_branch(frames, meta(node).layer) for node, frames in analysis.limits.items()]
        self.windows = self._windows_in(self._shapes, self._attention)
        for batch, frames in [*((BATCH, frames) for frames in (0, *self._shapes.remainders)), (1, 0)]:
            self._check_shape(batch, frames)
        known = min([_LONGEST // max(field.period, field.hop), *(each.frames // field.period for each in self._limits)])
        self._limits += self._branches(max(int(known), self._shapes.periods))
        for node in [node for node, window in self.windows.items() if window == math.inf]:
            most = MAX_KEYS // analysis.times[node].rate * field.period
            self._limits.append(Limit(most, Reason("cache_full", (most,), meta(node).layer)))
        self.limit = min(self._limits, default=_other_branch(math.inf, ""))
        self.min_periods = self._fewest(field.min_periods)

    def _windows_in(self, shapes: Shapes, nodes: list[Node]) -> dict[Node, float]:
        """Return the window of each of our attention nodes, from its counterpart in `nodes`."""
        found = dict(zip(self._attention, windows_of(shapes, nodes), strict=True))
        ends = {node: periods for node, (_, periods) in found.items() if periods < math.inf}
        self._limits += [_other_branch(end * shapes.period, meta(node).layer) for node, end in ends.items()]
        return {node: window for node, (window, _) in found.items()}

    def _first_difference(self, other: Graph, shape_of: Callable[[Node], Any], size_of: Any) -> str | None:
        """Return the first layer in which another trace differs from what ours would be at that shape, or None."""

        def predicted(argument: Any) -> Any:
            if not nodes_in(argument):
                return argument
            is_number = self._shapes.is_size(argument) and not isinstance(example(argument), Example)
            return size_of(argument) if is_number else None

        steps, output = _steps(other), other.outputs[0]
        for ours, theirs in zip(self._steps, steps, strict=False):
            same_call = (meta(ours).operation, meta(ours).layer) == (meta(theirs).operation, meta(theirs).layer)
            same_numbers = _numbers(ours, predicted) == _numbers(theirs, traced_value)
            same_shapes = _shapes_around(ours, shape_of) == _shapes_around(theirs, lambda each: example(each).shape)
            if not (same_call and same_numbers and same_shapes):
                return meta(theirs).layer
        if rest := [*self._steps[len(steps) :], *steps[len(self._steps) :]]:
            return meta(rest[0]).layer
        return None if shape_of(self._shapes.graph.outputs[0]) == example(output).shape else meta(output).layer

    def _check_shape(self, batch: int, frames: int) -> None:
        """Raise OtherBranch unless the graph holds for this batch size, and with these frames after its periods."""
        shapes, length = self._shapes, self._shapes.periods * self._shapes.period + frames
        try:
            run = shapes.run(batch, length)
        except Declined as declined:
            run, layer = {}, declined.reason.layer
        guards = [node.args for node in shapes.graph.calls if node.target is expect]
        if run and all(shapes.value(found, run) == expected for found, expected in guards):
            return
        try:
            other = self._trace_at(batch, length)
        except Declined:  # the model refuses this shape
            return
        if run:
            shape_of, size_of = (functools.partial(each, values=run) for each in (shapes.shape, shapes.value))
            if (layer := self._first_difference(other, shape_of, size_of)) is None:  # type: ignore[assignment]
                return
        (error := OtherBranch(Reason("mixes_time", ("a branch",), layer))).frames = frames
        raise error

    def _difference(self, periods: int) -> str | None:
        """Return the first layer that computes something else at this length, or None."""
        shapes = self._shapes

        def size_of(node: Node) -> Any:
            value, longer = (shapes.value(node, run) for run in (shapes.base, shapes.longer))
            return value + (longer - value) * (periods - shapes.periods) if value != longer else value

        other = self._trace_at(BATCH, periods * shapes.period)
        return self._first_difference(other, functools.partial(shapes.shape_at, periods=periods), size_of)

    def _differs(self, periods: int) -> bool:
        try:
            return self._difference(periods) is not None
        except Declined:
            return True

    def _limit_below(self, periods: int) -> list[Limit]:
        try:
            layer = self._difference(periods) or ""
        except Declined as declined:
            layer = declined.reason.layer
        return [_other_branch((periods - 1) * self._shapes.period, layer)]

    def _adopt_windows(self, shapes: Shapes, periods: int) -> bool:
        """Take the attention windows from a graph for clips of `periods` or more, if shorter clips agree with them."""
        counterparts = dict(zip(self._steps, _steps(shapes.graph), strict=True))
        windows = self._windows_in(shapes, [counterparts[node] for node in self._attention])
        for node, window in windows.items():
            steps = self._shapes.shape_at(node, periods - 1)[-2]
            if min(window, steps) != min(self.windows[node], steps):
                return False
        self.windows = windows
        return True

    def _branches(self, longest: int) -> list[Limit]:
        guards, periods, base = self._guards, self._shapes.periods, self._shapes
        for _ in range(_MAX_TRACES):
            if (failure := guards.first_failure(periods, longest)) is None or failure > longest:
                if not guards.fixes_length:
                    return []
                break
            if self._differs(periods := failure):
                return self._limit_below(periods)
            shapes = Shapes(self._trace_at(BATCH, periods * base.period), base.frames, base.period, base.periods)
            guards = _Guards(shapes)
            if not self._adopt_windows(shapes, periods):
                return self._limit_below(periods)
        # Python has the length as a plain number, so only a long clip shows what it does with it.
        while longest > periods:
            with contextlib.suppress(Declined):
                if self._difference(longest) is None:
                    return []
                return self._limit_below(bisect.bisect(range(longest), False, lo=periods + 1, key=self._differs))
            longest //= 4  # the model, or an operation that has no rule for its shapes, cannot take a clip this long
        return []

    def _fewest(self, least: int) -> int:
        """Return the fewest periods, from `least` on, from which the model computes the same."""
        lengths = range(least, self._shapes.periods)
        may_differ = lengths and (self._guards.fixes_length or any(map(self._guards.fail, lengths)))
        if not may_differ or not self._differs(least):
            return least
        return least + bisect.bisect(lengths, False, key=lambda periods: not self._differs(periods))
