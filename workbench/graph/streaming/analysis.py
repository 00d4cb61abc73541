"""Follows time through a traced graph, to find each value's delay and the model's receptive field.

A value's delay is how many of its time steps, at the end of whole periods of input, still depend on later frames.
"""

import bisect
import functools
import math
from fractions import Fraction
from typing import NamedTuple

from torch import Tensor

from ...kernels._common import cdiv
from ...reasons import Declined, decline
from .. import ops
from ..ir import Graph, Node, ancestors, elements_of, example, is_node, meta, nodes_in
from ..passes.patterns import ALIASES
from ..program import evaluate
from ..stand_ins import dense
from ..tracing.functions import EXPANDS, FILLS, RESHAPES, operands
from .attention import ATTENTION, arguments_of
from .measure import Measurer
from .period import LongerPeriod, check_bounds, check_growth
from .rules import NORMS, Reach, Rule, Rules, Shift, Time
from .shapes import BATCH, Frames, Shapes, is_opaque, no_rule

_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "rdiv", "pow")
_WITH_STATE = ("attention", "recurrent", "cumsum", "noise")


class ReceptiveField(NamedTuple):
    period: int  # in frames
    hop: int  # the samples that one period gives
    delay: int  # how many samples at the end of whole periods still depend on later frames
    left_halo: int  # how many samples at the start of a call depend on earlier frames, if the model `is_local`
    min_periods: int  # no sample is final before so many periods have come
    is_local: bool  # whether a part of the output can be computed from a part of the input, with no state
    largest: int  # the elements in the largest intermediate, per period of input
    draws_noise: bool

    @property
    def lookahead(self) -> int:
        return cdiv(self.delay, self.hop) * self.period

    @property
    def span(self) -> int:
        """Return the most periods of context that a call needs."""
        return max(cdiv(self.delay + self.left_halo + self.hop - 1, self.hop), self.min_periods)

    def final(self, frames: int) -> int:
        """Return how many output samples are final (no later input can change them) after `frames` input frames."""
        periods = frames // self.period
        return max(periods * self.hop - self.delay, 0) if periods >= self.min_periods else 0

    def start(self, frames: int) -> int:
        """Return the first input period that the next call needs as context, after `frames` input frames."""
        with_context = (self.final(frames) - self.left_halo) // self.hop
        return max(min(with_context, frames // self.period - self.min_periods), 0)


class Analysis:
    """Holds the time axis, the rule and the delay of each node that the graph's one output depends on."""

    def __init__(self, graph: Graph, frames: Frames, period: int, periods: int) -> None:
        self.graph, self.shapes = graph, Shapes(graph, frames, period, periods)
        (self.input,), (self.output,) = graph.inputs, graph.outputs
        self.nodes = ancestors(self.shapes.nodes, [self.output], self.operands)
        self.times = {self.input: Time(frames.example.ndim - 1, period, 0)}
        self.rules, self.delays, self._halos = {self.input: Rule("input")}, {self.input: 0}, {self.input: 0}
        self.signals = {self.input}  # the nodes whose rows differ. Any other depends only on the position, if on time
        self.min_periods, self._largest, self.draws_noise = 1, 1.0, False
        self.limits: dict[Node, float] = {}  # the most frames for which a node does what it does in a short clip
        self.table_sizes: dict[Node, int] = {}  # for each node that looks positions up in a table
        self._rules = Rules(self.shapes, self.times)
        for node in [each for each in self.nodes if meta(each).operation in NORMS]:  # the commonest cause of a refusal
            for axis in self.shapes.changing_axes(x := node.args[0], self.shapes.longer)[:1]:
                Rules(self.shapes, {x: Time(axis, 0, 0)}).rule_for(node, [x])
        for node in self.nodes:
            self._visit(node)
        time = self.times.get(self.output)
        if not time or time.axis != len(self.shapes.shape(self.output)) - 1 or self.output not in self.signals:
            raise decline("does_not_grow")
        self.rows_of(self.output)

    def operands(self, node: Node) -> list[Node]:
        """Return the tensors whose values the node reads, without an attention mask."""
        if meta(node).operation == ATTENTION and meta(node).example.shape[-2] == example(node.args[1]).shape[-2]:
            return [arguments_of(node)[name] for name in ("query", "key", "value")]
        return [each for each in dict.fromkeys(nodes_in(operands(node))) if not self.shapes.is_size(each)]

    def batch_axis(self, node: Node) -> int | None:
        if len(axes := self.shapes.changing_axes(node, self.shapes.wider)) > 1:
            raise no_rule(node)
        return axes[0] if axes else None

    def has_rows(self, node: Node) -> bool:
        """Return whether the node is one tensor, with the clips and the time steps each on an axis of their own."""
        axis, time = self.batch_axis(node), self.times.get(node)
        is_tensor = isinstance(self.shapes.value(node), Tensor)
        return (
            is_tensor and axis is not None and self.shapes.shape(node)[axis] == BATCH and (not time or time.fold == 1)
        )

    def rows_of(self, node: Node) -> int:
        """Return the batch axis of a node that must have rows."""
        if not self.has_rows(node):
            raise no_rule(node)
        return self.batch_axis(node)  # type: ignore[return-value]

    def lookup_of(self, node: Node) -> tuple[Node, Node] | None:
        """Return the table and the index, if the node looks each time step up in a table."""
        if (name := meta(node).operation) not in ("embedding", "__getitem__") or len(node.args) < 2:
            return None
        table, index = node.args[1::-1] if name == "embedding" else node.args
        return (table, index) if is_node(index) and index in self.times and table not in self.times else None

    def of_kind(self, kind: str) -> list[Node]:
        return [node for node, rule in self.rules.items() if rule.kind == kind]

    # One node

    def _visit(self, node: Node) -> None:
        if meta(node).static or node is self.input:
            return None
        if meta(node).operation in ("pad", "__getitem__", "narrow") and len(node.all_input_nodes) > 1:
            check_bounds(self.shapes, node)
        given, axes = self.operands(node), self.shapes.changing_axes(node, self.shapes.longer)
        sources = [each for each in given if each in self.times]
        if meta(node).random or not self.signals.isdisjoint(given):
            self.signals.add(node)
        if not sources and not axes:
            return self._check_sizes(node, Rule("framewise"))
        rule = self._rules.rule_for(node, sources)
        if rule and rule.kind == "head":
            self.rules[node] = rule
            return self._wait_for(sources[0], rule.details)
        if rule:
            self._check_period(rule)
        else:
            check_growth(self.shapes, node)
        if len(axes) != 1:
            raise decline("unbounded", layer=meta(node).layer) if is_opaque(node) and not axes else no_rule(node)
        self.times[node] = time = self._time(node, axes[0], rule)
        rule = rule or self._measured(node, sources)
        if rule.kind == "reshape":
            rates = Fraction(time.rate, self.times[sources[0]].rate)
            rule = rule._replace(reach=Reach(rates.numerator - 1, rates.denominator - 1, *rates.as_integer_ratio()))
            rule = rule._replace(kind="framewise") if rates == 1 else rule
        self._check_period(rule)
        self.rules[node] = rule
        if rule.kind not in ("framewise", "arange", "table") and not (rule.kind == "shift" and not rule.details.mode):
            self.signals.add(node)
        self._check_rates(node, rule)
        self._check_sizes(node, rule)
        return self._set_delay(node, rule)

    def _time(self, node: Node, axis: int, rule: Rule | None) -> Time:
        shape, fold = self.shapes.shape(node), 1
        if rule and rule.sources:
            source = self.times[rule.sources[0]]
            fold = source.fold
            if rule.kind == "reshape":  # it keeps the order in memory, and so the number of rows before the time axis
                rows = math.prod(self.shapes.shape(rule.sources[0])[: source.axis]) * fold
                fold = rows // math.prod(shape[:axis]) if not rows % math.prod(shape[:axis]) else 0
        growth = self.shapes.shape(node, self.shapes.longer)[axis] - shape[axis]
        if not fold or growth <= 0 or growth % fold or (fold == 1 and self.batch_axis(node) == axis):
            raise no_rule(node)
        return Time(axis, growth // fold, (shape[axis] - growth * self.shapes.periods) // fold, fold)

    def _check_period(self, rule: Rule) -> None:
        for rate in [self.times[source].rate for source in rule.sources]:
            if rate % rule.reach.down:
                raise LongerPeriod(rule.reach.down // math.gcd(rule.reach.down, rate))

    def _check_rates(self, node: Node, rule: Rule) -> None:
        """Check that the shapes agree with the rule, and that no clip is mixed with another."""
        time, reach = self.times[node], rule.reach
        for source in rule.sources:
            is_same = rule.kind != "framewise" or self.times[source][2:] == time[2:] or meta(node).operation in RESHAPES
            if self.times[source].rate * reach.up != time.rate * reach.down or not is_same:
                raise no_rule(node)
        if node in self.signals and self.batch_axis(node) is None:
            raise no_rule(node)
        if rule.kind not in ("framewise", "arange", "table") and node in self.signals:
            for each in (*rule.sources, *[node] * isinstance(self.shapes.value(node), Tensor)):
                self.rows_of(each)

    def _check_sizes(self, node: Node, rule: Rule) -> None:
        """Check that the operation does not compute with the clip's length, or with the batch size."""
        name = meta(node).operation
        if rule.kind not in ("framewise", "local") or name in (*RESHAPES, *EXPANDS, "interpolate"):
            return
        given = operands(node) if name in (*FILLS, *ops.NOISE) else (node.args, node.kwargs)
        sizes = [each for each in nodes_in(given) if self.shapes.is_size(each)]
        if self.shapes.depends_on_length(sizes):
            is_arithmetic = name in FILLS or ALIASES.get(name, name).strip("_") in _ARITHMETIC
            raise decline("uses_length", layer=meta(node).layer) if is_arithmetic else no_rule(node)
        if self.shapes.varies(sizes, self.shapes.wider) and not self._repeats_for_batch(node):
            raise no_rule(node)

    def _repeats_for_batch(self, node: Node) -> bool:
        return meta(node).operation == "repeat" and meta(node.args[0]).static and self.has_rows(node)

    def _wait_for(self, source: Node, steps: int) -> None:
        """Make a clip's first chunk hold this many time steps of the source."""
        self.min_periods = max(self.min_periods, cdiv(steps + self.delays[source], self.times[source].rate))

    def _set_delay(self, node: Node, rule: Rule) -> None:
        time, (before, after, up, down) = self.times[node], rule.reach
        if rule.kind == "shift":
            shift: Shift = rule.details
            before, after = shift.left, -shift.left
            if shift.left > 0 and shift.mode in ("reflect", "replicate"):
                self._wait_for(rule.sources[0], shift.left + 1 if shift.mode == "reflect" else 1)
            if shift.right > 0 and shift.mode in ("reflect", "replicate"):  # a last tile must hold what is copied
                before = max(before, shift.right + 1 if shift.mode == "reflect" else 1)
            if shift.limit is not None:
                self._limit(node, rule.sources[0], shift.limit)
        elif rule.kind == "table":
            table = self.shapes.value(node.args[0])[self.shapes.value(rule.details)]
            self._limit(node, node, table.shape[time.axis])
        elif rule.kind == "local" and rule.details > 1:
            before = max(before, rule.details * up - after)
        elif node not in self.signals and (lookup := self.lookup_of(node)):
            self._limit_lookup(node, *lookup)
        delays = [(after + self.delays[each] * up) // down for each in rule.sources]
        self.delays[node] = max([*delays, -time.offset, *[0] * (rule.kind in _WITH_STATE)])
        self._halos[node] = max([0, *(((self._halos[each] - 1) * up + before) // down + 1 for each in rule.sources)])
        self.min_periods = max(self.min_periods, cdiv(1 - time.offset, time.rate))  # a crop may leave nothing
        self._largest = max(self._largest, elements_of(node) / BATCH / self.shapes.periods)
        self.draws_noise |= meta(node).random

    def _limit_lookup(self, node: Node, table: Node, index: Node) -> None:
        """Note where a table of positions ends."""
        self.table_sizes[node], periods = self.shapes.shape(table)[0], self.shapes.periods
        needed = self.shapes.needed_for([index])
        now, later = (int(self.shapes.evaluate(needed, periods + more)[index].max()) for more in (0, 1 << 10))
        if later >= self.table_sizes[node] or later - now >= 1 << 8:  # if not, the index repeats

            def is_beyond(more: int) -> bool:
                return int(self.shapes.evaluate(needed, periods + more)[index].max()) >= self.table_sizes[node]

            more = bisect.bisect(range(max(4 * self.table_sizes[node], 1 << 10)), False, key=is_beyond) - 1
            self.limits[node] = (periods + more) * self.shapes.period

    def _limit(self, node: Node, source: Node, steps: float) -> None:
        """Note that the node does something else once the source has more than this many time steps."""
        if steps < math.inf:
            time = self.times[source]
            self.limits[node] = (steps - time.offset) // time.rate * self.shapes.period

    # Operations that have no rule

    def result_of(self, node: Node) -> tuple[Node, int | None]:
        """Return the node of an operation's one result, and its index if the operation returns a container."""
        if isinstance(self.shapes.value(node), Tensor):
            return node, None
        items = [item for parts in node.users for item in parts.users if item in self.nodes]
        if len(items) != 1 or self.shapes.shape(items[0]) != self.shapes.shape(node):
            raise no_rule(node)
        return items[0], items[0].args[1]

    def _measured(self, node: Node, sources: list[Node]) -> Rule:
        (result, index), time = self.result_of(node), self.times[node]
        if len(sources) != 1 or sources[0] not in self.signals:
            raise no_rule(node)
        x = sources[0]
        axes_in, axes_out = (self.rows_of(x), self.times[x].axis), (self.rows_of(result), time.axis)
        others = self.shapes.needed_for([each for each in node.all_input_nodes if each is not x])
        values = dense(self.shapes.evaluate(others, self.shapes.periods))

        def function(given: Tensor) -> Tensor:
            args, kwargs = evaluate(
                self.graph, (node.args, node.kwargs), values | {x: given.movedim((0, -1), axes_in).contiguous()}
            )
            y = node.target(*args, **kwargs)
            y = y if index is None else ops.flatten(y, next(iter(node.users)).args[1])[index]
            return y.movedim(axes_out, (0, -1))

        like = self.shapes.value(x).to(example(x).dtype).movedim(axes_in, (0, -1))
        self._check_sizes(node, Rule("local"))
        up, down = Fraction(time.rate, self.times[x].rate).as_integer_ratio()
        try:
            found = Measurer(function, like, up, down, meta(node).layer).measure()
        except Declined:
            raise
        except Exception as error:
            raise no_rule(node) from error
        self._limit(node, x, found.longest)
        if found.shortest * found.reach.up > found.reach.after + found.reach.up:
            self._wait_for(x, found.shortest)
        self._largest = max(self._largest, found.growth * self.times[x].rate)
        self.draws_noise |= found.draws_noise
        return Rule("local", (x,), found.reach, found.shortest)

    # The whole model

    @functools.cached_property
    def held(self) -> set[Node]:
        """The nodes with no time axis that a clip's first chunk decides: random values, and its first time steps."""
        return {
            each
            for node in self.times
            for each in self.operands(node)
            if each in self.signals and each not in self.times
        }

    def field(self) -> ReceptiveField:
        hop, delay = self.times[self.output].rate, max(self.delays[self.output], 0)
        kinds = {rule.kind for rule in self.rules.values()}
        has_block = any(self.rules[node].details.block for node in self.of_kind("shift"))
        is_local = not (
            self.held or has_block or kinds & {"attention", "recurrent", "cumsum", "arange", "table", "overwrite"}
        )
        return ReceptiveField(
            self.shapes.period, hop, delay, self._halos[self.output], max(self.min_periods, delay // hop + 1), is_local,
            math.ceil(self._largest), self.draws_noise or any(meta(node).random for node in self.nodes),
        )  # fmt: skip

    def offset(self, node: Node, frames: int) -> int:
        """Return the node's time steps beyond the whole periods, in a clip that has this many frames beyond them."""
        time = self.times[node]
        try:
            return self.shapes.shape(node, self.shapes.ragged(frames))[time.axis] - self.shapes.periods * time.rate
        except Declined as declined:
            problem = f"the model fails on a clip of {frames} frames more than a multiple of {self.shapes.period}"
            raise ValueError(problem) from declined.__cause__
