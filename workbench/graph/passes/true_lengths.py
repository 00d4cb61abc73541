"""Derives the graph by which the host works out every true length in a run of padded nodes, and checks its guards."""

import operator
from typing import Any

from torch import Tensor

from ...kernels._common.torch_internals import flatten
from .. import ops
from ..ir import GuardFailure, Node, Rewriter, Subgraph, expect, meta, nodes_in
from .outlining import SIZE_READERS
from .padding import Affine, Padding


def _length_of_part(value: Any, at: int, axis: int) -> int:
    return (value if isinstance(value, Tensor) else flatten(value)[0][at]).shape[axis]


def _affine(length: int, slope: int, offset: int, denominator: int) -> int:
    result, remainder = divmod(length * slope + offset, denominator)
    expect(remainder, 0)
    return result


def _convolved(length: int, window: ops.Window, start: tuple[int, int]) -> int:
    expect((located := window.locate(length))[:2], start)
    return located[2]


def _padded(length: int, left: int, right: int, mode: str, padded_left: int) -> int:
    if left != padded_left or (mode == "reflect" and max(left, right) >= length):
        raise GuardFailure
    return length + left + right


def _checked(lengths: list[int], least: list[int], most: list[int]) -> list[int]:
    if any(map(operator.lt, lengths, least)) or any(map(operator.gt, lengths, most)):
        raise GuardFailure
    return lengths


def _keeps_length(window: ops.Window) -> bool:
    stride, dilation, _, transposed = window.geometry
    if nodes_in(window) or window.crop or transposed or stride > 1:
        return False
    return window.left + window.right == dilation * (window.width - 1)


class TrueLengths(Rewriter):
    """Its `graph` takes the run's true inputs. It returns the distinct lengths, and those outputs that are sizes."""

    def __init__(self, run: Subgraph, padding: Padding) -> None:
        super().__init__(run)
        self.index_of: dict[Node, int] = {}  # for each node that has a time axis, the index of its length
        self._padding, self._lengths, self._probed = padding, list[Node](), list[list[int]]()
        self._calls: dict[str, Node] = {}
        for node in run.inputs:
            if timed := [(at, axis) for at, axis in enumerate(padding.axes(node) or ()) if axis is not None]:
                self._set_length(node, self.call(_length_of_part, node, *timed[0]))
        for node in run.calls:
            if node in padding.sizes:
                self.values[node] = self._size(node)
            elif node.target in ops.MASKED and node.args[0] in self.index_of:
                self._follow_masked(node)
            else:
                self._follow_other(node)
        self.padded = [each[0] for each in self._probed]
        bounds = [min(each) for each in self._probed], self.padded
        sizes = [node if node in padding.sizes else None for node in run.outputs]
        self.finish([self.call(_checked, self._lengths, *bounds), sizes])

    def _once(self, target: Any, *args: Any, **known: Any) -> Node:
        if (key := repr((target, self.translate(args)))) not in self._calls:
            self._calls[key] = self.call(target, *args, **known)
        return self._calls[key]

    def _expect(self, found: Any, expected: Any) -> None:
        if self.translate(found) is not self.translate(expected) and nodes_in(self.translate((found, expected))):
            self._once(expect, found, expected, required=True)

    def _set_length(self, node: Node, length: Node) -> None:
        if length not in self._lengths:
            self._lengths.append(length)
            self._probed.append(self._padding.lengths(node))
        self.index_of[node] = self._lengths.index(length)

    def _length(self, node: Node) -> Any:
        """Return the true length of a node that has a time axis, or the true value of a size."""
        return self._lengths[self.index_of[node]] if node in self.index_of else self.translate(node)

    def _size(self, node: Node) -> Any:
        source = node.args[0] if node.args else None
        if node.target in SIZE_READERS and source not in self._padding.sizes:
            (axis,) = self._padding.axes(source) or [None]
            sizes = [
                self._length(source) if at == axis else size
                for at, size in enumerate(self._padding.padded(source).sizes)
            ]
            if node.target is Tensor.dim:
                return len(sizes)
            return sizes[node.args[1]] if node.target is Tensor.size else sizes
        if node.target is operator.getitem and isinstance(sizes := self.translate(source), list):
            return sizes[node.args[1]]
        args, kwargs = self.translate((node.args, node.kwargs))
        if not nodes_in((args, kwargs)):
            return node.target(*args, **kwargs)
        return self.copy(node) if kwargs else self._once(node.target, *node.args, required=meta(node).required)

    def _follow_masked(self, node: Node) -> None:
        x, *others = ops.timed_operands(node)
        length, padded = self._length(x), self._padding.padded(x).sizes[2]
        if node.target is ops.convolve and not _keeps_length(window := node.args[2]):
            length = self._once(_convolved, length, window, self._padding.evaluate(window).locate(padded)[:2])
        elif node.target is ops.pad:
            length = self._once(_padded, length, *node.args[1:], self._padding.evaluate(node.args[1]))
        elif node.target is ops.overlap_add:
            length = self._derived(x, node)
        for other in others:
            self._expect(self._length(other), length)
        if node.target is not ops.norm_statistics:
            self._set_length(node, length)

    def _derived(self, source: Node, node: Node) -> Any:
        """Return the node's length or value, as a function of the source's."""
        slope, offset = Affine.through(*map(self._padding.lengths, (source, node)))  # type: ignore[misc]
        if (slope, offset) == (1, 0):
            return self._length(source)
        scale = slope.denominator * offset.denominator
        return self._once(_affine, self._length(source), int(slope * scale), int(offset * scale), scale)

    def _follow_other(self, node: Node) -> None:
        """Guard that the node's operands are related as they were in its test, and derive its length from them."""
        timed = self._padding.timed_operands(node)
        for each in node.all_input_nodes:
            if each in timed:
                self._expect(self._length(each), self._derived(timed[0], each))
            elif each in self._padding.sizes:
                self._expect(each, self._padding.evaluate(each))
        if self._padding.lengths(node):
            self._set_length(node, self._derived(timed[0], node))
