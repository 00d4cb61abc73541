"""Defines `Stream` and `push_streams`, which feed a model its input in pieces, and return the final samples."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .calling import Inexact, Model, call_model, check_frames, check_model, describe, guess_input, identity_of, kind_of
from .plan import Plan, plan_for, plans_of
from .pushes import Clip, Push, last_samples, running


class _ModelChanged(Exception):
    """The guards have failed after a push that ran ahead of them."""


def _check_kinds(plan: Plan, streams: Sequence["Stream"], frames: Sequence[Tensor], names: Sequence[str]) -> None:
    row, axis = plan.frames.example, plan.frames.batch_axis
    for stream, x, name in zip(streams, frames, names, strict=True):
        if (clip := stream._clip) and kind_of(x) != clip.kind:
            which = "these" if len(names) == 1 else name
            raise ValueError(f"this clip's frames are {describe(clip.kind)}, and {which} are {describe(kind_of(x))}")
        if not (clip and clip.plan is plan) and kind_of(x.narrow(min(axis, x.ndim - 2), 0, 1)) != kind_of(row):
            others = describe(kind_of(row))
            raise ValueError(f"the other streams' frames are {others}, and {name} are {describe(kind_of(x))}")


def _check_codes(bounds: tuple[Tensor, Tensor], frames: Sequence[Tensor], names: Sequence[str]) -> None:
    for name, x in zip(names, frames, strict=True):
        for at in ((x < bounds[0]) | (x > bounds[1])).nonzero()[:1].tolist():
            code, least, most = (each.expand_as(x)[*at].item() for each in (x, *bounds))
            raise ValueError(f"{name} has the code {code} at {at}, and this model takes {least} to {most} there")


def _push_with(
    plan: Plan, streams: Sequence["Stream"], frames: Sequence[Tensor], names: Sequence[str], is_checked: bool
) -> list[Tensor]:
    """Run the pushes. Unless the plan `is_checked`, that is done after they are launched, while a GPU has work."""
    frames = [x[None] for x in frames] if plan.is_stacked else frames
    _check_kinds(plan, streams, frames, names)
    for stream in streams:
        if stream._clip and stream._clip.plan is not plan:
            stream._clip.move_to(plan)
    with plan.lock:
        pushes = [Push(stream._clip or Clip(plan, x), x) for stream, x in zip(streams, frames, strict=True)]
        with running(plan, pushes) as invalid:
            results = [plan.result_of(push.parts, push.clip.batch) for push in pushes]
            if not (is_checked or plan.holds(is_new_clip=False)):
                raise _ModelChanged
            if plan.valid_codes and (any(push.waiting is not None for push in pushes) or any(invalid)):
                _check_codes(plan.valid_codes, frames, names)
            plan.warn_of_noise()
        for stream, push in zip(streams, pushes, strict=True):
            stream._plan, stream._clip = plan, push.commit()
    return results


def _push(streams: Sequence["Stream"], frames: Sequence[Tensor], names: Sequence[str]) -> list[Tensor]:
    clips = [stream._clip for stream in streams if stream._clip]
    plan, is_new_clip = clips[0].plan if clips else None, len(clips) < len(streams)
    if plan and not is_new_clip and plan.may_speculate():
        try:
            return _push_with(plan, streams, frames, names, is_checked=False)
        except Exception:
            if plan.holds():
                raise
    if not (plan and plan.holds(is_new_clip=is_new_clip)):
        plan = plan_for(streams[0]._model, frames[0])
    return _push_with(plan, streams, frames, names, is_checked=True)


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
        self._clip: Clip | None = None
        self._plan = next((plan for plan in plans_of(model) if plan.holds()), None)
        self._guess = None if self._plan else guess_input(model)
        if self._guess is not None and self._guess.is_floating_point():  # the number of codebooks is only a guess
            self._plan_for_guess()

    def _plan_for_guess(self) -> None:
        guess, self._guess = self._guess, None
        try:
            self._plan = plan_for(self._model, guess) if guess is not None else None
        except Inexact:
            raise
        except (ValueError, TypeError):  # the guess was wrong, and the first push will tell
            pass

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
        if not clip.position and clip.waiting is not None:  # the stream has all the frames, and has returned nothing
            return call_model(self._model, clip.waiting[0] if clip.plan.is_stacked else clip.waiting)
        waiting = clip.plan.frames.make(clip.batch, 0) if clip.waiting is None else clip.waiting
        if not clip.plan.holds(is_new_clip=False):
            clip.move_to(plan_for(self._model, waiting[0] if clip.plan.is_stacked else waiting))
        return clip.plan.result_of(last_samples(clip, waiting) if clip.position else [], clip.batch)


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
