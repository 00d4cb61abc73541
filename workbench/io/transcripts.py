"""Reads a transcript's words from plain text, subtitles or labels, in any common encoding."""

import codecs
import functools
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import regex

from . import textgrid
from .audio import open_local_file
from .subtitles import reading
from .subtitles.syntax import SYNTAXES
from .text import split

_CONVERTED = {".ttml": "ttml", ".dfxp": "ttml", ".smi": "sami", ".sami": "sami", ".sub": "microdvd"}  # by pysubs2
_SUBTITLES = {".srt": "srt", ".vtt": "vtt", ".ass": "ass", ".ssa": "ass", ".sbv": "sbv", ".lrc": "lrc"}
SUFFIXES = (".txt", *_SUBTITLES, ".lab", ".textgrid", *_CONVERTED)  # in order of preference
REFUSED = (  # their syntax would be aligned as if it were words
    *(".json", ".jsonl", ".csv", ".tsv", ".html", ".htm", ".xml", ".eaf", ".trs", ".ctm", ".stm", ".scc", ".stl"),
    *(".yaml", ".yml", ".rtf", ".doc", ".docx", ".odt", ".pdf", ".epub", ".xlsx"),
)
_STRUCTURED = regex.compile(r'(?i)(?<JSON>(?:\[\s*)?\{\s*"[^"\n]*"\s*:)|(?<HTML><!doctype html|<html)|(?<XML><\?xml)')
_LABEL_LINE = regex.compile(r"(?m)^[ \t]*\d+(?:[.,]\d+)?[ \t]+\d+(?:[.,]\d+)?(?:[ \t]+(.*))?$")  # start, end, text
_MAX_SIZE = 20_000_000  # characters or bytes. A day of speech has 1.5 million


def _plain_lines(text: str) -> str:
    return (
        regex.sub(r"\r++\n?", lambda found: "\n" * (found[0].endswith("\n") or len(found[0])), text)
        .replace("\ufeff", "")
        .rstrip("\x1a")
    )


@dataclass(frozen=True)
class Transcript:
    """`content` is a subtitle file as it came, with its line endings; or, if `format` is "txt", just the words."""

    format: str
    content: str

    @functools.cached_property
    def lines(self) -> str:
        return _plain_lines(self.content)

    @functools.cached_property
    def subtitles(self) -> reading.Subtitles:
        """Plain text has no cues."""
        if self.format == "txt":
            return reading.Subtitles([], split(self.lines), set(), False)
        return reading.read(self.lines, self.format)

    @property
    def text(self) -> str:
        return "".join(space + word for space, word in self.subtitles.words).strip()

    def with_lines(self, lines: str) -> str:
        """`lines`, with this file's own byte order mark, and its commonest line ending."""
        ((ending, _),) = Counter(
            regex.findall(r"\r\n?|\n", self.content.replace("\r\r\n", "\r\n")) or "\n"
        ).most_common(1)
        return "\ufeff" * self.content.startswith("\ufeff") + lines.replace("\n", ending)

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return Transcript, (self.format, self.content)  # without what is cached


def decode(data: bytes, name: str) -> str:
    import chardet

    if len(data) > _MAX_SIZE:
        raise ValueError(f"{name} is over {_MAX_SIZE // 10**6} MB, far more than a day of speech")
    guesses = chardet.detect_all(data, True, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data) or 1)
    # Western text with few accents scores about the same in several code pages, of which 1252 is by far the commonest.
    best = max(guesses, key=lambda guess: guess["confidence"] * (2 if guess["encoding"] == "Windows-1252" else 1))
    if not best["encoding"] or data.startswith(b"{\\rtf"):
        raise ValueError(f"{name} is not plain text; save it as UTF-8 text")
    try:
        text = data.decode(best["encoding"])
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{name} is {best['encoding'].upper()}, but damaged or cut off at byte {error.start}"
        ) from None
    has_mark = data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "\ufeff" * has_mark + text.lstrip("\ufeff")


def _from_pysubs2(text: str, kind: str, name: str) -> Transcript:
    import pysubs2

    try:  # MicroDVD counts frames. The old times are replaced, so a wrong frame rate does no harm
        found = pysubs2.SSAFile.from_string(text, kind, fps=25)
    except Exception as error:  # its parsers raise arbitrary exceptions on a damaged file
        raise ValueError(f"{name} is not valid {kind.upper()} ({error})") from error
    if not found:
        raise ValueError(f"{name} has no {kind.upper()} cues")
    return Transcript("ass", found.to_string("ass"))


def _from_labels(text: str, suffix: str) -> Transcript:
    """HTK's, TIMIT's and Audacity's labels have two times before the text of each line."""
    labels, lines = _LABEL_LINE.findall(text), [line for line in text.split("\n") if line.strip()]
    if len(labels) == len(lines) and (len(lines) > 2 or suffix in (".lab", ".wrd") or regex.match(r"0 \d{4,} ", text)):
        text = " ".join(label for label in labels if not textgrid.NOT_A_WORD.fullmatch(label.strip()))
    return Transcript("txt", text)


def parse(data: bytes, name: str) -> Transcript:
    """A format that we read is known by its first lines, whatever the file's extension."""
    if (suffix := Path(name).suffix.lower()) in REFUSED:
        raise ValueError(f"{name} is a {suffix} file, which is not read as a transcript; save its words as plain text")
    content = "" if data.startswith(textgrid.BINARY) else decode(data, name)
    text = _plain_lines(content).lstrip()
    if data.startswith(textgrid.BINARY) or textgrid.OPENING.match(text) or (text and suffix == ".textgrid"):
        return Transcript("txt", " ".join(each.text for each in textgrid.read_words(text or data, name, speakers=True)))
    kinds = [kind for kind, syntax in SYNTAXES.items() if regex.match(syntax.opening, text)]
    if kind := next(iter(kinds), _SUBTITLES.get(suffix) if text else None):
        found = Transcript(kind, content)
        try:
            if found.subtitles.cues or kinds:
                return found
        except ValueError as error:
            raise ValueError(f"{name} is not valid {SYNTAXES[kind].name}: {error}") from None
        raise ValueError(f"{name} has no {SYNTAXES[kind].name} cue; if it holds only the words, name it .txt")
    if text and suffix in _CONVERTED:
        return _from_pysubs2(text, _CONVERTED[suffix], name)
    if structured := _STRUCTURED.match(text):
        raise ValueError(
            f"{name} is {structured.lastgroup}, which is not read as a transcript; save its words as plain text"
        )
    return _from_labels(text, suffix)


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    with open_local_file(path) as file:
        return file.read(_MAX_SIZE + 1)


def read_transcript(text: str | os.PathLike[str] | Transcript) -> Transcript:
    """A str is the transcript itself, and a Path names a file that holds it."""
    if isinstance(text, Transcript):
        return text
    if isinstance(text, os.PathLike):
        return parse(read_bytes(text), os.fspath(text))
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, a Path or None, got {type(text).__name__}")
    if len(text) > _MAX_SIZE:
        raise ValueError(f"text has {len(text)} characters, far more than a day of speech")
    if lone := regex.search(r"\p{Cs}", text):
        raise ValueError(f"text holds half of a surrogate pair, at character {lone.start()}")
    if text[-9:].lower().endswith(SUFFIXES) and os.path.isfile(text):
        raise ValueError(f"text is the name of a file, and a str is taken as the words themselves; pass Path({text!r})")
    return Transcript("txt", text)
