"""One CUDA graph for all the lengths in a bucket, so that a new length is not launched kernel by kernel from Python.

Only our own kernels go into such a graph. Their signals lie in padded buffers, and they read the true lengths from a
table on the device: a kernel treats that end as its signal's end, and skips the tiles beyond it. So the padding changes
no result and takes little time. PyTorch's operations run between these graphs, on signals of the true length.
"""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels._common.layout import empty_channels_last
from ...kernels.conv.op import Epilogue
from .._common.cuda_graphs import GraphCache, GraphedCall
from . import steps
from .graph import Graph, Mismatch, Node, expect, live_nodes, map_nodes, nodes_in
from .program import Program
from .regions import Captured, is_buffered, key_of

_BUCKETS_PER_OCTAVE = 2
_SPARE = 16  # time steps, since paddings and crops keep a model's lengths from being exactly proportional
_MIN_KERNELS = 6  # copying the inputs and outputs of fewer costs as much as launching them
_MASKED = (steps.convolve, steps.pointwise, steps.alias_free_snake, steps.norm_statistics)


def _epilogue(node: Node) -> Epilogue:
    return next((each for each in node.args if isinstance(each, Epilogue)), Epilogue())


def _signals(node: Node) -> list[Node]:
    """A kernel's operands that have a time axis. It is the last axis, of a gate too."""
    epilogue = _epilogue(node)
    return nodes_in([node.args[0], epilogue.residuals, epilogue.gate])


def _without_time(graph: Graph) -> set[Node]:
    """The values that reach the output only as scales and shifts, like a speaker's style, and have no time axis."""

    def operands(node: Node) -> list[Node]:
        window = nodes_in(node.args[2]) if node.target is steps.convolve else []
        return _signals(node) + window if node.target in _MASKED else node.inputs

    timed = {*live_nodes([*graph.inputs, *graph.nodes], graph.outputs, operands, keep_required=False)}
    found = {*graph.inputs} - timed
    for node in graph.nodes:
        replayable = not (node.static or node.random or node.name == "module" or node in timed)
        if node.target is steps.norm_statistics or (replayable and all(x.static or x in found for x in node.inputs)):
            found.add(node)
    return found


def schedule(graph: Graph, nodes: list[Node]) -> list[Node | list[Node]]:
    """Gathers our kernels in lists. Any other node that does not wait for one, such as noise, moves ahead of them."""
    timeless, order, pending = _without_time(graph), list[Node | list[Node]](), dict[Node, None]()

    def end_region() -> None:
        order.extend([list(pending)] if sum(node.target in _MASKED for node in pending) >= _MIN_KERNELS else pending)
        pending.clear()

    for node in nodes:
        if node.target in _MASKED:
            joins = not any(signal.static for signal in _signals(node))
        else:
            joins = node in timeless or (node.target is operator.getitem and node.args[0] in pending)
        if joins:
            pending[node] = None
            continue
        if not pending.keys().isdisjoint(node.inputs):
            end_region()
        order.append(node)
    end_region()
    return order


class _Located(NamedTuple):
    """Stands for a `Window`, on a padded signal."""

    left: int
    start: int
    length: int

    def locate(self, length: int) -> tuple[int, int, int]:
        return self


def _keeps_length(window: steps.Window) -> bool:
    stride, dilation, _, transposed = window.geometry
    if nodes_in(window) or window.crop or transposed or stride > 1:
        return False
    return window.left + window.right == dilation * (window.width - 1)


def _check_norm(length: int) -> None:
    if length < 2:
        raise Mismatch


class _Bucket(Captured):
    def __init__(self) -> None:
        super().__init__()
        self.capacities: list[int] = []  # for each of the region's lengths
        self.table = torch.empty(0)


class BucketRegion:
    """The first call in a bucket launches the kernels on the true lengths. The second captures them."""

    def __init__(
        self, inputs: list[Node], nodes: list[Node], outputs: list[Node], graphs: GraphCache,
        program: Callable[[list[Node], list[Node], list[Any]], Program],
    ) -> None:  # fmt: skip
        self._graphs, self._direct = graphs, program(inputs, nodes, outputs)
        on_host: list[Node] = []  # they compute every length from those of the inputs, and check that they fit
        lengths: list[Node] = []
        length_of: dict[Node, int] = {}  # for each signal, an index into `lengths`
        rows: dict[tuple[int, int], Node] = {}  # of the table, by the lengths of a kernel's input and output
        located: list[Node] = []
        self._located_lengths: list[int] = []
        table, windows, padded, new = Node(None), Node(None), list[Node](), dict[Node, Node]()

        def host(target: Any, *args: Any) -> Node:
            on_host.append(Node(target, args))
            return on_host[-1]

        def new_length(target: Any, *args: Any) -> int:
            lengths.append(host(target, *args))
            return len(lengths) - 1

        def in_graph(target: Any, *args: Any) -> Node:
            padded.append(Node(target, args))
            return padded[-1]

        for node in nodes:
            args, kwargs = map_nodes(new, (node.args, node.kwargs))
            if node.target in _MASKED:
                x, *others = _signals(node)
                for signal in {x, *others} - length_of.keys():
                    length_of[signal] = new_length(Tensor.size, signal, -1)
                before = after = length_of[x]
                if node.target is steps.convolve and not _keeps_length(window := node.args[2]):
                    args = (*args[:2], in_graph(operator.getitem, windows, len(located)), *args[3:])
                    located.append(host(steps.Window.locate, window, lengths[before]))
                    self._located_lengths.append(after := new_length(operator.getitem, located[-1], 2))
                for other in {length_of[each] for each in others} - {after}:
                    host(expect, lengths[other], lengths[after])
                if node.target is steps.norm_statistics:
                    host(_check_norm, lengths[before])
                else:
                    length_of[node] = after
                if (before, after) not in rows:
                    rows[before, after] = in_graph(operator.getitem, table, len(rows))
                kwargs = kwargs | {"lengths": rows[before, after]}
            elif node.target is operator.getitem and node.args[0] in length_of:
                length_of[node] = length_of[node.args[0]]
            padded.append(new.setdefault(node, dataclasses.replace(node, args=args, kwargs=kwargs)))

        read = {source for node in padded for source in node.inputs}
        self._inputs = [(index, length_of.get(node)) for index, node in enumerate(inputs) if node in read]
        self._outputs, self._rows = [length_of.get(node) for node in outputs], list(rows)
        self._on_host = program(inputs, on_host, [lengths, located])
        graph_inputs = [*(inputs[index] for index, _ in self._inputs), table, windows]
        self._padded = program(graph_inputs, padded, [new[node] for node in outputs])

    def _allocate(self, bucket: _Bucket, inputs: tuple[Any, ...], located: list[Any]) -> None:
        device, capacities, batch = self._graphs.device, bucket.capacities, 1
        for index, length in self._inputs:
            value = inputs[index]
            if length is None:
                bucket.buffers.append(torch.empty_like(value) if is_buffered(value, device) else value)
            else:
                shape, batch = (*value.shape[:-1], capacities[length]), max(batch, len(value))
                bucket.buffers.append(empty_channels_last(shape, value) if value.ndim == 3 else value.new_empty(shape))
        bucket.table = torch.empty(len(self._rows), batch, 2, dtype=torch.int32, device=device)
        windows = [_Located(at[0], at[1], capacities[i]) for at, i in zip(located, self._located_lengths, strict=True)]
        bucket.buffers += [bucket.table, windows]
        bucket.graphed = GraphedCall(self._graphs.pool)

    def __call__(self, *inputs: Any) -> list[Any]:
        (lengths, located), device = self._on_host(inputs), self._graphs.device
        step = math.ceil(_BUCKETS_PER_OCTAVE * math.log2(longest := max(lengths)))
        layouts = [
            key_of(inputs[index], device) if length is None else inputs[index].shape[:-1]
            for index, length in self._inputs
        ]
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

        ends = [[[lengths[before], lengths[after]]] * bucket.table.shape[1] for before, after in self._rows]
        bucket.table.copy_(torch.tensor(ends, dtype=torch.int32, device="cpu"), non_blocking=True)
        for buffer, (index, length) in zip(bucket.buffers, self._inputs, strict=False):
            if is_buffered(buffer, device):
                (buffer if length is None else buffer[..., : lengths[length]]).copy_(inputs[index])
        outputs = bucket.graphed(lambda: self._padded(bucket.buffers))
        return [_copy(each, at if at is None else lengths[at]) for each, at in zip(outputs, self._outputs, strict=True)]


def _copy(value: Any, length: int | None) -> Any:
    """The graphs share their memory, so the next replay of any of them may overwrite its outputs."""
    if length is None:
        return value.clone() if isinstance(value, Tensor) else value
    return empty_channels_last((*value.shape[:2], length), value).copy_(value[..., :length])
