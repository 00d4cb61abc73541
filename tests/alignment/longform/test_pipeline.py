"""`align` on recordings of several windows, with the real whisper-tiny. They are put together from real sentences."""

import io
import itertools
import re
import sys
import tempfile

import numpy as np
import pytest
import torch
import whisper

import workbench as wb
from tests.helpers import in_matrix
from tests.speech import RATE, SAMPLES, TEXT, TIMES, assert_in_order, error, hiss, random_whisper, times
from workbench.alignment.core import encoder, recording
from workbench.alignment.core.confidence import ScoredWord
from workbench.alignment.core.recording import Window
from workbench.alignment.longform import batching, pipeline, repair, segmentation, untranscribed, windows
from workbench.alignment.longform.text_matching import WindowWord
from workbench.alignment.longform.transcribe import SILENCE
from workbench.bench.suites.align import sentences
from workbench.io.text import split
from workbench.models.state import state_of

A, B, C, D, E = sentences()
UNSPOKEN = "Purple elephants juggle seventeen frozen pizzas beside Jupiter. Nobody counted their umbrellas yesterday."


def music(seconds):
    time, pitches = np.arange(4000) / RATE, 220 * 2 ** (np.random.default_rng(0).integers(18, size=4 * seconds) / 12)
    notes = sum(np.sin(2 * np.pi * overtone * pitches[:, None] * time) / overtone for overtone in range(1, 5))
    return (0.05 * notes * np.exp(-4 * time)).ravel().astype(np.float32)


def put_together(*parts):
    """From sound and text, either of which may be missing. Gives the limits of each word's sentence, or NaN."""
    sounds, spans = [], []
    for sound, text in parts:
        at = sum(map(len, sounds)) / RATE
        spans += [(np.nan, np.nan) if sound is None else (at, at + len(sound) / RATE)] * len(text.split())
        sounds += [] if sound is None else [sound, hiss(0.4)]
    return np.concatenate(sounds), " ".join(text for _, text in parts), np.array(spans)


def assert_found(alignment, samples, text, spans):
    assert [word.text for word in alignment.words] == text.split()
    assert_in_order(alignment, len(samples) / RATE)
    found, said = times(alignment), ~np.isnan(spans[:, 0])
    assert [word.placed for word in alignment.words] == said.tolist()
    assert (found[said, 0] > spans[said, 0] - 0.1).all()
    assert (found[said, 1] < spans[said, 1] + 0.1).all()
    assert (found[~said, 0] == found[~said, 1]).all()


def test_it_finds_its_place_after_silence_music_and_what_only_one_side_has(tiny):
    samples, text, spans = put_together(
        (None, UNSPOKEN), (music(12), ""), B, (D[0], ""), C, (hiss(65, 0), ""), E, (None, f"{UNSPOKEN} " * 20), A,
        (music(8), ""), C, (None, "Seventeen frozen umbrellas."), (hiss(6), ""), B, (D[0], ""),
    )  # fmt: skip
    found = wb.align(tiny, samples, text)
    assert_found(found, samples, text, spans)
    first = text.split().index("And")
    assert np.abs(times(found)[first : first + len(TIMES)] - TIMES - spans[first, 0]).mean() < 0.03
    lacking = np.array([stretch[1:] for stretch in found.untranscribed])
    assert np.diff(lacking).sum() == pytest.approx(2 * (len(D[0]) / RATE - 0.5), abs=1.5)
    assert (found.language, found.duration) == ("en", len(samples) / RATE)


def test_so_does_a_short_clip(tiny):
    for parts in (
        put_together(B, (None, UNSPOKEN), E, (A[0], ""), C),
        put_together(B, (hiss(4), ""), (None, "Chapter Two"), E, (None, "[Applause]")),
    ):
        assert_found(wb.align(tiny, *parts[:2], language="en"), *parts)


@pytest.mark.parametrize("missing", ["prudently", "And Mister", C[1]], ids=["a word", "the start", "a sentence"])
def test_speech_that_the_text_lacks_is_reported_and_moves_no_word(tiny, missing):
    samples, text, _ = put_together(A, B, C)
    whole = wb.align(tiny, samples, text, language="en")
    first = text[: text.index(missing)].count(" ")
    gone = slice(first, first + len(missing.split()))
    found = wb.align(tiny, samples, text.replace(missing, ""), language="en")
    assert error(found, np.delete(times(whole), gone, 0)) < 15
    ((heard, start, end),) = found.untranscribed
    assert (start, end) == pytest.approx(times(whole)[gone].ravel()[[0, -1]], abs=0.12)
    assert heard[:3].lower() == missing[:3].lower()
    assert whole.untranscribed == ()


@pytest.mark.parametrize(
    ("word", "misheard"), [("consider", "consider a"), ("leisure", "leisure sure"), ("amiable", "a me able")]
)
def test_a_word_that_whisper_hears_as_several_is_no_missing_speech(tiny, monkeypatch, word, misheard):
    mishear(monkeypatch, word, misheard)
    monkeypatch.setattr(pipeline, "_align_directly", lambda *arguments: None)
    samples, text, _ = put_together(A, E)
    found = wb.align(tiny, samples, text, language="en")
    assert found.untranscribed == ()
    assert np.abs(times(found)[: len(TIMES)] - TIMES).mean() < 0.03


def test_a_short_missing_word_that_the_match_overlooks_is_reported(tiny):
    found = wb.align(tiny, np.concatenate([SAMPLES, hiss(0.4)]), TEXT.replace(" for ", " "), language="en")
    ((heard, *span),) = found.untranscribed
    assert (heard, span) == ("for", pytest.approx(TIMES[TEXT.split().index("for")], abs=0.1))


@pytest.mark.parametrize("count", [5, 6])
def test_the_last_word_does_not_absorb_a_missing_word_before_it(tiny, count):
    *before, missing, last = TEXT.split()[:count]
    samples = np.concatenate([SAMPLES[: round(TIMES[count - 1, 1] * RATE)], hiss(0.4)])
    found = wb.align(tiny, samples, " ".join([*before, last]), language="en")
    assert found.words[-1].start == pytest.approx(TIMES[count - 1, 0], abs=0.05)
    assert [stretch.text for stretch in found.untranscribed] == [missing]


def test_stretches_never_overlap_as_a_textgrid_could_not_hold_them():
    said = [("a", None, 1, 2), ("one", 0, 1.5, 1.6), ("b", None, 1.8, 3), ("two", 1, 2, 2.5), ("c", None, 2.5, 2.9)]
    timed = [
        (WindowWord((" ", text), at, True), ScoredWord(text=text, start=start, end=end, confidence=1, placed=True))
        for text, at, start, end in said
    ]
    assert list(untranscribed.stretches(timed)) == [("a", 1, 2), ("b", 2, 3)]


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (3, 1, 2, 0)])
def test_of_swapped_sentences_no_word_is_sure_in_the_wrong_one(tiny, order):
    samples, _, spans = put_together(*(parts := [B, C, D, E]))
    owner = np.repeat(range(4), [len(text.split()) for _, text in parts])
    limits = np.concatenate([spans[owner == at] for at in order])
    found = wb.align(tiny, samples, " ".join(parts[at][1] for at in order), language="en")
    sure = np.array([word.confidence > 0.5 for word in found.words])
    assert sure.sum() > 25
    assert (np.abs(times(found).mean(1) - limits.mean(1)) < np.diff(limits)[:, 0] / 2)[sure].all()
    assert found.untranscribed


@pytest.mark.parametrize("complete", [False, *in_matrix(True)])
def test_a_phrase_that_is_said_many_times(tiny, complete):
    phrase = SAMPLES[round(TIMES[1, 0] * RATE) : round(TIMES[3, 1] * RATE)], "Mister John Dashwood."
    parts = put_together(B, *[phrase] * 20, E)
    assert_found(wb.align(tiny, *parts[:2], language="en", complete=complete), *parts)


def mishear(monkeypatch, pattern, replacement):
    """Edits what Whisper transcribes, as `re.sub` does."""

    def edited(self, features, language, first_try=batching.Transcriber.first_try):
        heard = first_try(self, features, language)
        texts = (re.sub(pattern, replacement, "".join(map("".join, each.words))) for each in heard)
        return [each._replace(words=split(text)) for each, text in zip(heard, texts, strict=True)]

    monkeypatch.setattr(batching.Transcriber, "first_try", edited)


@pytest.mark.parametrize("written", [1, 2])
def test_a_sentence_that_is_said_twice_and_that_whisper_hears_once(tiny, written, monkeypatch):
    mishear(monkeypatch, r"(.{20,})\1", r"\1")
    samples, text, spans = put_together(B, E, (E[0], E[1] * (written - 1)), A)
    found = wb.align(tiny, samples, text, language="en")
    assert max(word.end - word.start for word in found.words) < 1
    lacking = sum(end - start for _, start, end in found.untranscribed)
    assert lacking == pytest.approx((2 - written) * (len(E[0]) / RATE - 0.5), abs=0.7)
    if written == 2:
        assert_found(found, samples, text, spans)


def test_a_repeat_is_found_wherever_in_it_the_word_lies():
    for keys in map(list, itertools.product("ab", repeat=8)):
        for one, other in itertools.combinations(range(8), 2):
            period = other - one
            starts = range(max(one - period, 0), one + 1)
            expected = any(keys[at : at + period] == keys[at + period : at + 2 * period] for at in starts)
            assert repair._in_a_repeat(keys, one, other) == expected


def test_an_unspoken_heading_does_not_hide_speech_that_the_text_lacks(tiny):
    parts = put_together((None, "Introduction."), (B[0], ""), (E[0], ""), A)
    assert_found(found := wb.align(tiny, *parts[:2], language="en"), *parts)
    assert sum(end - start for _, start, end in found.untranscribed) > 4


@pytest.mark.parametrize("at", [1, 2], ids=["before", "after"])
def test_a_misheard_sentence_is_not_lost_with_the_unspoken_text_beside_it(tiny, at, monkeypatch):
    own = "|".join(rf"\b{word}\b" for word in E[1].strip(".").split())
    mishear(monkeypatch, f"(?i){own}", "hm")
    parts = [C, E, A]
    parts.insert(at, (None, f"{UNSPOKEN} " * 3))
    parts = put_together(*parts)
    assert_found(wb.align(tiny, *parts[:2], language="en"), *parts)


@pytest.mark.parametrize("draws", [4, *in_matrix(16)])
def test_in_any_heavy_noise_the_text_is_believed_and_a_word_that_is_far_off_is_doubted(tiny, draws):
    """At 0 dB, Whisper often invents a fluent phrase for the end of this clip."""
    errors = []
    for seed in range(draws):
        noise = np.random.default_rng(seed).normal(0, SAMPLES.std(), len(SAMPLES)).astype(np.float32)
        found = wb.align(tiny, SAMPLES + noise, TEXT, language="en")
        assert (all(word.placed for word in found.words), found.untranscribed) == (True, ()), seed
        confidences = np.array([word.confidence for word in found.words])
        assert (confidences[np.abs(times(found) - TIMES).max(1) > 0.2] < 0.5).all(), seed
        assert np.median(confidences[-10:]) < 0.5, seed
        errors.append(error(found))
    assert np.mean(errors) < 100
    assert np.quantile(errors, 0.75) < 100


def test_in_heavy_noise_a_sentence_does_not_end_where_it_fades_under_the_noise(tiny):
    shifts = []
    for sound, text in (A, B, C, D, E):
        clean = np.concatenate([sound, hiss(0.5)])
        noisy = clean + hiss(len(clean) / RATE + 1, clean.std())[: len(clean)]
        ends = [wb.align(tiny, each, text, language="en", complete=True).words[-1].end for each in (clean, noisy)]
        shifts.append(ends[1] - ends[0])
    assert abs(np.mean(shifts)) < 0.05


def test_a_fault_in_a_complete_text_does_not_move_the_words_far_from_it(tiny):
    samples, text, spans = put_together((None, f"{UNSPOKEN} " * 2), A, B, C, D, E, (hiss(3), ""), C, A)
    far = spans[:, 0] > 15
    found = times(wb.align(tiny, samples, text, language="en", complete=True))[far]
    assert (np.abs(found.mean(1) - spans[far].mean(1)) < np.diff(spans[far])[:, 0] / 2).all()


def test_a_complete_text_needs_no_transcription(tiny, monkeypatch):
    """Whisper could not give this spelling. The music and the silence must not draw the text ahead."""
    monkeypatch.setattr(batching.Transcriber, "first_try", None)
    parts = [
        (sound, text.lower().replace("th", "d").replace("c", "k").replace("e ", " ")) for sound, text in (A, B, C, D, E)
    ]
    samples, text, spans = put_together((music(25), ""), *parts[:3], (hiss(40, 0), ""), *parts[3:], parts[1])
    assert_found(wb.align(tiny, samples, text, language="sw", complete=True), samples, text, spans)
    wrong = wb.align(tiny, np.concatenate([SAMPLES, hiss(1, 0)]), f"{TEXT} {UNSPOKEN}", language="en", complete=True)
    assert_in_order(wrong, wrong.duration)
    assert all(word.placed and word.end > word.start and word.letters for word in wrong.words)
    assert max(word.confidence for word in wrong.words[-8:]) < 0.1


@pytest.mark.matrix
def test_a_text_that_whisper_cannot_transcribe_is_still_placed(tiny, monkeypatch):
    nonsense = SILENCE._replace(words=[(" ", "ooh")] * 30, speech=True)
    monkeypatch.setattr(batching.Transcriber, "first_try", lambda self, features, language: [nonsense] * len(features))
    parts = put_together(A, B, C, D, E, C, A)
    assert_found(wb.align(tiny, *parts[:2], language="en"), *parts)


def test_the_beam_search_adds_up_costs_as_dtw_does():
    cost = np.random.default_rng(0).uniform(0.1, 1, (40, 13))
    middle, _ = segmentation._advance(cost[:17], np.array([0, *[np.inf] * 12]))
    totals, entries = segmentation._advance(cost[17:], middle)
    rows, columns = wb.dtw(torch.from_numpy(cost.T), backend="torch").numpy()
    assert (totals[-1], entries[-1]) == (pytest.approx(cost[columns, rows].sum()), rows[columns == 16].max())


def test_the_language_is_detected_where_the_voice_is(tiny, monkeypatch):
    votes, samples = [], torch.from_numpy(np.concatenate([music(100), SAMPLES]))
    monkeypatch.setattr(recording, "detect_language", lambda model, *vote: votes.append(vote))
    with recording.Recording(tiny, samples) as sound:
        sound.language(parts := windows.split_windows(samples, sound.whole))
        ((features, weights),) = votes
        torch.testing.assert_close(features[0], sound.encoder_output(parts[-1:])[0], atol=0.02, rtol=0.01)
    assert weights[0] > 5 * sum(weights[1:])


@pytest.mark.matrix
def test_a_second_speaker_far_from_the_microphone(tiny):
    parts = put_together(
        *((sound * gain, text) for (sound, text), gain in zip([A, B, C, E, A, B], [3, 0.15] * 3, strict=True))
    )
    assert_found(wb.align(tiny, *parts[:2], language="en"), *parts)


@pytest.fixture(scope="module")
def plain(tiny):
    parts = put_together(C, A, B, E, A, C, B, A)
    return parts, wb.align(tiny, *parts[:2], language="en")


def test_a_batch_gives_what_single_windows_give_and_a_full_disk_only_slows_it(tiny, plain, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(28, "No space left on device")

    parts, batched = plain
    assert_found(batched, *parts)
    assert not state_of(tiny).engine
    monkeypatch.setattr(recording.Recording, "batch_size", lambda *arguments: 1)
    monkeypatch.setattr(recording, "_MAX_BYTES_ON_GPU", 0)
    monkeypatch.setattr(tempfile, "SpooledTemporaryFile", lambda size: Full())
    with pytest.warns(RuntimeWarning, match="No space") if tiny.device.type == "cpu" else torch.no_grad():
        assert error(wb.align(tiny, *parts[:2], language="en"), times(batched)) < 0.5


def test_a_cut_through_a_word_and_a_window_that_whisper_did_not_transcribe(tiny, plain, monkeypatch):
    (samples, text, spans), expected = plain
    word = next(word for word in expected.words if word.text == "Dashwood" and word.start > 20)
    monkeypatch.setattr(windows, "_quietest", lambda part: round((word.start + 0.25 - 20) * RATE))
    found = wb.align(tiny, samples, text, language="en")
    assert np.abs(times(found) - times(expected)).max() < 0.12

    monkeypatch.undo()
    transcribe, calls = batching.Transcriber.first_try, []

    def miss_the_first_window(*arguments):
        calls.append(results := transcribe(*arguments))
        return [SILENCE._replace(speech=True), *results[1:]] if len(calls) == 1 else results

    monkeypatch.setattr(batching.Transcriber, "first_try", miss_the_first_window)
    assert_found(wb.align(tiny, samples, text, language="en"), samples, text, spans)


def test_with_no_text_and_a_progress_bar_in_a_terminal(tiny, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    samples, _, spans = put_together((hiss(35, 0), ""), A, (hiss(20), ""), (music(20), ""), A)
    monkeypatch.setattr(sys, "stderr", Terminal())
    found = wb.align(tiny, samples)
    assert_in_order(found, len(samples) / RATE)
    assert all(any(start < word.start < end for start, end in spans) for word in found.words)
    assert len(found.words) == pytest.approx(2 * len(TIMES), abs=2)
    starts = [word.start for word in found.words if word.text == "consider"]
    assert starts == pytest.approx(TIMES[8, 0] + spans[[0, -1], 0], abs=0.06)
    assert "aligning  " in sys.stderr.getvalue()


@pytest.mark.matrix
def test_whispers_method_on_several_windows(tiny, plain):
    (samples, text, _), ours = plain
    theirs = wb.align(tiny, samples, text, language="en", method="whisper")
    assert_in_order(theirs, len(samples) / RATE)
    assert 40 < error(theirs, times(ours)) < 200
    lacking = wb.align(tiny, samples, text.replace(C[1], ""), language="en", method="whisper")
    assert lacking.untranscribed == (), "its words would overlap them"


def test_windows_cover_the_recording_and_are_cut_in_its_pauses():
    samples, _, spans = put_together(*[A, C, D] * 20)
    cuts = np.array(windows.split_windows(torch.from_numpy(samples), Window(0, len(samples))))
    assert np.array_equal(cuts.ravel(), [0, *np.repeat(cuts[1:, 0], 2), len(samples)])
    assert np.diff(cuts).max() <= 30 * RATE < np.diff(cuts).mean() * 1.2
    inside = (cuts[1:, :1] / RATE > spans[:, 0] + 0.25) & (cuts[1:, :1] / RATE < spans[:, 1] - 0.25)
    assert not inside.any()


def test_each_spectrogram_of_a_batch_is_whispers():
    batch = torch.stack([whisper.pad_or_trim(torch.from_numpy(SAMPLES * level)) for level in (1, 0.001)])
    expected = torch.stack([whisper.log_mel_spectrogram(each, 128) for each in batch])
    torch.testing.assert_close(encoder.spectrograms(batch, 128), expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*no head of this model")
def test_a_model_that_transcribes_only_nonsense_still_gives_every_word_once():
    samples, text = np.tile(SAMPLES, 5), " ".join([TEXT] * 5)
    found = wb.align(random_whisper(n_text_ctx=64), samples, text, language="en")
    assert [word.text for word in found.words] == text.split()
    assert_in_order(found, len(samples) / RATE)
