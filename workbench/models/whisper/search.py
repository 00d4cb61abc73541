"""The loop that picks tokens: greedy, sampled or by beams. It takes the place of `DecodingTask._main_loop`."""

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
from ...kernels.sampling.reference import SEGMENT_BEGUN, SEGMENT_ENDED, START, Lines, Rules, allowed, append
from .._common.cuda_graphs import Replay, capturing, switches
from .decoder import Decoder, Rows

_MOST_SEARCHES = 8
_STEPS_A_LOOK = 4  # asking whether all rows have ended stalls the GPU; a step too many only appends more ends


class Search:
    """All that one shape of call needs. Whisper's `task` says what to do, and later ranks what was found."""

    def __init__(self, decoder: Decoder, task: Any, features: Tensor, hints: Config) -> None:
        self.rows = rows = Rows(decoder, features.shape[0], features.shape[1], task.n_group, hints)
        count, tokenizer = len(rows.token), task.tokenizer
        self.rules = blank_rules(count, len(rows.table), tokenizer.timestamp_begin, features.device)
        tokens, sums = rows.token.new_zeros(count, len(rows.positions) + 1), rows.token.float()
        self.lines = Lines(rows.token, rows.position, tokens, sums, tokenizer.eot)
        self.replay = Replay(decoder.recorder)

    def _after(self, token: Tensor) -> Tensor:
        append(token, self.rules, self.lines)
        return allowed(self.rows.replayed_step(), self.rules)

    def greedy(self, task: Any, tokens: Tensor, logits: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """The choice is in the graph too, so steps follow each other with no word from the host."""
        lines, backend = self.lines, self.rows.backend
        lines.tokens[:, : tokens.shape[1]] = tokens
        lines.sums.zero_()
        sampling.take_the_best(logits, self.rules, lines, backend)
        taken, look = 1, 1 if logits.is_cpu else _STEPS_A_LOOK
        while taken < steps and (taken % look or set(lines.last.tolist()) != {lines.end}):
            self.replay(lambda: sampling.take_the_best(self.rows.step(), self.rules, lines, backend))
            taken += 1
        return lines.tokens[:, : tokens.shape[1] + taken].to("cpu", copy=True), lines.sums.to("cpu", copy=True)

    def sample(self, task: Any, tokens: Tensor, logits: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """Whisper draws, so that a seed gives what it always gave."""
        sums = torch.zeros_like(self.lines.sums)
        for step in range(steps):
            logits = self._after(tokens[:, -1]) if step else allowed(logits, self.rules)
            with capturing if logits.is_cuda else contextlib.nullcontext():
                tokens, completed = task.decoder.update(tokens, logits, sums)
            if completed:
                break
        return tokens.cpu(), sums.cpu()

    def beams(self, task: Any, tokens: Tensor, logits: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """For one clip. Each beam's best few continuations come to the host, once a step."""
        width, enough = task.decoder.beam_size, task.decoder.max_candidates
        beams = [(tuple(prompt), 0.0, row) for row, prompt in enumerate(tokens.tolist())]  # tokens, score, parent
        finished: dict[tuple[int, ...], float] = {}
        for step in range(steps):
            if step:
                token, sources = torch.tensor([(line[-1], row) for line, _, row in beams], device=logits.device).T
                self.rows.trade(sources, len(beams[0][0]) - 1)
                for each in (self.rules.state, self.rules.last_time):
                    each.copy_(each[sources])
            logits = self._after(token) if step else allowed(logits, self.rules)
            chances, choices = (each.cpu() for each in logits.log_softmax(-1).topk(width + 1))
            scores = chances + chances.new_tensor([[score] for _, score, _ in beams])
            offers = {  # at first the beams are alike, and like offers count once
                (*beams[row][0], offer): (score, row)
                for row, each in enumerate(zip(choices.tolist(), scores.tolist(), strict=True))
                for offer, score in zip(*each, strict=True)
            }
            beams = []
            for line, (score, row) in sorted(offers.items(), key=lambda offer: offer[1][0], reverse=True):
                if line[-1] != self.lines.end:
                    beams.append((line, score, row))
                elif len(finished) < enough:
                    finished[line] = score
                if len(beams) == width:
                    break
            if len(finished) >= enough:
                break
        task.decoder.finished_sequences = [finished]
        lines, sums, _ = zip(*beams, strict=True)
        return torch.tensor(lines, device="cpu"), chances.new_tensor(sums)


def main_loop(
    decoder: Decoder, task: Any, features: Tensor, tokens: Tensor, hints: Config
) -> tuple[Tensor, Tensor, list[float]]:
    """The tokens and summed log-probabilities of each row, and its chance of holding no speech."""
    kind = "beams" if task.options.beam_size is not None else "sample" if task.options.temperature else "greedy"
    key = (features.shape, task.n_group, task.tokenizer.timestamp_begin, *hints.items(), switches())
    search = decoder.searches.pop(key, None) or Search(decoder, task, features, hints)
    decoder.searches[key] = search
    if len(decoder.searches) > _MOST_SEARCHES:
        del decoder.searches[next(iter(decoder.searches))]

    start(search.rules, task.logit_filters)
    decoder.weights.refresh()
    at_start, logits = search.rows.start(features.contiguous(), tokens, (task.sot_index, -1))
    steps = min(task.sample_len, task.n_ctx + 1 - tokens.shape[1])
    found, sums = getattr(search, kind)(task, tokens, logits.contiguous(), steps)
    if task.tokenizer.no_speech is None:
        return found, sums, [math.nan] * len(tokens)
    return found, sums, at_start.float().softmax(-1)[:, task.tokenizer.no_speech].tolist()


def blank_rules(rows: int, tokens: int, first_time: int, device: torch.device) -> Rules:
    barred, timed = (torch.zeros(shape, dtype=torch.bool, device=device) for shape in ((4, tokens), (1,)))
    state, last_time = torch.zeros((2, rows), dtype=torch.int64, device=device)
    return Rules(barred, timed, state, last_time, first_time)


def start(rules: Rules, filters: Sequence[Any]) -> None:
    """In place, as a graph holds their addresses."""
    barred, first, timed = np.zeros(rules.barred.shape, bool), rules.first_time, False
    for rule in filters:
        if isinstance(rule, decoding.SuppressBlank):
            barred[START, [*rule.tokenizer.encode(" "), rule.tokenizer.eot]] = True
        elif isinstance(rule, decoding.SuppressTokens):
            barred[:, rule.suppress_tokens] = True
        else:
            timed = True
            barred[:, rule.tokenizer.no_timestamps] = True
            barred[START, :first] = barred[SEGMENT_BEGUN, first:] = barred[SEGMENT_ENDED, : rule.tokenizer.eot] = True
            if rule.max_initial_timestamp_index is not None:
                barred[START, first + rule.max_initial_timestamp_index + 1 :] = True
    rules.barred.copy_(torch.from_numpy(barred))
    rules.timed.fill_(timed)
    rules.state.fill_(START)
    rules.last_time.fill_(first - 1)
