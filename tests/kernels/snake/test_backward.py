"""The fused backward pass, on every back end, against autograd in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import assert_near, each_kernel, each_type, inputs
from workbench import runtime
from workbench.kernels.snake import backward, op
from workbench.kernels.snake.variant import Variant

pytestmark = pytest.mark.backends("numba", "triton")
SMALL = {"block": 256, "run": 8, "warps": 1, "tile": 32}  # so that short inputs cross the seams between blocks


def gradients(kernel, named, weights, **options):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in named.items()}
    found = torch.autograd.grad(kernel(**leaves, **options), list(leaves.values()), weights)
    return dict(zip(leaves, found, strict=True))


def check(where, kernel, x, alpha, beta=None, *, weights=None, config=SMALL, log_scale=True, **filters):
    """Each value of x's gradient, and not just its norm, which would hide an edge."""
    named = {"x": x, "alpha": alpha} | ({} if beta is None else {"beta": beta})
    weights = torch.randn_like(x) if weights is None else weights
    found = gradients(kernel, named, weights, log_scale=log_scale, backend=where.backend, config=config, **filters)
    doubles = {name: tensor.double() for name, tensor in named.items()}
    expected = gradients(kernel, doubles, weights.double(), log_scale=log_scale, **filters)
    for name, tensor in named.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert_near(found[name], expected[name], max(1e-4, torch.finfo(tensor.dtype).eps), name)
    rounding = torch.finfo(x.dtype).eps * (1 if runtime.interpreting() else 0.5)
    torch.testing.assert_close(found["x"].double(), expected["x"], atol=3e-5, rtol=rounding)


@each_kernel
@each_type
@pytest.mark.parametrize(("log_scale", "has_beta"), [(True, True), (False, False), (True, False), (False, True)])
def test_every_form_in_every_type(where, kernel, dtype, log_scale, has_beta):
    x, alpha, beta = inputs((1, 2, 45), where.device, dtype)
    if not log_scale:
        alpha, beta = -alpha.exp().view(1, -1, 1), beta.exp().view(1, -1, 1).to(dtype)
    check(where, kernel, x, alpha, beta if has_beta else None, log_scale=log_scale)


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 6, 11, 23, 24, 31, 32, 33, 34, 35, 36, 37, 65, 273, 290])
def test_the_edges_with_asymmetric_filters(where, length):
    up, down = torch.randn(2, 12).to(where.device) / 4
    check(where, wb.alias_free_snake, *inputs((1, 2, length), where.device), up=up, down=down)


@each_kernel
@settings(max_examples=settings().max_examples // 2)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 600)),
    block=st.sampled_from([256, 4096]),
    run=st.sampled_from(op.CONFIG_SPACE["run"]),
    tile=st.sampled_from([32, 64, 256]),
)
def test_any_shape_and_config(where, kernel, shape, block, run, tile):
    check(where, kernel, *inputs(shape, where.device), config={"block": block, "run": run, "warps": 1, "tile": tile})


@each_kernel
@pytest.mark.parametrize("view", ["cropped", "transposed", "misaligned", "expanded", "negated"])
def test_views_of_the_input_and_of_the_gradient(where, kernel, view):
    def make():
        x = torch.randn(1, 2, 40, device=where.device)
        views = [x[..., 3:-4], x.mT.contiguous().mT, x.flatten()[1:-1].view(1, 2, 39), x[..., :1].expand_as(x)]
        return dict(zip(["cropped", "transposed", "misaligned", "expanded"], views, strict=True)).get(view, -x)

    weights = torch._neg_view(make()) if view == "negated" else make()
    check(where, kernel, make(), *inputs((1, 2, 1), where.device)[1:], weights=weights)


@each_kernel
@pytest.mark.parametrize("size", [0.0, 1e-5, 1e-3])
def test_a_nearly_dead_channel(where, kernel, size):
    x = torch.randn(1, 2, 50, device=where.device)
    check(where, kernel, x, torch.tensor([size, -size], device=where.device), log_scale=False)


@each_kernel
@pytest.mark.parametrize("shape", [(0, 2, 5), (2, 0, 5), (2, 2, 0)])
def test_empty_inputs(where, kernel, shape):
    named = dict(zip(("x", "alpha", "beta"), inputs(shape, where.device), strict=True))
    found = gradients(kernel, named, named["x"], log_scale=True, backend=where.backend)
    torch.testing.assert_close(found, {name: torch.zeros_like(tensor) for name, tensor in named.items()})


@each_kernel
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_overflow_reaches_the_gradients_of_its_own_channel_alone(where, kernel):
    """A gradient scaler looks for it."""
    named = dict(zip(("x", "alpha", "beta"), inputs((1, 3, 45), where.device), strict=True))
    weights = torch.ones_like(named["x"])
    weights[0, 1, -1] = torch.inf
    found = gradients(kernel, named, weights, log_scale=True, backend=where.backend)
    for name, finite in [(name, tensor.isfinite()) for name, tensor in found.items()]:
        assert (finite.all(-1)[0] if name == "x" else finite).tolist() == [True, False, True], name


@pytest.mark.parametrize("filters", [0, 2])
@pytest.mark.parametrize(("log_scale", "length"), [(True, 9), (False, 1)])
def test_the_reference_that_runs_when_a_kernel_fails_to_build(where, filters, log_scale, length):
    x, *parameters = inputs((2, 2, length), where.device)
    arguments = (torch.randn_like(x), x, (*parameters, *torch.randn(filters, 12).to(x) / 4), Variant(log_scale))
    plain, fused = (backward.gradients(*arguments, backend, {}) for backend in ("torch", where.backend))
    assert_near(plain[0], fused[0], 1e-4)
    assert_near(plain[1], fused[1], 1e-4)
