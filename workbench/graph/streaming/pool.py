"""Holds the state of all the streams of one model, so that a replayed graph serves any set of them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# The two slots of stream 0, which is nobody's. A new clip reads the first, and a batch's padding writes the second.
ZEROS, SCRATCH = 0, 1
_MIN_CAPACITY = 512  # time steps in a KV cache


class Layout(NamedTuple):
    """Describes one slot of a layer's state. For a KV cache, the third size is the most time steps that it may hold."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    cache_rate: int = 0  # the time steps that a KV cache gains in a period; 0 for any other state


class State:
    """Holds one layer's state for all streams. Stream s has row s of a KV cache, and else the slots 2 s and 2 s + 1."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.slots = layout, 1 if layout.cache_rate else 2
        self.tensor = torch.empty([0] * (len(layout.shape) + 1))

    def reserve(self, streams: int, periods: int) -> bool:
        """Make room for so many streams, of so many periods. Return whether the tensor has moved."""
        shape, dtype, device, rate = self.layout
        if rate:  # a ring does not wrap round before it has its full size, so it can grow
            needed = max(periods * rate, _MIN_CAPACITY, self.tensor.shape[3])
            shape = (*shape[:2], min(needed, shape[2]), shape[3])
        if self.tensor.shape == (shape := (streams * self.slots, *shape)):
            return False
        with torch.inference_mode(False):
            grown = torch.zeros(shape, dtype=dtype, device=device)
            grown[tuple(map(slice, self.tensor.shape))] = self.tensor
        self.tensor = grown
        return True


class Pool:
    """Each stream has an index, which is in `free` again once it has left. The pool doubles when it is full."""

    def __init__(self) -> None:
        self.states: dict[object, State] = {}
        self.free: list[int] = []
        self.moves = 0  # how often a tensor has moved, which makes a CUDA graph invalid
        self._streams, self._reserved = 1, (0, 0, 0)

    def state(self, key: object, layout: Layout) -> State:
        return self.states.setdefault(key, State(layout))

    @property
    def layout(self) -> list[Layout]:
        return [state.layout for state in self.states.values()]

    def take(self, count: int) -> list[int]:
        """Return the indices for this many new streams."""
        while len(self.free) < count:
            grown = max(2 * self._streams - 1, 2)
            self.free[:0], self._streams = range(grown - 1, self._streams - 1, -1), grown
        return [self.free.pop() for _ in range(count)]

    def reserve(self, periods: int) -> None:
        """Make room for all the streams, of which none is longer than this."""
        if (
            wanted := (len(self.states), self._streams, max(1 << (periods - 1).bit_length(), self._reserved[2]))
        ) != self._reserved:
            for state in self.states.values():
                self.moves += state.reserve(*wanted[1:])
            self._reserved = wanted

    def _rows(self, state: State, streams: list[int]) -> list[int]:
        return [stream * state.slots + slot for stream in streams for slot in range(state.slots)]

    def read(self, streams: list[int]) -> list[Tensor]:
        """Return a copy of these streams' state."""
        return [state.tensor[self._rows(state, streams)] for state in self.states.values()]

    def write(self, streams: list[int], saved: list[Tensor]) -> None:
        for state, values in zip(self.states.values(), saved, strict=True):
            kept = tuple(slice(min(sizes)) for sizes in zip(values.shape[1:], state.tensor.shape[1:], strict=True))
            index: tuple[Any, ...] = self._rows(state, streams), *kept
            state.tensor[index] = values[:, *kept].to(state.tensor)
