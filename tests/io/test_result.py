"""Each format of `Alignment.save`, read back by a parser that did not write it."""

import csv
import dataclasses
import itertools
import json
import os
import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import need
from workbench.io import result
from workbench.io.subtitles.layout import make_captions
from workbench.io.transcripts import read_transcript
from workbench.io.word import Interval, Word, collapse_unplaced

ODD = [
    "<b>",
    "bold</b>",
    "-->",
    "=1+1",
    '"a,b"',
    "it's",
    "{\\an8}",
    "a\\Nb",
    "&amp;",
    "@x",
    "-1",
    "東京",
    "00:00:01,000",
    "7",
]
VERSION_1 = """{"format": "workbench-alignment", "version": 1, "language": "en", "duration": 2.5, "words": [
{"text": "Né—", "start": 0.5, "end": 1.0, "confidence": 0.9, "placed": true, "spaced": true},
{"text": "so", "start": 1.0, "end": 1.0, "confidence": 0.0, "placed": false, "spaced": false}
]}
"""


def said(text, start=3599.0, spaced=True):
    """A word every 0.3 s. | is a pause of a second, and a word after ~ is not placed."""
    words, time = [], start
    for each in text.split():
        placed = not each.startswith("~")
        if each != "|":
            times = {"start": round(time, 3), "end": round(time + 0.25, 3)}
            words.append(Word(text=each.lstrip("~"), **times, confidence=0.5 * placed, placed=placed, spaced=spaced))
        time += 1 if each == "|" else 0.3 * placed
    return wb.Alignment(words=collapse_unplaced(words), language="en", duration=round(time + 2, 3))


def shown(text, **options):
    return ["/".join(cue.lines) for cue in make_captions(said(text, **options).words)]


@pytest.fixture
def odd():
    return said(" ".join(ODD[:6]) + " | ~never ~was ~said " + " ".join(ODD[6:]))


def test_json_loads_back_and_version_1_stays_as_it_is(tmp_path, odd):
    odd.save(path := tmp_path / "a.JSON")
    assert wb.Alignment.load(path) == odd
    assert [word["text"] for word in json.loads(path.read_bytes())["words"]] == [word.text for word in odd.words]
    path.write_bytes(VERSION_1.encode())
    first, second = (loaded := wb.Alignment.load(str(path))).words
    assert (first.text, first.start, first.end, first.confidence, second.placed) == ("Né—", 0.5, 1, 0.9, False)
    assert (loaded.language, loaded.duration, second.spaced) == ("en", 2.5, False)
    assert (first.letters, loaded.untranscribed) == ((), ())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1[:-9], "is not JSON"),
        ("[]", "is not an alignment"),
        (VERSION_1.replace('"version": 1', '"version": 4'), "has format version 4"),
        (VERSION_1.replace('"version": 1', '"version": "1"'), "has format version '1', and .* reads the numbers"),
        (VERSION_1.replace('"spaced": false', '"spaced": false, "letters": [["s", "0", 1]]'), "has no valid 'letters'"),
        (
            VERSION_1.replace('"words"', '"transcript": {"format": "x", "content": ""}, "words"'),
            "has no valid 'format'",
        ),
        (VERSION_1.replace('"start": 0.5', '"start": "0.5"'), "has no valid 'start'"),
        (VERSION_1.replace("0.9", "NaN"), "has no valid 'confidence'"),
        (VERSION_1.replace('"words"', '"w"'), "has no valid 'words'"),
    ],
)
def test_a_file_that_cannot_be_loaded_is_named(tmp_path, text, message):
    (tmp_path / "a.json").write_bytes(text.encode())
    with pytest.raises(ValueError, match=rf"a\.json {message}"):
        wb.Alignment.load(tmp_path / "a.json")


def test_csv_has_no_formula(tmp_path, odd):
    odd.save(tmp_path / "a.csv")
    with open(tmp_path / "a.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert not any(row["text"][0] in "=+-@" for row in rows)
    found = [(row["text"].removeprefix("'"), float(row["start"]), float(row["end"]), row["placed"]) for row in rows]
    assert found == [(word.text, word.start, word.end, str(word.placed).lower()) for word in odd.words]


def test_textgrid(tmp_path, odd):
    need("praatio")
    odd.save(tmp_path / "a.TextGrid")
    words, points = need("tgt").read_textgrid(tmp_path / "a.TextGrid", include_empty_intervals=True).tiers
    assert (words.name, words[0].start_time, words.end_time) == ("words", 0, odd.duration)
    assert all(one.end_time == other.start_time for one, other in itertools.pairwise(words))
    found = [(each.text.replace('""', '"'), each.start_time, each.end_time) for each in words if each.text]
    assert found == [(word.text, word.start, word.end) for word in odd.words if word.placed]
    assert [(point.text, point.time) for point in points] == [("never was said", odd.words[5].end)]


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_subtitles_as_ffmpeg_shows_them(tmp_path, odd, kind):
    need("pysubs2"), need("chardet")
    odd.save(path := tmp_path / f"a.{kind}")
    assert read_transcript(path).text.split() == ODD
    with need("av").open(str(path)) as file:
        packets = [packet for packet in file.demux() if packet.size]
        assert [packet.pts for packet in packets[:2]] == [round(1000 * odd.words[at].start) for at in (0, 9)]
        assert packets[-1].pts + packets[-1].duration == round(1000 * odd.words[-1].end)
        decoded = [each for packet in packets for each in packet.decode()]
        subtitles = [one for each in decoded for one in getattr(each, "rects", [each])]  # older PyAV gives sets of them
        lines = [each.ass.decode().split(",", 8)[8] for each in subtitles]
    text = " ".join(lines).replace("\\N", " ").replace("\u2060", "")
    assert re.sub(r"\\\{(\{\})?", "{", text).split() == ODD


@pytest.fixture
def detailed():
    """With letters, one of which is silent, and with speech that the text lacks."""
    found = said("Know, ~not | | “it”", start=1)
    letters = tuple(map(Interval, "Know", [1, 1, 1.1, 1.25], [1, 1.1, 1.25, 1.25]))
    words = [dataclasses.replace(found.words[0], letters=letters), *found.words[1:]]
    return dataclasses.replace(found, words=words, untranscribed=(Interval("a --> b", 1.5, 2.25),))


def test_letters_and_untranscribed_speech_are_in_the_files(tmp_path, detailed):
    need("praatio"), need("pysubs2"), need("chardet")
    for kind in result.WRITERS:
        detailed.save(tmp_path / f"my talk.aligned.{kind}")
    text = {path.suffix[1:]: path.read_text(encoding="utf-8") for path in tmp_path.iterdir()}
    assert wb.Alignment.load(tmp_path / "my talk.aligned.json") == detailed
    grid = need("tgt").read_textgrid(tmp_path / "my talk.aligned.TextGrid")
    tiers = {
        name: [(each.text, each.start_time, each.end_time) for each in grid.get_tier_by_name(name)]
        for name in ("letters", "untranscribed")
    }
    assert tiers == {"letters": [("Kn", 1, 1.1), ("ow", 1.1, 1.25)], "untranscribed": [("a --> b", 1.5, 2.25)]}
    assert text["ctm"].splitlines() == [
        "my_talk 1 1.000 0.250 Know 0.500",
        ";; untranscribed 1.500 0.750 a --> b",
        "my_talk 1 3.300 0.250 it 0.500",
    ]
    assert "\nNOTE untranscribed speech from 1.500 to 2.250 s: a --&gt; b\n" in text["vtt"]
    assert "\nComment: 0,0:00:01.50,0:00:02.25," in text["ass"]
    assert text["lrc"] == "[00:01.00]Know,\n[00:02.00]\n[00:03.30]not “it”\n[00:04.30]\n"
    assert "a --> b  (untranscribed)" in str(detailed)
    for kind in ("srt", "vtt", "ass", "lrc", "sbv", "txt", "TextGrid"):
        assert read_transcript(tmp_path / f"my talk.aligned.{kind}").text == detailed.text, kind


@pytest.mark.parametrize("kind", ["ass", "lrc", "sbv"])
def test_words_like_markup_come_back_as_they_are(tmp_path, odd, kind):
    need("pysubs2"), need("chardet")
    odd.save(path := tmp_path / f"a.{kind}")
    assert read_transcript(path).text.split() == ODD
    with need("av").open(str(path)) as file:
        assert next(float(each.pts * each.time_base) for each in file.demux()) == 3599


LIKE_LAYOUT = [
    *ODD,
    "[x]",
    "{x}",
    "=",
    "sp",
    "[br]",
    "<em>",
    "Ann:",
    "0:03",
    "[00:01]",
    "la.",
    "la.",
    "|",
    "|",
    "caf\\e'",
]


@pytest.mark.parametrize("kind", ["srt", "vtt", "ass", "lrc", "sbv", "txt", "TextGrid"])
@given(st.lists(st.sampled_from(LIKE_LAYOUT), min_size=1, max_size=12))
@example(["Ann:", "yes.", "|", "Bob:", "no.", "|", "Ann:", "so."])
@example(["la", "|", "la", "la", "|", "la", "la", "la"])
@example(["0", "46797", "she"])
@example(["[Note:", "x]"])
@example(["WEBVTT", "is", "here"])
def test_what_is_saved_reads_back_as_the_same_words(tmp_path, kind, words):
    need("praatio"), need("pysubs2"), need("chardet")
    (alignment := said(" ".join(words), start=1)).save(path := tmp_path / f"a.{kind}")
    assert read_transcript(path).text.split() == alignment.text.split()


@pytest.mark.parametrize("kind", ["srt", "vtt", "ass"])
def test_no_new_cue_has_zero_length(tmp_path, kind):
    words = [Word(text=text, start=1, end=1, confidence=1, placed=True) for text in ("x" * 80 + ".", "Y" * 80)]
    wb.Alignment(words=words, language="en").save(path := tmp_path / f"a.{kind}")
    assert [cue.end > cue.start for cue in need("pysubs2").load(path)] == [True, True]


def test_karaoke_tags_add_up_to_each_words_start_and_end(tmp_path):
    alignment = said("Row, row, row your boat | gently ~down the stream", start=0.123)
    alignment.save(tmp_path / "a.ass")
    found = []
    for event in need("pysubs2").load(tmp_path / "a.ass"):
        time = event.start / 1000
        for ticks, text in re.findall(r"\{\\k(\d+)\}([^{]*)", event.text):
            found += [(time, time + int(ticks) / 100)] * bool(text)
            time += int(ticks) / 100
    assert np.array(found) == pytest.approx(
        np.array([(w.start, w.end) for w in alignment.words if w.placed]), abs=0.0051
    )


def test_plain_text_has_a_line_for_each_sentence(tmp_path):
    said("Dr. J. Grey came, e.g. today. So did I. Yes!").save(tmp_path / "a.txt")
    assert (tmp_path / "a.txt").read_text() == "Dr. J. Grey came, e.g. today.\nSo did I.\nYes!\n"


def test_cues_break_at_pauses_and_punctuation():
    assert shown("We went home together then. It rained all night long | and on") == [
        "We went home together then.",
        "It rained all night long",
        "and on",
    ]
    assert shown("When Mr. Dashwood had considered it, he promised to do all he could") == [
        "When Mr. Dashwood had considered it,/he promised to do all he could"
    ]
    assert shown("Stop there. ~I | know ~not ~said ~here that") == ["Stop there.", "I know that"]
    assert shown("今日 は 東京 に 行き ます。 " * 2, spaced=False) == ["今日は東京に行きます。"] * 2


@given(
    st.lists(st.sampled_from(["a", "word,", "longer.", "Extraordinarily", "|", "x" * 50, "~lost word"]), max_size=60)
)
def test_cues_hold_every_word_once_in_readable_lines_that_never_overlap(words):
    alignment = said(" ".join(words))
    cues = make_captions(alignment.words)
    assert " ".join(line for cue in cues for line in cue.lines).split() == [word.text for word in alignment.words]
    assert all(len(cue.lines) <= 2 and cue.end - cue.start <= 7 for cue in cues)
    assert all(len(line) <= 42 or " " not in line for cue in cues for line in cue.lines)
    assert all(one.start <= one.end <= other.start for one, other in itertools.pairwise(cues))


@pytest.mark.parametrize("kind", result.WRITERS)
def test_no_words_and_a_failure_keeps_the_old_file(tmp_path, odd, kind, monkeypatch):
    need("praatio"), need("pysubs2")
    said("").save(path := tmp_path / f"a.{kind}")
    before = path.read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=rf"No space.*a\.{kind}'$"):
        odd.save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_an_unknown_extension_or_folder(tmp_path, odd):
    with pytest.raises(ValueError, match=r"must end in one of \.json, \.srt"):
        odd.save(tmp_path / "a.wav")
    with pytest.raises(FileNotFoundError, match=r"lost.a\.json'$"):
        odd.save(tmp_path / "lost/a.json")
