"""Reads a transcript's words from a plain text or subtitle file, in any common encoding."""

import os
from pathlib import Path

import regex

from .audio import open_local_file
from .subtitles import subtitle_text

SUFFIXES = (".txt", ".srt", ".vtt")  # in order of preference
_MAX_SIZE = 20_000_000  # characters or bytes. A day of speech has 1.5 million


def _decode(data: bytes, name: str) -> str:
    import chardet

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
    return regex.sub(r"\r+\n|\r", "\n", text).replace("\ufeff", "").rstrip("\x1a")


def parse(data: bytes, name: str) -> str:
    """The words in a file's bytes. Subtitles are recognised by their first lines, whatever the file's extension."""
    if len(data) > _MAX_SIZE:
        raise ValueError(f"{name} is over {_MAX_SIZE // 10**6} MB, far more than a day of speech")
    text = _decode(data, name).lstrip()
    if text.startswith("WEBVTT"):
        return subtitle_text(text, "vtt", name)
    if regex.match(r"(\d+\s*\n\s*)?\d+:\d+:\d+[,.]\d+ *-->", text):
        return subtitle_text(text, "srt", name)
    if text and Path(name).suffix.lower() in (".srt", ".vtt"):
        raise ValueError(f"{name} starts neither with WEBVTT nor with a cue; if it is plain text, name it .txt")
    return text


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    with open_local_file(path) as file:
        return file.read(_MAX_SIZE + 1)


def read_transcript(text: str | os.PathLike[str]) -> str:
    """A str is the transcript itself, and a Path names a file that holds it."""
    if isinstance(text, os.PathLike):
        return parse(read_bytes(text), os.fspath(text))
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, a Path or None, got {type(text).__name__}")
    if len(text) > _MAX_SIZE:
        raise ValueError(f"text has {len(text)} characters, far more than a day of speech")
    if lone := regex.search(r"\p{Cs}", text):
        raise ValueError(f"text holds half of a surrogate pair, at character {lone.start()}")
    if text[-4:].lower() in SUFFIXES and os.path.isfile(text):
        raise ValueError(f"text is the name of a file, and a str is taken as the words themselves; pass Path({text!r})")
    return text
