"""Defines `Alignment`, the result of `align`, and writes and reads its file formats."""

import csv
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import regex
from rapidfuzz.distance import Levenshtein

from .. import runtime
from .atomic import atomic_write
from .audio import open_local_file
from .labels import NOT_A_WORD
from .subtitles import layout, retiming, writing
from .subtitles.syntax import JOINER, SYNTAXES
from .text import is_sentence_break, spoken_part
from .transcripts import Transcript, from_text
from .word import Interval, Word, join_words, split_between

FORMAT, VERSION = "workbench-alignment", 3
_FIELDS: dict[str, Any] = dict.fromkeys(("start", "end", "confidence"), int | float)
_FIELDS = {"text": str, **_FIELDS, "placed": bool, "spaced": bool}


@dataclass(frozen=True, kw_only=True)
class Alignment:
    """Holds the timed words of a recording of `duration` seconds, in order.

    `language` is None if there was no speech to detect it from.
    """

    words: list[Word]
    language: str | None
    duration: float = 0.0
    untranscribed: tuple[Interval, ...] = ()  # the speech that the text lacks, as Whisper heard it
    _transcript: Transcript | None = field(default=None, repr=False)  # kept for subtitles and lyrics
    _recording: str | None = field(default=None, repr=False, compare=False)  # the audio file's stem

    @property
    def text(self) -> str:
        return join_words(self.words)

    def __str__(self) -> str:
        lines = ["  start     end  confidence  word"]
        for word in self.words:
            note = "" if word.placed else "  (not placed)"
            lines.append(f"{word.start:7.3f} {word.end:7.3f}  {word.confidence:10.2f}  {word.text}{note}")
        lines += [
            f"{start:7.3f} {end:7.3f}  {'':10}  {text}  (untranscribed)" for text, start, end in self.untranscribed
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        lost = sum(not word.placed for word in self.words)
        more = f", {len(self.untranscribed)} untranscribed stretches" * bool(self.untranscribed)
        return (
            f"<Alignment: {len(self.words)} words, {lost} not placed{more}, {self.duration:.1f} s, {self.language!r}>"
        )

    def save(self, path: str | os.PathLike[str], *, rewrap: bool = False) -> None:
        """Write atomically, in the format that the extension names.

        If the text came from subtitles, their cues are kept, and only get new times. `rewrap` makes new cues instead.
        """
        place = Path(path).expanduser()
        writers = {f".{name.lower()}": writer for name, writer in WRITERS.items()}
        if place.suffix.lower() not in writers:
            raise ValueError(f"{path} must end in one of {', '.join(f'.{name}' for name in WRITERS)}")
        with atomic_write(place) as partial:
            forget = rewrap and place.suffix.lower() != ".json"
            writers[place.suffix.lower()](replace(self, _transcript=None) if forget else self, partial)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Alignment":
        """Read an alignment from the JSON that `save` writes, in any version of the format."""
        with open_local_file(path) as file:
            try:
                stored = json.load(file)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{path} is not JSON ({error}); only the .json of `save` loads back") from None
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(f"{path} is not an alignment that workbench saved")
        if (version := stored.get("version")) not in range(1, VERSION + 1):
            raise ValueError(
                f"{path} has format version {version!r}, and this workbench reads the numbers 1 to {VERSION}"
            )
        whole = _checked(stored, {"words": list, "language": str | None, "duration": int | float}, f"{path}")
        words = []
        for at, word in enumerate(whole.pop("words"), 1):
            fields = _checked(word, _FIELDS, name := f"word {at} of {path}")
            words.append(Word(**fields, letters=_intervals(word, "letters", name)))
        if (transcript := stored.get("transcript")) is not None:
            fields = _checked(transcript, {"format": str, "content": str}, f"the transcript of {path}")
            transcript = Transcript(**fields, by_time=version == 2 or transcript.get("by_time") is True)
            if transcript.format not in ("txt", *SYNTAXES):
                raise ValueError(f"the transcript of {path} has no valid 'format'")
        whole |= {"untranscribed": _intervals(stored, "untranscribed", f"{path}"), "_transcript": transcript}
        recording = _checked({"recording": None} | stored, {"recording": str | None}, f"{path}")["recording"]
        return cls(words=words, **whole, _recording=recording)


def _intervals(stored: dict[str, Any], key: str, name: str) -> tuple[Interval, ...]:
    """Return the list of [text, start, end] at `stored[key]` as intervals, or raise a ValueError about `name`."""
    try:
        found = tuple(Interval(*each) for each in stored.get(key, ()))
        if all(isinstance(text, str) and math.isfinite(start + end) for text, start, end in found):
            return found
    except TypeError:
        pass
    raise ValueError(f"{name} has no valid {key!r}")


def _checked(stored: object, fields: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the values of `stored` for the keys of `fields`, after checking each against its type in `fields`."""
    found = {key: stored.get(key, ...) if isinstance(stored, dict) else ... for key in fields}
    for key, value in found.items():
        if not isinstance(value, fields[key]) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f"{name} has no valid {key!r}")
    return found


def _json(alignment: Alignment, path: Path) -> None:
    stored: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "recording": alignment._recording,
        "language": alignment.language,
        "duration": alignment.duration,
    }
    source = alignment._transcript
    stored["transcript"] = source and {"format": source.format, "content": source.content, "by_time": source.by_time}
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
    lines = [f" {encode(key)}: {encode(value)}" for key, value in stored.items()]
    words = ({key: getattr(word, key) for key in (*_FIELDS, "letters")} for word in alignment.words)
    for key, items in (("untranscribed", alignment.untranscribed), ("words", words)):
        lines.append(f' "{key}": [' + ",".join(f"\n  {encode(item)}" for item in items) + "\n ]")  # one to a line
    path.write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode(errors="replace"))


def spreadsheet_text(text: str) -> str:
    """Return the text, with an apostrophe in front if a spreadsheet would evaluate it as a formula."""
    return "'" * text.lstrip("'").startswith(tuple("=+-@\t\r")) + text


def _csv(alignment: Alignment, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "start", "end", "confidence", "placed"])
        for word in alignment.words:
            writer.writerow(
                [spreadsheet_text(word.text), word.start, word.end, word.confidence, str(word.placed).lower()]
            )


def _merge_empty_intervals(intervals: tuple[Interval, ...]) -> list[Interval]:
    """Merge each interval of no duration, such as a silent letter, into the next one, or at the end into the last."""
    found, pending = list[Interval](), ""
    for text, start, end in intervals:
        pending += text
        if end > start:
            found.append(Interval(pending, start, end))
            pending = ""
    return [*found[:-1], *(last._replace(text=last.text + pending) for last in found[-1:])]


def _textgrid(alignment: Alignment, path: Path) -> None:
    """Write a TextGrid. Praat's intervals cannot be empty, so words with no duration go into a separate point tier."""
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
    # An "unplaced" tier also tells our reader to take every label literally, and not as a pause, noise or trigraph.
    if points or any(NOT_A_WORD.fullmatch(word.text) or "\\" in word.text for word in alignment.words):
        marks = [(time, join_words(words)) for time, words in points.items()]
        grid.addTier(textgrid.PointTier("unplaced", marks, 0, end))
    letters = [letter for word in alignment.words if word.placed for letter in _merge_empty_intervals(word.letters)]
    for name, entries in (("letters", letters), ("untranscribed", _merge_empty_intervals(alignment.untranscribed))):
        if entries:
            grid.addTier(textgrid.IntervalTier(name, [(start, stop, text) for text, start, stop in entries], 0, end))
    grid.save(str(path), "long_textgrid", includeBlankSpaces=True, minimumIntervalLength=None)


def _ctm(alignment: Alignment, path: Path) -> None:
    """Write NIST's CTM: recording, channel, start, duration, word, confidence. No field may hold white space."""
    name = "_".join((alignment._recording or path.stem.removesuffix(".aligned")).split()).lstrip(";")
    lines = [
        (start, f";; untranscribed {start:.3f} {end - start:.3f} {text}\n")
        for text, start, end in alignment.untranscribed
    ]
    for word in (word for word in alignment.words if word.placed):
        text = "_".join(word.text[spoken_part(word.text)].split())
        lines.append(
            (word.start, f"{name} 1 {word.start:.3f} {word.end - word.start:.3f} {text} {word.confidence:.3f}\n")
        )
    path.write_bytes(
        "".join(line for _, line in sorted(lines, key=lambda each: each[0])).encode(errors="surrogateescape")
    )


def transcript_of(alignment: Alignment) -> tuple[Transcript | None, list[Word]]:
    """Return the subtitles or lyrics that the words came from, if any, and a timed word for each word in them."""
    source, words = alignment._transcript, alignment.words
    # A result of format version 2 may lack some lines and count speakers as words, so its words are matched up first.
    if source and source.by_time:
        own = [Word(text=text, start=0, end=0, confidence=0, placed=False) for _, text in source.subtitles.words]
        for edit in Levenshtein.opcodes([word.text for word in own], [word.text for word in words]):
            if edit.tag in ("equal", "replace"):
                own[edit.src_start : edit.src_end] = words[edit.dest_start : edit.dest_end]
        return source, own
    if source and len(source.subtitles.words) != len(words):
        runtime.warn_once("words were added to an alignment or removed from it, so its cues and lines are made anew")
        return None, words
    return source, words


def _escaped(text: str) -> str:
    """Insert invisible word joiners at line starts, in times and after "[", so that nothing reads back as markup."""
    return regex.sub(r"(?m)^(?=.)|(?<=\d)(?=[:.]\d)|(?<=\[)", JOINER, text)


def _reads_back(content: str, kind: str, text: str) -> bool:
    """Return whether reading `content` in the format `kind` gives `text` again.

    It may not, because words can look like markup: "Ann:" like a speaker, or a repeated line like a rolling caption.
    """
    try:
        return "".join(from_text(content, f"a.{kind}").text.split()) == "".join(text.split())
    except ValueError:
        return False


def _txt(alignment: Alignment, path: Path) -> None:
    """Write a line for each sentence. Text that came in short lines, as lyrics do, keeps its lines."""
    source, _ = transcript_of(alignment)
    sentences = split_between(alignment.words, lambda word, following: is_sentence_break(word.text, following.text))
    lines = [source.lines.strip()] if source and source.format == "txt" else map(join_words, sentences)
    text = "".join(f"{line}\n" for line in lines)
    path.write_bytes((text if _reads_back(text, "txt", text.replace(JOINER, "")) else _escaped(text)).encode())


def _subtitles(kind: str) -> Callable[[Alignment, Path], object]:
    """Return the writer for one subtitle format. It retimes or converts the source's cues, or else makes new ones."""

    def text(alignment: Alignment) -> str:
        (source, words), write = transcript_of(alignment), writing.WRITERS[kind]
        if source and source.format == kind:
            return source.with_lines(retiming.retimed(source.lines, kind, source.subtitles, words))
        if source and source.format != "txt":
            return write(list(writing.converted(source.lines, source.subtitles, words)), alignment.untranscribed)
        if source and kind in ("ass", "lrc"):
            captions = layout.verse_captions(source.lines, words)
        else:
            captions = layout.make_captions(words)
        written = write(captions, alignment.untranscribed)
        if _reads_back(written, kind, "".join(line for caption in captions for line in caption.lines)):
            return written
        for caption in captions:
            caption.runs[:] = [run._replace(text=_escaped(run.text)) if run.word else run for run in caption.runs]
        return write(captions, alignment.untranscribed)

    return lambda alignment, path: path.write_bytes(text(alignment).encode())


WRITERS: dict[str, Callable[[Alignment, Path], object]] = {
    "json": _json,
    "srt": _subtitles("srt"),
    "vtt": _subtitles("vtt"),
    "TextGrid": _textgrid,
    "csv": _csv,
    **{kind: _subtitles(kind) for kind in ("ass", "lrc", "sbv")},
    "ctm": _ctm,
    "txt": _txt,
}
