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

from ...reasons import Declined
from ..ir import Example, Graph, GuardFailure, Node, ancestors, example, expect, leaves, meta, nodes_in, traced_value
from ..tracing.functions import EXPANDS, FILLS, MAY_DO_NOTHING, RESHAPES, VIEWS, operands
from .analysis import Analysis
from .attention import ATTENTION, MAX_KEYS, windows_of
from .shapes import Shapes

_LONGEST = 1 << 26  # frames or samples, which is most of an hour
_MAX_TRACES = 6  # a guard such as `length % 6` fails again and again
_NO_ARITHMETIC = {*VIEWS, *RESHAPES, *EXPANDS, *FILLS, *MAY_DO_NOTHING, "pad", "cat", "contiguous", "clone", "mask", ""}


class Limit(NamedTuple):
    frames: float  # the most in a clip
    code: str  # the reason, in `reasons.py`
    layer: str


def _steps(graph: Graph) -> list[Node]:
    """Return the operations that compute the output, without those that only move values, and without masks."""

    def inputs(node: Node) -> list[Node]:
        return nodes_in(node.args[:3] if meta(node).operation == ATTENTION else operands(node))

    nodes = ancestors(graph.calls, graph.outputs, inputs)
    return [
        n
        for n in nodes
        if meta(n).operation not in _NO_ARITHMETIC and getattr(example(n), "shape", None) and not meta(n).static
    ]


def _numbers(node: Node, value_of: Callable[[Any], Any]) -> list[Any]:
    given = () if meta(node).operation == ATTENTION else leaves((node.args, node.kwargs))
    return [value for value in map(value_of, given) if isinstance(value, int | float | str)]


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


class Lengths:
    """`trace_at(periods)` returns the model's graph at that length, or raises Declined."""

    def __init__(self, analysis: Analysis, trace_at: Callable[[int], Graph]) -> None:
        self._shapes, self._trace_at, self._steps = analysis.shapes, functools.cache(trace_at), _steps(analysis.graph)
        self._attention, field = analysis.of_kind("attention"), analysis.field()
        self.windows = dict(zip(self._attention, windows_of(self._shapes, self._attention), strict=True))
        self._guards = _Guards(self._shapes)
        limits = [Limit(frames, "other_branch", meta(node).layer) for node, frames in analysis.limits.items()]
        longest = min(
            [_LONGEST // max(field.period, field.hop), *(int(each.frames) // field.period for each in limits)]
        )
        limits += self._branches(analysis, max(longest, self._shapes.periods))
        for node, window in self.windows.items():
            if window == math.inf:
                limits.append(
                    Limit(MAX_KEYS // analysis.times[node].rate * field.period, "cache_full", meta(node).layer)
                )
        self.limit = min(limits, default=Limit(math.inf, "", ""))
        self.min_periods = self._fewest(field.min_periods)

    def _difference(self, periods: int) -> str | None:
        """Return the first layer that computes something else at this length, or None."""
        shapes = self._shapes

        def predicted(argument: Any) -> Any:
            if not nodes_in(argument) or not shapes.is_size(argument) or isinstance(example(argument), Example):
                return None if nodes_in(argument) else argument
            value, longer = (shapes.value(argument, run) for run in (shapes.base, shapes.longer))
            return value + (longer - value) * (periods - shapes.periods) if value != longer else value

        others = _steps(self._trace_at(periods))
        for ours, other in zip(self._steps, others, strict=False):
            same_call = (meta(ours).operation, meta(ours).layer) == (meta(other).operation, meta(other).layer)
            same_shape = shapes.shape_at(ours, periods) == example(other).shape
            if not (same_call and same_shape and _numbers(ours, predicted) == _numbers(other, traced_value)):
                return meta(other).layer
        rest = [*self._steps[len(others) :], *others[len(self._steps) :]]
        return meta(rest[0]).layer if rest else None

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
        return [Limit((periods - 1) * self._shapes.period, "other_branch", layer)]

    def _adopt_windows(self, analysis: Analysis, shapes: Shapes, periods: int) -> bool:
        """Take the attention windows from a graph for clips of `periods` or more, if shorter clips agree with them."""
        ours = [node for node in self._steps if meta(node).operation == ATTENTION]
        theirs = dict(
            zip(ours, [node for node in _steps(shapes.graph) if meta(node).operation == ATTENTION], strict=True)
        )
        windows = dict(
            zip(self._attention, windows_of(shapes, [theirs[node] for node in self._attention]), strict=True)
        )
        for node, window in windows.items():
            steps = self._shapes.shape_at(node, periods - 1)[-2]
            if min(window, steps) != min(self.windows[node], steps):
                return False
        self.windows = windows
        return True

    def _branches(self, analysis: Analysis, longest: int) -> list[Limit]:
        guards, periods, base = self._guards, self._shapes.periods, self._shapes
        for _ in range(_MAX_TRACES):
            if (failure := guards.first_failure(periods, longest)) is None or failure > longest:
                if not guards.fixes_length:
                    return []
                break
            if self._differs(periods := failure):
                return self._limit_below(periods)
            guards = _Guards(shapes := Shapes(self._trace_at(periods), base.frames, base.period, base.periods))
            if not self._adopt_windows(analysis, shapes, periods):
                return self._limit_below(periods)
        while (
            longest > periods
        ):  # Python has the length as a plain number, so only a long clip shows what it does with it
            with contextlib.suppress(Declined):
                if self._difference(longest) is None:
                    return []
                return self._limit_below(bisect.bisect(range(longest), False, lo=periods + 1, key=self._differs))
            longest //= 4  # the model, or an operation that has no rule for its shapes, cannot take a clip this long
        return []

    def _fewest(self, least: int) -> int:
        """Return the fewest periods, from `least` on, from which the model computes the same."""
        lengths = range(least, self._shapes.periods)
        if (
            not lengths
            or not (self._guards.fixes_length or any(map(self._guards.fail, lengths)))
            or not self._differs(least)
        ):
            return least
        return least + bisect.bisect(lengths, False, key=lambda periods: not self._differs(periods))
