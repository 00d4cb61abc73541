"""The alias-free Snake between a vocoder's convolutions, against the float64 oracle."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.conftest import INTERPRETING
from tests.helpers import assert_exact, each_type, exact, inputs
from workbench.kernels._common.layout import channels_last
from workbench.kernels.snake.channels_last import alias_free_snake
from workbench.kernels.snake.variant import Variant

pytestmark = pytest.mark.backends("numba", "triton")


def check(where, shape, dtype=torch.float32, log_scale=True):
    x, alpha, beta = inputs(shape, where.device, dtype)
    alpha, beta = (alpha, beta) if log_scale else (alpha.exp(), beta.exp())
    up, down = torch.randn(2, 12).to(where.device) / 4
    y = alias_free_snake(channels_last(x), (alpha, beta, up, down), Variant(log_scale), where.backend)
    assert_exact(y, exact(wb.alias_free_snake, x, alpha, beta, log_scale=log_scale, up=up, down=down))


@each_type
@pytest.mark.parametrize("log_scale", [False, True])
def test_every_type(where, dtype, log_scale):
    check(where, (1, 6, 37), dtype, log_scale)


@pytest.mark.parametrize("length", [1, 2, 3, 5, 15, 16, 17, 18, 19, 32, 33, 34, 35])
def test_the_edges(where, length):
    check(where, (1, 130, length))


@given(shape=st.tuples(st.integers(1, 2), st.sampled_from([1, 2, 3, 24]), st.integers(1, 400)))
def test_any_shape(where, shape):
    check(where, shape)


@pytest.mark.backends("triton")
@pytest.mark.parametrize(
    "member", [(12, 12, 2, False), (12, 12, 2, True), (32, 4, 4, "down"), (6, 24, 4, True)], ids=str
)
@pytest.mark.parametrize("steps", [1, 3])
def test_programs_that_skip_the_padding_at_every_distance_from_the_end(where, member, steps, monkeypatch):
    from workbench.kernels.snake.channels_last import gpu

    monkeypatch.setattr(gpu, "_steps", lambda *_: steps)
    (x, alpha, beta), variant = inputs((2, 160, 96), where.device), Variant(True, *member[2:])
    up, down = (torch.randn(taps).to(where.device) / taps for taps in member[:2])
    options = {"log_scale": True, "up": up, "down": down, "ratio": member[2], "causal": member[3]}
    for length in range(80, 96, 5 if INTERPRETING else 1):
        padded, lengths = channels_last(x).clone(), torch.tensor([[length] * 2, [96] * 2]).to(where.device, torch.int32)
        padded[0, :, length:] = torch.nan
        y = alias_free_snake(padded, (alpha, beta, up, down), variant, "triton", lengths)
        assert_exact(y[:1, :, :length], exact(wb.alias_free_snake, x[:1, :, :length], alpha, beta, **options))
        assert_exact(y[1:], exact(wb.alias_free_snake, x[1:], alpha, beta, **options))
