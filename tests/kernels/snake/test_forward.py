"""The kernels' values, on every back end."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import assert_exact, assert_near, each_kernel, each_type, exact, inputs, need
from workbench.kernels.snake import op
from workbench.kernels.snake.variant import Variant

SMALL = {"block": 256, "run": 8, "warps": 1, "tile": 32}  # so that short inputs cross the seams between blocks


@each_kernel
@each_type
@pytest.mark.parametrize(("log_scale", "has_beta"), [(True, True), (False, False), (True, False), (False, True)])
def test_every_form_in_every_type(where, kernel, dtype, log_scale, has_beta):
    x, alpha, beta = inputs((1, 2, 77), where.device, dtype)
    if not log_scale:
        alpha, beta = alpha.exp().view(1, -1, 1).to(dtype), beta.exp().view(1, -1, 1).to(dtype)
    beta = beta if has_beta else None
    before = x.clone()
    y = kernel(x, alpha, beta, log_scale=log_scale, backend=where.backend)
    assert (y.dtype, y.device) == (dtype, x.device)
    assert_exact(y, exact(kernel, x, alpha, beta, log_scale=log_scale))
    assert torch.equal(x, before)


@each_kernel
@pytest.mark.parametrize("length", [1, 2, 3, 5, 6, 11, 16, 23, 24, 25, 31, 32, 33, 34, 35, 66, 255, 272, 273, 531])
def test_the_first_and_last_samples_are_as_exact_as_the_middle(where, kernel, length):
    x, alpha, beta = inputs((1, 3, length), where.device)
    y = kernel(x, alpha, beta, log_scale=True, backend=where.backend, config=SMALL)
    assert_exact(y, exact(kernel, x, alpha, beta, log_scale=True))


@each_kernel
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 700)),
    crop=st.sampled_from([0, 0, 1, 15]),
    block=st.sampled_from([256, 512, 4096]),
    run=st.sampled_from(op.CONFIG_SPACE["run"]),
    tile=st.sampled_from([32, 64, 256]),
)
def test_any_shape_crop_and_config(where, kernel, shape, crop, block, run, tile):
    x, alpha, beta = inputs((*shape[:2], shape[2] + crop), where.device)
    x, config = x[..., crop:], {"block": block, "run": run, "warps": 1, "tile": tile}
    y = kernel(x, alpha, beta, log_scale=True, backend=where.backend, config=config)
    assert_exact(y, exact(kernel, x, alpha, beta, log_scale=True))


@pytest.mark.parametrize("alias_free", [False, True])
@pytest.mark.parametrize(("length", "run"), [(53, 32), (87, 32), (301, 4), (301, 16)])
def test_every_output_is_written_and_nothing_beside_it_at_every_alignment(where, alias_free, length, run):
    x, alpha, beta = inputs((1, 8, length), where.device, torch.float16)
    fenced = torch.full((x.numel() + 128,), torch.nan, dtype=x.dtype, device=x.device)
    y = fenced[64:-64].view_as(x)
    parameters = (alpha, beta, None, None) if alias_free else (alpha, beta)
    op.KERNEL.run(where.backend, x, y, parameters, Variant(True), config=SMALL | {"run": run})
    assert_exact(y, exact(wb.alias_free_snake if alias_free else wb.snake, x, alpha, beta, log_scale=True))
    assert fenced.isnan().sum() == 128


def test_equals_bigvgans_own_class(where):
    act = need("bigvgan.activations").SnakeBeta(3, alpha_logscale=True)
    x, act.alpha.data, act.beta.data = inputs((2, 3, 61))
    theirs = need("bigvgan.alias_free_activation.torch.act").Activation1d(act).double()(x.double()).detach()
    x, alpha, beta = (tensor.detach().float().to(where.device) for tensor in (x, act.alpha, act.beta))
    assert_exact(wb.alias_free_snake(x, alpha, beta, log_scale=True, backend=where.backend), theirs)


def test_asymmetric_filters(where):
    x, alpha, beta = inputs((1, 2, 90), where.device)
    filters = {"up": torch.randn(24).to(x.device)[::2] / 4, "down": torch.randn(1, 1, 12).double().to(x.device) / 4}
    y = wb.alias_free_snake(x, alpha, beta, log_scale=True, backend=where.backend, **filters)
    assert_exact(y, exact(wb.alias_free_snake, x, alpha, beta, log_scale=True, **filters))


VIEWS = {
    "cropped": lambda x: x[..., 15:-15],
    "some channels": lambda x: x[:, 1::2],
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "batch and channel swapped": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "every other sample": lambda x: x[..., ::2],
    "misaligned": lambda x: x.flatten()[1 : 1 + 4 * 90].view(1, 4, 90),
    "one column": lambda x: x[:, :, 0].contiguous()[:, None, :].transpose(1, 2),
    "negated lazily": torch._neg_view,
    "expanded": lambda x: x[:1].expand(2, -1, -1),
}


@each_kernel
@pytest.mark.parametrize("view", VIEWS)
def test_views(where, kernel, view):
    x = VIEWS[view](torch.randn(2, 4, 100).to(where.device))
    alpha, beta = (0.4 * torch.randn(x.shape[1], 2)).to(where.device).unbind(1)  # strided too
    y = kernel(x, alpha, beta, log_scale=True, backend=where.backend)
    assert_exact(y, exact(kernel, x.resolve_neg(), alpha, beta, log_scale=True))
    if kernel is wb.snake and view == "transposed":
        assert y.stride() == (x + 1).stride()


@each_kernel
@pytest.mark.parametrize("shape", [(0, 2, 5), (2, 0, 5), (2, 2, 0)])
def test_empty_inputs(where, kernel, shape):
    assert kernel(*inputs(shape, where.device), log_scale=True, backend=where.backend).shape == shape


@each_kernel
def test_float16_with_zero_tiny_or_negative_alpha(where, kernel):
    x = torch.randn(1, 4, 70).to(where.device, torch.float16)
    alpha = torch.tensor([0, 1e-5, -1e-5, -0.7]).to(x)
    assert_exact(kernel(x, alpha, log_scale=False, backend=where.backend), exact(kernel, x, alpha, log_scale=False))


@each_kernel
@pytest.mark.parametrize("scale", [30, 1000])
def test_loud_inputs_are_about_as_exact_as_eager(where, kernel, scale):
    x, alpha, beta = inputs((1, 4, 500), where.device)
    expected = exact(kernel, x * scale, alpha, beta, log_scale=True)
    ours, eager = (kernel(x * scale, alpha, beta, log_scale=True, backend=b).cpu() for b in (where.backend, "torch"))
    assert (ours - expected).norm() <= 2 * (eager - expected).norm()


@pytest.mark.parametrize("size", [1e4, 1e7, 3e7, 1e12, 1e30])
def test_the_added_term_stays_within_its_bounds_at_a_huge_phase(where, size):
    x = torch.linspace(-1, 1, 2001).view(1, 1, -1).to(where.device)
    alpha, beta = torch.tensor([[size], [0.5]], device=where.device)
    added = wb.snake(x, alpha, beta, log_scale=False, backend=where.backend) - x
    assert added.min() >= 0
    assert added.max() <= 2 + 1e-5


@each_kernel
@each_type
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_stays_within_five_samples(where, kernel, dtype, poison):
    x, alpha, beta = inputs((1, 2, 90), where.device, dtype)
    x[0, 0, [40, 89]] = poison
    y = kernel(x, alpha, beta, log_scale=True, backend=where.backend)
    assert torch.equal(y.isnan().cpu(), exact(kernel, x, alpha, beta, log_scale=True).isnan())


@pytest.mark.parametrize("view", ["whole", *list(VIEWS)[:-1]])
def test_in_place(where, view):
    whole = torch.randn(2, 4, 100).to(where.device)
    pick = VIEWS.get(view, lambda x: x)
    x, expected = pick(whole), whole.clone()
    _, alpha, beta = inputs(x.shape, where.device)
    answer, version = exact(wb.snake, x.resolve_neg(), alpha, beta, log_scale=True), x._version
    assert wb.snake(x, alpha, beta, log_scale=True, inplace=True, backend=where.backend) is x
    assert_exact(x.resolve_neg(), answer)
    assert x._version > version
    pick(expected).copy_(x)
    assert torch.equal(whole, expected), "it wrote outside the view"


def test_autograd_notices_an_in_place_snake(where):
    x, alpha, _ = inputs((1, 2, 9), where.device)
    loss = (x * torch.ones_like(x, requires_grad=True)).sum()
    wb.snake(x, alpha, log_scale=True, inplace=True, backend=where.backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_kernel
def test_autocast_changes_nothing(where, kernel):
    x, alpha, beta = inputs((1, 2, 50), where.device)
    with torch.autocast(where.device, torch.bfloat16):
        y = kernel(x, alpha, beta, log_scale=True, backend=where.backend)
    assert y.dtype == torch.float32
    assert_exact(y, exact(kernel, x, alpha, beta, log_scale=True))


@each_kernel
@pytest.mark.parametrize("length", [1, 45])
@pytest.mark.parametrize(("log_scale", "has_beta"), [(True, True), (False, False)])
def test_each_gradient_against_finite_differences(where, kernel, length, log_scale, has_beta):
    x, alpha, beta = inputs((2, 2, length), where.device)
    named = {"x": x, "alpha": alpha, "beta": beta} if has_beta else {"x": x, "alpha": alpha.exp()}
    if kernel is wb.alias_free_snake and has_beta:
        named |= {side: wb.kaiser_sinc(0.25, 0.3, 12).to(where.device) for side in ("up", "down")}
    weights = torch.randn(x.shape, dtype=torch.float64)
    y = kernel(**{k: v.requires_grad_() for k, v in named.items()}, log_scale=log_scale, backend=where.backend)
    y.backward(weights.to(y))
    for name, tensor in named.items():
        steps = 1e-6 * torch.eye(tensor.numel(), dtype=torch.float64).view(-1, *tensor.shape)
        moved = [
            [exact(kernel, **named | {name: tensor.cpu() + sign * step}, log_scale=log_scale) for sign in (1, -1)]
            for step in steps
        ]
        slopes = torch.stack([((above - below) * weights).sum() / 2e-6 for above, below in moved])
        assert_near(tensor.grad.flatten(), slopes, 1e-4, name)


@pytest.mark.parametrize("length", [1, 7, 300])
@pytest.mark.backends("triton")
def test_the_direct_kernel(where, length):
    from workbench.kernels.snake import gpu

    x, alpha, beta = inputs((2, 2, length), where.device)
    y, (up, down) = torch.full_like(x, torch.nan), torch.randn(2, 12).to(x) / 4
    gpu.make_direct_launch(x, y, (alpha, beta, up, down), Variant(True)).run()
    assert_exact(y, exact(wb.alias_free_snake, x, alpha, beta, log_scale=True, up=up, down=down))
