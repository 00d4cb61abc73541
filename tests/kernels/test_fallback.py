"""One Triton kernel fails, and it alone falls back. With no GPU, test_triton_without_gpu.py runs this interpreted."""

import contextlib
import copy
import functools
import warnings

import numpy as np
import pytest
import torch

import workbench as wb
from tests.helpers import assert_exact, assert_near, exact, inputs
from tests.kernels.test_checksum import checksum_of, value
from tests.kernels.test_conv import ACTIVATIONS, array, assert_rounded, operands, oracle
from workbench import runtime
from workbench.kernels import instance_norm, sampling
from workbench.kernels._common.layout import channels_last
from workbench.kernels.conv import op
from workbench.kernels.conv.weights import Geometry
from workbench.kernels.snake import channels_last as snake
from workbench.kernels.snake import op as snake_op
from workbench.kernels.snake.variant import Variant

pytestmark = pytest.mark.backends("triton")


def named(*names):
    return lambda launch: launch.kernel.__name__ in names


@contextlib.contextmanager
def warns_once_for(*names):
    with warnings.catch_warnings(record=True, action="always") as said:
        yield
    messages = [str(each.message) for each in said if "workbench" in str(each.message)]
    assert sorted(message.split()[5] for message in messages) == sorted(names), messages
    assert all("Only this kernel falls back" in message for message in messages)
    assert not runtime._failed


@pytest.fixture
def triton_is_chosen(where, monkeypatch):
    """The interpreter is otherwise never chosen unasked."""
    if where.device == "cpu":
        monkeypatch.setitem(runtime._FASTEST, "cpu", "triton")
        monkeypatch.setattr(runtime, "why_no_kernel", lambda *place: runtime.why_unavailable("triton", *place))


def captured(function, device):
    """On a GPU the result comes from a CUDA graph, whose capture fails if anything waits for the host."""
    result = function()
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = function()
        graph.replay()
    return result


def with_ends(x, ends):
    """A batch that holds NaN past the end of each row, and its table of lengths."""
    x = channels_last(x).clone()
    for row, (end, _) in zip(x, ends, strict=True):
        row[:, end:] = torch.nan
    return x, torch.tensor(ends, dtype=torch.int32, device=x.device)


@pytest.mark.usefixtures("triton_is_chosen")
def test_other_configs_and_kernels_stay_on_triton_and_nothing_is_compiled_again(where, break_kernels):
    refused, built = break_kernels(lambda launch: launch.warps == 8)
    x, alpha, beta = given = inputs((1, 2, 30), where.device)
    with warns_once_for("plain_kernel"):
        for warps in (8, 2, 8, 8):
            assert_exact(
                wb.snake(*given, log_scale=True, config={"warps": warps}), exact(wb.snake, *given, log_scale=True)
            )
        wb.median_filter(x, 3)
    assert (len(refused), built[:2], len(built)) == (1, ["empty_kernel", "plain_kernel"], 3)
    assert snake_op.cached_launch(x, x, (alpha, beta), Variant(True), {"warps": 8}) is None
    with pytest.raises(RuntimeError, match=r"could not build plain_kernel .*shared memory"):
        wb.snake(*given, log_scale=True, config={"warps": 8}, backend="triton")


@pytest.mark.usefixtures("triton_is_chosen")
def test_if_no_kernel_can_be_built_triton_is_turned_off_once(where, break_kernels):
    refused, _ = break_kernels(lambda launch: True)
    x, alpha, _ = inputs((1, 2, 30), where.device)
    with pytest.warns(RuntimeWarning, match="using plain PyTorch on .*could not build plain_kernel") as said:
        wb.snake(x, alpha, log_scale=True), wb.median_filter(x, 3), wb.conv1d(x, x[:, :, :3])
    assert (len(said), len(refused)) == (1, 2)


@pytest.mark.usefixtures("triton_is_chosen")
def test_conv1d_falls_back_unless_the_back_end_is_named(where, break_kernels):
    refused, _ = break_kernels(named("conv_kernel"))
    x, weight = operands(where, (1, 3, 20), 5, 3)
    with warns_once_for("conv_kernel"):
        assert_rounded(wb.conv1d(x, weight), oracle(x, weight))
    tries = len(refused)
    with pytest.raises(RuntimeError, match="could not build conv_kernel"):
        wb.conv1d(x, weight, backend="triton")
    assert len(refused) == tries


@pytest.mark.parametrize("block_n", [32, 64])
def test_a_tile_that_fails_is_replaced_by_another(where, break_kernels, block_n):
    refused, _ = break_kernels(lambda launch: launch.constants[6:7] == (block_n,))
    x, weight = operands(where, (1, 8, 20), 64, 3, torch.float16)
    if x.is_cuda and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has one tile")
    assert_rounded(wb.conv1d(x, weight, backend="triton"), oracle(x, weight))
    assert refused


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize(
    ("stride", "dilation", "transposed", "padding"),
    [(1, 1, False, 2), (1, 3, False, 7), (3, 2, False, 1), (3, 1, True, 4), (2, 3, True, 0)],
)
def test_a_graphs_convolution(where, break_kernels, stride, dilation, transposed, padding, depthwise):
    """Its epilogue stays on our kernel."""
    refused, built = break_kernels(lambda launch: launch.constants[:1] in [(0,), (1,)])
    x, weight = operands(where, (2, 3, 40), 5, 5, depthwise=depthwise, transposed=transposed)
    expected = [
        oracle(x[row, None, :, :end], weight, stride, (padding, padding), dilation, depthwise, transposed)[0]
        for row, end in enumerate((40, 23))
    ]
    x, lengths = with_ends(x, [(40, expected[0].shape[1]), (23, expected[1].shape[1])])
    packed = op.pack(weight, Geometry(stride, dilation, 3 if depthwise else 1, transposed), x.dtype, "triton")
    window = *((0, padding) if transposed else (padding, 0)), expected[0].shape[1]
    epilogue = op.Epilogue(activation="tanh", keep_input=True, lengths=lengths)
    with warns_once_for("conv_kernel"):
        y, kept = captured(lambda: op.convolve(x, packed, *window, epilogue, "triton", {}), where.device)
    for row, each in enumerate(expected):
        assert_rounded(kept[row, :, : each.shape[1]], each)
        assert_rounded(y[row, :, : each.shape[1]], np.tanh(each))
    assert (bool(refused), built) == (True, ["empty_kernel", "conv_kernel"])


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "snake"])
def test_the_whole_epilogue(where, break_kernels, activation):
    break_kernels(named("conv_kernel"))
    x, first, second = map(channels_last, torch.randn(3, 2, 4, 30, device=where.device).half())
    vectors, gate = torch.randn(3, 2, 4, device=where.device), torch.randn(2, 30, device=where.device)
    alpha, gain = torch.rand(2, 1, 4, device=where.device) if activation == "snake" else (None, None)
    epilogue = op.Epilogue(*vectors, alpha, gain, gate, (first, second), 0.5, activation, 0.2, keep_input=True)
    with warns_once_for("conv_kernel"):
        y, kept = captured(lambda: op.pointwise(x, epilogue, "triton"), where.device)
    bias, scale, shift = array(vectors)[..., None]
    v = 0.5 * (((array(x) + bias) * scale + shift) * array(gate)[:, None] + array(first) + array(second))
    assert_rounded(kept, v)
    if activation == "snake":
        assert_rounded(y, v + array(gain)[..., None] * np.sin(array(alpha)[..., None] * v) ** 2)
    else:
        assert_rounded(y, ACTIVATIONS[activation](v))


def test_the_epilogue_rounds_to_tf32_as_the_kernel_does(where, break_kernels):
    x, epilogue = channels_last(torch.randn(1, 4, 30, device=where.device)), op.Epilogue(to_tf32=True)
    x[0, 0, :2] = torch.tensor([0x7FFFFFFF, 0x7F800000], dtype=torch.int32).view(torch.float32)  # NaN and ∞
    expected = op.pointwise(x, epilogue, "triton")[0]
    break_kernels(named("conv_kernel"))
    with warns_once_for("conv_kernel"):
        torch.testing.assert_close(op.pointwise(x, epilogue, "triton")[0], expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("masked", [False, True])
def test_a_graphs_snake_and_norm(where, break_kernels, masked):
    break_kernels(named("channels_last_kernel", "statistics_kernel"))
    (x, alpha, beta), (up, down) = inputs((3, 4, 30), where.device), torch.randn(2, 12, device=where.device) / 4
    ends = (30, 17, 2) if masked else (30,) * 3
    x, lengths = with_ends(x, [(end, end) for end in ends])
    options = {"lengths": lengths} if masked else {}

    def run():
        activate = functools.partial(
            snake.alias_free_snake, x, (alpha, beta, up, down), Variant(True), "triton", **options
        )
        return activate(), activate(to_tf32=True), *instance_norm.statistics(x, 1e-3, "triton", **options)

    with warns_once_for("channels_last_kernel", "statistics_kernel"):
        y, rounded, negated_mean, inverse_deviation = captured(run, where.device)
    assert not (rounded[0].view(torch.int32) & 0x1FFF).any()
    assert_near(rounded[0], y[0], 2**-11)
    for row, end in enumerate(ends):
        clip = x[row, None, :, :end]
        assert_exact(
            y[row, None, :, :end], exact(wb.alias_free_snake, clip, alpha, beta, log_scale=True, up=up, down=down)
        )
        assert_near(negated_mean[row], -clip[0].double().mean(1), 1e-6)
        assert_near(inverse_deviation[row], (clip[0].double().var(1, False) + 1e-3).rsqrt(), 1e-6)


def test_the_checksum(where, break_kernels):
    refused, _ = break_kernels(named("checksum_kernel"))
    x, short = torch.randn(40_000, device=where.device), torch.zeros(3, dtype=torch.bool, device=where.device)
    checksum = checksum_of(where, x, short)
    with warns_once_for("checksum_kernel"):
        sums = [value(checksum), value(checksum)]
        for edit in (x.neg_, x[1:5:2].neg_, short[-1:].logical_not_, lambda: x.copy_(x.roll(1))):
            edit()
            sums.append(value(checksum))
    assert (sums[0], len(set(map(tuple, sums))), len(refused)) == (sums[1], 5, 1)


@pytest.mark.usefixtures("triton_is_chosen")
def test_a_search_whose_second_launch_fails_advances_once(where, monkeypatch):
    from workbench.kernels._common.launch import Launch

    def refuse(*tensors):
        raise runtime.KernelError("Triton could not launch select_token_kernel (no reason)")

    bind = Launch.bind
    monkeypatch.setattr(Launch, "bind", lambda self: refuse if named("select_token_kernel")(self) else bind(self))
    logits, (phase, timestamp, token, position) = torch.randn(1, 40), torch.zeros(4, 1, dtype=torch.int64)
    logits, phase, timestamp, token, position = (
        t.to(where.device) for t in (logits, phase, timestamp, token, position)
    )
    filters = sampling.LogitFilters(logits.new_zeros(4, 40).bool(), phase.bool(), phase, timestamp, 30)
    with warns_once_for("select_token_kernel"):
        sampling.greedy_step(logits, filters, sampling.DecodeState(token, position, logits.new_zeros(1), 20))
    assert (int(position), int(token)) == (1, int(logits.argmax()))


@pytest.mark.usefixtures("triton_is_chosen")
@pytest.mark.parametrize("name", ["gemv_kernel", "self_attention_kernel", "merge_splits_kernel"])
@torch.no_grad()
def test_a_step_of_whispers_decoder(where, break_kernels, name, monkeypatch):
    from tests.speech import random_whisper
    from workbench.models.whisper import decoder, openai_layers

    def logits(backend):
        whole = decoder.Decoder(openai_layers.decoder_layers(model), features, backend)
        whole.weights.refresh()
        (batch := decoder.DecodeBatch(whole, 1, 10, 1, {"outputs": 8})).prefill(features, prompt)
        return [batch.graphed_decode_one_token().clone() for _ in range(2 if features.is_cuda else 1)][-1]

    for uses_numba in ("has_float32_cpu_kernels", "beats_blas"):
        monkeypatch.setattr(decoder, uses_numba, lambda x: False)
    model = random_whisper(n_vocab=16, n_text_layer=1, n_text_ctx=8).decoder.to(where.device)
    features, prompt = torch.randn(1, 10, 32, device=where.device), torch.tensor([[3]], device=where.device)
    _, built = break_kernels(named(name))
    with warns_once_for(name):
        assert_near(logits(None), logits("torch"), 1e-5)
    assert {"gemv_kernel", "self_attention_kernel", "merge_splits_kernel"} - set(built) == {name}
    with pytest.raises(RuntimeError, match=f"could not build {name}"):
        logits("triton")


@pytest.mark.parametrize(("name", "beams"), [("select_token_kernel", None), ("select_beams_kernel", 3)])
def test_whispers_search_in_a_cuda_graph(where, break_kernels, name, beams):
    if where.device == "cpu":
        pytest.skip("needs a GPU")
    from tests.models.whisper.test_decode import agree, lively

    wb.accelerate(fast := copy.deepcopy(stock := lively("cuda")))
    refused, built = break_kernels(named(name))
    with warns_once_for(name):
        agree(stock, fast, 3 * torch.randn(80, 300, device="cuda"), beam_size=beams)
    assert (len(refused), "self_attention_kernel" in built) == (1, True)
