"""Defines `run_tiled` and `run_batched`, for inputs that are already whole."""

from collections.abc import Iterable, Iterator
from numbers import Integral

import torch
from torch import Tensor

from ... import runtime
from ...graph.streaming.analysis import ReceptiveField
from .batches import batches, padded, rows_of, run_masked
from .calling import Inexact, Model, call_model, check_frames, check_model, describe, device_of, kind_of
from .plan import Plan, plan_for
from .stream import Stream, push_streams

_BATCHED_DEVICES = ("cuda", "mps")
_MAX_PADDING = 1.25  # the largest ratio of longest to shortest clip in a batch whose padding is not masked

Tiles = Iterator[tuple[Tensor, int]]  # the samples of each tile in turn, and the frames that are done with it


def _tiles_with_context(model: Model, plan: Plan, x: Tensor, max_frames: int) -> Tiles:
    """Call the model on each tile with its context, and keep the samples that are final. This is overlap-save."""
    field, total, end = plan.field, x.shape[-1], 0
    while end < total:
        start, first = field.start(end), field.final(end)
        is_last = total - start * field.period <= max_frames
        end = total if is_last else (start + max_frames // field.period) * field.period
        y = call_model(model, x[..., start * field.period : end].to(plan.device, copy=True).contiguous())
        yield y[..., first - start * field.hop : None if is_last else field.final(end) - start * field.hop], end


def _tiles_with_state(model: Model, plan: Plan, x: Tensor, max_frames: int) -> Tiles:
    stream, clips = Stream(model), x.shape[plan.frames.batch_axis]
    size = min(max_frames // plan.field.period, plan.periods_per_step(clips)) * plan.field.period
    for start in range(0, x.shape[-1], size):
        yield stream.push(x[..., start : start + size].to(plan.device)), min(start + size, x.shape[-1])
    yield stream.flush(), x.shape[-1]


@torch.no_grad()
def run_tiled(model: Model, x: Tensor, *, max_frames: int | None = None, progress: bool = True) -> Tensor:
    """Return `model(x)` for x [B, C, frames] of any length, in bounded memory.

    No call gets more than `max_frames`, context included. If the model is a module on another device, x goes there a
    tile at a time, and the result is on x's device. With `progress`, a bar is shown while there are several tiles.
    """
    from tqdm import tqdm

    check_model(model)
    check_frames("x", x)
    if not x.shape[-1]:
        raise ValueError("x has no frames")
    if max_frames is not None and (isinstance(max_frames, bool) or not isinstance(max_frames, Integral)):
        raise TypeError(f"max_frames must be an integer or None, got {type(max_frames).__name__}")
    device, total = device_of(model) or x.device, x.shape[-1]
    plan = plan_for(model, x[..., :4096].to(device))
    field, (periods, spare) = plan.field, divmod(total, plan.field.period)
    if max_frames is None:
        max_frames = plan.periods_per_call(x.shape[plan.frames.batch_axis]) * field.period
    needed = (field.span + 1 if field.is_local else field.min_periods) * field.period
    if max_frames < min(total, needed):
        raise ValueError(f"max_frames is {max_frames}, and this model needs {needed}, for its receptive field")
    if total <= max_frames:
        return call_model(model, x.to(device, copy=True).contiguous()).to(x.device)
    plan.check_length(total)
    plan.warn_of_noise()
    y, done, samples = None, 0, periods * field.hop + plan.analysis.offset(plan.analysis.output, spare)
    with tqdm(total=total, desc="running", unit="frames", unit_scale=True, leave=False, disable=not progress) as bar:
        for part, frames in (_tiles_with_context if field.is_local else _tiles_with_state)(model, plan, x, max_frames):
            y = part.new_empty((*part.shape[:-1], samples), device=x.device) if y is None else y
            y[..., done : (done := done + part.shape[-1])] = part
            bar.update(frames - bar.n)
    assert y is not None
    assert done == samples
    return y


def _unpadded(model: Model, clips: dict[int, Tensor], max_frames: int) -> dict[int, Tensor]:
    """Return each clip's result by its index. Only clips of one length share a call."""
    results: dict[int, Tensor] = {}
    for batch in batches({index: clip.shape[-1] for index, clip in clips.items()}, max_frames, 1):
        y = call_model(model, torch.stack([clips[index] for index in batch]))
        results |= zip(batch, rows_of(y, len(batch)), strict=True)
    return results


def _overlap_save(model: Model, field: ReceptiveField, clips: dict[int, Tensor], max_frames: int) -> dict[int, Tensor]:
    """Return each clip's result from padded batches. Padding corrupts a clip's last samples, so they are recomputed."""
    lengths = {index: clip.shape[-1] for index, clip in clips.items()}
    starts = {index: field.start(length) for index, length in lengths.items()}
    long = {index: length for index, length in lengths.items() if starts[index] > field.span}
    ends = {index: clip[..., starts[index] * field.period * (index in long) :] for index, clip in clips.items()}
    results = _unpadded(model, ends, max_frames)
    for batch in batches(long, max_frames, _MAX_PADDING):
        y = call_model(model, padded([clips[index] for index in batch], lengths[batch[0]]))
        for index, row in zip(batch, rows_of(y, len(batch)), strict=True):
            final = field.final(lengths[index])
            results[index] = torch.cat([row[..., :final], results[index][..., final - starts[index] * field.hop :]], -1)
    return results


def _as_streams(model: Model, clips: list[Tensor]) -> list[Tensor]:
    streams = [Stream(model) for _ in clips]
    parts = push_streams(streams, [clip[None] for clip in clips])
    return [rows_of(torch.cat([part, stream.flush()], -1), 1)[0] for part, stream in zip(parts, streams, strict=True)]


@torch.no_grad()
def run_batched(model: Model, clips: Iterable[Tensor]) -> list[Tensor]:
    """Return `model(clip[None])[0]` for each clip [C, frames], to rounding. The clips may have any lengths."""
    check_model(model)
    if isinstance(clips, Tensor) or not isinstance(clips, Iterable):
        raise TypeError(f"clips must be a list of tensors [C, frames], got {type(clips).__name__}")
    given = dict(enumerate(clips))
    for index, clip in given.items():
        check_frames(f"clips[{index}]", clip, "[C, frames]", 1)
        if kind_of(clip) != kind_of(given[0]):
            raise ValueError(
                f"clips[0] is {describe(kind_of(given[0]))}, and clips[{index}] is {describe(kind_of(clip))}"
            )
        if not clip.shape[-1]:
            raise ValueError(f"clips[{index}] has no frames")
    if len(given) < 2 or given[0].device.type not in _BATCHED_DEVICES:  # one clip keeps a CPU's cores busy
        return list(map(_unpadded(model, given, 0).__getitem__, given))
    try:
        plan = plan_for(model, given[0][None])
        if plan.is_stacked:
            raise Inexact("it takes only one batch size")
        plan.check_length(max(clip.shape[-1] for clip in given.values()))
    except Inexact as refusal:
        runtime.warn_once(f"run_batched runs the clips one by one: {refusal.reason}")
        return list(map(_unpadded(model, given, 0).__getitem__, given))
    plan.warn_of_noise()
    field, max_frames = plan.field, plan.periods_per_call(1) * plan.field.period
    if not field.is_local:
        return _as_streams(model, list(given.values()))
    results = run_masked(
        plan, {i: clip for i, clip in given.items() if clip.shape[-1] >= field.min_periods}, max_frames
    )
    results |= _overlap_save(model, field, {i: clip for i, clip in given.items() if i not in results}, max_frames)
    return [results[index] for index in given]
