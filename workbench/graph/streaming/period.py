"""Finds a model's period. It starts from the strides, and is made longer wherever the shapes do not grow evenly."""

import bisect
import functools
import math
from fractions import Fraction

import numpy as np

from ..ir import Graph, Node, meta, nodes_in, traced_value
from ..tracing.functions import CONVOLUTION_ARGUMENTS, POOL_ARGUMENTS, arguments, operands
from .shapes import BATCH, Shapes, no_rule

MAX_PERIOD = 1 << 14  # frames
_STRIDES = {  # the arguments of each strided operation, at least as far as its stride
    **CONVOLUTION_ARGUMENTS,
    **POOL_ARGUMENTS,
    **dict.fromkeys(("stft", "istft"), ("input", "n_fft", "hop_length")),
    "unfold": ("input", "dimension", "size", "stride"),
}


class LongerPeriod(Exception):
    """An operation repeats only after several periods. Its argument is their number."""


def _rate_ratio(node: Node) -> Fraction:
    """Return by how much an operation is known to change the rate, before any shapes are."""
    name = meta(node).operation
    if name == "interpolate" and isinstance(factor := node.kwargs["scale_factor"], float | int):
        return Fraction(factor).limit_denominator(MAX_PERIOD)
    if name not in _STRIDES:
        return Fraction(1)
    given = arguments(node.args, node.kwargs, _STRIDES[name])
    stride = given.get("stride") or given.get("hop_length") or given.get("kernel_size") or 1
    stride = Fraction(int(traced_value(stride[0] if isinstance(stride, tuple | list) else stride)))
    return stride if name in ("conv_transpose1d", "istft") else 1 / stride


def period_of_strides(graph: Graph) -> int:
    """Return the fewest frames that give a whole number of time steps after every strided operation."""
    rates = {graph.inputs[0]: Fraction(1)}
    for node in graph.calls:
        if known := [rates[each] for each in nodes_in(operands(node)) if each in rates]:
            rates[node] = known[0] * _rate_ratio(node)
    return math.lcm(*(rate.denominator for rate in rates.values()))


def check_growth(shapes: Shapes, node: Node) -> None:
    """Raise LongerPeriod if it takes several periods from one increase of the node's length to the next."""
    limit = MAX_PERIOD // shapes.period // shapes.frames.example.numel() + 64

    def size(periods: int) -> int:
        return math.prod(shapes.shape(node, shapes.run(BATCH, periods * shapes.period)))

    def next_increase(start: int) -> int | None:
        reach = 1
        while size(start + reach) <= size(start):
            if (reach := 2 * reach) > limit:
                return None
        return bisect.bisect(range(start + reach), size(start), lo=start + reach // 2, key=size)

    if (first := next_increase(shapes.periods)) and (second := next_increase(first)) and second - first > 1:
        raise LongerPeriod(second - first)


def check_bounds(shapes: Shapes, node: Node) -> None:
    """Check that a padding or a crop grows evenly with the clip. One to a multiple of some number does not."""
    sizes = [each for each in node.all_input_nodes if shapes.is_size(each) and type(shapes.value(each)) is int]
    needed = shapes.needed_for(sizes)

    @functools.cache
    def values(more: int) -> np.ndarray:
        found = shapes.evaluate(needed, shapes.periods + more, exactly=False)
        return np.array([found[each] for each in sizes])

    for step in range(1, 65):
        slopes = values(step) - values(0)
        if all(np.array_equal(values(count * step), values(0) + count * slopes) for count in (2, 7, 67, 1031)):
            if step > 1:
                raise LongerPeriod(step)
            return
    raise no_rule(node)
