"""The kernel between a vocoder's convolutions, against the float64 oracle."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import assert_exact, each_type, exact, inputs
from workbench.kernels.add_snake import AddSnakeArgs, fused_add_snake

pytestmark = pytest.mark.backends("numba", "triton")


def check(where, shape, spare=0, terms=2, biases=1, parameters=4, dtype=torch.float32, log_scale=True):
    """The spare samples hold NaN, which must come out as zeros."""
    length, divisor = shape[2], 1 if parameters else 3
    signals = [inputs(shape, where.device, dtype)[0] for _ in range(terms)]
    padded = [torch.nn.functional.pad(x, (0, spare), value=torch.nan).mT.contiguous().mT[:, :, None] for x in signals]
    offsets = tuple(torch.randn(biases, shape[1]).to(where.device))
    alpha, beta = (value if log_scale else value.exp() for value in inputs(shape, where.device)[1:])
    up, down = torch.randn(2, 12).to(where.device) / 4
    frames = torch.tensor([5], device=where.device)
    args = AddSnakeArgs(
        tuple(padded), offsets, divisor, (alpha, beta, up, down)[:parameters], log_scale, frames, 3, length - 15
    )
    y, total = (result[:, :, 0] for result in fused_add_snake(args, bool(parameters), where.backend))

    expected = (sum(x.double() for x in signals) + sum(bias.double()[:, None] for bias in offsets)).cpu() / divisor
    assert_exact(total[..., :length], expected)
    if parameters:
        kernel = wb.snake if parameters == 2 else wb.alias_free_snake
        assert_exact(y[..., :length], exact(kernel, expected, alpha, beta, log_scale=log_scale, up=up, down=down))
        assert torch.equal(fused_add_snake(args, False, where.backend)[0][:, :, 0], y)
    assert not y[..., length:].any()
    assert not total[..., length:].any()


@each_type
@pytest.mark.parametrize(("terms", "biases", "parameters"), [(1, 0, 4), (2, 2, 4), (2, 1, 2), (4, 4, 0), (3, 0, 0)])
def test_every_form_in_every_type(where, dtype, terms, biases, parameters):
    check(where, (1, 6, 37), 3, terms, biases, parameters, dtype, log_scale=biases != 1)


@pytest.mark.parametrize("length", [1, 2, 3, 5, 15, 16, 17, 18, 19, 32, 33, 34, 35])
def test_the_edges(where, length):
    check(where, (1, 130, length), spare=length % 2 * 40)


@given(
    shape=st.tuples(st.integers(1, 2), st.sampled_from([1, 2, 3, 24]), st.integers(1, 400)),
    spare=st.sampled_from([0, 1, 300]),
    parameters=st.sampled_from([0, 2, 4]),
)
def test_any_shape(where, shape, spare, parameters):
    check(where, shape, spare, parameters=parameters)
