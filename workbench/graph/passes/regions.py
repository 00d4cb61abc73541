"""The region pass: cuts a graph into regions between the nodes that need the host. CUDA graphs replay each region."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..cuda_graphs import GraphCache
from ..ir import Subgraph, elements_of, map_leaves, meta, tensors_in
from ..program import Program
from ..replay import Replay, Replayable
from .buckets import Buckets
from .outlining import Schedule, key_of

MIN_NODES = 6  # with fewer nodes, copying a CUDA graph's inputs and outputs costs as much as the launches saved
_MAX_COUNTED = 1024  # shapes


def split_at_host_work(graph: Subgraph) -> Schedule:
    """Return a schedule for `outline`, in which each run of nodes that one CUDA graph can hold is a list."""
    schedule = Schedule()
    for needs_host, group in itertools.groupby(graph.calls, lambda node: meta(node).needs_host):
        nodes = list(group)
        schedule += nodes if needs_host or sum(bool(elements_of(node)) for node in nodes) < MIN_NODES else [nodes]
    return schedule


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


class Region:
    """Runs a region, with a Replay for each shape that recurs. With `bucketed`, other shapes run by length bucket.

    Without `captures`, there are no CUDA graphs, and a Replay only compiles its fusion groups.
    """

    def __init__(
        self, graph: Subgraph, graphs: GraphCache, *, bucketed: bool = False, captures: bool = True, fuses: bool = True
    ) -> None:
        self._graphs, self._captures = graphs, captures
        self._replayable = Replayable(graph, graphs, captures=captures, fuses=fuses)
        self._direct, self._calls = Program(graph), Counter[object]()
        self._for_new_shape: Callable[..., list[Any]] = Buckets(graph, graphs) if bucketed else self._direct
        # Among hundreds of lengths, some come twice by chance. If buckets make new shapes fast, wait for a third call.
        self._replayed_from = 3 if bucketed else 2

    def _new_entry(self, inputs: tuple[Any, ...]) -> tuple[Replay, Any, list[Tensor]]:
        """Return a Replay, the inputs with a buffer in place of each tensor, and those buffers."""
        if not self._captures:
            return Replay(self._replayable, None), None, []
        with torch.inference_mode(False):  # or a later call outside inference mode could not write to them
            buffers = map_leaves(lambda each: torch.empty_like(each) if isinstance(each, Tensor) else each, inputs)
        return (
            Replay(self._replayable, self._graphs.pool),
            buffers,
            tensors_in(buffers),
        )

    def __call__(self, *inputs: Any) -> list[Any]:
        key = id(self), key_of(inputs, self._graphs.device)
        if not self._graphs.has(key):  # shapes are counted apart, so that a run of new ones evicts no graph
            if len(self._calls) >= _MAX_COUNTED:
                self._calls.clear()
            self._calls[key] += 1
            if self._calls[key] < self._replayed_from:
                return self._for_new_shape(inputs)
            del self._calls[key]
        replay, buffers, targets = self._graphs.get(key, functools.partial(self._new_entry, inputs))
        if buffers is None:
            replay.advance()
            return replay(inputs)
        if replay.graphed.would_sync:
            return self._direct(inputs)
        for target, value in zip(targets, tensors_in(inputs), strict=True):
            target.copy_(value)
        replay.advance()
        replay.noise.refill()
        return map_leaves(_cloned, replay(buffers))
