"""Runs the token loops: greedy decoding, beam search, and single steps for a caller that picks the tokens itself."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...graph.cuda_graphs import GraphedCall
from ...kernels import sampling
from ...kernels._common.validation import Config
from ...kernels.sampling.reference import SEGMENT_BEGUN, SEGMENT_ENDED, START, Beams, DecodeState, LogitFilters
from .decoder import DecodeBatch, Decoder


class FilterOptions(NamedTuple):
    eot: int
    timestamp_begin: int  # the token before it is <|notimestamps|>
    suppressed: Sequence[int] = ()
    suppressed_first: Sequence[int] = ()  # suppressed as the first token only
    use_timestamps: bool = False
    max_initial_timestamp_index: int | None = None
    min_tokens: int = 0  # EOT is suppressed until there are this many tokens


class BeamStep(NamedTuple):
    """Holds one clip's beams after a step, the best first. The scores are summed log-probabilities."""

    tokens: Sequence[float]
    parents: Sequence[float]
    scores: Sequence[float]
    ended: Sequence[float]  # the score that each beam of the previous step would have if it ended here with EOT


def backtrack(history: Sequence[BeamStep], beam: int) -> list[int]:
    """Return the tokens of the last step's beam number `beam`, by following its parents back to the start."""
    tokens = []
    for step in reversed(history):
        tokens.append(int(step.tokens[beam]))
        beam = int(step.parents[beam])
    return tokens[::-1]


def new_filters(count: int, tokens: int, timestamp_begin: int, device: torch.device) -> LogitFilters:
    """Allocate the logit filters for `count` sequences and a vocabulary of `tokens`."""
    mask, use_timestamps = (torch.zeros(shape, dtype=torch.bool, device=device) for shape in ((4, tokens), (1,)))
    phase, last_timestamp = torch.zeros((2, count), dtype=torch.int64, device=device)
    return LogitFilters(mask, use_timestamps, phase, last_timestamp, timestamp_begin)


def reset_filters(filters: LogitFilters, options: FilterOptions) -> None:
    """Set the filters for a new search. It writes in place, because a CUDA graph holds their addresses."""
    mask, first = np.zeros(filters.suppress_mask.shape, bool), filters.timestamp_begin
    mask[:, [*options.suppressed]] = mask[START, [*options.suppressed_first]] = True
    if options.use_timestamps:
        mask[:, first - 1] = mask[START, :first] = True
        mask[SEGMENT_BEGUN, first:] = mask[SEGMENT_ENDED, : options.eot] = True
        if options.max_initial_timestamp_index is not None:
            mask[START, first + options.max_initial_timestamp_index + 1 :] = True
    filters.suppress_mask.copy_(torch.from_numpy(mask), non_blocking=True)
    filters.use_timestamps.fill_(options.use_timestamps)
    filters.phase.fill_(START)
    filters.last_timestamp.fill_(first - 1)


class Search:
    """Holds the buffers and CUDA graphs for one batch shape. Call `start`, then one of the three loops."""

    def __init__(self, decoder: Decoder, features: Tensor, group: int, options: FilterOptions, config: Config) -> None:
        self.batch = batch = DecodeBatch(decoder, features.shape[0], features.shape[1], group, config)
        self.filters = new_filters(len(batch.token), len(batch.embedding), options.timestamp_begin, features.device)
        self.state = DecodeState(batch.token, batch.position, batch.token.float(), options.eot)
        self._log = self.state.sum_logprobs.new_empty(len(batch.token), 4)
        self._pool, self._graphed_steps, self._min_tokens = decoder.graphs.pool, dict[object, GraphedCall](), 0
        self.logits = self.other_logits = self._log  # `start` sets them

    @classmethod
    def start(
        cls, decoder: Decoder, features: Tensor, prompt: Tensor, group: int, options: FilterOptions, config: Config,
        also_at: int = 0,
    ) -> "Search":  # fmt: skip
        """Prefill the KV cache from `features` [clips, frames, width] and `prompt`, and return the search.

        Each clip gets `group` sequences. `logits` then has the logits after the prompt's last token, and `other_logits`
        those after its token number `also_at`.
        """
        key = (features.shape, group, options.eot, options.timestamp_begin, *config.items())
        search: Search = decoder.graphs.get(key, lambda: cls(decoder, features, group, options, config))
        decoder.refresh()
        search.logits, search.other_logits = search.batch.prefill(features.contiguous(), prompt, also_at)
        reset_filters(search.filters, options)
        search.state.sum_logprobs.zero_()
        search._min_tokens = options.min_tokens
        return search

    def _steps(self, kind: object, select: Callable[[Tensor], None], watched: Tensor, steps: int) -> Iterator[Any]:
        """Decode up to `steps` tokens, choosing each with `select`, and yield `watched` as a list after each.

        A GPU runs one step ahead of what is yielded, so that it never waits for the host.
        """
        graphed = self._graphed_steps.setdefault(kind, GraphedCall(self._pool))
        may_not_end = self.filters.suppress_mask[:, self.state.eot]
        original, pending = may_not_end.clone(), deque[tuple[Tensor, Any]]()

        def oldest() -> Any:
            copy, done = pending.popleft()
            if done:
                done.synchronize()
            return copy.tolist()

        for step in range(steps):
            if self._min_tokens and step in (0, self._min_tokens):
                may_not_end.copy_(original | (step == 0))
            if step:
                graphed(lambda: select(self.batch.decode_one_token()))
            else:
                select(self.logits)
            copy = watched.to("cpu", non_blocking=bool(self._pool), copy=True)
            pending.append((copy, self._pool and torch.cuda.current_stream().record_event()))
            if len(pending) > bool(self._pool):
                yield oldest()
        if pending:
            yield oldest()

    def _set_active(self, active: list[bool]) -> None:
        self.batch.active.copy_(torch.tensor(active, device="cpu"), non_blocking=True)

    def greedy(self, steps: int) -> Tensor:
        """Decode greedily, and return the new tokens [clips, up to `steps`] on the CPU.

        A finished row is padded with EOT.
        """

        def select(logits: Tensor) -> None:
            sampling.greedy_step(logits, self.filters, self.state, self.batch.backend)

        found, active = [], [True] * len(self.batch.active)
        for tokens in self._steps("greedy", select, self.state.last_token, steps):
            found.append(tokens)
            if (now := [token != self.state.eot for token in tokens]) != active:
                if not any(now):
                    break
                self._set_active(active := now)
        return torch.tensor(found, device="cpu").T

    def beam_search(
        self, steps: int, is_done: Callable[[int, list[BeamStep]], bool], *, renormalise: bool
    ) -> list[list[BeamStep]]:
        """Run beam search, and return each clip's steps up to the first at which `is_done(clip, its steps)`.

        Each clip stops on its own, so its result does not depend on the others in the batch.
        """
        batch, size = self.batch, self.batch.group
        indirection = batch.cache_indirection if size > 1 else batch.token.new_zeros(len(batch.token), 0)
        assert indirection is not None
        beams = Beams(indirection, self._log, size, renormalise)
        self.state.sum_logprobs.view(-1, size)[:, 1:] = -torch.inf  # the beams start out identical, and must count once

        def select(logits: Tensor) -> None:
            sampling.beam_step(logits, self.filters, self.state, beams, batch.backend)

        histories, active = [list[BeamStep]() for _ in batch.active], [True] * len(batch.active)
        for log in self._steps(("beams", renormalise), select, self._log, steps):
            before = list(active)
            for clip, history in enumerate(histories):
                if active[clip]:
                    history.append(BeamStep(*zip(*log[clip * size : (clip + 1) * size], strict=True)))
                    active[clip] = not is_done(clip, history)
            if not any(active):
                break
            if active != before:
                self._set_active(active)
        return histories

    def next_logits(self, token: Tensor) -> Tensor:
        """Append `token` [sequences] and return the next logits [sequences, tokens], which the next call overwrites."""
        sampling.reference.append_token(token, self.filters, self.state)
        return self.batch.graphed_decode_one_token()
