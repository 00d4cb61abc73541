"""Runs Whisper's decoder on a known text (teacher forcing), and returns its cross-attention or its likelihood."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import whisper
from rapidfuzz.distance import Prefix
from torch import Tensor
from whisper.tokenizer import LANGUAGES, TO_LANGUAGE_CODE

from ...kernels._common import cdiv
from ...models.whisper.added_tokens import tokenizer_of, vocabulary_of
from .cpu_kernels import our_kernels_for

HeadIndex = tuple[int, int]  # (decoder layer, head)
History = Callable[[int], list[int]]  # maps a token's index to the context that should precede it
Chunk = tuple[list[int], int]  # a decoder input, and the position at which its new tokens begin
_MAX_POSITIONS = 1536  # per window and decoder pass, which bounds the memory for any length of text


def language_code(model: whisper.Whisper, language: str | None) -> str | None:
    """Validate a language code or name, and return the code, or None if the language is still to be detected."""
    known = list(LANGUAGES)[: model.num_languages] if model.is_multilingual else ["en"]
    if language is None:
        return None if model.is_multilingual else "en"
    code = TO_LANGUAGE_CODE.get(language.lower(), language.lower()) if isinstance(language, str) else None
    if code not in known:
        raise ValueError(f"this model does not know the language {language!r}; it knows {', '.join(sorted(known))}")
    return code


def detect_language(model: whisper.Whisper, features: Tensor, weights: Sequence[float] = (1,)) -> str:
    """Return the likeliest language, by a weighted vote of the encoded windows [windows, frames, width]."""
    votes = list(zip(model.detect_language(features.float())[1], weights, strict=True))
    return max(votes[0][0], key=lambda code: sum(weight * each[code] for each, weight in votes))


class _Packed(NamedTuple):
    tokens: Tensor  # [windows, slots]
    positions: Tensor  # [windows, slots]: each token's position in its chunk
    visible: Tensor  # [windows, 1, slots, slots]: the mask of the self-attention
    new: Sequence[Tensor]  # for each window, the slots of its chunks' new tokens, in order


def _pack(plans: Sequence[Sequence[Chunk]], device: torch.device) -> _Packed:
    """Pack each window's chunks into one sequence, in which a prefix that they share is stored and decoded once.

    Each chunk repeats the text before it, which would otherwise be nearly half of the work.
    """
    most = max(sum(len(tokens) for tokens, _ in plan) for plan in plans)
    table = np.zeros((3, len(plans), most), np.int64)  # each slot's token, position and chunk
    member = np.zeros((len(plans), max(map(len, plans)), most), bool)  # whether each slot belongs to each chunk
    member[..., 0] = True  # so that padding attends to something
    new, length = [[np.zeros(0, np.int64)] for _ in plans], 0
    for at, plan in enumerate(plans):
        previous, slots, used = list[int](), np.zeros(0, np.int64), 0
        for index, (tokens, first) in enumerate(plan):
            shared = Prefix.similarity(previous, tokens)
            own = np.arange(used, used := used + len(tokens) - shared)
            previous, slots = tokens, np.append(slots[:shared], own)
            table[0, at, own], table[1, at, own], table[2, at, own] = tokens[shared:], range(shared, len(tokens)), index
            member[at, index, slots] = True
            new[at].append(slots[first:])
        length = max(length, used)
    ids, positions, chunks = torch.from_numpy(table[..., :length]).to(device)
    visible = torch.from_numpy(member[..., :length]).to(device).take_along_dim(chunks[..., None], 1).tril()
    joined = [np.concatenate(each) for each in new]
    kept = torch.from_numpy(np.concatenate(joined)).to(device).split(list(map(len, joined)))
    return _Packed(ids, positions, visible[:, None], kept)


def _self_attention(module: whisper.model.MultiHeadAttention, x: Tensor, visible: Tensor) -> Tensor:
    """Apply self-attention with the mask `visible`. Whisper's own method would treat any mask as the causal one."""
    parts = (linear(x).unflatten(2, (module.n_head, -1)) for linear in (module.query, module.key, module.value))
    queries, keys, values = (part.transpose(1, 2) for part in parts)
    return module.out(F.scaled_dot_product_attention(queries, keys, values, visible).transpose(1, 2).flatten(2))


def _softmax(scores: Tensor) -> Tensor:
    """Return the softmax of the last axis. A CPU overwrites `scores`, as its first write to fresh memory is slow."""
    return torch.softmax(scores, -1, out=scores if scores.is_cpu else None)


class TeacherForcer:
    """Decodes given texts against encoded windows [windows, frames, width]. `frames` gives each one's true length."""

    def __init__(self, model: whisper.Whisper, features: Tensor, frames: Sequence[int], language: str | None) -> None:
        self.model, self.frames, self.language = model, frames, language or detect_language(model, features)
        self.tokenizer, self._vocabulary = tokenizer_of(model, self.language), vocabulary_of(model)
        self.sot_sequence = [*self.tokenizer.sot_sequence, self.tokenizer.no_timestamps]
        self._features = features.float()  # in half precision, cuDNN would plan attention anew for every length
        self._cross_kv: list[tuple[Tensor, Tensor]] = []  # for each layer that has run

    def _decode(self, packed: _Packed, heads: Sequence[HeadIndex], need_states: bool) -> tuple[Tensor, Tensor]:
        """Return the queries of `heads` [windows, heads, slots, 64], and the hidden states [windows, slots, width]."""
        decoder, found, layers = self.model.decoder, dict[int, Tensor](), {layer for layer, _ in heads}
        x = (
            decoder.token_embedding(self._vocabulary.own(packed.tokens))
            + decoder.positional_embedding[packed.positions]
        )
        with our_kernels_for(x):
            for layer, block in enumerate(decoder.blocks):
                cross = block.cross_attn
                if layer == len(self._cross_kv):
                    self._cross_kv.append((cross.key(self._features), cross.value(self._features)))
                x = x + _self_attention(block.attn, block.attn_ln(x), packed.visible)
                queries = cross.query(block.cross_attn_ln(x))
                if layer in layers:
                    found[layer] = queries
                if not need_states and len(found) == len(layers):
                    break
                x = x + cross.out(cross.qkv_attention(queries, *self._cross_kv[layer])[0])
                x = x + block.mlp(block.mlp_ln(x))
        return self._by_head(found, heads, x), x

    def _by_head(self, by_layer: Mapping[int, Tensor], heads: Sequence[HeadIndex], like: Tensor) -> Tensor:
        """Gather `heads` from each layer's [windows, length, width] into [windows, heads, length, 64].

        `like` has the shape of one layer's tensor, and gives the result's shape if there are no heads.
        """
        size = like.shape[2] // self.model.dims.n_text_head
        parts = [by_layer[layer][..., head * size : (head + 1) * size] for layer, head in heads]
        return torch.stack(parts, 1) if parts else like.new_empty(len(like), 0, like.shape[1], size)

    def _chunks(self, text: list[int], size: int | None, history: History | None) -> list[Chunk]:
        """Split a long text into decoder inputs."""
        capacity = self.model.dims.n_text_ctx - len(self.sot_sequence)
        count = (
            1 if len(text) <= min(size or capacity, capacity) else cdiv(len(text), min(size or capacity, capacity // 2))
        )
        chunks = []
        for index in range(count):
            start, stop = index * len(text) // count, (index + 1) * len(text) // count
            room = capacity - stop + start
            prefix = self.sot_sequence + (
                history(start)[-room:] if history and index else text[max(start - room, 0) : start]
            )
            chunks.append((prefix + text[start:stop], len(prefix) if index else 0))
        return chunks

    @torch.no_grad()
    def run(
        self,
        texts: Sequence[list[int]],
        heads: Sequence[HeadIndex],
        *,
        max_chunk: int | None = None,
        histories: Sequence[History] = (),
        need_states: bool = True,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return each window's attention [heads, positions, frames] and hidden states [positions, width].

        The positions are those of `sot_sequence`, and then those of the window's text.

        A text of more than `max_chunk` tokens is decoded in chunks. Each chunk follows as much of its history as fits,
        which by default is the preceding tokens. Without `need_states`, the decoder stops at the last requested head.
        """
        plans = [self._chunks(text, max_chunk, histories[at] if histories else None) for at, text in enumerate(texts)]
        length, count = max(len(own) for plan in plans for own, _ in plan), max(map(len, plans))
        queries: list[list[Tensor]] = [[] for _ in texts]
        states: list[list[Tensor]] = [[] for _ in texts]
        for some in np.array_split(np.arange(count), min(cdiv(count * length, _MAX_POSITIONS), count)):
            packed = _pack([plan[some[0] : some[-1] + 1] for plan in plans], self.model.device)
            every, last = self._decode(packed, heads, need_states)
            for at, slots in enumerate(packed.new):
                queries[at].append(every[at].index_select(1, slots))
                states[at].append(last[at].index_select(0, slots))
        # Many slots are history or padding, so the attention is computed last, and only for the slots that are kept.
        by_layer = {layer: keys[:, : max(self.frames)] for layer, (keys, _) in enumerate(self._cross_kv)}
        keys = self._by_head(by_layer, heads, by_layer[0])
        keys /= math.sqrt(keys.shape[-1])
        each = zip(queries, keys, self.frames, strict=True)
        attention = [_softmax(torch.cat(parts, 1) @ own[:, :frames].mT) for parts, own, frames in each]
        return attention, [torch.cat(parts) for parts in states]

    @torch.no_grad()
    def log_likelihoods(self, texts: Iterable[str]) -> dict[str, float]:
        """Return each text's log-likelihood as the whole transcription of this forcer's only window.

        A prefix that texts share is decoded once.
        """
        room, texts, found = self.model.dims.n_text_ctx - len(self.sot_sequence), sorted(texts), list[float]()
        tokens = [[*self.tokenizer.encoding.encode_ordinary(text), self.tokenizer.eot][:room] for text in texts]
        size = max(_MAX_POSITIONS // max(map(len, tokens)), 1)
        for some in (tokens[first : first + size] for first in range(0, len(tokens), size)):
            packed = _pack([[(self.sot_sequence + own, 0) for own in some]], self.model.device)
            states = self._decode(packed, [], True)[1][0, packed.new[0]]
            states = states.split([len(self.sot_sequence) + len(own) for own in some])
            found += [np.log(each.clip(1e-30)).sum().item() for each in self.token_probabilities(states, some, True)]
        return dict(zip(texts, found, strict=True))

    @torch.no_grad()
    def token_probabilities(
        self, states: Sequence[Tensor], texts: Sequence[list[int]], may_end: bool = False
    ) -> list[np.ndarray]:
        """Return the probability [tokens] of each text's tokens, from the hidden states of `run`.

        The softmax covers only the text tokens, and EOT if `may_end`.
        """
        decoder, found, first = self.model.decoder, [], len(self.sot_sequence) - 1
        before = torch.cat([each[first : first + len(text)] for each, text in zip(states, texts, strict=True)])
        wanted = before.new_tensor([token for text in texts for token in text], dtype=torch.int64)
        parts = self._vocabulary.parts(decoder.token_embedding.weight)
        vocabulary = (torch.cat(parts) if len(parts) > 1 else parts[0])[: self.tokenizer.eot + may_end]
        for part, tokens in zip(decoder.ln(before).split(128), wanted.split(128), strict=True):
            with our_kernels_for(part):
                logits = F.linear(part, vocabulary)
            found.append(_softmax(logits.float()).gather(1, tokens[:, None])[:, 0])
        return np.split(torch.cat(found).cpu().numpy(), np.cumsum([len(text) for text in texts[:-1]], dtype=int))
