"""The bucket pass: one CUDA graph serves all lengths in a bucket, so that a new length is not launched from Python.

Only our own kernels go into such a graph. Their signals lie in buffers that are padded to the bucket's length, and
masked (`masks.py`). PyTorch's operations run between these graphs, on signals of the true length.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels._common.layout import empty_channels_last
from .. import ops
from ..cuda_graphs import GraphCache, GraphedCall
from ..ir import Graph, GuardFailure, Node, Rewriter, Subgraph, ancestors, expect, meta, nodes_in
from ..program import Program
from .masks import LengthTable, mask_padding
from .regions import is_buffered, key_of, outline

_BUCKETS_PER_OCTAVE = 2
_SPARE = 16  # extra time steps per buffer, since paddings and crops keep lengths from being exactly proportional
_MIN_KERNELS = 6  # with fewer kernels, copying a CUDA graph's inputs and outputs costs as much as the launches saved


def _timed_operands(kernel: Node) -> list[Node]:
    """Return the kernel's operands that have a time axis: its signals and its gate. Time is their last axis."""
    return ops.signals_of(kernel) + nodes_in(ops.epilogue_of(kernel).gate)


def mark_timeless(graph: Subgraph) -> None:
    """Clear `has_time` on the values that reach the output only as scales and shifts, as a speaker's style does."""

    def operands(node: Node) -> list[Node]:
        window = nodes_in(node.args[2]) if node.target is ops.convolve else []
        return _timed_operands(node) + window if node.target in ops.KERNELS else node.all_input_nodes

    timed = set(ancestors([*graph.inputs, *graph.calls], nodes_in(graph.outputs), operands))
    for node in graph.inputs:
        meta(node).has_time = node in timed
    for node in graph.calls:
        replayable = not (meta(node).random or node.target is ops.call_submodule or node in timed)
        from_timeless = all(meta(each).static or not meta(each).has_time for each in node.all_input_nodes)
        meta(node).has_time = not (node.target is ops.norm_statistics or (replayable and from_timeless))


def with_buckets(graph: Subgraph, graphs: GraphCache) -> Graph | None:
    """Return the graph with each run of our kernels as one call of a BucketRegion, or None if no run is long enough.

    Any other node that does not depend on the current run, such as noise, is moved ahead of that run.
    """
    schedule, run = list[Node | list[Node]](), dict[Node, None]()

    def end_run() -> None:
        schedule.extend([list(run)] if sum(node.target in ops.KERNELS for node in run) >= _MIN_KERNELS else run)
        run.clear()

    for node in graph.calls:
        if node.target in ops.KERNELS:
            joins = not any(meta(signal).static for signal in _timed_operands(node))
        else:
            joins = not meta(node).has_time or (node.target is operator.getitem and node.args[0] in run)
        if joins:
            run[node] = None
            continue
        if not run.keys().isdisjoint(node.all_input_nodes):
            end_run()
        schedule.append(node)
    end_run()
    if not any(isinstance(item, list) for item in schedule):
        return None
    return outline(graph, schedule, lambda region: BucketRegion(region, graphs))


class _PaddedWindow(NamedTuple):
    """Replaces an `ops.Window` on a padded signal, so that the convolution always covers the bucket's whole length."""

    left: int
    start: int
    length: int

    def locate(self, length: int) -> tuple[int, int, int]:
        return self


def _keeps_length(window: ops.Window) -> bool:
    stride, dilation, _, transposed = window.geometry
    if nodes_in(window) or window.crop or transposed or stride > 1:
        return False
    return window.left + window.right == dilation * (window.width - 1)


def _check_norm(length: int) -> None:
    if length < 2:
        raise GuardFailure


class _Lengths:
    """Derives the graph that the host runs on a region's inputs, to compute and check every length in the region.

    That graph returns the distinct lengths, and the result of `Window.locate` for each of `self.resizing`.
    """

    def __init__(self, region: Subgraph) -> None:
        self.index_of: dict[Node, int] = {}  # for each signal, the index of its length
        self.resizing: list[Node] = []  # the convolutions whose output may have another length than their input
        self._host, self._lengths, self._located = Rewriter(region), list[Node](), list[Node]()
        for node in region.calls:
            if node.target in ops.KERNELS:
                self._follow_kernel(node)
            elif node.target is operator.getitem and node.args[0] in self.index_of:
                self.index_of[node] = self.index_of[node.args[0]]
        self.graph = self._host.finish([self._lengths, self._located])

    def _new_length(self, target: Any, *args: Any) -> int:
        self._lengths.append(self._host.call(target, *args))
        return len(self._lengths) - 1

    def _follow_kernel(self, node: Node) -> None:
        x, *others = _timed_operands(node)
        for signal in (x, *others):
            if signal not in self.index_of:
                self.index_of[signal] = self._new_length(Tensor.size, signal, -1)
        index = self.index_of[x]
        if node.target is ops.convolve and not _keeps_length(node.args[2]):
            self.resizing.append(node)
            self._located.append(self._host.call(ops.Window.locate, node.args[2], self._lengths[index]))
            index = self._new_length(operator.getitem, self._located[-1], 2)
        for other in {self.index_of[each] for each in others} - {index}:
            self._host.call(expect, self._lengths[other], self._lengths[index], required=True)
        if node.target is ops.norm_statistics:
            self._host.call(_check_norm, self._lengths[index], required=True)
        else:
            self.index_of[node] = index


class _Bucket:
    def __init__(self) -> None:
        self.capacities: list[int] = []  # the padded size for each of the region's lengths
        self.buffers: list[Any] = []  # the padded graph's inputs: the region's, then the windows and the table
        self.graphed = GraphedCall(None)


class BucketRegion:
    """Runs a region by length bucket. A bucket's first call runs on the true lengths; its second captures a graph."""

    def __init__(self, region: Subgraph, graphs: GraphCache) -> None:
        self._region, self._graphs, self._lengths = region, graphs, (lengths := _Lengths(region))
        self._direct, self._on_host = Program(region), Program(lengths.graph)
        # An input that only the windows need, such as the end of a crop, does not enter the CUDA graph.
        sizes = {size for node in lengths.resizing for size in nodes_in(node.args[2])}
        sizes -= {source for node in region.calls if node.target not in ops.KERNELS for source in node.all_input_nodes}
        self._inputs = [(at, lengths.index_of.get(node)) for at, node in enumerate(region.inputs) if node not in sizes]
        self._outputs = [lengths.index_of.get(node) for node in region.outputs]

    @functools.cached_property
    def _padded(self) -> tuple[Program, LengthTable]:
        """The region on padded signals. After its own inputs, it takes the windows and then the filled table."""
        rewriter, resizing = Rewriter(self._region), self._lengths.resizing
        windows = rewriter.graph.input("windows")
        own = {node: rewriter.call(operator.getitem, windows, at) for at, node in enumerate(resizing)}
        for node in self._region.calls:
            rewriter.copy(node, (*node.args[:2], own[node], *node.args[3:]) if node in own else None)
        graph = rewriter.finish(self._region.outputs)
        table = mask_padding(graph, {rewriter.values[node]: at for node, at in self._lengths.index_of.items()})
        return Program(graph), table

    def _allocate(self, bucket: _Bucket, inputs: tuple[Any, ...], located: list[Any]) -> None:
        device, capacities, batch = self._graphs.device, bucket.capacities, 1
        buffers: list[Any] = [None] * len(inputs)
        for at, index in self._inputs:
            value = inputs[at]
            if index is None:
                buffers[at] = torch.empty_like(value) if is_buffered(value, device) else value
            else:
                shape, batch = (*value.shape[:-1], capacities[index]), max(batch, len(value))
                buffers[at] = empty_channels_last(shape, value) if value.ndim == 3 else value.new_empty(shape)
        resized = [self._lengths.index_of[node] for node in self._lengths.resizing]
        windows = [_PaddedWindow(at[0], at[1], capacities[i]) for at, i in zip(located, resized, strict=True)]
        table = torch.empty(len(self._padded[1].entries), batch, 2, dtype=torch.int32, device=device)
        bucket.buffers, bucket.graphed = [*buffers, windows, table], GraphedCall(self._graphs.pool)

    def __call__(self, *inputs: Any) -> list[Any]:
        (lengths, located), device = self._on_host(inputs), self._graphs.device
        step = math.ceil(_BUCKETS_PER_OCTAVE * math.log2(longest := max(lengths)))
        layouts = [key_of(inputs[at], device) if index is None else inputs[at].shape[:-1] for at, index in self._inputs]
        key = (id(self), step, *layouts, *[at[:2] for at in located])
        bucket: _Bucket = self._graphs.get(key, _Bucket, bucket=True)
        if not bucket.capacities:
            growth = 2 ** (step / _BUCKETS_PER_OCTAVE) / longest
            bucket.capacities = [math.ceil(growth * length) + _SPARE for length in lengths]
            return self._direct(inputs)
        if any(map(operator.gt, lengths, bucket.capacities)):
            return self._direct(inputs)
        if not bucket.buffers:
            with torch.inference_mode(False):  # or a later call outside inference mode could not write to them
                self._allocate(bucket, inputs, located)

        (program, table), on_device = self._padded, bucket.buffers[-1]
        on_device.copy_(table.fill([lengths] * on_device.shape[1]), non_blocking=True)
        for at, index in self._inputs:
            if is_buffered(buffer := bucket.buffers[at], device):
                (buffer if index is None else buffer[..., : lengths[index]]).copy_(inputs[at])
        outputs = bucket.graphed(lambda: program(bucket.buffers))
        return [_copy(each, at if at is None else lengths[at]) for each, at in zip(outputs, self._outputs, strict=True)]


def _copy(value: Any, length: int | None) -> Any:
    """Return a copy without the padding. The graphs share their memory, so any replay may overwrite their outputs."""
    if length is None:
        return value.clone() if isinstance(value, Tensor) else value
    return empty_channels_last((*value.shape[:2], length), value).copy_(value[..., :length])
