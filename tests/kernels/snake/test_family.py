"""The alias-free Snake with any filters, ratio and padding: each kernel against an oracle in float64."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.conftest import INTERPRETING
from tests.helpers import assert_exact, exact, inputs, need
from tests.kernels.snake.test_backward import check as check_gradients
from workbench.kernels._common.layout import channels_last
from workbench.kernels.snake import backward
from workbench.kernels.snake.channels_last import alias_free_snake as on_channels_last
from workbench.kernels.snake.variant import CAUSAL, RATIOS, TAPS, Variant

SMALL = {"block": 256, "run": 4, "warps": 1, "tile": 32}
FAMILY = list(itertools.product(TAPS, TAPS, RATIOS, CAUSAL))
# The shortest and the longest, BigVGAN's lack of padding at 6 taps, and lengths that the ratio does not divide
CORNERS = [(4, 4, 2, False), (4, 4, 4, True), (6, 4, 4, False), (12, 12, 2, True), (12, 12, 2, "down")]
CORNERS += [(10, 14, 4, False), (18, 6, 2, True), (32, 4, 4, "down"), (6, 32, 2, True), (32, 32, 4, False)]
each_corner = pytest.mark.parametrize("member", CORNERS, ids=str)


def options_of(member, device):
    """Random taps reveal a filter that is flipped or shifted. Their scale keeps the signal near unit size."""
    up, down, ratio, causal = member
    filters = {"up": torch.randn(up) / (ratio * up) ** 0.5, "down": torch.randn(down) / down**0.5}
    return {name: taps.to(device) for name, taps in filters.items()} | {"ratio": ratio, "causal": causal}


def check_everything(where, member, shape, dtype=torch.float32, config=SMALL):
    (x, alpha, beta), options = inputs(shape, where.device, dtype), options_of(member, where.device)
    expected = exact(wb.alias_free_snake, x, alpha, beta, log_scale=True, **options)
    y = wb.alias_free_snake(x, alpha, beta, log_scale=True, backend=where.backend, config=config, **options)
    assert_exact(y, expected)
    parameters = (alpha, beta, options["up"], options["down"])
    assert_exact(on_channels_last(channels_last(x), parameters, Variant(True, *member[2:]), where.backend), expected)
    check_gradients(where, wb.alias_free_snake, x, alpha, beta, config=config, **options)


@each_corner
@pytest.mark.backends("numba", "triton")
def test_both_passes_and_both_layouts(where, member):
    for length in (3, 91) if INTERPRETING else (1, 2, 3, 9, 17, 33, 34, 47, 91, 400):
        check_everything(where, member, (1, 1 if INTERPRETING else 6, length))


@pytest.mark.backends("numba")
def test_every_member_of_the_family(where):
    for index, member in enumerate(FAMILY):
        check_everything(where, member, (1, 2, (1, 5, 35, 71)[index % 7 % 4]))


@pytest.mark.backends("numba", "triton")
@settings(max_examples=4 if INTERPRETING else 12)
@given(
    member=st.sampled_from(FAMILY),
    shape=st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 300)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    run=st.sampled_from([4, 8]),
)
def test_any_member_shape_and_type(where, member, shape, dtype, run):
    check_everything(where, member, shape, dtype, SMALL | {"run": run})


@pytest.mark.backends("torch")
@pytest.mark.parametrize("ratio", RATIOS)
def test_the_reference_pads_as_bigvgans_own_class_does_at_every_size(where, ratio):
    act = need("bigvgan.activations").SnakeBeta(3, alpha_logscale=True)
    x, act.alpha.data, act.beta.data = inputs((2, 3, 21))
    for up, down in itertools.product(TAPS[ratio == 4 :], TAPS):  # at 4 taps and a ratio of 4, it crops everything
        module = need("bigvgan.alias_free_activation.torch.act").Activation1d(act, ratio, ratio, up, down).double()
        tensors = [each.float().to(where.device) for each in (x, act.alpha, act.beta)]
        filters = {"up": module.upsample.filter, "down": module.downsample.lowpass.filter}
        options = {name: taps.to(where.device) for name, taps in filters.items()}
        y = wb.alias_free_snake(*tensors, log_scale=True, ratio=ratio, backend="torch", **options)
        assert_exact(y, module(x.double()).detach())


@each_corner
@pytest.mark.backends("torch")
def test_the_references_of_both_passes(where, member):
    (x, alpha, beta), options = inputs((2, 2, 19), where.device), options_of(member, where.device)
    y = wb.alias_free_snake(x.requires_grad_(), alpha, beta, log_scale=True, backend="torch", **options)
    assert_exact(y, exact(wb.alias_free_snake, x, alpha, beta, log_scale=True, **options))
    parameters, weights = (alpha, beta, options["up"], options["down"]), torch.randn_like(y)
    dx, _ = backward.gradients(weights, x.detach(), parameters, Variant(True, *member[2:]), "torch", {})
    torch.testing.assert_close(dx, torch.autograd.grad(y, x, weights)[0])


@each_corner
@pytest.mark.backends("numba", "triton")
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_reaches_exactly_the_halo_and_with_causal_nothing_earlier(where, member):
    (x, alpha, beta), options = inputs((1, 1, 100), where.device), options_of(member, where.device)
    x[..., 50] = torch.nan
    y = wb.alias_free_snake(x, alpha, beta, log_scale=True, backend=where.backend, config=SMALL, **options)
    before, after = Variant(True, *member[2:]).geometry((alpha, beta, options["up"], options["down"])).halo
    assert y.isnan().flatten().nonzero().flatten().tolist() == list(range(50 - after, 51 + before))
    assert after == 0 or member[3] is not True


@pytest.mark.parametrize("ratio", RATIOS)
def test_the_default_filters_follow_the_ratio(where, ratio):
    (x, alpha, beta), taps = inputs((1, 1, 40), where.device), wb.kaiser_sinc(0.5 / ratio, 0.6 / ratio, 6 * ratio)
    y = wb.alias_free_snake(x, alpha, beta, log_scale=True, ratio=ratio, backend=where.backend, config=SMALL)
    assert_exact(y, exact(wb.alias_free_snake, x, alpha, beta, log_scale=True, up=taps, down=taps, ratio=ratio))


@pytest.mark.backends("numba")
def test_it_compiles_and_trains_its_filters(where):
    (x, alpha, beta), options = inputs((1, 2, 40)), options_of((8, 20, 4, True), "cpu")
    leaves = [each.requires_grad_() for each in (x, alpha, options["up"])]

    def loss(x, backend=None):
        return wb.alias_free_snake(x, alpha, beta, log_scale=True, backend=backend, **options).square().sum()

    expected = torch.autograd.grad(loss(x, "torch"), leaves)
    torch.testing.assert_close(torch.autograd.grad(loss(x), leaves), expected, rtol=1e-4, atol=1e-4)
    options["up"].requires_grad_(False)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(x), leaves[:2]), expected[:2], rtol=1e-4, atol=1e-4)


@pytest.mark.backends("numba")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"up": torch.ones(13)}, "up must have an even number of taps from 4 to 32, got 13"),
        ({"down": torch.ones(2)}, "down must have an even number of taps from 4 to 32, got 2"),
        ({"down": torch.ones(1, 1, 34)}, "from 4 to 32, got 34"),
        ({"up": torch.ones(2, 1, 12)}, r"one filter, for all channels\), got \[2, 1, 12\]"),
        ({"ratio": 3}, r"ratio must be one of \[2, 4\], got 3"),
        ({"causal": "yes"}, r"causal must be one of \[False, True, 'down'\], got 'yes'"),
    ],
)
def test_what_is_outside_the_family_is_refused(where, options, message):
    with pytest.raises(ValueError, match=message):
        wb.alias_free_snake(*inputs((1, 2, 9)), log_scale=True, **options)
