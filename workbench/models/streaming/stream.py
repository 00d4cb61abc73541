"""Defines `Stream`, which feeds a model its input in pieces, and returns each sample as soon as it is final."""

import threading
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from .plan import Model, Plan, plan_for
from .probe import Inexact, call_model, guess_input
from .receptive_field import NoEffect, ReceptiveField

_LONG_PUSH = 8  # in receptive fields; for a longer push, recomputing the context is cheaper than carrying state


def check_model(model: object) -> None:
    if not callable(model):
        raise TypeError(f"model must be a module or a function of one tensor, got {type(model).__name__}")


def check_frames(name: str, frames: object, layout: str = "[B, C, frames]", min_axes: int = 2) -> None:
    if not isinstance(frames, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor {layout}, got {type(frames).__name__}")
    if frames.ndim < min_axes or 0 in frames.shape[:-1]:
        raise ValueError(f"{name} must have shape {layout}, got {list(frames.shape)}")


def kind_of(frames: Tensor) -> tuple[list[int], torch.dtype, torch.device]:
    return list(frames.shape[:-1]), frames.dtype, frames.device


def describe(frames: Tensor) -> str:
    return f"{frames.dtype} [{''.join(f'{size}, ' for size in frames.shape[:-1])}frames] on {frames.device}"


def warn_of_noise(field: ReceptiveField) -> None:
    if field.draws_noise:
        runtime.warn_once(
            "this model draws noise, and each part draws its own: the result differs from a whole call as two whole "
            "calls with different seeds do"
        )


class Stream:
    """Runs a model on frames as they arrive.

    Joined along time, the results of `push` and `flush` equal `model(all the frames)`, to rounding.

    `model` is a module or a function from [B, C, frames] to [B, C', samples]. It is measured, and a ValueError names
    the layer if it cannot be streamed exactly. After `flush`, the next `push` starts a new clip.

    >>> stream = Stream(torch.nn.Conv1d(1, 1, 5, padding=2))
    >>> stream.lookahead, stream.push(torch.ones(1, 1, 7)).shape[2], stream.flush().shape[2]
    (2, 5, 2)
    """

    def __init__(self, model: Model) -> None:
        check_model(model)
        self._model, self._lock = model, threading.Lock()
        self._plan: Plan | None = None
        self._reset()
        if (like := guess_input(model)) is not None:
            try:
                self._plan = plan_for(model, like)
            except Inexact as refusal:
                if not isinstance(refusal, NoEffect):  # the guessed codes may all decode alike; retry on a push
                    raise
                return
            except Exception:  # the guess was wrong, and the first push will tell
                return
            self._plan.stateful_engine(model, 1)

    def _reset(self) -> None:
        self._frames: Tensor | None = None  # the input frames that later samples may still need
        self._start = 0  # the period at which `_frames` starts
        self._emitted = 0  # the number of samples returned so far
        self._state: tuple[list[Tensor], int] | None = None  # the layers' state, and the periods fed to it

    @property
    def _field(self) -> ReceptiveField:
        if self._plan is None:
            raise RuntimeError("the model's input cannot be guessed, so push frames first: [B, C, 0] will do")
        return self._plan.field

    @property
    def lookahead(self) -> int:
        """The frames that must follow a frame before its samples are final. It is 0 for a causal model."""
        return self._field.lookahead

    def _replan(self, frames: Tensor) -> None:
        plan = plan_for(self._model, frames)
        if self._frames is not None and plan.field[:5] != self._field[:5]:
            raise RuntimeError("the model's receptive field has changed in the middle of a clip")
        self._plan, self._state = plan, None

    def _begin(self, frames: Tensor) -> None:
        if not (self._plan and kind_of(self._plan.like) == kind_of(frames[:1]) and self._plan.holds()):
            self._replan(frames)
        warn_of_noise(self._field)

    def _from_state(self, frames: Tensor, periods: int) -> tuple[Tensor, Any] | None:
        """Return the new samples and the next state, or None if the model has to run on the frames' context too."""
        assert self._plan
        field, (state, fed) = self._field, self._state or (None, self._start)
        # Near the clip's start, the state lacks the model's left padding. For a long push, the state is not worthwhile.
        if self._emitted < self._start * field.hop + field.left_halo or periods - fed > _LONG_PUSH * (field.span + 8):
            return None
        if self._plan.is_safe_to_run():
            if not (found := self._plan.stateful_engine(self._model, len(frames))):
                return None
            chunk = frames[..., (fed - self._start) * field.period : (periods - self._start) * field.period]
            y, *state = found[0]([chunk.contiguous(), *(state or found[1])])
            if self._plan.holds():  # checked last, so that a GPU has work meanwhile
                return y[..., self._emitted - (fed * field.hop - field.delay) :], (state, periods)
        self._replan(frames)
        return None

    def _from_context(self, frames: Tensor, stop: int | None) -> Tensor:
        """Call the model on the frames with their context, and return only the new samples. This is overlap-save."""
        y, skipped = (
            call_model(self._model, frames.clone(memory_format=torch.contiguous_format)),
            self._start * self._field.hop,
        )
        return y[..., self._emitted - skipped : None if stop is None else stop - skipped].contiguous()

    def _no_samples(self, batch: int) -> Tensor:
        empty = self._field.empty
        return empty.new_empty(
            (batch, *empty.shape[empty.ndim > 1 and len(empty) == 1 :]) if batch > 1 else empty.shape
        )

    @torch.no_grad()
    def push(self, frames: Tensor) -> Tensor:
        """Take frames [B, C, n], where n may be 0, and return all the samples that are now final, which may be none."""
        check_frames("frames", frames)
        with self._lock:
            if self._frames is None:
                self._begin(frames)
            elif kind_of(frames) != kind_of(self._frames):
                raise ValueError(f"this clip's frames are {describe(self._frames)}, and these are {describe(frames)}")
            field = self._field
            frames = torch.cat([frames] if self._frames is None else [self._frames, frames], -1)
            total = self._start * field.period + frames.shape[-1]
            field.check_length(total)
            final, periods, start = field.final(total), total // field.period, field.start(total)
            if final == self._emitted:
                self._frames = frames
                return self._no_samples(len(frames))
            whole = frames[..., : (periods - self._start) * field.period]
            samples, self._state = self._from_state(frames, periods) or (self._from_context(whole, final), None)
            self._frames = frames[..., (start - self._start) * field.period :]
            self._start, self._emitted = start, final
            return samples

    @torch.no_grad()
    def flush(self) -> Tensor:
        """Return the rest of the clip's samples."""
        with self._lock:
            try:
                if self._frames is not None and self._frames.shape[-1]:
                    return self._from_context(self._frames, None)
                return (
                    self._no_samples(1 if self._frames is None else len(self._frames)) if self._plan else torch.empty(0)
                )
            finally:  # even a clip that is too short for the model has ended
                self._reset()
