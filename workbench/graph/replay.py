"""Runs a graph again and again at one shape: from a CUDA graph, and in time with its fusion groups compiled."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from . import inductor, ops
from .cuda_graphs import GraphCache, GraphedCall, GraphPool
from .ir import Subgraph
from .passes.branches import on_streams
from .passes.fusion_groups import Fusion, with_fusion_groups
from .passes.outlining import whole
from .program import Program
from .syncs import refuse_sync, watching_syncs

FUSED_AT = 8  # the call that starts the compilation, which a shape that is seldom used would not earn back


def can_fuse(graphs: GraphCache) -> bool:
    """A user who asks for deterministic results must not see them change, by rounding, when a compilation ends."""
    is_wanted = graphs.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()
    return is_wanted and inductor.is_available()


class Replayable:
    """Holds a graph in the form that all its Replays run. Only one that is captured has parallel branches."""

    def __init__(self, graph: Subgraph, graphs: GraphCache, *, captures: bool = True, fuses: bool = True) -> None:
        self._graph, self._captures, self.device = graph, captures, graphs.device
        self.can_fuse = fuses and can_fuse(graphs)
        self.may_sync = self.device.type == "cuda" and any(node.target is ops.call_submodule for node in graph.calls)

    @functools.cached_property
    def program(self) -> Program:
        graph = with_fusion_groups(self._graph)
        return Program(on_streams(whole(graph)) if self._captures else graph)


class Replay:
    """Runs a graph on inputs of one shape. With a `pool`, they must be the same buffers in every call."""

    def __init__(self, graph: Replayable, pool: GraphPool | None) -> None:
        self._graph, self._pool, self._calls = graph, pool, 0
        self._fusion: Fusion | None = None
        self.graphed, self.noise = GraphedCall(pool), ops.NoiseBuffers()

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        """End a capture if a submodule waits for the GPU, which a trace can miss."""
        checks = self._graph.may_sync and torch.cuda.is_current_stream_capturing()
        with watching_syncs(refuse_sync) if checks else contextlib.nullcontext():  # noqa: SIM117
            with self.noise.in_use() if self._pool else contextlib.nullcontext():
                return self._graph.program(inputs)

    def advance(self) -> bool:
        """Count a call. Return whether it will record or check the fusion groups, and so capture the graph again.

        Recording needs a capture too: outside one, transformers waits for the GPU, which a compiled group cannot do.
        """
        self._calls += 1
        if self._calls == FUSED_AT and self._graph.can_fuse and not inductor.is_full():
            self._fusion = Fusion(self._graph.device)
        elif not (self._fusion and self._fusion.has_just_finished()):
            return False
        self.graphed = GraphedCall(self._pool)
        return True

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Return the outputs. The graphs of a pool share their memory, so any replay may overwrite them."""
        if self.graphed.is_captured or not self._fusion:
            return self.graphed(lambda: self._run(inputs))
        with self._fusion.in_use():
            return self.graphed(lambda: self._run(inputs))
