"""A traced vocoder: its results, its weights and its guards."""

import copy
import gc
import io
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import workbench as wb
from tests import zoo
from tests.helpers import assert_near
from tests.models.vocoder.small import small, steps_of
from workbench import runtime
from workbench.graph import ops
from workbench.graph.tracing import trace
from workbench.models.vocoder import network

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
each_vocoder = pytest.mark.parametrize("name", ["BigVGAN", "BigVGAN, linear Snake, AMPBlock2", "DAC", "MiniMax H3"])


def twins(name, device):
    """A stock model, an accelerated one with the same weights, and an input."""
    (stock, x), (fast, _) = zoo.build(name, device), zoo.build(name, device)
    fast.load_state_dict(stock.state_dict())
    assert wb.accelerate(fast).changed[-1] == ""
    return stock, fast, x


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


def test_only_the_alias_free_activation_is_left_between_convolutions(device, runs):
    wb.accelerate(model := wb.bench.vocoder("tiny").to(device))
    model(torch.randn(1, 100, 3, device=device))
    assert steps_of(runs[0]) == {"convolution": 78, "alias-free Snake": 73, "tanh": 1}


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
    "an edited activation": lambda model: setattr(model.act.act, "alpha_logscale", False),
    "training mode": lambda model: model.eval(),
    "old weight norm": lambda model: nn.utils.weight_norm(model.up).weight_g.mul_(2),
    "new weight norm": lambda model: nn.utils.parametrizations.weight_norm(
        model.up, dim=1
    ).parametrizations.weight.original0.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("frozen", [False, True])
def test_the_result_follows_a_change_to_the_model(device, change, frozen, runs):
    if frozen and change == "write through .data":
        pytest.skip("`frozen` is the promise not to")
    stock, x = small(device, lambda self, x: self.conv(x) + x if self.training else x)
    wb.accelerate(fast := copy.deepcopy(stock), frozen=frozen)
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
        (lambda model: model.post.compile(backend="eager"), "post is compiled"),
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


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_are_prepared_only_when_they_change(device, frozen, monkeypatch):
    model, x = small(device)
    wb.accelerate(model, frozen=frozen)
    packs, pack = [], ops.op.pack
    monkeypatch.setattr(ops.op, "pack", lambda *given: packs.append(1) or pack(*given))
    before = model(x)
    packs.clear()
    model.up.weight.data.neg_()
    assert torch.equal(model(x), before) == frozen
    model(x[..., :9])
    assert len(packs) == (0 if frozen else 2)


def test_memory_levels_off_over_hundreds_of_lengths(python):
    script = """
        import random, resource, torch, workbench as wb
        nn = torch.nn
        model = nn.Sequential(nn.Conv1d(32, 32, 7, dilation=3), nn.ELU(), nn.ConvTranspose1d(32, 16, 8, 4), nn.Tanh())
        wb.accelerate(model.requires_grad_(False))
        for count, length in enumerate(random.Random(0).sample(range(100, 4000), 1200), 1):
            model(torch.zeros(1, 32, length))
            if count in (600, 1200):
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    halfway, end = map(int, python(script).split()[:2])
    assert end < 1.02 * halfway


def test_a_vocoder_inside_another_model_is_found(device, runs):
    inner, x = small(device)
    outer = nn.ModuleDict({"text": nn.Linear(2, 2), "audio": nn.ModuleDict({"decoder": inner})})
    patch = wb.accelerate(outer)
    inner(x)
    assert (patch.changed, patch.skipped, len(runs)) == (["audio.decoder.act", "audio.decoder"], {}, 1)


def test_compilers_graphs_false_and_training_leave_it_out(device, runs):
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
        assert_near(model.eval()(x), expected, 1e-5)
    assert len(runs) == 1


@pytest.mark.filterwarnings("ignore:workbench.*runs its own forward")
@pytest.mark.parametrize("spoil", [lambda x: x[..., :2], lambda x: x[:, :2], lambda x: x.half(), lambda x: x[None]])
def test_a_bad_input_gives_the_stock_error_and_changes_nothing(device, spoil, runs, monkeypatch):
    monkeypatch.setattr(network, "MAX_TRACES", 2)
    model, x = small(device)
    with pytest.raises(RuntimeError) as stock:
        model(spoil(x))
    patch = wb.accelerate(model)
    for good in (False, False, False, True, True):
        with pytest.raises(RuntimeError) as ours:
            model(spoil(x))
        assert str(ours.value) == str(stock.value)
        if good:
            model(x)
    assert (len(runs), patch.skipped) == (2, {})


def test_inference_mode_and_then_none(device):
    model, x = small(device)
    wb.accelerate(model)
    with torch.inference_mode():
        first = [model(x), model(x)][1]
    second = model(x)
    assert (first.is_inference(), second.is_inference()) == (True, False)
    assert torch.equal(first, second)


def test_training_between_calls_does_not_retrace(device, runs):
    stock, fast, x = twins("BigVGAN", device)
    fast(x)
    for model in (stock, fast):
        with torch.enable_grad():
            model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert_near(fast(x), stock(x), 1e-4)
    assert runs == runs[:1] * 2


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
        model.post.weight.data = model.post.weight.data.as_strided((1, 4, 3), (12, 3, 1))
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
def test_nothing_is_saved_with_it_or_outlives_it(device, cycle, runs):
    _, fast, x = twins("DAC", device)
    fast(x)
    torch.save(fast, file := io.BytesIO())
    assert b"workbench" not in file.getvalue()
    fast.infer = fast.forward if cycle else None
    fast(x)
    held = weakref.ref(runs[-1])
    runs.clear()
    del fast
    gc.collect()
    assert held() is None


@pytest.mark.filterwarnings("ignore:workbench. using plain PyTorch", "ignore:workbench.*own forward")
def test_a_kernel_that_cannot_be_built_falls_back(device, monkeypatch):
    def fail(*arguments):
        raise runtime.BackendError("no compiler")

    stock, fast, x = twins("BigVGAN", device)
    monkeypatch.setattr("workbench.kernels.conv.op.load_backend", fail)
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
    monkeypatch.setattr(network, "trace", lambda *given: traces.append(time.sleep(0.2)) or trace(*given))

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
            model(x)
    assert (len(set(runs)), len(runs)) == (2, 12)
