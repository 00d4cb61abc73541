"""The tuning panel, and how results show themselves."""

import asyncio
import base64
import dataclasses
import html
import io
import re

import numpy as np
import pytest
import torch
from scipy.io import wavfile
from torch import nn

import workbench as wb
from tests.conftest import GPU, ROOT
from tests.helpers import need
from tests.ui.sliders import quickly_or_in_full, visit_every_value
from workbench import runtime
from workbench.bench import KernelBenchmark
from workbench.bench.suites.linear import LAYERS, LinearBenchmark
from workbench.kernels import load_backend, tuned
from workbench.kernels.conv import backward as conv_backward
from workbench.kernels.conv import op
from workbench.ui.panels import base

SHAPES = [(1, 2, 1000), (2, 3, 77)]


@pytest.fixture
def calls():
    return []


@pytest.fixture
def bench(calls):
    """`skip` leaves a tail at zero."""

    def double(x, skip=0, mode="<b>$a$"):
        calls.append((skip, mode))
        if mode == "interrupt":
            raise KeyboardInterrupt
        return 2 * x * (torch.arange(x.shape[-1]) < x.shape[-1] - skip)

    inputs = {"short": (torch.randn(2, 50),), "<i>$long$": (torch.randn(1, 8000),)}
    return KernelBenchmark(double, lambda x: x + x, inputs, {"skip": [0, 30], "mode": ["<b>$a$", (1, 2)]}, rate=8000)


def text(panel):
    return "\n".join(panel._result.lines)


@quickly_or_in_full
def test_each_slider_reaches_our_kernel(kernel_calls, quickly):
    panel = wb.ui.TuningPanel(shapes=SHAPES)
    visit_every_value(panel, quickly=quickly)
    for key in panel._subject.current()[0].configs:
        values = {value for _, value in panel._controls[key].options}
        assert {config.get(key) for config in kernel_calls} >= values, key
    if runtime.import_problem("triton") is None:
        assert "compiled polyphase_kernel" in panel._log.value
        assert re.search("polyphase_kernel on the .*registers per thread, 0 bytes spilled", text(panel))
        panel._details.selected_index = 1
        assert "ld.global" in panel._details.children[1].value


@quickly_or_in_full
def test_the_tuning_panel_for_training(quickly):
    panel = wb.ui.TuningPanel("snake", shapes=SHAPES, training=True)
    visit_every_value(panel, ["shape", "dtype", "run" if GPU else "tile"], quickly)
    assert "times as fast as eager" in text(panel)
    assert [case["name"] for case in panel._subject._recorded_sweep().values()] == ["snake"]
    assert runtime.import_problem("triton") or "plain_backward_kernel" in text(panel)
    with pytest.raises(ValueError, match="kernel must be one of"):
        wb.ui.TuningPanel("dtw", training=True)


def test_the_convolutions_backward_pass_is_on_the_sliders(monkeypatch):
    configs, launch = [], conv_backward._input_gradient
    monkeypatch.setattr(
        conv_backward, "_input_gradient", lambda *args: configs.append(args[-1].config) or launch(*args)
    )
    panel = wb.ui.TuningPanel("conv1d", shapes=(32, 3, 300), training=True)
    key, value = ("block_t", 256) if GPU else ("tile", 64)
    panel._subject.controls[key].value = value
    assert "as fast as eager" in text(panel)
    assert any(config.get(key) == value for config in configs)


def test_a_users_kernel_gets_a_slider_for_each_key_and_a_fault_is_shown_and_played(bench):
    panel = wb.ui.TuningPanel(bench)
    visit_every_value(panel, ["(input)", "skip", "mode"])
    assert "times as fast as eager" in text(panel)
    panel._controls["skip"].value = 30
    assert "FAILS" in text(panel)
    assert "the last 30 samples" in text(panel)
    assert "times as fast" not in text(panel)
    assert "<b>" not in panel._result.status.value
    with pytest.raises(ValueError, match="has its own inputs"):
        wb.ui.TuningPanel(bench, shapes=SHAPES)


def test_a_triton_kernel_is_compiled_for_the_chosen_card():
    need("triton")
    kernels = need("tests.bench.kernels")
    bench = KernelBenchmark(
        kernels.snake, kernels.snake_reference, (torch.randn(2, 300), torch.ones(2)), {"BLOCK": [100]}
    )
    panel = wb.ui.TuningPanel(bench)
    panel._controls["(card)"].value, panel._details.selected_index = "A100", 1
    assert panel._controls["(card)"].layout.display is None
    assert re.search("(?s)Not timed.*snake_kernel on the A100", text(panel))
    assert ".target sm_80" in panel._details.children[1].value
    panel._controls["BLOCK"].value = 100
    assert "does not compile for the A100" in text(panel)
    assert ".target" not in panel._details.children[1].value
    assert bench.card == "H100"


def test_the_sounds_are_the_reference_the_kernel_and_their_amplified_difference():
    x = torch.sin(torch.arange(100_000) / 9.0).expand(3, -1).clone()

    def click(x):
        x = x.clone()
        x[1, 90_000] += 1e-3
        return x

    check = KernelBenchmark(click, torch.clone, (x,), rate=24000).check()
    page = check._repr_html_()
    files = [wavfile.read(io.BytesIO(base64.b64decode(data))) for data in re.findall('audio/wav;base64,(.*?)"', page)]
    assert [rate for rate, _ in files] == [24000] * 3
    reference, kernel, difference = (sound / 16383.5 for _, sound in files)
    np.testing.assert_allclose(reference, x[1, -len(reference) :], atol=1e-4)
    assert np.flatnonzero(kernel != reference).tolist() == np.flatnonzero(difference).tolist() == [len(kernel) - 10_000]
    assert difference.max() == pytest.approx(1, abs=1e-3)
    assert "+60 dB" in page
    assert page.index("<audio") < page.index("<img")
    assert "Spectrogram of the error" in [axes.get_title("left") for axes in check.plot().axes]
    assert "<audio" not in KernelBenchmark(torch.clone, torch.clone, (x[:, :9],)).check()._repr_html_()


@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")  # older matplotlibs use pyparsing's old names
@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 3000)])
@pytest.mark.parametrize(
    "fn", [torch.clone, torch.zeros_like, lambda x: x * torch.nan, lambda x: x * 1e38, torch.argmax]
)
def test_every_kind_of_result_can_be_shown(fn, shape):
    bench = KernelBenchmark(fn, torch.clone, (torch.randn(shape),), name="<script>$x$")
    for result in (bench.check(), bench._time({}, [""], 0.001)):
        assert "&lt;script&gt;$x$" in result._repr_html_()


def test_a_sweep_and_a_profile_show_a_picture_and_keep_text_as_text(bench):
    model = type(r"<b>$\bad{$", (torch.nn.Tanh,), {})()
    for result in (bench.sweep(), wb.profile(model, torch.ones(9))):
        page = result._repr_html_()
        assert ("<img" in page, "<table" in page, "<b>" in page, "&lt;b&gt;" in page) == (True, True, False, True)


@pytest.mark.parametrize(
    "typed", ["2, 48, 1000", " (2,48,1000) ", "2x48X1000", "2 × 48 × 1_000", "torch.Size([2, 48, 1000])"]
)
def test_a_shape_can_be_typed(typed):
    panel = wb.ui.TuningPanel("snake", shapes=(1, 2, 30))
    panel._subject.typed.value = typed
    assert panel._subject._benchmark.x.shape == (2, 48, 1000)
    assert panel._controls["shape"].label == "(2, 48, 1000)"


def test_a_bad_shape_is_named_and_the_result_stays():
    panel = wb.ui.TuningPanel("snake", shapes=torch.Size([1, 2, 30]))
    shown = text(panel)
    for typed in ("2, 48", "2, -4, 8", "1, 2.5, 3", "0 1 2", "<b>", "9999, 9999, 9999"):
        panel._subject.typed.value = typed
        assert re.search("three positive sizes|at most", panel._subject._complaint.value), typed
        assert (text(panel), "<b>" in panel._subject._complaint.value) == (shown, False)
    for shapes in ((1, 2), [(1, 2, 3), (4, 5)], 7):
        with pytest.raises(ValueError, match="three positive sizes"):
            wb.ui.TuningPanel("snake", shapes=shapes)


def test_an_earlier_time_is_marked_and_one_click_measures_again(bench, calls):
    panel = wb.ui.TuningPanel(bench)
    panel._controls["mode"].index = 1
    assert not panel._age.value
    calls.clear()
    panel._controls["mode"].index = 0
    assert ("Measured earlier" in panel._age.value, calls) == (True, [])
    panel._again.click()
    assert (panel._age.value, len(calls) > 3) == ("", True)


@pytest.mark.parametrize(("kernel", "training"), [("alias_free_snake", False), ("snake", True)])
def test_the_code_offered_by_a_sweep_runs_as_pasted(kernel, training, kernel_calls):
    panel = wb.ui.TuningPanel(kernel, shapes=SHAPES, training=training)
    panel._sweeps.start_button.click()
    assert all(config in kernel_calls for config in panel._subject.current()[0]._grid())
    exec(panel._sweeps.code, names := {})
    assert (kernel_calls[-1], names["y"].shape) == (panel.sweep.best, SHAPES[0])
    assert eval(
        re.search(r"wb.accelerate.*", panel._sweeps.code)[0], names | {"model": wb.bench.vocoder("tiny")}
    ).changed


def test_the_convolution_is_on_the_sliders():
    panel = wb.ui.TuningPanel("conv1d", shapes=(5, 4, 200))
    assert {"block_t", "block_n", "block_k", "warps", "stages"} <= panel._controls.keys()
    visit_every_value(panel, ["block_n" if GPU else "tile"], quickly=True)
    exec(panel._subject.code(config := {"block_n": 32, "tile": 64}), names := {})
    assert (names["config"], names["y"].shape) == (config, (1, 5, 197))


@torch.no_grad()
def test_a_button_stores_the_best_config_and_accelerate_uses_it(tuning_file, monkeypatch):
    panel = wb.ui.TuningPanel("conv1d", shapes=(32, 3, 200))
    benchmark, sweeps = panel._subject.current()[0], panel._sweeps
    assert sweeps.store_button.layout.display == "none"
    sweeps.store_button.click()
    assert not tuning_file.exists()

    grid = benchmark._grid()[:2]
    monkeypatch.setattr(benchmark, "_grid", lambda: grid)
    sweeps.start_button.click()
    assert sweeps.store_button.layout.display != "none"
    assert not tuning_file.exists()
    for _ in range(2):
        sweeps.store_button.click()
        assert sum(f"stored in {tuning_file}" in line for line in sweeps.lines) == 1
        assert list(tuned.configs_of(benchmark.device).values()) == [panel.sweep.best]

    backend, used = load_backend(op.__package__, benchmark.backend), []
    convolve = backend.convolve
    monkeypatch.setattr(backend, "convolve", lambda *args: used.append(args[-1]) or convolve(*args))
    model = nn.Sequential(*(nn.Conv1d(32, 32, 3, padding=3, dilation=3) for _ in range(2))).to(
        benchmark.device, benchmark.dtype
    )
    with wb.accelerate(model):
        model(benchmark.x)
    assert used[-1] == panel.sweep.best


def test_there_is_no_store_button_for_a_users_kernel_or_another_machines_sweep(bench):
    own, builtin = wb.ui.TuningPanel(bench), wb.ui.TuningPanel("snake", shapes=SHAPES)
    for panel in (own, builtin):
        panel._sweeps.start_button.click()
    assert builtin._sweeps.store_button.layout.display != "none"
    builtin._sweeps.add(dataclasses.replace(builtin.sweep, machine="another machine"))
    assert [panel._sweeps.store_button.layout.display for panel in (own, builtin)] == ["none", "none"]


def test_sweeps_are_kept_and_are_in_the_saved_output(bench, monkeypatch, tmp_path):
    outputs = []

    def display(bundle, raw, display_id=False):
        outputs.append(bundle)
        return type("Handle", (), {"update": lambda self, bundle, raw: outputs.__setitem__(-1, bundle)})()

    monkeypatch.setattr(base, "display", display)
    (panel := wb.ui.TuningPanel(bench))._ipython_display_()
    panel._sweeps.start_button.click()
    first = panel.sweep
    exec(panel._sweeps.code, names := {})
    assert names["config"] == first.best
    panel._controls["(input)"].value = "short"
    assert panel.sweep is first
    panel._sweeps.start_button.click()
    assert panel.sweep.input == "short"
    panel._controls["skip"].value = 30
    for words in ("FAILS", first.verdict, panel.sweep.verdict):
        assert words in outputs[-1]["text/plain"]
    assert outputs[-1]["text/html"].count("<img") == 2
    panel._controls["(input)"].value = first.input
    assert panel.sweep is first

    first.best = {"skip": 0, "mode": (1, 2)}
    first.save(tmp_path / "sweep.json")
    later = wb.ui.TuningPanel(bench, sweep=tmp_path / "sweep.json")
    assert (later.sweep, later._subject.config()) == (first, first.best)


def test_a_saved_sweep_loads_into_the_panel_of_its_kernel_only(bench):
    path = ROOT / "tests/bench/sweep-1.json"
    panel = wb.ui.TuningPanel("snake", shapes=SHAPES, sweep=path)
    assert GPU or panel._controls["tile"].value == 512
    assert "the fastest that passes" in panel._sweeps.status.value
    for other in ("median_filter", bench):
        with pytest.raises(ValueError, match="this sweep is of snake"):
            wb.ui.TuningPanel(other, sweep=path)
    panel._controls["dtype"].index, panel._subject.typed.value = 2, "3, 1, 40"
    panel._sweeps.start_button.click()
    assert wb.ui.TuningPanel("snake", shapes=SHAPES, sweep=panel.sweep)._subject.current()[1] == "(3, 1, 40) bfloat16"


def test_a_double_click_sweeps_once_and_stop_keeps_the_partial_result(bench, calls):
    async def click():
        sweeps.start_button.click()
        sweeps.start_button.click()
        while sweeps.progress.value < 2:
            await asyncio.sleep(0.001)
        assert (sweeps.progress.description, sweeps.stop_button.layout.display) == ("2 of 4", None)
        sweeps.stop_button.click()
        while sweeps.start_button.disabled:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.1)

    sweeps = wb.ui.TuningPanel(bench)._sweeps
    asyncio.run(click())
    assert "stopped after 2 of 4" in sweeps.lines[0]
    assert (sweeps.shown.best["skip"], {skip for skip, _ in calls}, sweeps.stop_button.layout.display) == (
        0,
        {0},
        "none",
    )


def test_an_interrupt_is_not_shown_as_an_error(bench):
    bench.configs["mode"].append("interrupt")
    panel = wb.ui.TuningPanel(bench)
    panel._sweeps.start_button.click()
    assert "stopped after 2 of 6" in panel._sweeps.lines[0]
    panel._controls["mode"].value = "interrupt"
    assert text(panel).startswith("Interrupted")


def test_an_error_replaces_the_result_as_plain_text(monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("<b>wrong</b>")

    panel = wb.ui.TuningPanel(shapes=SHAPES)
    with monkeypatch.context() as patch:
        patch.setattr(KernelBenchmark, "check", fail)
        panel._controls["shape"].index = 1
        panel._sweeps.start_button.click()
        for result in panel._results():
            assert not result.image.value
            assert "RuntimeError: &lt;b&gt;wrong" in result.status.value
        assert not panel._sweeps.start_button.disabled
        with pytest.raises(RuntimeError, match="wrong"):
            wb.ui.TuningPanel(shapes=SHAPES)
    panel._controls["shape"].index = 0
    assert panel._result.image.value


@quickly_or_in_full
def test_the_linear_panel(monkeypatch, quickly):
    if not GPU:  # a smaller buffer only makes the CPU's curves quicker
        monkeypatch.setattr("workbench.bench.suites.linear.LARGER_THAN_CACHE", 1 << 24)
    if quickly and not GPU:  # checking the layer of the logits takes half a minute
        monkeypatch.setitem(LinearBenchmark.SHAPES, "cpu", [each for each in LAYERS if each[1] < 50_000])
    panel = wb.ui.LinearPanel()
    assert panel._result.lines[1].startswith("Recorded: one row takes the library")
    visit_every_value(panel, quickly=quickly)
    panel._controls["warps"].value, panel._subject.typed.value = 4, "2, 30, 20"
    exec(html.unescape(re.sub("<.*?>", "", panel._code.value)), names := {})
    assert (names["config"], names["y"].shape) == ({"outputs": 1, "warps": 4}, (2, 30))

    menu = panel._controls["shape"]
    menu.label = "5120 → 1280 (MLP, second)"
    assert panel._subject.current()[0].args[1].shape == (1280, 5120)
    again = wb.ui.LinearPanel()._controls["shape"]  # as when the cell is run again
    assert (again.label, again.options) == (menu.label, menu.options)
