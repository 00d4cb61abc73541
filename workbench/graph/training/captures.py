"""Runs a training graph's two passes from CUDA graphs.

What a forward pass saves must last until its backward pass, and a module may be called again before that. So each call
takes a free arena: a memory pool, which all of a network's forward graphs share. The backward graphs of all networks
share one more pool. Results are new tensors, which no later replay can overwrite.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...kernels._common import tables, torch_internals
from ..cuda_graphs import MAX_STREAMS, GraphCache, GraphPool, use_stream
from ..ir import map_leaves

MAX_ARENAS = 4  # calls beyond that many, which all wait for their backward passes, run without a CUDA graph
_TABLE_ENTRIES = 32  # for each node of a graph


class Card:
    """Holds what the training graphs of one GPU share: their streams, their lock, and the backward passes' pool."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.graphs = device, GraphCache(device, 0)
        self.backward_pool: Any = self.graphs.pool and self.graphs.pool.sibling()
        self._forked_from: Any = None  # the user's stream

    def may_fork(self) -> bool:
        """Return whether a pass may fork the current stream, which the user is capturing, into the card's streams.

        Only one of the user's streams may in a capture. A fork waits only for the stream that it starts from, so it
        could otherwise reuse the memory of a result that another stream is still reading.
        """
        current = torch.cuda.current_stream()
        if self._forked_from is not None and self._forked_from != current:
            with torch.cuda.stream(self._forked_from):
                if torch.cuda.is_current_stream_capturing():
                    return False
        self._forked_from = current
        return bool(self.graphs.pool)

    def free_bytes(self) -> int:
        """Return the memory that is free, with what PyTorch only holds in its cache."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def keep_workspaces_apart(self) -> None:
        """Have cuBLAS allocate this thread's workspaces now. In an arena, they would overlap what a graph saves."""
        x = torch.zeros(16, 16, device=self.device)

        def multiply() -> None:
            for index in range(MAX_STREAMS):
                use_stream(index, [], None)
                torch.addmm(x[0], x @ x, x)

        assert self.graphs.pool
        multiply()
        self.graphs.pool.capture(multiply)


_cards: weakref.WeakValueDictionary[torch.device, Card] = weakref.WeakValueDictionary()


class Arena:
    def __init__(self, pool: GraphPool) -> None:
        self.pool = pool
        self.holder: Callable[[], object] = lambda: None

    def give_to(self, holder: object) -> None:
        """Mark it as taken, for as long as `holder` lives."""
        self.holder = weakref.ref(holder)


class Arenas:
    """Holds the arenas of one network."""

    def __init__(self, device: torch.device) -> None:
        self.card, self._arenas = _cards.get(device) or _cards.setdefault(device, Card(device)), list[Arena]()

    def free(self) -> Arena | None:
        """Return the first arena that no call holds. Call it inside the card's `exclusive`."""
        if all(each.holder() for each in self._arenas) and len(self._arenas) < MAX_ARENAS and self.card.graphs.pool:
            self._arenas.append(Arena(self.card.graphs.pool.sibling()))
        return next((each for each in self._arenas if not each.holder()), None)


def _borrowed(value: Any) -> Any:
    """Return a tensor at the same address that does not own its memory, so that the pool's other graphs can use it."""
    if not isinstance(value, Tensor) or not value.is_cuda or not value.numel() or value.is_conj() or value.is_neg():
        return value
    storage = value.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=value.device)
    return value.new_empty(0).set_(memory.untyped_storage(), value.storage_offset(), value.shape, value.stride())


def copies(values: Sequence[Any]) -> list[Any]:
    """Return the values with each tensor copied, in a few launches."""
    results, places = list(values), defaultdict[torch.dtype, list[int]](list)
    for at, value in enumerate(values):
        if isinstance(value, Tensor):
            places[value.dtype].append(at)
    for batch in places.values():
        for at, copy in zip(batch, torch_internals.copies_of([values[at] for at in batch]), strict=True):
            results[at] = copy
    return results


class Capture:
    """Holds one CUDA graph, with its inputs' buffers and its `results`, which any replay in its pool may overwrite.

    `function` takes the inputs. Those that are not Indirect are copied into buffers for each replay.
    """

    def __init__(
        self, function: Callable[[list[Any]], list[Any]], inputs: Sequence[Any], slots: Tensor, pool: GraphPool,
        nodes: int,
    ) -> None:  # fmt: skip
        self.slots, self._pool, self._tables = slots, pool, tables.Tables(_TABLE_ENTRIES * nodes, slots.device)
        inputs = [torch.empty_like(each) if isinstance(each, Tensor) else each for each in inputs]
        self._inputs = [each for each in inputs if isinstance(each, Tensor)]
        torch.cuda.empty_cache()  # the pool cannot use the memory that calls without a CUDA graph have left
        # A tape outlives many updates of the weights, which it must not take for writes to what it has saved.
        with self._tables.collecting(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
            self._graph, results = pool.capture(functools.partial(function, inputs))
        self.results = map_leaves(_borrowed, results)

    def replay(self, buffered: list[Tensor], indirect: list[Tensor]) -> None:
        if buffered:
            torch_internals.foreach_copy(self._inputs, buffered)
        if indirect:
            tables.write(self.slots, list(map(Tensor.data_ptr, indirect)))
        self._graph.replay()
