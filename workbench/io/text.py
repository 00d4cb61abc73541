"""Splits a transcript into words, which keep their spelling and punctuation, and normalises them for alignment."""

import functools
import re
import unicodedata
from collections.abc import Sequence

import regex

WordList = Sequence[tuple[str, str]]  # (leading space or "", word) pairs

DIGIT_OR_SYMBOL = regex.compile(r"(?![<>|~])[\p{N}\p{Sc}\p{Sm}&%@#°]")
_SPOKEN = regex.compile(rf"(?:\p{{L}}|{DIGIT_OR_SYMBOL.pattern})\p{{M}}*")
_AFTER_A_BREAK = regex.compile(r"(?=[\p{L}\p{N}])(?<=[^—–….-](?:[—–…]+|-{2,}|\.{3,}))")  # where a reader may pause
_RUN = re.compile(r"[\r\n][ \t]*[-–—]{1,2}(?=[ \t])|\S+")
# Titles and other abbreviations in English, French, Spanish and German. One pattern covers those with no vowel.
_ABBREVIATION = regex.compile(
    r"(?:\p{L}\.)*(?:[\p{L}--I]|(?<=\.)\p{L})|\p{Lu}[b-df-hj-np-tv-xz]+|Prof|Rev|Gen|Col|Capt|Gov|Sen|Rep|Hon|Mme|Mlle|Ste"
    r"|Sra|Srta|Dra|vs|cf|bzw|vgl",
    regex.V1,
)
_MAX_LETTERS = 100
_STOP = regex.compile(r"\p{Terminal_Punctuation}")
SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}")
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}¿¡]+")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")
# Whisper's tokenizer spells most other scripts in bytes, which its attention cannot follow. We romanise those.
_FAMILIAR = "Common Inherited Latin Greek Cyrillic Arabic Hebrew Thai Han Hiragana Katakana Hangul"
_UNFAMILIAR_SCRIPT = regex.compile("[^" + "".join(rf"\p{{Script={name}}}" for name in _FAMILIAR.split()) + "]")


def _segments(run: str) -> list[str]:
    """Split a run of non-space text at dashes, or with ICU's word breaker for scripts written without spaces."""
    if not _UNSPACED.search(run):
        return _AFTER_A_BREAK.split(run)
    from icu4py.breakers import WordBreaker

    return list(WordBreaker(run, ""))


def split(text: str) -> list[tuple[str, str]]:
    """Return the words of `text` as (leading space or "", word) pairs.

    Punctuation or an emoji that stands alone joins a neighbouring word.

    >>> [word for _, word in split("« Well — it's 9:30 ! »")]
    ['« Well —', "it's", '9:30 ! »']
    """
    words: list[list[str]] = []  # each word is a list of pieces, and its first piece holds the leading space
    pending: list[str] = []  # opening punctuation that waits for the next word
    for run in _RUN.findall(text):
        if run[0] in "\r\n":  # a dash that opens a line of dialogue belongs to that line
            pending.append(" " + run.lstrip())
            continue
        if not pending and run.isascii() and run.isalpha():  # the fast path for most words
            words.append([" ", run])
            continue
        for index, segment in enumerate(_segments(run)):
            piece = segment if index else " " + segment
            if _SPOKEN.search(segment):
                words.append([*pending, piece])
                pending = []
            elif pending or not words or _OPENING.fullmatch(segment):
                pending.append(piece)
            else:
                words[-1].append(piece)
    if pending:
        words.append([*(words.pop() if words else []), *pending])
    return [(" " * word.startswith(" "), word.lstrip(" ")) for word in map("".join, words)]


def spoken_part(word: str) -> slice:
    """Return the slice of `word` that excludes its leading and trailing punctuation."""
    found = list(_SPOKEN.finditer(word))
    return slice(found[0].start(), found[-1].end()) if found else slice(0, len(word))


def join(words: WordList) -> str:
    """Join what `split` returned into a string, including the space before the first word."""
    return "".join(space + word for space, word in words)


def join_unpunctuated(words: WordList) -> str:
    """Join the words without the punctuation around each.

    >>> join_unpunctuated(split("“Well, it's so.”"))
    " Well it's so"
    """
    return join([(space, word[spoken_part(word)]) for space, word in words])


@functools.lru_cache(1 << 14)
def trailing_punctuation(word: str) -> str:
    """Return the first punctuation mark after the word's last letter, or "" if there is none.

    >>> trailing_punctuation("(them!),"), trailing_punctuation("3.14")
    ('!', '')
    """
    found = _STOP.search(word, spoken_part(word).stop)
    return found[0] if found else ""


@functools.lru_cache(1 << 14)
def ends_sentence(word: str) -> bool:
    return bool(SENTENCE_END.match(trailing_punctuation(word)))


def is_sentence_break(word: str, following: str) -> bool:
    """Return whether a sentence ends between the two words. Unlike `ends_sentence`, this knows about abbreviations.

    >>> [is_sentence_break(word, "Grey") for word in ("Mrs.", "J.", "e.g.", "it.", "I.", "Mrs?")]
    [False, False, False, True, True, True]
    """
    if not ends_sentence(word) or following[spoken_part(following)][:1].islower():
        return False
    bare = word[spoken_part(word)]
    is_number = bare == "No" and following[:1].isdigit()
    return trailing_punctuation(word) != "." or not (is_number or _ABBREVIATION.fullmatch(bare))


def has_sound(text: str) -> bool:
    """Return whether the text has a letter, a digit or a symbol that is spoken."""
    return bool(_SPOKEN.search(text))


def shortened(word: str) -> str:
    """Return the word cut to _MAX_LETTERS. Nobody can say a longer one, so aligning all of it would waste time."""
    if len(word) <= _MAX_LETTERS:
        return word
    return word[spoken_part(word)][: _MAX_LETTERS - 1] + trailing_punctuation(word)


def _romanised(letter: str) -> str:
    """Return the letter in ASCII if Whisper's tokenizer would spell it in bytes, and unchanged otherwise."""
    if not _UNFAMILIAR_SCRIPT.search(letter):
        return letter
    from anyascii import anyascii

    return regex.sub(r"[^a-z0-9]", "", anyascii(letter).lower()) or letter


def spelling(word: str) -> list[tuple[str, str]]:
    """Return each letter as a pair: as it is written, and as the aligner feeds it to Whisper.

    Punctuation inside the word is fed too, but its written form is "".

    >>> spelling("“X-Ré’,”")
    [('X', 'x'), ('', ' '), ('R', 'r'), ('é', 'é')]
    >>> spelling("წყალი")
    [('წ', 'ts'), ('ყ', 'q'), ('ა', 'a'), ('ლ', 'l'), ('ი', 'i')]
    """
    letters = []
    for written in regex.findall(r"[\p{Pd}\s]+|\X", word[spoken_part(word)]):
        plain = unicodedata.normalize("NFC", written).lower().replace("’", "'")
        if plain := regex.sub(r"[\p{Pd}\s]+", " ", regex.sub(r"\p{Cf}", "", plain)):
            letters.append((written if _SPOKEN.match(written) else "", _romanised(plain)))
    return letters or [("", word)]
