"""Runs Whisper's decoder with a static KV cache, so that a decode step can be replayed from a CUDA graph."""

import contextlib
import functools
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...graph.cuda_graphs import GraphCache, GraphedCall, attention_without_plans
from ...kernels._common.validation import Config
from ...kernels.attention import cross_attention_decode, self_attention_decode
from ...kernels.attention.reference import attend
from ...kernels.linear import MAX_CPU_ROWS, beats_blas, fused_linear, linear_into
from ...runtime import has_float32_cpu_kernels
from .half_weights import HalfWeights
from .layers import DecoderLayers
from .weights import Weights, run_block

MAX_CACHED_SHAPES = 8
_MIN_PADDED_PROMPT = 4  # the number of start tokens


class Decoder:
    """Holds the weights, and one buffer for the KV caches of every call, which grows to fit the largest so far."""

    def __init__(self, layers: DecoderLayers, like: Tensor, backend: str | None = None) -> None:
        self.graphs, self.backend = GraphCache(like.device, MAX_CACHED_SHAPES), backend
        self.weights = weights = Weights(like.device, like.dtype)
        self.blocks = [weights.block(block) for block in layers.blocks]
        self.norm, self.embedding = weights.norm(layers.norm), weights.gather(*layers.embedding)
        self.output = self.embedding if layers.output is None else weights.gather(layers.output)
        self.positions = weights.gather(layers.positions)
        self.kv_buffer = like.new_empty(0)
        in_each_step = [
            each for block in self.blocks for each in (block.qkv, block.attention_out, block.up, block.down)
        ]
        in_each_step += [each for block in self.blocks if block.cross for each in (block.cross.query, block.cross.out)]
        self.halves = HalfWeights([self.output, *(weight for weight, _ in in_each_step)])

    def refresh(self) -> None:
        self.weights.refresh()
        self.halves.refresh()

    def kv_bytes(self, frames: int, group: int) -> int:
        """Return the size of the KV caches for one clip with `group` rows."""
        return 2 * len(self.blocks) * (frames + group * len(self.positions)) * self.positions[0].nbytes

    def allocate_kv_caches(self, clips: int, frames: int, rows: int) -> tuple[Tensor, Tensor]:
        """Return the caches of cross-attention [layers, 2, clips, frames, width] and self-attention [.., rows, ..]."""
        layers, (length, width) = len(self.blocks), self.positions.shape
        shapes = (layers, 2, clips, frames, width), (layers, 2, rows, length, width)
        split, size = math.prod(shapes[0]), sum(map(math.prod, shapes))
        if len(self.kv_buffer) < size:
            self.graphs.entries.clear()  # they hold views of the old buffer, which must be freed first
            self.kv_buffer = self.embedding.new_empty(0)
            self.kv_buffer = self.embedding.new_empty(size)
        return self.kv_buffer[:split].view(shapes[0]), self.kv_buffer[split:size].view(shapes[1])


class DecodeBatch:
    """Holds the KV caches and static inputs of one batch. Each clip has `group` rows: its beams, or its samples."""

    def __init__(self, decoder: Decoder, clips: int, frames: int, group: int, config: Config) -> None:
        self.blocks, self.norm = decoder.blocks, decoder.norm
        self.embedding, self.positions, self.output = decoder.embedding, decoder.positions, decoder.output
        self.group, self.config, self.backend = group, config, decoder.backend
        self.cross_kv, self.self_kv = decoder.allocate_kv_caches(clips, frames, clips * group)
        self.token = self.embedding.new_zeros(clips * group, dtype=torch.int64)  # the next step's input
        self.position = self.token.new_zeros(1)  # that token's position
        self.cache_indirection = self.token.new_zeros(clips * group, len(self.positions)) if group > 1 else None
        self.active = self.token.new_ones(clips, dtype=torch.bool)  # the clips that have not finished
        pool, self._halves = decoder.graphs.pool, decoder.halves
        self._graphed_step, self._has_graphs = GraphedCall(pool), pool is not None
        self._graphed_prefills: dict[int, GraphedCall] = defaultdict(lambda: GraphedCall(pool))  # by padded length
        self._prompt, self._wanted = self.token.new_zeros(clips, len(self.positions)), self.token.new_zeros(2)
        self._embedded = self.embedding.new_empty(clips * group, self.embedding.shape[1])
        self._cpu_graph: Any = None
        self._prefill_logits = self.embedding.new_empty(clips, 2, len(self.embedding))

    def _linear(self, x: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
        backend = self.backend or ("numba" if beats_blas(x) else None)
        options |= {"backend": backend, "config": self.config, "use_pdl": True}
        return fused_linear(x, self._halves.best_for(x, weight), *args, **options)

    def _transformer(self, x: Tensor, self_attention: Any, cross_attention: Any) -> Tensor:
        """Run all blocks on x. Each attention is a function of its projected input, `keys`, `values` and `heads`."""
        for block, cross_kv, self_kv in zip(self.blocks, self.cross_kv, self.self_kv, strict=True):
            assert block.cross
            self_attn = functools.partial(self_attention, keys=self_kv[0], values=self_kv[1], heads=block.heads)
            cross = functools.partial(cross_attention, keys=cross_kv[0], values=cross_kv[1], heads=block.cross.heads)
            x = run_block(x, block, self._linear, self_attn, cross)
        return x

    def _logits_of_step(self, x: Tensor) -> Tensor:
        options: dict[str, Any] = {"backend": self.backend, "use_pdl": True}
        cache_args: dict[str, Any] = {"position": self.position, "cache_indirection": self.cache_indirection}
        self_attn = functools.partial(self_attention_decode, **cache_args, **options)
        cross = functools.partial(
            cross_attention_decode, active=self.active if len(self.active) > 1 else None, **options
        )
        return self._linear(self._transformer(x, self_attn, cross), self.output, norm=self.norm)

    def decode_one_token(self) -> Tensor:
        """Return the logits [rows, vocabulary] after `self.token`. It never syncs, so it can be captured."""
        x = self.embedding.index_select(0, self.token)
        x = torch.add(x, self.positions.index_select(0, self.position), out=self._embedded)
        if self._cpu_graph:
            return self._cpu_graph.replay()
        if self.backend or not has_float32_cpu_kernels(x) or len(x) > MAX_CPU_ROWS:
            return self._logits_of_step(x)
        from ...kernels.cpu_graph import CpuGraph

        self._cpu_graph = CpuGraph(lambda: self._logits_of_step(x))
        return self._cpu_graph.result

    def graphed_decode_one_token(self) -> Tensor:
        """Replay `decode_one_token` from a CUDA graph, if there is one. The next call overwrites the result."""
        return self._graphed_step(self.decode_one_token)

    def prefill(self, features: Tensor, prompt: Tensor, also_at: int = 0) -> tuple[Tensor, Tensor]:
        """Fill the KV caches from the encoder's output and the prompts [clips, length].

        Return the logits [rows, vocabulary] after the prompt, and those [clips, vocabulary] after token `also_at`.
        """
        if not features.is_cpu:
            self.self_kv.zero_()  # masking does not remove a NaN left by an earlier clip
        frames, length = features.flatten(0, 1), prompt.shape[1]
        for block, caches in zip(self.blocks, self.cross_kv.flatten(2, 3), strict=True):
            assert block.cross
            for (weight, bias), cache in zip((block.cross.key, block.cross.value), caches, strict=True):
                linear_into(cache, frames, weight, bias)
        if (indirection := self.cache_indirection) is not None:  # a clip's first row holds its prompt
            indirection[:] = torch.arange(len(indirection), device=indirection.device)[:, None]
            indirection[:, :length] -= indirection[:, :length] % self.group
        self._prompt.zero_()[:, :length] = prompt
        self.token.view(-1, self.group)[:] = self._prompt[:, length - 1, None]
        self.position.fill_(length - 1)
        self.active.fill_(True)
        self._cpu_graph = None  # it holds addresses of the float16 weight copies, which `refresh` may replace
        self._wanted[0].fill_(length - 1)
        self._wanted[1].fill_(also_at)

        # The causal mask hides what follows a prompt, so one graph serves all lengths up to a power of two.
        padded = min(max(1 << (length - 1).bit_length(), _MIN_PADDED_PROMPT), len(self.positions))
        with attention_without_plans() if features.is_cuda else contextlib.nullcontext():
            self._graphed_prefills[padded](lambda: self._prefill(padded if self._has_graphs else length))
        return self._prefill_logits[:, 0].repeat_interleave(self.group, 0), self._prefill_logits[:, 1].clone()

    def _prefill(self, length: int) -> None:
        def self_attention(qkv: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
            query, key, value = qkv.chunk(3, -1)
            keys[:: self.group, :length], values[:: self.group, :length] = key, value
            return attend(query, key, value, heads, is_causal=True)

        x = functional.embedding(self._prompt[:, :length], self.embedding) + self.positions[:length]
        x = self._transformer(x, self_attention, attend).index_select(1, self._wanted)
        self._prefill_logits.copy_(self._linear(x, self.output, norm=self.norm))
