"""Whisper's encoder on a GPU: the same arithmetic in fewer kernels, replayed from a CUDA graph."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.attention.reference import attend
from ...kernels.linear import product
from .._common.cuda_graphs import Replay, recorder_for, switches
from .weights import Pair, Weights

PARTS = ("blocks", "ln_post")


def _stem(module: Any, mel: Tensor) -> Tensor:
    """The convolutions are two launches, and stay the module's own."""
    x = functional.gelu(module.conv2(functional.gelu(module.conv1(mel)))).transpose(1, 2)
    assert x.shape[1:] == module.positional_embedding.shape, "incorrect audio shape"
    return torch.add(x, module.positional_embedding, out=x.new_empty(x.shape))


class Encoder:
    def __init__(self, module: Any, like: Tensor) -> None:
        self.weights = weights = Weights(like.device, like.dtype)
        self.blocks = [weights.block(block, cross=False) for block in module.blocks]
        self.norm = weights.norm(module.ln_post)
        self._recorder = recorder_for(like.device)
        self._casts, self._idle = Replay(self._recorder), torch.cuda.Event() if self._recorder else None
        self._key: object = None
        if self._idle:  # its memory must not be handed on while the GPU is still at work in it
            weakref.finalize(self, self._idle.synchronize).atexit = False

    def _layers(self, x: Tensor) -> Tensor:
        def linear(
            x: Tensor, layer: Pair, norm: Pair | None = None, act: str | None = None, add: Tensor | None = None
        ) -> Tensor:
            return product(x, *layer, act, add, "torch", {}, norm)

        for block in self.blocks:
            query, key, value = linear(x, block.query_key_value, block.attention_norm).chunk(3, -1)
            x = linear(attend(query, key, value, block.heads), block.attention_out, add=x)
            x = linear(linear(x, block.up, block.mlp_norm, "gelu"), block.down, add=x)
        return functional.layer_norm(x, x.shape[-1:], *self.norm)

    def __call__(self, module: Any, mel: Tensor) -> Tensor:
        """One clip is replayed. A batch keeps the GPU busy as it is, and a graph for each size would hoard memory."""
        if self._idle:
            self._idle.wait()  # the last call may have been in another stream
        try:
            self._casts(self.weights.refresh)  # first, so that the GPU has work while Python goes on
            x = _stem(module, mel)
            if len(x) != 1:
                return self._layers(x)
            if self._key != (key := (x.shape, switches())):
                self._input, self._replay, self._key = torch.empty_like(x), Replay(self._recorder), key
            self._input.copy_(x)
            return self._replay(lambda: self._layers(self._input)).clone()
        finally:
            if self._idle:
                self._idle.record()
