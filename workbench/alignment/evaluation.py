"""Scores word times against labelled clips."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import regex

from ..io import textgrid
from ..io.audio import RATE, SUFFIXES
from ..io.labels import NOT_A_WORD
from ..io.text import split
from ..io.transcripts import decode, read_bytes, read_transcript
from ..io.word import Interval

LIMITS = (20, 50, 100)  # ms
_LABELS = (".wrd", ".textgrid")


class Clip(NamedTuple):
    audio: Path
    labels: list[Interval]
    text: str  # `split` gives one word per label, or more in a script without spaces


def _from_timit(path: Path) -> list[Interval]:
    labels = []
    for number, line in enumerate(decode(read_bytes(path), path.name).lstrip("\ufeff").splitlines(), 1):
        if found := regex.fullmatch(r"\s*([0-9]+)\s+([0-9]+)(?:\s+(.*?))?\s*", line):
            labels.append(Interval(found[3] or "", int(found[1]) / RATE, int(found[2]) / RATE))
        elif line.strip():
            raise ValueError(f"line {number} of {path.name} is not 'first sample, last sample, word'")
    return labels


def _from_praat(path: Path) -> list[Interval]:
    data = read_bytes(path)
    content = data if data.startswith(textgrid.BINARY) else decode(data, path.name)
    return textgrid.read_words(content, path.name)


def _normalise(text: str) -> str:
    return regex.sub(r"[^\p{L}\p{N}]", "", text.casefold())


def _clip_text(labels: Sequence[Interval], transcript: Path | None) -> str:
    """Return the transcript, which has punctuation, if its words match the labels. Otherwise join the labels."""
    if transcript:
        text = read_transcript(transcript).text
        for candidate in (text, regex.sub(r"\p{Pd}", " ", text)):
            if [_normalise(word) for _, word in split(candidate)] == [_normalise(label.text) for label in labels]:
                return candidate
    return " ".join(label.text for label in labels)


def label_files(folder: Path) -> list[Path]:
    """Return the label files in a folder tree. A clip that has both a .wrd and a TextGrid counts once."""
    found = sorted(path for path in folder.rglob("*") if path.suffix.lower() in _LABELS and path.is_file())
    return list({path.with_suffix(""): path for path in found}.values())


def clip_of(path: Path) -> Clip:
    """Read a label file, and find the audio and the transcript of the same name beside it."""
    beside = {other.suffix.lower(): other for other in path.parent.iterdir() if other.stem == path.stem}
    if not (audio := next((beside[suffix] for suffix in SUFFIXES if suffix in beside), None)):
        raise ValueError(f"there is no {path.stem}.wav, or other audio of that name")
    labels = (_from_timit if path.suffix.lower() == ".wrd" else _from_praat)(path)
    labels = [label for label in labels if not NOT_A_WORD.fullmatch(label.text.strip())]
    return Clip(audio, labels, _clip_text(labels, beside.get(".txt")))


def errors(times: Sequence[tuple[float, float]], labels: Sequence[Interval]) -> list[float]:
    """Return the error in ms at each label's start and end. A label may span several of `split`'s words."""
    ends = list(itertools.accumulate((len(split(label.text)) for label in labels), initial=0))
    if ends[-1] != len(times):
        raise ValueError(f"the labels hold {ends[-1]} words, and the text {len(times)}")
    return [
        round(1000 * abs(difference), 6)
        for label, (first, after) in zip(labels, itertools.pairwise(ends), strict=True)
        for difference in (times[first][0] - label.start, times[after - 1][1] - label.end)
    ]


def table(errors_by_method: dict[str, list[float]]) -> str:
    """Format each method's errors as a row of a table.

    >>> print(table({"ours": [5, 20, 30, 145]}))
    method          mean    median   <= 20 ms   <= 50 ms  <= 100 ms
    ours         50.0 ms   25.0 ms      50.0%      75.0%      75.0%
    """
    row = "{:<10}{:>10}{:>10}{:>11}{:>11}{:>11}".format
    lines = [row("method", "mean", "median", *(f"<= {limit} ms" for limit in LIMITS))]
    for method, found in errors_by_method.items():
        shares = (f"{np.mean(np.array(found) <= limit):.1%}" for limit in LIMITS)
        lines.append(row(method, f"{np.mean(found):.1f} ms", f"{np.median(found):.1f} ms", *shares))
    return "\n".join(lines)
