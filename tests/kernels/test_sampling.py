"""The rules and the greedy choice, on every back end, against Whisper's own filters and decoder."""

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
END, FIRST, COUNT = 590, 600, 1200
TOKENIZER = SimpleNamespace(eot=END, no_timestamps=FIRST - 1, timestamp_begin=FIRST, encode=lambda text: [220])


def compare(where, steps, timed):
    """`steps` is logits [steps, rows, tokens]. Gives the tokens."""
    filters = [decoding.SuppressBlank(TOKENIZER, 1), decoding.SuppressTokens([0, 9, FIRST + 30])]
    filters += [decoding.ApplyTimestampRules(TOKENIZER, 1, 50)] * timed
    theirs, sums = torch.ones(steps.shape[1], 1, dtype=torch.int64), torch.zeros(steps.shape[1])
    ours = search.blank_rules(len(theirs), COUNT, FIRST, torch.device(where.device))
    tensors = theirs[:, 0], theirs[0] - 1, theirs.repeat(1, len(steps) + 1), sums
    lines = reference.Lines(*(tensor.to(where.device, copy=True) for tensor in tensors), END)
    search.start(ours, filters)
    for raw in steps:
        logits = raw.to(torch.float32, copy=True)
        for rule in filters:
            rule.apply(logits, theirs)
        live = theirs[:, -1] != END
        allowed = reference.allowed(raw.to(where.device), ours).cpu()
        torch.testing.assert_close(allowed[live], logits[live], rtol=0, atol=0, equal_nan=True)
        theirs, _ = decoding.GreedyDecoder(0, END).update(theirs, logits, sums)
        sampling.take_the_best(raw.to(where.device), ours, lines, where.backend)
    assert lines.tokens.tolist() == theirs.tolist()
    torch.testing.assert_close(lines.sums.cpu(), sums, rtol=0, atol=1e-5 * len(steps), equal_nan=True)
    return theirs[:, 1:].tolist()


@given(seed=st.integers(0, 99), timed=st.booleans(), dtype=st.sampled_from([torch.float32, torch.float16]))
def test_random_logits_that_lean_now_to_text_and_now_to_time(where, seed, timed, dtype):
    torch.manual_seed(seed)
    steps = torch.randn(7, 2, COUNT)
    steps[..., FIRST:] += 3 * torch.randn(7, 2, 1) - 4
    steps[..., END] += 2
    compare(where, steps.to(dtype), timed)


def test_a_planted_path_through_every_state(where):
    wishes = [FIRST + 51, FIRST + 9, 7, FIRST + 5, 8, 7, FIRST + 6, END, 7]
    steps = torch.zeros(len(wishes), 1, COUNT)
    steps[:, 0, FIRST + 5], steps[:, 0, 3] = 15, 12
    steps[range(len(wishes)), 0, wishes] = 30
    assert compare(where, steps, True) == [[FIRST + 5, 3, 7, 3, 8, 7, FIRST + 6, END, END]]


@pytest.mark.parametrize("value", [1.0, torch.nan, -torch.inf])
def test_ties_nan_and_nothing_to_choose_from(where, value):
    assert compare(where, torch.full((3, 1, COUNT), value), False) == [[0] * 3 if value == -torch.inf else [1] * 3]
    compare(where, torch.full((4, 1, COUNT), value), True)
