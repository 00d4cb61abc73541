"""Splits a person's text into words, and spells each for Whisper. The words keep their spelling and punctuation."""

import unicodedata
from collections.abc import Sequence

import regex

from .. import runtime

Script = Sequence[tuple[str, str]]  # words, each after the space that stands before it, if any

FIGURE = regex.compile(r"(?![<>|~])[\p{N}\p{Sc}\p{Sm}&%@#°]")
_SPOKEN = regex.compile(rf"(?:\p{{L}}|{FIGURE.pattern})\p{{M}}*")
_AFTER_A_BREAK = regex.compile(r"(?<=[^—–….-](?:[—–…]+|-{2,}|\.{3,}))(?=[\p{L}\p{N}])")  # where a reader may pause
_STOP = regex.compile(r"\p{Terminal_Punctuation}")
FULL_STOP = regex.compile(r"\p{Sentence_Terminal}")
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}¿¡]+")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")


def _segments(run: str) -> list[str]:
    """The parts between dashes; or ICU's words, for scripts that are written without spaces."""
    if not _UNSPACED.search(run):
        return _AFTER_A_BREAK.split(run)
    try:
        from icu4py.breakers import WordBreaker
    except ImportError as error:
        runtime.say_once(f"each character of text without spaces is a word, as icu4py cannot be imported ({error})")
        return regex.findall(rf"(?={_UNSPACED.pattern})\X|(?:(?!{_UNSPACED.pattern})\X)+", run)
    return list(WordBreaker(run, ""))


def split(text: str) -> list[tuple[str, str]]:
    """Each word, after the space that stands before it, if any. What cannot be spoken joins a neighbour.

    >>> [word for _, word in split("« Well — it's 9:30 ! »")]
    ['« Well —', "it's", '9:30 ! »']
    """
    words: list[tuple[str, str]] = []
    opened = ""  # what waits for the next word
    for run in text.split():
        if not opened and run.isascii() and run.isalpha():  # most words, and quickly
            words.append((" ", run))
            continue
        for index, segment in enumerate(_segments(run)):
            piece = segment if index else " " + segment
            if _SPOKEN.search(segment):
                word = opened + piece
                words.append((" " * word.startswith(" "), word.lstrip(" ")))
                opened = ""
            elif opened or not words or _OPENING.fullmatch(segment):
                opened += piece
            else:
                words[-1] = (words[-1][0], words[-1][1] + piece)
    if opened:
        space, last = words.pop() if words else (" ", "")
        words.append((space, (last + opened).lstrip(" ")))
    return words


def spoken_part(word: str) -> slice:
    """Where a word is, between the punctuation around it."""
    found = list(_SPOKEN.finditer(word))
    return slice(found[0].start(), found[-1].end()) if found else slice(0, len(word))


def stop_after(word: str) -> str:
    """The comma, full stop or the like that follows it, if any.

    >>> stop_after("(them!),"), stop_after("3.14")
    ('!', '')
    """
    found = _STOP.search(word, spoken_part(word).stop)
    return found[0] if found else ""


def spelling(word: str) -> str:
    """The characters that stand for its sound, in lower case.

    >>> spelling("“Anti-Slavery’s,”")
    "anti slavery's"
    """
    plain = unicodedata.normalize("NFC", word[spoken_part(word)]).lower().replace("’", "'")
    return regex.sub(r"[\p{Pd}\s]+", " ", regex.sub(r"\p{Cf}", "", plain)) or word
