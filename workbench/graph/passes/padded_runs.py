"""Runs the nodes of a bucket on padded buffers, from one CUDA graph, and cuts their results to the true length."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels._common.torch_internals import flatten
from .. import ops
from ..cuda_graphs import GraphCache
from ..generators import PrivateDraws
from ..ir import Graph, GuardFailure, Node, Rewriter, Subgraph
from ..program import Program
from ..replay import Replay, Replayable
from .masks import LengthTable, mask_padding
from .outlining import is_buffered, whole
from .padding import Padding, resized
from .true_lengths import TrueLengths

Places = tuple[list[int | None], int | None]  # the time axis of each part of a value, and the index of their length
MaskedGraphs = dict[tuple[object, ...], tuple[Replayable, LengthTable]]


def _with_last_step_repeated(x: Tensor, axis: int, lengths: Tensor) -> Tensor:
    end, shape = lengths[0, :1], [-1 if at == axis else 1 for at in range(x.ndim)]
    return x.where((torch.arange(x.shape[axis], device=x.device) < end).view(shape), x.index_select(axis, end - 1))


def _masked(run: Subgraph, padding: Padding, index_of: dict[Node, int]) -> tuple[Graph, LengthTable]:
    """Return the run with a table of lengths as its last input, and with real values in any padding that needs them."""
    rewriter, filled, have_values = Rewriter(run), dict[Node, Node](), set[Node]()
    for node in run.calls:
        arbitrary = [each for each in node.all_input_nodes if each in index_of and each not in have_values]
        if node in padding.need_values:
            for each in [each for each in arbitrary if each not in filled]:
                filled[each] = rewriter.call(
                    _with_last_step_repeated, each, *padding.axes(each) or (), operation="where"
                )
        rewriter.copy(node, replaced=filled if node in padding.need_values else None)
        if node.target not in ops.MASKED and (node in padding.need_values or not arbitrary):
            have_values.add(node)
    indices = {rewriter.values[node]: index for node, index in index_of.items()}
    graph = rewriter.finish(run.outputs)
    return graph, mask_padding(graph, indices, (*ops.MASKED, _with_last_step_repeated))


def _trimmed(value: Any, places: Places, lengths: list[int], then: Callable[[Tensor], Any] = lambda x: x) -> Any:
    axes, index = places

    def trim(x: Any, axis: Any) -> Any:
        return then(x if axis is None else x.narrow(axis, 0, lengths[index])) if isinstance(x, Tensor) else x  # type: ignore[index]

    if isinstance(value, Tensor):
        return trim(value, axes[0])
    parts, assemble = flatten(value)
    return assemble(list(map(trim, parts, axes)))


class PaddedRun:
    """Runs a subgraph at its padded sizes. Inputs that do not fit those run at their true length.

    Most of a region's buckets need the same masks, so they share their masked graphs through `built`.
    """

    def __init__(self, run: Subgraph, padding: Padding, graphs: GraphCache, built: MaskedGraphs) -> None:
        self._device, lengths = graphs.device, TrueLengths(run, padding)
        self._on_host, self._direct, self._has_failed = Program(lengths.graph), Program(run), False

        def places(node: Node) -> Places:
            return padding.axes(node) or [], lengths.index_of.get(node)

        self._inputs = [None if node in padding.sizes else places(node) for node in run.inputs]
        self._outputs = [None if node in padding.sizes else places(node) for node in run.outputs]
        self._noise = [places(node) for node in run.calls if ops.is_noise(node)]
        self._padded_inputs, self._static_inputs = [padding.runs[0][node] for node in run.inputs], list[Any]()
        signals = [node.args[0] for node in run.calls if node.target in ops.MASKED and node.args[0] in lengths.index_of]
        self._batch = max((padding.padded(each).sizes[0] for each in signals), default=1)
        self._padded_lengths = lengths.padded
        timed = [(node, index, *(padding.axes(node) or ())) for node, index in lengths.index_of.items()]
        if (key := (*run.calls, *timed, frozenset(padding.need_values))) not in built:
            graph, table = _masked(run, padding, lengths.index_of)
            built[key] = Replayable(whole(graph), graphs), table
        self._replay, self._table = Replay(built[key][0], graphs.pool), built[key][1]

    def _buffer(self, value: Any, padded: list[Any], places: Places | None) -> Any:
        def buffer(x: Any, like: Any, axis: int | None) -> Any:
            if not is_buffered(x, self._device):
                return like
            return x.clone() if axis is None else resized(x, axis, like.sizes[axis])

        parts, assemble = flatten(value)
        return assemble(list(map(buffer, parts, padded, places[0])) if places else padded)

    def _capture(self, inputs: Sequence[Any]) -> None:
        """Capture the graph with nothing masked, so that the check of a fusion group sees no arbitrary values."""
        table = self._table.fill([self._padded_lengths] * self._batch)
        with torch.inference_mode(False):  # or a later call outside inference mode could not write to them
            buffers = self._static_inputs or [
                *map(self._buffer, inputs, self._padded_inputs, self._inputs),
                table.to(self._device, copy=True),
            ]
        buffers[-1].copy_(table)
        try:
            # The first run draws noise of the padded size.
            with contextlib.nullcontext() if self._static_inputs else PrivateDraws():
                self._replay(buffers)
            self._static_inputs = buffers
        except (GuardFailure, RuntimeError, ValueError, IndexError):  # a node has refused the layout of a buffer
            self._has_failed = True

    def __call__(self, *inputs: Any) -> list[Any]:
        try:
            lengths, sizes = self._on_host(inputs)
        except GuardFailure:  # a guard of the model's own fails there too
            return self._direct(inputs)
        if not self._has_failed and (self._replay.advance() or not self._static_inputs):
            self._capture(inputs)
        if self._has_failed:
            return self._direct(inputs)
        self._static_inputs[-1].copy_(self._table.fill([lengths] * self._batch), non_blocking=True)
        for buffer, value, places in zip(self._static_inputs, inputs, self._inputs, strict=False):
            if isinstance(value, Tensor) and places:
                _trimmed(buffer, places, lengths).copy_(value)
            elif places:
                for target, part in zip(flatten(_trimmed(buffer, places, lengths))[0], flatten(value)[0], strict=True):
                    if is_buffered(part, self._device):
                        target.copy_(part)
        self._replay.noise.refill(lambda index, buffer: _trimmed(buffer, self._noise[index], lengths))
        outputs = zip(self._replay(self._static_inputs), self._outputs, sizes, strict=True)
        return [_trimmed(value, places, lengths, Tensor.clone) if places else size for value, places, size in outputs]
