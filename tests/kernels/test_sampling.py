"""The logit filters, greedy sampling and beam search, on every back end, against Whisper's own filters and decoder."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from whisper import decoding

from workbench.kernels import sampling
from workbench.kernels.sampling import reference
from workbench.models.whisper import openai_decoding, search

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in")
EOT, TIMESTAMP_BEGIN, VOCABULARY = 590, 600, 1200
TOKENIZER = SimpleNamespace(
    eot=EOT, no_timestamps=TIMESTAMP_BEGIN - 1, timestamp_begin=TIMESTAMP_BEGIN, encode=lambda text: [220]
)


def compare(where, steps, use_timestamps):
    """`steps` is logits [steps, rows, tokens]. Gives the tokens."""
    filters = [decoding.SuppressBlank(TOKENIZER, 1), decoding.SuppressTokens([0, 9, TIMESTAMP_BEGIN + 30])]
    filters += [decoding.ApplyTimestampRules(TOKENIZER, 1, 50)] * use_timestamps
    theirs, sum_logprobs = torch.ones(steps.shape[1], 1, dtype=torch.int64), torch.zeros(steps.shape[1])
    ours = search.new_filters(len(theirs), VOCABULARY, TIMESTAMP_BEGIN, torch.device(where.device))
    tensors = theirs[:, 0], theirs[0] - 1, sum_logprobs
    state = reference.DecodeState(*(tensor.to(where.device, copy=True) for tensor in tensors), EOT)
    search.reset_filters(ours, openai_decoding.filter_options(TOKENIZER, filters))
    for raw in steps:
        logits = raw.to(torch.float32, copy=True)
        for rule in filters:
            rule.apply(logits, theirs)
        live = theirs[:, -1] != EOT
        filtered = reference.apply_filters(raw.to(where.device), ours).cpu()
        torch.testing.assert_close(filtered[live], logits[live], rtol=0, atol=0, equal_nan=True)
        theirs, _ = decoding.GreedyDecoder(0, EOT).update(theirs, logits, sum_logprobs)
        sampling.greedy_step(raw.to(where.device), ours, state, where.backend)
        assert state.last_token.tolist() == theirs[:, -1].tolist()
    torch.testing.assert_close(state.sum_logprobs.cpu(), sum_logprobs, rtol=0, atol=1e-5 * len(steps), equal_nan=True)
    return theirs[:, 1:].tolist()


@given(seed=st.integers(0, 99), use_timestamps=st.booleans(), dtype=st.sampled_from([torch.float32, torch.float16]))
def test_random_logits_that_favour_text_or_timestamps(where, seed, use_timestamps, dtype):
    torch.manual_seed(seed)
    steps = torch.randn(7, 2, VOCABULARY)
    steps[..., TIMESTAMP_BEGIN:] += 3 * torch.randn(7, 2, 1) - 4
    steps[..., EOT] += 2
    compare(where, steps.to(dtype), use_timestamps)


def test_a_planted_path_through_every_state(where):
    wishes = [TIMESTAMP_BEGIN + 51, TIMESTAMP_BEGIN + 9, 7, TIMESTAMP_BEGIN + 5, 8, 7, TIMESTAMP_BEGIN + 6, EOT, 7]
    steps = torch.zeros(len(wishes), 1, VOCABULARY)
    steps[:, 0, TIMESTAMP_BEGIN + 5], steps[:, 0, 3] = 15, 12
    steps[range(len(wishes)), 0, wishes] = 30
    assert compare(where, steps, True) == [[TIMESTAMP_BEGIN + 5, 3, 7, 3, 8, 7, TIMESTAMP_BEGIN + 6, EOT, EOT]]


@pytest.mark.parametrize("value", [1.0, torch.nan, -torch.inf])
def test_ties_nan_and_nothing_to_choose_from(where, value):
    assert compare(where, torch.full((3, 1, VOCABULARY), value), False) == [[0] * 3 if value == -torch.inf else [1] * 3]
    compare(where, torch.full((4, 1, VOCABULARY), value), True)


@pytest.mark.parametrize(
    ("size", "use_timestamps", "renormalise"), [(1, False, True), (3, True, True), (5, True, False)]
)
@pytest.mark.backends("torch", "triton")
def test_beam_search_keeps_whispers_beams(where, size, use_timestamps, renormalise):
    """Without `renormalise`, the suppressed tokens keep their probability, which only shifts each beam's scores."""
    rows, sources, device = 2 * size, [], torch.device(where.device)
    filters = [decoding.SuppressTokens([0, 9])] + [decoding.ApplyTimestampRules(TOKENIZER, 1, 50)] * use_timestamps
    oracle = decoding.BeamSearchDecoder(size, EOT, SimpleNamespace(rearrange_kv_cache=sources.append), patience=99)
    theirs, sums = torch.ones(rows, 1, dtype=torch.int64), torch.tensor([0, *[-1e4] * (size - 1)] * 2)
    theirs[:, 0], sums = torch.arange(rows), sums.float()
    ours = search.new_filters(rows, VOCABULARY, TIMESTAMP_BEGIN, device)
    search.reset_filters(ours, openai_decoding.filter_options(TOKENIZER, filters))
    state = reference.DecodeState(*(each.to(device, copy=True) for each in (theirs[:, 0], theirs[0], sums)), EOT)
    slots = torch.arange(rows)[:, None].repeat(1, 9)
    beams = reference.Beams(slots.to(device, copy=True), torch.empty(rows, 4, device=device), size, renormalise)
    for step in range(6):
        raw = 2 * torch.randn(rows, VOCABULARY)
        raw[:, TIMESTAMP_BEGIN:] += 3 * torch.randn(rows, 1) - 3
        raw[:, EOT] += 7
        logits = raw.clone()
        for rule in filters:
            rule.apply(logits, theirs)
        sums += 0 if renormalise else logits.logsumexp(1) - raw.logsumexp(1)
        ended = sums + logits.log_softmax(1)[:, EOT]
        theirs, _ = oracle.update(theirs, logits, sums)
        slots[:, : step + 1] = slots[sources[-1], : step + 1]
        sampling.beam_step(raw.to(device), ours, state, beams, where.backend)
        expected = torch.stack([theirs[:, -1], torch.tensor(sources[-1]) % size, sums, ended], 1)
        torch.testing.assert_close(beams.log.cpu(), expected)
        assert (state.last_token.tolist(), beams.cache_indirection.tolist()) == (theirs[:, -1].tolist(), slots.tolist())


@pytest.mark.parametrize("value", [1.0, torch.nan, -torch.inf])
@pytest.mark.backends("torch", "triton")
def test_beams_stay_inside_the_vocabulary_and_their_clip(where, value):
    filters = search.new_filters(6, VOCABULARY, TIMESTAMP_BEGIN, device := torch.device(where.device))
    search.reset_filters(filters, search.FilterOptions(EOT, TIMESTAMP_BEGIN, use_timestamps=True))
    token, slots = (
        torch.zeros(6, dtype=torch.int64, device=device),
        torch.arange(6, device=device)[:, None].repeat(1, 4),
    )
    state = reference.DecodeState(token, token[:1].clone(), token.float(), EOT)
    beams = reference.Beams(slots, torch.empty(6, 4, device=device), 3, True)
    for _ in range(3):
        sampling.beam_step(torch.full((6, VOCABULARY), value, device=device), filters, state, beams, where.backend)
        assert 0 <= token.min() <= token.max() < VOCABULARY
        assert (slots // 3).tolist() == [[0] * 4] * 3 + [[1] * 4] * 3
