"""Measures the reach of one operation that has no rule, such as a user's kernel, by calling it on random values.

The values are finite, and its noise is turned off. A model that cannot be traced at all counts as one such operation.
"""

import bisect
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import runtime
from ...kernels._common import cdiv, torch_internals
from ...reasons import decline
from ..generators import PrivateDraws
from ..tracing.functions import RECURRENT, name_of
from .rules import Reach

Observer = Callable[[str, Callable[..., Any], Any, dict[str, Any]], Any]

_NOISE = {"rand", "rand_like", "randn", "randn_like", "normal", "normal_", "uniform_"}
_MAX_ELEMENTS = 1 << 22  # a call is not made longer once an intermediate result is this large
_MAX_REACH, _MAX_LENGTH = 1 << 11, 1 << 16  # in periods of the operation
_PERIODS = (*range(1, 17), 32, 64)  # in steps of its output's length
_lock = threading.RLock()  # torch.compile's stance is global, so only one thread at a time may set and restore it


@contextlib.contextmanager
def intercepting(observer: Observer | None = None) -> Iterator[None]:
    """Send this thread's operators through `observer(name, operator, args, kwargs)`, and make all its noise zero.

    The fast paths of `accelerate` do not run in the block.
    """

    class Mode(torch_internals.dispatch_mode_class()):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs, name = kwargs or {}, func.name().partition(".")[0].removeprefix("aten::")
            if func.namespace == "aten" and (composite := torch_internals.composite_kernel(func)):
                with self:  # for inference tensors, operators such as conv1d are not yet decomposed
                    return composite(*args, **kwargs)
            result = observer(name, func, args, kwargs) if observer else func(*args, **kwargs)
            return result.zero_() if name in _NOISE else result

    with (
        _lock,
        torch.inference_mode(False),
        torch.no_grad(),
        torch_internals.without_compilation(),
        PrivateDraws(),
        Mode(),
    ):
        yield


def mismatches(found: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    """Return for each time step, along the last axis, whether it differs by more than rounding."""
    found, expected = (torch.view_as_real(x).movedim(-1, 0) if x.is_complex() else x for x in (found, expected))
    found, expected = (each.flatten(0, -2) for each in (found, expected))
    if not expected.is_floating_point():  # rounding may flip a code now and then
        return (found != expected).float().mean(0) > 0.3
    found, expected = found.float(), expected.float()
    level = expected.square().mean().sqrt() if expected.numel() else 0
    return ~((found - expected).square().mean(0).sqrt() <= tolerance * level)


def tolerance_for(dtypes: set[torch.dtype], device: torch.device) -> float:
    if dtypes & {torch.float16, torch.bfloat16}:
        return 0.1
    return 1e-2 if device.type == "cuda" and runtime.convolutions_allow_tf32() else 5e-5


def _extent(flags: Tensor) -> int:
    """Return the index after the last flag that is set."""
    return int((flags * torch.arange(1, len(flags) + 1, device=flags.device)).max()) if len(flags) else 0


class _Sequences(torch.overrides.TorchFunctionMode):
    """Notes the length of each sequence that an RNN gets. A dispatch mode would see only the RNN's parts."""

    def __init__(self, lengths: list[int]) -> None:
        super().__init__()
        self._lengths = lengths

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) in RECURRENT:
            self._lengths.append(args[0].shape[args[8] is True])  # that argument is `batch_first`
        return func(*args, **kwargs or {})


class Measured(NamedTuple):
    reach: Reach
    shortest: int  # the fewest inputs that it takes
    longest: float  # the most inputs for which it is known to do the same
    growth: float  # the elements in its largest intermediate result, for each input time step of one clip
    draws_noise: bool


class Measurer:
    """`function` takes [batch, ..., time] like `example`, and returns `up` time steps for every `down` of those."""

    def __init__(self, function: Callable[[Tensor], Tensor], example: Tensor, up: int, down: int, layer: str) -> None:
        self._function, self._example, self._up, self._down, self._layer = function, example, up, down, layer
        self._dtypes, self._largest, self._widest_filter, self._noise = {example.dtype}, 0, 0.0, list[int]()
        self._sequences: list[int] = []  # the length of each that an RNN has had in the last call
        self._jitter = 0.0  # by how much two calls on one input differ, as when cuDNN adds in no fixed order
        self._generator, self._is_positive = np.random.default_rng(0), False  # PyTorch's noise is turned off

    def _observe(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name == "convolution":
            self._widest_filter = max(self._widest_filter, args[5][-1] * (args[1].shape[-1] - 1) / args[0].shape[-1])
        for each in torch_internals.tensors_in(result := func(*args, **kwargs)):
            self._dtypes.add(each.dtype)
            self._largest = max(self._largest, each.numel() if each.ndim > 1 and not func.is_view else 0)
            self._noise += [each.numel()] * (name in _NOISE)
        return result

    def _call(self, x: Tensor) -> Tensor:
        self._largest, self._widest_filter, self._noise, self._sequences = 0, 0.0, [], []
        with intercepting(self._observe), _Sequences(self._sequences):
            return self._function(x.clone())

    def _random(self, length: int) -> Tensor:
        """Return time steps of the example if it holds codes, and else noise."""
        x, shape = self._example, (*self._example.shape[:-1], length)
        if not (x.is_floating_point() or x.is_complex()):
            return x.gather(-1, torch.from_numpy(self._generator.integers(x.shape[-1], size=shape)).to(x.device))
        values = torch.from_numpy(self._generator.standard_normal(shape, np.float32))
        return (values.abs() + 0.01 if self._is_positive else values).to(x)

    def _wrong(self, found: Tensor, expected: Tensor) -> Tensor:
        count = min(found.shape[-1], expected.shape[-1])
        return mismatches(found[..., :count], expected[..., :count], tolerance_for(self._dtypes, found.device))

    def _changed(self, x: Tensor, y: Tensor, part: slice) -> Tensor:
        """Return for each output whether it changes with a part of the first clip. The other clips must not change."""
        changed = torch.zeros_like(y, dtype=torch.bool)
        for scale in (1e-3, 1, 30) if x.is_floating_point() else (1, 1, 1):
            other = x.clone()
            other[0, ..., part] = scale * self._random(x.shape[-1])[0, ..., part]
            changed |= ~((self._call(other) * 1.0 - y * 1.0).abs() <= 8 * self._jitter)
        if changed[1:].any():
            raise decline("mixes_clips", layer=self._layer)
        return changed.flatten(0, -2).any(0)

    def _halos(self) -> tuple[int, int, int]:
        """Return how many outputs after a cut depend on the inputs before it, and the converse.

        The third result is the number of steps on each side of the cut that it took to show that.
        """
        side = max(cdiv(self._example.shape[-1], self._down), 16)
        while True:
            y = self._call(x := self._random(2 * side * self._down))
            if y.isnan().any() and not self._is_positive:  # it may take a logarithm
                self._is_positive = True
                continue
            is_clear, is_large = self._widest_filter < 0.25, self._largest > _MAX_ELEMENTS
            noise, sequences = self._noise, self._sequences
            with contextlib.suppress(Exception):  # this may be too short for it
                self._call(x[..., : side * self._down])
            if self._sequences and self._sequences != sequences:  # random values would not show how long its memory is
                raise decline("unbounded", layer=self._layer)
            if any(map(int.__eq__, noise, self._noise)):
                raise decline("random_for_clip", layer=self._layer)
            if self._wrong(again := self._call(x), y).any():
                raise decline("changes_state", layer=self._layer)
            self._jitter = (again * 1.0 - y * 1.0).abs().max().item()
            cut, end = side * self._up, y.shape[-1]
            left = _extent(self._changed(x, y, slice(side * self._down))) - cut
            right = cut - end + _extent(self._changed(x, y, slice(side * self._down, None)).flip(0))
            if is_clear and 2 * max(left, right, cut - end // 2) < cut:
                return max(left, 0), max(right, 0), side
            if side > _MAX_REACH or (is_large and side > 128):
                raise decline("unbounded", layer=self._layer)
            side *= 2

    def _longest(self, steps: int, period: int, margin: int) -> float:
        """Return the longest input for which a repeating input gives the same repeating output as a short one does."""
        pattern, inputs, outputs = self._random(4 * period * self._down), 4 * period * self._down, 4 * period * self._up
        margin = cdiv(margin, outputs) * outputs

        def call(count: int) -> Tensor:
            return self._call(pattern.tile(cdiv(count, inputs))[..., :count])

        def differs(count: int) -> bool:
            expected = call(short + (count - short) % inputs)
            try:
                found = call(count)
            except Exception:  # it refuses a clip this long
                return True
            repeated = expected[..., margin : margin + outputs].tile((count - short) // inputs)
            expected = torch.cat([expected[..., :margin], repeated, expected[..., margin:]], -1)
            return found.shape != expected.shape or bool(self._wrong(found, expected).any())

        good = short = max(steps * self._down, 3 * (margin // outputs + 1) * inputs)
        while self._largest <= _MAX_ELEMENTS // 4 and good < _MAX_LENGTH * self._down:
            if differs(4 * good):
                return bisect.bisect(range(4 * good), False, lo=good, key=differs) - 1
            good *= 4
        return float("inf")

    def _starts_right(self, x: Tensor, y: Tensor, right: int, steps: int) -> bool:
        with contextlib.suppress(Exception):  # the input is too short for it
            found = self._call(x[..., : steps * self._down])[..., : max(steps * self._up - right, 0)]
            return not self._wrong(torch.cat([found, y[..., found.shape[-1] :]], -1), y).any()
        return False

    def _depends_on_remainder(self, x: Tensor, y: Tensor, final: int) -> bool:
        """Return whether the outputs that should be final change if the input ends in an incomplete period."""
        with contextlib.suppress(Exception):  # it refuses such an input
            return bool(self._wrong(self._call(x)[..., :final], y).float().mean() > 0.1)
        return False

    def measure(self) -> Measured:
        (left, right, side), up, down = self._halos(), self._up, self._down
        y = self._call(x := self._random((steps := 2 * side + _PERIODS[-1]) * down))
        growth, draws_noise = self._largest / len(x) / x.shape[-1], bool(self._noise)
        for period in _PERIODS:
            wrong = self._wrong(self._call(x[..., period * down :]), y[..., period * up :])
            if _extent(wrong) < side * up:
                break
        else:
            raise decline("uses_position", layer=self._layer)
        # Padding may reach further than an input does, as when a layer pads after a crop.
        left, cut = max(left, _extent(wrong)), (steps - side // 2) // period * period
        wrong = self._wrong(shorter := self._call(x[..., : cut * down]), y)
        right = max(right, cut * up - shorter.shape[-1] + _extent(wrong.flip(0)))
        if right > side * up or self._depends_on_remainder(x[..., : (cut + period) * down - 1], y, cut * up - right):
            raise decline("uses_position", layer=self._layer)
        shortest = next(n for n in range(1, steps + 1) if self._starts_right(x, y, right, n)) * down
        longest = self._longest(steps, period, max(left, right) + period * up)
        up, down = period * up, period * down
        reach = Reach((left + up - 1) * down, right * down + (down - 1) * up, up, down)
        return Measured(reach, shortest, longest, growth, draws_noise)
