"""The functions that a training graph calls, besides the kernels of `kernels/training` and `kernels/weight_norm`.

With the Triton back end an image is channels-last, and with "torch" it stays as it is. Like `graph/ops.py`, these check
the shapes that a kernel relies on.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import runtime
from ...kernels import training, transpose, weight_norm
from ...kernels._common import torch_internals
from ...kernels._common.tables import Indirect
from ...kernels.snake import backward as snake_backward
from ...kernels.snake import channels_last
from ...kernels.snake import op as snake_op
from ...kernels.snake.variant import Variant
from ...kernels.training.layer import Epilogue, Layer, Operand, Results, Weight
from ...kernels.weight_norm.jobs import SpectralNorm
from ...reasons import decline
from ..ir import GuardFailure, expect

PEAKS = Results._fields.index("peaks")
_MAX_ELEMENTS = 1 << 29  # in an image, for the kernels' 32-bit offsets


def snake(x: Tensor, dtype: torch.dtype, parameters: list[Tensor], variant: Variant) -> Tensor:
    """Compute a verified Snake module in PyTorch's layout. Autograd sees it, if gradients are on."""
    return snake_op.call(x, tuple(parameters), variant, dtype, None, {})


def snake_gradients(grad: Tensor, x: Tensor, parameters: list[Tensor], variant: Variant) -> Results:
    dx, sums = snake_backward.gradients(
        grad, x, snake_op.kernel_parameters(parameters, x.device, variant.ratio), variant, None, {}
    )
    return Results(dx, None, None, *sums[:, None])


def _check_size(shape: Sequence[int], backend: str) -> None:
    if min(shape) < 1:
        raise GuardFailure
    if backend == "triton" and math.prod(shape) > _MAX_ELEMENTS:
        raise decline("huge_signal")


def as_image(x: Tensor | Indirect, form: tuple[int, int, torch.dtype, bool], backend: str) -> Tensor:
    """Return x as the kernels take it. `form` has its number of axes, its channels, a type, and if it is swapped."""
    expect((len(x.shape), x.shape[1:2]), (form[0], form[1:2]))
    _check_size(x.shape, backend)
    if backend == "torch" and isinstance(x, Tensor):
        return x.to(form[2])
    return transpose.to_channels_last(x, *form[2:], backend)


def as_stock(x: Tensor, dtype: torch.dtype, transposed: bool, backend: str) -> Tensor:
    """Return an image in the stock model's layout and type."""
    if transposed:
        return x.to(dtype).mT.contiguous().mT
    if backend == "torch" or x.is_contiguous():
        return x.to(dtype).contiguous().view(-1).view(x.shape)  # an axis of size 1 gets its usual stride too
    return transpose.to_contiguous(x, dtype, backend)  # type: ignore[return-value]


def as_contiguous(x: Tensor, backend: str) -> Tensor:
    is_image = x.ndim in (3, 4) and x.dtype in runtime.KERNEL_TYPES and transpose.is_channels_last(x)
    return as_stock(x, x.dtype, False, backend) if is_image and not x.data_ptr() % 16 else x.contiguous()


def export(x: Tensor, dtype: torch.dtype, slots: Tensor | None, index: int, backend: str) -> Tensor | Indirect:
    """Return an image as one of the model's results. A CUDA graph writes it to the address in `slots[index]`."""
    if slots is None:
        return as_stock(x, dtype, False, backend)
    return transpose.to_contiguous(x, dtype, backend, slots[index : index + 1])


def pad(x: Tensor, left: int, right: int, mode: str) -> Tensor:
    """Pad a signal's time axis. PyTorch's own call would not leave its result and its gradient channels-last."""
    return F.pad(x.mT, (0, 0, left, right), mode).mT


def crop(x: Tensor, window: slice) -> Tensor:
    """Return x[..., window], with a gradient that is channels-last."""
    return x.mT[:, window].mT


def output_size(shape: Sequence[int], layer: Layer, weight: Sequence[int], axis: int) -> int:
    return layer.output_shape(shape, weight)[axis]


def _checked(epilogue: Epilogue, shape: Sequence[int], backend: str) -> Epilogue:
    _check_size(shape, backend)
    for image in (epilogue.first, epilogue.second):
        if image is not None:
            expect(image.shape, shape)
    vectors = [each for each in (epilogue.bias, *(epilogue.activation or ())) if isinstance(each, Tensor)]
    if not all(each.is_contiguous() and each.numel() == shape[1] for each in vectors):
        raise GuardFailure
    return epilogue


def convolve(x: Operand, weight: Weight, layer: Layer, epilogue: Epilogue, backend: str) -> Results:
    shape = layer.output_shape(x.shape, weight.direct.shape)
    return training.convolve(x, weight, layer, _checked(epilogue, shape, backend), backend)


def input_gradient(
    grad: Operand, weight: Weight, layer: Layer, shape: Sequence[int], epilogue: Epilogue, backend: str
) -> Results:
    return training.convolve(grad, weight, layer.adjoint(shape, weight.direct.shape), epilogue, backend)


def pointwise(x: Tensor, epilogue: Epilogue, backend: str) -> Results:
    return training.pointwise(x, _checked(epilogue, x.shape, backend), backend)


def alias_free_snake(x: Tensor, parameters: list[Tensor], variant: Variant, backend: str) -> Tensor:
    return channels_last.alias_free_snake(x, tuple(map(Tensor.contiguous, parameters)), variant, backend)


def alias_free_gradients(
    grad: Tensor, x: Tensor, other: Tensor | None, parameters: list[Tensor], variant: Variant, backend: str
) -> Results:
    dx, *sums = channels_last.gradients(grad, x, other, tuple(map(Tensor.contiguous, parameters)), variant, backend)
    return Results(dx, None, *sums)


def normalised(jobs: list[SpectralNorm], index: int) -> Tensor:
    return jobs[index].normalised


def spectral_gradients(jobs: list[SpectralNorm], indices: list[int], grads: list[Tensor], backend: str) -> list[Tensor]:
    return weight_norm.spectral_gradients([jobs[index] for index in indices], grads, backend)


def store_singular_vectors(batches: list[list[SpectralNorm]], vectors: list[tuple[Tensor, Tensor, int, int]]) -> None:
    """Write to each layer's u and v, from the job at a batch and an index. It comes last, when no guard can fail."""
    jobs = [batches[batch][index] for _, _, batch, index in vectors]
    sources = [each for job in jobs for each in (job.u, job.v)]
    torch_internals.foreach_copy([each for u, v, _, _ in vectors for each in (u, v)], sources)
