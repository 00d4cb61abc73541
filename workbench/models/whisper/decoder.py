"""Whisper's decoder over a cache that stays in one place, so that a step can be replayed from a CUDA graph."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...kernels import attention
from ...kernels._common.validation import Config
from ...kernels.attention.reference import attend
from ...kernels.linear import product
from .._common.cuda_graphs import Replay, recorder_for
from .weights import NotStock, Pair, Weights

PARTS = ("token_embedding", "blocks", "ln")
_SHORT = 4  # so many tokens open a call with no prompt. Replaying a step for each is faster than reading them at once

Attention = Callable[[Tensor, Tensor, Tensor, int], Tensor]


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
        self.recorder, self.backend = recorder_for(like.device), backend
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
        self.blocks, self.norm = decoder.blocks, decoder.norm
        self.table, self.positions = decoder.table, decoder.positions
        self.group, self.hints, self.backend = group, hints, decoder.backend
        self.audio, self.past = decoder.caches(clips, frames, clips * group)
        self.token = torch.zeros(clips * group, dtype=torch.int64, device=self.table.device)  # the next to be read,
        self.position = self.token.new_zeros(1)  # and its place
        self.origin = self.token.new_zeros(clips * group, len(self.positions)) if group > 1 else None
        self._replay, self._graphed = Replay(decoder.recorder), decoder.recorder is not None

    def _layers(self, x: Tensor, to_past: Attention, to_audio: Attention, *, settled: bool) -> Tensor:
        def linear(
            x: Tensor, layer: Pair, norm: Pair | None = None, act: str | None = None, add: Tensor | None = None
        ) -> Tensor:
            return product(x, *layer, act, add, self.backend, self.hints, norm, settled)

        for block, audio, past in zip(self.blocks, self.audio, self.past, strict=True):
            cross: Any = block.cross
            heard = to_past(linear(x, block.query_key_value, block.attention_norm), past[0], past[1], block.heads)
            x = linear(heard, block.attention_out, add=x)
            x = linear(to_audio(linear(x, cross.query, cross.norm), audio[0], audio[1], cross.heads), cross.out, add=x)
            x = linear(linear(x, block.up, block.mlp_norm, "gelu"), block.down, add=x)
        return x

    def step(self) -> Tensor:
        """Read `token`, and give logits [rows, tokens]. Nothing here waits for the GPU."""
        options: dict[str, Any] = {"backend": self.backend, "settled": True}
        to_past = functools.partial(attention.to_past, position=self.position, origin=self.origin, **options)
        x = self.table.index_select(0, self.token) + self.positions.index_select(0, self.position)
        x = self._layers(x, to_past, functools.partial(attention.to_audio, **options), settled=True)
        return product(x, self.table, None, None, None, self.backend, self.hints, self.norm, settled=True)

    def replayed_step(self) -> Tensor:
        """The next call overwrites its result."""
        return self._replay(self.step)

    def _read_at_once(self, prompt: Tensor, places: Sequence[int]) -> Tensor:
        def to_any(query: Tensor, keys: Tensor, values: Tensor, heads: int, causal: bool = False) -> Tensor:
            # cuDNN, which has no float32 attention, would build and keep a plan for every new length.
            return attend(query.float(), keys.float(), values.float(), heads, is_causal=causal).to(query.dtype)

        def to_past(new: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
            query, key, value = new.chunk(3, -1)
            keys[:: self.group, :length], values[:: self.group, :length] = key, value
            return to_any(query, key, value, heads, causal=True)

        length = prompt.shape[1]
        if self.origin is not None:
            self.origin[:, :length] -= self.origin[:, :length] % self.group
        x = functional.embedding(prompt, self.table) + self.positions[:length]
        x = self._layers(x, to_past, to_any, settled=False)
        x = torch.stack([x[:, place] for place in places], 1)
        logits = product(x, self.table, None, None, None, self.backend, self.hints, self.norm)
        return logits.transpose(0, 1).repeat_interleave(self.group, 1)

    def start(self, features: Tensor, prompt: Tensor, places: Sequence[int]) -> Tensor:
        """Begin with the prompts [rows, length], alike within a group. Gives logits [places, rows, tokens]."""
        if not features.is_cpu:
            self.past.zero_()  # a NaN from an earlier clip would survive a weight of zero
        frames = features.flatten(0, 1)
        for block, audio in zip(self.blocks, self.audio.flatten(2, 3), strict=True):
            cross: Any = block.cross
            for (weight, bias), cache in zip((cross.key, cross.value), audio, strict=True):
                torch.addmm(bias, frames, weight.T, out=cache)
        if self.origin is not None:
            self.origin[:] = torch.arange(len(prompt), device=prompt.device)[:, None]

        if not self._graphed or prompt.shape[1] > _SHORT:
            self._point_at(prompt, prompt.shape[1] - 1)
            return self._read_at_once(prompt[:: self.group], places)
        logits = []
        for place in range(prompt.shape[1]):
            self._point_at(prompt, place)
            logits.append(self.replayed_step().clone())
        return torch.stack([logits[place] for place in places])

    def _point_at(self, prompt: Tensor, place: int) -> None:
        self.token.copy_(prompt[:, place])
        self.position.fill_(place)

    def trade(self, sources: Tensor, length: int) -> None:
        """Give each row the first `length` tokens of the row that `sources` names."""
        if self.origin is not None:
            self.origin[:, :length] = self.origin[sources, :length]
