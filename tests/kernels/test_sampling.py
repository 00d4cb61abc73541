"""The logit filters and greedy sampling, on every back end, against Whisper's own filters and decoder."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from whisper import decoding

from workbench.kernels import sampling
from workbench.kernels.sampling import reference
from workbench.models.whisper import search

pytestmark = [pytest.mark.backends("torch", "triton"), pytest.mark.filterwarnings("ignore:.* encountered in")]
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
    tensors = theirs[:, 0], theirs[0] - 1, theirs.repeat(1, len(steps) + 1), sum_logprobs
    state = reference.DecodeState(*(tensor.to(where.device, copy=True) for tensor in tensors), EOT)
    search.reset_filters(ours, filters)
    for raw in steps:
        logits = raw.to(torch.float32, copy=True)
        for rule in filters:
            rule.apply(logits, theirs)
        live = theirs[:, -1] != EOT
        filtered = reference.apply_filters(raw.to(where.device), ours).cpu()
        torch.testing.assert_close(filtered[live], logits[live], rtol=0, atol=0, equal_nan=True)
        theirs, _ = decoding.GreedyDecoder(0, EOT).update(theirs, logits, sum_logprobs)
        sampling.greedy_step(raw.to(where.device), ours, state, where.backend)
    assert state.tokens.tolist() == theirs.tolist()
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
