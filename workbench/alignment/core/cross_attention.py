"""Teacher forcing: runs Whisper's decoder on a known text, and returns its cross-attention."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import whisper
from torch import Tensor
from whisper.tokenizer import LANGUAGES, TO_LANGUAGE_CODE, get_tokenizer

from ...kernels._common.torch_internals import uncompiled
from ...models._common.class_swap import shallow_clone

HeadIndex = tuple[int, int]  # (decoder layer, head)
History = Callable[[int], list[int]]  # from a token's index to the context that should precede it
FRAME_SECONDS = 0.02  # the duration of one encoder frame


def language_code(model: whisper.Whisper, language: str | None) -> str | None:
    """Validate a language code or name. Returns None if the language is still to be detected."""
    known = list(LANGUAGES)[: model.num_languages] if model.is_multilingual else ["en"]
    if language is None:
        return None if model.is_multilingual else "en"
    code = TO_LANGUAGE_CODE.get(language.lower(), language.lower()) if isinstance(language, str) else None
    if code not in known:
        raise ValueError(f"this model does not know the language {language!r}; it knows {', '.join(sorted(known))}")
    return code


@torch.no_grad()
def encode(model: whisper.Whisper, mels: Tensor) -> Tensor:
    """Run the encoder in the dtype of `mels`, and again in float32 if that overflows, as on some older cards."""
    features = model.encoder(mels.to(model.device))
    if features.isfinite().all():
        return features
    if mels.dtype == torch.float32:
        raise ValueError("the model's encoder gives NaN or infinity, so its weights are damaged")
    return encode(model, mels.float())


def detect_language(model: whisper.Whisper, features: Tensor) -> str:
    probabilities = model.detect_language(features.float())[1]
    return max(probabilities[0], key=lambda code: sum(each[code] for each in probabilities))


class _AllHeadsRecorded(Exception):
    """Stops the decoder early."""


class TeacherForcer:
    """A batch of encoded windows, against which any texts can be decoded. `frames` gives each window's true length."""

    def __init__(self, model: whisper.Whisper, features: Tensor, frames: Sequence[int], language: str | None) -> None:
        self.model, self.frames, self.language = model, frames, language or detect_language(model, features)
        self.tokenizer = get_tokenizer(model.is_multilingual, num_languages=model.num_languages, language=self.language)
        self.sot_sequence = [*self.tokenizer.sot_sequence, self.tokenizer.no_timestamps]
        self._features = features.float()  # in half precision, cuDNN would plan attention anew for every length
        self._blocks = [shallow_clone(uncompiled(block)) for block in model.decoder.blocks]
        for block in self._blocks:
            block.cross_attn = shallow_clone(block.cross_attn)
            block.cross_attn.query = shallow_clone(block.cross_attn.query)
            for part in (block, block.cross_attn):  # a `forward` set on the instance would call the original
                vars(part).pop("forward", None)
        self._cross_kv: dict[Any, Tensor] = {}  # Whisper's `kv_cache`: from a projection module to its output

    def _decode(self, texts: list[list[int]], heads: Sequence[HeadIndex], need_states: bool) -> tuple[Tensor, Tensor]:
        """Returns the attention logits [windows, heads, positions, frames] of `heads`, and the last hidden states.

        Whisper's own blocks do the work. We hook clones of them, so the model, and any other thread, is unaffected.
        """
        decoder, logits = self.model.decoder, dict[HeadIndex, Tensor]()

        def record(layer: int, keys: Tensor, module: object, inputs: object, queries: Tensor) -> None:
            for head in (head for its_layer, head in heads if its_layer == layer):
                q, k = (each.unflatten(-1, (self.model.dims.n_text_head, -1))[:, :, head] for each in (queries, keys))
                logits[layer, head] = (q / math.sqrt(k.shape[-1])) @ k[:, : max(self.frames)].mT
            if not need_states and len(logits) == len(heads):
                raise _AllHeadsRecorded

        tokens = np.zeros((len(texts), max(map(len, texts))), np.int64)  # the causal mask hides the padding
        for row, text in zip(tokens, texts, strict=True):
            row[: len(text)] = text
        x = decoder.token_embedding(torch.from_numpy(tokens).to(self.model.device))
        x = x + decoder.positional_embedding[: x.shape[1]]
        with contextlib.suppress(_AllHeadsRecorded):
            for layer, block in enumerate(self._blocks):
                cross = block.cross_attn
                if cross.key not in self._cross_kv:
                    self._cross_kv |= {project: project(self._features) for project in (cross.key, cross.value)}
                with cross.query.register_forward_hook(functools.partial(record, layer, self._cross_kv[cross.key])):
                    x = block.forward(x, self._features, mask=decoder.mask, kv_cache=self._cross_kv)
        if not heads:
            return x.new_empty(len(x), 0, x.shape[1], max(self.frames)), x
        return torch.stack([logits[head] for head in heads], 1), x

    def _chunks(self, tokens: list[int], max_chunk: int, history: History | None) -> list[tuple[list[int], int]]:
        """Split a long text into decoder inputs. Returns each input, and the position at which its new tokens begin."""
        capacity = self.model.dims.n_text_ctx - len(self.sot_sequence)
        count = 1 if len(tokens) <= min(max_chunk, capacity) else math.ceil(len(tokens) / min(max_chunk, capacity // 2))
        chunks = []
        for index in range(count):
            start, stop = index * len(tokens) // count, (index + 1) * len(tokens) // count
            before = (history(start) if history else tokens[:start])[-(capacity - stop + start) :] if index else []
            prefix = self.sot_sequence + before
            chunks.append((prefix + tokens[start:stop], len(prefix) if index else 0))
        return chunks

    @torch.no_grad()
    def run(
        self,
        texts: Sequence[list[int]],
        heads: Sequence[HeadIndex],
        *,
        max_chunk: int = 444,
        histories: Sequence[History] = (),
        need_states: bool = True,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each window's attention [heads, positions, frames] and hidden states, for `sot_sequence` and then its text.

        A text of more than `max_chunk` tokens is decoded in chunks. Each chunk follows as much of its history as fits,
        which by default is the preceding tokens. Without `need_states`, the decoder stops at the last requested head.
        """
        plans = [self._chunks(text, max_chunk, histories[at] if histories else None) for at, text in enumerate(texts)]
        attention: list[list[Tensor]] = [[] for _ in texts]
        states: list[list[Tensor]] = [[] for _ in texts]
        for index in range(max(map(len, plans))):
            chunks = [plan[index] if index < len(plan) else ([], 0) for plan in plans]
            logits, last = self._decode([tokens for tokens, _ in chunks], heads, need_states)
            for at, (tokens, new) in enumerate(chunks):
                attention[at].append(logits[at, :, new : len(tokens), : self.frames[at]])
                states[at].append(last[at, new : len(tokens)])
        return [torch.cat(parts, 1).softmax(-1) for parts in attention], [torch.cat(parts) for parts in states]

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
