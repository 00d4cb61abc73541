"""Matching a transcript to windows, with no model: the hypothesis is the true text with random errors."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import need
from workbench.alignment.longform.text_matching import TranscriptMatcher
from workbench.io.text import split


def prose(random, count):
    """Made-up words, with a few common ones."""
    common, letters = ["the", "a", "of", "and", "to"], list("etaoinshrdlucmfwypvbg")
    rare = ("".join(random.choice(letters, random.integers(3, 9))) for _ in range(count))
    return [random.choice(common) if random.random() < 0.35 else word for word in rare]


def with_errors(random, words):
    return [word[::-1] if random.random() < 0.15 else word for word in words]


def match(windows, words):
    window_texts = TranscriptMatcher(
        [split(" ".join(window)) for window in windows], split(" ".join(words))
    ).window_words(frozenset())
    positions = [entry.position for window_text in window_texts for entry in window_text if entry.position is not None]
    assert positions == sorted(set(positions))
    return {
        entry.position: at
        for at, window_text in enumerate(window_texts)
        for entry in window_text
        if entry.position is not None
    }, window_texts


@given(st.integers(0, 10_000), st.integers(0, 8), st.integers(0, 8), st.sampled_from([30, 3000]))
def test_it_finds_its_place_after_text_that_is_not_said_and_speech_that_is_not_written(seed, unsaid, unwritten, count):
    random, windows, words, truth = np.random.default_rng(seed), [], [], []
    for at in range(9):
        said = prose(random, 60)
        windows.append(with_errors(random, said))
        extra, written = prose(random, count * (at == unsaid)), said * (at != unwritten or unsaid - at in (0, 1))
        words, truth = words + extra + written, truth + [None] * len(extra) + [at] * len(written)
    found, window_texts = match(windows, words)
    assert sum(found.get(position) != window for position, window in enumerate(truth)) <= 6
    assert all(abs(len(window_text) - 60) <= 4 for window_text in window_texts)


def test_one_sentence_over_and_over_keeps_its_count_after_a_preface():
    random = np.random.default_rng(0)
    sentence, preface, counts = prose(random, 20), prose(random, 2000), random.integers(2, 5, 200)
    found, _ = match([with_errors(random, sentence * count) for count in counts], preface + sentence * counts.sum())
    truth = np.repeat(np.arange(200), 20 * counts)
    assert np.mean([found.get(2000 + position) == window for position, window in enumerate(truth)]) > 0.995


def test_case_accents_digits_and_scripts_without_spaces():
    need("icu4py")
    hypotheses = ["In 1984 Mr. Renee left", "", "今日は東京に行きます", "明日は大阪に帰ります"]
    text = "IN NINETEEN EIGHTY-FOUR, MISTER RENÉE LEFT. 今日は東京へ行きます。明日は大阪に帰ります。"
    _, window_texts = match([[each] for each in hypotheses], [text])
    read = [
        "".join(space + word for (space, word), position, *_ in window_text if position is not None)
        for window_text in window_texts
    ]
    assert read == [
        " IN NINETEEN EIGHTY-FOUR, MISTER RENÉE LEFT.",
        "",
        " 今日は東京へ行きます。",
        "明日は大阪に帰ります。",
    ]


def test_a_text_with_no_punctuation_borrows_whispers():
    _, (window_text,) = match([["He proved it. It was time, then"]], ["he proved it it was time then"])
    assert [entry.word[1] for entry in window_text] == ["he", "proved", "it.", "it", "was", "time,", "then"]


@given(st.lists(st.text("ab .", max_size=30), min_size=1, max_size=4), st.text("ab .", max_size=60))
def test_no_word_is_assigned_twice_whatever_the_hypothesis(hypotheses, text):
    found, window_texts = match([[each] for each in hypotheses], [text])
    assert len(window_texts) == len(hypotheses)
    assert set(found) <= set(range(len(split(text))))
