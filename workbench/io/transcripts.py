"""Text files in, plain words out: whatever their encoding, their line endings, and whether they are subtitles."""

import codecs
import os
from pathlib import Path

import regex

from . import subtitles
from .audio import opened

SUFFIXES = (".txt", ".srt", ".vtt")  # of a recording's transcript, the preferred one first
_MOST = 20_000_000  # characters or bytes. A day of speech has 1.5 million
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# In Windows-1252, a word's last letter and the signs after it can make a character of UTF-8, in some other script.
_BY_CHANCE = r"(?<=[A-Za-z])[^\p{Latin}\p{Common}\p{Inherited}\p{Cs}](?![^\x00-\x7f])"
_STRANGE = regex.compile(r"[À-ÿ]{4}|(?=[^\x00-\x7f]{6})[^\x00-\x7f]*[À-ÿ]|\p{L}[¢-¬¯-³¶¸¹¼-¾ƒ†‡ˆ‰]+\p{L}")
_CONTROL = regex.compile(r"[\x00-\x08\x0e-\x1f]")


def _encoding(data: bytes) -> str | None:
    """None where it can only be Windows-1252 or one of its kin."""
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # In UTF-16, spaces and Latin letters are half zeros, and most other letters half control characters.
    even, odd = (len(half) - len(half.translate(None, bytes(range(9)))) for half in (data[::2], data[1::2]))
    if max(even, odd) > max(4 * min(even, odd), len(data) / 50):
        return "utf-16-le" if odd > even else "utf-16-be"
    text = data.decode(errors="surrogateescape")
    bad, chance = (len(regex.findall(pattern, text)) for pattern in (r"\p{Cs}", _BY_CHANCE))
    good = len(text) - len(text.encode("ascii", "ignore")) - bad - chance
    return "utf-8" if good >= bad and (good or not regex.search(r"[\u07c0-\u07ff]", text)) else None  # ß and a sign


def _decoded(data: bytes, name: str) -> str:
    encoding = _encoding(data)
    try:
        text = data.decode(encoding or "cp1252")
    except UnicodeDecodeError as error:
        if encoding:
            kind = encoding.upper().removesuffix("-SIG")
            raise ValueError(f"{name} is {kind}, but damaged or cut off at byte {error.start}") from None
        text = ""
    if encoding is None:  # Western words have few letters outside ASCII, and no signs inside them
        words = regex.findall(r"\S*[^\x00-\x7f]\S*", text)
        strange = sum(bool(_STRANGE.search(word)) for word in words)
        if not text or strange > len(words) / 8:
            raise ValueError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    text = regex.sub(r"\r+\n|\r", "\n", text).replace("\ufeff", "").rstrip("\x1a")
    if _CONTROL.search(text) or text.startswith(("{\\rtf", "%PDF")):
        raise ValueError(f"{name} is not plain text; save it as UTF-8 text")
    return text


def parse(data: bytes, name: str) -> str:
    """The words of a file's bytes. Subtitles are known by their first lines, whatever they are called."""
    if len(data) > _MOST:
        raise ValueError(f"{name} is over {_MOST // 10**6} MB, far more than a day of speech")
    text, suffix = _decoded(data, name).lstrip(), Path(name).suffix.lower()
    if text.startswith("WEBVTT"):
        return subtitles.words_of_vtt(text, name)
    if regex.match(r"(\d+\s*\n\s*)?\d+:\d+:\d+[,.]\d+ *-->", text):
        return subtitles.words_of_srt(text, name)
    if text and suffix in (".srt", ".vtt"):
        raise ValueError(f"{name} starts neither with WEBVTT nor with a cue; if it is plain text, name it .txt")
    return text


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    with opened(path) as file:
        return file.read(_MOST + 1)


def text_of(text: str | os.PathLike[str]) -> str:
    """A str is the text itself, and a path names a file of it."""
    if isinstance(text, os.PathLike):
        return parse(read_bytes(text), os.fspath(text))
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, a Path or None, got {type(text).__name__}")
    if len(text) > _MOST:
        raise ValueError(f"text has {len(text)} characters, far more than a day of speech")
    if lone := regex.search(r"\p{Cs}", text):
        raise ValueError(f"text holds half of a surrogate pair, at character {lone.start()}")
    if text[-4:].lower() in SUFFIXES and os.path.isfile(text):
        raise ValueError(f"text is the name of a file, and a str is taken as the words themselves; pass Path({text!r})")
    return text
