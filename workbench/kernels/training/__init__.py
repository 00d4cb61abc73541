"""The convolution of a model that is being trained: its result, its input's gradient and its weight's gradient.

With the Triton back end, images are channels-last, and cuDNN computes the products for which it is faster. With the
"torch" back end, which a CPU uses, they keep PyTorch's layout, in which oneDNN has a fifth of the rounding error.

Where TF32 is allowed, a float32 layer's operands are Scaled. They have TF32's accuracy in half the bytes, tensor cores
multiply them twice as fast, and Hopper's can transpose them for the weight's gradient, which it cannot do in TF32.

A filter [k, 1], as in a multi-period discriminator, is a 1-D convolution along H. Its images are "swapped": H is the
inner of the two axes in memory. In TF32, that makes cuDNN up to three times as fast.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import Kernel
from ..transpose import is_channels_last, to_channels_last
from . import reference, tiling
from .layer import Epilogue, Layer, Operand, Results, Scaled, Weight

_CONVOLVE = Kernel(__name__, reference.convolve, "convolve")
_POINTWISE = Kernel(__name__, reference.pointwise, "pointwise")
_SCALE = Kernel(__name__, reference.scale, "scale")
_WEIGHT_GRADIENT = Kernel(__name__, reference.weight_gradient, "weight_gradient")


def is_swapped(weight: Sequence[int]) -> bool:
    return len(weight) == 4 and weight[3] == 1 < weight[2]


def _swap(value: Any) -> Any:
    """Exchange H and W in an image or a Layer, or in each image of a Scaled, a Weight, an Epilogue or Results."""
    if isinstance(value, Layer):
        return Layer(*[each[::-1] if isinstance(each, tuple) else each for each in value])  # type: ignore[arg-type]
    if isinstance(value, Scaled | Weight | Epilogue | Results):
        return type(value)(*map(_swap, value))
    return value.mT if isinstance(value, Tensor) and value.ndim == 4 else value


def _dense(results: Results, backend: str) -> Results:
    """Return the results with their images channels-last, as a library's or the reference's may not be."""
    y, kept = (each if each is None else to_channels_last(each, each.dtype, False, backend) for each in results[:2])
    return results._replace(y=y, kept=kept)  # type: ignore[arg-type]


def scale(x: Tensor, peaks: Tensor | None, backend: str) -> Scaled:
    """Return a dense float32 image as an operand of TF32's accuracy. `peaks` saves a pass to find its largest value."""
    return _SCALE.run_in_graph(backend, x, peaks)


def pointwise(x: Tensor, epilogue: Epilogue, backend: str) -> Results:
    """Apply the epilogue alone."""
    if backend == "torch":
        return reference.pointwise(x, epilogue)
    if not is_channels_last(x):
        return _swap(pointwise(x.mT, _swap(epilogue), backend))
    return _dense(_POINTWISE.run_in_graph(backend, x, epilogue), backend)


def convolve(x: Operand, weight: Weight, layer: Layer, epilogue: Epilogue, backend: str) -> Results:
    """Return the convolution of x with its epilogue. With the layer's adjoint, that is the gradient of its input."""
    if backend == "torch":
        return reference.convolve(x, weight, layer, epilogue)
    if is_swapped(weight.direct.shape):
        return _swap(convolve(_swap(x), _swap(weight), _swap(layer), _swap(epilogue), backend))
    has_matrix, shape = weight.flipped is not None or not layer.transposed, weight.direct.shape
    if isinstance(x, Scaled) or (has_matrix and tiling.owns_product(shape, layer, x.device, x.dtype, weight.is_exact)):
        return _dense(_CONVOLVE.run_in_graph(backend, x, weight, layer, epilogue), backend)
    results = _dense(Results(reference.product(x, weight.direct, layer)), backend)
    return results if epilogue.is_empty else pointwise(results.y, epilogue, backend)


def weight_gradient(x: Operand, grad: Operand, weight: Weight, layer: Layer, backend: str) -> Tensor:
    """Return the gradient of the layer's weight, laid out as that is."""
    if backend == "torch":
        return reference.weight_gradient(x, grad, weight, layer)
    if is_swapped(shape := weight.direct.shape):
        return weight_gradient(_swap(x), _swap(grad), _swap(weight), _swap(layer), backend).mT
    if layer.transposed:  # it is the adjoint of an ordinary layer with the same weight
        x, grad, layer = grad, x, layer.adjoint(x.shape, shape)
    is_ours = isinstance(x, Scaled) or tiling.owns_weight_gradient(shape, layer, x.device, x.dtype, weight.is_exact)
    found = _WEIGHT_GRADIENT.run_in_graph(backend if is_ours else "torch", x, grad, weight, layer)
    return to_channels_last(found, found.dtype, False, backend)
