"""The convolution and its epilogue on channels-last signals, with no argument checks and no autograd.

A signal has PyTorch's shape, [B, C, T], and lies in memory as [B, T, C].
"""

import bisect
import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import runtime
from .. import load_backend, tuned
from .._common import cdiv
from .._common.layout import channels_last, empty_channels_last, zero_past_end
from .._common.validation import Config, powers_of_two
from . import reference
from .tiling import SIZE_LIMITS, SIZES
from .weights import Geometry, PackedWeight

CONFIG_SPACE = {
    "block_t": powers_of_two(64, 256),  # Triton: rows of the product per program, which are time steps
    "block_n": (32, 64, 96, 128, 192, 256),  # Triton: output channels per program
    "block_k": powers_of_two(16, 128),  # Triton: taps × input channels per step of the loop
    "warps": powers_of_two(4, 8),
    "stages": (2, 3, 4, 6),  # Triton: steps of the loop whose loads are in flight at once
    "tile": powers_of_two(32, 4096),  # Numba: rows of the product per pass over the weight
}
DEFAULT_TILE = 128
MAX_RESIDUALS = 2
MAX_NORM_CHANNELS = 2048  # a tile that holds a layer norm has this many values
_SHORT_CLIP = 64  # time steps, which are the fewest in a tile of the Triton kernel
_MANY_CLIPS = 8  # with fewer, the tiles that joining them saves do not repay a copy of the result
MAX_LENGTH = 2**31 - 2**20  # the Triton kernel counts time in 32 bits


class Hidden(NamedTuple):
    """The middle of a residual unit: a bias and an activation, as in an Epilogue, and then a 1 × 1 convolution."""

    epilogue: "Epilogue"
    weight: PackedWeight


class Epilogue(NamedTuple):
    """What follows a convolution: activation(factor · (((y + bias) · scale + shift) · gate + Σ residuals)).

    Any part may be absent. Vectors are float32, dense and aligned. `bias`, `scale` and `shift` are [B or 1, C], and
    `alpha` and `gain` are [1, C].
    """

    bias: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    alpha: Tensor | None = None  # Snake is y + gain · sin²(αy)
    gain: Tensor | None = None
    gate: Tensor | None = None  # [B or 1, T]. Only `pointwise` takes it
    residuals: tuple[Tensor, ...] = ()  # signals of the output's shape and dtype
    factor: float = 1.0
    activation: str | None = None
    slope: float = 0.0  # the negative slope of a leaky ReLU
    keep_input: bool = False  # whether the activation's input is stored too, for a later residual
    # Only the Triton kernel supports the next four fields.
    lengths: Tensor | None = None  # int32 [B, 2]: each clip's input length and output length in a padded batch
    to_tf32: bool = False  # whether to round the result to TF32 for the next convolution
    hidden: Hidden | None = None  # it comes before all the other parts
    norm_epsilon: float | None = None  # if set, a layer norm comes before the scale. No dense convolution takes it

    @property
    def vectors(self) -> tuple[Tensor | None, ...]:
        return self[:6]


def output_channels(weight: PackedWeight, epilogue: Epilogue) -> int:
    return (epilogue.hidden.weight if epilogue.hidden else weight).out_channels


@functools.cache
def _card(device: torch.device) -> Any:
    return load_backend(__package__, "triton").card_of(device)


def size_of(outputs: int, device: torch.device) -> str:
    """Return which of `tiling.SIZES` a convolution with this many output values has. A CPU counts as 16 processors."""
    share = outputs / (_card(device).multiprocessors if device.type == "cuda" else 16)
    return SIZES[bisect.bisect(SIZE_LIMITS, share)]


def layer_key(weight: PackedWeight, epilogue: Epilogue, dtype: torch.dtype, size: str) -> str:
    """Return the name under which a layer's tuned config is stored. Layers with one name run equally fast."""
    kind = "3xTF32" if weight.remainders else "TF32" if weight.tf32 else str(dtype).removeprefix("torch.")
    channels = f"{weight.in_channels} to {weight.phases} x {weight.out_channels}"
    channels += f" to {epilogue.hidden.weight.out_channels}" if epilogue.hidden else ""
    return f"conv1d {kind}, {channels} channels, {weight.taps} taps, step {weight.step}, {size}"


def _outputs(like: Tensor, shape: tuple[int, ...], epilogue: Epilogue) -> tuple[Tensor, Tensor]:
    y = empty_channels_last(shape, like)
    return y, empty_channels_last(shape, like) if epilogue.keep_input else y


def pack(
    weight: Tensor, geometry: Geometry, dtype: torch.dtype, backend: str, is_linear: bool = False,
    rows: int | None = None,
) -> PackedWeight:  # fmt: skip
    """Return the weight rounded to `dtype`, in the layout that the back end reads. It serves every length.

    On a GPU, a linear layer has another default precision than a convolution. If the weight is for one call only,
    `rows` is the number of rows in that call's product, and a CPU then skips packing that they would not repay.
    """
    options = {"is_linear": is_linear} if backend == "triton" else {"rows": rows}
    return load_backend(__package__, backend).pack(weight.to(dtype), geometry, **options)


def _joins_clips(x: Tensor, weight: PackedWeight, left: int, crop: int, length: int, epilogue: Epilogue) -> bool:
    """Return whether a batch of short clips can be one long signal, in which they fill the kernel's tiles together.

    No output may read beyond its own clip. Winograd's transform would, so a CPU joins only for a filter of one tap.
    """
    rows, steps = cdiv(crop + length, weight.phases), x.shape[2]
    is_inside = left <= 0 and (rows - 1) * weight.step + (weight.taps - 1) * weight.dilation - left < steps
    if (
        len(x) == 1
        or steps >= _SHORT_CLIP
        or not is_inside
        or weight.depthwise
        or weight.interleave > 1
        or steps % weight.step
    ):
        return False
    has_gaps, is_shared = (
        steps // weight.step * weight.phases != length,
        all(v is None or len(v) == 1 for v in epilogue.vectors),
    )
    return (
        is_shared
        and epilogue.lengths is None
        and not (has_gaps and (epilogue.residuals or x.is_cpu or len(x) < _MANY_CLIPS))
    )


def _as_one_clip(x: Tensor) -> Tensor:
    return x.mT.view(1, -1, x.shape[1]).mT


def convolve(
    x: Tensor, weight: PackedWeight, left: int, start: int, length: int, epilogue: Epilogue, backend: str,
    config: Config, *, fall_back: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Convolve x [B, C, T], with `left` zeros before it and as many as needed after it, and apply the epilogue.

    Return outputs `start` to `start + length`, and the activation's input if that is kept (or else the outputs again).
    If the kernel fails, PyTorch computes the product; with `fall_back=False`, the KernelError is raised instead.
    """
    skipped, crop = divmod(start, weight.phases * weight.interleave)
    if _joins_clips(x, weight, left + weight.left - skipped * weight.step, crop, length, epilogue):
        joined, total = epilogue._replace(residuals=tuple(map(_as_one_clip, epilogue.residuals))), x[:, 0].numel()
        y, kept = convolve(
            _as_one_clip(x),
            weight,
            left,
            start,
            total // weight.step * weight.phases,
            joined,
            backend,
            config,
            fall_back=fall_back,
        )
        parts = [
            channels_last(each.mT.view(len(x), -1, y.shape[1])[:, :length].mT)
            for each in (y, kept)[: 1 + epilogue.keep_input]
        ]
        return parts[0], parts[-1]
    outputs = _outputs(x, (x.shape[0], output_channels(weight, epilogue), length), epilogue)
    if spare := weight.in_channels - x.shape[1]:  # the weight has more channels, so that loads are aligned
        x = F.pad(x.mT, (0, spare)).mT
    left += weight.left - skipped * weight.step
    if stored := tuned.configs_of(x.device):
        config = {
            **stored.get(layer_key(weight, epilogue, x.dtype, size_of(outputs[0].numel(), x.device)), {}),
            **config,
        }
    try:
        load_backend(__package__, backend).convolve(x, weight, left, crop, epilogue, *outputs, config)
    except runtime.KernelError as error:
        if not fall_back:
            raise
        runtime.warn_kernel_fallback(error)
        product = reference.product(zero_past_end(x, epilogue.lengths), weight, left, crop, length)
        if hidden := epilogue.hidden:
            product = reference.product(pointwise(product, hidden.epilogue, backend)[0], hidden.weight, 0, 0, length)
        return pointwise(product, epilogue._replace(lengths=None, hidden=None), backend)
    return outputs


def pointwise(x: Tensor, epilogue: Epilogue, backend: str) -> tuple[Tensor, Tensor]:
    """Apply the epilogue alone to x [B, C, T], and return the same pair as `convolve`."""
    outputs = _outputs(x, x.shape, epilogue)
    try:
        load_backend(__package__, backend).pointwise(x, epilogue, *outputs)
    except runtime.KernelError as error:
        runtime.warn_kernel_fallback(error)
        reference.pointwise(x, epilogue, *outputs)
    return outputs
