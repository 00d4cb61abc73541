"""nbval sees only a panel's first state, so these set each control to each of its values."""

import io
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from ipywidgets import Checkbox
from scipy.io import wavfile
from torch import nn
from whisper.model import ResidualAttentionBlock

import workbench as wb
from tests.ui.sliders import assert_legible, quickly_or_in_full, visit_every_value
from workbench.ui import listing


@quickly_or_in_full
def test_the_filter_panel(quickly):
    panel = wb.ui.FilterPanel()
    this, bigvgan = (
        float(word) for word in panel._result.lines[0].split() if word.startswith("-") and float(word) < -15
    )
    assert this == bigvgan
    visit_every_value(panel, quickly=quickly)
    panel._controls["taps"].value = 48
    assert panel._result.lines[1] == "wb.kaiser_sinc(0.25, 0.3, 48)"
    panel._controls["ratio"].value = 4
    assert panel._result.lines[1] == "wb.kaiser_sinc(0.125, 0.15, 48)"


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
    for design in ((0.1, 0.6, 64, 2), (0.1, 0.02, 2, 4), (0.5, 0.02, 64, 2)):
        _, response, left = panel._draw(**dict(zip(panel._controls, design, strict=True)))[0].axes
        for axes, curve, share in ((response, response.lines[0], 0.95), (left, left.lines[-1], 1)):
            low, high = axes.get_ylim()
            assert np.mean((low <= curve.get_ydata()) & (curve.get_ydata() <= high)) >= share, design


def test_the_context_panel_plays_clicks_until_the_context_covers_the_receptive_field():
    def heard(name):
        return wavfile.read(io.BytesIO(panel._players[name].value))[1]

    model = nn.Sequential(nn.Conv1d(3, 4, 7, padding=3), nn.ConvTranspose1d(4, 1, 16, 16))
    panel = wb.ui.ContextPanel(model, x := torch.randn(1, 3, 70), 8000)
    for context, wrong_frames in ((0, [*range(29, 35), *range(61, 67)]), (2, [31, 32, 63, 64]), (3, [])):
        panel._controls["context"].value = context
        assert np.unique(np.flatnonzero(abs(heard("Their difference")) > 1e-5) // 16).tolist() == wrong_frames
        assert np.allclose(heard("In chunks") - heard("One call"), heard("Their difference"), atol=1e-6)
    assert "1.17 times the work" in panel._result.lines[0]
    with pytest.raises(ValueError, match="over 32 frames"):
        wb.ui.ContextPanel(model, x[..., :32], 8000)
    for other in (model[0], nn.Conv1d(3, 1, 3)):
        with pytest.raises(ValueError, match="one channel with a whole number of samples"):
            wb.ui.ContextPanel(other, x, 8000)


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


def test_a_plan_is_drawn_with_casts_and_layers_by_name():
    block = ResidualAttentionBlock(32, 2, cross_attention=True)
    plan = wb.dispatch_blas(block, torch.randn(1, 1, 32).half(), torch.randn(1, 9, 32).half()).plan
    figure = wb.ui.plot_plan(plan.on("cuda"))
    before, after = ({text.get_text() for text in axes.texts} - {""} for axes in figure.axes)
    assert after == {"cast", "layer_norm", *(matmul.name for matmul in plan)}
    assert before - after == {"add", "gelu"}
    assert_legible(figure)


def tick_boxes(widget):
    children = getattr(widget, "children", ())
    return [widget] if isinstance(widget, Checkbox) else [box for child in children for box in tick_boxes(child)]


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
    idle = " ".join(line for line in panel._result.lines if line.startswith("Skipped "))
    assert "real_nvrtc: torch has no NVRTC library" in idle
    assert f"Of the 22 ticked, {sum(name not in idle for name in panel._controls)} applied" in panel._result.lines[0]
    assert sorted(map(id, tick_boxes(panel))) == sorted(map(id, panel._controls.values()))
    assert_legible(panel._result._figure)
    assert wb.compat.settings() == before
    with pytest.raises(ValueError, match="no workaround 'cudnn'"):
        wb.ui.WorkaroundPanel(["cudnn"])


def test_aliasing_against_bessel_functions():
    """sin²(sin θ) has a harmonic of amplitude J₂ₙ(2) at each 2nθ, and all those above half the rate are aliases."""
    from scipy.special import jv

    from workbench.ui.panels.filter import FREQUENCIES, aliasing

    expected = [sum(jv(2 * n, 2) ** 2 for n in range(1, 30) if 2 * n * f > 0.5) for f in FREQUENCIES.tolist()]
    assert aliasing(None).tolist() == pytest.approx(expected, rel=1e-5, abs=1e-15)
