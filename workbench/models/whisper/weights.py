"""Gathers a Whisper's weights in the form that our kernels use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels._common.torch_internals import foreach_copy
from ...reasons import decline
from .layers import BlockLayers

WeightAndBias = tuple[Tensor, Tensor]


class Block(NamedTuple):
    heads: int
    attention_norm: WeightAndBias
    qkv: WeightAndBias
    attention_out: WeightAndBias
    mlp_norm: WeightAndBias
    up: WeightAndBias
    down: WeightAndBias
    cross: "CrossAttention | None"


class CrossAttention(NamedTuple):
    heads: int
    norm: WeightAndBias
    query: WeightAndBias
    key: WeightAndBias
    value: WeightAndBias
    out: WeightAndBias


class Weights:
    """Holds weights in one dtype and at fixed addresses, as a CUDA graph needs.

    A weight is the model's own tensor where that fits, and a copy otherwise. `refresh` updates all copies once per
    clip, because a write through `.data` does not bump `Tensor._version`, and so cannot be detected. Copying costs
    little more than comparing would.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._copies: list[Tensor] = []
        self._sources: list[Tensor] = []

    def gather(self, *parts: Tensor) -> Tensor:
        """Return the parts concatenated along their first axis. A copy holds no values until `refresh` is called."""
        for part in parts:
            if part.device != self.device:
                raise decline("two_devices", part.device, self.device)
        if len(parts) == 1 and parts[0].dtype == self.dtype and parts[0].is_contiguous():
            return parts[0].detach()
        sizes = [len(part) for part in parts]
        joined = torch.empty((sum(sizes), *parts[0].shape[1:]), dtype=self.dtype, device=self.device)
        self._copies += joined.split(sizes)
        self._sources += [part.detach() for part in parts]
        return joined

    def refresh(self) -> None:
        if self._copies:
            foreach_copy(self._copies, self._sources)

    def layers(self, *layers: Any) -> WeightAndBias:
        """Return linear layers as one weight [outputs, inputs] and one bias [outputs]. A missing bias is zero."""
        biases = [each.weight.new_zeros(len(each.weight)) if each.bias is None else each.bias for each in layers]
        return self.gather(*(layer.weight for layer in layers)), self.gather(*biases)

    def norm(self, layer: Any) -> WeightAndBias:
        return self.gather(layer.weight), self.gather(layer.bias)

    def block(self, block: BlockLayers) -> Block:
        own, other, cross_attention = block.attention, block.cross_attention, None
        if other:
            projections = map(self.layers, (other.query, other.key, other.value, other.out))
            cross_attention = CrossAttention(other.heads, self.norm(other.norm), *projections)
        attention = self.norm(own.norm), self.layers(own.query, own.key, own.value), self.layers(own.out)
        feed_forward = self.norm(block.mlp_norm), self.layers(block.up), self.layers(block.down)
        return Block(own.heads, *attention, *feed_forward, cross_attention)


def run_block(
    x: Tensor, block: Block, linear: Callable[..., Tensor], self_attention: Callable[[Tensor], Tensor],
    cross_attention: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:  # fmt: skip
    """Run one transformer block of the encoder or the decoder on `x` [..., width], and return the same shape.

    `linear` is `fused_linear` with its options bound.
    """
    x = linear(self_attention(linear(x, *block.qkv, norm=block.attention_norm)), *block.attention_out, residual=x)
    if block.cross and cross_attention:
        x = linear(cross_attention(linear(x, *block.cross.query, norm=block.cross.norm)), *block.cross.out, residual=x)
    return linear(linear(x, *block.up, "gelu", norm=block.mlp_norm), *block.down, residual=x)
