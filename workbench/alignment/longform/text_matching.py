"""Assigns the transcript's words to windows, by matching them with Whisper's rough transcription (the hypothesis).

Forced alignment stretches or squeezes words unless a window's text is exactly what is spoken in it. So a window's text
leaves out transcript words that were not spoken, and has filler words from the hypothesis where the transcript lacks
some speech.
"""

import bisect
import functools
import itertools
import unicodedata
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

import regex
from rapidfuzz.distance import Indel

from ...io.text import WordList, ends_sentence, shortened, trailing_punctuation
from .anchors import anchors

_CONTEXT = 8  # words next to an anchor or a window boundary that are compared letter by letter
_SENTENCE_BONUS = 7  # missing text is usually whole sentences, so prefer a match that ends at a sentence boundary
_WORDS_PER_PUNCTUATION = 30  # a transcript with fewer marks than one in this many words counts as unpunctuated
# characters that take as long to say as several letters
_MULTI_SOUND = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{N}\p{Sc}&%@]")
_SIGN = regex.compile(r"[A-Z0-9][,.]?")


class WindowWord(NamedTuple):
    """Holds one word of a window's text, and whether it came from the transcript or from the hypothesis."""

    word: tuple[str, str]  # (leading space, text), as the model will read it
    position: int | None  # in the transcript, or None for a filler word
    recognised: bool  # the hypothesis has something similar here
    omitted: bool = False  # the hypothesis has nothing at all here


class Span(NamedTuple):
    """A span pairs a range of the hypothesis with the range of the transcript that lies between the same anchors."""

    hyp: range
    text: range
    similar: bool


@functools.lru_cache(1 << 14)
def normalise(word: str) -> str:
    """Return the word as it is compared: without case, accents or punctuation, and about as long as it takes to say."""
    letters = regex.sub(r"[^\p{L}\p{N}\p{Sc}&%@]", "", unicodedata.normalize("NFKD", shortened(word).casefold()))
    return _MULTI_SOUND.sub(lambda found: found[0] * 3, letters) or "?"


def _join_signs(words: WordList) -> WordList:
    """Make one word of each run of three or more single capitals or digits, keeping the spaces between them.

    Whisper transcribes a spelled-out code as "A B 1", where a transcript has "AB1".
    """
    joined: list[tuple[str, str]] = []
    for is_sign, group in itertools.groupby(words, lambda word: bool(_SIGN.fullmatch(word[1]))):
        run = list(group)
        joined += [(run[0][0], " ".join(word for _, word in run))] if is_sign and len(run) > 2 else run
    return joined


def _similarity(hyp: Sequence[str], text: Sequence[str]) -> float:
    """Return a score that is positive if over 55% of the letters match, which is rare for unrelated phrases."""
    one, other = "".join(hyp), "".join(text)
    return len(one) + len(other) - Indel.distance(one, other) / 0.45


def _similar_prefix(hyp: Sequence[str], text: Sequence[str], stops: Sequence[Sequence[bool]]) -> tuple[int, int]:
    """Return how many leading words of each side are similar.

    `stops[side][n]` says if a sentence ends after n words.
    """

    def score(counts: tuple[int, int]) -> float:
        ends = (stops[0][counts[0]] + stops[1][counts[1]]) * (all(counts) or not any(counts))
        return _similarity(hyp[: counts[0]], text[: counts[1]]) + _SENTENCE_BONUS * ends

    return max(itertools.product(range(min(len(hyp), _CONTEXT) + 1), range(min(len(text), _CONTEXT) + 1)), key=score)


def _split_point(hyp: Sequence[str], text: Sequence[str], heard: range, likely: range) -> int:
    """Return the index in `text` at which a window's words end, searching near the end of `likely`.

    `heard` is the window's range of the hypothesis.
    """
    before, after = hyp[max(heard.stop - _CONTEXT, heard.start) : heard.stop], hyp[heard.stop : heard.stop + _CONTEXT]

    def fit(at: int) -> tuple[float, int]:
        earlier, later = text[max(at - _CONTEXT, likely.start) : at], text[at : at + _CONTEXT]
        return _similarity(before, earlier) + _similarity(after, later), -abs(at - likely.stop)

    return max(range(max(likely.stop - _CONTEXT, likely.start), min(likely.stop + _CONTEXT, len(text)) + 1), key=fit)


class TranscriptMatcher:
    """Matches the hypotheses of all windows with the transcript."""

    def __init__(self, windows: Sequence[WordList], transcript: WordList) -> None:
        windows = [_join_signs(window) for window in windows] if transcript else windows
        self._hyp, self._transcript = [word for window in windows for word in window], transcript
        self._cuts = list(itertools.accumulate(map(len, windows)))
        self._hyp_keys, self._keys = ([normalise(word) for _, word in each] for each in (self._hyp, transcript))
        self._spans = list(self._find_spans())
        self._model_input = self._punctuated()

    def _find_spans(self) -> Iterator[Span]:
        """Yield spans that cover both sides in order, each either similar or different."""
        hyp, text = self._hyp_keys, self._keys
        pairs = [(0, 0), *anchors(hyp, text), (len(hyp), len(text))]
        hyp_stops = [True, *(ends_sentence(word) for _, word in self._hyp)]
        text_stops = [True, *(ends_sentence(word) for _, word in self._transcript)]
        similar_from = (0, 0)
        for (h, t), (next_h, next_t) in itertools.pairwise(pairs):
            hyp_part, text_part = hyp[h:next_h], text[t:next_t]
            if hyp_part == text_part:
                continue
            stops = [hyp_stops[h : next_h + 1], text_stops[t : next_t + 1]]
            opening = _similar_prefix(hyp_part, text_part, stops)
            reversed_rest = hyp_part[opening[0] :][::-1], text_part[opening[1] :][::-1]
            closing = _similar_prefix(*reversed_rest, [each[::-1] for each in stops])
            middle = range(h + opening[0], next_h - closing[0]), range(t + opening[1], next_t - closing[1])
            different = Span(*middle, False)
            yield Span(range(similar_from[0], h), range(similar_from[1], t), True)
            yield Span(range(h, different.hyp.start), range(t, different.text.start), True)
            yield different
            yield Span(range(different.hyp.stop, next_h), range(different.text.stop, next_t), True)
            similar_from = next_h, next_t
        yield Span(range(similar_from[0], len(hyp)), range(similar_from[1], len(text)), True)

    def _punctuated(self) -> WordList:
        """Return the transcript, with the hypothesis's punctuation if it has little of its own.

        Punctuation helps to align the words around pauses.
        """
        words = list(self._transcript)
        if sum(bool(trailing_punctuation(word)) for _, word in words) * _WORDS_PER_PUNCTUATION < len(words):
            for hyp, text, similar in self._spans:
                pairs = zip(reversed(hyp), reversed(text), strict=False)
                for word, index in itertools.islice(pairs, similar * (len(text) if len(text) == len(hyp) else 1)):
                    if not trailing_punctuation(words[index][1]):
                        words[index] = words[index][0], words[index][1] + trailing_punctuation(self._hyp[word][1])
        return words

    def _by_window(self, hyp: range, text: Sequence[int]) -> Iterator[tuple[int, Sequence[int]]]:
        """Divide the transcript positions `text` among the windows that `hyp` runs through.

        Yield each window's index, and its share of the positions.
        """
        # Words that the hypothesis omits go into the window of the preceding word.
        window = min(bisect.bisect(self._cuts, hyp.start if hyp else max(hyp.start - 1, 0)), len(self._cuts) - 1)
        h = t = 0  # the words of each side that are in earlier windows
        if self._cuts[window] < hyp.stop:
            ours, theirs = [self._keys[index] for index in text], self._hyp_keys[hyp.start : hyp.stop]
            text_at, hyp_at = (list(itertools.accumulate(map(len, each), initial=0)) for each in (ours, theirs))
            while (cut := self._cuts[window] - hyp.start) < len(hyp):
                share = (hyp_at[cut] - hyp_at[h]) / (hyp_at[-1] - hyp_at[h])
                likely = bisect.bisect_left(text_at, text_at[t] + share * (text_at[-1] - text_at[t]), t)
                split = _split_point(theirs, ours, range(h, cut), range(t, likely))
                yield window, text[t:split]
                h, t, window = cut, split, bisect.bisect(self._cuts, self._cuts[window])
        yield window, text[t:]

    def _could_be_misheard(self, hyp: range, text: Sequence[int]) -> bool:
        """Return whether two differing runs are about equally long, as when Whisper mishears or drops a word."""
        hyp_length = sum(len(self._hyp_keys[word]) for word in hyp)
        text_length = sum(len(self._keys[word]) for word in text)
        return bool(text) and max(hyp_length, text_length) <= 1.5 * min(hyp_length, text_length) + 20

    def window_words(self, rejected: Set[int] = frozenset()) -> list[list[WindowWord]]:
        """Return each window's text.

        `rejected` has the positions of transcript words that were found not to be spoken.
        """
        window_words: list[list[WindowWord]] = [[] for _ in self._cuts]
        for hyp, whole, similar in self._spans:
            text = whole if similar else [index for index in whole if index not in rejected]
            if not similar and not self._could_be_misheard(hyp, text):
                for word in hyp:
                    window_words[bisect.bisect(self._cuts, word)].append(WindowWord(self._hyp[word], None, True))
                continue
            for window, own in self._by_window(hyp, text):
                window_words[window] += [WindowWord(self._model_input[at], at, similar, not hyp) for at in own]
        return window_words
