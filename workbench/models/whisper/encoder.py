"""Runs Whisper's encoder with the same arithmetic in fewer kernels, which a GPU replays from a CUDA graph."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from ...graph.cuda_graphs import GraphCache, GraphedCall
from ...kernels.attention import encoder_attention
from ...kernels.linear import fused_linear, linear_into
from .layers import EncoderLayers
from .weights import Weights, run_block


def _linear_in_place(
    scratch: dict[int, Tensor], x: Tensor, weight: Tensor, bias: Tensor, activation: str | None = None,
    residual: Tensor | None = None, norm: tuple[Tensor, Tensor] | None = None,
) -> Tensor:  # fmt: skip
    """Compute `fused_linear` in buffers that the blocks share, as a CPU's first write to fresh memory is slow."""
    if residual is not None:
        return linear_into(residual, x, weight, bias, accumulate=True)
    if len(weight) not in scratch:
        scratch[len(weight)] = x.new_empty(*x.shape[:2], len(weight))
    return linear_into(scratch[len(weight)], x, weight, bias, activation, norm)


class Encoder:
    def __init__(self, layers: EncoderLayers, like: Tensor) -> None:
        self._convolutions, self._positions = layers.convolutions, layers.positions
        self._limit = torch.finfo(like.dtype).max - 1000 if layers.clamps and like.dtype == torch.float16 else None
        self.graphs = GraphCache(like.device, capacity=1)
        self.weights = weights = Weights(like.device, like.dtype)
        self.blocks = [weights.block(block) for block in layers.blocks]
        self.norm = weights.norm(layers.norm)
        self._graphed_refresh = GraphedCall(self.graphs.pool)

    def _stem(self, x: Tensor) -> Tensor:
        """Return the first block's input. The two convolutions are only two launches, so the model's own layers run."""
        for convolution in self._convolutions:
            x = functional.gelu(convolution(x))
        assert x.mT.shape[1:] == self._positions.shape, "incorrect audio shape"
        return torch.add(x.mT, self._positions, out=x.new_empty(x.mT.shape))

    def _transformer(self, x: Tensor) -> Tensor:
        linear = (
            functools.partial(_linear_in_place, {}) if x.is_cpu else functools.partial(fused_linear, backend="torch")
        )
        for block in self.blocks:
            x = run_block(x, block, linear, functools.partial(encoder_attention, heads=block.heads))
            if self._limit:
                x.clamp_(-self._limit, self._limit)
        return functional.layer_norm(x, x.shape[-1:], *self.norm)

    def __call__(self, mel: Tensor) -> Tensor:
        """Return the features [clips, positions, width]. Only a batch of one is graphed, as more keep the GPU busy."""
        with self.graphs.exclusive():
            self._graphed_refresh(self.weights.refresh)  # first, so that the GPU has work while Python continues
            x = self._stem(mel)
            if len(x) != 1 or not self.graphs.pool:
                return self._transformer(x)
            static_x, graphed = self.graphs.get(x.shape, lambda: (torch.empty_like(x), GraphedCall(self.graphs.pool)))
            static_x.copy_(x)
            return graphed(lambda: self._transformer(static_x)).clone()
