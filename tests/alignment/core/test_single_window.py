"""`align` with the real whisper-tiny on real speech."""

import copy
import itertools

import numpy as np
import pytest
import torch
import whisper
from scipy import signal

import workbench as wb
from tests.conftest import GPU
from tests.helpers import need
from tests.speech import RATE, SAMPLES, TEXT, TIMES, assert_in_order, error, hiss, random_whisper, times
from workbench.alignment.core import calibration, forward_backward, heads

each_method = pytest.mark.parametrize("method", ["workbench", "whisper"])


def align(model, audio=SAMPLES, text=TEXT, **options):
    found = wb.align(model, audio, text, **{"language": "en"} | options)
    assert_in_order(found, len(audio) / RATE)
    return found


@pytest.fixture(scope="module")
def ours(tiny):
    return align(tiny, language=None)


@pytest.fixture(scope="module")
def baseline(tiny):
    return align(tiny, method="whisper")


def test_ours_is_more_than_twice_as_exact_as_whispers(tiny, ours, baseline):
    assert heads.fingerprint(tiny) in calibration.HEADS
    assert ([word.text for word in ours.words], ours.language) == (TEXT.split(), "en")
    assert error(ours) < min(28, error(baseline) / 2)
    assert all(word.placed for word in ours.words)
    assert np.median([word.confidence for word in ours.words]) > 0.9
    word = ours.words[3]
    assert str(ours).splitlines()[4].split() == [
        f"{word.start:.3f}",
        f"{word.end:.3f}",
        f"{word.confidence:.2f}",
        "Dashwood",
    ]


def test_the_baseline_is_whispers_own_function(tiny, baseline):
    tokenizer, frames = whisper.tokenizer.get_tokenizer(True, language="en"), len(SAMPLES) // 160
    mel = whisper.pad_or_trim(whisper.log_mel_spectrogram(SAMPLES, padding=30 * RATE)[:, :frames], 3000)
    *words, stop = whisper.timing.find_alignment(
        tiny, tokenizer, tokenizer.encode(" " + TEXT), mel.to(tiny.device), frames
    )
    assert stop.word == "."
    assert times(baseline) == pytest.approx(np.array([(word.start, word.end) for word in words]))
    assert [word.confidence for word in baseline.words] == pytest.approx([w.probability for w in words], abs=2e-3)


@pytest.mark.parametrize("level", [0, 0.002])
def test_silence_before_between_and_after_is_in_no_word(tiny, level):
    cut = int(TIMES[9, 0] * RATE)  # before "how"
    audio = np.concatenate([hiss(5, level), SAMPLES[:cut], hiss(1.5, level), SAMPLES[cut:], hiss(4, level)])
    expected = TIMES + 5 + 1.5 * (np.arange(len(TIMES)) >= 9)[:, None]
    found = align(tiny, audio)
    assert np.abs(times(found) - expected)[[0, 8, 9, -1]].max() < 0.1
    assert error(found, expected) < 30


def test_a_symbol_spans_its_spoken_word_and_a_dash_allows_a_pause(tiny):
    cut = int(TIMES[9, 0] * RATE)
    audio, text = np.insert(SAMPLES, cut, hiss(0.5)), TEXT.replace("consider how", "consider—how")
    text = text.replace("And", "&").replace("to do for", "2 do 4")
    assert error(align(tiny, audio, text), TIMES + 0.5 * (np.arange(len(TIMES)) >= 9)[:, None]) < 30


def test_a_quiet_or_noisy_recording(tiny):
    assert error(align(tiny, SAMPLES / 100)) < 30
    assert error(align(tiny, SAMPLES + hiss(len(SAMPLES) / RATE, SAMPLES.std() / 6))) < 40


def test_white_noise_as_loud_as_the_speech_lowers_the_confidence(tiny, ours):
    found = align(tiny, SAMPLES + hiss(len(SAMPLES) / RATE, SAMPLES.std()))
    assert error(found) < 50
    assert np.mean([word.confidence for word in found.words]) < np.mean([word.confidence for word in ours.words]) - 0.15


def test_samples_at_another_rate(tiny, ours):
    found = wb.align(tiny, signal.resample(SAMPLES, len(SAMPLES) * 3 // 2), TEXT, language="en", rate=24000)
    assert (found.duration, error(found, times(ours)) < 3) == (ours.duration, True)


def test_letters_fill_their_word_and_hissing_ones_lie_on_the_hiss(ours):
    for word in ours.words:
        letters, starts, ends = zip(*word.letters, strict=True)
        assert ("".join(letters), [*starts, word.end]) == (word.text.strip("."), [word.start, *ends])
        assert list(starts) == sorted(starts)
    frequencies, instants, power = signal.spectrogram(SAMPLES, RATE, nperseg=160)
    is_hiss = power[frequencies > 3500].sum(0) > power[frequencies <= 3500].sum(0)
    for index in (1, 8):  # "Mister" and "consider"
        shares = {
            text: is_hiss[(instants >= start) & (instants < end)].sum()
            for text, start, end in ours.words[index].letters
        }
        assert max(shares, key=shares.get) == "s"


@pytest.mark.parametrize("level", [0, 0.002])
def test_a_code_that_is_read_out_sign_by_sign_spans_its_sound(tiny, level):
    sound = {
        word: SAMPLES[round(RATE * start) : round(RATE * end)]
        for word, (start, end) in zip(TEXT.split(), TIMES, strict=True)
    }
    code = np.concatenate(
        [part for word in ["be", "for", "to", "for", "be", "for"] for part in (hiss(0.4, level), sound[word])]
    )
    cut = round(TIMES[9, 0] * RATE)
    audio = np.concatenate([SAMPLES[:cut], code, hiss(0.4, level), SAMPLES[cut:]])
    word = align(tiny, audio, TEXT.replace("consider", "consider B424B4,")).words[9]
    assert (word.start, word.end) == pytest.approx([cut / RATE + 0.4, (cut + len(code)) / RATE], abs=0.1)


@pytest.mark.parametrize("before", ["consider", "in", "them."])
def test_an_address_that_is_not_read_out_costs_no_other_word(tiny, before):
    words = TEXT.split()
    words.insert(at := words.index(before) + 1, "https://www.example.com/books/sense-and-sensibility.html")
    found = align(tiny, text=" ".join(words))
    assert [index for index, word in enumerate(found.words) if not word.placed] == [at]
    assert np.abs(np.delete(times(found), at, 0) - TIMES).mean() < 0.03


def test_subtitles_keep_their_cues_and_what_is_not_spoken(tiny, tmp_path):
    need("pysubs2"), need("chardet")
    first, second = TEXT.split(" how ")
    cues = [f"<i>NARRATOR: {first}</i>", "[door closes]", f"- how {second}"]
    (tmp_path / "a.srt").write_text(
        "".join(f"{n}\n00:01:0{n} --> 00:01:0{n + 1}\n{cue}\n\n" for n, cue in enumerate(cues, 1))
    )
    align(tiny, text=tmp_path / "a.srt").save(tmp_path / "b.srt")
    found = need("pysubs2").load(tmp_path / "b.srt", keep_html_tags=True)
    assert [cue.text for cue in found] == cues
    edges = [time / 1000 for cue in found[::2] for time in (cue.start, cue.end)]
    assert edges == pytest.approx([TIMES[0, 0], TIMES[8, 1], TIMES[9, 0], TIMES[-1, 1]], abs=0.1)


@each_method
@pytest.mark.parametrize(
    "tail",
    ["!" * 100_000, " !" * 100_000, " " + "a" * 100_000, "-." * 50_000],
    ids=["marks", "spaced", "letters", "dashes"],
)
def test_a_word_of_any_length(tiny, method, tail):
    found = align(tiny, SAMPLES[: int(1.6 * RATE)], text := "And Mister John Dashwood" + tail, method=method)
    assert (found.text, found.words[2].placed) == (text, True)


def test_a_script_that_whisper_spells_in_bytes(tiny):
    need("anyascii")
    georgian = TEXT.lower().translate(str.maketrans("abcdefghijklmnopqrstuvwxyz", "აბკდეფგჰიჯკლმნოპქრსტუვვხიზ"))
    found = align(tiny, text=georgian, language="ka")
    assert error(found, TIMES) < 40
    assert "".join(letter.text for word in found.words for letter in word.letters) == "".join(georgian[:-1].split())


def test_a_single_word(tiny):
    start, end = TIMES[3]
    audio = np.concatenate([hiss(1), SAMPLES[int(start * RATE) : int(end * RATE)], hiss(1)])
    assert error(align(tiny, audio, "Dashwood"), [[1, 1 + end - start]]) < 50


def test_more_letters_than_the_decoder_has_positions(tiny):
    """The same sentence each time, so a later pass must know which one it is in."""
    text = " ".join([TEXT] * 4)
    assert len(text) > tiny.dims.n_text_ctx
    expected = np.concatenate([TIMES + repeat * len(SAMPLES) / RATE for repeat in range(4)])
    assert error(align(tiny, np.tile(SAMPLES, 4), text), expected) < 35


@each_method
def test_over_443_tokens_and_no_hook_is_left(tiny, method):
    text = " ".join([TEXT] * 21)
    assert [word.text for word in align(tiny, np.tile(SAMPLES, 4), text, method=method).words] == text.split()
    assert not any(module._forward_hooks for module in tiny.modules())
    assert whisper.model.MultiHeadAttention.use_sdpa


@pytest.mark.parametrize(
    ("audio", "text"),
    [
        (hiss(3, 0), "Thank you."),
        (hiss(3), "Thank you for watching."),
        (SAMPLES, "Purple elephants juggle seventeen frozen pizzas beside Jupiter"),
        (SAMPLES[:3200], " ".join([TEXT] * 2)),
    ],
    ids=["silence", "hiss", "wrong text", "too much text"],
)
def test_text_that_was_not_said_has_low_confidence(tiny, audio, text):
    words = align(tiny, audio, text).words
    assert [word.text for word in words] == text.split()
    assert np.mean([word.confidence for word in words]) < 0.2
    assert max(word.confidence for word in words) < 0.5
    assert all(word.end > word.start if word.placed else word.confidence == 0 for word in words)
    assert audio.any() or not any(word.placed for word in words)


def test_one_wrong_word_is_the_least_sure(tiny):
    found = align(tiny, text=TEXT.replace("consider", "bicycle"))
    assert min(found.words, key=lambda word: word.confidence).text == "bicycle"


def test_spelling_and_punctuation_are_kept_and_move_nothing(tiny, ours):
    text = "“AND Mister\tJohn Dashwood,” — had then (leisure) to\n\nconsider… how 😀 much " + TEXT.split("much ")[1]
    found = align(tiny, text=text)
    assert " ".join(word.text for word in found.words).split() == text.split()
    assert error(found, times(ours)) < 2


@each_method
def test_any_script_and_special_tokens_stay_text(tiny, method):
    need("icu4py")
    text = "今日は東京に行きます。 สวัสดีครับ cafe\u0301 👨‍👩‍👧 <|endoftext|> \ufffd"
    words = [word.text for word in align(tiny, text=text, language="Japanese", method=method).words]
    assert words[:4] == ["今日", "は", "東京", "に"]
    assert words[-4:] == ["สวัสดี", "ครับ", "cafe\u0301 👨‍👩‍👧", "<|endoftext|> \ufffd"]


def test_without_text_it_transcribes(tiny):
    found = align(tiny, text=None)
    word = next(word for word in found.words if word.text == "consider")
    assert (word.start, word.end) == pytest.approx(TIMES[8], abs=0.06)
    assert wb.align(tiny, hiss(2, 0)).words == []


@pytest.fixture(scope="module")
def tuned(tiny):
    model = copy.deepcopy(tiny)
    with torch.no_grad():
        model.encoder.conv1.weight *= 1.02
    return model


@pytest.mark.parametrize("listed", [None, torch.ones(32, 20, dtype=torch.bool).to_sparse()], ids=["none", "lacking"])
def test_any_other_model_gets_heads_that_beat_whispers_method(tuned, baseline, listed):
    tuned.alignment_heads = listed
    assert heads.fingerprint(tuned) not in calibration.HEADS
    # The trial uses the shipped clip, so these are its halves swapped: other frames, and another context.
    cut = int(TIMES[9, 0] * RATE)
    audio, words = np.concatenate([SAMPLES[cut:], SAMPLES[:cut]]), TEXT.split()
    expected = np.concatenate([TIMES[9:] - cut / RATE, TIMES[:9] + (len(SAMPLES) - cut) / RATE])
    assert error(align(tuned, audio, " ".join(words[9:] + words[:9])), expected) < min(35, error(baseline) / 2)
    assert len(align(tuned, method="whisper").words) == len(words)


def test_a_cast_keeps_the_fingerprint(tiny):
    assert {heads.fingerprint(copy.deepcopy(tiny).to(t)) for t in (torch.half, torch.bfloat16)} == {
        heads.fingerprint(tiny)
    }


@pytest.mark.matrix
def test_large_v3s_dimensions():
    """Its mels, vocabulary, and 32 layers of 20 heads. Only a GPU gets its full width and encoder too."""
    width, depth = (1280, 32) if GPU else (80, 1)
    with torch.device("cuda" if GPU else "cpu"):
        model = random_whisper(
            n_mels=128, n_vocab=51866, n_text_layer=32, n_text_head=20, n_audio_head=20,
            n_text_state=width, n_audio_state=width, n_audio_layer=depth,
        )  # fmt: skip
    with pytest.warns(RuntimeWarning, match="no head of this model follows the letters"):
        assert len(align(model, language="yue").words) == len(TIMES)
    assert len(heads.heads_for(model)) == 4


@pytest.mark.filterwarnings("ignore:.*no head of this model")
@each_method
def test_an_english_only_model_and_the_shortest_and_longest_audio(method):
    model = random_whisper(n_vocab=51864)
    for seconds in (0.1, 30):
        assert align(model, hiss(seconds, 0.1), "a b", language=None, method=method).language == "en"


@pytest.mark.parametrize("text", ["", " \n\t"])
def test_empty_text_has_no_words(text):
    assert wb.align(random_whisper(), SAMPLES, text).words == []


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"audio": hiss(0.01)}, ValueError, "10 ms, which is too short"),
        ({"audio": hiss(0.02)}, ValueError, "20 ms, which is too short"),
        ({"audio": np.broadcast_to(0.0, 25 * 3600 * RATE)}, ValueError, "25 hours, and the limit is 24"),
        ({"audio": hiss(1) * np.nan}, ValueError, "NaN"),
        ({"audio": SAMPLES * 32768}, ValueError, "between -1 and 1"),
        ({"audio": np.zeros(RATE, np.int16)}, TypeError, "floats.*int16"),
        ({"audio": np.zeros((2, RATE))}, ValueError, "one channel"),
        ({"text": ["a"]}, TypeError, "text must be a str"),
        ({"text": "a \ud83d"}, ValueError, "surrogate"),
        ({"text": "word " * 5_000_000}, ValueError, "far more than a day"),
        ({"language": "yue"}, ValueError, "does not know the language 'yue'"),
        ({"rate": 0}, ValueError, "rate must be a positive whole number"),
        ({"complete": True, "text": None}, ValueError, "complete=True needs a text"),
        (
            {"complete": True, "text": "word " * 100, "language": "en"},
            ValueError,
            "100 words cannot all be said in 7.1 s",
        ),
        ({"method": "best"}, ValueError, "method must be one of"),
        ({"model": random_whisper().half()}, TypeError, r"model\.float"),
        ({"model": "base"}, TypeError, "load_whisper"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no head of this model")
def test_bad_input_is_named(changes, kind, message):
    with pytest.raises(kind, match=message):
        wb.align(**{"model": random_whisper(), "audio": SAMPLES, "text": TEXT} | changes)


def test_forward_backward_against_a_sum_over_every_path():
    rows, steps = 4, 7
    score, bonus, penalties = torch.randn(rows, steps), torch.randn(rows + 1, steps + 1), torch.rand(rows, 2)
    posterior = torch.zeros(rows + 1, steps + 1, dtype=torch.float64)
    for inner in itertools.combinations_with_replacement(range(steps + 1), rows - 1):
        at = [0, *inner, steps]
        total = sum(score[r, at[r] : at[r + 1]].sum() - penalties[r, int(at[r] == at[r + 1])] for r in range(rows))
        posterior[range(rows + 1), at] += (total + bonus[range(rows + 1), at].sum()).exp()
    shares = (posterior / posterior.sum(1, keepdim=True)).cumsum(1)
    expected = [np.interp(0.5, [0, *row], np.arange(steps + 2) - 0.5).clip(0, steps) for row in shares.tolist()]
    ((found, spread),) = forward_backward.posterior_boundaries(
        [forward_backward.make_lattice(score, bonus, penalties, torch.tensor([0, 2, 2, 6]))]
    )
    assert found.tolist() == pytest.approx(expected, abs=1e-4)
    distances = (torch.arange(steps + 1) - torch.tensor(expected).round()[:, None]).abs()
    assert spread == pytest.approx((posterior * distances).sum(1) / posterior.sum(1), abs=1e-4)
