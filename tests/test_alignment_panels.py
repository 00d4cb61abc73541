"""The panels of 04_whisper_alignment, with each control at each of its values."""

import datetime
import io

import numpy as np
import pytest
import torch
from helpers import need, visit_every_value
from scipy.io import wavfile
from speech import RATE, SAMPLES, TEXT, times

import workbench as wb


@pytest.fixture
def panel(tiny):
    need("anywidget")
    return wb.ui.AlignmentPanel(tiny, SAMPLES[: int(1.6 * RATE)], "And <b>Mister$ $John Dashwood", language="en")


def shown(panel):
    assert panel._result.error is None
    return np.array([(word["start"], word["end"]) for word in panel._player.words])


def test_it_shows_what_align_gives_and_redraws_without_the_model(tiny, panel, monkeypatch):
    controls, expected = panel._controls, {}
    for method in controls["method"].options:
        expected[method] = times(wb.align(tiny, panel._samples, panel._text.value, language="en", method=method))
    for part in (tiny.encoder, tiny.decoder.token_embedding):
        monkeypatch.setitem(vars(part), "forward", None)  # setattr would leave a bound method on the shared model
    for method in ("whisper", "workbench"):
        controls["method"].value = method
        assert np.array_equal(shown(panel), expected[method])
        assert controls["width"].value == {"whisper": 7, "workbench": 1}[method]
        defaults, pictures = controls["heads"].value, set()
        for _, head in controls["heads"].options[::5]:
            controls["heads"].value = (head,)
            pictures.add(panel._player.value)
        assert len(pictures) == 3
        controls["heads"].value = ()
        assert (panel._result.lines, panel._player.value) == (("ValueError: choose at least one head",), b"")
        controls["heads"].value = defaults
    visit_every_value(panel, ["width"])


def test_a_persons_own_file_and_text(panel):
    def upload(name, content):
        details = {"type": "", "size": len(content), "last_modified": datetime.datetime.now()}
        panel._file.value = ({"name": name, "content": memoryview(content), **details},)
        panel._button.click()

    need("av")
    before = shown(panel)
    upload("<i>notes.txt", b"not audio")
    assert panel._text.value == ""
    assert "&lt;i&gt;notes.txt cannot be read as audio" in panel._result.status.value
    panel._refresh()
    assert np.array_equal(shown(panel), before)
    wavfile.write(file := io.BytesIO(), RATE, SAMPLES)
    panel._text.value = TEXT
    upload("mine.wav", file.getvalue())
    assert (len(shown(panel)), panel._player.samples) == (len(TEXT.split()), SAMPLES.tobytes())


def test_a_long_recording_scrolls_zooms_and_jumps_to_its_doubts(tiny):
    need("anywidget")
    samples, text = wb.bench.speech(45)
    text = "<b>Purple $elephants$ juggle pizzas. " * 5 + text.replace("power", "garden", 1)
    stages = wb.ui.AlignmentPanel(tiny, samples, text, language="en")
    assert stages._result.lines[1].startswith("These are the stages of 0:00 to 0:2")
    (panel,) = stages._below.children
    player, chosen = panel._player, []
    for _ in range(4):
        panel._buttons["Next"].click()
        chosen += [word["text"] for word in player.words if word["chosen"]]
    assert chosen[0].startswith("<b>Purple $elephants$")
    assert chosen[0].endswith("(20 words)")
    assert "garden" in chosen
    panel._controls["at"].value = 45
    assert (player.offset, player.samples) == (35, samples[35 * RATE :].tobytes())
    panel._buttons["◀"].click()
    assert panel._result.lines[0].startswith("0:27 to 0:37 of 0:45")
    for zoom in panel._controls["zoom"].options:
        panel._controls["zoom"].value = zoom
        assert (panel._result.error, player.seconds) == (None, min(zoom, 45))
    with pytest.raises(ValueError, match=r"audio lasts 7\.1 s, and the alignment is of 45"):
        wb.ui.TimelinePanel(SAMPLES, panel._alignment)


def test_the_wavefront():
    panel = wb.ui.WavefrontPanel()
    visit_every_value(panel)
    panel._controls["step"].value = "back"
    assert f"costs {panel._cost[tuple(wb.dtw(panel._cost))].sum():.0f}." in panel._result.lines[0]


@pytest.mark.parametrize("kernel", ["dtw", "median_filter"])
def test_the_tuning_panel_times_whispers_too(kernel):
    panel = wb.ui.TuningPanel(kernel, shapes=[(1, 9, 50), (2, 5, 31)])
    visit_every_value(panel, ["shape", "dtype", "block" if kernel == "median_filter" else "warps"])
    assert "Equal to its specification" in panel._result.lines[0]
    assert "times as fast as Whisper's" in panel._result.lines[0]
    if kernel == "dtw" or not torch.cuda.is_available():
        panel._button.click()
        assert f"config={{'{kernel}': {{" in panel._swept.lines[-1]
