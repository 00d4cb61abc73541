"""Finds the speech that a transcript lacks, and what Whisper hears there.

Such words are aligned along with the transcript's, as fillers, so that their neighbours do not stretch over them.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein
from scipy.ndimage import binary_opening

from ...io.audio import RATE
from ...io.text import WordList, join, join_unpunctuated
from ...io.word import UNSPOKEN, Interval, join_words, split_between
from ..core.acoustic_features import STEP_SECONDS
from ..core.confidence import ScoredWord
from ..core.recording import Window
from .batching import BatchRunner
from .text_matching import WindowWord, normalise
from .timed_text import CONTEXT, TimedWord, realign, steps, uncovered

_MIN_STEPS = 15  # a shorter word looks like the end of its neighbour
_MIN_LETTERS = 2
_MIN_CONFIDENCE = 0.2  # low, because Whisper may mishear a word and still be right that something is said
SURE_VOICE = 0.8  # a probability of speech that noise and music seldom reach
_MAX_TESTED_WORDS = 3  # a longer run of fillers is real speech, as one misheard word never turns into so many
_MIN_GAIN = 2.0  # in nats of log-likelihood. A word that is really said adds 4 to 20, and any other word lowers it
_MIN_SECONDS = 0.045  # no real word is shorter
_MAX_PAUSE = 1.0  # a longer pause, in seconds, starts a new stretch


def unexplained_voice(words: Sequence[ScoredWord], voice: np.ndarray) -> np.ndarray:
    """Return a mask [steps] of the runs of `voice` that are long enough for a word, and that no word covers."""
    return binary_opening((voice > SURE_VOICE) & uncovered(words, len(voice)), np.ones(_MIN_STEPS))


def _compare(heard: WordList, written: Sequence[ScoredWord]) -> tuple[bool, set[int]]:
    """Compare the words that Whisper hears in a window with those of the text.

    Return two things: whether Whisper hears more letters than are written at any place where the two differ, and the
    indices of the heard words that fall between two adjacent words of the text.
    """
    theirs, ours = [normalise(word) for _, word in heard], [normalise(word.text) for word in written]
    edits = list(Levenshtein.opcodes(ours, theirs))
    hears_more = False
    for _, group in itertools.groupby(edits, lambda edit: edit.tag == "equal"):
        run = list(group)
        heard_letters = sum(map(len, theirs[run[0].dest_start : run[-1].dest_end]))
        hears_more |= heard_letters >= sum(map(len, ours[run[0].src_start : run[-1].src_end])) + _MIN_LETTERS
    triples = zip(edits, edits[1:], edits[2:], strict=False)
    found = (
        edit for before, edit, after in triples if (before.tag, edit.tag, after.tag) == ("equal", "insert", "equal")
    )
    inserted = (at for edit in found for at in range(edit.dest_start, edit.dest_end))
    return hears_more, {at for at in inserted if len(theirs[at]) >= _MIN_LETTERS}


def _lies_in_a_gap(word: ScoredWord, beside: Sequence[ScoredWord], unexplained: np.ndarray, free: np.ndarray) -> bool:
    """Return whether over 60% of a heard word's letters touch the time mask `free`, and it overlaps `unexplained`.

    The result is False if an overlapping word in `beside` contains the heard word's letters, or has a low confidence.
    """
    # Count by letters, or the held end of a sung word would look like another word.
    letters = [free[steps(start, end + 0.01)].any() for _, start, end in word.letters]
    overlapped = (other for other in beside if other.start < word.end and word.start < other.end)
    is_known = any(normalise(word.text) in normalise(other.text) or other.confidence < UNSPOKEN for other in overlapped)
    return bool(sum(letters) > 0.6 * len(letters) and unexplained[steps(word.start, word.end)].any() and not is_known)


def _raises_likelihood(runner: BatchRunner, window: Window, timed: Sequence[TimedWord], run: range) -> bool:
    """Return whether Whisper finds the window's text likelier with the words at the indices `run` than without."""
    words = [entry.word for entry, _ in timed]
    if not any(word.islower() for entry, _ in timed if entry.position is not None for word in entry.word):
        words = [(space, word.lower()) for space, word in words]  # Whisper has seen little text in capitals
    before, heard, after = join(words[: run.start]), words[run.start : run.stop], join(words[run.stop :])
    texts = [before + between + after for between in ("", join_unpunctuated(heard).lower(), join(heard))]
    scores = runner.log_likelihoods(window, texts)
    return max(scores[text] for text in texts[1:]) > scores[texts[0]] + _MIN_GAIN


def drop_unlikely_fillers(
    runner: BatchRunner, windows: Sequence[Window], timed: Sequence[TimedWord]
) -> list[TimedWord]:
    """Drop each short run of fillers that does not make the text likelier, and realign its neighbours.

    Whisper may hear one word as two, such as "find if" for "findeth". The filler would take part of that word's sound.
    """
    middles, ends = [(word.start + word.end) / 2 * RATE for _, word in timed], [window.stop for window in windows]
    kept, spans = list[TimedWord](), []
    for is_filler, group in itertools.groupby(range(len(timed)), lambda at: timed[at][0].position is None):
        if len(run := list(group)) <= _MAX_TESTED_WORDS and is_filler:
            window = windows[min(bisect.bisect(ends, middles[run[0]]), len(windows) - 1)]
            first, after = (bisect.bisect(middles, edge) for edge in window)
            first, after = min(first, run[0]), max(after, run[-1] + 1)
            is_too_brief = timed[run[-1]][1].end - timed[run[0]][1].start < _MIN_SECONDS
            in_window = range(run[0] - first, run[-1] + 1 - first)
            if is_too_brief or not _raises_likelihood(runner, window, timed[first:after], in_window):
                spans.append(slice(len(kept) - CONTEXT, len(kept) + CONTEXT))
                continue
        kept += timed[run[0] : run[-1] + 1]
    return realign(runner, kept, spans, len(runner.recording.samples))


def insert_missing_words(
    runner: BatchRunner, windows: Sequence[Window], timed: Sequence[TimedWord], voice: np.ndarray
) -> list[TimedWord]:
    """Insert, as fillers, single words that Whisper hears and the text lacks.

    Matching the transcript finds missing phrases, but overlooks one word among many that agree.
    """
    words = [word for _, word in timed]
    unexplained, free = unexplained_voice(words, voice), uncovered(words, len(voice))
    middles = [(own := word.letters or [word])[(len(own) - 1) // 2].start for word in words]
    suspects, texts, inserted = [], [], []
    for window, each in zip(windows, runner.transcribe(windows), strict=True):
        start, end = window.start / RATE, window.stop / RATE
        hears_more, extra = _compare(each.words, words[bisect.bisect(middles, start) : bisect.bisect(middles, end)])
        # Most windows have some unexplained voice, such as a breath. Aligning all those again would take much time.
        if extra or (hears_more and unexplained[steps(start, end)].any()):
            suspects.append(window)
            texts.append(each.words)
            inserted.append(extra)
    new: dict[int, list[TimedWord]] = {}
    for heard, extra in zip(runner.align(suspects, texts), inserted, strict=True):
        for index, word in enumerate(heard):
            at = bisect.bisect(middles, (word.start + word.end) / 2)
            is_extra = index in extra and word.end - word.start >= _MIN_STEPS * STEP_SECONDS
            if word.confidence > _MIN_CONFIDENCE and (
                is_extra or _lies_in_a_gap(word, words[max(at - 1, 0) : at + 1], unexplained, free)
            ):
                if is_extra:  # its neighbours' times cover its sound, so insert it after the word heard before it
                    near = range(max(at - 2, 0), min(at + 1, len(words)))
                    before = normalise(heard[max(set(range(index)) - extra)].text)
                    at = max((other + 1 for other in near if normalise(words[other].text) == before), default=at)
                new.setdefault(at, []).append((WindowWord((" " * word.spaced, word.text), None, True), word))
    merged, spans = list[TimedWord](), []
    for at in range(len(timed) + 1):
        if fillers := new.get(at):
            overlaps = (at and words[at - 1].end > fillers[0][1].start) or any(
                word.start < fillers[-1][1].end for word in words[at : at + 1]
            )
            spans += [slice(len(merged) - CONTEXT, len(merged) + len(fillers) + CONTEXT)] if overlaps else []
            merged += fillers
        merged += timed[at : at + 1]
    return realign(runner, merged, spans, len(runner.recording.samples))


def stretches(timed: Sequence[TimedWord]) -> Iterator[Interval]:
    """Yield the runs of fillers as intervals that never overlap, except runs that Whisper seems to have invented."""
    end = 0.0
    for is_filler, run in itertools.groupby(timed, lambda each: each[0].position is None):
        words = [word for _, word in run if is_filler and word.placed]
        for phrase in split_between(words, lambda word, following: following.start - word.end > _MAX_PAUSE):
            if np.mean([word.confidence for word in phrase]) > _MIN_CONFIDENCE and phrase[-1].end > end:
                start, end = max(phrase[0].start, end), phrase[-1].end
                yield Interval(join_words(phrase), start, end)
