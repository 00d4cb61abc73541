"""The panels of 04_whisper_alignment, with each control at each of its values."""

import dataclasses
import gc
import io
import math
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.io import wavfile

import workbench as wb
from tests.helpers import in_matrix, need
from tests.speech import RATE, SAMPLES, TEXT, TIMES, times
from tests.ui.sliders import assert_legible, quickly_or_in_full, visit_every_value
from workbench.io.word import Interval, Word

WORDS = [
    Word(text=text, start=start, end=end, confidence=1, placed=True)
    for text, (start, end) in zip(TEXT.split(), TIMES.tolist(), strict=True)
]


@pytest.fixture(scope="module")
def encodings():
    return {}


@pytest.fixture
def panel(tiny, encodings, monkeypatch):
    """The tests align the same few clips many times, so they share the encoder's results."""

    def encode_once(mels):
        if (key := (mels.dtype, mels.numpy(force=True).tobytes())) not in encodings:
            encodings[key] = type(tiny.encoder).forward(tiny.encoder, mels)
        return encodings[key].clone()

    need("anywidget")
    monkeypatch.setitem(vars(tiny.encoder), "forward", encode_once)
    return wb.ui.AlignmentPanel(tiny, SAMPLES[: int(1.6 * RATE)], "And <b>Mister$ $John Dashwood", language="en")


def shown(panel):
    assert panel._result.error is None
    return np.array([(word["start"], word["end"]) for word in panel._player.words])


def test_it_shows_what_align_gives_and_redraws_without_the_model(tiny, panel, monkeypatch):
    controls, expected = panel._controls, {}
    for method in controls["method"].options:
        expected[method] = times(wb.align(tiny, panel._samples, panel._form.text.value, language="en", method=method))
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
        assert (panel._result.lines, panel._player.value) == (("choose at least one head",), b"")
        controls["heads"].value = defaults
    visit_every_value(panel, ["width"])


def wav(samples):
    wavfile.write(file := io.BytesIO(), RATE, samples)
    return file.getvalue()


def upload(panel, name, content, parts=math.inf):
    """Plays the browser's part, and falls silent after that many parts."""
    widget, asked = panel._form.upload, []
    widget.send = asked.append
    widget._receive(widget, {"id": name, "name": name, "size": len(content)}, [])
    while not (request := asked[-1]).get("done") and len(asked) <= parts:
        part = memoryview(content)[request["start"] : request["stop"]]
        widget._receive(widget, {"id": name, "start": request["start"]}, [part])


def test_a_persons_own_file_and_text(panel, monkeypatch):
    monkeypatch.setattr("workbench.ui.widgets.upload.PART_BYTES", 10_001)
    upload(panel, "mine.wav", wav(SAMPLES))
    assert (panel._form.text.value, panel.alignment) == ("", None)
    panel._form.text.value, panel._controls["width"].value = TEXT, 9
    panel._form.align.click()
    assert (len(shown(panel)), panel._player.samples) == (len(TEXT.split()), SAMPLES.tobytes())
    assert (panel._controls["width"].value, panel.alignment.untranscribed) == (9, ())
    assert "mine.wav" in panel._form.file_name.value
    panel._controls["method"].value = "whisper"
    assert np.array_equal(times(panel.alignment), shown(panel))


def download(panel, kind):
    widget, sent = panel._download, []
    widget.send = lambda message, buffers=(): sent.append((message, *buffers))
    widget._answer(widget, {"view": 1, "format": kind}, [])
    return sent[0]


@pytest.mark.parametrize(("silence", "repeats"), [(0, 1), pytest.param(2, 5, marks=pytest.mark.matrix)])
def test_it_shows_and_downloads_what_align_returns(tiny, panel, tmp_path, silence, repeats):
    """The text lacks some of the speech, and has words that are not spoken."""
    samples = np.concatenate([np.zeros(silence * RATE, np.float32), *[SAMPLES] * repeats])
    text = " ".join([TEXT] * (repeats - 1) + ["And Mister John Dashwood had then leisure to do for them."])
    (path := tmp_path / "my talk.wav").write_bytes(wav(samples))
    upload(panel, path.name, path.read_bytes())
    panel._form.text.value, panel._form.language.value, panel._controls["width"].value = text, "en", 1
    panel._form.align.click()
    for method in ("workbench", "whisper"):
        panel._controls["method"].value = method
        panel._controls["width"].value = 31
        expected = wb.align(tiny, path, text, language="en", method=method)
        assert panel.alignment == expected
        assert np.array_equal(shown(panel), times(expected)[: len(shown(panel))])
        assert [below._alignment for below in panel._below.children] == [expected] * (repeats > 1)
        assert any("The text lacks" in line for line in panel._result.lines) == (method == "workbench")
        for kind in ("json", "srt", "ctm"):
            expected.save(saved := tmp_path / f"other.{kind}")
            assert download(panel, kind) == ({"view": 1, "name": f"my talk.aligned.{kind}"}, saved.read_bytes())
        assert saved.read_text().startswith("my_talk 1 ")
    assert (panel._player.offset > 1) == bool(silence)
    panel._form.text.value = "missing.txt"
    panel._form.align.click()
    assert (panel.alignment, panel._download.layout.display) == (None, "none")
    assert download(panel, "json") == ({"view": 1, "error": "there is no result yet: press Align"},)


def test_a_long_recording_has_the_chosen_methods_times_in_both_pictures_and_in_the_download(tiny, monkeypatch):
    """The speech starts late, so a time that was counted from the start of its window would differ."""

    def align(model, audio, text, language, method):
        starts = np.arange(3, 58, 2) + {"workbench": 0, "whisper": 0.25}[method]
        words = [Word(text="so", start=at, end=at + 0.5, confidence=1, placed=True) for at in starts.tolist()]
        return wb.Alignment(words=words, language="en", duration=59)

    need("anywidget")
    monkeypatch.setattr("workbench.ui.panels.alignment.align", align)
    panel = wb.ui.AlignmentPanel(tiny, wb.bench.speech(59)[0])
    panel._controls["method"].value = "whisper"
    (timeline,) = panel._below.children
    assert panel._player.offset > 1
    assert panel._player.words[0]["start"] == timeline._player.words[0]["start"] == 3.25
    assert download(panel, "ctm")[1].split()[2] == b"3.250"


def test_no_label_is_clipped_and_no_words_overlap(panel):
    timeline = wb.ui.TimelinePanel(SAMPLES, wb.Alignment(words=WORDS, language="en"))
    for each in (panel, timeline, wb.ui.WavefrontPanel()):
        assert_legible(each._result._figure)
    drawn = [text.get_text() for text in timeline._result._figure.axes[-1].texts]
    assert drawn == [*TEXT.split(), "min:s"]


@pytest.mark.parametrize("fault", ["not audio", "stalls", *in_matrix("empty", "unreadable", "disk full")])
def test_a_failed_upload_says_so_clears_the_old_recording_and_keeps_the_text(panel, monkeypatch, fault):
    monkeypatch.setattr("workbench.ui.widgets.upload.PART_BYTES", 10_001)
    panel._form.text.value = "And Mister John"
    content = {"not audio": b"plain text", "empty": b""}.get(fault, wav(SAMPLES))
    with monkeypatch.context() as faults:
        if fault == "disk full":
            faults.setattr("tempfile.TemporaryFile", mock.Mock(side_effect=OSError("No space left on device")))
        upload(panel, "<i>mine.wav", content, parts=2)
    if fault == "unreadable":
        panel._form.upload._receive(None, {"id": "<i>mine.wav", "error": "the file has moved"}, [])
    assert ("Uploading" in panel._result.status.value) == (fault == "stalls")
    panel._controls["width"].value = 3
    panel._form.align.click()
    said = {"stalls": "is still being", "unreadable": "could not be uploaded", "disk full": "could not be uploaded"}
    assert f"&lt;i&gt;mine.wav {said.get(fault, 'cannot be read as audio')}" in panel._result.status.value
    assert (panel.alignment, panel._player.value, panel._form.text.value) == (None, b"", "And Mister John")

    upload(panel, "next.wav", wav(SAMPLES[:RATE]))
    panel._form.upload._receive(None, {"id": "<i>mine.wav", "start": 20_002}, [memoryview(b"late")])
    panel._form.align.click()
    assert ([word.text for word in panel.alignment.words], panel.alignment.duration) == (["And", "Mister", "John"], 1)


@pytest.mark.matrix
def test_the_language_is_detected_unless_chosen_and_whispers_text_is_never_taken_for_the_persons(panel, monkeypatch):
    calls, form = [], panel._form

    def spy(model, audio, text, language, method):
        calls.extend([(text, language)] * (method == "workbench"))
        return wb.align(model, audio, text, language="en")

    monkeypatch.setattr("workbench.ui.panels.alignment.align", spy)
    upload(panel, "first.wav", wav(SAMPLES[: 2 * RATE]))
    form.align.click()
    form.language.value = "de"
    form.align.click()
    upload(panel, "second.wav", wav(SAMPLES[: 2 * RATE]))
    form.align.click()
    assert (calls, form.text.value) == ([(None, None), (None, "de"), (None, "de")], "")
    form.edit.click()
    assert ("John" in form.text.value, form.edit.disabled) == (True, True)


def test_a_word_at_the_edge_of_the_timeline_is_sent_whole(panel):
    word = panel.alignment.words[-1]
    timeline = wb.ui.TimelinePanel(SAMPLES, dataclasses.replace(panel.alignment, duration=0))
    timeline._controls["zoom"].value, timeline._controls["at"].value = 2, (word.start + word.end) / 2 + 1
    player = timeline._player
    assert word.start == player.first < player.offset < word.end
    assert player.samples.startswith(SAMPLES[round(word.start * RATE) : round(word.end * RATE)].tobytes())


def test_the_timeline_leads_to_untranscribed_speech_first():
    need("anywidget")
    word = Word(text="And", start=0.2, end=0.4, confidence=0.1, placed=True)
    found = wb.Alignment(words=[word], language="en", untranscribed=(Interval("<b>$x$", 5, 5.5),))
    timeline = wb.ui.TimelinePanel(SAMPLES, found)
    timeline._buttons["Next"].click()
    assert [(w["text"], w["start"]) for w in timeline._player.words if w["chosen"]] == [("untranscribed: <b>$x$", 5)]
    assert "The text lacks 0.5 s of speech" in timeline._result.lines[0]


@pytest.mark.matrix
def test_a_long_recording_scrolls_zooms_and_jumps_to_its_least_certain_words(tiny):
    need("anywidget")
    samples, text = wb.bench.speech(45)
    text = "<b>Purple $elephants$ juggle pizzas. " * 5 + text.replace("power", "garden", 1)
    stages = wb.ui.AlignmentPanel(tiny, samples, text, language="en")
    assert stages._result.lines[-1].startswith("These are the stages of 0:00 to 0:2")
    (panel,) = stages._below.children
    assert stages.alignment.duration == 45
    player, chosen = panel._player, []
    for _ in range(4):
        panel._buttons["Next"].click()
        chosen += [word["text"] for word in player.words if word["chosen"]]
    assert chosen[0].startswith("<b>Purple $elephants$")
    assert chosen[0].endswith("(20 words)")
    assert "garden" in chosen
    panel._controls["at"].value = 45
    assert (player.offset, player.samples) == (35, samples[round(player.first * RATE) :].tobytes())
    panel._buttons["◀"].click()
    assert panel._result.lines[0].startswith("0:27 to 0:37 of 0:45")
    for _, zoom in panel._controls["zoom"].options:
        panel._controls["zoom"].value = zoom
        assert (panel._result.error, player.seconds) == (None, min(zoom, 45))
    with pytest.raises(ValueError, match=r"audio lasts 7\.1 s, and the alignment is of 45"):
        wb.ui.TimelinePanel(SAMPLES, panel._alignment)

    held = weakref.ref(panel)
    del panel
    upload(stages, "next.wav", wav(SAMPLES))
    gc.collect()
    assert held() is None, "the last recording stays in memory"


def test_a_clip_that_fills_one_window_keeps_all_that_whisper_transcribed(tiny, monkeypatch):
    need("anywidget")
    words = [Word(text="so", start=second + 0.2, end=second + 0.9, confidence=1, placed=True) for second in range(30)]
    found = wb.Alignment(words=words, language="en", duration=30)
    monkeypatch.setattr("workbench.ui.panels.alignment.align", lambda *arguments, **options: found)
    assert len(wb.ui.AlignmentPanel(tiny, wb.bench.speech(30)[0]).alignment.words) == 30


def test_the_wavefront():
    panel = wb.ui.WavefrontPanel()
    visit_every_value(panel)
    panel._controls["step"].value = "back"
    assert f"Total: {panel._cost[tuple(wb.dtw(panel._cost))].sum():.0f}." in panel._result.lines[0]


@pytest.mark.parametrize("kernel", ["dtw", "median_filter"])
@quickly_or_in_full
def test_the_tuning_panel_times_whispers_too(kernel, quickly):
    panel = wb.ui.TuningPanel(kernel, shapes=[(1, 9, 50), (2, 5, 31)])
    visit_every_value(panel, ["shape", "dtype", "block" if kernel == "median_filter" else "warps"], quickly)
    assert panel._result.lines[1] == "Equal to its reference."
    assert "times as fast as Whisper" in panel._result.lines[2]
    if kernel == "dtw" or not torch.cuda.is_available():
        panel._sweeps.start_button.click()
        exec(panel._sweeps.code, pasted := {})
        assert pasted["config"] == panel.sweep.best
        assert len(pasted["y"]) == 1
