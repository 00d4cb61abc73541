"""Finds the nodes that give the same result on signals whose ends are padded, by running a graph at several lengths.

Our own operations mask the padding. PyTorch's need no mask if they are framewise or causal, as a quantiser and a causal
transformer are. That is tested on each node's operands, so no list of operations is needed.
"""

import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels._common.torch_internals import flatten
from .. import ops
from ..generators import PrivateDraws
from ..ir import Node, Subgraph, meta
from ..program import evaluate, interpret
from .outlining import is_buffered, key_of, size_nodes

_STRUCTURAL = (operator.getitem, ops.flatten)


class Shape(NamedTuple):
    """Stands for a tensor on the device, in what is kept of a run."""

    sizes: tuple[int, ...]


class Affine(NamedTuple):
    """Gives one size from another."""

    slope: Fraction
    offset: Fraction

    @classmethod
    def through(cls, given: Sequence[int], found: Sequence[int]) -> "Affine | None":
        """Return the function that maps each given size to the one found with it, if there is one."""
        slope = Fraction(found[0] - found[1], given[0] - given[1])
        offset = found[0] - slope * given[0]
        return cls(slope, offset) if all(slope * x + offset == y for x, y in zip(given, found, strict=True)) else None


def order_of(x: Tensor) -> tuple[int, ...]:
    """Return the axes from the outermost in memory to the innermost. `dim_order` would take as long as ten launches."""
    return tuple(sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True))


def resized(x: Tensor, axis: int, length: int) -> Tensor:
    """Return x cut or repeated to this length, with its axes in the same order in memory."""
    order = order_of(x)
    index = torch.arange(length, device=x.device) % x.shape[axis]
    return x.permute(order).index_select(order.index(axis), index).permute([order.index(at) for at in range(x.ndim)])


def _is_size(value: Any, device: torch.device) -> bool:
    return not any(is_buffered(each, device) for each in flatten(value)[0])


def _is_float(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _varied(x: Tensor) -> Tensor:
    """Return random values within a quarter of x's range. A test on the silence of a warm-up would show nothing."""
    random = torch.rand_like(x, dtype=torch.float32)
    if _is_float(x):
        return x.where(x != 0, 0.1) * ((1 + random) / 8).to(x.dtype)
    return random > 0.5 if x.dtype == torch.bool else x * (random > 0.5)


def _extreme(x: Tensor) -> Tensor:
    """Return values that are larger and smaller than those of `_varied`, which x holds, and still within its range."""
    if not _is_float(x):
        return _varied(x)
    return x * torch.where(torch.rand_like(x, dtype=torch.float32) > 0.5, 4, 1 / 16).to(x.dtype)


def _is_close(found: Tensor, expected: Tensor, axis: int) -> bool:
    """Return whether they differ only by rounding at every time step. The order of a sum may depend on the length."""
    if not _is_float(found):
        return torch.equal(found, expected)
    errors, sizes = (
        (x.abs().float().square().movedim(axis, 0)[..., None].flatten(1).sum(1)) for x in (found - expected, expected)
    )
    return bool((errors <= max(4 * torch.finfo(found.dtype).eps, 1e-4) ** 2 * sizes.maximum(sizes.mean())).all())


class Padding:
    """Runs a graph on each of `probes`. The first has the padded size, and the second is the shortest.

    `safe` has the nodes that can run on padded operands. Of those, `need_values` cannot take arbitrary padding, such as
    NaN or an index that is out of range.
    """

    def __init__(self, graph: Subgraph, device: torch.device, probes: Sequence[Sequence[Any]]) -> None:
        self._graph, self._device = graph, device
        self.sizes = size_nodes(
            graph, [node for node, x in zip(graph.inputs, probes[0], strict=True) if _is_size(x, device)]
        )
        self.runs: list[dict[Node, list[Any]]] = []  # for each probe and node, the parts of its value
        self._axes: dict[object, list[int | None] | None] = {}
        self.safe, self.need_values = set(graph.calls), set[Node]()
        self._values = {node: x for node, x in zip(graph.inputs, probes[0], strict=True) if node in self.sizes}
        with PrivateDraws():
            for inputs in probes:
                self.runs.append({node: self._parts(x) for node, x in zip(graph.inputs, inputs, strict=True)})
                interpret(graph, inputs, self._visit)
        self.safe = {node for node in self.safe if self._has_known_sizes(node)}

    def _parts(self, value: Any) -> list[Any]:
        return [Shape(tuple(x.shape)) if is_buffered(x, self._device) else x for x in flatten(value)[0]]

    def padded(self, node: Node) -> Any:
        """Return what a node that has one part is at the padded size: a Shape, or a size."""
        return self.runs[0][node][0]

    def evaluate(self, value: Any) -> Any:
        """Return arguments that hold only sizes, as they are at the padded size."""
        return evaluate(self._graph, value, self._values)

    def axes(self, node: Node) -> list[int | None] | None:
        """Return the time axis of each of the node's parts, or None unless they all have the same length."""
        if (key := (node, len(self.runs), node in self.runs[-1])) not in self._axes:
            self._axes[key] = self._find_axes(node)
        return self._axes[key]

    def _find_axes(self, node: Node) -> list[int | None] | None:
        axes, lengths = list[int | None](), set[tuple[int, ...]]()
        for parts in zip(*[run[node] for run in self.runs if node in run], strict=False):
            sizes = list(zip(*[part.sizes for part in parts], strict=False)) if isinstance(parts[0], Shape) else []
            changing = [axis for axis, each in enumerate(sizes) if len(set(each)) > 1]
            lengths.update(map(sizes.__getitem__, changing))
            if len(changing) > 1:
                return None
            axes.append(changing[0] if changing else None)
        return axes if len(lengths) < 2 else None

    def lengths(self, node: Node) -> list[int]:
        """Return the node's length in each run, or its value if it is an integer. It is empty if that never changes."""
        for at, axis in enumerate(self.axes(node) or ()):
            if axis is not None:
                return [run[node][at].sizes[axis] for run in self.runs]
        values = [run[node][0] for run in self.runs if len(run.get(node, ())) == 1 and type(run[node][0]) is int]
        return values if len(set(values)) > 1 else []

    def timed_operands(self, node: Node) -> list[Node]:
        return [each for each in node.all_input_nodes if self.lengths(each)]

    def _is_understood(self, node: Node) -> bool:
        """Return whether the value is a constant, a size that is fixed or an integer, or tensors with one length."""
        if meta(node).attribute:
            return True
        if node in self.sizes:
            return bool(self.lengths(node)) or len({key_of(run[node], self._device) for run in self.runs}) == 1
        return self.axes(node) is not None and any(isinstance(part, Shape) for part in self.runs[0][node])

    def _can_mask(self, node: Node) -> bool:
        """Return whether one of our operations has time as the last axis of its signals, and in no other tensor."""
        signals = ops.timed_operands(node)
        tensors = [each for each in self.timed_operands(node) if each not in self.sizes]
        if not self.timed_operands(node):
            return True
        has_result = self.lengths(node) or node.target is ops.norm_statistics
        are_signals = all(self.axes(each) == [len(self.padded(each).sizes) - 1] for each in tensors)
        return bool(has_result) and set(signals) == set(tensors) and are_signals

    def _has_known_sizes(self, node: Node) -> bool:
        """Return whether the host can work out the node's true sizes from those of its operands."""
        if not all(each in self.sizes or self._is_understood(each) for each in (node, *node.all_input_nodes)):
            return False
        if node in self.sizes or node.target in ops.MASKED:
            return node in self.sizes or self._can_mask(node)
        if not all(map(self._is_understood, node.all_input_nodes)):
            return False
        if not (timed := self.timed_operands(node)):
            return not self.lengths(node)
        first, others = self.lengths(timed[0]), filter(None, map(self.lengths, [node, *timed]))
        return first[0] > first[1] and all(Affine.through(first, each) for each in others)

    # The test of one node

    def _visit(self, node: Node, values: dict[Node, Any]) -> None:
        self.runs[-1][node] = self._parts(values[node])
        if node in self.sizes:
            self._values.setdefault(node, values[node])
        is_ours = node.target in (*ops.MASKED, *_STRUCTURAL) or node in self.sizes or ops.is_noise(node)
        if len(self.runs) > 1 and node in self.safe and not is_ours and self.timed_operands(node):
            try:
                is_safe = self._ignores_padding(node, values)
            except Exception:  # such as a view that the padded operands do not allow
                is_safe = False
            self.safe -= set() if is_safe else {node}

    def _ignores_padding(self, node: Node, values: dict[Node, Any]) -> bool:
        operands, timed = {}, dict[Node, int]()
        for each in self.timed_operands(node):
            if isinstance(values[each], Tensor):
                (timed[each],), operands[each] = self.axes(each), _varied(values[each])  # type: ignore[misc, assignment]
            elif type(values[each]) is not int:
                return False
        are_floats = all(map(_is_float, operands.values()))
        if not are_floats and not all(x.any() for x in operands.values()):
            return False

        def run(changed: dict[Node, Any]) -> list[Any]:
            args, kwargs = evaluate(self._graph, (node.args, node.kwargs), {**values, **changed})
            return flatten(node.target(*args, **kwargs))[0]

        def run_padded(fill: Callable[[Tensor], Any]) -> list[Any]:
            changed = {each: self.padded(each) for each in self.timed_operands(node)}
            for each, axis in timed.items():
                changed[each] = x = resized(operands[each], axis, changed[each].sizes[axis])
                padding = x.narrow(axis, end := operands[each].shape[axis], x.shape[axis] - end)
                padding.copy_(fill(padding))
            return run(changed)

        expected, axes = run(operands), self.axes(node)
        unpacked = all(user.target is ops.flatten for user in node.users)
        read = {item.args[1] for user in node.users for item in user.users} if unpacked else range(len(expected))
        used = [at for at in read if is_buffered(expected[at], self._device)]
        if axes is None or any(axes[at] is None for at in used) or any(ops.is_number(expected[at]) for at in read):
            return False

        def trimmed(parts: list[Any]) -> list[Tensor]:
            return [parts[at].narrow(axes[at], 0, expected[at].shape[axes[at]]) for at in used]

        found = trimmed(run_padded(torch.clone))
        if not all(map(_is_close, found, trimmed(expected), map(axes.__getitem__, used))):  # type: ignore[arg-type]
            return False
        if timed and not all(map(torch.equal, found, trimmed(run_padded(_extreme)))):
            return False
        is_known = are_floats and node.target is not ops.call_submodule  # a submodule might make indices of NaN
        if timed and not (is_known and all(map(torch.equal, found, trimmed(run_padded(lambda x: x * torch.nan))))):
            self.need_values.add(node)
        return True
