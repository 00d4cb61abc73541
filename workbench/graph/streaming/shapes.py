"""Finds the time axis and the batch axis of every value, from its shapes at other lengths and batch sizes."""

import contextlib
import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ...kernels._common.torch_internals import tensors_in
from ...reasons import Declined, decline
from .. import ops
from ..generators import PrivateDraws
from ..ir import Example, Graph, Node, ancestors, example, expect, leaves, map_leaves, meta, nodes_in
from ..program import evaluate
from ..stand_ins import dense, stand_in, without_values
from ..tracing.functions import operands

BATCH = 2  # the batch size of a trace. With one clip, a model might drop the batch axis


class Frames(NamedTuple):
    """Describes a model's input. `example` is one clip of two frames; for codes, these are two valid ones."""

    example: Tensor
    batch_axis: int

    def shape(self, batch: int, length: int) -> list[int]:
        return [batch if axis == self.batch_axis else size for axis, size in enumerate(self.example.shape[:-1])] + [
            length
        ]

    def make(self, batch: int, length: int) -> Tensor:
        return self.example.repeat_interleave(batch, self.batch_axis).tile(length // 2 + 1)[..., :length].contiguous()


def no_rule(node: Node) -> Declined:
    """Return the exception that has the node's layer traced again as a single node, which is then measured."""
    return decline("mixes_time", meta(node).operation, layer=meta(node).layer)


def is_opaque(node: Node) -> bool:
    """Return whether the node calls a whole submodule, or another library's operator."""
    return node.target is ops.call_submodule or "::" in meta(node).operation


def fixes_batch(graph: Graph) -> bool:
    """Return whether Python has had the batch size as a plain number, as from `len(x)`."""
    sizes = [node.args[0] for node in graph.calls if node.target is expect and type(node.args[1]) is int]
    return any(node.target is Tensor.size and example(node) == BATCH for node in sizes)


def free_batch(graph: Graph, wider: Graph, axis: int) -> None:
    """Compute each number in a graph from its batch size, if it is in proportion in a trace with one more clip."""
    with graph.fx.inserting_before(graph.calls[0]):
        batch = graph.call(Tensor.size, graph.inputs[0], axis, example=BATCH)

    def freed(number: Any) -> Any:
        if type(other := next(others, None)) is not int or type(number) is not int or number == other:
            return number
        return (
            graph.call(operator.mul, batch, number // BATCH, example=number)
            if other * BATCH == number * (BATCH + 1)
            else number
        )

    for node, twin in zip(graph.calls[1:], wider.calls, strict=False):
        if (meta(node).operation, meta(node).layer) != (meta(twin).operation, meta(twin).layer):
            raise no_rule(node)
        with graph.fx.inserting_before(node):
            others = iter(leaves((twin.args, twin.kwargs)))
            node.args, node.kwargs = map_leaves(freed, (node.args, node.kwargs))
        meta(node).static &= all(meta(each).static for each in node.all_input_nodes)


def _key(value: Any) -> object:
    return (
        (value.shape, value.dtype, value.tolist() if not value.ndim else None) if isinstance(value, Tensor) else value
    )


class Shapes:
    """Holds each node's value for a batch of BATCH clips of `periods` periods, for one more period, and one more clip.

    Large tensors are stand-ins. Guards are skipped, so the values are those of the traced branches at any length.
    """

    def __init__(self, graph: Graph, frames: Frames, period: int, periods: int) -> None:
        self.graph, self.frames, self.period, self.periods = graph, frames, period, periods
        self.nodes, self._results = [*graph.inputs, *graph.calls], dict[object, Any]()
        self.signals = {*graph.inputs}  # the nodes that depend on the input's values, or on noise
        for node in graph.calls:
            if meta(node).random or not self.signals.isdisjoint(nodes_in(operands(node))):
                self.signals.add(node)
        self.run = functools.cache(self._run)

    def _call(self, node: Node, values: dict[Node, Any]) -> Any:
        args, kwargs = evaluate(self.graph, (node.args, node.kwargs), values)
        name = meta(node).operation
        if node.target is ops.call_activation:
            return args[0]
        if not name or not any(
            isinstance(each, Example) and each.shape for each in map(example, (node, *node.all_input_nodes))
        ):
            return node.target(*args, **kwargs)
        key = name, repr(map_leaves(_key, (args[1:], id(args[0])) if name == "module" else (args, kwargs)))
        is_repeated = node in self.signals and key in self._results  # layers repeat, and their values do not matter
        if not is_repeated:
            result = (
                node.target(*dense(args), **dense(kwargs))
                if is_opaque(node)
                else without_values(node.target, name, args, kwargs)
            )
            if node not in self.signals or any(not each.is_floating_point() for each in tensors_in(result)):
                return result
            self._results[key] = result
        return self._results[key]

    def _run(self, batch: int, length: int) -> dict[Node, Any]:
        values = {self.graph.inputs[0]: self.frames.make(batch, length)}
        with PrivateDraws():
            for node in self.graph.calls:
                if meta(node).static and isinstance(found := example(node), Example) and found.shape:
                    values[node] = stand_in(*found[:3])
                elif node.target is not expect:
                    try:
                        values[node] = self._call(node, values)
                    except Exception as error:
                        raise no_rule(node) from error
        return values

    @functools.cached_property
    def base(self) -> dict[Node, Any]:
        return self.run(BATCH, self.periods * self.period)

    @functools.cached_property
    def longer(self) -> dict[Node, Any]:
        return self.run(BATCH, (self.periods + 1) * self.period)

    @functools.cached_property
    def wider(self) -> dict[Node, Any]:
        return self.run(BATCH + 1, self.periods * self.period)

    def ragged(self, frames: int) -> dict[Node, Any]:
        """Return the values for a clip that ends with this many frames of an incomplete period."""
        return self.run(BATCH, self.periods * self.period + frames % self.period)

    @functools.cached_property
    def remainders(self) -> list[int]:
        """A few lengths of an incomplete last period, with which the graph is tried."""
        return sorted({1, self.period // 2, self.period - 1} & {*range(1, self.period)})

    @functools.cached_property
    def others(self) -> list[dict[Node, Any]]:
        """The runs at other lengths. A model may refuse a clip that ends in an incomplete period."""
        runs = [self.longer]
        for frames in self.remainders:
            with contextlib.suppress(Declined):
                runs.append(self.ragged(frames))
        return runs

    def depends_on_length(self, argument: Any) -> bool:
        return any(self.varies(argument, run) for run in self.others)

    def value(self, argument: Any, values: dict[Node, Any] | None = None) -> Any:
        """Return arguments with each node's value in a run, which is `base` by default."""
        return evaluate(self.graph, argument, values or self.base)

    def shape(self, node: Node, values: dict[Node, Any] | None = None) -> tuple[int, ...]:
        """Return the shape of the node's first tensor."""
        value = self.value(node, values)
        return (
            tuple(value.shape) if isinstance(value, Tensor) else next((tuple(x.shape) for x in tensors_in(value)), ())
        )

    def is_size(self, node: Node) -> bool:
        """Return whether the node holds no tensor, or a 0-d one that is computed from sizes."""
        if node in self.signals or node not in self.base or meta(node).static:
            return False
        return not any(each.ndim for each in tensors_in(self.base[node]))

    def varies(self, argument: Any, values: dict[Node, Any]) -> bool:
        """Return whether sizes differ between `base` and another run."""
        return map_leaves(_key, self.value(argument)) != map_leaves(_key, self.value(argument, values))

    def changing_axes(self, node: Node, values: dict[Node, Any]) -> list[int]:
        shape, other = self.shape(node), self.shape(node, values)
        if len(shape) != len(other):
            raise no_rule(node)
        return [axis for axis, same in enumerate(map(operator.eq, shape, other)) if not same]

    def shape_at(self, node: Node, periods: int, batch: int = BATCH) -> tuple[int, ...]:
        sizes = zip(*(self.shape(node, run) for run in (self.base, self.longer, self.wider)), strict=True)
        return tuple(
            (size + (longer - size) * (periods - self.periods)) * (BATCH if wider == size else batch) // BATCH
            for size, longer, wider in sizes
        )

    def needed_for(self, roots: Iterable[Node]) -> list[Node]:
        """Return these nodes and their ancestors, as far back as the signals."""
        return ancestors(self.nodes, roots, lambda node: [] if node in self.signals else node.all_input_nodes)

    def evaluate(self, nodes: list[Node], periods: int, batch: int = BATCH, *, exactly: bool = True) -> dict[Node, Any]:
        """Compute `needed_for` nodes at any length. Signals are stand-ins, and unless `exactly`, all that is large."""
        values: dict[Node, Any] = {}
        for node in nodes:
            if node in self.signals:
                like = self.base[node]
                is_tensor = isinstance(like, Tensor)
                values[node] = (
                    stand_in(self.shape_at(node, periods, batch), like.dtype, like.device) if is_tensor else like
                )
            elif exactly:
                args, kwargs = evaluate(self.graph, (node.args, node.kwargs), values)
                values[node] = node.target(*args, **kwargs)
            else:
                values[node] = self._call(node, values)
        return values
