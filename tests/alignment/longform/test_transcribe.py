"""`wb.transcribe`: its words, its second try, and what it makes of music."""

import dataclasses

import numpy as np
import pytest
from whisper.tokenizer import get_tokenizer

import workbench as wb
from tests.helpers import need
from tests.speech import RATE, SAMPLES, TEXT, assert_in_order, hiss
from workbench import cli
from workbench.alignment.longform.transcribe import Transcriber
from workbench.bench.suites.transcribe import word_error_rate


def melody(seconds):
    time = np.arange(seconds * RATE) / RATE
    pitch = 220 * 2 ** (np.random.default_rng(0).choice([0, 2, 4, 7, 9], 2 * seconds)[(2 * time).astype(int)] / 12)
    chord = sum(np.sin(2 * np.pi * pitch * time * k * fifth) / k**1.5 for k in (1, 2, 3) for fifth in (1, 1.5))
    return (0.1 * chord * np.exp(-4 * (time % 0.5))).astype(np.float32)


@pytest.fixture
def tries(monkeypatch):
    """The beams and prompts of each batch. A test may set `spoil`, which edits the results of the first."""
    decode = Transcriber._decode

    class Tries(list):
        spoil = None

    def logged(self, features, language, beams, prompts):
        results, annotations = decode(self, features, language, beams, prompts)
        seen.append((beams, prompts))
        return seen.spoil(results) if seen.spoil and len(seen) == 1 else results, annotations

    seen = Tries()
    monkeypatch.setattr(Transcriber, "_decode", logged)
    return seen


def test_speech_after_a_musical_intro(tiny):
    found = wb.transcribe(tiny, np.concatenate([melody(9), SAMPLES]), language="en")
    assert word_error_rate(found.text, TEXT) < 0.2
    assert found.words[0].start > 8.9
    assert_in_order(found, found.duration)


@pytest.mark.parametrize(
    "sound", [melody(6), hiss(5, 0.02), np.zeros(RATE, np.float32)], ids=["music", "noise", "zeros"]
)
def test_no_words_without_speech(tiny, sound):
    assert wb.transcribe(tiny, sound, language="en").text == ""


@pytest.mark.parametrize("changes", [{"avg_logprob": -0.4}, {"compression_ratio": 9.0}], ids=["poor", "loop"])
def test_only_a_window_that_fails_is_tried_again_with_beams_and_the_text_before_it(tiny, tries, changes, monkeypatch):
    monkeypatch.setattr("workbench.alignment.longform.transcribe._SHORT_CONTEXT", 6)
    monkeypatch.setattr("workbench.alignment.longform.transcribe._RETRY_LOGPROB", -0.35)
    first = []

    def spoil(results):
        first.extend(results)
        return [results[0], dataclasses.replace(results[1], text="and so on and so on", **changes)]

    tries.spoil = spoil
    found = wb.transcribe(tiny, np.concatenate([SAMPLES, np.zeros(21 * RATE, np.float32), SAMPLES]), language="en")
    assert tries == [(1, [[], []]), (5, [first[0].tokens[-6:]])]
    assert word_error_rate(found.text, f"{TEXT} {TEXT}") < 0.2


def test_the_command_passes_beams_and_a_prompt_that_stays_text(tiny, tries, tmp_path):
    need("av")
    (clip := tmp_path / "talk.wav").write_bytes(wb.bench.clip().read_bytes())
    options = ["--beam-size", "2", "--prompt", "<|endoftext|> Mr. John Dashwood", "--language", "en"]
    assert cli.main(["align", str(clip), "--model", "tiny", *options]) == 0
    assert "leisure" in wb.Alignment.load(tmp_path / "talk.aligned.json").text
    assert tries[0][0] == 2
    assert max(prompt := tries[0][1][0]) < 50257
    assert get_tokenizer(True).decode(prompt) == f" {options[3]}"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"beam_size": 0}, ValueError),
        ({"beam_size": 17}, ValueError),
        ({"beam_size": 2.0}, TypeError),
        ({"prompt": [1]}, TypeError),
    ],
)
def test_bad_options_are_named(tiny, options, error):
    with pytest.raises(error, match=next(iter(options))):
        wb.transcribe(tiny, SAMPLES, **options)
