"""Measures a model's hop and receptive field, by calling it.

A period is the shortest shift of the input that only shifts the output: one frame for a decoder, and one hop of
samples for an encoder. Here the input's steps are called frames and the output's samples, for an encoder too.
"""

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import runtime
from ...graph.module_state import weights_of
from ...kernels._common import cdiv
from .branches import longest_clip
from .drift import STEP, check_no_drift
from .probe import EarlyExit, Growth, Inexact, Marking, MarkingPadding, call_model, intercepting

MAX_ATTENTION = 2048  # periods, each way. Attention that reaches further counts as unbounded
_MAX_VALUES = 1 << 23  # the most elements in a probe input
_EDGE = 16  # in periods: the initial margin on each side of a mark, and the scale of other test lengths
_TOO_SHORT = (RuntimeError, ValueError, IndexError, AssertionError)  # what models raise if an input is too short


class NoEffect(Inexact):
    """The marked input changed nothing."""


class ReceptiveField(NamedTuple):
    period: int  # in frames
    hop: int  # the samples that one period gives
    delay: int  # how many samples at the end of whole periods still depend on later frames
    left_halo: int  # how many samples at the start of a call depend on earlier frames, if there are any
    min_periods: int  # no sample is final before so many periods have come
    largest: int  # the elements in the largest intermediate, per period of input
    draws_noise: bool
    attends: bool
    tolerance: float  # for `mismatches`
    empty: Tensor  # an empty tensor with the shape, dtype and device of one clip's output
    longest: float = math.inf  # frames. In a longer clip, `branching_layer` takes another branch
    branching_layer: str = ""

    def check_length(self, frames: int) -> None:
        if frames > self.longest:
            raise Inexact(f"{self.branching_layer} takes another branch in clips of more than {self.longest} frames")

    @property
    def lookahead(self) -> int:
        return cdiv(self.delay, self.hop) * self.period

    @property
    def span(self) -> int:
        """Return the most periods of context that a call needs."""
        return max(cdiv(self.delay + self.left_halo + self.hop - 1, self.hop), self.min_periods)

    def final(self, frames: int) -> int:
        """Return how many output samples are final (no later input can change them) after `frames` input frames."""
        periods = frames // self.period
        return max(periods * self.hop - self.delay, 0) if periods >= self.min_periods else 0

    def start(self, frames: int) -> int:
        """Return the first input period that the next call needs as context, after `frames` input frames."""
        with_context = (self.final(frames) - self.left_halo) // self.hop
        return max(min(with_context, frames // self.period - self.min_periods), 0)


def example_of(frames: Tensor) -> Tensor:
    """Return a clip [1, C, 2], from which `random_frames` makes more.

    For integer input, its two frames hold each codebook's lowest and highest code.
    """
    if frames.is_floating_point() or not frames.shape[-1]:
        return torch.arange(2).to(frames).expand(1, *frames.shape[1:-1], 2)
    low, high = (each(0, keepdim=True) for each in (frames.amin(-1).amin, frames.amax(-1).amax))
    return torch.stack([low, torch.where(high > low, high, low ^ 1)], -1)


def random_frames(like: Tensor, frames: int) -> Tensor:
    """Return seeded frames. Floats are positive, in case the model takes a logarithm, and codes come from `like`."""
    values = torch.rand(*like.shape[:-1], frames, generator=torch.Generator().manual_seed(0), device="cpu")
    return (
        (values + 0.01).to(like) if like.is_floating_point() else like.gather(-1, values.round().long().to(like.device))
    )


def mismatches(found: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    """Return for each sample whether it differs by more than rounding."""
    found, expected = (each.reshape(-1, each.shape[-1]) for each in (found, expected))
    if not expected.is_floating_point():  # rounding may flip a code now and then
        return (found != expected).float().mean(0) > 0.5
    found, expected = found.float(), expected.float()
    level = (expected - expected.mean(1, keepdim=True)).square().mean().sqrt() + 0.1 * expected.abs().mean()
    return ~((found - expected).square().mean(0).sqrt() <= tolerance * level)


def _leading(flags: Tensor) -> int:
    """Return how many flags are true before the first false one."""
    return int(flags.int().cumprod(0).sum())


def _unbounded(growth: Growth | None) -> Inexact:
    if growth is None:
        return Inexact("its output depends on the whole clip")
    if growth.is_attention:
        return Inexact(f"the attention in {growth.layer} reaches more than {MAX_ATTENTION} frames, or has no limit")
    return Inexact(f"{growth.layer} depends on the whole clip or on all its past, as a norm or a recurrent layer does")


class _Measurer:
    def __init__(self, model: Callable[[Tensor], Any], like: Tensor) -> None:
        self.model, self.like, self.noise = model, like[:1], list[list[tuple[int, str]]]()
        self.channels = max(self.like.shape[:-1].numel(), 1)
        self.dtypes, self.empty = {like.dtype}, like
        self.shortest, self.samples_per_frame = 0, 0.0  # an input length that works, and the approximate hop

    def call(self, x: Tensor) -> Tensor:
        with intercepting() as noise:
            y = call_model(self.model, x.clone(memory_format=torch.contiguous_format))
        self.noise.append(noise)
        self.dtypes.add(y.dtype)
        self.empty = y.new_empty(*y.shape[:-1], 0)
        return y

    def frames_per_step(self) -> int:
        """Return the number of frames between one increase of the output's length and the next."""
        length = functools.cache(lambda frames: self.call(random_frames(self.like, frames)).shape[-1])
        limit, frames = max((1 << 17) // self.channels**2, 128), 2  # only waveforms, with few channels, need to be long
        while True:
            try:
                length(frames)
                break
            except Inexact:
                raise
            except _TOO_SHORT as error:  # too short, or the input is wrong at every length
                if (frames := 2 * frames) > limit:
                    given = f"{self.like.dtype} {[*self.like.shape[:-1], frames // 2]}"
                    raise ValueError(
                        f"the model fails on frames of {given}, and on fewer ({runtime.describe(error)})"
                    ) from error

        def next_increase(start: int) -> int:
            reach = 1
            while length(start + reach) <= length(start):
                if (reach := 2 * reach) > limit:
                    raise Inexact("the last axis of its output does not grow with the last axis of its input")
            return bisect.bisect(range(start + reach), length(start), lo=start + reach // 2, key=length)

        first = next_increase(frames)
        step = next_increase(first) - first
        x = random_frames(self.like, first + step)
        if mismatches(self.call(x), self.call(x), 0.01).any():
            raise Inexact("two calls on one input differ, so it keeps state of its own")
        self.shortest = first
        self.samples_per_frame = (length(first + 4 * step) - length(first)) / (4 * step)
        return step

    def _changed(self, x: Tensor, marked: slice, marking: Marking) -> Tensor:
        """Return for each sample whether it depends on the marked frames."""
        expected = self.empty
        if not (x.is_floating_point() and self.empty.is_floating_point()):
            with intercepting(marking.unmarked):
                expected = call_model(self.model, x.clone())
        x[..., marked] = torch.nan if x.is_floating_point() else self.like.sum(-1, keepdim=True) - x[..., marked]
        with intercepting(marking.marked):
            y = call_model(self.model, x.clone())
        changed = y.isnan() if y.is_floating_point() else y != expected
        return changed.reshape(-1, y.shape[-1]).any(0)

    def reach(self, period: int, width: int = 1) -> tuple[int, int, int, int, Marking]:
        """Mark `width` periods, in an input that is made longer until the mark stays clear of both ends.

        Return the periods before the mark, the total periods, the first and last samples affected, and the Marking.
        """
        sides, touches, marking = [max(_EDGE, cdiv(self.shortest, period))] * 2, [True, True], None
        while True:
            x, marking = random_frames(self.like, sum(sides) * period), Marking(marking)
            try:
                changed = self._changed(x, slice(sides[0] * period, (sides[0] + width) * period), marking)
            except EarlyExit:
                assert marking.growth
                if not marking.growth.is_attention or max(sides) > MAX_ATTENTION:
                    raise _unbounded(marking.growth) from None
            else:
                first, after = _leading(~changed), _leading(~changed.flip(0))
                # A dilated convolution's tap may have stepped over an end without touching it.
                touches = [gap <= marking.widest_gap * len(changed) for gap in (first, after)]
                if not any(touches):
                    if first == len(changed) and width == 1:  # a stride may skip a whole frame
                        return self.reach(period, _EDGE // 2)
                    if first == len(changed):
                        raise NoEffect("its output does not depend on its input in a way that can be measured")
                    return sides[0], sum(sides), first, len(changed) - after - 1, marking
            if 2 * x.numel() > _MAX_VALUES:
                raise _unbounded(marking.growth)
            sides = [side << touch for side, touch in zip(sides, touches, strict=True)]

    def tolerance(self, roots: list[nn.Module]) -> float:
        device = self.like.device.type
        dtypes = self.dtypes | {weight.dtype for root in roots for weight in weights_of(root)}
        dtypes |= {torch.get_autocast_dtype(device)} if torch.is_autocast_enabled(device) else set()
        tf32 = device == "cuda" and runtime.convolutions_allow_tf32()
        return 0.15 if torch.bfloat16 in dtypes else 0.02 if torch.float16 in dtypes or tf32 else 2e-4

    def find_period(self, step: int, span: int, tolerance: float) -> int:
        """Return the period. It is `step`, or a multiple of that in a model that downsamples and upsamples again."""
        x = random_frames(self.like, (span + 64 + _EDGE) * step)
        whole = functools.cache(lambda frames: self.call(x[..., :frames]))
        for multiple in [*range(1, _EDGE + 1), 32, 64]:
            y = whole(frames := (span + max(multiple, _EDGE) + _EDGE) * step)
            shifted, tail = self.call(x[..., multiple * step : frames]), cdiv(y.shape[-1] * _EDGE * step, 2 * frames)
            if mismatches(shifted[..., -tail:], y[..., -tail:], tolerance).float().mean() < 0.25:
                return multiple * step
        raise Inexact("its output changes with the position in the clip or the clip's length; it may need model.eval()")

    def check_edges(self, field: ReceptiveField, roots: list[nn.Module]) -> ReceptiveField:
        """Return the field, widened to cover every sample that padding affects, as when a layer pads after a crop."""
        period, hop, periods = field.period, field.hop, 2 * max(field.delay, field.left_halo) // field.hop + 3 * _EDGE
        y = self.call(x := random_frames(self.like, periods * period))
        padded = self._changed(x.clone(), slice(0), MarkingPadding(None))
        if not padded[middle := len(padded) // 2]:  # if the middle is affected, some padding is not along time
            left_halo = middle - _leading(~padded[:middle].flip(0))
            final = middle + _leading(~padded[middle:])
            field = field._replace(
                left_halo=max(field.left_halo, left_halo), delay=max(field.delay, periods * hop - final)
            )

        def wrong(start: int, stop: int, first: int, last: int) -> Tensor:
            """Run periods [start:stop] alone. Return where [first:last] of the output differs from the whole call's."""
            found = self.call(x[..., start * period : stop * period])[..., first:last]
            return mismatches(found, y[..., start * hop + first :][..., : found.shape[-1]], field.tolerance)

        start = wrong(1, periods, field.left_halo, y.shape[-1])
        end = wrong(0, periods - _EDGE, 0, field.final((periods - _EDGE) * period))
        if max(start.float().mean(), end.float().mean()) > 0.5:
            raise Inexact("its output changes with the clip's length")
        near = [flags[: len(flags) // 2] for flags in (start, end.flip(0))]
        extra = [len(flags) - _leading(~flags.flip(0)) for flags in near]  # up to the innermost wrong sample
        field = field._replace(left_halo=field.left_halo + extra[0], delay=field.delay + extra[1])
        longer = random_frames(self.like, (periods + STEP) * period)
        check_no_drift(self.model, longer, period)
        longest, layer = longest_clip(self.model, roots, longer, period, hop)
        return field._replace(min_periods=self._min_periods(field, x, y), longest=longest, branching_layer=layer)

    def _min_periods(self, field: ReceptiveField, x: Tensor, y: Tensor) -> int:
        """Return the fewest periods that give the right first samples. Reflection padding raises this minimum."""
        period, hop = field.period, field.hop
        for min_periods in range(field.delay // hop + 1, x.shape[-1] // period):
            try:
                samples = min_periods * hop - field.delay
                found = self.call(x[..., : min_periods * period])[..., :samples]
            except _TOO_SHORT:
                continue
            padded = torch.cat([found, y[..., found.shape[-1] :]], -1)  # the tolerance scales with the whole signal
            if found.shape[-1] == samples and not mismatches(padded, y, field.tolerance).any():
                return min_periods
        raise Inexact("the start of its output depends on the end of the clip")


def measure(model: Callable[[Tensor], Any], like: Tensor) -> tuple[ReceptiveField, list[nn.Module]]:
    """Return the model's receptive field for an input from `example_of`, and the outermost modules that it calls."""
    measurer = _Measurer(model, like)
    step = measurer.frames_per_step()
    before, periods, first, last, marking = measurer.reach(step)
    for (size, layer), (later_size, _) in zip(measurer.noise[0], measurer.noise[-1], strict=False):
        if size == later_size:
            raise Inexact(f"{layer} draws random values that hold for the whole clip")
    roots = list(marking.roots)
    tolerance = measurer.tolerance(roots)
    period = measurer.find_period(step, math.ceil((last - first) / measurer.samples_per_frame / step), tolerance)
    if period != step:
        before, periods, first, last, marking = measurer.reach(period)
    few = cdiv(measurer.shortest, period) + 4
    shorter, longer = (measurer.call(random_frames(measurer.like, n * period)).shape[-1] for n in (few, few + 1))
    hop = longer - shorter
    delay, left_halo = max(before * hop - first, few * hop - shorter, 0), max(last + 1 - (before + 1) * hop, 0)
    sizes = period, hop, delay, left_halo, 0, cdiv(marking.largest, periods)
    field = ReceptiveField(*sizes, any(measurer.noise), marking.attends, tolerance, measurer.empty)
    return measurer.check_edges(field, roots), roots
