"""The kernels that training uses, against autograd in float64."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import assert_near, each_type
from workbench.kernels import Kernel, training, transpose, weight_norm
from workbench.kernels.snake import channels_last
from workbench.kernels.snake.variant import Variant
from workbench.kernels.training import reference, tiling
from workbench.kernels.training.layer import Activation, Epilogue, Layer, Weight
from workbench.kernels.weight_norm.jobs import Gradient, Preparation

TOLERANCES = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # float32 is TF32 on a GPU
on_triton = pytest.mark.backends("triton")


def in_float64(*tensors):
    return [each.detach().double().requires_grad_() for each in tensors]


def check_layer(device, shape, weight_shape, layer, dtype=torch.float32, is_exact=False):
    """Check a layer's result, with a bias and a Snake, and then its five gradients."""
    x, v = torch.randn(shape, device=device).to(dtype), torch.randn(weight_shape, device=device)
    v /= v[0].numel() ** 0.5
    g, size = torch.rand(len(v), *[1] * (v.ndim - 1), device=device) + 0.5, layer.output_shape(shape, weight_shape)
    (bias, alpha, beta), grad = torch.randn(3, size[1], device=device) / 3, torch.randn(size, device=device).to(dtype)
    wide = in_float64(x, v, g, bias, alpha, beta)
    z = torch.convolution(wide[0], wide[2] * F.normalize(wide[1].flatten(1)).view_as(v), wide[3], *layer)
    a, b = (each.exp().view(-1, *[1] * (x.ndim - 2)) for each in wide[4:])
    expected = [y := z + torch.sin(a * z) ** 2 / b, *torch.autograd.grad(y, wide, grad.double())]

    x, grad = (
        transpose.to_channels_last(each, dtype, training.is_swapped(weight_shape), "triton") for each in (x, grad)
    )
    is_scaled = dtype == torch.float32 and not is_exact and tiling.suits_scaling(v.shape, layer, x.device)
    (weight,) = weight_norm.prepare([Preparation(v, g, dtype, layer.groups, is_scaled, True, is_exact)], "triton")
    snake, operand = Activation(0.0, alpha, beta, True), training.scale(x, None, "triton") if is_scaled else x
    y, kept, *_ = training.convolve(operand, weight, layer, Epilogue(bias, activation=snake, keep_input=True), "triton")
    dz, _, *sums, peaks = training.pointwise(grad, Epilogue(activation=snake, saved=kept, sums=True), "triton")
    dz = training.scale(dz, peaks, "triton") if is_scaled else dz
    dx, _, dx_sums, *_ = training.convolve(
        dz, weight, layer.adjoint(shape, weight_shape), Epilogue(sums=True), "triton"
    )
    dv, dg = weight_norm.gradients(
        [Gradient(v, g, [training.weight_gradient(operand, dz, weight, layer, "triton")])], "triton"
    )
    found = transpose.to_contiguous(y, dtype, "triton"), dx, dv, dg, *[each.sum(0) for each in sums]
    scale = max(each.norm() for each in expected[2:])
    for name, first, second in zip(["y", "dx", "dv", "dg", "db", "dα", "dβ"], found, expected, strict=True):
        assert (first - second).norm() <= TOLERANCES[dtype] * (second.norm() if name in ("y", "dx") else scale), name
    assert (dx_sums.sum(0) - expected[1].sum([0, *range(2, x.ndim)])).norm() <= TOLERANCES[dtype] * 2 * expected[
        1
    ].norm()


LAYERS = {
    "a period's first": ((2, 1, 70, 3), (32, 1, 5, 1), Layer((3, 1), (2, 0), (1, 1), False, (0, 0), 1)),
    "a period's wide": ((2, 72, 7, 3), (72, 72, 5, 1), Layer((1, 1), (2, 0), (1, 1), False, (0, 0), 1)),
    "one of whole chunks": ((1, 128, 37), (64, 128, 3), Layer((2,), (1,), (1,), False, (0,), 1)),
    "a resolution's": ((2, 32, 3, 37), (32, 32, 3, 9), Layer((1, 2), (1, 4), (1, 1), False, (0, 0), 1)),
    "a resolution's last": ((1, 32, 3, 67), (1, 32, 3, 3), Layer((1, 1), (1, 1), (1, 1), False, (0, 0), 1)),
    "a scale's": ((1, 16, 131), (32, 8, 41), Layer((2,), (20,), (1,), False, (0,), 2)),
    "an upsampling": ((2, 24, 11), (24, 12, 8), Layer((4,), (2,), (1,), True, (1,), 1)),
    "a decimation": ((1, 1, 6200), (1, 1, 33), Layer((12,), (0,), (1,), False, (0,), 1)),
    "a long one": ((3, 8, 401), (8, 8, 3), Layer((1,), (5,), (5,), False, (0,), 1)),
}


@on_triton
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_of_each_kind(where, name, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    check_layer(where.device, *LAYERS[name], dtype)


@on_triton
@pytest.mark.parametrize("name", ["a period's first", "a resolution's last"])
def test_a_thin_layer_with_float32s_accuracy(where, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setitem(TOLERANCES, torch.float32, 1e-5)
    check_layer(where.device, *LAYERS[name], is_exact=True)


@on_triton
def test_pytorch_can_stand_in_for_the_kernels_that_take_scaled_operands(where, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(Kernel, "launch", lambda self, backend, *arguments: self.reference(*arguments))
    check_layer(where.device, *LAYERS["an upsampling"])


@on_triton
@pytest.mark.parametrize("peak", [1e-30, 1e-7, 1.0, 65536.0, 3e38])
@pytest.mark.parametrize("size", [1001, 9000])
def test_a_scaled_image_has_tf32s_bits_at_any_level(where, peak, size):
    """The values span eight orders of magnitude. Those that are not finite stay so, and leave the others alone."""
    x = peak * torch.logspace(0, -8, size).mul(torch.randn(size).sign())[torch.randperm(size)]
    x = torch.cat([x, torch.tensor([0, torch.inf, -torch.inf, torch.nan])]).to(where.device)[None, None]
    for backend in ("triton", "torch"):
        found = reference.unscaled(training.scale(x, None, backend))
        torch.testing.assert_close(found, x, rtol=2**-11, atol=0, equal_nan=True)


@on_triton
def test_a_scaled_product_is_finite_though_that_of_its_peaks_is_not(where):
    x, grad = (torch.tensor([[row]], device=where.device) for row in ([2.0**70, 2.0**50], [2.0**50, 2.0**70]))
    operands, layer = (
        [training.scale(each, None, "triton") for each in (x, grad)],
        Layer((1,), (0,), (1,), False, (0,), 1),
    )
    assert training.weight_gradient(*operands, Weight(x[..., :1]), layer, "triton").item() == 2.0**121


@on_triton
def test_a_value_that_underflows_is_zero_and_still_gives_a_relus_derivative(where):
    """Mimi has saturated channels whose gradients are 2⁻⁵⁶ of the largest. Adam would magnify any bias in them."""
    x = torch.tensor([[[1e10, 1e-30, 0, -1e-30, -1e10]]], device=where.device)
    for backend in ("triton", "torch"):
        scaled = training.scale(x, None, backend)
        assert not scaled.values[..., 1:4].any()
        found = training.pointwise(
            torch.ones_like(x), Epilogue(activation=Activation(0.5), saved=scaled.values), backend
        )
        assert found.y.flatten().tolist() == [1, 1, 0.5, 0.5, 0.5]


@on_triton
@pytest.mark.parametrize("shape", [(2, 72, 7, 3), (1, 72, 6, 1), (2, 72, 1, 3)], ids=str)
def test_a_period_on_pytorchs_own_convolution(where, shape, monkeypatch):
    """Without cuDNN, as on ZLUDA, PyTorch uses a convolution that is strict about the stride of an axis of size 1."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    check_layer(where.device, shape, *LAYERS["a period's wide"][1:])


def test_a_dilated_layer_is_never_left_to_cudnn(monkeypatch):
    """On an H100, cuDNN took 47 ms for this layer of DAC's encoder in bfloat16, and 5 ms for another's gradient."""
    monkeypatch.setattr(tiling, "has_tensor_cores", lambda device: True)
    for channels, owns in itertools.product((192, 256, 384), (tiling.owns_product, tiling.owns_weight_gradient)):
        assert owns((channels, channels, 7), Layer((1,), (27,), (9,), False, (0,), 1), None, torch.bfloat16, False)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@on_triton
@given(
    sizes=pairs(1, 19),
    taps=pairs(1, 5),
    stride=pairs(1, 3),
    padding=pairs(0, 4),
    dilated=st.booleans(),
    transposed=st.booleans(),
    groups=st.integers(1, 2),
)
def test_any_geometry(where, monkeypatch, sizes, taps, stride, padding, dilated, transposed, groups):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    stride, dilation = ((1, 1), stride) if dilated else (stride, (1, 1))
    layer = Layer(stride, padding, dilation, transposed, (stride[0] - 1, 0) if transposed else (0, 0), groups)
    batch = max(2, 64 // math.prod(sizes))  # the rounding errors of a few values may be large by chance
    assume(min(layer.output_shape(shape := (batch, 3 * groups, *sizes), weight := (3 * groups, 3, *taps))) > 0)
    check_layer(where.device, shape, weight, layer)


@on_triton
@pytest.mark.parametrize(("length", "ratio", "causal"), [(1, 2, False), (27, 2, False), (99, 2, False), (50, 4, True)])
def test_the_alias_free_snakes_gradients_channels_last(where, length, ratio, causal):
    x, grad, other = torch.randn(3, 2, length, 3, device=where.device).mT
    parameters = (*torch.randn(2, 3, device=where.device) / 3, *torch.rand(2, 12, device=where.device) / 6)
    dx, *sums = channels_last.gradients(grad, x, other, parameters, Variant(True, ratio, causal), "triton")
    wide, filters = in_float64(x, *parameters[:2]), dict(zip(("up", "down"), parameters[2:], strict=True))
    y = wb.alias_free_snake(*wide, log_scale=True, **filters, ratio=ratio, causal=causal, backend="torch")
    exact, *rest = torch.autograd.grad(y, wide, grad.double())
    for found, expected in zip(
        [dx, *[each.sum(0) for each in sums]], [exact + other, (exact + other).sum((0, 2)), *rest], strict=True
    ):
        assert_near(found, expected, 2e-5)


CALLS = {
    "dilated": ((6, 4, 3), {"padding": "same", "dilation": 3, "activation": "leaky_relu", "scale": 0.5}),
    "causal": ((6, 4, 4), {"padding": "causal", "stride": 2, "activation": "elu"}),
    "padded beyond the filter": ((6, 4, 2), {"padding": (5, 0), "activation": "snake"}),
    "with samples left over": ((6, 4, 3), {"stride": 4}),
    "depthwise": ((4, 1, 5), {"padding": 2, "groups": 4, "activation": "gelu"}),
    "transposed": (
        (4, 6, 5),
        {"stride": 3, "padding": (1, 2), "transposed": True, "output_padding": 2, "activation": "snake"},
    ),
    "transposed and dilated": ((4, 6, 3), {"dilation": 3, "transposed": True, "output_padding": 2}),
}


def conv1d_of(name, device, dtype, **options):
    """Return `conv1d` as a function of its tensors, and some tensors."""
    shape, settings = CALLS[name]
    x, weight = torch.randn(2, 4, 22), torch.randn(shape) / 3
    y = wb.conv1d(x, weight, **settings | {"activation": None}, backend="torch")
    snake = (
        list(torch.rand(1 + (name == "transposed"), y.shape[1]) + 0.5) if settings.get("activation") == "snake" else []
    )

    def function(x, weight, bias, residual, alpha=None, beta=None, **more):
        return wb.conv1d(x, weight, bias, residual=residual, alpha=alpha, beta=beta, **settings, **options | more)

    return function, [
        each.to(device, dtype).requires_grad_() for each in (x, weight, torch.randn(y.shape[1]), y, *snake)
    ]


@pytest.mark.backends("triton", "numba")
@pytest.mark.parametrize("name", CALLS)
def test_conv1d_is_differentiable(where, name):
    function, tensors = conv1d_of(name, where.device, torch.float32, backend=where.backend)
    y, wide = function(*tensors), in_float64(*tensors)
    assert "Convolution" in y.grad_fn.name()
    assert "Backward0" not in y.grad_fn.name()
    expected = torch.autograd.grad(function(*wide, backend="torch"), wide, (grad := torch.randn_like(y)).double())
    for found, exact in zip(torch.autograd.grad(y, tensors, grad), expected, strict=True):
        assert_near(found, exact, 1e-5)


@pytest.mark.backends("triton", "numba")
@each_type
def test_conv1d_has_second_derivatives_in_every_type(where, dtype):
    function, tensors = conv1d_of("transposed", where.device, dtype)
    results = []
    for given_, backend in ((tensors, where.backend), (in_float64(*tensors), "torch")):
        y = function(*given_, backend=backend).mul_(2)
        (slope,) = torch.autograd.grad(y.sum(), given_[0], create_graph=True)
        results.append(torch.autograd.grad(slope.square().mean() + y.sum(), given_[1])[0])
    assert_near(*results, TOLERANCES[dtype])
