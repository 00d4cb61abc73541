"""Dealing a transcript out to windows, with no model: the heard words are the true ones, spoiled at random."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from workbench.alignment.longform.text_matching import Match
from workbench.io.text import split


def prose(random, count):
    """Made-up words, with a few common ones."""
    common, letters = ["the", "a", "of", "and", "to"], list("etaoinshrdlucmfwypvbg")
    rare = ("".join(random.choice(letters, random.integers(3, 9))) for _ in range(count))
    return [random.choice(common) if random.random() < 0.35 else word for word in rare]


def misheard(random, words):
    return [word[::-1] if random.random() < 0.15 else word for word in words]


def dealt(windows, words):
    scripts = Match([split(" ".join(window)) for window in windows], split(" ".join(words))).scripts(frozenset())
    places = [line.place for script in scripts for line in script if line.place is not None]
    assert places == sorted(set(places))
    return {line.place: at for at, script in enumerate(scripts) for line in script if line.place is not None}, scripts


@given(st.integers(0, 10_000), st.integers(0, 8), st.integers(0, 8), st.sampled_from([30, 3000]))
def test_it_finds_its_place_after_text_that_is_not_said_and_speech_that_is_not_written(seed, unsaid, unwritten, count):
    random, windows, words, truth = np.random.default_rng(seed), [], [], []
    for at in range(9):
        said = prose(random, 60)
        windows.append(misheard(random, said))
        extra, written = prose(random, count * (at == unsaid)), said * (at != unwritten or unsaid - at in (0, 1))
        words, truth = words + extra + written, truth + [None] * len(extra) + [at] * len(written)
    found, scripts = dealt(windows, words)
    assert sum(found.get(place) != window for place, window in enumerate(truth)) <= 6
    assert all(abs(len(script) - 60) <= 4 for script in scripts)


def test_one_sentence_over_and_over_keeps_its_count_after_a_preface():
    random = np.random.default_rng(0)
    sentence, preface, counts = prose(random, 20), prose(random, 2000), random.integers(2, 5, 200)
    found, _ = dealt([misheard(random, sentence * count) for count in counts], preface + sentence * counts.sum())
    truth = np.repeat(np.arange(200), 20 * counts)
    assert np.mean([found.get(2000 + place) == window for place, window in enumerate(truth)]) > 0.995


def test_case_accents_digits_and_scripts_without_spaces():
    heard = ["In 1984 Mr. Renee left", "", "今日は東京に行きます", "明日は大阪に帰ります"]
    text = "IN NINETEEN EIGHTY-FOUR, MISTER RENÉE LEFT. 今日は東京へ行きます。明日は大阪に帰ります。"
    _, scripts = dealt([[each] for each in heard], [text])
    read = ["".join(space + word for (space, word), place, *_ in script if place is not None) for script in scripts]
    assert read == [
        " IN NINETEEN EIGHTY-FOUR, MISTER RENÉE LEFT.",
        "",
        " 今日は東京へ行きます。",
        "明日は大阪に帰ります。",
    ]


def test_a_text_with_no_stops_borrows_whispers():
    _, (script,) = dealt([["He proved it. It was time, then"]], ["he proved it it was time then"])
    assert [line.word[1] for line in script] == ["he", "proved", "it.", "it", "was", "time,", "then"]


@given(st.lists(st.text("ab .", max_size=30), min_size=1, max_size=4), st.text("ab .", max_size=60))
def test_no_word_is_dealt_twice_whatever_was_heard(heard, text):
    found, scripts = dealt([[each] for each in heard], [text])
    assert len(scripts) == len(heard)
    assert set(found) <= set(range(len(split(text))))
