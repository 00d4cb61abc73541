"""What the nodes of a fused graph call.

The fusion pass has seen one example of each shape. So every step checks the shapes that it relies on, and raises
Mismatch before a kernel could read past a tensor's end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels import instance_norm
from ...kernels._common import torch_internals
from ...kernels._common.layout import channels_last
from ...kernels._common.validation import Config, dense_and_aligned
from ...kernels.conv import op
from ...kernels.conv.weights import Geometry, PackedWeight
from ...kernels.snake import channels_last as snake
from ...runtime import Unsupported
from .._common.class_swap import original_class
from .graph import Mismatch, expect, is_plain

KERNELS = ("convolution", "pointwise", "alias-free Snake", "instance norm")  # the names of their nodes

# Operations that we do not know


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def structure(parts: list[Any]) -> list[object]:
    """What a graph assumes about the parts of a result: the values of flags, and the kind of everything else."""
    return [
        "Tensor"
        if isinstance(part, Tensor)
        else part
        if is_plain(part) and not is_number(part)
        else type(part).__name__
        for part in parts
    ]


def flatten(result: Any, expected: list[object]) -> list[Any]:
    parts = torch_internals.flatten(result)[0]
    expect(structure(parts), expected)
    return parts


def on_a_copy(in_place: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    in_place(x := x.clone(), *args, **kwargs)
    return x


def call_submodule(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The trace gave it zeros, so only now can we see a write that depends on the values."""
    tensors = [tensor for tensor in torch_internals.tensors_in((args, kwargs)) if not tensor.is_inference()]
    versions = list(map(torch_internals.version_of, tensors))
    own_call = original_class(module).__call__ is not nn.Module.__call__  # then that part has been recorded
    result = nn.Module.__call__(module, *args, **kwargs) if own_call else module(*args, **kwargs)
    if versions != list(map(torch_internals.version_of, tensors)):
        raise Unsupported(f"a {type(module).__name__} modifies its argument in place; have it work on a copy")
    return result


def call_submodule_in_modes(module: nn.Module, modes: tuple[bool, bool], /, *args: Any, **kwargs: Any) -> Any:
    """For one that asks whether inference mode or gradients are on. The engine turns both off."""
    with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]):
        return call_submodule(module, *args, **kwargs)


def call_with_one_argument(module: Callable[[Tensor], Tensor], x: Tensor, **_: object) -> Tensor:
    return module(x)


# Layouts


def as_signal(x: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    if x.ndim != 3 or x.shape[1] != channels or not x.numel() or x.shape[2] > op.MAX_LENGTH:
        raise Mismatch
    return channels_last(x.to(dtype))


def as_stock(x: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
    """The layout that the stock model has here. `view` needs it, and so does seeded noise like `randn_like(x)`."""
    return channels_last(x.to(dtype)) if transposed else x.to(dtype).contiguous()


def as_vector(value: Tensor, channels: int, axis: int = 1) -> Tensor:
    """Of a tensor that broadcasts over a signal's time, or with `axis=2` over its channels: float32 [B or 1, size]."""
    shape = (1,) * (3 - value.ndim) + tuple(value.shape)
    if len(shape) != 3 or shape[3 - axis] != 1 or (axis == 1 and shape[1] not in (1, channels)):
        raise Mismatch
    rows = value.reshape(shape[0], -1).float()
    return dense_and_aligned(rows.expand(-1, channels) if axis == 1 else rows)


def channel_vector(value: Tensor, channels: int) -> Tensor:
    """Of a bias or a norm's weight, [C]."""
    expect(value.shape, (channels,))
    return dense_and_aligned(value.float())[None]


def filled_vector(value: float, channels: int, device: torch.device) -> Tensor:
    return torch.full((1, channels), value, dtype=torch.float32, device=device)


def pack(weight: Tensor, shape: tuple[int, ...], geometry: Geometry, dtype: torch.dtype, backend: str) -> PackedWeight:
    expect(weight.shape, shape)
    return op.pack(weight, geometry, dtype, backend)


def for_rounded_input(weight: PackedWeight) -> PackedWeight:
    return weight._replace(rounded_input=True)


# Lengths


class Window(NamedTuple):
    """Which outputs a convolution computes. A zero padding before it and a crop after it are part of it."""

    geometry: Geometry
    width: int
    left: int
    right: int
    output_padding: int
    crop: slice | None = None

    def locate(self, length: int) -> tuple[int, int, int]:
        """The zeros before the input, the first output, and the number of outputs."""
        total = self.geometry.output_length(length, self.width, self.left + self.right, self.output_padding)
        start, stop, _ = self.crop.indices(max(total, 0)) if self.crop else (0, total, 1)
        if not 0 < stop - start <= op.MAX_LENGTH or self.left < 0 or self.right < 0:
            raise Mismatch
        return (0, self.left + start, stop - start) if self.geometry.transposed else (self.left, start, stop - start)


def sizes(x: Tensor, channels: int) -> tuple[int, ...]:
    expect((x.ndim, x.shape[1:2]), (3, (channels,)))
    return tuple(x.shape)


def convolved_length(length: int, window: Window) -> int:
    return window.locate(length)[2]


def padded_length(length: int, left: int, right: int) -> int:
    return length + left + right


def cropped_length(length: int, crop: slice) -> int:
    return len(range(length)[crop])


# Kernels


def _check(epilogue: op.Epilogue, shape: tuple[int, ...]) -> None:
    for residual in epilogue.residuals:
        expect(residual.shape, shape)
    for vector in (epilogue.bias, epilogue.scale, epilogue.shift, epilogue.gate):
        if vector is not None and vector.shape[0] not in (1, shape[0]):
            raise Mismatch
    if epilogue.alpha is not None and epilogue.gain is not None:
        expect((epilogue.alpha.shape[0], epilogue.gain.shape[0]), (1, 1))
    if epilogue.gate is not None:
        expect(epilogue.gate.shape[1], shape[2])


def convolve(
    x: Tensor,
    weight: PackedWeight,
    window: Window,
    epilogue: op.Epilogue,
    backend: str,
    config: Config,
    lengths: Tensor | None = None,
) -> Any:
    epilogue = epilogue if lengths is None else epilogue._replace(lengths=lengths)
    left, start, length = window.locate(x.shape[2])
    _check(epilogue, (x.shape[0], weight.out_channels, length))
    outputs = op.convolve(x, weight, left, start, length, epilogue, backend, config)
    return outputs if epilogue.keep_input else outputs[0]


def pointwise(x: Tensor, epilogue: op.Epilogue, backend: str, lengths: Tensor | None = None) -> Any:
    epilogue = epilogue if lengths is None else epilogue._replace(lengths=lengths)
    _check(epilogue, x.shape)
    outputs = op.pointwise(x, epilogue, backend)
    return outputs if epilogue.keep_input else outputs[0]


def alias_free_snake(x: Tensor, parameters: list[Tensor], log_scale: bool, backend: str, **options: Any) -> Tensor:
    return snake.alias_free_snake(x, tuple(map(Tensor.contiguous, parameters)), log_scale, backend, **options)


def norm_statistics(x: Tensor, epsilon: float, backend: str, **options: Any) -> tuple[Tensor, Tensor]:
    if x.shape[2] < 2:  # PyTorch refuses it
        raise Mismatch
    return instance_norm.statistics(x, epsilon, backend, **options)


def pad(x: Tensor, left: int, right: int, mode: str) -> Tensor:
    return F.pad(x.mT, (0, 0, left, right), mode).mT


def crop(x: Tensor, window: slice) -> Tensor:
    return x[..., window]
