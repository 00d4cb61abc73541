"""Defines `Stream` and `push_streams`, which feed a model its input in pieces, and return each sample once it is final."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import runtime
from ...graph.streaming.state import SCRATCH, ZEROS, Step
from ...kernels._common import cdiv, torch_internals
from .batches import rounded_up
from .calling import Model, call_model, guess_input, identity_of
from .plan import Plan, known_plans, plan_for


def check_model(model: object) -> None:
    if not callable(model):
        raise TypeError(f"model must be a module or a function of one tensor, got {type(model).__name__}")


def check_frames(name: str, frames: object, layout: str = "[B, C, frames]", min_axes: int = 2) -> None:
    if not isinstance(frames, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor {layout}, got {type(frames).__name__}")
    if frames.ndim < min_axes or 0 in frames.shape[:-1]:
        raise ValueError(f"{name} must have shape {layout}, got {list(frames.shape)}")


def kind_of(frames: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return frames.shape[:-1], frames.dtype, frames.device


def describe(kind: tuple[torch.Size, torch.dtype, torch.device]) -> str:
    return f"{kind[1]} [{''.join(f'{size}, ' for size in kind[0])}frames] on {kind[2]}"


def warn_of_noise(plan: Plan) -> None:
    if plan.field.draws_noise:
        runtime.warn_once(
            "this model draws noise, and each part draws its own: the result differs from a whole call as two whole "
            "calls with different seeds do"
        )


class _Clip:
    """Holds what a stream knows of the clip under way. Its rows in the pool are free again once it is dropped."""

    def __init__(self, plan: Plan, frames: Tensor) -> None:
        self.kind, self.batch = kind_of(frames), frames.shape[plan.frames.batch_axis]
        self.position = 0  # the periods that the model has had
        self.slot = 0  # which of its two slots has the latest state
        self.waiting: Tensor | None = None  # the frames that the model has not had yet
        self._join(plan)

    def _join(self, plan: Plan) -> None:
        with plan.lock:
            self.plan, self.streams = plan, plan.pool.take(self.batch)
        self._leave = weakref.finalize(self, plan.pool.free.extend, self.streams)

    def move_to(self, plan: Plan) -> None:
        """Take the state to a new plan for the same model, whose weights or settings have changed."""
        old, streams, leave = self.plan, self.streams, self._leave
        shapes = [[layout[::3] for layout in each.pool.layout] for each in (old, plan)]
        if self.position and (old.field[:6] != plan.field[:6] or shapes[0] != shapes[1]):
            raise RuntimeError("the model's receptive field has changed in the middle of a clip")
        self._join(plan)
        if self.position:
            with old.lock:
                saved = old.pool.read(streams)
            with plan.lock:
                plan.pool.reserve(self.position)
                plan.pool.write(self.streams, saved)
        leave()


class _Push:
    """Holds one stream's part of a call. The clip is not changed until every part has succeeded."""

    __slots__ = ("clip", "frames", "parts", "periods", "position", "slot", "waiting")

    def __init__(self, clip: _Clip, frames: Tensor) -> None:
        field, self.clip, self.position, self.slot = clip.plan.field, clip, clip.position, clip.slot
        frames = frames if clip.waiting is None else torch.cat([clip.waiting, frames], -1)
        length, self.parts = frames.shape[-1], list[Tensor]()
        clip.plan.check_length(clip.position * field.period + length)
        self.periods = length // field.period if clip.position or length >= field.min_periods * field.period else 0
        self.frames, self.waiting = frames, None
        if (used := self.periods * field.period) < length:
            self.frames, self.waiting = frames[..., :used], frames[..., used:].clone()

    def take(self, periods: int) -> Tensor:
        """Return the next frames, and count them as done."""
        frames, self.periods, self.position, self.slot = (
            self.frames,
            self.periods - periods,
            self.position + periods,
            1 - self.slot,
        )
        if self.periods:
            frames, self.frames = frames.tensor_split([periods * self.clip.plan.field.period], -1)
        return frames


def _padded(plan: Plan, x: Tensor, batch: int, length: int) -> Tensor:
    """Return frames that are followed by valid ones up to this length."""
    filler = plan.frames.example[..., :1].expand(plan.frames.shape(batch, length - x.shape[-1]))
    return x if x.shape[-1] == length else torch.cat([x, filler], -1)


def _run_batch(plan: Plan, pushes: list[_Push], counts: list[int], step: Step, *, is_copied: bool) -> list[Tensor]:
    """Give each push's next `count` periods to the model, as one batch, and add the samples to its parts.

    Return the flag that says whether a code is invalid, if there is one. Reading it waits for a GPU.
    """
    (period, hop, delay, *_), longest, axis = plan.field, max(counts), plan.frames.batch_axis
    rows, chunks, skipped = list[tuple[int, ...]](), list[Tensor](), list[int]()
    for push, count in zip(pushes, counts, strict=True):
        position, slot = push.position, push.slot
        rows += [(2 * s + slot if position else ZEROS, 2 * s + 1 - slot, position, count) for s in push.clip.streams]
        skipped.append(max(delay - position * hop, 0))  # these samples come before the clip's start
        chunks.append(
            push.take(count) if count == longest else _padded(plan, push.take(count), push.clip.batch, longest * period)
        )
    sizes, starts_clip = [push.clip.batch for push in pushes], any(row[0] == ZEROS for row in rows)
    if len(pushes) > 1 and plan.device.type == "cuda" and (spare := rounded_up(len(rows)) - len(rows)):
        rows += [(ZEROS, SCRATCH, 0, longest)] * spare  # so that a few CUDA graphs serve any number of streams
        chunks.append(plan.frames.example[..., :1].expand(plan.frames.shape(spare, longest * period)))
        sizes.append(spare)
    x = torch.cat(chunks, axis) if len(chunks) > 1 else chunks[0].contiguous()
    y, *invalid = plan.step(x, np.array(rows, np.int64), step, starts_clip=starts_clip)
    parts = y.split_with_sizes(sizes, plan.output_axis) if len(sizes) > 1 else (y,)
    parts = [
        part if (first, count) == (0, longest) else part[..., first : count * hop]
        for part, first, count in zip(parts, skipped, counts, strict=False)
    ]
    # A view would keep the whole batch in memory for as long as one caller keeps its samples.
    for push, part in zip(pushes, torch_internals.copies_of(parts) if is_copied else parts, strict=True):
        push.parts.append(part)
    return invalid


def _start_of(plan: Plan, position: int) -> int | None:
    return position if position < plan.start_periods else None


def _advance(plan: Plan, pushes: list[_Push], limit: int) -> list[Tensor]:
    """Run the pushes, at most `limit` periods at a time. Those near a clip's start, or much longer, have their own batch."""
    invalid: list[Tensor] = []
    while pushes := [push for push in pushes if push.periods]:
        batches = defaultdict[object, list[_Push]](list)
        for push in pushes:
            count = min(push.periods, limit)
            batches[
                _start_of(plan, push.position), count if plan.needs_equal_counts else max(count.bit_length(), 4)
            ].append(push)
        for (start, _), batch in batches.items():  # type: ignore[has-type]
            invalid += _run_batch(
                plan, batch, [min(push.periods, limit) for push in batch], Step(start), is_copied=len(batch) > 1
            )
    return invalid


def _check_codes(plan: Plan, frames: Sequence[Tensor], names: Sequence[str], is_needed: bool) -> None:
    """Refuse a code that has no entry in its codebook."""
    for name, x in zip(names, frames, strict=True) if is_needed and plan.valid_codes else ():
        low, high = plan.valid_codes  # type: ignore[misc]
        for at in ((x < low) | (x > high)).nonzero()[:1].tolist():
            least, most = (bound.expand_as(x)[*at].item() for bound in (low, high))
            raise ValueError(
                f"{name} has the code {x[*at].item()} at {at}, and this model takes {least} to {most} there"
            )


def _push(streams: Sequence["Stream"], frames: Sequence[Tensor], names: Sequence[str]) -> list[Tensor]:
    plan = next((stream._clip.plan for stream in streams if stream._clip), None)
    is_checked, is_new_clip = plan is None or not plan.may_speculate(), not all([stream._clip for stream in streams])
    if plan is None or (is_checked and not plan.holds(is_new_clip=is_new_clip)):
        plan = plan_for(streams[0]._model, frames[0])
    row, axis = plan.frames.example, plan.frames.batch_axis
    for stream, x, name in zip(streams, frames, names, strict=True):
        if (clip := stream._clip) and kind_of(x) != clip.kind:
            raise ValueError(
                f"this clip's frames are {describe(clip.kind)}, and {'these' if len(names) == 1 else name} are {describe(kind_of(x))}"
            )
        if not (clip and clip.plan is plan) and kind_of(x.narrow(min(axis, x.ndim - 2), 0, 1)) != kind_of(row):
            raise ValueError(
                f"the other streams' frames are {describe(kind_of(row))}, and {name} are {describe(kind_of(x))}"
            )
    for stream in streams:
        if stream._clip and stream._clip.plan is not plan:
            stream._clip.move_to(plan)
    with plan.lock:
        pushes = [_Push(stream._clip or _Clip(plan, x), x) for stream, x in zip(streams, frames, strict=True)]
        limit = plan.periods_per_step(sum([push.clip.batch for push in pushes]))
        plan.pool.reserve(
            max([push.position + push.periods for push in pushes]) + min(limit, max([push.periods for push in pushes]))
        )
        # One call leaves the state that it has read as it was. A second call would overwrite it.
        at_risk = [index for push in pushes if push.periods > limit and push.position for index in push.clip.streams]
        saved, is_done = plan.pool.read(at_risk) if at_risk else None, False
        try:
            invalid = _advance(plan, pushes, limit)
            results = [plan.result_of(push.parts, push.clip.batch) for push in pushes]
            if holds := is_checked or plan.holds(
                is_new_clip=is_new_clip
            ):  # checked late, so that a GPU has work meanwhile
                _check_codes(plan, frames, names, any(invalid) or any([push.waiting is not None for push in pushes]))
            is_done = holds
        except Exception:
            if is_checked or plan.holds():
                raise
        finally:
            if saved and not is_done:
                plan.pool.write(at_risk, saved)
        if is_done:
            warn_of_noise(plan)
            for stream, push in zip(streams, pushes, strict=True):
                stream._clip = clip = push.clip
                stream._plan, clip.position, clip.slot, clip.waiting = plan, push.position, push.slot, push.waiting
            return results
    plan.clear()
    return _push(streams, frames, names)


class Stream:
    """Runs a model on frames as they arrive.

    Joined along time, the results of `push` and `flush` equal `model(all the frames)`, to rounding.

    `model` is a module, a method or a function from [B, C, frames] to [B, C', samples]. It is traced, and a ValueError
    names the layer if it cannot be streamed exactly. After `flush`, the next `push` starts a new clip.

    >>> stream = Stream(torch.nn.Conv1d(1, 1, 5, padding=2))
    >>> stream.lookahead, stream.push(torch.ones(1, 1, 7)).shape[2], stream.flush().shape[2]
    (2, 5, 2)
    """

    def __init__(self, model: Model) -> None:
        check_model(model)
        self._model, self._identity = model, identity_of(model)
        self._clip: _Clip | None = None
        known = [plan for key, plan in list(known_plans(model).items()) if key[0] == self._identity]  # type: ignore[index]
        self._plan: Plan | None = next((plan for plan in known if plan.holds()), None)
        self._guess = None if self._plan else guess_input(model)
        if self._guess is not None and self._guess.is_floating_point():  # the number of codebooks is only a guess
            self._plan_for_guess()

    def _plan_for_guess(self) -> None:
        guess, self._guess = self._guess, None
        try:
            self._plan = plan_for(self._model, guess) if guess is not None else None
        except (ValueError, TypeError) as error:  # if the guess was wrong, the first push will tell
            if type(error) not in (ValueError, TypeError):
                raise

    @property
    def lookahead(self) -> int:
        """The frames that must follow a frame before its samples are final. It is 0 for a causal model."""
        if self._plan is None:
            self._plan_for_guess()
        if self._plan is None:
            raise RuntimeError("the model's input cannot be guessed, so push frames first: [B, C, 0] will do")
        return self._plan.field.lookahead

    @torch.no_grad()
    def push(self, frames: Tensor) -> Tensor:
        """Take frames [B, C, n], where n may be 0, and return all the samples that are now final, which may be none."""
        check_frames("frames", frames)
        return _push([self], [frames], ["frames"])[0]

    @torch.no_grad()
    def flush(self) -> Tensor:
        """Return the rest of the clip's samples."""
        clip, self._clip = self._clip, None  # even a clip that is too short for the model has ended
        if clip is None:
            return self._plan.result_of([], 1) if self._plan else torch.empty(0)
        if not clip.position:
            return (
                clip.plan.result_of([], clip.batch) if clip.waiting is None else call_model(self._model, clip.waiting)
            )
        waiting = clip.plan.frames.make(clip.batch, 0) if clip.waiting is None else clip.waiting
        if not clip.plan.holds():
            clip.move_to(plan_for(self._model, waiting))
        plan, (period, hop, delay, *_) = clip.plan, clip.plan.field
        with plan.lock:
            samples = delay + plan.analysis.offset(plan.analysis.output, waiting.shape[-1])
            if samples <= 0:
                return plan.result_of([], clip.batch)
            push = _Push(clip, waiting[..., :0])
            push.periods = cdiv(samples, hop)
            push.frames = _padded(plan, waiting, clip.batch, push.periods * period)
            plan.pool.reserve(clip.position + push.periods)
            _run_batch(
                plan, [push], [push.periods], Step(_start_of(plan, clip.position), waiting.shape[-1]), is_copied=False
            )
        return plan.result_of([push.parts[0][..., :samples]], clip.batch)


@torch.no_grad()
def push_streams(streams: Iterable[Stream], frames: Iterable[Tensor]) -> list[Tensor]:
    """Push frames into each of several streams of one model, as one batch, and return each stream's new samples.

    The streams may be at any positions, and the pushes of any lengths. If this raises, no stream has changed.
    """
    if not isinstance(streams, Iterable) or not isinstance(frames, Iterable) or isinstance(frames, Tensor):
        raise TypeError("push_streams takes a list of streams, and a list with a tensor [B, C, frames] for each")
    given: list[Any] = list(streams)
    pushes = list(frames)
    if len(given) != len(pushes):
        raise ValueError(f"there are {len(given)} streams, and frames for {len(pushes)}")
    names = [f"frames[{index}]" for index in range(len(pushes))]
    for index, (stream, x) in enumerate(zip(given, pushes, strict=True)):
        if not isinstance(stream, Stream):
            raise TypeError(f"streams[{index}] must be a Stream, got {type(stream).__name__}")
        if stream._identity != given[0]._identity:
            raise ValueError(
                f"streams[{index}] has another model than streams[0]; give each the same module or function"
            )
        check_frames(names[index], x)
    if len(set(given)) < len(given):
        raise ValueError(f"streams[{next(i for i, each in enumerate(given) if each in given[:i])}] is given twice")
    return _push(given, pushes, names) if given else []
