"""Whisper's decoder with a static KV cache, so that a decode step can be replayed from a CUDA graph."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import whisper.model
from torch import Tensor, nn
from torch.nn import functional

from ...kernels._common.validation import Config
from ...kernels.attention import cross_attention_decode, self_attention_decode
from ...kernels.attention.reference import attend
from ...kernels.linear import fused_linear
from ...runtime import Unsupported
from .._common.cuda_graphs import GraphCache, GraphedCall
from .._common.guards import check_not_hooked
from .weights import Weights, check_standard_layers, run_block

MAX_CACHED_SHAPES = 8
_MAX_STEPWISE_PREFILL = 4  # the start tokens alone. Replaying a decode step for each is faster than an eager prefill


class Decoder:
    """The weights, and one buffer that backs the KV caches of every call. It grows to fit the largest call so far."""

    def __init__(self, module: Any, like: Tensor, backend: str | None = None) -> None:
        if type(module) is not whisper.model.TextDecoder:
            raise Unsupported(f"the decoder is a {type(module).__name__}")
        check_not_hooked(module, "the decoder")
        check_standard_layers(module, ("token_embedding", "blocks", "ln"))
        if type(module.token_embedding) is not nn.Embedding or module.token_embedding.max_norm is not None:
            raise Unsupported("its token embedding is not an nn.Embedding, or has a max_norm")
        self.graphs, self.backend = GraphCache(like.device, MAX_CACHED_SHAPES), backend
        self.weights = weights = Weights(like.device, like.dtype)
        self.blocks = [weights.block(block, cross=True) for block in module.blocks]
        self.norm, self.embedding = weights.norm(module.ln), weights.gather(module.token_embedding.weight)
        self.positions = weights.gather(module.positional_embedding)
        self.kv_buffer = like.new_empty(0)

    def allocate_kv_caches(self, clips: int, frames: int, rows: int) -> tuple[Tensor, Tensor]:
        """The cross-attention cache [layers, 2, clips, frames, width] and self-attention's [layers, 2, rows, ...]."""
        layers, (length, width) = len(self.blocks), self.positions.shape
        shapes = (layers, 2, clips, frames, width), (layers, 2, rows, length, width)
        split, size = math.prod(shapes[0]), sum(map(math.prod, shapes))
        if len(self.kv_buffer) < size:
            self.graphs.entries.clear()  # they hold views of the old buffer, which must be freed first
            self.kv_buffer = self.embedding.new_empty(0)
            self.kv_buffer = self.embedding.new_empty(size)
        return self.kv_buffer[:split].view(shapes[0]), self.kv_buffer[split:size].view(shapes[1])


def _attend_in_float32(query: Tensor, keys: Tensor, values: Tensor, heads: int, causal: bool = False) -> Tensor:
    """In half precision, cuDNN would build and keep an attention plan for every new prompt length."""
    return attend(query.float(), keys.float(), values.float(), heads, is_causal=causal).to(query.dtype)


class DecodeBatch:
    """The KV caches and static inputs of one batch. Each clip has `group` rows: its beams, or its samples."""

    def __init__(self, decoder: Decoder, clips: int, frames: int, group: int, config: Config) -> None:
        self.blocks, self.norm = decoder.blocks, decoder.norm
        self.embedding, self.positions = decoder.embedding, decoder.positions
        self.group, self.config, self.backend = group, config, decoder.backend
        self.cross_kv, self.self_kv = decoder.allocate_kv_caches(clips, frames, clips * group)
        self.token = self.embedding.new_zeros(clips * group, dtype=torch.int64)  # the next step's input
        self.position = self.token.new_zeros(1)  # that token's position
        self.cache_indirection = self.token.new_zeros(clips * group, len(self.positions)) if group > 1 else None
        self._graphed_step, self._has_graphs = GraphedCall(decoder.graphs.pool), decoder.graphs.pool is not None

    def _linear(self, *, use_pdl: bool) -> Callable[..., Tensor]:
        return functools.partial(fused_linear, backend=self.backend, config=self.config, use_pdl=use_pdl)

    def _transformer(
        self, x: Tensor, linear: Callable[..., Tensor], self_attention: Any, cross_attention: Any
    ) -> Tensor:
        """Each attention is a function of (its projected input, keys, values, heads)."""
        for block, cross_kv, self_kv in zip(self.blocks, self.cross_kv, self.self_kv, strict=True):
            assert block.cross
            self_attn = functools.partial(self_attention, keys=self_kv[0], values=self_kv[1], heads=block.heads)
            cross = functools.partial(cross_attention, keys=cross_kv[0], values=cross_kv[1], heads=block.cross.heads)
            x = run_block(x, block, linear, self_attn, cross)
        return x

    def decode_one_token(self) -> Tensor:
        """Logits [rows, vocabulary] after `self.token`. It never synchronises with the host, so it can be captured."""
        options: dict[str, Any] = {"backend": self.backend, "use_pdl": True}
        cache_args: dict[str, Any] = {"position": self.position, "cache_indirection": self.cache_indirection}
        self_attn = functools.partial(self_attention_decode, **cache_args, **options)
        x = self.embedding.index_select(0, self.token) + self.positions.index_select(0, self.position)
        linear = self._linear(use_pdl=True)
        x = self._transformer(x, linear, self_attn, functools.partial(cross_attention_decode, **options))
        return linear(x, self.embedding, norm=self.norm)

    def graphed_decode_one_token(self) -> Tensor:
        """The next call overwrites the result."""
        return self._graphed_step(self.decode_one_token)

    def prefill(self, features: Tensor, prompt: Tensor, positions: Sequence[int]) -> Tensor:
        """Fill the KV caches from the encoder's output and the prompts [rows, length], which are equal within a group.

        Returns the logits at `positions`, as [positions, rows, vocabulary].
        """
        if not features.is_cpu:
            self.self_kv.zero_()  # masking does not remove a NaN left by an earlier clip
        frames = features.flatten(0, 1)
        for block, caches in zip(self.blocks, self.cross_kv.flatten(2, 3), strict=True):
            assert block.cross
            for (weight, bias), cache in zip((block.cross.key, block.cross.value), caches, strict=True):
                torch.addmm(bias, frames, weight.T, out=cache)
        if self.cache_indirection is not None:
            self.cache_indirection[:] = torch.arange(len(prompt), device=prompt.device)[:, None]

        if not self._has_graphs or prompt.shape[1] > _MAX_STEPWISE_PREFILL:
            self._set_input(prompt, prompt.shape[1] - 1)
            return self._prefill_in_one_pass(prompt[:: self.group], positions)
        logits = []
        for position in range(prompt.shape[1]):
            self._set_input(prompt, position)
            logits.append(self.graphed_decode_one_token().clone())
        return torch.stack([logits[position] for position in positions])

    def _prefill_in_one_pass(self, prompt: Tensor, positions: Sequence[int]) -> Tensor:
        """Only the first row of each group is computed. The others point at it through the cache indirection."""

        def self_attention(qkv: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
            query, key, value = qkv.chunk(3, -1)
            keys[:: self.group, :length], values[:: self.group, :length] = key, value
            return _attend_in_float32(query, key, value, heads, causal=True)

        length, linear = prompt.shape[1], self._linear(use_pdl=False)
        if self.cache_indirection is not None:
            self.cache_indirection[:, :length] -= self.cache_indirection[:, :length] % self.group
        x = functional.embedding(prompt, self.embedding) + self.positions[:length]
        x = self._transformer(x, linear, self_attention, _attend_in_float32)
        logits = linear(torch.stack([x[:, position] for position in positions], 1), self.embedding, norm=self.norm)
        return logits.transpose(0, 1).repeat_interleave(self.group, 1)

    def _set_input(self, prompt: Tensor, position: int) -> None:
        self.token.copy_(prompt[:, position])
        self.position.fill_(position)

    def reorder_beams(self, parents: Tensor, length: int) -> None:
        """Make row r continue the first `length` tokens of row parents[r]. Only the index moves, never the KV cache."""
        if self.cache_indirection is not None:
            self.cache_indirection[:, :length] = self.cache_indirection[parents, :length]
