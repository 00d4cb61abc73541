"""`wb.conv1d`, its epilogue and the instance norm's statistics, against SciPy and NumPy in float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import signal, special

import workbench as wb
from tests.conftest import INTERPRETING
from tests.helpers import assert_exact, assert_near, each_type
from workbench import runtime
from workbench.kernels import instance_norm
from workbench.kernels._common import layout
from workbench.kernels._common.layout import channels_last
from workbench.kernels.conv import op, tiling
from workbench.kernels.conv.weights import Geometry

kernels_only = pytest.mark.backends("numba", "triton")
ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "leaky_relu": lambda y: np.where(y < 0, 0.2 * y, y),
    "elu": lambda y: np.where(y < 0, np.expm1(np.minimum(y, 0)), y),
    "silu": lambda y: y * special.expit(y),
    "tanh": np.tanh,
    "gelu": lambda y: y * special.ndtr(y),
}


def array(tensor):
    return tensor.detach().cpu().double().numpy()


def oracle(x, weight, stride=1, padding=(0, 0), dilation=1, depthwise=False, transposed=False, output_padding=0):
    x, weight = array(x), array(weight)
    taps = np.zeros((*weight.shape[:2], dilation * (weight.shape[2] - 1) + 1))
    taps[..., ::dilation] = weight
    if transposed:
        stuffed = np.zeros((*x.shape[:2], stride * (x.shape[2] - 1) + 1 + output_padding))
        stuffed[..., : stride * (x.shape[2] - 1) + 1 : stride] = x
        x, taps = stuffed, taps if depthwise else taps.swapaxes(0, 1)
        x = np.pad(x, [(0, 0), (0, 0), (taps.shape[2] - 1,) * 2])
    else:
        x, taps = np.pad(x, [(0, 0), (0, 0), padding]), taps[..., ::-1]
    sources = [[clip[n : n + 1] if depthwise else clip for n in range(len(taps))] for clip in x]
    y = np.array([[signal.convolve2d(s, t[::-1], "valid")[0] for s, t in zip(c, taps, strict=True)] for c in sources])
    return y[..., padding[0] : y.shape[2] - padding[1]] if transposed else y[..., ::stride]


def operands(where, shape, outputs, width, dtype=torch.float32, depthwise=False, transposed=False):
    sizes = (shape[1], 1) if depthwise else (shape[1], outputs) if transposed else (outputs, shape[1])
    weight = torch.randn(*sizes, width) / (width * (1 if depthwise else shape[1])) ** 0.5
    return torch.randn(shape).to(where.device, dtype), weight.to(where.device, dtype)


def assert_rounded(y, expected):
    """oneDNN rounds a bfloat16 product before the epilogue, so that type gets a second rounding."""
    if y.dtype == torch.bfloat16:
        assert_near(y, torch.from_numpy(expected), 2**-7)
    else:
        assert_exact(y, torch.from_numpy(expected))


@settings(max_examples=60 if INTERPRETING else 150)
@given(
    shape=st.tuples(st.integers(1, 2), st.sampled_from([1, 2, 3, 8, 22]), st.integers(1, 150)),
    outputs=st.sampled_from([1, 3, 8, 24, 70]),
    width=st.integers(1, 8),
    stride=st.sampled_from([1, 1, 2, 3, 5]),
    dilation=st.sampled_from([1, 1, 2, 9]),
    padding=st.tuples(st.integers(0, 12), st.integers(0, 12)),
    depthwise=st.booleans(),
    transposed=st.booleans(),
    extra=st.integers(0, 4),
)
def test_any_geometry(where, shape, outputs, width, stride, dilation, padding, depthwise, transposed, extra):
    span, extra = dilation * (width - 1) + 1, extra % stride * transposed
    assume((shape[2] - 1) * stride + span > sum(padding) if transposed else shape[2] + sum(padding) >= span)
    x, weight = operands(where, shape, outputs, width, depthwise=depthwise, transposed=transposed)
    expected = oracle(x, weight, stride, padding, dilation, depthwise, transposed, extra)
    bias, residual = torch.randn(expected.shape[1]).to(x), torch.randn(expected.shape).to(x)
    y = wb.conv1d(
        x, weight, bias, stride, padding, dilation, shape[1] if depthwise else 1,
        transposed=transposed, output_padding=extra, residual=residual, backend=where.backend,
    )  # fmt: skip
    assert_rounded(y, expected + array(bias)[:, None] + array(residual))


@each_type
@pytest.mark.parametrize("activation", [*ACTIVATIONS, "snake"])
def test_every_activation_in_every_type(where, dtype, activation):
    x, weight = operands(where, (2, 8, 37), 6, 3, dtype)
    bias, residual, (alpha, beta) = torch.randn(6).to(x), torch.randn(2, 6, 37).to(x), torch.rand(2, 6).to(x) + 0.5
    options = {"alpha": alpha, "beta": beta} if activation == "snake" else {"negative_slope": 0.2}
    y = wb.conv1d(
        x,
        weight,
        bias,
        padding=1,
        residual=residual,
        scale=0.75,
        activation=activation,
        backend=where.backend,
        **options,
    )
    total = 0.75 * (oracle(x, weight, padding=(1, 1)) + array(bias)[:, None] + array(residual))
    snake = total + np.sin(array(alpha)[:, None] * total) ** 2 / array(beta)[:, None]
    assert y.dtype == dtype
    assert_rounded(y, snake if activation == "snake" else ACTIVATIONS[activation](total))


@kernels_only
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.filterwarnings("ignore:(invalid value|overflow):RuntimeWarning")
def test_activations_keep_their_relative_accuracy_and_nan(where, activation):
    sizes = torch.logspace(-12, 1.8, 200)
    x = torch.cat([sizes, -sizes, torch.tensor([0, 1e30, torch.nan])]).to(where.device).view(-1, 1, 1).expand(-1, 2, 1)
    x = x.permute(2, 1, 0)
    y = wb.conv1d(x, x.new_ones(2, 1, 1), groups=2, activation=activation, negative_slope=0.2, backend=where.backend)
    expected = ACTIVATIONS[activation](array(x))
    tail = (array(x) < -1) & (activation == "gelu")  # there, 1 + erf cancels, as it does in PyTorch
    np.testing.assert_allclose(array(y)[~tail], expected[~tail], rtol=1e-5 if x.is_cuda else 1e-6)
    np.testing.assert_allclose(array(y)[tail], expected[tail], rtol=0, atol=3e-7)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {"tile": 32, "block_t": 64, "block_n": 32, "block_k": 16},
        {"block_t": 256, "block_n": 128, "warps": 8},
        {"block_n": 96},
    ],
)
def test_tiles_meet_without_a_seam(where, config, transposed):
    x, weight = operands(where, (1, 4, 601), 100, 7, transposed=transposed)
    y = wb.conv1d(
        x, weight, None, 1 + transposed, (9, 4), 3, transposed=transposed, backend=where.backend, config=config
    )
    assert_rounded(y, oracle(x, weight, 1 + transposed, (9, 4), 3, transposed=transposed))


def launches_of(monkeypatch, multiprocessors=1):
    """The constants of each launch of the Triton kernel, by name, and its scalars. The interpreter gets this card."""
    from workbench.kernels._common import launch
    from workbench.kernels.conv import gpu

    def run(self):
        found.append(dict(zip(self.kernel.arg_names, self.tensors + self.scalars + self.constants, strict=False)))
        real(self)

    found, real = [], launch.Launch.run
    monkeypatch.setattr(launch.Launch, "run", run)
    monkeypatch.setattr(gpu, "_tilings", {})
    if INTERPRETING:
        monkeypatch.setattr(gpu, "card_of", lambda device: launch.Card("sm_90", multiprocessors, 227 << 10))
    return found


def card_has_tma(where):
    from workbench.kernels._common.launch import card_of

    return tiling.has_tma(card_of(torch.device(where.device)).architecture)


def masked_call(where, dtype, channels, width, geometry, padding, ends, config, hidden=0):
    """Check a padded batch, whose padding is NaN, with a bias, two residuals and both outputs."""
    (inputs, outputs), (stride, dilation, groups, transposed) = channels, geometry
    x, weight = operands(where, (len(ends), inputs, max(ends)), hidden or outputs, width, dtype, groups > 1, transposed)
    settings = stride, padding, dilation, groups > 1, transposed
    expected = [oracle(x[row, None, :, :end], weight, *settings)[0] for row, end in enumerate(ends)]
    for row, end in zip(x, ends, strict=True):
        row[:, end:] = torch.nan
    length = max(each.shape[1] for each in expected)
    lengths = torch.tensor([(end, each.shape[1]) for end, each in zip(ends, expected, strict=True)]).to(x.device).int()
    residuals = tuple(map(channels_last, torch.randn(2, len(ends), outputs, length).to(x)))
    bias, middle = torch.randn(len(ends), outputs, device=x.device), None
    if hidden:
        second, (shift, alpha) = operands(where, (1, hidden, 1), outputs, 1, dtype)[1], torch.rand(2, 1, hidden)
        first = op.Epilogue(
            *[each.to(x.device) if each is not None else None for each in (shift, None, None, alpha, alpha)]
        )
        middle = op.Hidden(first._replace(activation="snake"), op.pack(second, Geometry(), dtype, "triton"))
        shifted = [each + array(shift).T for each in expected]
        expected = [array(second)[..., 0] @ (v + array(alpha).T * np.sin(array(alpha).T * v) ** 2) for v in shifted]
    epilogue = op.Epilogue(
        bias, residuals=residuals, activation="relu", keep_input=True, lengths=lengths, hidden=middle
    )
    window = *((0, padding[0]) if transposed else (padding[0], 0)), length
    packed = op.pack(weight, geometry, dtype, "triton")
    for _ in range(2):  # a split sum must leave its counters at zero
        y, kept = op.convolve(channels_last(x), packed, *window, epilogue, "triton", config, fall_back=False)
    for row, each in enumerate(expected):
        end = each.shape[1]
        each = each + array(bias[row])[:, None] + sum(array(residual[row, :, :end]) for residual in residuals)
        for found, wanted in ((kept, each), (y, np.maximum(each, 0))):
            assert_near(found[row, :, :end], torch.from_numpy(wanted), 1e-5 if dtype == torch.float32 else 6e-4)


@pytest.mark.backends("triton")
@pytest.mark.parametrize(
    ("channels", "width", "geometry", "padding", "ends", "tile", "fits"),
    [
        ((64, 72), 3, Geometry(1, 9), (9, 9), (300, 5, 128), (128, 64), True),
        ((40, 96), 7, Geometry(), (6, 0), (140, 129), (128, 96), True),
        ((96, 200), 1, Geometry(), (0, 0), (270,), (128, 192), True),
        ((32, 64), 8, Geometry(4), (2, 2), (600, 511, 9), (128, 64), True),
        ((32, 64), 5, Geometry(3, 2), (7, 1), (399, 200), (64, 64), True),
        ((32, 64), 8, Geometry(4), (2, 2), (601, 30), (128, 64), False),
        ((32, 64), 8, Geometry(4, transposed=True), (2, 2), (130, 128, 1), (128, 128), True),
        ((32, 96), 4, Geometry(2, transposed=True), (1, 1), (128, 70), (128, 96), True),
        ((32, 32), 6, Geometry(3, transposed=True), (0, 3), (70, 64), (128, 64), True),
        ((32, 32), 4, Geometry(2, transposed=True), (1, 1), (70, 3), (128, 64), False),
        ((32, 64), 10, Geometry(5, transposed=True), (3, 3), (40, 3), (128, 64), False),
    ],
)
def test_tensor_descriptors(where, monkeypatch, channels, width, geometry, padding, ends, tile, fits):
    """They serve a call if its signals have whole rows, and no tile straddles the crop."""
    launches, config = (
        launches_of(monkeypatch),
        {"block_t": tile[0], "block_n": tile[1], "warps": 4 + 4 * (tile[1] > 128)},
    )
    masked_call(where, torch.float16, channels, width, geometry, padding, ends, config)
    assert launches[-1]["USE_TMA"] == (fits and card_has_tma(where))


@pytest.mark.backends("triton")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("geometry", [Geometry(1, 3), Geometry(2, transposed=True)])
def test_a_short_signal_splits_its_sums(where, monkeypatch, dtype, geometry):
    launches = launches_of(monkeypatch, 40)
    masked_call(where, dtype, (264, 64), 9 + 10 * geometry.transposed, geometry, (12, 5), (66, 20), {})
    assert launches[-1]["splits"] >= 3


@pytest.mark.backends("triton")
@pytest.mark.parametrize("tma", [False, True])
@pytest.mark.parametrize(
    ("inputs", "hidden", "outputs", "groups"), [(96, 96, 96, 1), (32, 64, 136, 1), (8, 120, 32, 1), (72, 72, 64, 72)]
)
def test_a_residual_unit_in_one_kernel(where, monkeypatch, tma, inputs, hidden, outputs, groups):
    launches = launches_of(monkeypatch)
    if not tma:
        monkeypatch.setattr("workbench.kernels.conv.gpu.has_tma", lambda architecture: False)
    masked_call(where, torch.float16, (inputs, outputs), 3, Geometry(1, 3, groups), (3, 3), (150, 128), {}, hidden)
    assert [each["IS_UNIT"] for each in launches] == [True, True]


@pytest.mark.backends("triton")
@pytest.mark.parametrize(("inputs", "outputs"), [(100, 70), (512, 64)])
def test_three_tf32_products_have_float32s_accuracy(where, monkeypatch, inputs, outputs):
    if INTERPRETING:
        monkeypatch.setattr(tiling, "_nvidia_capability", lambda device: (9, 0))
    elif not tiling.suits_linear(torch.device(where.device), torch.float32):
        pytest.skip("this card leaves linear layers to its BLAS")
    x, weight = operands(where, (2, inputs, 70), outputs, 1)
    packed = op.pack(weight, Geometry(), x.dtype, "triton", is_linear=True)
    y, _ = op.convolve(channels_last(x), packed, 0, 0, 70, op.Epilogue(), "triton", {}, fall_back=False)
    assert packed.remainders
    assert_near(y, torch.from_numpy(oracle(x, weight)), 5e-7)


@pytest.mark.parametrize("transposed", [False, True])
def test_causal_and_same_padding_keep_the_rate(where, transposed):
    x, weight = operands(where, (1, 3, 24), 3, 7, transposed=transposed)
    changed = torch.cat([x[..., :12], -x[..., 12:]], 2)
    (y, other), same = (
        [
            wb.conv1d(each, weight, None, 2, padding, transposed=transposed, backend=where.backend)
            for each in (x, changed)
        ]
        for padding in ("causal", "same")
    )
    half = 24 if transposed else 6
    assert y.shape == same[0].shape == (1, 3, 2 * half)
    assert (y != other).any(1)[0].tolist() == [False] * half + [True] * half
    assert_rounded(same[0], oracle(x, weight, 2, (2, 3), transposed=transposed))


def test_a_modules_own_attributes_and_any_layout(where):
    module = torch.nn.Conv1d(4, 6, 4, padding="same", dilation=3).to(where.device).requires_grad_(False)
    wide = torch.randn(2, 50, 9, device=where.device)
    for x in (wide.mT[:, 1:5], wide.view(2, 9, 50)[:, :4, 1::2], wide.flatten()[1:201].view(1, 50, 4).mT):
        settings = module.stride, module.padding, module.dilation, module.groups
        y = wb.conv1d(x, module.weight, module.bias, *settings, backend=where.backend)
        assert_rounded(y, oracle(x, module.weight, padding=(4, 5), dilation=3) + array(module.bias)[:, None])
    assert wb.conv1d(x[:0], module.weight, backend=where.backend).shape == (0, 6, 47)


@kernels_only
@pytest.mark.parametrize(("clips", "channels"), [(1, 5), (3, 64)])
def test_the_whole_epilogue(where, clips, channels):
    x, first, second = map(channels_last, torch.randn(3, 3, channels, 70, device=where.device))
    vectors, gate = torch.randn(3, clips, channels).to(x), torch.randn(clips, 70).to(x)
    epilogue = op.Epilogue(*vectors, None, None, gate, (first, second), 0.5, "relu", keep_input=True)
    bias, scale, shift = array(vectors)[..., None]
    expected = 0.5 * (((array(x) + bias) * scale + shift) * array(gate)[:, None] + array(first) + array(second))
    y, kept = op.pointwise(x, epilogue, where.backend)
    assert_rounded(kept, expected)
    assert_rounded(y, np.maximum(expected, 0))


@kernels_only
@pytest.mark.parametrize(("shape", "mean"), [((2, 3, 2), 0), ((1, 40, 257), 3), ((2, 8, 700), 1000)])
def test_the_instance_norms_statistics(where, shape, mean):
    x = channels_last(torch.randn(shape, device=where.device) + mean)
    negated_mean, inverse_deviation = instance_norm.statistics(x, 1e-5, where.backend)
    np.testing.assert_allclose(array(negated_mean), -array(x).mean(2), rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(array(inverse_deviation), (array(x).var(2) + 1e-5) ** -0.5, rtol=1e-6)


@pytest.mark.backends("numba")
@each_type
@pytest.mark.parametrize("path", ["ours", "oneDNN", "no oneDNN"])
@pytest.mark.parametrize(("transposed", "outputs"), [(False, 130), (True, 5)])
def test_a_long_signal_on_each_path_of_a_cpu(where, dtype, path, transposed, outputs, monkeypatch):
    from workbench.kernels.conv.cpu import gemm, library

    monkeypatch.setattr(gemm, "IS_TUNED", path == "ours")
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: path == "oneDNN")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(library, "_TILE_VALUES", 1)
    monkeypatch.setattr(layout, "_LARGE", 1)
    x, weight = operands(where, (2, 3, 2500), outputs, 5, dtype, transposed=transposed)
    expected = oracle(x, weight, 3, (40, 7), 2, transposed=transposed)
    residual = torch.randn(expected.shape).to(x)
    y = wb.conv1d(x, weight, None, 3, (40, 7), 2, transposed=transposed, residual=residual, config={"tile": 32})
    assert_rounded(y, expected + array(residual))


@pytest.mark.backends("triton")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("stride", "padding"), [(1, (4, 4)), (1, (0, 0)), (3, (9, 2)), (2, (0, 11))])
def test_cudnn_computes_the_product_on_older_cards(where, monkeypatch, transposed, stride, padding):
    monkeypatch.setattr(tiling, "prefers_cudnn", lambda device: True)
    x, weight = operands(where, (2, 3, 20), 5, 5, transposed=transposed)
    y = wb.conv1d(x, weight, None, stride, padding, 2, transposed=transposed, activation="relu", backend="triton")
    assert_rounded(y, np.maximum(oracle(x, weight, stride, padding, 2, transposed=transposed), 0))


@pytest.mark.backends("triton", "numba")
def test_a_new_threads_first_call_runs_the_kernel(where):
    x, weight = channels_last(torch.randn(1, 64, 200).to(where.device)), torch.randn(64, 64, 3).to(where.device)
    packed = op.pack(weight, Geometry(), x.dtype, where.backend)

    def run():
        return op.convolve(x, packed, 0, 0, 198, op.Epilogue(), where.backend, {}, fall_back=False)[0]

    run()  # so that the other thread finds the kernel loaded and its memory cached, and makes no other CUDA call
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(run).result(), run())


def test_a_long_sum_is_as_exact_as_eagers():
    x, weight = torch.randn(1, 768, 200), torch.randn(70, 768, 7)
    exact = F.conv1d(x.double(), weight.double())
    assert (wb.conv1d(x, weight) - exact).norm() <= 1.5 * (F.conv1d(x, weight) - exact).norm()


@pytest.mark.matrix
@pytest.mark.backends("numba")
def test_the_microkernel_for_avx2(where, python):
    script = """
        import torch, workbench as wb
        from workbench.kernels.conv.cpu import microkernel
        x, weight = torch.randn(1, 70, 3000), torch.randn(41, 70, 3)
        exact = torch.conv1d(x.double(), weight.double())
        print(microkernel.PANEL, bool((wb.conv1d(x, weight) - exact).norm() < 1e-6 * exact.norm()))
    """
    assert python(script, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma").split() == ["16", "True"]


def test_other_groups_go_to_pytorch(device):
    x, weight = torch.randn(2, 4, 9, device=device), torch.randn(6, 2, 3, device=device)
    with pytest.warns(RuntimeWarning, match="neither dense nor depthwise"):
        assert_near(wb.conv1d(x, weight, groups=2), F.conv1d(x, weight, groups=2), 1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(4, 9)}, r"x must be \[B, C, T\]"),
        ({"x": torch.ones(1, 4, 2)}, "x is too short: 2 samples"),
        ({"x": torch.ones(1, 5, 9)}, "with C = 5"),
        ({"x": torch.ones(1, 4, 9).long()}, "x must be float32"),
        ({"stride": 0}, "stride must be an integer of at least 1"),
        ({"padding": (1, -1)}, "padding must be an integer of at least 0"),
        ({"padding": "reflect"}, "one of .*causal"),
        ({"padding": "same", "stride": 4}, "spans at least the stride"),
        ({"output_padding": 1}, "needs transposed=True"),
        ({"bias": torch.ones(4)}, r"bias must have shape \[6\]"),
        ({"bias": torch.ones(6, device="meta")}, "bias must be on x's device, cpu, got meta"),
        ({"residual": torch.ones(1, 6, 9)}, r"residual must have shape \[1, 6, 7\]"),
        ({"scale": torch.ones(6)}, "scale must be a number"),
        ({"activation": "mish"}, "activation must be one of"),
        ({"activation": "snake"}, "needs alpha"),
        ({"beta": torch.ones(6)}, "no other activation takes"),
        ({"config": {"block_t": 7}}, "must be one of"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.conv1d(**{"x": torch.ones(1, 4, 9), "weight": torch.ones(6, 4, 3)} | changes)


@pytest.mark.parametrize("cudnn", [False, True])
@pytest.mark.parametrize("for_matmuls", [False, True])
def test_tf32_follows_the_flag_that_pytorchs_convolution_follows(device, cudnn, for_matmuls, matmul_tf32, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", cudnn)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", not for_matmuls)
    matmul_tf32(for_matmuls)
    assert runtime.convolutions_allow_tf32() == (expected := for_matmuls != cudnn)
    compiled = device == "cuda" and not INTERPRETING  # the interpreter has no TF32
    if compiled and not torch.version.hip and torch.cuda.get_device_capability() >= (8, 0):
        x, weight = torch.randn(2, 128, 4096, device=device), torch.randn(128, 128, 3, device=device)
        exact = F.conv1d(x.double(), weight.double())
        rounded = [bool((conv(x, weight) - exact).norm() > 2e-5 * exact.norm()) for conv in (F.conv1d, wb.conv1d)]
        assert rounded == [expected, expected]


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="this torch has no fp32_precision")
@pytest.mark.parametrize("cudnn", [False, True])
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.usefixtures("matmul_tf32")
def test_a_precision_of_none_inherits(cudnn, precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", cudnn)
    torch.backends.cudnn.conv.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"
    with torch.backends.flags(fp32_precision=precision):
        assert runtime.convolutions_allow_tf32() == (precision == "tf32")


def test_the_cpus_epilogue_is_vectorised_in_the_process_that_compiles_it():
    """Only ELU, SiLU, tanh and GELU take an absolute value."""
    import numba
    import numpy as np

    from workbench.kernels.conv.cpu import epilogue

    fresh, values = numba.njit(epilogue._activate.py_func, error_model="numpy"), np.ones(9, np.float32)
    fresh(epilogue.ELU, np.float32(0), (*[values] * 4, np.float32(1)), values, values, values.copy())
    assert "llvm.fabs.v" in fresh.inspect_llvm(fresh.signatures[0])
