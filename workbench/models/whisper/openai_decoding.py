"""Replaces the token loop of openai-whisper's `DecodingTask`, which still parses options and ranks results."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import whisper.model
from torch import Tensor
from torch.nn import functional
from whisper import decoding

from ... import runtime
from ...kernels._common.validation import Config
from ...kernels.sampling.reference import apply_filters
from ...reasons import Declined, decline, warn_of
from .added_tokens import vocabulary_of
from .decoder import Decoder
from .fast_path import check_input, reported, run_engine
from .layers import check_not_monkeypatched
from .openai_layers import decoder_layers
from .search import BeamStep, FilterOptions, Search, backtrack

_BYPASSED_METHODS = {
    "DecodingTask": ["__init__", "_main_loop"],
    "PyTorchInference": ["logits", "rearrange_kv_cache"],
    **{name: ["update"] for name in ("GreedyDecoder", "BeamSearchDecoder")},
    **{name: ["apply"] for name in ("SuppressBlank", "SuppressTokens", "ApplyTimestampRules")},
}
FALLBACK = "Whisper's own decoding loop runs"
_KV_BYTES = 2 << 30  # the KV cache's budget on a CPU or under ZLUDA, where the memory's size is not known
Rows = tuple[Tensor, Tensor]  # the new tokens, and their summed log-probabilities


def filter_options(tokenizer: Any, whisper_filters: Sequence[Any]) -> FilterOptions:
    options = FilterOptions(tokenizer.eot, tokenizer.timestamp_begin)
    for each in whisper_filters:
        if isinstance(each, decoding.SuppressBlank):
            options = options._replace(suppressed_first=[*tokenizer.encode(" "), tokenizer.eot])
        elif isinstance(each, decoding.SuppressTokens):
            options = options._replace(suppressed=each.suppress_tokens)
        else:
            options = options._replace(
                use_timestamps=True, max_initial_timestamp_index=each.max_initial_timestamp_index
            )
    return options


def _greedy(search: Search, steps: int) -> Rows:
    return search.greedy(steps), search.state.sum_logprobs.to("cpu", copy=True)


def _sample(task: Any, search: Search, steps: int, drawn: list[Tensor] | None) -> Rows:
    """Sample tokens, so that a seed gives Whisper's own samples.

    With `best_of`, every clip gets the noise that it would draw alone. If a batch runs in parts, `drawn` keeps each
    step's noise for the later parts.
    """
    state, logits, found = search.state, search.logits, []
    token, draws = state.last_token, task.n_group if task.n_group > 1 else len(logits)
    for step in range(steps):
        logits = apply_filters(search.next_logits(token) if step else logits, search.filters)
        if drawn and step < len(drawn):
            noise = drawn[step]
        else:
            noise = logits.new_empty(draws, logits.shape[1]).exponential_()  # as in torch.multinomial
            if drawn is not None:
                drawn.append(noise)
        probabilities, ended = (logits / task.options.temperature).softmax(-1), token == state.eot
        token = (probabilities.view(-1, *noise.shape) / noise).argmax(-1).flatten()
        state.sum_logprobs.add_(logits.log_softmax(-1).gather(1, token[:, None])[:, 0].masked_fill_(ended, 0))
        found.append(token.masked_fill_(ended, state.eot))
        torch.any((token != state.eot).view(-1, task.n_group), 1, out=search.batch.active)
        if not search.batch.active.any():
            break
    return torch.stack(found, 1).cpu(), state.sum_logprobs.to("cpu", copy=True)


def _beam_search(task: Any, search: Search, steps: int, prompts: list[list[int]]) -> Rows:
    """Return the beams that have not ended, and add the ended beams to the task's `finished_sequences`."""
    eot, wanted = search.state.eot, task.decoder.max_candidates
    finished: list[dict[tuple[int, ...], float]] = [{} for _ in prompts]

    def is_done(clip: int, history: list[BeamStep]) -> bool:
        ends = [(score, beam) for beam, score in enumerate(history[-1].ended) if score > history[-1].scores[-1]]
        for score, beam in sorted(ends, key=lambda end: -end[0])[: wanted - len(finished[clip])]:
            finished[clip][(*prompts[clip], *backtrack(history[:-1], beam), eot)] = score
        return len(finished[clip]) >= wanted

    histories = search.beam_search(steps, is_done, renormalise=True)
    task.decoder.finished_sequences += finished
    longest = max(map(len, histories))
    rows = [backtrack(each, beam) + [eot] * (longest - len(each)) for each in histories for beam in range(task.n_group)]
    scores = [score for history in histories for score in history[-1].scores]
    return torch.tensor(rows, device="cpu"), torch.tensor(scores, dtype=torch.float32, device="cpu")


def _clips_at_once(decoder: Decoder, features: Tensor, group: int) -> int:
    """Return how many clips' beams fit in the KV cache. It ignores how much memory is free, to be reproducible."""
    budget = _KV_BYTES
    if features.is_cuda and not runtime.under_zluda(features.device):
        budget = torch.cuda.get_device_properties(features.device).total_memory // 4
    return max(1, budget // decoder.kv_bytes(features.shape[1], group)) if group > 1 else len(features)


def main_loop(
    decoder: Decoder, task: Any, features: Tensor, prompts: Tensor, config: Config
) -> tuple[Tensor, Tensor, list[float]]:
    """Decode each clip from its features and its prompt.

    Return the tokens [rows, length], the summed log-probability and the no-speech probability of each beam or sample.
    """
    tokenizer, group, parts, no_speech = task.tokenizer, task.n_group, [], []
    options = filter_options(tokenizer, task.logit_filters)
    steps = min(task.sample_len, task.n_ctx + 1 - prompts.shape[1])
    size = _clips_at_once(decoder, features, group)
    drawn = list[Tensor]() if size < len(features) else None
    task.decoder.finished_sequences = []
    for some, prompt in zip(features.split(size), prompts.split(size), strict=True):
        search = Search.start(decoder, some, prompt, group, options, config, task.sot_index)
        if on_prefill := getattr(task, "on_prefill", None):
            on_prefill(search.logits[::group])
        if task.options.beam_size is not None:
            parts.append(_beam_search(task, search, steps, prompt.tolist()))
        elif task.options.temperature:
            parts.append(_sample(task, search, steps, drawn))
        else:
            parts.append(_greedy(search, steps))
        if tokenizer.no_speech is None:
            no_speech += [math.nan] * len(some)
        else:
            no_speech += search.other_logits.float().softmax(-1)[:, tokenizer.no_speech].tolist()
    longest = max(tokens.shape[1] for tokens, _ in parts)
    tokens = torch.cat([functional.pad(each, (0, longest - each.shape[1]), value=tokenizer.eot) for each, _ in parts])
    tokens = torch.cat([prompts.cpu().repeat_interleave(group, 0), tokens], 1)
    return tokens, torch.cat([sums for _, sums in parts]), [each for each in no_speech for _ in range(group)]


def check_sdpa_is_on(warns: bool = True) -> None:
    if not whisper.model.MultiHeadAttention.use_sdpa:
        raise decline("sdpa_off", warns=warns)


def check_loop_is_stock(model: Any) -> None:
    check_not_monkeypatched(decoding, _BYPASSED_METHODS)
    check_sdpa_is_on()
    if getattr(model.install_kv_cache_hooks, "__globals__", None) is not vars(whisper.model):
        raise decline("monkeypatched", "install_kv_cache_hooks")


class _FastLoop:
    """Overrides DecodingTask's token loop. It also repeats features for each beam, which `run` needs but omits."""

    config: Config
    reports: bool  # whether the model's patch shows how it ran
    prompts: list[list[int]] | None = None  # one prompt per clip, each as long as the prompt in the options
    on_prefill: Callable[[Tensor], object] | None = None  # called with the clips' first logits, before any filter

    def _get_audio_features(self: Any, mel: Tensor) -> Tensor:
        self._features = features = super()._get_audio_features(mel)  # type: ignore[misc]
        return features.repeat_interleave(self.n_group, 0) if len(mel) > 1 and self.n_group > 1 else features

    def _detect_language(self: Any, features: Tensor, tokens: Tensor) -> Any:
        if self.prompts:  # this is the only method to which `run` passes each clip's tokens before decoding
            tokens[:, 1 : 1 + len(self.prompts[0])] = tokens.new_tensor(self.prompts)
        return super()._detect_language(self._features, tokens)  # type: ignore[misc]

    def run(self: Any, mel: Tensor) -> list[Any]:
        results = super().run(mel)  # type: ignore[misc]
        return [
            dataclasses.replace(each, audio_features=own) for each, own in zip(results, self._features, strict=True)
        ]

    def _main_loop(self: Any, features: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, list[float]]:
        def build() -> Decoder:
            layers = decoder_layers(self.model.decoder)
            return Decoder(layers._replace(embedding=vocabulary_of(self.model).parts(layers.embedding[0])), features)

        def call(decoder: Decoder) -> Any:
            if self.sample_len < 1 or not tokens.numel() or max(tokens.shape[1], self.n_ctx) > len(decoder.positions):
                raise decline("nothing_to_decode")
            return main_loop(decoder, self, self._features, tokens[:: self.n_group], self.config)

        def fast_loop() -> Any:
            check_loop_is_stock(self.model)
            check_input(features)
            return run_engine(self.model, self.model.decoder, build, features, call)

        try:
            return reported(lambda model: fast_loop(), self.model) if self.reports else fast_loop()
        except Declined as declined:
            warn_of(declined.reason, FALLBACK)
        return super()._main_loop(features, tokens)  # type: ignore[misc]


def task_class(current: type, config: Config, reports: bool = False) -> type:
    """Return a subclass of a DecodingTask that has our token loop."""
    return type(current.__name__, (_FastLoop, current), {"config": config, "reports": reports})
