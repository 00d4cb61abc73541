"""A traced vocoder: its results, its guards and its CUDA graphs."""

import copy
import gc
import io
import random
import threading
import time
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import workbench as wb
from tests import zoo
from tests.conftest import GPU
from tests.helpers import assert_near
from workbench import runtime
from workbench.models import vocoder
from workbench.models._common.engine_cache import engine_cache
from workbench.models.vocoder import convolution, engine
from workbench.models.vocoder.fusion_pass import execute, fuse
from workbench.models.vocoder.graph import Convolution, Weight
from workbench.models.vocoder.tracer import trace

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
on_a_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
each_vocoder = pytest.mark.parametrize("name", zoo.WHOLE)


@pytest.fixture(autouse=True)
def _no_gradients(device):
    if runtime.why_no_kernel(torch.device(device), torch.float32):
        pytest.skip("needs Triton")
    with torch.no_grad():
        yield


@pytest.fixture
def runs(monkeypatch):
    """The input of each call that has reached an engine."""
    calls, call = [], engine.Engine.__call__
    monkeypatch.setattr(engine.Engine, "__call__", lambda self, x: calls.append(x) or call(self, x))
    return calls


def twins(name, device):
    """A stock model, an accelerated one with the same weights, and an input."""
    (stock, x), (fast, _) = zoo.build(name, device), zoo.build(name, device)
    fast.load_state_dict(stock.state_dict())
    assert wb.accelerate(fast).changed[-1] == ""
    return stock, fast, x


class Small(nn.Module):
    """A vocoder whose middle a test chooses."""

    def __init__(self, middle=lambda self, x: x):
        super().__init__()
        self.up, self.act, self.conv = nn.ConvTranspose1d(3, 4, 5, 2), zoo.activation(4), nn.Conv1d(4, 4, 3, padding=1)
        self.post, self.middle = nn.Conv1d(4, 2, 7, dilation=2, groups=2), middle
        self.gains, self.config = [1.0], SimpleNamespace(audio=SimpleNamespace(gain=np.ones(1)))
        self.features, self.history = torch.zeros(1), deque()

    def forward(self, x):
        return self.post(self.act(self.middle(self, self.up(x)))) * self.gains[0] * self.config.audio.gain[0]


def small(device, *middle):
    return Small(*middle).to(device), torch.randn(2, 3, 21, device=device)


@each_vocoder
def test_a_new_length_on_every_call(name, device, runs):
    stock, fast, x = twins(name, device)
    inputs = [
        torch.randn(batch, x.shape[1], frames).to(x) for batch, frames in [(1, 16), (1, 1), (1, 9), (3, 17), (1, 2)]
    ]
    inputs[0] *= torch.nan  # it must leave nothing behind in a buffer
    inputs.append(inputs[2].mT.contiguous().mT)
    results = [fast(each) for each in inputs]
    assert len(runs) == len(inputs)
    for given_input, found in list(zip(inputs, results, strict=True))[1:]:
        assert found.is_contiguous()
        assert_near(found, stock.double()(given_input.double()), 1e-5)


@given(frames=st.integers(6, 40), spare=st.integers(0, 20), fold=st.booleans())
def test_padding_changes_nothing(device, frames, spare, fold):
    model, _ = small(device, lambda self, x: torch.sigmoid(self.conv(self.conv(x).clamp(min=0.1)) + x))
    x, stock = torch.randn(2, 3, frames, device=device), copy.deepcopy(model).double()
    wb.accelerate(model, graphs=False)
    padded = F.pad(x, (0, spare), value=torch.nan).mT.contiguous().mT[:, :, None]
    y = execute(fuse(trace(model), fuse_adds=fold), padded, torch.tensor([frames], device=device))
    assert_near(y[:, :, 0, : y.shape[3] - 2 * spare], stock(x.double()), 1e-5)


@given(length=st.integers(11, 40), padding=st.integers(0, 7), dilation=st.integers(2, 5), groups=st.integers(1, 2))
def test_space_to_batch_equals_a_dilated_convolution(device, length, padding, dilation, groups):
    x, taps = torch.randn(2, 4, length, device=device), torch.randn(6, 4 // groups, 3, device=device)
    operation = Convolution(Weight(taps), None, 1, padding, dilation, False, 0, groups)
    y = convolution.space_to_batch_conv(operation, x.mT.contiguous().mT[:, :, None], taps[:, :, None])
    assert_near(y[:, :, 0], F.conv1d(x.double(), taps.double(), None, 1, padding, dilation, groups), 1e-6)


def test_one_kernel_is_left_between_convolutions(device):
    model = wb.bench.vocoder("tiny")
    wb.accelerate(model)
    convolutions = sum(isinstance(module, nn.Conv1d | nn.ConvTranspose1d) for module in model.modules())
    assert len(fuse(trace(model))) == 2 * convolutions + 4 + 3  # a mean of six terms takes two; then the end


@pytest.mark.parametrize("name", ["BigVGAN", "MiniMax H3", "DAC"])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_at_least_as_exact_as_eager(name, device, autocast, runs):
    stock, fast, x = twins(name, device)
    x, results = torch.randn(2, x.shape[1], 40).to(x), []
    for model in (stock, fast):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            results.append(model(x) if autocast else model.bfloat16()(x.bfloat16()))
    exact = stock.double()(x.double() if autocast else x.bfloat16().double())
    assert (results[1].dtype, len(runs)) == (results[0].dtype, 1)
    assert (results[1] - exact).norm() <= 1.5 * (results[0] - exact).norm()


def _load(model, assign):
    torch.manual_seed(1)
    model.load_state_dict(
        {k: v * (1 + torch.rand(v.shape).to(v) / 4) for k, v in model.state_dict().items()}, assign=assign
    )


CHANGES = {
    "load": lambda model: _load(model, False),
    "assign": lambda model: _load(model, True),
    "write through .data": lambda model: model.up.weight.data.mul_(2),
    "swap .data": lambda model: setattr(model.up.bias, "data", model.up.bias + 1),
    "transpose in place": lambda model: setattr(model.conv.weight, "data", model.conv.weight.transpose(0, 1)),
    "a new filter": lambda model: setattr(model.act.upsample, "filter", model.act.upsample.filter * 2),
    "drop a bias": lambda model: setattr(model.up, "bias", None),
    "a setting of a layer": lambda model: setattr(model.post, "padding", (3,)),
    "an item of a list": lambda model: model.gains.__setitem__(0, 2.0),
    "a config": lambda model: setattr(model.config.audio, "gain", [2.0]),
    "an array": lambda model: model.config.audio.gain.fill(2),
    "another layer": lambda model: setattr(model, "conv", nn.Identity()),
    "training mode": lambda model: model.eval(),
    "old weight norm": lambda model: nn.utils.weight_norm(model.up).weight_g.mul_(2),
    "new weight norm": lambda model: nn.utils.parametrizations.weight_norm(
        model.up, dim=1
    ).parametrizations.weight.original0.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_result_follows_a_change_to_the_model(device, change, runs):
    stock, x = small(device, lambda self, x: self.conv(x) + x if self.training else x)
    wb.accelerate(fast := copy.deepcopy(stock))
    before = [fast(x), fast(x)][1]
    for model in (stock, fast):
        CHANGES[change](model)
    expected = stock(x)
    assert before.shape != expected.shape or (before - expected).norm() > 1e-3 * before.norm()
    for _ in range(2):
        assert_near(fast(x), expected, 1e-5)
    assert len(runs) >= 4


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda model: model.post.register_forward_hook(lambda *given: 2 * given[2]), "post has a hook"),
        (lambda model: model.register_forward_pre_hook(lambda _, given: 2 * given[0]), "it has a hook"),
        (lambda model: setattr(model.post, "forward", torch.neg), "post has a hook or a replaced forward"),
        (lambda model: setattr(model.act.act, "alpha_logscale", False), "act has been edited"),
        (lambda model: setattr(model.post, "padding_mode", "reflect"), "it uses pad"),
    ],
)
@pytest.mark.filterwarnings("ignore:workbench.*runs its own forward")
def test_an_edit_that_it_cannot_follow_falls_back(device, edit, reason):
    stock, x = small(device)
    wb.accelerate(fast := copy.deepcopy(stock))
    fast(x)
    edit(stock), edit(fast)
    with pytest.warns(RuntimeWarning, match=f"Small runs layer by layer: {reason}"):
        assert_near(fast(x), stock(x), 1e-5)


def test_a_patched_class_is_followed(device, monkeypatch):
    model, x = small(device)
    wb.accelerate(model)
    before, forward = model(x), nn.Conv1d.forward
    monkeypatch.setattr(nn.Conv1d, "forward", lambda self, x: forward(self, x) * 2)
    assert_near(model(x), 2 * before, 1e-6)


def _accumulate(self, x):
    total = alias = self.conv(x)
    total += x
    total /= 2
    return alias + total + x + self.conv(x) + F.leaky_relu(alias, 0.3, inplace=True) + alias + x + x


def _by_type(self, x):
    return 3 * x + 1 if isinstance(x, torch.Tensor) and x.ndim == 3 else x


def _by_channels(self, x):
    return 2 * x if self.post(x).shape[1] == x.shape[1] else x


@pytest.mark.parametrize("middle", [_by_channels, _accumulate, _by_type, lambda self, x: self.conv(x) / 2.5 + x / 3])
def test_arithmetic_in_place_and_out(device, middle, runs):
    model, x = small(device, middle)
    expected = model(x)
    wb.accelerate(model)
    assert_near(model(x), expected, 1e-5)
    assert len(runs) == 1


def _counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x


def _forgiving(self, x):
    try:
        return x.flip(2)
    except Exception:
        return x


def _in_full_precision(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.conv(x)


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda self, x: x - x.mean(), "it uses mean"),
        (lambda self, x: x * 2 if x.shape[2] == 45 else x, "depends on the length"),
        (lambda self, x: x * 2 if x.size(0) > 1 else x, "cannot be traced"),
        (lambda self, x: x / x.shape[-1], "cannot be traced"),
        (lambda self, x: x + torch.tensor(1.0), "neither a signal nor"),
        (lambda self, x: x + self.act(x), "goes elsewhere than to a convolution"),
        (lambda self, x: F.conv1d(x, self.conv.weight, stride=2), "a stride"),
        (lambda self, x: x.add(self.conv(x), alpha=2), "other than numbers"),
        (lambda self, x: setattr(self, "features", x) or x, "keeps state"),
        (lambda self, x: self.history.append(x) or x, "keeps state"),
        (lambda self, x: setattr(self.config.audio, "last", x) or x, "keeps state"),
        (lambda self, x: x + float(self.features), "it uses __float__"),
        (lambda self, x: x if torch.rand([]) < 2 else -x, "draws random numbers"),
        (lambda self, x: x if random.random() < 2 else -x, "draws random numbers"),
        (_counting, "keeps state"),
        (_forgiving, "it uses flip"),
        (_in_full_precision, "changes autocast"),
    ],
)
def test_an_untraceable_vocoder_runs_layer_by_layer_and_says_why(device, middle, reason, kernel_calls):
    stock, x = small(device, middle)
    patch = wb.accelerate(fast := copy.deepcopy(stock))
    assert (patch.changed, vars(fast).keys()) == (["act"], vars(stock).keys())
    assert reason in patch.skipped[""]
    assert (len(fast.history), list(vars(fast.config.audio)), type(fast.features)) == (0, ["gain"], torch.Tensor)
    assert_near(fast(x), stock(x), 1e-5)
    assert kernel_calls


def test_a_vocoder_inside_another_model_is_found(device, runs):
    inner, x = small(device)
    outer = nn.ModuleDict({"text": nn.Linear(2, 2), "audio": nn.ModuleDict({"decoder": inner})})
    patch = wb.accelerate(outer)
    inner(x)
    assert (patch.changed, patch.skipped, len(runs)) == (["audio.decoder.act", "audio.decoder"], {}, 1)


def test_gradients_compilers_and_graphs_false_leave_it_out(device, runs):
    model, x = small(device)
    model.config.audio.gain = [1.0]  # torch 2.7 cannot export a read from an array
    expected = model(x)
    with wb.accelerate(model, graphs=False) as patch:
        assert patch.changed == ["act"]
        model(x)
    wb.accelerate(model)
    torch.compiler.reset()
    for other in (torch.compile(model, fullgraph=True, backend="eager"), torch.export.export(model, (x,)).module()):
        assert_near(other(x), expected, 1e-5)
    with torch.enable_grad():
        assert model(x).requires_grad
        model.requires_grad_(False).post.requires_grad_(True)
        assert model(x).requires_grad
        assert model.requires_grad_(False)(x.clone().requires_grad_()).requires_grad
        assert not runs
        assert_near(model(x), expected, 1e-5)
    assert len(runs) == 1


@pytest.mark.filterwarnings("ignore:workbench.*(runs layer by layer|runs its own forward)")
@pytest.mark.parametrize("spoil", [lambda x: x[..., :2], lambda x: x[:, :2], lambda x: x.half(), lambda x: x[None]])
def test_a_bad_input_gives_the_stock_error(device, spoil):
    model, x = small(device)
    with pytest.raises(RuntimeError) as stock:
        model(spoil(x))
    wb.accelerate(model)
    with pytest.raises(RuntimeError) as ours:
        model(spoil(x))
    assert str(ours.value) == str(stock.value)


def test_inference_mode_and_then_none(device):
    model, x = small(device)
    wb.accelerate(model)
    with torch.inference_mode():
        first = [model(x), model(x)][1]
    second = model(x)
    assert (first.is_inference(), second.is_inference()) == (True, False)
    assert torch.equal(first, second)


def test_training_between_calls_does_not_retrace(device):
    stock, fast, x = twins("BigVGAN", device)
    fast(x)
    before = engine_of(fast)
    for model in (stock, fast):
        with torch.enable_grad():
            model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert_near(fast(x), stock(x), 1e-4)
    assert engine_of(fast) is before


def engine_of(model):
    (found,) = engine_cache(model).entries.values()
    return found.engine[0]


def test_a_call_leaves_old_weight_norm_ready_for_deepcopy(device):
    with torch.enable_grad():
        stock, fast, x = twins("BigVGAN", device)
    fast(x)
    assert_near(copy.deepcopy(fast)(x), stock(x), 1e-5)


def test_a_branch_on_autocast(device):
    model, x = small(device, lambda self, x: 2 * x if torch.is_autocast_enabled(device) else x)
    expected = model(x)
    wb.accelerate(model)
    with torch.autocast(device, torch.bfloat16):
        model(x)
    assert_near(model(x), expected, 1e-5)


def test_pruning_in_place(device):
    stock, x = small(device)
    wb.accelerate(fast := copy.deepcopy(stock))
    fast(x)
    for model in (stock, fast):
        model.up.weight.data = model.up.weight.data[:, :, :3]
        model.post.weight.data, model.post.bias.data = model.post.weight.data[:1], model.post.bias.data[:1]
        model.post.weight.data, model.post.groups = model.post.weight.data.as_strided((1, 4, 3), (12, 3, 1)), 1
    assert_near(fast(x[..., :15]), stock(x[..., :15]), 1e-5)


@pytest.mark.parametrize("moved", [False, True])
def test_a_model_that_is_edited_or_moved_before_every_call_is_left_alone(device, runs, moved):
    def call(step):
        model.double().float() if moved else setattr(model, "step", step)
        return model(x)

    model, x = small(device)
    expected = model(x)
    wb.accelerate(model)
    with pytest.warns(RuntimeWarning, match="before every call"):
        results = [call(step) for step in range(9)]
    assert_near(torch.stack(results), torch.stack([expected] * 9), 1e-5)
    runs.clear()
    model(x)
    assert not runs


@pytest.mark.parametrize("cycle", [False, True])
def test_nothing_is_saved_with_it_or_outlives_it(device, cycle):
    _, fast, x = twins("DAC", device)
    fast(x)
    torch.save(fast, file := io.BytesIO())
    assert b"workbench" not in file.getvalue()
    fast.infer = fast.forward if cycle else None
    fast(x)
    held = weakref.ref(engine_of(fast))
    del fast
    gc.collect()
    assert held() is None


@pytest.mark.filterwarnings("ignore:workbench. using plain PyTorch", "ignore:workbench.*own forward")
def test_a_kernel_that_cannot_be_built_falls_back(device, monkeypatch):
    def fail(*arguments):
        raise runtime.BackendError("no compiler")

    stock, fast, x = twins("BigVGAN", device)
    monkeypatch.setattr("workbench.kernels.add_snake.load_backend", fail)
    with pytest.warns(RuntimeWarning, match="no compiler"):
        assert_near(fast(x), stock(x), 1e-5)


def test_threads_each_on_a_stream_of_its_own(device):
    stock, fast, x = twins("BigVGAN", device)
    inputs, together = [x * scale for scale in (1, 2, 3)], threading.Barrier(3)
    expected = [stock(each).cpu() for each in inputs]

    def work(x):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None):
            together.wait()
            return [y.cpu() for y in [fast(x) for _ in range(8)]]

    with ThreadPoolExecutor(3) as pool:
        for results, wanted in zip(pool.map(work, inputs), expected, strict=True):
            assert_near(torch.stack(results), wanted.expand(8, -1, -1, -1), 1e-4)


@pytest.mark.parametrize("edited", [False, True])
def test_many_threads_share_one_trace(device, runs, monkeypatch, edited):
    model, x = small(device)
    expected, traces, together = model(x), [], threading.Barrier(12)
    wb.accelerate(model)
    if edited:
        model(x)
        model.step = 1
    monkeypatch.setattr(vocoder, "trace", lambda module: traces.append(time.sleep(0.2)) or trace(module))

    @torch.no_grad()
    def work(_):
        together.wait()
        return model(x)

    with ThreadPoolExecutor(12) as pool:
        assert_near(torch.stack(list(pool.map(work, range(12)))), torch.stack([expected] * 12), 1e-5)
    runs.clear()
    model(x)
    assert (len(traces), len(runs)) == (1, 1)


def test_switching_autocast_on_and_off_is_no_edit(device, runs):
    model, x = small(device)
    wb.accelerate(model)
    for step in range(12):
        with torch.autocast(device, torch.bfloat16, enabled=step % 2 == 0):
            runs.clear()
            model(x)
    assert (len(engine_cache(model).entries), len(runs)) == (2, 1)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@on_a_gpu
class TestCudaGraphs:
    def test_lengths_share_graphs_and_memory_is_bounded(self, device, monkeypatch):
        monkeypatch.setattr(engine, "MAX_GRAPHS", 4)
        stock, fast, x = twins("BigVGAN", device)
        executed, used = [], []
        monkeypatch.setattr(engine, "execute", lambda *given: executed.append(1) or execute(*given))
        fast(x[:1, :, :1])
        compiled = len(runtime.compilations)
        for frames in [*range(1, 129)] * 3:
            x = torch.randn(1, 10, frames, device=device)
            assert_near(fast(x), stock(x), 1e-5)
            used.append(torch.cuda.memory_allocated())
        assert (len(executed), len(runtime.compilations)) == (2 * 8 * 3, compiled)
        assert used[-1] == used[-129]

    @pytest.mark.parametrize("slow", [False, True])
    def test_a_slow_kernel_of_cudnns_is_avoided(self, device, monkeypatch, slow):
        stock, fast, x = twins("BigVGAN", device)
        monkeypatch.setattr(convolution, "_use_space_to_batch", {})
        monkeypatch.setattr(
            convolution, "_seconds", lambda f, *_: 1 if slow and f is convolution._direct_conv else 0.01
        )
        assert_near(torch.stack([fast(x), fast(x)]), torch.stack([stock(x)] * 2), 1e-5)
        assert set(convolution._use_space_to_batch.values()) == {slow}

    def test_a_long_input_is_padded_but_not_captured(self, device, monkeypatch):
        monkeypatch.setattr(engine, "MAX_GRAPHED_ELEMENTS", 1)
        stock, fast, x = twins("DAC", device)
        assert_near(fast(x), stock(x), 1e-5)
        assert not engine_of(fast).graphs.entries

    @pytest.mark.parametrize("leave", [lambda model, patch: patch.undo(), lambda model, patch: model.cpu()])
    def test_its_memory_is_given_back(self, device, leave):
        def in_graphs():
            gc.collect()
            torch.cuda.empty_cache()
            return sum(part["total_size"] for part in torch.cuda.memory_snapshot() if any(part["segment_pool_id"]))

        (model, x), before = small(device), in_graphs()
        patch = wb.accelerate(model)
        model(x)
        assert in_graphs() > before
        leave(model, patch)
        assert in_graphs() == before

    def test_inside_the_callers_own_graph(self, device):
        stock, fast, x = twins("BigVGAN", device)
        fast(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = fast(x)
        x.mul_(2)
        graph.replay()
        assert_near(y, stock(x), 1e-5)

    def test_cudnns_flags_are_followed(self, device, monkeypatch):
        model, x = wb.bench.vocoder("tiny").to(device), torch.randn(1, 100, 64, device=device)
        exact = copy.deepcopy(model).double()(x.double())
        wb.accelerate(model)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            model(x)
        assert_near(model(x), exact, 1e-5)
        with torch.backends.cudnn.flags(enabled=False), pytest.warns(RuntimeWarning, match="only with NVIDIA's cuDNN"):
            assert_near(model(x), exact, 1e-3)
