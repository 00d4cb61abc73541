"""`Alignment`, the result of `align`, and its file formats."""

import csv
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .atomic import atomic_write
from .audio import open_local_file
from .subtitles import format_subtitles
from .word import Word, join_words

FORMAT, VERSION = "workbench-alignment", 1
_FIELDS: dict[str, Any] = dict.fromkeys(("start", "end", "confidence"), int | float)
_FIELDS = {"text": str, **_FIELDS, "placed": bool, "spaced": bool}


@dataclass(frozen=True, kw_only=True)
class Alignment:
    """The words of a recording of `duration` seconds, in order. `language` is None if there were none to detect."""

    words: list[Word]
    language: str | None
    duration: float = 0.0

    @property
    def text(self) -> str:
        return join_words(self.words)

    def __str__(self) -> str:
        lines = ["  start     end  confidence  word"]
        for word in self.words:
            note = "" if word.placed else "  (not placed)"
            lines.append(f"{word.start:7.3f} {word.end:7.3f}  {word.confidence:10.2f}  {word.text}{note}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        lost = sum(not word.placed for word in self.words)
        return f"<Alignment: {len(self.words)} words, {lost} not placed, {self.duration:.1f} s, {self.language!r}>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write atomically, in the format that the extension names: .json, .srt, .vtt, .TextGrid or .csv."""
        place = Path(path).expanduser()
        writers = {f".{name.lower()}": writer for name, writer in WRITERS.items()}
        if place.suffix.lower() not in writers:
            raise ValueError(f"{path} must end in one of {', '.join(f'.{name}' for name in WRITERS)}")
        with atomic_write(place) as partial:
            writers[place.suffix.lower()](self, partial)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Alignment":
        """From the JSON that `save` writes."""
        with open_local_file(path) as file:
            try:
                stored = json.load(file)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{path} is not JSON ({error}); only the .json of `save` loads back") from None
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(f"{path} is not an alignment that workbench saved")
        if stored.get("version") != VERSION:
            raise ValueError(f"{path} has format version {stored.get('version')}, and this workbench reads {VERSION}")
        whole = _checked(stored, {"words": list, "language": str | None, "duration": int | float}, f"{path}")
        words = [Word(**_checked(word, _FIELDS, f"word {at} of {path}")) for at, word in enumerate(whole["words"], 1)]
        return cls(words=words, language=whole["language"], duration=whole["duration"])


def _checked(stored: object, fields: dict[str, Any], name: str) -> dict[str, Any]:
    found = {key: stored.get(key, ...) if isinstance(stored, dict) else ... for key in fields}
    for key, value in found.items():
        if not isinstance(value, fields[key]) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f"{name} has no valid {key!r}")
    return found


def _json(alignment: Alignment, path: Path) -> None:
    stored = {"format": FORMAT, "version": VERSION, "language": alignment.language, "duration": alignment.duration}
    text = json.dumps(stored | {"words": alignment.words}, default=vars, ensure_ascii=False, allow_nan=False, indent=1)
    path.write_bytes(f"{text}\n".encode())


def _csv(alignment: Alignment, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "start", "end", "confidence", "placed"])
        for word in alignment.words:
            is_formula = word.text.lstrip("'").startswith(tuple("=+-@\t\r"))  # a spreadsheet would evaluate it
            text = "'" * is_formula + word.text
            writer.writerow([text, word.start, word.end, word.confidence, str(word.placed).lower()])


def _textgrid(alignment: Alignment, path: Path) -> None:
    """Praat's intervals cannot be empty, so words with no duration go into a separate point tier."""
    from praatio import textgrid

    end = max([alignment.duration, 0.001, *(word.end for word in alignment.words)])
    intervals, points = [], dict[float, list[Word]]()
    for word in alignment.words:
        if word.placed and word.end > word.start:
            intervals.append((word.start, word.end, word.text))
        else:
            points.setdefault(word.start, []).append(word)
    grid = textgrid.Textgrid(0, end)
    grid.addTier(textgrid.IntervalTier("words", intervals, 0, end))
    if points:
        marks = [(time, join_words(words)) for time, words in points.items()]
        grid.addTier(textgrid.PointTier("unplaced", marks, 0, end))
    grid.save(str(path), "long_textgrid", includeBlankSpaces=True, minimumIntervalLength=None)


WRITERS: dict[str, Callable[[Alignment, Path], object]] = {
    "json": _json,
    "srt": lambda alignment, path: path.write_bytes(format_subtitles(alignment.words, "srt").encode()),
    "vtt": lambda alignment, path: path.write_bytes(format_subtitles(alignment.words, "vtt").encode()),
    "TextGrid": _textgrid,
    "csv": _csv,
}
