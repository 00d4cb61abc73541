"""Reads Praat's TextGrids in each of its four forms: long, short, chronological and binary. praatio reads only two."""

import struct
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import regex

from .labels import NOT_A_WORD
from .word import Interval

BINARY = b"ooBinaryFile"
OPENING = regex.compile(r'File type\s*=\s*"ooTextFile|"ooTextFile|"Praat chronological')
# Praat's trigraphs write a letter as a backslash and two characters, usually the plain letter and an accent mark.
_ACCENTS = dict(zip("`'^~\"o:<,;!", "\u0300\u0301\u0302\u0303\u0308\u030a\u030b\u030c\u0327\u0328\u0307", strict=True))
_LETTERS = dict(regex.findall(r"(\S\S)(\S)", "aeæ AeÆ oeœ o/ø O/Ø l/ł L/Ł d-đ D-Đ h-ħ ssß dhð thþ ThÞ ngŋ ?d¿ !d¡"))
# Praat reads strings and numbers that stand alone, and skips all else. A comment starts with "!".
_TOKEN = regex.compile(
    r'"(?<text>(?:[^"]|"")*+)"|!.*|(?<![^\s=])(?<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?!\S)'
)


class Tier(NamedTuple):
    name: str
    has_intervals: bool  # False for a tier of points, whose entries have start == end
    entries: list[Interval]


class _Text:
    """Reads the values of a TextGrid in one of its three text forms, in order."""

    def __init__(self, source: str) -> None:
        self.tokens: Iterator[Any] = (each for each in _TOKEN.finditer(source) if each.lastgroup)

    def text(self) -> str:
        return str(next(self.tokens)["text"].replace('""', '"'))

    def number(self) -> float:
        return float(next(self.tokens)["number"])

    def count(self) -> int:
        return int(self.number())

    kind = text


class _Binary:
    """Reads the values of a binary TextGrid, in order."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, len(BINARY)

    def take(self, layout: str) -> Any:
        (value,) = struct.unpack_from(f">{layout}", self._data, self._at)
        self._at += struct.calcsize(f">{layout}")
        return value

    def kind(self) -> str:
        return str(self.take(f"{self.take('B')}s").decode("ascii"))

    def text(self) -> str:
        if (length := self.take("H")) != 0xFFFF:
            return str(self.take(f"{length}s").decode("latin-1"))
        units = b""  # UTF-16, but its length counts characters
        for _ in range(self.take("H")):
            units += (unit := self.take("2s")) + (self.take("2s") if unit[0] & 0xFC == 0xD8 else b"")
        return units.decode("utf-16-be")

    def number(self) -> float:
        return float(self.take("d"))

    def count(self) -> int:
        return int(self.take("i"))


def _tiers(reader: _Text | _Binary) -> list[Tier]:
    def heading() -> Tier:
        kind, name, _, _ = reader.kind(), reader.text(), reader.number(), reader.number()
        return Tier(name, kind == "IntervalTier", [])

    def add_entry(tier: Tier) -> None:
        start = reader.number()
        end = reader.number() if tier.has_intervals else start
        tier.entries.append(Interval(reader.text(), start, end))

    chronological = isinstance(reader, _Text) and "chronological" in reader.text()
    if not chronological and not (kind := reader.kind()).startswith("TextGrid"):
        raise ValueError(f"it holds a {kind}")
    reader.number(), reader.number()
    if isinstance(reader, _Binary):
        reader.take("B")  # whether it has tiers
    if chronological and isinstance(reader, _Text):
        tiers = [heading() for _ in range(reader.count())]
        for token in reader.tokens:
            add_entry(tiers[int(token["number"]) - 1])
        return tiers
    tiers = []
    for _ in range(reader.count()):
        tiers.append(heading())
        for _ in range(reader.count()):
            add_entry(tiers[-1])
    return tiers


def _letter(trigraph: regex.Match[str]) -> str:
    """Return the letter that one of Praat's trigraphs stands for, or the trigraph itself if it is not known."""
    accented = unicodedata.normalize("NFC", trigraph[1] + _ACCENTS.get(trigraph[2], trigraph[2]))
    return _LETTERS.get(trigraph[0][1:]) or (accented if len(accented) == 1 else trigraph[0])


def read_words(content: str | bytes, name: str, *, speakers: bool = False) -> list[Interval]:
    """Return the labels of the tier of words, without pauses and noises.

    With `speakers`, there may be such a tier for each speaker, and their labels are merged by time.
    """
    try:
        tiers = _tiers(_Text(content) if isinstance(content, str) else _Binary(content))
    except (StopIteration, struct.error):
        raise ValueError(f"{name} is not a TextGrid, or is cut off") from None
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError):
        raise ValueError(f"{name} is not a TextGrid, or is damaged") from None
    usable = [tier for tier in tiers if tier.has_intervals and not regex.search(r"(?i)(phones?|letters)$", tier.name)]
    named = [tier for tier in usable if regex.search(r"(?i)words?$|^ORT", tier.name)]
    if len(chosen := named or usable) != 1 and not (speakers and named):
        raise ValueError(f"{name} needs one interval tier named 'words', and has {[tier.name for tier in tiers]}")
    unplaced = [tier for tier in tiers if tier.name == "unplaced" and not tier.has_intervals]
    entries = [entry for tier in chosen + unplaced * speakers for entry in tier.entries if entry.text.strip()]
    # Drop noises and decode escapes, unless an "unplaced" tier shows that we wrote the file, with literal words.
    if not (unplaced and speakers):
        spoken = (entry for entry in entries if not NOT_A_WORD.fullmatch(entry.text.strip()))
        entries = [entry._replace(text=regex.sub(r"\\(\S)(\S)", _letter, entry.text)) for entry in spoken]
    return sorted(entries, key=lambda entry: (entry.start, entry.end))
