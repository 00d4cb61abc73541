"""Runs Whisper on a text that is already known, and keeps its cross-attention. The model is not hooked or changed."""

import math
from collections.abc import Callable, Sequence

import torch
import whisper
from torch import Tensor
from whisper.tokenizer import LANGUAGES, TO_LANGUAGE_CODE, get_tokenizer

HeadName = tuple[int, int]  # a layer of the decoder, and a head in it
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


class Reader:
    """One window of audio, encoded once, against which any text can be read."""

    @torch.no_grad()
    def __init__(self, model: whisper.Whisper, mel: Tensor, frames: int, language: str | None) -> None:
        features = model.encoder(mel[None].to(model.device))
        if not features.isfinite().all():
            raise ValueError("the model's encoder gives NaN or infinity, so its weights are damaged")
        if language is None:
            chances = model.detect_language(features)[1][0]
            language = max(chances, key=chances.get)
        self.model, self.frames, self.language = model, frames, language
        self.tokenizer = get_tokenizer(model.is_multilingual, num_languages=model.num_languages, language=language)
        self.opening = [*self.tokenizer.sot_sequence, self.tokenizer.no_timestamps]
        self._features = features
        self._memory: dict[int, list[Tensor]] = {}  # each layer's keys and values

    def encode(self, text: str) -> list[int]:
        """A text such as <|endoftext|> stays text."""
        return self.tokenizer.encoding.encode_ordinary(text)

    def _by_head(self, x: Tensor) -> Tensor:
        return x[0].unflatten(-1, (self.model.dims.n_text_head, -1)).transpose(0, 1)

    def _decode(self, tokens: list[int], heads: Sequence[HeadName], layers: int) -> tuple[Tensor, Tensor]:
        """The decoder's forward pass, but for the cross-attention, which is spelled out so that it can be seen."""
        decoder, scores = self.model.decoder, {}
        x = decoder.token_embedding(torch.tensor([tokens], device=self.model.device))
        x = (x + decoder.positional_embedding[: len(tokens)]).to(self._features.dtype)
        for layer, block in enumerate(decoder.blocks[:layers]):
            cross = block.cross_attn
            if layer not in self._memory:
                self._memory[layer] = [self._by_head(project(self._features)) for project in (cross.key, cross.value)]
            keys, values = self._memory[layer]
            x = x + block.attn(block.attn_ln(x), mask=decoder.mask)[0]
            queries = self._by_head(cross.query(block.cross_attn_ln(x)))
            logits = queries @ keys.mT / math.sqrt(keys.shape[-1])
            for name in heads:
                if name[0] == layer:
                    scores[name] = logits[name[1], :, : self.frames].float().softmax(-1)
            x = x + cross.out((logits.softmax(-1) @ values).transpose(0, 1).flatten(1)[None])
            x = x + block.mlp(block.mlp_ln(x))
        attention = torch.stack([scores[name] for name in heads]) if heads else x.new_empty(0, len(tokens), self.frames)
        return attention, x[0]

    @torch.no_grad()
    def read(
        self,
        tokens: list[int],
        heads: Sequence[HeadName],
        *,
        longest: int = 444,
        history: Callable[[int], list[int]] | None = None,
        whole: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Attention [heads, positions, frames], and the decoder's last states, for `self.opening` and then `tokens`.

        More than `longest` tokens go in several passes. Each follows as much as fits of `history(start)`, which by
        default is the tokens before it. Without `whole`, the decoder stops after the last of the heads.
        """
        room = self.model.dims.n_text_ctx - len(self.opening)
        passes = 1 if len(tokens) <= min(longest, room) else math.ceil(len(tokens) / min(longest, room // 2))
        layers = self.model.dims.n_text_layer if whole else 1 + max(layer for layer, _ in heads)
        attention, states = [], []
        for index in range(passes):
            start, stop = index * len(tokens) // passes, (index + 1) * len(tokens) // passes
            before = (history(start) if history else tokens[:start])[-(room - stop + start) :] if index else []
            seen, last = self._decode(self.opening + before + tokens[start:stop], heads, layers)
            new = slice(start - stop if index else 0, None)
            attention.append(seen[:, new])
            states.append(last[new])
        return torch.cat(attention, 1), torch.cat(states)

    @torch.no_grad()
    def chances(self, states: Tensor, tokens: list[int]) -> Tensor:
        """The probability of each token among all text tokens, from the states that `read` gave for them."""
        decoder, found = self.model.decoder, []
        before = decoder.ln(states[len(self.opening) - 1 :][: len(tokens)])
        vocabulary = decoder.token_embedding.weight[: self.tokenizer.eot].to(before.dtype)
        for part, wanted in zip(
            before.split(448), before.new_tensor(tokens, dtype=torch.int64).split(448), strict=True
        ):
            found.append((part @ vocabulary.T).float().softmax(-1).gather(1, wanted[:, None])[:, 0])
        return torch.cat(found).cpu()
