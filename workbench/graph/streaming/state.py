"""The functions by which a stream's graph handles a clip's two ends, and reads and writes its state."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import runtime
from ...kernels import streaming
from ...kernels.streaming.reference import COUNT, POSITION, SOURCE, TARGET
from .pool import State

# Where a call is in its clips


class Step(NamedTuple):
    """Says whether a call is near an end of its clips. All its rows share these numbers."""

    start: int | None = None  # the periods before this call, or None once the clip's start has no effect
    end: int | None = None  # in a clip's last call, the frames that are left of it, which are less than a period


@dataclasses.dataclass(frozen=True)
class Window:
    """Describes the time steps of a value that a call holds. They begin `first` steps after the call's first period."""

    axis: int
    rate: int
    first: int
    last_of_clip: Callable[[int], int]  # given a Step's `end`, where the value ends, counted like `first`

    def in_clip(self, step: Step) -> tuple[int, float]:
        """Return the indices in the window at which the clip starts and ends. Either may lie beyond the window."""
        start = 0 if step.start is None else max(-step.start * self.rate - self.first, 0)
        return start, math.inf if step.end is None else max(self.last_of_clip(step.end) - self.first, start)


def cut(x: Tensor, axis: int, first: int, length: int, value: float = 0) -> Tensor:
    """Return `length` time steps from `first` on, with `value` where x has none."""
    start, stop = (min(max(each, 0), x.shape[axis]) for each in (first, first + length))
    x, left = x.narrow(axis, start, stop - start), min(max(-first, 0), length)
    if stop - start == length:
        return x
    return F.pad(x.movedim(axis, 1), [0, 0] * (x.ndim - 2) + [left, length - left - stop + start], value=value).movedim(
        1, axis
    )


def fill(x: Tensor, step: Step, window: Window, mode: str, value: float) -> Tensor:
    """Return x with what lies outside the clip replaced by padding, as `F.pad` makes it in this mode."""
    if step.start is None and step.end is None:
        return x
    length, (start, end) = x.shape[window.axis], window.in_clip(step)
    if (start, stop := int(min(end, length))) == (0, length):
        return x
    if mode == "constant" or start >= stop:
        return cut(cut(x, window.axis, start, max(stop - start, 0)), window.axis, -start, length, value)
    index = torch.arange(length, device=x.device)
    if mode == "reflect":
        index = stop - 1 - (stop - 1 - start - (index - start).abs()).abs()
    return x.index_select(window.axis, index.clamp(start, stop - 1))


def clip(x: Tensor, step: Step, window: Window, spare: int, shortest: int) -> Tensor:
    """Return the part of x that is in the clip, for an operation that pads for itself.

    Unless the clip ends there, `spare` zeros follow, or more to make it `shortest`. No result that is kept reads them.
    """
    length, (start, end) = x.shape[window.axis], window.in_clip(step)
    count = int(end) - start if start < end <= length else max(length - start + spare, shortest)
    return x if (start, count) == (0, length) else cut(x, window.axis, start, count)


def place(y: Tensor, step: Step, source: Window, ratio: tuple[int, int], axis: int, first: int, length: int) -> Tensor:
    """Return `length` steps of such an operation's result, from `first` on, as if `clip` had cut nothing off."""
    return cut(y, axis, first - source.in_clip(step)[0] * ratio[0] // ratio[1], length)


def overwrite(x: Tensor, step: Step, window: Window, assign: Callable[..., Tensor], length: int, *given: Any) -> Tensor:
    """Return x, in which the clip's first `length` time steps are replaced by `assign(those steps, *given)`."""
    if step.start is None or (first := step.start * window.rate + window.first) >= length:
        return x
    index = torch.arange(first, first + x.shape[window.axis], device=x.device).view(
        -1, *[1] * (x.ndim - 1 - window.axis)
    )
    head = assign(cut(x, window.axis, -first, length), *given)
    return cut(head, window.axis, first, x.shape[window.axis]).where((index >= 0) & (index < length), x)


# State


def _run(kernel: Any, backend: str, x: Tensor, *rest: Any) -> Tensor:
    has_kernel = backend != "torch" and x.dtype in runtime.KERNEL_TYPES
    return kernel.run_in_graph(backend, x, *rest) if has_kernel else kernel.reference(x, *rest)


def extend(x: Tensor, state: State, rows: Tensor, backend: str, axes: tuple[int, int], rate: int, drop: int) -> Tensor:
    """Return x after its earlier time steps, and without its last `drop`. `axes` are its batch and time axes."""
    if x.dtype != state.tensor.dtype or x.device != rows.device:
        x, rows, backend = x.to(state.tensor.dtype), rows.to(x.device), "torch"
    if x.ndim == 3 and axes == (0, 2):
        return _run(streaming.EXTEND, backend, x, state.tensor, rows, rate, drop)
    x = x.movedim(axes, (0, 1))
    y = _run(streaming.EXTEND, backend, x.reshape(*x.shape[:2], -1).mT, state.tensor, rows, rate, drop).mT
    return y.reshape(*y.shape[:2], *x.shape[2:]).movedim((0, 1), axes)


def attend(
    query: Tensor, key: Tensor, value: Tensor, cache: State, rows: Tensor, backend: str, *settings: Any
) -> Tensor:
    """Attend to the stream's KV cache. With three axes, the tensors have one head."""
    if query.ndim == 3:
        return attend(query[:, None], key[:, None], value[:, None], cache, rows, backend, *settings)[:, 0]
    dtype, size, used = cache.tensor.dtype, cache.tensor.shape[4], value.shape[3]
    if query.shape[3] != used:  # the kernels have one size of head
        query, key, value = (F.pad(x, (0, size - x.shape[3])) for x in (query, key, value))
        return attend(query, key, value, cache, rows, backend, *settings)[..., :used]
    return _run(
        streaming.ATTEND, backend, query.to(dtype), key.to(dtype), value.to(dtype), cache.tensor, rows, *settings
    )


def recall(initial: Tensor, step: Step, until: int, state: State, rows: Tensor, axis: int) -> Tensor:
    """Return what `keep` was given in the call before, or `initial` if no more than `until` periods came before."""
    if step.start is not None and step.start <= until:
        return initial
    return state.tensor[rows[:, SOURCE].to(initial.device)].movedim(0, axis).to(initial.dtype).contiguous()


def keep(x: Tensor, state: State, rows: Tensor, axis: int) -> Tensor:
    state.tensor[rows[:, TARGET].to(x.device)] = x.movedim(axis, 0).to(state.tensor.dtype)
    return x


def running_total(
    x: Tensor, state: State, rows: Tensor, axes: tuple[int, int], rate: int, dtype: torch.dtype
) -> Tensor:
    """Continue a cumulative sum. The total has the state's type, which is wider than the result's."""
    rows = rows.to(x.device)
    sums = x.movedim(axes, (0, 1)).cumsum(1, dtype=state.tensor.dtype) + state.tensor[rows[:, SOURCE]].unsqueeze(1)
    state.tensor[rows[:, TARGET]] = sums[torch.arange(len(rows), device=x.device), rows[:, COUNT] * rate - 1]
    return sums.movedim((0, 1), axes).to(dtype)


def positions(rows: Tensor, rate: int, first: int, length: int) -> Tensor:
    """Return the index in its clip of each time step of a window, for one row after another."""
    return (rows[:, POSITION, None] * rate + torch.arange(first, first + length, device=rows.device)).flatten()


def by_row(x: Tensor, axis: int, batch: int, batch_axis: int, ndim: int) -> Tensor:
    """Move the rows that follow each other along x's time axis to a batch axis. The result has `ndim` axes."""
    axis += ndim - x.ndim
    x = x.view(*[1] * (ndim - x.ndim), *x.shape).unflatten(axis, (batch, -1))
    return x.transpose(axis, batch_axis + (batch_axis > axis)).squeeze(axis)


ON_SIGNALS = (extend, fill, clip, place)  # these take a signal in any layout
WITH_STATE = (extend, attend, recall, keep, running_total)  # Inductor must not see these, as the pool may move
