"""Splits a transcript into words, which keep their spelling and punctuation, and normalises them for alignment."""

import functools
import unicodedata
from collections.abc import Sequence

import regex

WordList = Sequence[tuple[str, str]]  # (leading space or "", word) pairs

DIGIT_OR_SYMBOL = regex.compile(r"(?![<>|~])[\p{N}\p{Sc}\p{Sm}&%@#°]")
_SPOKEN = regex.compile(rf"(?:\p{{L}}|{DIGIT_OR_SYMBOL.pattern})\p{{M}}*")
_AFTER_A_BREAK = regex.compile(r"(?<=[^—–….-](?:[—–…]+|-{2,}|\.{3,}))(?=[\p{L}\p{N}])")  # where a reader may pause
_STOP = regex.compile(r"\p{Terminal_Punctuation}")
SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}")
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}¿¡]+")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")


def _segments(run: str) -> list[str]:
    """Split a run of non-space text at dashes, or with ICU's word breaker for scripts written without spaces."""
    if not _UNSPACED.search(run):
        return _AFTER_A_BREAK.split(run)
    from icu4py.breakers import WordBreaker

    return list(WordBreaker(run, ""))


def split(text: str) -> list[tuple[str, str]]:
    """Returns (leading space or "", word) pairs. Punctuation or an emoji that stands alone joins a neighbouring word.

    >>> [word for _, word in split("« Well — it's 9:30 ! »")]
    ['« Well —', "it's", '9:30 ! »']
    """
    words: list[tuple[str, str]] = []
    pending = ""  # opening punctuation that waits for the next word
    for run in text.split():
        if not pending and run.isascii() and run.isalpha():  # the fast path for most words
            words.append((" ", run))
            continue
        for index, segment in enumerate(_segments(run)):
            piece = segment if index else " " + segment
            if _SPOKEN.search(segment):
                word = pending + piece
                words.append((" " * word.startswith(" "), word.lstrip(" ")))
                pending = ""
            elif pending or not words or _OPENING.fullmatch(segment):
                pending += piece
            else:
                words[-1] = (words[-1][0], words[-1][1] + piece)
    if pending:
        space, last = words.pop() if words else (" ", "")
        words.append((space, (last + pending).lstrip(" ")))
    return words


def spoken_part(word: str) -> slice:
    """The slice of `word` that excludes its leading and trailing punctuation."""
    found = list(_SPOKEN.finditer(word))
    return slice(found[0].start(), found[-1].end()) if found else slice(0, len(word))


@functools.lru_cache(1 << 14)
def trailing_punctuation(word: str) -> str:
    """The punctuation mark that ends the word, if any.

    >>> trailing_punctuation("(them!),"), trailing_punctuation("3.14")
    ('!', '')
    """
    found = _STOP.search(word, spoken_part(word).stop)
    return found[0] if found else ""


@functools.lru_cache(1 << 14)
def ends_sentence(word: str) -> bool:
    return bool(SENTENCE_END.match(trailing_punctuation(word)))


def spelling(word: str) -> str:
    """The word as the aligner feeds it to Whisper: lower case, with no surrounding punctuation.

    >>> spelling("“Anti-Slavery’s,”")
    "anti slavery's"
    """
    plain = unicodedata.normalize("NFC", word[spoken_part(word)]).lower().replace("’", "'")
    return regex.sub(r"[\p{Pd}\s]+", " ", regex.sub(r"\p{Cf}", "", plain)) or word
