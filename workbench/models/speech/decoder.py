"""Whisper's decoder over a cache that stays in one place, so that a step can be replayed from a CUDA graph."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...kernels import attention
from ...kernels.attention.reference import attend
from ...kernels.hints import Config
from ...kernels.linear import product
from ..replay import spare_stream
from .weights import NotStock, Pair, Weights

PARTS = ("token_embedding", "blocks", "ln")


class Decoder:
    """The weights, and the memory that all caches share. It grows to the largest call so far."""

    def __init__(self, module: Any, like: Tensor, backend: str | None = None) -> None:
        table = module.token_embedding
        if type(table) is not nn.Embedding or table.max_norm is not None:
            raise NotStock("its embedding is not as Whisper makes it")
        self.weights = weights = Weights(like.device, like.dtype)
        self.blocks = [weights.block(block, cross=True) for block in module.blocks]
        self.norm, self.table = weights.norm(module.ln), weights.take(table.weight)
        self.positions = weights.take(module.positional_embedding)
        self.stream, self.backend = spare_stream(like.device), backend
        self.memory = like.new_empty(0)
        self.searches: dict[tuple[object, ...], Any] = {}  # each has views of the memory, and a graph over them

    def caches(self, clips: int, frames: int, rows: int) -> tuple[Tensor, Tensor]:
        """The keys and values of the audio, and of the tokens so far: [layers, 2, clips or rows, length, width]."""
        layers, (length, width) = len(self.blocks), self.positions.shape
        shapes = (layers, 2, clips, frames, width), (layers, 2, rows, length, width)
        audio, past = map(math.prod, shapes)
        if len(self.memory) < audio + past:
            self.searches.clear()
            self.memory = self.table.new_empty(0)  # the old one goes first
            self.memory = self.table.new_empty(audio + past)
        return self.memory[:audio].view(shapes[0]), self.memory[audio : audio + past].view(shapes[1])


class Rows:
    """The sequences of one search: `group` of them for each clip."""

    def __init__(self, decoder: Decoder, clips: int, frames: int, group: int, hints: Config) -> None:
        self.blocks, self.norm, self.table, self.positions = (
            decoder.blocks,
            decoder.norm,
            decoder.table,
            decoder.positions,
        )
        self.group, self.hints, self.backend = group, hints, decoder.backend
        self.audio, self.past = decoder.caches(clips, frames, clips * group)
        self.token = torch.zeros(clips * group, dtype=torch.int64, device=self.table.device)  # the next to be read,
        self.position = self.token.new_zeros(1)  # and its place
        self.origin = self.token.new_zeros(clips * group, len(self.positions)) if group > 1 else None

    def _linear(
        self, x: Tensor, layer: Pair, *, norm: Pair | None = None, gelu: bool = False, add: Tensor | None = None
    ) -> Tensor:
        return product(x, *layer, "gelu" if gelu else None, add, self.backend, self.hints, norm)

    def _logits(self, x: Tensor) -> Tensor:
        return product(x, self.table, None, None, None, self.backend, self.hints, self.norm).float()

    def start(self, features: Tensor, prompt: Tensor, places: Sequence[int]) -> Tensor:
        """Read each clip's prompt [clips, length] once for its whole group. Gives logits [clips, places, tokens]."""

        def wide_attention(*tensors: Tensor, heads: int, causal: bool) -> Tensor:
            # cuDNN, which has no float32 attention, would build and keep a plan for every new length.
            query, keys, values = (tensor.float() for tensor in tensors)
            return attend(query, keys, values, heads, is_causal=causal).to(features.dtype)

        length = prompt.shape[1]
        if not features.is_cpu:
            self.past.zero_()  # a NaN from an earlier clip would survive a weight of zero
        x = functional.embedding(prompt, self.table) + self.positions[:length]
        for block, audio, past in zip(self.blocks, self.audio, self.past, strict=True):
            cross: Any = block.cross
            query, key, value = self._linear(x, block.query_key_value, norm=block.attention_norm).chunk(3, -1)
            past[0, :: self.group, :length], past[1, :: self.group, :length] = key, value
            heard = wide_attention(query, key, value, heads=block.heads, causal=True)
            x = self._linear(heard, block.attention_out, add=x)
            for (weight, bias), cache in zip((cross.key, cross.value), audio, strict=True):
                torch.addmm(bias, features.flatten(0, 1), weight.T, out=cache.flatten(0, 1))
            heard = wide_attention(
                self._linear(x, cross.query, norm=cross.norm), *audio, heads=cross.heads, causal=False
            )
            x = self._linear(heard, cross.out, add=x)
            x = self._linear(self._linear(x, block.up, norm=block.mlp_norm, gelu=True), block.down, add=x)
        self.token.copy_(prompt[:, -1].repeat_interleave(self.group))
        self.position.fill_(length - 1)
        if self.origin is not None:
            rows = torch.arange(len(self.token), device=x.device)[:, None]
            self.origin[:, :length], self.origin[:, length:] = rows - rows % self.group, rows
        return self._logits(torch.stack([x[:, place] for place in places], 1))

    def append(self, token: Tensor) -> None:
        self.token.copy_(token)
        self.position += 1

    def trade(self, sources: Tensor, length: int) -> None:
        """Give each row the first `length` tokens of the row that `sources` names."""
        if self.origin is not None:
            self.origin[:, :length] = self.origin[sources, :length]

    def step(self) -> Tensor:
        """Read the appended tokens, and give logits [rows, tokens]. Nothing here waits for the GPU."""
        x = self.table.index_select(0, self.token) + self.positions.index_select(0, self.position)
        for block, audio, past in zip(self.blocks, self.audio, self.past, strict=True):
            cross: Any = block.cross
            new = self._linear(x, block.query_key_value, norm=block.attention_norm)
            heard = attention.to_past(new, past[0], past[1], block.heads, self.position, self.origin, self.backend)
            x = self._linear(heard, block.attention_out, add=x)
            heard = attention.to_audio(
                self._linear(x, cross.query, norm=cross.norm), audio[0], audio[1], cross.heads, self.backend
            )
            x = self._linear(heard, cross.out, add=x)
            x = self._linear(self._linear(x, block.up, norm=block.mlp_norm, gelu=True), block.down, add=x)
        return self._logits(x)
