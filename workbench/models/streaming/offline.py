"""Defines `run_tiled` and `run_batched`, for inputs that are already whole."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral

import torch
from torch import Tensor

from ... import runtime
from ...graph.ir import GuardFailure
from ...kernels._common import cdiv
from .plan import Model, Plan, device_of, plan_for
from .probe import Inexact, call_model
from .receptive_field import ReceptiveField
from .stream import check_frames, check_model, describe, kind_of, warn_of_noise

# The most elements in one call's largest intermediate. A GPU needs long signals to be busy, and a CPU does not.
_MAX_ELEMENTS = {"cuda": 1 << 26, "cpu": 1 << 23}
_BATCHED_DEVICES = ("cuda", "mps")
_MAX_PADDING = 1.25  # the largest ratio of longest to shortest clip in a batch whose padding is not masked


def _periods_per_call(field: ReceptiveField, device: torch.device) -> int:
    return max(_MAX_ELEMENTS.get(device.type, _MAX_ELEMENTS["cpu"]) // max(field.largest, 1), 2 * field.span + 2)


@torch.no_grad()
def run_tiled(model: Model, x: Tensor, *, max_frames: int | None = None) -> Tensor:
    """Return `model(x)` for x [B, C, frames] of any length, in bounded memory, by overlap-save.

    No call gets more than `max_frames`, context included. If the model is a module on another device, x goes there a
    tile at a time, and the result is on x's device.
    """
    from tqdm import tqdm

    check_model(model)
    check_frames("x", x)
    if not x.shape[-1]:
        raise ValueError("x has no frames")
    if max_frames is not None and (isinstance(max_frames, bool) or not isinstance(max_frames, Integral)):
        raise TypeError(f"max_frames must be an integer or None, got {type(max_frames).__name__}")
    device, total = device_of(model) or x.device, x.shape[-1]
    field = plan_for(model, x[..., :4096].to(device)).field
    period, hop = field.period, field.hop
    if max_frames is None:
        max_frames = max(_periods_per_call(field, device) // len(x), 2 * field.span + 2) * period
    if max_frames < min(total, needed := (field.span + 1) * period):
        raise ValueError(f"max_frames is {max_frames}, and this model needs {needed}, for its receptive field")

    def call(start: int, stop: int) -> Tensor:
        return call_model(model, x[..., start * period : stop].to(device, copy=True).contiguous())

    if total <= max_frames:
        return call(0, total).to(x.device)
    field.check_length(total)
    warn_of_noise(field)
    ends = [0]  # each tile yields the samples that become final between one end and the next
    while total - (start := field.start(ends[-1])) * period > max_frames:
        ends.append((start + max_frames // period) * period)
    with tqdm(total=total, desc="running", unit="frames", unit_scale=True, leave=False) as progress:
        last, done = call(start, total), field.final(ends[-1])  # the last tile runs first, to get the output's length
        y = last.new_empty((*last.shape[:-1], start * hop + last.shape[-1]), device=x.device)
        y[..., done:] = last[..., done - start * hop :]
        del last
        progress.update(total - ends[-1])
        for previous, end in itertools.pairwise(ends):
            start, first, stop = field.start(previous), field.final(previous), field.final(end)
            y[..., first:stop] = call(start, end)[..., first - start * hop : stop - start * hop]
            progress.update(end - previous)
    return y


def _batches(lengths: dict[int, int], max_frames: int, max_padding: float) -> Iterator[list[int]]:
    """Yield batches of the clips' indices, the longest first, in which no clip is padded by more than `max_padding`."""
    batch: list[int] = []
    for index in sorted(lengths, key=lengths.__getitem__, reverse=True):
        longest = lengths[batch[0]] if batch else 0
        if longest > max_padding * lengths[index] or (len(batch) + 1) * longest > max_frames:
            yield batch
            batch = []
        batch.append(index)
    yield from [batch] * bool(batch)


def _padded(clips: Sequence[Tensor], length: int) -> Tensor:
    """Return the clips as a batch, padded to `length`. `pad_sequence` would launch a copy for each."""
    gaps = [length - clip.shape[-1] for clip in clips]
    zeros = clips[0].new_zeros(*clips[0].shape[:-1], sum(gaps)).split(gaps, -1)
    joined = torch.cat([*itertools.chain(*zip(clips, zeros, strict=True))], -1)
    return joined.unflatten(-1, (len(clips), length)).movedim(-2, 0).contiguous()


def _rounded_up(size: int) -> int:
    """Return the least of 1, 2, 3, 4, 6, 8, 12, 16, … that holds `size`."""
    step = 1 << max(size.bit_length() - 2, 0)
    return cdiv(size, step) * step


def _rows(y: Tensor, count: int) -> tuple[Tensor, ...]:
    """Split the result for a batch of `count` clips into the result for each."""
    if count == 1 and (y.ndim == 1 or len(y) > 1):  # the model squeezes a batch of one
        return (y,)
    if len(y) != count:
        raise ValueError(f"the model returns shape {list(y.shape)} for a batch of {count}")
    return (y if y.ndim > 1 else y[:, None]).unbind()  # 1-D means one sample per clip


def _unpadded(model: Model, clips: dict[int, Tensor], max_frames: int) -> dict[int, Tensor]:
    """Return each clip's result by its index. Only clips of one length share a call."""
    results: dict[int, Tensor] = {}
    for batch in _batches({index: clip.shape[-1] for index, clip in clips.items()}, max_frames, 1):
        y = call_model(model, torch.stack([clips[index] for index in batch]))
        results |= zip(batch, _rows(y, len(batch)), strict=True)
    return results


def _masked(model: Model, plan: Plan, clips: dict[int, Tensor], max_frames: int) -> dict[int, Tensor]:
    """Return the results of the clips that the masked engine can run, by their indices."""
    results, lengths = dict[int, Tensor](), {index: clip.shape[-1] for index, clip in clips.items()}
    if found := plan.masked_engine(model):
        engine, masking = found
        # Our kernels skip the padding, and PyTorch's operations between them do not.
        for batch in _batches(lengths, 2 * max_frames, max_padding=8):
            # A small batch would be bound by its launches. So it takes one of a few shapes, which CUDA graphs replay.
            count, length = _rounded_up(len(batch)), int(min(_rounded_up(lengths[batch[0]]), plan.field.longest))
            if count * length > max_frames:
                count, length = len(batch), lengths[batch[0]]
            rows = [clips[index] for index in batch]
            rows += [rows[-1][..., : plan.field.min_periods]] * (count - len(batch))
            table = masking.table_for([row.shape[-1] for row in rows], plan.like.device)
            try:
                y = engine([_padded(rows, length), table])
            except GuardFailure:  # the model takes another branch at this size
                continue
            for index, row in zip(batch, _rows(y, count), strict=False):
                results[index] = row[..., : masking.output.length(lengths[index])].clone()
    return results


def _overlap_save(model: Model, field: ReceptiveField, clips: dict[int, Tensor], max_frames: int) -> dict[int, Tensor]:
    """Return each clip's result from padded batches. Padding corrupts a clip's last samples, so they are recomputed."""
    lengths = {index: clip.shape[-1] for index, clip in clips.items()}
    starts = {index: field.start(length) for index, length in lengths.items()}
    long = {index: length for index, length in lengths.items() if starts[index] > field.span}
    ends = {index: clip[..., starts[index] * field.period * (index in long) :] for index, clip in clips.items()}
    results = _unpadded(model, ends, max_frames)
    for batch in _batches(long, max_frames, _MAX_PADDING):
        y = call_model(model, _padded([clips[index] for index in batch], lengths[batch[0]]))
        for index, row in zip(batch, _rows(y, len(batch)), strict=True):
            final = field.final(lengths[index])
            results[index] = torch.cat([row[..., :final], results[index][..., final - starts[index] * field.hop :]], -1)
    return results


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
            raise ValueError(f"clips[0] is {describe(given[0])}, and clips[{index}] is {describe(clip)}")
        if not clip.shape[-1]:
            raise ValueError(f"clips[{index}] has no frames")
    if len(given) < 2 or given[0].device.type not in _BATCHED_DEVICES:  # one clip keeps a CPU's cores busy
        return list(map(_unpadded(model, given, 0).__getitem__, given))
    try:
        plan = plan_for(model, given[0][None])
        plan.field.check_length(max(clip.shape[-1] for clip in given.values()))
    except Inexact as refusal:
        runtime.warn_once(f"run_batched runs the clips one by one: {refusal.reason}")
        return list(map(_unpadded(model, given, 0).__getitem__, given))
    warn_of_noise(field := plan.field)
    max_frames = _periods_per_call(field, plan.like.device) * field.period
    results = _masked(
        model, plan, {i: clip for i, clip in given.items() if clip.shape[-1] >= field.min_periods}, max_frames
    )
    results |= _overlap_save(model, field, {i: clip for i, clip in given.items() if i not in results}, max_frames)
    return [results[index] for index in given]
