"""The functions that the nodes of a graph call, besides PyTorch's own.

The passes have seen one example of each shape. So every function checks the shapes that it relies on, and raises
GuardFailure before a kernel could read past a tensor's end. A signal is a tensor [batch, channels, time].
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels import instance_norm, load_backend
from ..kernels._common import cdiv, torch_internals
from ..kernels._common.layout import channels_last, zero_past_end
from ..kernels._common.validation import Config, dense_and_aligned
from ..kernels.conv import op
from ..kernels.conv.weights import Geometry, PackedWeight
from ..kernels.snake import channels_last as snake
from ..kernels.snake.variant import Variant
from ..reasons import decline
from .ir import GuardFailure, Node, expect, identities, is_plain, map_leaves, meta, nodes_in, tensors_in, versions_of
from .module_state import original_class

# The model's own code


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def structure(parts: list[Any]) -> list[object]:
    """Return what a graph assumes about each part of a result: a flag's or string's value, or else only its type."""

    def assumed(part: Any) -> object:
        if isinstance(part, Tensor):
            return "Tensor"
        return part if is_plain(part) and not is_number(part) else type(part).__name__

    return list(map(assumed, parts))


def flatten(result: Any, expected: list[object]) -> list[Any]:
    """Return the parts of a container, which must have the `structure` that it had when it was traced."""
    parts = torch_internals.flatten(result)[0]
    expect(structure(parts), expected)
    return parts


def reading(name: str) -> Callable[[Tensor], Any]:
    """Return a function that reads a property of a tensor. fx could not print the property's own `__get__`."""

    def read(x: Tensor) -> Any:
        return getattr(x, name)

    return read


def out_of_place(in_place: Callable[..., Any]) -> Callable[..., Tensor]:
    """Return a function that applies an in-place operation to a copy of its first argument."""

    def on_a_copy(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        in_place(x := x.clone(), *args, **kwargs)
        return x

    return on_a_copy


def call_submodule(module: nn.Module, args: Any, kwargs: Any, modes: tuple[bool, bool] | None) -> Any:
    """Call a submodule that was not recorded. Decline if it writes to an argument, as it may for only some values.

    The engine turns inference mode and gradients off. If the module reads those settings, `modes` restores them.
    """
    if modes:
        with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]):
            return call_submodule(module, args, kwargs, None)
    args, kwargs = map_leaves(lambda leaf: leaf, (args, kwargs))  # copy the lists, which every call would share
    tensors = tensors_in((args, kwargs))
    versions, given = versions_of(tensors), identities((args, kwargs))
    own_call = original_class(module).__call__ is not nn.Module.__call__  # if so, the graph already holds its code
    result = nn.Module.__call__(module, *args, **kwargs) if own_call else module(*args, **kwargs)
    if versions != versions_of(tensors) or given != identities((args, kwargs)):
        raise decline("submodule_writes", type(module).__name__)
    return result


def call_activation(x: Tensor, module: nn.Module, parameters: list[Tensor], variant: Variant) -> Tensor:
    """Call a verified Snake module. The last two arguments are for the fusion pass, which replaces this node."""
    return module(x)


# Noise

# Maps each noise function to the in-place fill that draws the same numbers.
NOISE = {"randn": Tensor.normal_, "randn_like": Tensor.normal_, "rand": Tensor.uniform_, "rand_like": Tensor.uniform_}


class NoiseBuffers:
    """Holds the noise that a CUDA graph reads, as our graphs have no random ops. Refill it before each replay."""

    def __init__(self) -> None:
        self._draws: list[tuple[Tensor, Any]] = []  # each buffer, and the function that fills it
        self._next = 0

    def like(self) -> "NoiseBuffers":
        """Return other buffers for the same draws."""
        other = NoiseBuffers()
        other._draws = [(torch.empty_like(buffer), fill) for buffer, fill in self._draws]
        return other

    def refill(self, part_of: Callable[[int, Tensor], Tensor] = lambda index, buffer: buffer) -> None:
        """Draw new noise. If the buffers are padded, `part_of` gives the view that the stock model would draw."""
        for index, (buffer, fill) in enumerate(self._draws):
            if (part := part_of(index, buffer)) is buffer or part.is_contiguous():
                fill(part)
            else:
                part.copy_(fill(torch.empty_like(part)))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Make the draws in the block return the buffers, in order. The first such block creates them."""
        self._next, token = 0, _noise.set(self)
        try:
            yield
        finally:
            _noise.reset(token)

    def draw(self, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        if self._next == len(self._draws):
            with torch.inference_mode(False):  # or a later call outside inference mode could not write to it
                self._draws.append((function(*args, **kwargs), NOISE[function.__name__]))
        self._next += 1
        return self._draws[self._next - 1][0]


_noise: ContextVar[NoiseBuffers | None] = ContextVar("noise", default=None)


def drawing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap one of the functions in NOISE as a node's target, so that it draws from the NoiseBuffers in use, if any."""

    def draw(*args: Any, **kwargs: Any) -> Tensor:
        noise = _noise.get()
        return function(*args, **kwargs) if noise is None else noise.draw(function, *args, **kwargs)

    return draw


# Layouts


def identity(x: Tensor) -> Tensor:
    """Stand for an operation that changes at most the layout, such as `contiguous`. The layout pass removes it."""
    return x


def as_signal(x: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    """Return x as our kernels take it: dense and channels-last."""
    if x.ndim != 3 or x.shape[1] != channels or not x.numel() or x.shape[2] > op.MAX_LENGTH:
        raise GuardFailure
    return channels_last(x.to(dtype))


def as_stock(x: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
    """Return x in the stock model's layout. `view` needs that, and so does seeded noise like `randn_like(x)`."""
    return channels_last(x.to(dtype)) if transposed else x.to(dtype).contiguous()


def as_vector(value: Tensor, channels: int, axis: int = 1) -> Tensor:
    """Return a tensor with one value for each channel, or with `axis=2` for each time step, as float32 [B or 1, n]."""
    shape = (1,) * (3 - value.ndim) + tuple(value.shape)
    if len(shape) != 3 or shape[3 - axis] != 1 or (axis == 1 and shape[1] not in (1, channels)):
        raise GuardFailure
    rows = value.reshape(shape[0], -1).float()
    return dense_and_aligned(rows.expand(-1, channels) if axis == 1 else rows)


def channel_vector(value: Tensor, channels: int) -> Tensor:
    """Return a bias or a norm's weight [C] as float32 [1, C]."""
    expect(value.shape, (channels,))
    return dense_and_aligned(value.float())[None]


def filled_vector(value: float, channels: int, device: torch.device) -> Tensor:
    return torch.full((1, channels), value, dtype=torch.float32, device=device)


def pack(
    weight: Tensor,
    shape: tuple[int, ...],
    geometry: Geometry,
    dtype: torch.dtype,
    backend: str,
    is_linear: bool = False,
) -> PackedWeight:
    expect(weight.shape, shape)
    return op.pack(weight, geometry, dtype, backend, is_linear)


def for_rounded_input(weight: PackedWeight) -> PackedWeight:
    return weight._replace(rounded_input=True)


# Lengths


class Window(NamedTuple):
    """Says which outputs a convolution computes, including any zero padding before it and any crop after it."""

    geometry: Geometry
    width: int
    left: int
    right: int
    output_padding: int
    crop: slice | None = None

    def locate(self, length: int) -> tuple[int, int, int]:
        """Return the number of zeros before an input of this length, the first output, and the number of outputs."""
        total = self.geometry.output_length(length, self.width, self.left + self.right, self.output_padding)
        start, stop, _ = self.crop.indices(max(total, 0)) if self.crop else (0, total, 1)
        if not 0 < stop - start <= op.MAX_LENGTH or self.left < 0 or self.right < 0:
            raise GuardFailure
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
    """Raise GuardFailure unless the epilogue's operands fit a result of this shape."""
    for residual in epilogue.residuals:
        expect(residual.shape, shape)
    for vector in (epilogue.bias, epilogue.scale, epilogue.shift, epilogue.gate):
        if vector is not None and vector.shape[0] not in (1, shape[0]):
            raise GuardFailure
    if epilogue.alpha is not None and epilogue.gain is not None:
        expect((epilogue.alpha.shape[0], epilogue.gain.shape[0]), (1, 1))
    if epilogue.gate is not None:
        expect(epilogue.gate.shape[1], shape[2])
    if epilogue.hidden:
        _check(epilogue.hidden.epilogue, shape)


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
    _check(epilogue, (x.shape[0], op.output_channels(weight, epilogue), length))
    outputs = op.convolve(x, weight, left, start, length, epilogue, backend, config)
    return outputs if epilogue.keep_input else outputs[0]


def pointwise(x: Tensor, epilogue: op.Epilogue, backend: str, lengths: Tensor | None = None) -> Any:
    epilogue = epilogue if lengths is None else epilogue._replace(lengths=lengths)
    _check(epilogue, x.shape)
    outputs = op.pointwise(x, epilogue, backend)
    return outputs if epilogue.keep_input else outputs[0]


def alias_free_snake(x: Tensor, parameters: list[Tensor], variant: Variant, backend: str, **options: Any) -> Tensor:
    return snake.alias_free_snake(x, tuple(map(Tensor.contiguous, parameters)), variant, backend, **options)


def norm_statistics(x: Tensor, epsilon: float, backend: str, **options: Any) -> tuple[Tensor, Tensor]:
    if x.shape[2] < 2:  # PyTorch refuses it
        raise GuardFailure
    return instance_norm.statistics(x, epsilon, backend, **options)


# PyTorch's operations on channels-last signals. Those that take `lengths` can mask a signal's padding, as kernels do.


def pad(x: Tensor, left: int, right: int, mode: str, lengths: Tensor | None = None) -> Tensor:
    if lengths is None:
        return F.pad(x.mT, (0, 0, left, right), mode).mT
    time, last = torch.arange(-left, x.shape[2] + right, device=x.device), lengths[:, :1] - 1
    source = (last - (last - time.abs()).abs() if mode == "reflect" else time.minimum(last)).clamp(min=0)
    rows = x.mT.gather(1, source[..., None].expand(len(x), -1, x.shape[1]))
    return (rows.where((source == time)[..., None], 0) if mode == "constant" else rows).mT


def crop(x: Tensor, window: slice) -> Tensor:
    return x[..., window]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear layer to each time step. Its weight is [N, C, 1], as for the convolution that replaces it."""
    return F.linear(x.mT, weight[..., 0], bias).mT


def layer_norm(x: Tensor, *settings: Any) -> Tensor:
    return F.layer_norm(x.mT, *settings).mT


def summed_frames(frames: Tensor, hop: int) -> Tensor:
    """Add up frames [B, count, size] that are `hop` samples apart, and drop half a frame at each end."""
    (batch, count, size), overlap = frames.shape, cdiv(frames.shape[2], hop)
    blocks = F.pad(frames, (0, overlap * hop - size, overlap - 1, overlap - 1)).view(batch, -1, overlap, hop).flip(2)
    samples = blocks.unfold(1, overlap, 1).diagonal(0, 2, 4).sum(-1).view(batch, -1)
    return samples[:, size // 2 : size // 2 + (count - 1) * hop + size % 2]


def overlap_add(frames: Tensor, window: Tensor, hop: int, lengths: Tensor | None = None) -> Tensor:
    """Finish an inverse STFT, from its windowed frames [B, n_fft, count]."""
    if frames.shape[2] < 2:
        raise GuardFailure
    both = torch.cat([frames, window.square()[:, None].expand_as(frames[:1])])
    sums = summed_frames(zero_past_end(both, None if lengths is None else lengths[:1]).mT, hop)
    return sums[:-1] / sums[-1]


KERNELS = (convolve, pointwise, alias_free_snake, norm_statistics)
MASKED = (*KERNELS, pad, overlap_add)  # these take `lengths`
COMPOSITES = (call_submodule, pad, overlap_add)  # each may launch several of PyTorch's kernels
EPILOGUE_AT: dict[object, int] = {convolve: 3, pointwise: 1}  # the index of the epilogue in each kernel's arguments


def epilogue_of(node: Node) -> op.Epilogue:
    return node.args[EPILOGUE_AT[node.target]] if node.target in EPILOGUE_AT else op.Epilogue()


def precompile(convolutions: list[Node], value_of: Callable[[Node], Any]) -> None:
    """Compile the Triton kernels of these nodes at once. `value_of` gives a packed weight, if it is prepared."""
    layers = []
    for node in convolutions:
        weight, hidden = node.args[1], (epilogue := node.args[3]).hidden
        if all(meta(each).static for each in nodes_in([weight, hidden and hidden.weight])):
            epilogue = epilogue._replace(hidden=hidden and hidden._replace(weight=value_of(hidden.weight)))
            layers.append(
                (value_of(weight).matrix.new_empty(0, dtype=meta(node).signal_dtype), value_of(weight), epilogue)
            )
    if layers:
        load_backend(op.__package__, "triton").precompile(layers, convolutions[0].args[5])


def is_noise(node: Node) -> bool:
    """Return whether the node is a random draw that a CUDA graph can read from a buffer."""
    return meta(node).random and not meta(node).needs_host


def is_kernel(node: Node) -> bool:
    return node.target in KERNELS or meta(node).is_kernel


def unpacks_kernel(node: Node) -> bool:
    return node.target is operator.getitem and node.args[0].target in KERNELS


def timed_operands(node: Node) -> list[Node]:
    """Return the operands of a MASKED node that have a time axis: its signals and its gate. Time is their last axis."""
    return signals_of(node) + nodes_in(epilogue_of(node).gate)


def signals_of(node: Node) -> list[Node]:
    """Return the operands that a node takes channels-last: its first argument, and the residuals of its epilogue."""
    return nodes_in([node.args[0], epilogue_of(node).residuals])
