"""Describes a convolution that is being trained, in one or two dimensions, and what is fused after it.

An image is a tensor [B, C, H, W] or [B, C, W]. For the Triton kernels it is channels-last: C is innermost in memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layer(NamedTuple):
    """Holds the arguments of `torch.convolution`, each with one number for each axis after the channels."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    def output_shape(self, shape: Sequence[int], weight: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of the result, from those of the input and the weight.

        >>> Layer((3, 1), (2, 0), (1, 1), False, (0, 0), 1).output_shape((4, 1, 30, 2), (32, 1, 5, 1))
        (4, 32, 10, 2)
        """
        axes = zip(shape[2:], weight[2:], self.stride, self.padding, self.dilation, self.output_padding, strict=True)
        if self.transposed:
            sizes = [(n - 1) * s - 2 * p + d * (k - 1) + 1 + extra for n, k, s, p, d, extra in axes]
            return shape[0], weight[1] * self.groups, *sizes
        return shape[0], weight[0], *[(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d, _ in axes]

    def adjoint(self, shape: Sequence[int], weight: Sequence[int]) -> "Layer":
        """Return the layer that, with the same weight, maps the result's gradient to that of an input of this shape."""
        other = self._replace(transposed=not self.transposed, output_padding=(0,) * len(self.stride))
        if self.transposed:
            return other
        sizes = other.output_shape(self.output_shape(shape, weight), weight)
        return other._replace(output_padding=tuple(a - b for a, b in zip(shape[2:], sizes[2:], strict=True)))

    def in_2d(self) -> "Layer":
        if len(self.stride) == 2:
            return self
        stride, padding, dilation, transposed, extra, groups = self
        return Layer((1, *stride), (0, *padding), (1, *dilation), transposed, (0, *extra), groups)


class Scaled(NamedTuple):
    """Holds a float32 image in float16, times the power of two that puts its largest finite magnitude in [2¹⁴, 2¹⁵).

    float16 and TF32 both have 11 significant bits. So this rounds as TF32 does, down to 2⁻²⁸ of that peak. Zero is
    stored as −0, so that the sign bit gives a ReLU's derivative even where a value has underflowed.
    """

    values: Tensor
    peak: Tensor  # float32 [1]

    @property
    def shape(self) -> torch.Size:
        return self.values.shape


Operand = Tensor | Scaled


class Weight(NamedTuple):
    """Holds a weight in the type of the products, as an image of PyTorch's shape."""

    direct: Tensor
    # For a transposed product: the first two axes are swapped within each group, and the taps are reversed.
    flipped: Tensor | None = None
    is_exact: bool = False  # whether its float32 products are made of three TF32 ones, for float32's accuracy
    peak: Tensor | None = None  # if it is scaled as a Scaled is. The products then take Scaled images, and give float32


class Activation(NamedTuple):
    """Describes a leaky ReLU, which is a ReLU if its slope is 0, or else a Snake with these parameters."""

    slope: float = 0.0
    alpha: Tensor | None = None
    beta: Tensor | None = None
    log_scale: bool = False


class Epilogue(NamedTuple):
    """What follows a product y. Any part may be absent, and the images have the result's shape and type.

    The forward pass computes activation(factor · (y + bias + first + second)). The backward pass, which gives `saved`,
    computes factor · ((y + first) · activation′ + second).
    """

    bias: Tensor | None = None
    first: Tensor | None = None
    second: Tensor | None = None
    factor: float = 1.0
    activation: Activation | None = None
    keep_input: bool = False  # whether the activation's input is a result too
    saved: Tensor | None = None  # a Snake's input, or a leaky ReLU's output, which may be a Scaled's values
    sums: bool = False  # whether to sum the result over all but its channels, which gives a bias's gradient

    @property
    def has_snake(self) -> bool:
        return self.activation is not None and self.activation.alpha is not None

    @property
    def is_empty(self) -> bool:
        parts = self.bias, self.first, self.second, self.activation
        return all(part is None for part in parts) and self.factor == 1 and not self.sums


class Results(NamedTuple):
    """Holds an epilogue's results. `bias`, `alpha` and `beta` are partial sums [rows, C], to be added up."""

    y: Tensor
    kept: Tensor | None = None
    bias: Tensor | None = None
    alpha: Tensor | None = None
    beta: Tensor | None = None
    peaks: Tensor | None = None  # the largest finite magnitude in each tile of y, from a kernel with a float32 result


def in_2d(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else x[:, :, None]


def empty_image(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return an uninitialised channels-last image."""
    channels, row = shape[1], shape[1] * shape[-1]
    strides = (row, 1, channels) if len(shape) == 3 else (row * shape[2], 1, row, channels)
    return like.new_empty_strided(shape, strides, dtype=dtype)
