"""Whisper's encoder on a GPU: the same arithmetic in fewer kernels, replayed from a CUDA graph."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.attention.reference import attend
from ...kernels.linear import fused_linear
from .._common.cuda_graphs import GraphCache, GraphedCall
from .weights import Weights, check_standard_layers, run_block


def _stem(module: Any, mel: Tensor) -> Tensor:
    """The two convolutions are only two launches, so the module's own layers run them."""
    x = functional.gelu(module.conv2(functional.gelu(module.conv1(mel)))).transpose(1, 2)
    assert x.shape[1:] == module.positional_embedding.shape, "incorrect audio shape"
    return torch.add(x, module.positional_embedding, out=x.new_empty(x.shape))


def _self_attention(heads: int, qkv: Tensor) -> Tensor:
    query, key, value = qkv.chunk(3, -1)
    return attend(query, key, value, heads)


class Encoder:
    def __init__(self, module: Any, like: Tensor) -> None:
        check_standard_layers(module, ("blocks", "ln_post"))
        self.graphs = GraphCache(like.device, capacity=1)
        self.weights = weights = Weights(like.device, like.dtype)
        self.blocks = [weights.block(block, cross=False) for block in module.blocks]
        self.norm = weights.norm(module.ln_post)
        self._graphed_refresh = GraphedCall(self.graphs.pool)

    def _transformer(self, x: Tensor) -> Tensor:
        linear = functools.partial(fused_linear, backend="torch")
        for block in self.blocks:
            x = run_block(x, block, linear, functools.partial(_self_attention, block.heads))
        return functional.layer_norm(x, x.shape[-1:], *self.norm)

    def __call__(self, module: Any, mel: Tensor) -> Tensor:
        """Only a batch of one uses a CUDA graph. A larger one already keeps the GPU busy."""
        with self.graphs.exclusive():
            self._graphed_refresh(self.weights.refresh)  # first, so that the GPU has work while Python continues
            x = _stem(module, mel)
            if len(x) != 1:
                return self._transformer(x)
            static_x, graphed = self.graphs.get(x.shape, lambda: (torch.empty_like(x), GraphedCall(self.graphs.pool)))
            static_x.copy_(x)
            return graphed(lambda: self._transformer(static_x)).clone()
