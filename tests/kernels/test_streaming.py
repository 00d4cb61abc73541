"""A stream's last inputs and its KV cache, against slices and float64 attention on the whole sequences."""

import pytest
import torch

from tests.helpers import assert_near
from workbench.kernels import streaming

TYPES = {torch.float32: 1e-5, torch.bfloat16: 0.01}


def _calls(counts, device):
    """Yield the rows of each call for the streams 3 and 1, and their positions. `counts` has their periods in each."""
    positions = [0, 0]
    for call, given in enumerate(counts):
        rows = [
            ((2 * stream + call % 2) * bool(position), 2 * stream + 1 - call % 2, position, count)
            for stream, position, count in zip((3, 1), positions, given, strict=True)
        ]
        yield torch.tensor(rows, device=device), positions, max(given)
        positions = [position + count for position, count in zip(positions, given, strict=True)]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("channels", "history", "rate", "drop"), [(1, 6, 1, 0), (16, 50, 7, 3), (5, 9, 4, 9), (200, 2, 3, 0)]
)
def test_extend_gives_the_steps_before_a_chunk(where, dtype, channels, history, rate, drop):
    whole = torch.randn(2, history + 30 * rate, channels, device=where.device).to(dtype).mT
    whole[..., :history], state = 0, whole.new_full((8, history, channels), torch.nan)
    state[0] = 0
    for rows, positions, periods in _calls([(1, 3), (2, 2), (9, 1), (1, 1), (3, 4)], where.device):
        joined = torch.stack(
            [row[:, at * rate :][:, : history + periods * rate] for row, at in zip(whole, positions, strict=True)]
        )
        for x in (joined[..., history:], joined.mT.contiguous().mT[..., history:]):  # a repeated call changes nothing
            found = streaming.EXTEND.run(where.backend, x, state, rows, rate, drop)
            assert torch.equal(found, joined[..., : joined.shape[2] - drop])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "window", "rate", "delay"),
    [(2, 2, 64, 150, 7, 0), (4, 2, 4, 5, 2, 3), (1, 1, 24, 1, 1, 0), (2, 1, 16, 400, 3, 40)],
)
def test_attend_sees_a_window_of_the_whole_sequence(where, dtype, heads, key_heads, size, window, rate, delay):
    length = 50 * rate
    query, key, value = (
        torch.randn(2, length, n, size, device=where.device).to(dtype).transpose(1, 2)
        for n in (heads, key_heads, key_heads)
    )
    keys, values = (x.double().repeat_interleave(heads // key_heads, 1) for x in (key, value))
    distance = (time := torch.arange(length, device=where.device))[:, None] - time
    hidden = (distance < 0) | (distance >= window) | (time < delay)
    expected = (0.3 * query.double() @ keys.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ values
    cache = key.new_full((4, 2, key_heads, window - 1 + 9 * rate, size), torch.nan)
    counts = [(1, 3), (9, 9), (9, 1), (1, 1), (8, 9), (9, 9), (2, 2)]
    for (rows, positions, periods), given in zip(_calls(counts, where.device), counts, strict=True):
        chunks = [
            torch.stack([row[:, at * rate :][:, : periods * rate] for row, at in zip(x, positions, strict=True)])
            for x in (query, key, value)
        ]
        for _ in range(2):  # a repeated call changes nothing
            found = streaming.ATTEND.run(where.backend, *chunks, cache, rows, rate, delay, window, 0.3)
        assert found.isfinite().all()
        for row, whole, at, count in zip(found, expected, positions, given, strict=True):
            if (first := max(delay - at * rate, 0)) < count * rate:
                assert_near(
                    row[:, first : count * rate], whole[:, at * rate + first : (at + count) * rate], TYPES[dtype]
                )
