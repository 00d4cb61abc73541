"""Teacher forcing: runs Whisper's decoder on a known text, and returns its cross-attention."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import whisper
from torch import Tensor
from whisper.tokenizer import LANGUAGES, TO_LANGUAGE_CODE, get_tokenizer

from ...kernels._common import cdiv

HeadIndex = tuple[int, int]  # (decoder layer, head)
History = Callable[[int], list[int]]  # from a token's index to the context that should precede it
_MAX_POSITIONS = 1536  # per window and decoder pass, which bounds the memory for any length of text


def language_code(model: whisper.Whisper, language: str | None) -> str | None:
    """Validate a language code or name. Returns None if the language is still to be detected."""
    known = list(LANGUAGES)[: model.num_languages] if model.is_multilingual else ["en"]
    if language is None:
        return None if model.is_multilingual else "en"
    code = TO_LANGUAGE_CODE.get(language.lower(), language.lower()) if isinstance(language, str) else None
    if code not in known:
        raise ValueError(f"this model does not know the language {language!r}; it knows {', '.join(sorted(known))}")
    return code


def detect_language(model: whisper.Whisper, features: Tensor, weights: Sequence[float] = (1,)) -> str:
    """By a vote of the windows in `features`, which count by `weights`."""
    votes = list(zip(model.detect_language(features.float())[1], weights, strict=True))
    return max(votes[0][0], key=lambda code: sum(weight * each[code] for each, weight in votes))


class TeacherForcer:
    """A batch of encoded windows, against which any texts can be decoded. `frames` gives each window's true length."""

    def __init__(self, model: whisper.Whisper, features: Tensor, frames: Sequence[int], language: str | None) -> None:
        self.model, self.frames, self.language = model, frames, language or detect_language(model, features)
        self.tokenizer = get_tokenizer(model.is_multilingual, num_languages=model.num_languages, language=self.language)
        self.sot_sequence = [*self.tokenizer.sot_sequence, self.tokenizer.no_timestamps]
        self._features = features.float()  # in half precision, cuDNN would plan attention anew for every length
        self._cross_kv: list[tuple[Tensor, Tensor]] = []  # for each layer that has run

    def _decode(self, tokens: Tensor, heads: Sequence[HeadIndex], need_states: bool) -> tuple[Tensor, Tensor]:
        """`tokens` is [windows, chunks, positions]. Returns the attention logits of `heads`, and the hidden states.

        They are [windows, heads, chunks × positions, frames] and [windows, chunks × positions, width]. Self-attention
        stays within a chunk, while all the chunks of a window share its keys and values.
        """
        decoder, logits = self.model.decoder, dict[HeadIndex, Tensor]()
        x = (decoder.token_embedding(tokens) + decoder.positional_embedding[: tokens.shape[2]]).flatten(1, 2)
        for layer, block in enumerate(decoder.blocks):
            cross = block.cross_attn
            if layer == len(self._cross_kv):
                self._cross_kv.append((cross.key(self._features), cross.value(self._features)))
            by_chunk = block.attn_ln(x).reshape(-1, tokens.shape[2], x.shape[2])
            x = x + block.attn(by_chunk, mask=decoder.mask)[0].reshape(x.shape)
            queries, (keys, values) = cross.query(block.cross_attn_ln(x)), self._cross_kv[layer]
            for head in (head for its_layer, head in heads if its_layer == layer):
                q, k = (each.unflatten(-1, (self.model.dims.n_text_head, -1))[:, :, head] for each in (queries, keys))
                logits[layer, head] = (q / math.sqrt(k.shape[-1])) @ k[:, : max(self.frames)].mT
            if not need_states and len(logits) == len(heads):
                break
            x = x + cross.out(cross.qkv_attention(queries, keys, values)[0])
            x = x + block.mlp(block.mlp_ln(x))
        if not heads:
            return x.new_empty(len(x), 0, x.shape[1], max(self.frames)), x
        return torch.stack([logits[head] for head in heads], 1), x

    def _chunks(self, text: list[int], size: int | None, history: History | None) -> list[tuple[list[int], int]]:
        """Split a long text into decoder inputs. Returns each input, and the position at which its new tokens begin."""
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
        """Each window's attention [heads, positions, frames] and hidden states, for `sot_sequence` and then its text.

        A text of more than `max_chunk` tokens is decoded in chunks. Each chunk follows as much of its history as fits,
        which by default is the preceding tokens. Without `need_states`, the decoder stops at the last requested head.
        """
        plans = [self._chunks(text, max_chunk, histories[at] if histories else None) for at, text in enumerate(texts)]
        length, count = max(len(own) for plan in plans for own, _ in plan), max(map(len, plans))
        tokens = np.zeros((len(texts), count, length), np.int64)  # the causal mask hides the padding
        is_new = np.zeros(tokens.shape, bool)
        for at, plan in enumerate(plans):
            for index, (own, first) in enumerate(plan):
                tokens[at, index, : len(own)], is_new[at, index, first : len(own)] = own, True
        attention: list[list[Tensor]] = [[] for _ in texts]
        states: list[list[Tensor]] = [[] for _ in texts]
        for some in np.array_split(np.arange(count), min(cdiv(count * length, _MAX_POSITIONS), count)):
            logits, last = self._decode(torch.from_numpy(tokens[:, some]).to(self.model.device), heads, need_states)
            new = [np.flatnonzero(each[some]) for each in is_new]
            on_device = torch.from_numpy(np.concatenate(new)).to(self.model.device).split(list(map(len, new)))
            for at, positions in enumerate(on_device):
                attention[at].append(logits[at, :, :, : self.frames[at]].index_select(1, positions).softmax(-1))
                states[at].append(last[at].index_select(0, positions))
        return [torch.cat(parts, 1) for parts in attention], [torch.cat(parts) for parts in states]

    @torch.no_grad()
    def token_probabilities(self, states: Sequence[Tensor], texts: Sequence[list[int]]) -> list[np.ndarray]:
        """Each token's probability among the text tokens, from the hidden states that `run` returned."""
        decoder, found, first = self.model.decoder, [], len(self.sot_sequence) - 1
        before = torch.cat([each[first : first + len(text)] for each, text in zip(states, texts, strict=True)])
        wanted = before.new_tensor([token for text in texts for token in text], dtype=torch.int64)
        vocabulary = decoder.token_embedding.weight[: self.tokenizer.eot]
        for part, tokens in zip(decoder.ln(before).split(256), wanted.split(256), strict=True):
            found.append((part @ vocabulary.T).float().softmax(-1).gather(1, tokens[:, None])[:, 0])
        return np.split(torch.cat(found).cpu().numpy(), np.cumsum([len(text) for text in texts[:-1]], dtype=int))
