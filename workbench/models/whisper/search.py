"""The token loop that replaces `DecodingTask._main_loop`: greedy decoding, temperature sampling and beam search."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from whisper import decoding

from ...kernels import sampling
from ...kernels._common.validation import Config
from ...kernels.sampling.reference import SEGMENT_BEGUN, SEGMENT_ENDED, START, DecodeState, LogitFilters, apply_filters
from .._common.cuda_graphs import GraphedCall, capture_lock
from .decoder import DecodeBatch, Decoder

_STEPS_PER_SYNC = 4  # checking for EOT stalls the GPU, and extra steps only append more EOT


class Search:
    """The buffers and graphs for one batch shape. Whisper's `task` supplies the options, and ranks the results."""

    def __init__(self, decoder: Decoder, task: Any, features: Tensor, config: Config) -> None:
        self.batch = batch = DecodeBatch(decoder, features.shape[0], features.shape[1], task.n_group, config)
        count, tokenizer = len(batch.token), task.tokenizer
        self.filters = new_filters(count, len(batch.embedding), tokenizer.timestamp_begin, features.device)
        tokens, sum_logprobs = batch.token.new_zeros(count, len(batch.positions) + 1), batch.token.float()
        self.state = DecodeState(batch.token, batch.position, tokens, sum_logprobs, tokenizer.eot)
        self._graphed_step = GraphedCall(decoder.graphs.pool)

    def _next_logits(self, token: Tensor) -> Tensor:
        sampling.reference.append_token(token, self.filters, self.state)
        return apply_filters(self.batch.graphed_decode_one_token(), self.filters)

    def greedy(self, task: Any, tokens: Tensor, logits: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """Token selection is captured in the graph too, so consecutive steps need no round trip to the host."""
        batch, state, backend = self.batch, self.state, self.batch.backend
        state.tokens[:, : tokens.shape[1]] = tokens
        state.sum_logprobs.zero_()
        sampling.greedy_step(logits, self.filters, state, backend)
        taken, sync_every = 1, 1 if logits.is_cpu else _STEPS_PER_SYNC
        while taken < steps and (taken % sync_every or set(state.last_token.tolist()) != {state.eot}):
            self._graphed_step(lambda: sampling.greedy_step(batch.decode_one_token(), self.filters, state, backend))
            taken += 1
        return state.tokens[:, : tokens.shape[1] + taken].to("cpu", copy=True), state.sum_logprobs.to("cpu", copy=True)

    def sample(self, task: Any, tokens: Tensor, logits: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """Whisper's own sampler draws the tokens, so a given seed produces the same text as before."""
        sum_logprobs = torch.zeros_like(self.state.sum_logprobs)
        for step in range(steps):
            logits = self._next_logits(tokens[:, -1]) if step else apply_filters(logits, self.filters)
            with capture_lock if logits.is_cuda else contextlib.nullcontext():
                tokens, completed = task.decoder.update(tokens, logits, sum_logprobs)
            if completed:
                break
        return tokens.cpu(), sum_logprobs.cpu()

    def beam_search(self, task: Any, tokens: Tensor, logits: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """For one clip. Each step copies every beam's top beam_size + 1 continuations to the host, which ranks them."""
        beam_size, max_finished = task.decoder.beam_size, task.decoder.max_candidates
        # each is (tokens, log-probability, parent row)
        beams = [(tuple(prompt), 0.0, row) for row, prompt in enumerate(tokens.tolist())]
        finished: dict[tuple[int, ...], float] = {}
        for step in range(steps):
            if step:
                token, parents = self.batch.token.new_tensor([(sequence[-1], row) for sequence, _, row in beams]).T
                self.batch.reorder_beams(parents, len(beams[0][0]) - 1)
                for each in (self.filters.phase, self.filters.last_timestamp):  # each beam has its own filter state
                    each.copy_(each[parents])
            logits = self._next_logits(token) if step else apply_filters(logits, self.filters)
            logprobs, top_tokens = (each.cpu() for each in logits.log_softmax(-1).topk(beam_size + 1))
            scores = logprobs + logprobs.new_tensor([[score] for _, score, _ in beams])
            candidates = {  # a dict, because the beams start out identical, and duplicates must count once
                (*beams[row][0], candidate): (score, row)
                for row, each in enumerate(zip(top_tokens.tolist(), scores.tolist(), strict=True))
                for candidate, score in zip(*each, strict=True)
            }
            beams = []
            for sequence, (score, row) in sorted(candidates.items(), key=lambda item: item[1][0], reverse=True):
                if sequence[-1] != self.state.eot:
                    beams.append((sequence, score, row))
                elif len(finished) < max_finished:
                    finished[sequence] = score
                if len(beams) == beam_size:
                    break
            if len(finished) >= max_finished:
                break
        task.decoder.finished_sequences = [finished]
        sequences, sum_logprobs, _ = zip(*beams, strict=True)
        return torch.tensor(sequences, device="cpu"), logprobs.new_tensor(sum_logprobs)


def main_loop(
    decoder: Decoder, task: Any, features: Tensor, tokens: Tensor, config: Config
) -> tuple[Tensor, Tensor, list[float]]:
    """Returns each row's tokens, summed log-probability and no-speech probability."""
    key = (features.shape, task.n_group, task.tokenizer.timestamp_begin, *config.items())
    search = decoder.graphs.get(key, lambda: Search(decoder, task, features, config))
    reset_filters(search.filters, task.logit_filters)
    decoder.weights.refresh()
    sot_logits, logits = search.batch.prefill(features.contiguous(), tokens, (task.sot_index, -1))
    steps = min(task.sample_len, task.n_ctx + 1 - tokens.shape[1])
    without_beams = search.sample if task.options.temperature else search.greedy
    method = without_beams if task.options.beam_size is None else search.beam_search
    found, sum_logprobs = method(task, tokens, logits.contiguous(), steps)
    if task.tokenizer.no_speech is None:
        return found, sum_logprobs, [math.nan] * len(tokens)
    return found, sum_logprobs, sot_logits.float().softmax(-1)[:, task.tokenizer.no_speech].tolist()


def new_filters(count: int, tokens: int, timestamp_begin: int, device: torch.device) -> LogitFilters:
    mask, use_timestamps = (torch.zeros(shape, dtype=torch.bool, device=device) for shape in ((4, tokens), (1,)))
    phase, last_timestamp = torch.zeros((2, count), dtype=torch.int64, device=device)
    return LogitFilters(mask, use_timestamps, phase, last_timestamp, timestamp_begin)


def reset_filters(filters: LogitFilters, whisper_filters: Sequence[Any]) -> None:
    """Translate Whisper's logit filters into `filters`. It works in place, because a CUDA graph holds the addresses."""
    mask, first, use_timestamps = np.zeros(filters.suppress_mask.shape, bool), filters.timestamp_begin, False
    for each in whisper_filters:
        if isinstance(each, decoding.SuppressBlank):
            mask[START, [*each.tokenizer.encode(" "), each.tokenizer.eot]] = True
        elif isinstance(each, decoding.SuppressTokens):
            mask[:, each.suppress_tokens] = True
        else:
            use_timestamps = True
            mask[:, each.tokenizer.no_timestamps] = True
            mask[START, :first] = mask[SEGMENT_BEGUN, first:] = mask[SEGMENT_ENDED, : each.tokenizer.eot] = True
            if each.max_initial_timestamp_index is not None:
                mask[START, first + each.max_initial_timestamp_index + 1 :] = True
    filters.suppress_mask.copy_(torch.from_numpy(mask))
    filters.use_timestamps.fill_(use_timestamps)
    filters.phase.fill_(START)
    filters.last_timestamp.fill_(first - 1)
