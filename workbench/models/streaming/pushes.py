"""Runs the pushes of several streams as batches. No stream changes until all its caller's pushes have succeeded."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...graph.streaming.pool import SCRATCH, ZEROS
from ...graph.streaming.state import Step
from ...kernels._common import cdiv, torch_internals
from .batches import rounded_up
from .calling import kind_of
from .plan import Plan

_SHARED_BITS = 4  # pushes of fewer than 2⁴ periods share a batch. Longer ones share it with those within a factor of 2


class Clip:
    """Holds what a stream knows of the clip under way. Its place in the pool is free again once it is dropped."""

    def __init__(self, plan: Plan, frames: Tensor) -> None:
        self.kind, self.batch = kind_of(frames), frames.shape[plan.frames.batch_axis]
        self.position = 0  # the periods that the model has had
        self.slot = 0  # which of its two slots has the latest state
        self.waiting: Tensor | None = None  # the frames that the model has not had yet
        self._join(plan)

    def _join(self, plan: Plan) -> None:
        with plan.lock:
            self.plan, self.streams = plan, plan.pool.take(self.batch)  # an index for each row of its batch
        self._leave = weakref.finalize(self, plan.pool.free.extend, self.streams)

    def move_to(self, plan: Plan) -> None:
        """Take the state to a new plan for the same model, whose attributes or settings have changed."""
        old, streams, leave = self.plan, self.streams, self._leave
        if self.position and old.geometry != plan.geometry:
            raise RuntimeError("the model's receptive field has changed in the middle of a clip")
        self._join(plan)
        if self.position:
            with old.lock:
                saved = old.pool.read(streams)
            with plan.lock:
                plan.pool.reserve(self.position)
                plan.pool.write(self.streams, saved)
        leave()


class Push:
    """Holds one stream's part of a call: the whole periods that are still to run, and the samples so far."""

    __slots__ = ("clip", "frames", "parts", "periods", "position", "slot", "waiting")

    def __init__(self, clip: Clip, frames: Tensor) -> None:
        field, self.clip, self.position, self.slot = clip.plan.field, clip, clip.position, clip.slot
        frames = frames if clip.waiting is None else torch.cat([clip.waiting, frames], -1)
        length = frames.shape[-1]
        self.parts: list[Tensor] = []
        clip.plan.check_length(clip.position * field.period + length)
        self.periods = length // field.period if clip.position or length >= field.min_periods * field.period else 0
        self.frames, self.waiting = frames, None
        if (used := self.periods * field.period) < length:
            self.frames, self.waiting = frames[..., :used], frames[..., used:].clone()

    def take(self, periods: int) -> Tensor:
        """Return the next frames, and count them as done."""
        frames, self.slot = self.frames, 1 - self.slot
        self.periods -= periods
        self.position += periods
        if self.periods:
            frames, self.frames = frames.tensor_split([periods * self.clip.plan.field.period], -1)
        return frames

    def commit(self) -> Clip:
        self.clip.position, self.clip.slot, self.clip.waiting = self.position, self.slot, self.waiting
        return self.clip


def _padding(plan: Plan, batch: int, length: int) -> Tensor:
    """Return frames that the model takes, as zeros may be no valid codes."""
    return plan.frames.example[..., :1].expand(plan.frames.shape(batch, length))


def _run_batch(plan: Plan, pushes: list[Push], limit: int, step: Step) -> list[Tensor]:
    """Give each push's next periods to the model, as one batch, and add the samples to its parts.

    Return the flag that says whether a code is invalid, if there is one. Reading it waits for a GPU.
    """
    period, hop, delay = plan.field[:3]
    longest, starts_clip = min(max([push.periods for push in pushes]), limit), False
    rows, chunks, kept = list[tuple[int, ...]](), list[Tensor](), list[slice | None]()
    for push in pushes:
        position, slot, count = push.position, push.slot, min(push.periods, limit)
        rows += [(2 * s + slot if position else ZEROS, 2 * s + 1 - slot, position, count) for s in push.clip.streams]
        starts_clip |= not position
        chunks.append(push.take(count))
        if count < longest:
            chunks[-1] = torch.cat([chunks[-1], _padding(plan, push.clip.batch, (longest - count) * period)], -1)
        early = delay - position * hop  # this many samples come before the clip's start
        kept.append(slice(max(early, 0), count * hop) if early > 0 or count < longest else None)
    sizes = [push.clip.batch for push in pushes]
    if len(pushes) > 1 and plan.device.type == "cuda" and (spare := rounded_up(len(rows)) - len(rows)):
        rows += [(ZEROS, SCRATCH, 0, longest)] * spare  # so that a few CUDA graphs serve any number of streams
        chunks.append(_padding(plan, spare, longest * period))
        sizes.append(spare)
    x = torch.cat(chunks, plan.frames.batch_axis) if len(chunks) > 1 else chunks[0].contiguous()
    y, *invalid = plan.step(x, np.array(rows, np.int64), step, starts_clip=starts_clip)
    parts = list(y.split_with_sizes(sizes, plan.output_axis)) if len(sizes) > 1 else [y]
    parts = [part if samples is None else part[..., samples] for part, samples in zip(parts, kept, strict=False)]
    # A view would keep the whole batch in memory for as long as one caller keeps its samples.
    for push, part in zip(pushes, torch_internals.copies_of(parts) if len(parts) > 1 else parts, strict=True):
        push.parts.append(part)
    return invalid


def _start_of(plan: Plan, position: int) -> int | None:
    return position if position < plan.start_periods else None


def _run_all(plan: Plan, pushes: list[Push], limit: int) -> list[Tensor]:
    """Run the pushes, at most `limit` periods at a time. Those near a clip's start have batches of their own."""
    invalid: list[Tensor] = []
    while pushes := [push for push in pushes if push.periods]:
        batches = defaultdict[tuple[int | None, int], list[Push]](list)
        for push in pushes:
            count = min(push.periods, limit)
            size = count if plan.needs_equal_counts else max(count.bit_length(), _SHARED_BITS)
            batches[_start_of(plan, push.position), size].append(push)
        for (start, _), batch in batches.items():
            invalid += _run_batch(plan, batch, limit, Step(start))
    return invalid


@contextlib.contextmanager
def running(plan: Plan, pushes: list[Push]) -> Iterator[list[Tensor]]:
    """Run the pushes, and yield their flags for invalid codes. If the block raises, their state is as it was."""
    limit = plan.periods_per_step(sum([push.clip.batch for push in pushes]))
    longest = max([push.periods for push in pushes])
    plan.pool.reserve(max([push.position for push in pushes]) + longest + min(limit, longest))
    # One call leaves the state that it has read as it was. A second call would overwrite it.
    at_risk = [index for push in pushes if push.periods > limit and push.position for index in push.clip.streams]
    saved = plan.pool.read(at_risk) if at_risk else []
    try:
        yield _run_all(plan, pushes, limit)
    except BaseException:
        if at_risk:
            plan.pool.write(at_risk, saved)
        raise


def last_samples(clip: Clip, waiting: Tensor) -> list[Tensor]:
    """Return the samples that a clip's end makes final, in parts. `waiting` has its frames beyond the whole periods."""
    plan, (period, hop, delay) = clip.plan, clip.plan.field[:3]
    with plan.lock:
        if (samples := delay + plan.analysis.offset(plan.analysis.output, waiting.shape[-1])) <= 0:
            return []
        periods, clip.waiting = cdiv(samples, hop), waiting
        push = Push(clip, _padding(plan, clip.batch, 0))
        push.frames = torch.cat([waiting, _padding(plan, clip.batch, periods * period - waiting.shape[-1])], -1)
        push.periods = periods
        plan.pool.reserve(clip.position + periods)
        _run_batch(plan, [push], periods, Step(_start_of(plan, clip.position), waiting.shape[-1]))
    return [push.parts[0][..., :samples]]
