"""The region pass: cuts a graph into regions between the nodes that need the host. CUDA graphs replay each region."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..cuda_graphs import GraphCache, GraphedCall
from ..ir import Graph, Node, Rewriter, Subgraph, elements_of, meta
from ..program import Program
from ..syncs import refuse_sync, watching_syncs

Region = Callable[..., list[Any]]
MIN_NODES = 6  # with fewer nodes, copying a CUDA graph's inputs and outputs costs as much as the launches saved


def outline(graph: Subgraph, schedule: Sequence[Node | list[Node]], build: Callable[[Subgraph], Region]) -> Graph:
    """Return the graph in the order of `schedule`, where each list of nodes is one call of `build(their subgraph)`."""
    rewriter = Rewriter(graph)
    for item in schedule:
        if not isinstance(item, list):
            rewriter.copy(item)
            continue
        inside, sources = set(item), dict.fromkeys(source for node in item for source in node.all_input_nodes)
        inputs = [source for source in sources if not meta(source).attribute and source not in inside]
        results = [node for node in item if not inside.issuperset(node.users)]
        region = rewriter.graph.constant(
            build(Subgraph(graph.constants, inputs, item, results)), "region", static=False
        )
        call = rewriter.call(operator.call, region, *inputs, required=True)
        rewriter.values |= {node: rewriter.call(operator.getitem, call, at) for at, node in enumerate(results)}
    return rewriter.finish(graph.outputs)


def split_at_host_work(graph: Subgraph) -> list[Node | list[Node]]:
    """Return a schedule for `outline`, in which each run of nodes that one CUDA graph can hold is a list."""
    schedule: list[Node | list[Node]] = []
    for needs_host, group in itertools.groupby(graph.calls, lambda node: meta(node).needs_host):
        nodes = list(group)
        schedule += nodes if needs_host or sum(bool(elements_of(node)) for node in nodes) < MIN_NODES else [nodes]
    return schedule


def is_buffered(value: object, device: torch.device) -> bool:
    """Return whether a CUDA graph reads this input from a buffer. Any other input's value is baked into the graph."""
    return isinstance(value, Tensor) and value.device == device


def key_of(value: Any, device: torch.device) -> object:
    """Return the properties of this input that a CUDA graph bakes in, for use in its cache key."""
    if is_buffered(value, device):
        return value.shape, value.stride(), value.dtype
    return value.tolist() if isinstance(value, Tensor) else value


class _Capture:
    def __init__(self) -> None:
        self.calls = 0
        self.buffers: list[Any] = []
        self.graphed, self.noise = GraphedCall(None), ops.NoiseBuffers()


class ShapeRegion:
    """Runs a region, with a CUDA graph for each shape that recurs. Other shapes run `for_new_shape`, if it is given."""

    def __init__(self, graph: Subgraph, graphs: GraphCache, for_new_shape: Graph | None) -> None:
        self._program, self._graphs = Program(graph), graphs
        self._uncaptured = Program(for_new_shape) if for_new_shape else self._program
        self._calls_submodules = any(node.target is ops.call_submodule for node in graph.calls)
        self._syncs = False  # whether a submodule has turned out to wait for the GPU
        # Among hundreds of lengths, some come twice by chance. If buckets make new shapes fast, wait for a third call.
        self._captured_at = 3 if for_new_shape else 2

    def _run_on_buffers(self, capture: _Capture) -> list[Any]:
        """Run the region on its buffers. End a capture if a submodule waits for the GPU, which a trace can miss."""
        checks = self._calls_submodules and self._graphs.device.type == "cuda"
        checks = checks and torch.cuda.is_current_stream_capturing()
        with watching_syncs(refuse_sync) if checks else contextlib.nullcontext(), capture.noise.in_use():
            return self._program(capture.buffers)

    def __call__(self, *inputs: Any) -> list[Any]:
        device = self._graphs.device
        capture: _Capture = self._graphs.get((id(self), *[key_of(each, device) for each in inputs]), _Capture)
        capture.calls += 1
        if capture.calls < self._captured_at or self._syncs:
            return self._uncaptured(inputs)
        if not capture.buffers:
            with torch.inference_mode(False):  # or a later call outside inference mode could not write to them
                capture.buffers = [torch.empty_like(each) if is_buffered(each, device) else each for each in inputs]
            capture.graphed = GraphedCall(self._graphs.pool)
        for buffer, value in zip(capture.buffers, inputs, strict=True):
            if is_buffered(value, device):
                buffer.copy_(value)
        capture.noise.refill()
        outputs = capture.graphed(lambda: self._run_on_buffers(capture))
        self._syncs = capture.graphed.would_sync
        # The graphs share their memory, so the next replay of any of them may overwrite these outputs.
        return [each.clone() if isinstance(each, Tensor) else each for each in outputs]
