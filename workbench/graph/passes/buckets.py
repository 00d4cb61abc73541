"""The bucket pass: one CUDA graph serves all lengths in a bucket, so that a new length is not launched from Python.

The graph is the one for the bucket's longest input, and shorter inputs are padded. Our operations mask the padding
(`masks.py`), and most of PyTorch's are indifferent to it (`padding.py`). The rest run outside, at the true length.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from torch import Tensor

from ...kernels._common import cdiv
from .. import ops
from ..cuda_graphs import GraphCache
from ..ir import GuardFailure, Node, Subgraph, meta
from ..program import Program
from .outlining import Schedule, is_buffered, key_of, outline
from .padded_runs import MaskedGraphs, PaddedRun
from .padding import Padding, order_of, resized

_BUCKETS_PER_OCTAVE = 3
MIN_NODES = 8  # with fewer, padding a CUDA graph's inputs and copying its outputs costs as much as the launches saved


def _schedule(graph: Subgraph, padding: Padding) -> Schedule:
    """Return a schedule with a list for each run of nodes that can be padded. Others wait until they are needed."""
    schedule, run, waiting = Schedule(), list[Node](), dict[Node, None]()

    def end_run() -> None:
        launches = sum(MIN_NODES if node.target is ops.call_submodule else bool(meta(node).operation) for node in run)
        is_worth_it = launches >= MIN_NODES and any(map(padding.timed_operands, run))
        schedule.extend([*([run.copy()] if is_worth_it else run), *waiting])
        run.clear()
        waiting.clear()

    for node in graph.calls:
        is_ready = waiting.keys().isdisjoint(node.all_input_nodes)
        if meta(node).random and node not in padding.safe:  # draws must keep their order
            end_run()
            schedule.append(node)
        elif node in padding.safe and (is_ready or node.target in ops.KERNELS or meta(node).random):
            if not is_ready:
                end_run()
            run.append(node)
        else:
            waiting[node] = None
    end_run()
    return schedule


def _period(graph: Subgraph) -> int:
    """Return the multiple of which a length must be, for every strided convolution to divide its input's length."""
    rates = dict.fromkeys(graph.inputs, Fraction(1))
    for node in graph.calls:
        rates[node] = next((rates[each] for each in node.all_input_nodes if each in rates), Fraction(1))
        if node.target is ops.convolve:
            geometry = node.args[2].geometry
            rates[node] *= geometry.stride if geometry.transposed else Fraction(1, geometry.stride)
    return math.lcm(*[rate.denominator for rate in rates.values()])


class Buckets:
    """Runs a region by length bucket. A bucket's first call runs at the true length; its second captures a graph.

    Which of the inputs' sizes grow with the length, and how fast, is learnt from two calls that differ in them.
    """

    def __init__(self, graph: Subgraph, graphs: GraphCache) -> None:
        self._graph, self._graphs, self._direct, self._period = graph, graphs, Program(graph), _period(graph)
        self._previous, self._built = list[int](), MaskedGraphs()
        self._rates: list[int] | None = None  # for each size, its growth when the length grows by one

    def _sizes(self, inputs: Sequence[Any]) -> list[tuple[int, ...]]:
        return [x.shape if is_buffered(x, self._graphs.device) else (x,) * (type(x) is int) for x in inputs]

    def _learn_rates(self, shapes: list[tuple[int, ...]]) -> None:
        sizes, previous = [size for shape in shapes for size in shape], self._previous
        self._previous = sizes
        changes = [new - old for new, old in zip(sizes, previous, strict=False)]
        if len(sizes) == len(previous) and (step := min(filter(None, changes), key=abs, default=0)):
            rates = iter([change / step for change in changes])
            growing = [[rate for _ in shape if (rate := next(rates))] for shape in shapes]
            if all(len(each) < 2 and all(rate > 0 and rate.is_integer() for rate in each) for each in growing):
                self._rates = [change // step for change in changes]

    def _resized(self, inputs: Sequence[Any], change: int) -> list[Any]:
        rates, found = iter(self._rates or ()), list(inputs)
        for at, shape in enumerate(self._sizes(inputs)):
            for axis, size in enumerate(shape):
                if step := next(rates) * change:
                    found[at] = resized(found[at], axis, size + step) if isinstance(found[at], Tensor) else size + step
        return found

    def _build(self, inputs: Sequence[Any], length: int, step: int) -> Program:
        longest, shortest = (int(2 ** (each / _BUCKETS_PER_OCTAVE)) * self._period for each in (step, step - 1))
        probes = dict.fromkeys([longest, shortest, shortest + self._period, length])
        if shortest < 2 or shortest == longest:
            return self._direct
        try:
            padding = Padding(
                self._graph, self._graphs.device, [self._resized(inputs, each - length) for each in probes]
            )
        except (GuardFailure, RuntimeError, ValueError, IndexError):  # the model does not take these lengths
            return self._direct
        kernels = [node for node in self._graph.calls if node.target in ops.KERNELS]
        if kernels and padding.safe.isdisjoint(kernels):  # it was the batch size that changed
            self._rates = None
            return self._direct
        schedule = _schedule(self._graph, padding)
        return Program(outline(self._graph, schedule, lambda run: PaddedRun(run, padding, self._graphs, self._built)))

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        shapes, device = self._sizes(inputs), self._graphs.device
        if self._rates is None:
            self._learn_rates(shapes)
        sizes, rates = [size for shape in shapes for size in shape], self._rates
        if rates is None or len(rates) != len(sizes) or (length := sizes[rates.index(1)]) < 1:
            return self._direct(inputs)
        step = math.ceil(_BUCKETS_PER_OCTAVE * math.log2(cdiv(length, self._period)))
        rest = [size - rate * length for size, rate in zip(sizes, rates, strict=True)]
        others = [(x.dtype, order_of(x)) if is_buffered(x, device) else x for x in inputs if type(x) is not int]
        entry = self._graphs.get((id(self), step, *rates, *rest, key_of(others, device)), list, bucket=True)
        if len(entry) < 2:
            entry.append(self._build(inputs, length, step) if entry else self._direct)
        return entry[-1](inputs)
