"""Reads a transcript's words from plain text, subtitles or labels, in any common encoding."""

import codecs
import functools
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import regex
from rapidfuzz.distance import Prefix

from . import labels, plain_text, textgrid
from .audio import open_local_file
from .subtitles import reading
from .subtitles.syntax import JOINER, SYNTAXES, at_line
from .text import join, split

_CONVERTED = {".ttml": "ttml", ".dfxp": "ttml", ".smi": "sami", ".sami": "sami", ".sub": "microdvd"}  # by pysubs2
_SUBTITLES = {".srt": "srt", ".vtt": "vtt", ".ass": "ass", ".ssa": "ass", ".sbv": "sbv", ".lrc": "lrc"}
SUFFIXES = (".txt", *_SUBTITLES, ".lab", ".textgrid", *_CONVERTED)  # in order of preference
REFUSED = (  # their syntax would be aligned as if it were words
    *(".json", ".jsonl", ".csv", ".tsv", ".html", ".htm", ".xml", ".eaf", ".trs", ".ctm", ".stm", ".scc", ".stl"),
    *(".yaml", ".yml", ".rtf", ".doc", ".docx", ".odt", ".pdf", ".epub", ".xlsx"),
)
_STRUCTURED = regex.compile(r'(?i)(?<JSON>(?:\[\s*)?\{\s*"[^"\n]*"\s*:)|(?<HTML><!doctype html|<html)|(?<XML><\?xml)')
_FILE_NAME = regex.compile(
    rf"(?i)(?!.*://)(?:(?:\S+ ){{0,3}}|\S*[/\\].*)\S+(?:{'|'.join(map(regex.escape, SUFFIXES + REFUSED))})"
)
# Excluded from detection: these encodings are very rare, and differ from a common one in only a few letters.
_RARE = (
    "iso8859-3 iso8859-4 iso8859-10 iso8859-14 iso8859-16 johab mac-cyrillic mac-greek mac-iceland mac-latin2 "
    "mac-turkish cp737 cp775 cp855 cp856 cp857 cp858 cp860 cp861 cp862 cp863 cp864 cp865 cp869"
)
_GARBLED = regex.compile(r"\p{Ll}(?=[^\0-\x7f])[\p{Lu}\p{No}\p{So}\p{Sm}\p{Sc}]\p{Ll}")  # as in "c½ur" or "itÕs"
_MIN_SCORE_RATIO = 1.04  # the best encoding must beat the second by this factor, or the file is ambiguous
_MAX_SIZE = 20_000_000  # characters or bytes. A day of speech has 1.5 million


def _normalise_newlines(text: str) -> str:
    """Return the text with line feeds as its only line endings, and with no byte order mark or DOS end-of-file mark."""
    return (
        regex.sub(r"\r++\n?", lambda found: "\n" * (found[0].endswith("\n") or len(found[0])), text)
        .replace("\ufeff", "")
        .rstrip("\x1a")
    )


@dataclass(frozen=True)
class Transcript:
    """Holds a text to align. `content` is a whole subtitle file, or only the words if `format` is "txt"."""

    format: str
    content: str
    by_time: bool = False  # whether its cues are sorted by time, as alignments saved in format version 2 need

    @functools.cached_property
    def lines(self) -> str:
        return _normalise_newlines(self.content)

    @functools.cached_property
    def subtitles(self) -> reading.Subtitles:
        """Return the parsed words and cues. Plain text has no cues."""
        if self.format == "txt":
            return reading.Subtitles([], split(self.lines.replace(JOINER, "")), set(), False)
        return reading.read(self.lines, self.format, self.by_time)

    @property
    def text(self) -> str:
        return join(self.subtitles.words).strip()

    def with_lines(self, lines: str) -> str:
        """Return `lines` with this file's byte order mark and its commonest line ending."""
        ((ending, _),) = Counter(
            regex.findall(r"\r\n?|\n", self.content.replace("\r\r\n", "\r\n")) or "\n"
        ).most_common(1)
        return "\ufeff" * self.content.startswith("\ufeff") + lines.replace("\n", ending)

    def __reduce__(self) -> tuple[type, tuple[str, str, bool]]:
        return Transcript, (self.format, self.content, self.by_time)  # a pickle leaves out the cached properties


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, TypeError):
        raise ValueError(
            f"encoding must be one of Python's, such as 'cp1250' or 'iso-8859-2', got {encoding!r}"
        ) from None


def _detect_encoding(data: bytes, name: str, encoding: str | None) -> str:
    """Return the encoding of `data`, or raise a ValueError if two are about equally likely.

    Unicode is detected reliably, so the user's `encoding` applies only to a file that is not in Unicode.
    """
    import chardet

    eras = chardet.EncodingEra.ALL & ~chardet.EncodingEra.MAINFRAME & ~chardet.EncodingEra.LEGACY_REGIONAL
    guesses = chardet.detect_all(
        data, True, encoding_era=eras, exclude_encodings=_RARE.split(), max_bytes=len(data) or 1
    )
    first = guesses[0]["encoding"] or ""
    if data.startswith(b"{\\rtf") or not (first or encoding):
        raise ValueError(f"{name} is not plain text; save it as UTF-8 text")
    if first.lower().startswith("utf"):
        return first
    if encoding:
        return encoding

    def score(candidate: str, confidence: float) -> float:
        """Return chardet's confidence, raised so that Windows-1252, by far the commonest, wins a near tie."""
        is_favoured = candidate == "Windows-1252" and not _GARBLED.search(data.decode(candidate, "replace"))
        return confidence + min(3 * confidence, 0.025) * is_favoured

    candidates = ((guess["encoding"] or first, guess["confidence"]) for guess in guesses)
    readings = dict[str, tuple[float, str]]()  # the two likeliest texts, each with its score and its encoding
    for scored in sorted(((score(*each), each[0]) for each in candidates), reverse=True):
        if not regex.search(r"[\x80-\x9f]", text := data.decode(scored[1], "replace")):  # no text has those controls
            readings.setdefault(text, scored)
        if len(readings) == 2:
            break
    ranked = list(readings)
    if len(ranked) == 2 and readings[ranked[0]][0] <= _MIN_SCORE_RATIO * readings[ranked[1]][0]:
        at = Prefix.similarity(*ranked)
        both = " and ".join(f"{text[max(at - 8, 0) : at + 8]!r} in {readings[text][1]}" for text in ranked)
        raise ValueError(
            f"{name} is ambiguous {at_line(ranked[0], at)}: it reads {both}. "
            "Name its encoding, with encoding= or --encoding, or save it as UTF-8"
        )
    return readings[ranked[0]][1] if ranked else first


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """Return the text of a file, with its byte order mark if it has one. `name` is used in errors."""
    if len(data) > _MAX_SIZE:
        raise ValueError(f"{name} is over {_MAX_SIZE // 10**6} MB, far more than a day of speech")
    try:
        text = data.decode(chosen := _detect_encoding(data, name, encoding))
    except UnicodeDecodeError as error:
        fault = f"is not {chosen}: that fails" if chosen == encoding else f"is {chosen.upper()}, but damaged or cut off"
        raise ValueError(f"{name} {fault} at byte {error.start}") from None
    has_mark = data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "\ufeff" * has_mark + text.lstrip("\ufeff")


def _from_pysubs2(text: str, kind: str, name: str) -> Transcript:
    """Convert a subtitle format that we do not parse ourselves to ASS."""
    import pysubs2

    try:  # MicroDVD counts frames. The old times are replaced, so a wrong frame rate does no harm
        found = pysubs2.SSAFile.from_string(text, kind, fps=25)
    except Exception as error:  # its parsers raise arbitrary exceptions on a damaged file
        raise ValueError(f"{name} is not valid {kind.upper()} ({error})") from error
    if not found:
        raise ValueError(f"{name} has no {kind.upper()} cues")
    return Transcript("ass", found.to_string("ass"))


def from_text(content: str, name: str) -> Transcript:
    """Parse a transcript. Its content decides the format, and the extension of `name` counts only if that fails."""
    suffix, text = Path(name).suffix.lower(), (lines := _normalise_newlines(content)).lstrip()
    if textgrid.OPENING.match(text) or (text and suffix == ".textgrid"):
        return _from_textgrid(text, name)
    kinds = [kind for kind, syntax in SYNTAXES.items() if regex.search(syntax.opening, text)]
    if text and suffix in _CONVERTED and not kinds:
        return _from_pysubs2(text, _CONVERTED[suffix], name)
    try:
        if kind := next(iter(kinds), _SUBTITLES.get(suffix) if text else None):
            found = Transcript(kind, content)
            if any(cue.stamps for cue in found.subtitles.cues) or kinds:
                return found
            raise ValueError(f"has no {SYNTAXES[kind].name} cue; if it holds only the words, name it .txt")
        if structured := _STRUCTURED.match(text):
            raise ValueError(
                f"is {structured.lastgroup}, which is not read as a transcript; save its words as plain text"
            )
        labelled = labels.words_of(lines, suffix in (".lab", ".wrd"))
        return Transcript("txt", plain_text.words_of(lines).lstrip() if labelled is None else labelled)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None


def _from_textgrid(content: str | bytes, name: str) -> Transcript:
    return Transcript("txt", " ".join(each.text for each in textgrid.read_words(content, name, speakers=True)))


def parse(data: bytes, name: str, encoding: str | None = None) -> Transcript:
    """Decode and parse the bytes of a transcript file called `name`."""
    if (suffix := Path(name).suffix.lower()) in REFUSED:
        raise ValueError(f"{name} is a {suffix} file, which is not read as a transcript; save its words as plain text")
    return (
        _from_textgrid(data, name)
        if data.startswith(textgrid.BINARY)
        else from_text(decode(data, name, encoding), name)
    )


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """Read a local file, up to one byte past the size limit, so that `decode` can refuse it."""
    with open_local_file(path) as file:
        return file.read(_MAX_SIZE + 1)


def read_transcript(text: str | os.PathLike[str] | Transcript, encoding: str | None = None) -> Transcript:
    """Parse `text`: a str is the transcript itself, and a Path names a file that holds it."""
    check_encoding(encoding)
    if isinstance(text, Transcript):
        return text
    if isinstance(text, os.PathLike):
        return parse(read_bytes(text), os.fspath(text), encoding)
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, a Path or None, got {type(text).__name__}")
    if len(text) > _MAX_SIZE:
        raise ValueError(f"text has {len(text)} characters, far more than a day of speech")
    if lone := regex.search(r"\p{Cs}", text):
        raise ValueError(f"text holds half of a surrogate pair, at character {lone.start()}")
    if text[-9:].lower().endswith(SUFFIXES + REFUSED) and os.path.isfile(os.path.expanduser(text)):
        raise ValueError(f"text is the name of a file, and a str is taken as the words themselves; pass Path({text!r})")
    if len(text) < 1000 and _FILE_NAME.fullmatch(text):
        raise FileNotFoundError(
            f"there is no file {text}; pass a Path, or end the text with a full stop if it is spoken"
        )
    return from_text(text, "the text")
