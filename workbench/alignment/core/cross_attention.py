"""Runs Whisper on texts that are already known, and keeps its cross-attention. The model is not hooked or changed."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import whisper
from torch import Tensor
from whisper.tokenizer import LANGUAGES, TO_LANGUAGE_CODE, get_tokenizer

from ...kernels.attention.reference import attend

HeadName = tuple[int, int]  # a layer of the decoder, and a head in it
History = Callable[[int], list[int]]
FRAME = 0.02  # seconds


def language_code(model: whisper.Whisper, language: str | None) -> str | None:
    """None where the language is still to be detected."""
    known = list(LANGUAGES)[: model.num_languages] if model.is_multilingual else ["en"]
    if language is None:
        return None if model.is_multilingual else "en"
    code = TO_LANGUAGE_CODE.get(language.lower(), language.lower()) if isinstance(language, str) else None
    if code not in known:
        raise ValueError(f"this model does not know the language {language!r}; it knows {', '.join(sorted(known))}")
    return code


@torch.no_grad()
def encoded(model: whisper.Whisper, mels: Tensor) -> Tensor:
    """In the type of `mels`, unless half precision overflows, as it does on some older cards."""
    features = model.encoder(mels.to(model.device))
    if features.isfinite().all():
        return features
    if mels.dtype == torch.float32:
        raise ValueError("the model's encoder gives NaN or infinity, so its weights are damaged")
    return encoded(model, mels.float())


def likeliest_language(model: whisper.Whisper, features: Tensor) -> str:
    chances = model.detect_language(features.float())[1]
    return max(chances[0], key=lambda code: sum(each[code] for each in chances))


class Reader:
    """A batch of encoded windows, each of so many `frames`, against which any texts can be read."""

    def __init__(self, model: whisper.Whisper, features: Tensor, frames: Sequence[int], language: str | None) -> None:
        self.model, self.frames, self.language = model, frames, language or likeliest_language(model, features)
        self.tokenizer = get_tokenizer(model.is_multilingual, num_languages=model.num_languages, language=self.language)
        self.opening = [*self.tokenizer.sot_sequence, self.tokenizer.no_timestamps]
        self._features = features.float()  # in half precision, cuDNN would plan attention anew for every length
        self._memory: dict[int, list[Tensor]] = {}  # each layer's keys and values

    def _decode(self, texts: list[list[int]], heads: Sequence[HeadName], whole: bool) -> tuple[Tensor, Tensor]:
        """The decoder's forward pass, with the logits [windows, heads, positions, frames] of `heads` spelled out."""
        decoder, count, found = self.model.decoder, self.model.dims.n_text_head, {}
        tokens = np.zeros((len(texts), max(map(len, texts))), np.int64)  # no position sees the padding after it
        for row, text in zip(tokens, texts, strict=True):
            row[: len(text)] = text
        x = decoder.token_embedding(torch.from_numpy(tokens).to(self.model.device))
        x = x + decoder.positional_embedding[: x.shape[1]]
        for layer, block in enumerate(decoder.blocks):
            cross = block.cross_attn
            if layer not in self._memory:
                self._memory[layer] = [project(self._features) for project in (cross.key, cross.value)]
            keys, values = self._memory[layer]
            x = x + block.attn(block.attn_ln(x), mask=decoder.mask)[0]
            queries = cross.query(block.cross_attn_ln(x))
            for name in heads:
                if name[0] == layer:
                    query, key = (each.unflatten(-1, (count, -1))[:, :, name[1]] for each in (queries, keys))
                    found[name] = (query / math.sqrt(key.shape[-1])) @ key[:, : max(self.frames)].mT
            if not whole and len(found) == len(heads):
                break
            x = x + cross.out(attend(queries, keys, values, count))
            x = x + block.mlp(block.mlp_ln(x))
        logits = [found[name] for name in heads]
        return torch.stack(logits, 1) if heads else x.new_empty(len(x), 0, x.shape[1], max(self.frames)), x

    def _passes(self, tokens: list[int], longest: int, history: History | None) -> list[tuple[list[int], int]]:
        """The input of each pass, and where its new positions begin."""
        room = self.model.dims.n_text_ctx - len(self.opening)
        count = 1 if len(tokens) <= min(longest, room) else math.ceil(len(tokens) / min(longest, room // 2))
        passes = []
        for index in range(count):
            start, stop = index * len(tokens) // count, (index + 1) * len(tokens) // count
            before = (history(start) if history else tokens[:start])[-(room - stop + start) :] if index else []
            passes.append((self.opening + before + tokens[start:stop], len(self.opening + before) if index else 0))
        return passes

    @torch.no_grad()
    def read(
        self,
        texts: Sequence[list[int]],
        heads: Sequence[HeadName],
        *,
        longest: int = 444,
        histories: Sequence[History] = (),
        whole: bool = True,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """For each window, attention [heads, positions, frames] and the last states, for `self.opening` and its text.

        More than `longest` tokens go in several passes. Each follows as much as fits of its history, which by default
        is the tokens before it. Without `whole`, the decoder stops after the last of the heads.
        """
        plans = [self._passes(text, longest, histories[at] if histories else None) for at, text in enumerate(texts)]
        attention: list[list[Tensor]] = [[] for _ in texts]
        states: list[list[Tensor]] = [[] for _ in texts]
        for index in range(max(map(len, plans))):
            passes = [plan[index] if index < len(plan) else ([], 0) for plan in plans]
            logits, last = self._decode([tokens for tokens, _ in passes], heads, whole)
            for at, (tokens, new) in enumerate(passes):
                attention[at].append(logits[at, :, new : len(tokens), : self.frames[at]])
                states[at].append(last[at, new : len(tokens)])
        return [torch.cat(parts, 1).softmax(-1) for parts in attention], [torch.cat(parts) for parts in states]

    @torch.no_grad()
    def chances(self, states: Sequence[Tensor], texts: Sequence[list[int]]) -> list[np.ndarray]:
        """The probability of each token among all text tokens, from the states that `read` gave for them."""
        decoder, found, first = self.model.decoder, [], len(self.opening) - 1
        before = torch.cat([each[first : first + len(text)] for each, text in zip(states, texts, strict=True)])
        wanted = before.new_tensor([token for text in texts for token in text], dtype=torch.int64)
        vocabulary = decoder.token_embedding.weight[: self.tokenizer.eot]
        for part, tokens in zip(decoder.ln(before).split(256), wanted.split(256), strict=True):
            found.append((part @ vocabulary.T).float().softmax(-1).gather(1, tokens[:, None])[:, 0])
        return np.split(torch.cat(found).cpu().numpy(), np.cumsum([len(text) for text in texts[:-1]], dtype=int))
