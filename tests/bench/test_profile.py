import copy
import pickle
import time

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from tests import zoo
from tests.models.vocoder.small import small
from workbench.bench import profile as profiling
from workbench.bench import roofline
from workbench.bench.bigvgan import Generator
from workbench.bench.profile import trace
from workbench.bench.profile.result import Profile, Row
from workbench.graph.program import observer
from workbench.models.state import state_of


@pytest.fixture(autouse=True)
def _few_calls(monkeypatch):
    monkeypatch.setattr(profiling, "_SECONDS", 0)


def by_name(rows):
    return {row.name: row for row in rows}


def test_flops_bytes_and_floors_of_each_layer(device, monkeypatch):
    monkeypatch.setattr(roofline, "_peak", lambda *arguments: 1e9)
    monkeypatch.setattr(
        roofline, "_time_per_byte", lambda device: dict.fromkeys(("median", "q20", "q80", "calls"), 1e-9)
    )

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.conv, self.act = nn.Embedding(9000, 4), nn.Conv1d(4, 8, 5), nn.Tanh()

        def forward(self, tokens, *, gain):
            y = self.act(self.act(self.conv(self.table(tokens).mT)))
            return (y * gain).sin() + y

    model, tokens = Model().to(device), torch.arange(104, device=device)[None]
    layers = by_name(wb.profile(model, tokens, gain=2).layers)
    with FlopCounterMode(display=False) as counter:
        model(tokens, gain=2)
    assert {name: (row.kind, row.calls, row.flops, row.nbytes) for name, row in layers.items()} == {
        "": ("Model", 1, 3 * 800, 4 * (800 + 800)),  # its intermediates are not counted
        "table": ("Embedding", 1, 0, 8 * 104 + 4 * (416 + 416)),
        "conv": ("Conv1d", 1, counter.get_total_flops(), 4 * (416 + 160 + 8 + 800)),
        "act": ("Tanh", 2, 2 * 800, 2 * 4 * (800 + 800)),
    }
    assert layers["act"].floor == pytest.approx(12800e-9)
    assert layers["conv"].floor == pytest.approx(32000e-9)


def test_time_outside_any_operator_is_the_layers_own_work_and_not_launch_overhead(device):
    class Wait(nn.Module):
        def forward(self, x):
            time.sleep(0.05)
            return x

    profile = wb.profile(nn.Sequential(nn.Tanh(), Wait()), torch.ones(3, device=device))
    wait = by_name(profile.layers)["1"]
    assert wait.overhead < wait.seconds / 2
    assert (next(iter(profile.kernels)), "in Python, NumPy or Numba: " in repr(profile)) == (trace.OUTSIDE, True)


def test_the_profiler_still_shows_where_a_tensor_goes_to_numpy_and_back():
    x = torch.ones(3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        torch.from_numpy(x.numpy() + 1)
    assert [event.name for event in profiler.events()][-2:] == [trace._TO_NUMPY, trace._FROM_NUMPY]


def test_a_plain_function_has_the_modules_that_it_names_as_layers(device):
    def speak(x, gain, norm):
        return norm(vocoder(x)).sin() * gain

    vocoder, mel = Generator(16, (2,), True).to(device).eval(), torch.randn(1, 100, 9, device=device)
    norm = nn.BatchNorm1d(1).to(device)
    for accelerated in (False, True):
        if accelerated:
            wb.accelerate(vocoder)
        alone, profile = wb.profile(vocoder, mel), wb.profile(speak, mel, 2, norm=norm)
        layers = by_name(profile.layers)
        assert (profile.name, profile.accelerated, layers[""].flops) == ("speak", accelerated, 2 * 18)
        assert (layers["norm"].kind, int(norm.num_batches_tracked)) == ("BatchNorm1d", 0)
        for row in (row for row in alone.layers if row.flops):
            inside = layers[f"vocoder.{row.name}".strip(".")]
            assert (inside.flops, inside.note) == (row.flops, row.note)
    (row,) = wb.profile(torch.mm, *torch.ones(2, 4, 4, device=device)).layers
    assert (row.flops, row.nbytes) == (2 * 4**3, 3 * 64)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_torchscript_module_is_one_layer(device):
    model, x = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Tanh()).to(device), torch.ones(1, 2, 12, device=device)
    for scripted in (torch.jit.script(model), torch.jit.trace(model, x)):
        assert [(row.kind, row.flops) for row in wb.profile(scripted, x).layers] == [("Sequential", 260)]
        assert sum(row.flops for row in wb.profile(scripted.forward, x).layers) == 260
        layers = wb.profile(nn.Sequential(scripted, nn.ReLU()), x).layers
        assert [(row.name, row.flops) for row in layers] == [("", 0), ("0", 260), ("1", 20)]
        assert "a TorchScript module cannot be cloned" in layers[1].note


def test_a_module_with_no_forward_is_a_layer_through_its_methods(device):
    class Codebook(nn.Module):
        def nearest(self, x):
            return (x @ x).argmax(-1)

        def encode(self, x):
            return self.nearest(x)

    class Codec(nn.Module):
        def __init__(self):
            super().__init__()
            self.codebook = Codebook()

        def forward(self, x):
            return self.codebook.encode(x), self.codebook.encode(x=x)

    before = set(vars((codec := Codec()).codebook))
    model, codebook = wb.profile(codec, torch.ones(8, 8, device=device)).layers
    assert (model.flops, codebook.name, codebook.calls, codebook.flops >= 4 * 8**3) == (0, "codebook", 2, True)
    assert (codebook.seconds > 0, set(vars(codec.codebook))) == (True, before)


def test_a_layer_that_only_calls_others_gets_no_ratio_to_its_floor():
    rows = [
        Row("block", "Block", 1, 7e-4, 6e-4, 200, 400, 2e-6, False, ""),
        Row("block.slow", "Slow", 1, 6e-4, 0, 200, 400, 2e-6, False, ""),
        Row("block.tiny", "Tiny", 1, 1e-4, 0, 2, 4, 2e-8, False, ""),
        Row("", "Model", 1, 1e-5, 0, 200, 400, 5e-6, False, ""),
    ]
    profile = Profile("Model", "a test", 1.41e-3, rows, {}, False)
    for table in profile.tables()[:2]:
        assert [cells[table[0].index("× floor")] for cells in table[1:]] == ["", "300.0", "", "2.0"]
    names = [label.get_text() for label in profile.plot().axes[1].get_yticklabels()]
    assert names == ["block", "block.slow", "block.tiny", "(the model)"]


@torch.no_grad()
def test_before_and_after_accelerate(device):
    model, mel = Generator(16, (4, 2), True).to(device).eval(), torch.randn(1, 100, 20, device=device)
    before = wb.profile(model, mel)
    assert type(model) is Generator
    wb.accelerate(model)
    y, traces = model(mel), state_of(model).engine
    after = wb.profile(model, mel)
    assert state_of(model).engine is traces, "it was traced again"
    assert torch.equal(model(mel), y)
    assert ("would cover" in repr(before), "accelerate covers" in repr(after)) == (True, True)
    for kind in ("Activation", "Conv1d", "ConvTranspose1d"):
        old, new = by_name(before.kinds)[kind], by_name(after.kinds)[kind]
        assert (old.calls, old.flops, old.taken, old.note) == (new.calls, new.flops, True, new.note)
        assert new.seconds > new.overhead
    assert by_name(before.layers)["activation_post"].nbytes == 4 * (2 * 4 * 160 + 2 * 4 + 2 * 12)
    assert sum(row.flops for row in before.layers) == sum(row.flops for row in after.layers)
    assert [any(name in ("workbench::conv1d", "conv_kernel") for name in each.kernels) for each in (before, after)] == [
        False,
        True,
    ]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_it_says_why_a_part_is_left():
    kinds = by_name(wb.profile(*zoo.snac()).kinds)
    assert (kinds["Snake1d"].taken, kinds["Conv1d"].taken, kinds["Tanh"].taken) == (True, True, False)
    assert not any("Parametriz" in kind or "WeightNorm" in kind for kind in kinds)

    with_lstm, x = small("cpu", lambda self, x: self.lstm(x.mT)[0].mT, lstm=nn.LSTM(4, 4, batch_first=True))
    layers = by_name(wb.profile(with_lstm, x).layers)
    assert (layers["up"].taken, layers["lstm"].note) == (True, "left: the traced graph runs it in PyTorch")
    layers = by_name(wb.profile(*small("cpu", lambda self, x: x if x.sum() > 0 else -x)).layers)
    assert (layers["act"].taken, layers["up"].taken) == (True, False)
    assert "reads a tensor's values" in layers["up"].note

    model, mel = Generator(16, (2,), True).eval(), torch.randn(1, 100, 9)
    wb.accelerate(model, graphs=False)
    model.activation_post.register_forward_hook(lambda *arguments: None)
    with pytest.warns(RuntimeWarning, match="hooked"):
        layers = by_name(wb.profile(model, mel).layers)
    assert "left in this call: it has been edited or hooked" in layers["activation_post"].note
    assert (layers["resblocks.0.activations.0"].taken, layers["conv_pre"].taken) == (True, False)


def test_a_method_of_whisper(tiny):
    import whisper

    model, options = copy.deepcopy(tiny), whisper.DecodingOptions(fp16=False, language="en", sample_len=3)
    features = torch.randn(1500, 384, device=model.device)
    before = wb.profile(model.decode, features, options)
    wb.accelerate(model)
    after = wb.profile(model.decode, features, options)
    assert (before.name, by_name(before.layers)["decoder.blocks.0.mlp.0"].taken) == ("Whisper.decode", True)
    assert sum(row.flops for row in after.layers) == sum(row.flops for row in before.layers)
    assert sum(row.nbytes for row in after.layers) > model.decoder.token_embedding.weight.nbytes


class Stateful(nn.Module):
    def __init__(self, fail_at=None):
        super().__init__()
        self.layers = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.Dropout())
        self.register_buffer("last", torch.zeros(1))
        self.calls, self.history, self.fail_at = 0, [], fail_at

    def forward(self, x):
        self.calls, self.last, self.new = self.calls + 1, x.sum(0), 1
        self.history.append(self.calls)
        if self.calls == self.fail_at:
            raise RuntimeError("the model's own error")
        return self.layers(x)


@pytest.mark.parametrize("fail_at", [None, 1, 4])
def test_nothing_changes_even_if_the_model_fails(fail_at):
    def state():
        hooks = len(nn.modules.module._global_forward_hooks) + len(nn.modules.module._global_forward_pre_hooks)
        values = [tensor.tolist() for tensor in (x, torch.get_rng_state(), *model.state_dict().values())]
        return values, sorted(vars(model)), model.calls, list(model.history), model.training, hooks, observer.get()

    model, x = Stateful(fail_at), torch.randn(5, 3)
    before = state()
    if fail_at:
        with pytest.raises(RuntimeError, match="the model's own error"):
            wb.profile(model, x)
    else:
        pickle.dumps(wb.profile(model, x))
    assert state() == before


def test_a_compiled_model_is_one_layer_and_inference_mode_is_counted():
    with torch.inference_mode():
        model, x = nn.Sequential(nn.Conv1d(2, 2, 3)), torch.ones(1, 2, 12)
        assert by_name(wb.profile(model, x).layers)["0"].flops == 240
    compiled = torch.compile(nn.Sequential(nn.Conv1d(2, 2, 3), nn.Tanh()), backend="eager")
    assert [row.flops for row in wb.profile(compiled, torch.ones(1, 2, 12)).layers] == [260]


@pytest.mark.parametrize(
    ("model", "message"),
    [("a name", "must be a torch.nn.Module"), (nn.LazyLinear(2), "lazy"), (nn.Linear(1, 1, device="meta"), "meta")],
)
def test_refusals(model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.profile(model, torch.ones(1))


def test_our_cpu_kernels_have_their_names_in_torchs_profiler():
    x, alpha = torch.randn(1, 2, 99, requires_grad=True), torch.ones(2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        for kernel in (wb.snake, wb.alias_free_snake):
            kernel(x, alpha, log_scale=False).sum().backward()
        wb.dtw(wb.median_filter(x.detach(), 3))
    names = {"snake", "alias_free_snake", "snake_backward", "alias_free_snake_backward", "median_filter", "dtw"}
    assert {event.key for event in profiler.key_averages()} >= {f"workbench::{name}" for name in names}


def event(category, name, start, end, correlation=None):
    args = {} if correlation is None else {"correlation": correlation}
    return {"ph": "X", "cat": category, "name": name, "tid": 1, "ts": start, "dur": end - start, "args": args}


def test_a_short_call_of_numpy_is_work_and_the_gaps_around_it_are_overhead():
    events = [
        event("cpu_op", trace.CALL, 0, 100),
        event("cpu_op", trace.PREFIX + "fir", 10, 90),
        event("cpu_op", "aten::resolve_neg", 20, 21),
        event("cpu_op", "aten::add", 70, 75),
    ]
    (call,) = trace.read_calls(events, on_gpu=False)
    assert call.kernels == pytest.approx({"aten::resolve_neg": 1e-6, trace.OUTSIDE: 49e-6, "aten::add": 5e-6})
    assert call.idle == pytest.approx({"": 20e-6, "fir": 25e-6})


def test_the_hosts_own_work_counts_only_while_the_gpu_waits_for_it():
    events = [
        event("cpu_op", trace.CALL, 0, 1010),
        event("cuda_runtime", "cudaLaunchKernel", 2, 4, 1),
        event("kernel", "conv", 5, 400, 1),
        event("cpu_op", trace.PREFIX + "fir", 10, 1000),
    ]
    (call,) = trace.read_calls(events, on_gpu=True)
    assert (call.busy, call.idle) == (pytest.approx({"": 395e-6, "fir": 600e-6}), pytest.approx({"": 15e-6, "fir": 0}))


def test_a_gpus_kernel_belongs_to_the_layer_that_launched_it():
    """A trace written by hand. The host is ahead of the GPU, and the last two kernels overlap."""
    events = [
        event("cpu_op", trace.CALL, 100, 300),
        event("cpu_op", trace.PREFIX + "block", 105, 150),
        event("cpu_op", trace.PREFIX + "block.conv", 110, 120),
        event("cuda_runtime", "cudaLaunchKernel", 112, 114, 1),
        event("cuda_driver", "cuLaunchKernel", 125, 127, 2),
        event("cuda_runtime", "cudaMemcpyAsync", 160, 162, 3),
        event("cuda_runtime", "cudaDeviceSynchronize", 170, 295, 4),
        event("kernel", "conv", 130, 200, 1),
        event("kernel", "add", 205, 250, 2),
        event("gpu_memcpy", "copy", 240, 290, 3),
        {"ph": "s", "name": "flow"},
    ]
    (call,) = trace.read_calls(events, on_gpu=True)
    assert call.busy == pytest.approx({"block.conv": 70e-6, "block": 45e-6, "": 40e-6})
    assert call.idle == pytest.approx({"block.conv": 30e-6, "block": 5e-6, "": 10e-6})


def test_each_call_gets_fresh_arguments_and_written_parameters_are_put_back():
    lengths = []

    class Cache:
        def __init__(self):
            self.keys = 2 * torch.ones(1, requires_grad=True)

    class Step(nn.Embedding):
        def forward(self, tokens, cache):
            cache.keys = torch.cat([cache.keys, cache.keys])
            lengths.append(len(cache.keys))
            return super().forward(tokens)

    model, cache = Step(4, 30, max_norm=0.1), Cache()
    weight = model.weight.detach().clone()
    wb.profile(model, torch.arange(4), cache=cache)
    assert (set(lengths), len(cache.keys)) == ({2}, 1)
    assert torch.equal(model.weight, weight)


def test_a_fused_transformer_layer_has_the_flops_of_its_parts():
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True).eval()
    matmuls = 2 * 50 * (4 * 64 * 64 + 2 * 64 * 256 + 2 * 50 * 64)
    assert matmuls <= sum(row.flops for row in wb.profile(layer, torch.randn(1, 50, 64)).layers) < 1.05 * matmuls
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_training_step_shows_each_layers_backward_pass_and_is_taken_back(device, accelerated):
    model = nn.Sequential(nn.Conv1d(4, 64, 3), nn.ReLU(), nn.Conv1d(64, 64, 9), nn.Conv1d(64, 1, 1)).to(device)
    optimiser, x = torch.optim.Adam(model.parameters()), torch.randn(2, 4, 3010, device=device)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5)]

    def step():
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()
        schedulers[0].step()

    def state():
        grads = [each.grad for each in model.parameters()]
        return copy.deepcopy(
            [
                model.state_dict(),
                grads,
                optimiser.state_dict()["state"],
                schedulers[0].last_epoch,
                optimiser.param_groups[0]["lr"],
            ]
        )

    if accelerated:
        wb.accelerate(model)
    step()
    before, rows = state(), {row.name: row for row in wb.profile(step).layers}
    torch.testing.assert_close(state(), before, atol=0, rtol=0)
    forward, backward = rows["model.2"], rows["model.2 (backward)"]
    assert (backward.kind, backward.note) == ("Conv1d (backward)", "covered: in the traced graph")
    assert forward.flops == pytest.approx(2 * 6000 * 64 * 64 * 9, rel=0.01) == backward.flops / 2
    assert backward.seconds > backward.overhead
    assert rows["(optimiser)"].seconds > 0


def test_a_warm_up_before_the_update_and_a_parameter_outside_the_model_are_taken_back():
    model, gain = nn.Conv1d(1, 1, 1), nn.Parameter(torch.ones(()))
    optimiser = torch.optim.SGD([*model.parameters(), gain], 0.5)

    def step():
        optimiser.param_groups[0]["lr"] *= 0.9
        (model(torch.ones(1, 9)) * gain).mean().backward()
        optimiser.step()

    wb.profile(step)
    assert (optimiser.param_groups[0]["lr"], gain.item(), gain.grad) == (0.5, 1, None)
