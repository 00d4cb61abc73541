"""The traced graph of a vocoder. Lengths are symbolic, so one graph serves every input length."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ...kernels._common.torch_internals import weight_norm


class Length(NamedTuple):
    """A signal's length as a function of the input's: rate · frames + offset."""

    rate: int
    offset: int


class Weight(NamedTuple):
    """One of the model's own tensors. Under weight norm, `tensor` is the direction."""

    tensor: Tensor
    magnitude: Tensor | None = None
    axis: int = 0

    def value(self) -> Tensor:
        return self.tensor if self.magnitude is None else weight_norm(self.tensor, self.magnitude, self.axis)


class Convolution(NamedTuple):
    weight: Weight
    bias: Tensor | None
    stride: int
    padding: int
    dilation: int
    transposed: bool
    output_padding: int
    groups: int


class Activation(NamedTuple):
    parameters: tuple[Tensor, ...]
    log_scale: bool


class Add(NamedTuple):
    pass


class Divide(NamedTuple):
    divisor: int


class Pointwise(NamedTuple):
    function: Callable[[Tensor], Tensor]


Operation = Convolution | Activation | Add | Divide | Pointwise


class Node(NamedTuple):
    operation: Operation | None  # None for the input, which is node 0
    sources: tuple[int, ...]
    channels: int
    length: Length


Graph = list[Node]  # the last node is the output
