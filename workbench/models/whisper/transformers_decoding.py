"""Replaces the token loops of transformers' `generate`, which still prepares the prompts, seeks and falls back."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import generation

from ...kernels._common.validation import Config
from ...reasons import Declined, decline
from . import transformers_version
from .decoder import Decoder
from .fast_path import check_input, run_engine
from .search import BeamStep, FilterOptions, Search, backtrack
from .transformers_layers import decoder_layers, untied_output

# Arguments that do not change the tokens. The encoder has run already, and it ignores `attention_mask`.
_IGNORED = {"attention_mask", "use_cache", "cache", "past_key_values", "cache_position", "logits_to_keep"}
_IGNORED |= {"encoder_outputs", "decoder_attention_mask", "tokenizer"}
# transformers' rule for ending a beam search depends on its version. Before 4.50, BeamScorer counted a beam that had
# just ended as one that might improve, and could stop at the last step without adding the unfinished beams. From 4.50
# to 4.53, every clip continues until all clips can stop.
_HAS_BEAM_SCORER = transformers_version() < (4, 50)
_CLIPS_END_TOGETHER = (4, 50) <= transformers_version() < (4, 54)


class _Call(NamedTuple):
    """Holds what `generate` passes to its loops."""

    prompt: Tensor
    processors: Any
    criteria: Any
    settings: Any
    features: Tensor
    steps: int
    eos: int
    pad: int
    output: Tensor | None  # the weight of an untied output layer


def _parse(model: Any, prompt: Tensor, processors: Any, criteria: Any, settings: Any, given: dict[str, Any]) -> _Call:
    if getattr(settings, "return_token_timestamps", None):
        raise decline("word_timestamps")
    for name, value in given.items():
        if name not in _IGNORED and value is not None and value is not False:
            raise decline("extra_argument", name)
    for name in ("output_attentions", "output_hidden_states", "output_logits", "return_dict_in_generate"):
        # For `logprob_threshold`, Whisper's `generate` asks for a dict, and reads only its scores.
        if getattr(settings, name, None) and not (name.startswith("return") and _needs_scores(settings)):
            raise decline("extra_option", name)
    if any(getattr(given.get(name), "get_seq_length", int)() for name in ("cache", "past_key_values")):
        raise decline("extra_argument", "a KV cache")
    if (mask := given.get("decoder_attention_mask")) is not None and not mask.all():
        raise decline("uneven_prompts")
    ends = {int(token) for each in criteria for token in getattr(each, "eos_token_id", ())}
    if len(ends) != 1 or criteria.max_length is None or (prompt[:, -1] == (eos := ends.pop())).any():
        raise decline("no_end")
    output = untied_output(model)
    check_input(features := given["encoder_outputs"][0])
    weight, steps = model.proj_out.weight, criteria.max_length - prompt.shape[1]
    if (features.dtype, features.shape[::2]) != (weight.dtype, (len(prompt), weight.shape[1])):
        raise decline("other_features")
    pad = eos if settings.pad_token_id is None else int(settings.pad_token_id)
    return _Call(prompt, processors, criteria, settings, features, steps, eos, pad, output)


def _needs_scores(settings: Any) -> bool:
    return getattr(settings, "logprob_threshold", None) is not None


def _filter_options(call: _Call, vocabulary: int) -> FilterOptions:
    """Translate the logits processors and stopping criteria into our filters. Decline any that we do not have."""
    options, length = FilterOptions(call.eos, vocabulary - 1), call.prompt.shape[1]
    for each in call.criteria:
        if type(each) not in (generation.MaxLengthCriteria, generation.EosTokenCriteria):
            raise decline("beam_processor", type(each).__name__)

    def existing(tokens: Tensor) -> list[int]:
        return [token for token in tokens.tolist() if 0 <= token < vocabulary]

    for each in call.processors:
        kind, changes = type(each), dict[str, Any]()
        if options.use_timestamps or getattr(each, "begin_index", length) != length:
            pass  # decline below; the timestamp rules must come last, as they depend on the other filters
        elif kind is generation.SuppressTokensLogitsProcessor:
            changes["suppressed"] = [*options.suppressed, *existing(each.suppress_tokens)]
        elif kind is generation.SuppressTokensAtBeginLogitsProcessor:
            changes["suppressed_first"] = [*options.suppressed_first, *existing(each.begin_suppress_tokens)]
        elif kind is generation.MinLengthLogitsProcessor and each.eos_token_id.tolist() == [call.eos]:
            changes["min_tokens"] = max(options.min_tokens, each.min_length - length)
        elif kind is generation.MinNewTokensLengthLogitsProcessor and each.eos_token_id.tolist() == [call.eos]:
            changes["min_tokens"] = max(options.min_tokens, each.prompt_length_to_skip + each.min_new_tokens - length)
        elif kind is generation.WhisperTimeStampLogitsProcessor and each._detect_timestamp_from_logprob:
            fits = each.eos_token_id == call.eos < each.timestamp_begin < vocabulary
            changes = {"use_timestamps": True, "timestamp_begin": each.timestamp_begin} if fits else {}
            options = options._replace(max_initial_timestamp_index=each.max_initial_timestamp_index)
        if not changes:
            raise decline("beam_processor", kind.__name__)
        options = options._replace(**changes)
    return options


def _run(
    model: Any, call: _Call, group: int, options: FilterOptions, config: Config, loop: Callable[[Search], Any]
) -> Any:
    def run(decoder: Decoder) -> Any:
        if call.steps < 1 or call.criteria.max_length > len(decoder.positions) + 1:
            raise decline("max_length")
        return loop(Search.start(decoder, call.features[::group], call.prompt[::group], group, options, config))

    module, features, output = model.model.decoder, call.features, call.output
    key = () if output is None else (output.data_ptr(), output.dtype, output.stride())
    return run_engine(model, module, lambda: Decoder(decoder_layers(module, output), features), features, run, key=key)


def _greedy(call: _Call, search: Search) -> Tensor:
    tokens = search.greedy(call.steps)
    tokens[(tokens == call.eos).cumsum(1) > 1] = call.pad
    return torch.cat([call.prompt, tokens.to(call.prompt)], 1)


def _with_their_processors(call: _Call, search: Search) -> Any:
    """Decode with transformers' own logits processors and stopping criteria, so that any of them works."""
    sequences: Any = call.prompt
    scores: Any = () if call.settings.return_dict_in_generate else None
    running = torch.ones_like(sequences[:, 0], dtype=torch.bool)
    while running.any():
        logits = search.logits if sequences is call.prompt else search.next_logits(sequences[:, -1])
        processed = call.processors(sequences, logits.to(sequences.device, torch.float32, copy=True))
        scores = None if scores is None else (*scores, processed)
        token = processed.softmax(-1).multinomial(1)[:, 0] if call.settings.do_sample else processed.argmax(-1)
        sequences = torch.cat([sequences, token.where(running, call.pad)[:, None]], 1)
        running &= ~call.criteria(sequences, scores)
    return sequences if scores is None else generation.GenerateEncoderDecoderOutput(sequences=sequences, scores=scores)


def sample(
    config: Config, model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any,
    generation_config: Any, **given: Any,
) -> Any:  # fmt: skip
    """Stand in for `_sample`, which does greedy decoding and sampling."""
    call = _parse(model, input_ids, logits_processor, stopping_criteria, generation_config, given)
    vocabulary = len(model.proj_out.weight)
    options, loop = FilterOptions(call.eos, vocabulary - 1), _with_their_processors
    if not (generation_config.do_sample or generation_config.return_dict_in_generate):
        with contextlib.suppress(Declined):
            options, loop = _filter_options(call, vocabulary), _greedy
    return _run(model, call, 1, options, config, lambda search: loop(call, search))


def _beam_search(call: _Call, search: Search) -> Tensor:
    size, penalty, early = search.batch.group, call.settings.length_penalty, call.settings.early_stopping
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in search.batch.active]  # the best first
    done_at, together = [0] * len(finished), _CLIPS_END_TOGETHER and early is not True

    def normalised(score: float, length: int) -> float:
        return float(np.float32(score) / np.float32(length**penalty))

    def keep(best: list[tuple[float, list[int]]], history: list[BeamStep], *, ending: bool) -> None:
        """Add hypotheses from the step's `size` best continuations: those that end, or else those that do not."""
        candidates = [(score, beam, True) for beam, score in enumerate(history[-1].ended)]
        candidates += [(score, beam, False) for beam, score in enumerate(history[-1].scores)]
        for score, beam, ends in sorted(candidates, key=lambda each: -each[0])[:size]:
            if ends == ending and (score > -math.inf or not best):
                tokens = [*backtrack(history[:-1], beam), call.eos] if ends else backtrack(history, beam)
                best.append((normalised(score, len(history)), tokens))
        best[:] = sorted(best, key=lambda each: -each[0])[:size]

    def is_done(clip: int, history: list[BeamStep]) -> bool:
        (step, length), best = (history[-1], len(history)), finished[clip]
        if together and 0 < min(done_at) == max(done_at) < length:  # all clips finished at an earlier step
            return True
        keep(best, history, ending=True)
        highest = max(step.scores[0], *step.ended) if _HAS_BEAM_SCORER else step.scores[0]
        reachable = normalised(highest, call.steps if early == "never" and penalty > 0 else length)
        if done := len(best) == size and (early is True or reachable <= best[-1][0]):
            done_at[clip] = length
        if length == call.steps and not (done and _HAS_BEAM_SCORER):
            keep(best, history, ending=False)
        return min(done_at) == length if together else done

    search.beam_search(call.steps, is_done, renormalise=False)
    wanted = call.settings.num_return_sequences or 1
    rows = [tokens for best in finished for _, tokens in (best * wanted)[:wanted]]
    longest, prompts = max(map(len, rows)), call.prompt[::size].repeat_interleave(wanted, 0)
    padded = [row + [call.pad or call.eos] * (longest - len(row)) for row in rows]
    return torch.cat([prompts, prompts.new_tensor(padded)], 1)


def beam_search(
    config: Config, model: Any, input_ids: Tensor, beam_scorer: object = None, *, logits_processor: Any,
    stopping_criteria: Any, generation_config: Any, **given: Any,
) -> Tensor:  # fmt: skip
    """Stand in for `_beam_search`. Before 4.50 it is also given a `beam_scorer`, which repeats the config."""
    call = _parse(model, input_ids, logits_processor, stopping_criteria, generation_config, given)
    if generation_config.do_sample or generation_config.return_dict_in_generate:
        raise decline("beam_sampling")
    options = _filter_options(call, len(model.proj_out.weight))
    return _run(model, call, generation_config.num_beams, options, config, lambda search: _beam_search(call, search))
