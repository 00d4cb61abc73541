"""nbval sees only a panel's first state, so these set each control to each of its values."""

import io
import logging
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from scipy.io import wavfile

import workbench as wb
from tests.conftest import GPU
from tests.helpers import visit_every_value
from workbench import runtime
from workbench.bench.kernel_benchmark import KernelBenchmark
from workbench.ui import listing

SHAPES = [(1, 2, 1000), (2, 3, 77)]


def test_the_filter_panel():
    panel = wb.ui.FilterPanel()
    this, bigvgan = (
        float(word) for word in panel._result.lines[0].split() if word.startswith("-") and float(word) < -15
    )
    assert this == bigvgan
    visit_every_value(panel)
    panel._controls["taps"].value = 48
    assert panel._result.lines[1] == "wb.kaiser_sinc(0.25, 0.3, 48)"


def test_the_filter_panel_plays_the_chosen_filter_and_keeps_its_curves_in_view():
    def alias_level():
        """At 1.5 s the tone is at 5 kHz, and its harmonic at 10 kHz folds back to 6 kHz."""
        rate, sound = wavfile.read(io.BytesIO(panel._players["A rising tone"].value))
        spectrum = np.abs(np.fft.rfft(sound[int(1.5 * rate) - 400 :][:800] * np.hanning(800)))
        return 20 * np.log10(spectrum[290:310].max() / spectrum[240:260].max())

    panel = wb.ui.FilterPanel()
    bigvgan = alias_level()
    panel._controls["taps"].value, panel._controls["half_width"].value = 64, 0.1
    assert alias_level() < bigvgan - 30
    for design in ((0.1, 0.6, 64), (0.1, 0.02, 2), (0.5, 0.02, 64)):
        _, response, left = panel._draw(**dict(zip(panel._controls, design, strict=True)))[0].axes
        for axes, curve, share in ((response, response.lines[0], 0.95), (left, left.lines[-1], 1)):
            low, high = axes.get_ylim()
            assert np.mean((low <= curve.get_ydata()) & (curve.get_ydata() <= high)) >= share, design


def test_the_tuning_panel(kernel_calls):
    panel = wb.ui.TuningPanel(shapes=SHAPES)
    visit_every_value(panel)
    for key in panel._benchmark.config_keys(panel._benchmark.backend):
        assert {config.get(key) for config in kernel_calls} >= set(panel._controls[key].options), key
    if runtime.import_problem("triton") is None:
        assert "compiled polyphase_kernel" in panel._log.value
        assert GPU or "registers per thread, 0 bytes spilled" in panel._result.lines[1]


def test_the_tuning_panel_for_training():
    panel = wb.ui.TuningPanel("snake", shapes=SHAPES, training=True)
    visit_every_value(panel, ["shape", "dtype", "run" if GPU else "tile"])
    assert "times as fast as eager" in panel._result.lines[0]
    assert [case["name"] for case in panel._recorded_sweep().values()] == ["snake"]
    if runtime.import_problem("triton") is None and not GPU:
        assert "compiled plain_backward_kernel" in panel._log.value
    with pytest.raises(ValueError, match="kernel must be one of"):
        wb.ui.TuningPanel("dtw", training=True)


@pytest.mark.parametrize("kernel", ["alias_free_snake", "snake"])
def test_a_sweep_prints_lines_that_can_be_pasted(kernel, kernel_calls):
    panel = wb.ui.TuningPanel(kernel, shapes=SHAPES)
    panel._button.click()
    assert panel._swept.error is None
    assert all(config in kernel_calls for config in panel._benchmark.configs())
    _, call, accelerate = panel._swept.lines
    names = {
        "wb": wb,
        "model": wb.bench.vocoder("tiny"),
        "given": panel._benchmark.parameters()[:2],
        "x": panel._benchmark.x,
    }
    panel._benchmark.check(eval(call.replace("...", "x, *given, log_scale=True"), names))
    assert eval(accelerate, names).changed
    panel._controls["shape"].index = 1
    assert not panel._swept.lines, "that sweep was of another shape"


@pytest.mark.parametrize(("slowest", "verdict"), [(0.8, "a real gain"), (1.0, "keep the default")])
def test_a_sweep_does_not_recommend_noise(monkeypatch, slowest, verdict):
    panel = wb.ui.TuningPanel("snake", shapes=SHAPES)
    default, chosen = {"q20": 0.9, "median": 1, "q80": 1.1}, {"q20": 0.6, "median": 0.7, "q80": slowest}
    monkeypatch.setattr(KernelBenchmark, "sweep", lambda self: [config | chosen for config in self.configs()])
    monkeypatch.setattr(
        KernelBenchmark, "time", lambda self, config: {"timings": {"default": default, "chosen": chosen}}
    )
    panel._button.click()
    assert verdict in panel._swept.lines[0]


def test_a_setting_is_measured_once(kernel_calls, caplog):
    panel = wb.ui.TuningPanel(shapes=SHAPES)
    key = panel._controls["block" if GPU else "tile"]
    key.index += 1
    calls = len(kernel_calls)
    assert kernel_calls.count({**kernel_calls[-1], key.description: key.value}) > 1
    with caplog.at_level(logging.INFO, "workbench.compile"):
        key.index -= 1
    assert (len(kernel_calls), caplog.records) == (calls, [])


def test_an_error_replaces_the_result_as_plain_text(monkeypatch):
    def fail(self, config):
        raise RuntimeError("<b>wrong</b>")

    panel = wb.ui.TuningPanel(shapes=SHAPES)
    with monkeypatch.context() as patch:
        patch.setattr(KernelBenchmark, "time", fail)
        panel._controls["shape"].index = 1
        assert not panel._result.image.value
        assert "RuntimeError: &lt;b&gt;wrong" in panel._result.status.value
        with pytest.raises(RuntimeError, match="wrong"):
            wb.ui.TuningPanel(shapes=SHAPES)
    panel._controls["shape"].index = 0
    assert panel._result.image.value


@pytest.mark.parametrize("label", [r"$\nonsense{$ <b>", "$5 or $6"])
def test_labels_stay_text(label):
    """Matplotlib would fail on the first label as a formula, and would silently drop the second one's dollars."""
    timing = dict.fromkeys(["median", "q20", "q80"], 1)
    case = {"name": label, "work": label, "shape": [1], "dtype": "", "timings": {label: timing, "floor": timing}}
    figures = {
        wb.ui.plot_spectrograms({label: np.zeros(100)}, 16000): 1,
        wb.ui.plot_speeds({label: case}): 2,
        wb.ui.plot_waterfall(case, label): 2,
        wb.ui.plot_costs([case | {"timings": {"without": timing, "with": timing}}], label): 2,
    }
    for figure, places in figures.items():
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            figure.savefig(file := io.StringIO(), format="svg")
        drawn = [each.text or "" for each in ElementTree.fromstring(file.getvalue()).iterfind(".//{*}text")]
        assert sum(label in text for text in drawn) >= places, drawn


@pytest.mark.parametrize(("kernel", "version"), listing._FUNCTIONS)
def test_the_source_shown_is_the_source_that_runs(kernel, version):
    header, *functions = wb.ui.source(kernel, version).data.split("\n\n\n")
    file = (listing._KERNELS / listing._FUNCTIONS[kernel, version][0]).read_text(encoding="utf-8")
    for function in (header.split("\n\n", 1)[1], *functions):
        compile(function, "listing", "exec")
        assert function in file.replace("  # fmt: skip", "")


def test_each_tick_box_turns_its_own_probes_green_and_leaves_nothing_applied():
    before = wb.compat.settings()
    panel = wb.ui.WorkaroundPanel()
    assert "9 of 11 probes fail" in panel._result.lines[0]
    cured = {}
    for name, box in panel._controls.items():
        failing, box.value = int(panel._result.lines[0].split()[4]), True
        assert panel._result.lines[1].startswith(f"{name}: ")
        if change := failing - int(panel._result.lines[0].split()[4]):
            cured[name] = change
    assert cured == dict.fromkeys(["cublaslt_off", "cudnn_off", "topk_on_cpu", "script_fusion_off"], 1) | {
        "hold_switches": 3,
        "fft_on_cpu": 2,
    }
    for button, failing in zip(reversed(panel._buttons), (9, 0), strict=True):
        button.click()
        assert f" {failing} of 11 probes fail" in panel._result.lines[0]
    assert wb.compat.settings() == before
    with pytest.raises(ValueError, match="no workaround 'cudnn'"):
        wb.ui.WorkaroundPanel(["cudnn"])


def test_the_linear_panel(monkeypatch):
    if not GPU:  # a smaller buffer only makes the CPU's curves quicker
        monkeypatch.setattr("workbench.bench.suites.linear._LARGER_THAN_CACHE", 1 << 24)
    panel = wb.ui.LinearPanel()
    assert panel._result.lines[1].startswith("Recorded: one row takes the library")
    visit_every_value(panel)
    panel._controls["warps"].value = 4
    assert panel._result.lines[-1] == "wb.linear(..., config={'outputs': 1, 'warps': 4})"
