"""Deals a transcript out to the windows, by what Whisper heard in each.

A window's script must be what is said in it, or its words would be stretched and squeezed. So it leaves out text that
was not heard, and it holds stand-ins, in Whisper's own words, for speech that the text lacks.
"""

import bisect
import functools
import itertools
import unicodedata
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

import regex
from rapidfuzz.distance import Indel

from ...io.text import FULL_STOP, Script, stop_after
from .anchors import anchors

_REACH = 8  # words from an anchor, or from the likely place of a cut, that are compared letter by letter
_SENTENCE = 7  # likeness. What is missing is usually whole sentences, and one shared word should not reach into them
_WORDS_A_STOP = 30
_stop_after = functools.lru_cache(1 << 14)(stop_after)
_LONG = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{N}\p{Sc}&%@]")  # each is said as several letters


class Line(NamedTuple):
    word: tuple[str, str]  # as the model will read it
    place: int | None  # in the transcript; None for a stand-in
    heard: bool  # whether Whisper heard something like it there,
    missed: bool = False  # or nothing at all


class Stretch(NamedTuple):
    """Heard words, and the words of the text that fall between the same anchors."""

    heard: range
    text: range
    alike: bool


@functools.lru_cache(1 << 14)
def _key(word: str) -> str:
    """What is compared: no case, accents or punctuation, and about as long as the word takes to say."""
    letters = regex.sub(r"[^\p{L}\p{N}\p{Sc}&%@]", "", unicodedata.normalize("NFKD", word.casefold()))
    return _LONG.sub(lambda found: found[0] * 3, letters) or "?"


@functools.lru_cache(1 << 14)
def _ends(word: str) -> bool:
    return bool(FULL_STOP.match(stop_after(word)))


def _likeness(heard: Sequence[str], text: Sequence[str]) -> float:
    """Above 0 where over 55% of the letters agree, which unrelated phrases seldom do."""
    one, other = "".join(heard), "".join(text)
    return len(one) + len(other) - Indel.distance(one, other) / 0.45


def _run_on(heard: Sequence[str], text: Sequence[str], stops: Sequence[Sequence[bool]]) -> tuple[int, int]:
    """How many of the first words of each are alike. `stops` says, for each count of each, if a sentence ends there."""

    def worth(counts: tuple[int, int]) -> float:
        ends = stops[0][counts[0]] + stops[1][counts[1]]
        return _likeness(heard[: counts[0]], text[: counts[1]]) + _SENTENCE * ends * (all(counts) or not any(counts))

    return max(itertools.product(range(min(len(heard), _REACH) + 1), range(min(len(text), _REACH) + 1)), key=worth)


class Match:
    """Of the heard words of each window with a transcript."""

    def __init__(self, windows: Sequence[Script], transcript: Script) -> None:
        self._heard, self._transcript = [word for window in windows for word in window], transcript
        self._cuts = list(itertools.accumulate(map(len, windows)))
        self._heard_keys, self._keys = ([_key(word) for _, word in each] for each in (self._heard, transcript))
        self._stretches = list(self._find())
        self._read = self._punctuated()

    def _find(self) -> Iterator[Stretch]:
        heard, text = self._heard_keys, self._keys
        pairs = [(0, 0), *anchors(heard, text), (len(heard), len(text))]
        heard_stops, text_stops = (
            [True, *(_ends(word) for _, word in each)] for each in (self._heard, self._transcript)
        )
        alike_from = (0, 0)
        for (h, t), (next_h, next_t) in itertools.pairwise(pairs):
            these, those = heard[h:next_h], text[t:next_t]
            if these == those:
                continue
            stops = [heard_stops[h : next_h + 1], text_stops[t : next_t + 1]]
            opening = _run_on(these, those, stops)
            closing = _run_on(these[opening[0] :][::-1], those[opening[1] :][::-1], [each[::-1] for each in stops])
            odd = Stretch(range(h + opening[0], next_h - closing[0]), range(t + opening[1], next_t - closing[1]), False)
            yield Stretch(range(alike_from[0], h), range(alike_from[1], t), True)
            yield Stretch(range(h, odd.heard.start), range(t, odd.text.start), True)
            yield odd
            yield Stretch(range(odd.heard.stop, next_h), range(odd.text.stop, next_t), True)
            alike_from = next_h, next_t
        yield Stretch(range(alike_from[0], len(heard)), range(alike_from[1], len(text)), True)

    def _punctuated(self) -> Script:
        """Stops help to place the words around a pause, so a text that has few borrows those that Whisper heard."""
        read = list(self._transcript)
        if sum(bool(_stop_after(word)) for _, word in read) * _WORDS_A_STOP < len(read):
            for heard, text, alike in self._stretches:
                pairs = zip(reversed(heard), reversed(text), strict=False)
                for word, place in itertools.islice(pairs, alike * (len(text) if len(text) == len(heard) else 1)):
                    if not _stop_after(read[place][1]):
                        read[place] = read[place][0], read[place][1] + _stop_after(self._heard[word][1])
        return read

    def _divide(self, heard: range, text: Sequence[int], cut: int) -> int:
        """How many words of `text` come before the heard word `cut`."""
        these, those = self._heard_keys[heard.start : heard.stop], [self._keys[place] for place in text]
        count = cut - heard.start
        if these == those:
            return count
        running = list(itertools.accumulate(map(len, those), initial=0))
        likely = bisect.bisect_left(running, running[-1] * len("".join(these[:count])) / len("".join(these)))

        def fit(at: int) -> tuple[float, int]:
            before = _likeness(these[max(count - _REACH, 0) : count], those[max(at - _REACH, 0) : at])
            return before + _likeness(these[count : count + _REACH], those[at : at + _REACH]), -abs(at - likely)

        return max(range(max(likely - _REACH, 0), min(likely + _REACH, len(those)) + 1), key=fit)

    def _may_be_said(self, heard: range, text: Sequence[int]) -> bool:
        """Whisper may mishear a name or a number, or drop a word or two, but the lengths stay near each other."""
        said = sum(len(self._heard_keys[word]) for word in heard)
        written = sum(len(self._keys[word]) for word in text)
        return bool(text) and max(said, written) <= 1.5 * min(said, written) + 20

    def scripts(self, refused: Set[int]) -> list[list[Line]]:
        """For each window. The `refused` words of the transcript were tried, and are not said."""
        scripts: list[list[Line]] = [[] for _ in self._cuts]
        for heard, whole, alike in self._stretches:
            text = whole if alike else [place for place in whole if place not in refused]
            if not alike and not self._may_be_said(heard, text):
                for word in heard:
                    scripts[bisect.bisect(self._cuts, word)].append(Line(self._heard[word], None, True))
                continue
            # Words with nothing heard for them go with the word before.
            window = bisect.bisect(self._cuts, heard.start if heard else max(heard.start - 1, 0))
            window, missed = min(window, len(scripts) - 1), not heard
            while text:
                cut = self._cuts[window]
                count = self._divide(heard, text, cut) if cut < heard.stop else len(text)
                scripts[window] += [Line(self._read[place], place, alike, missed) for place in text[:count]]
                heard, text = range(cut, heard.stop), text[count:]
                window = bisect.bisect(self._cuts, cut)
        return scripts
