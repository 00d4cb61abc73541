"""Removes the times and the speakers' names from text that people paste, or export from other tools.

The rules do not list tools. A time is recognised by its brackets or its digits, or because its layout repeats from line
to line. A speaker is recognised by a name that recurs in the same place. Anything doubtful stays a word: the aligner
can leave an extra word unplaced, but cannot bring back one that was removed.

Below, a clock is anything like 1:05 or 00:01:05, which may be a timestamp or may be spoken. A turn is a line that has a
timestamp, and the text that goes with it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import regex

from .subtitles.syntax import LRC_TAG, Span, at_line, seconds

TIME = "\0"  # replaces each character of a timestamp, so that the patterns for names can see where it was

_CLOCK = r"\d{1,3}(?:[:;]\d\d?)?(?::|(?<=;\d\d);)\d\d(?:[.,:;]\d{1,6})?"
_TO = r" ?(?:[-–—]+>?|→) ?"
_RANGE = rf"{_CLOCK}(?:{_TO}{_CLOCK})?"
_ZERO_PREFIX = r"0{1,2}[:;]"  # a clock that begins with 0: or 00: is elapsed time, and hardly a time of day
# YouTube's transcript repeats each clock for screen readers, as in "0:03 3 seconds".
_DURATION_IN_WORDS = r"\n?(?:(?<count>\d+) (?:hour|minute|second)s?(?:, )?)+(?=$|\p{Lu}|(?<=s)\p{L})"
_DASH = r"(?:[-–|] )?"

# A name is numbered ("Speaker 1"), or is up to five capitalised parts, or is a short word in a script without case.
_NUMBERED = r"(?i:(?:speaker|spk|s)[ _]?\d+|speaker [a-z]|unknown speaker)"
_CAPITALISED = r"(?:(?:\p{Lu}|[MD]rs?|Ms|Prof)\.|\p{Lu}[\p{L}\p{M}\d'’_-]{0,30}+)"
_NAME_PART = rf",? (?:{_CAPITALISED}|#?\d+(?![:\d])|[dv][aeio][nr]?|\(\p{{L}}.{{0,30}}?\))"  # "Lee", "van", "(Host)"
# Chinese that ends in a verb such as "said" or "asked" introduces a quotation, and is no name.
_CASELESS = r"(?:\p{Han}{1,4}+(?<![说說问問道答曰是])|(?!\p{Han})[\p{Lo}\p{M}]{1,10}+)(?: ?\d+(?![:\d]))?"
_NAME = rf"(?:{_NUMBERED}|(?!Chapter |Part |Step ){_CAPITALISED}(?:{_NAME_PART}){{0,4}}|{_CASELESS})"
_ANY_NAME = rf"(?:{_NAME}|\p{{Ll}}\S*+(?: \S++)?(?=  |\t))"  # a lower-case name needs a tab or two spaces after it

# Nobody says these forms, so they are timestamps wherever they are.
_TIME_ANYWHERE = regex.compile(
    rf"\[ ?{_RANGE}(?:[ ,]+{_NAME})? ?\]"  # [01:05], [01:05 - 01:08] or [01:05 Ann]
    rf"|\[ ?\d+\.\d+s?{_TO}\d+\.\d+s? ?\]"  # [65.0s -> 68.0s]
    rf"|[(<{{#](?=0){_RANGE}(?:-\d)?[)>}}#]"  # (00:05) or #00:01:05-3#
    rf"|{_CLOCK} ?--> ?{_CLOCK}"
    rf"|(?<!\S)(?=0\d[:;]\d\d[:;]\d\d){_RANGE}(?=:?(?!\S))"  # 00:01:05
)
# "(1:05)", or "01:05" at the start of a sentence. These are timestamps if the first of them has the zero prefix.
_TIMES_IF_FIRST_IS_EARLY = [
    regex.compile(rf"\((?<clock>{_CLOCK})\)"),
    regex.compile(r"(?<=\A|[.?!] )(?<clock>0\d:\d\d)(?= \p{Lu})"),
]
# A clock at the start of a line, or after a name that starts the line. `gap` separates it from the name, `to` is the
# end of a range, and `alone` matches if nothing else follows on the line.
_CLOCK_AT_LINE_START = regex.compile(
    rf"(?m)^[ \t]*+(?:(?:{_ANY_NAME}|\[{_NAME}\])(?<gap>:?[ \t]++{_DASH}))?"
    rf"(?<time>(?<bracket>\()?(?<clock>{_CLOCK})(?<to>{_TO}{_CLOCK})?(?:{_DURATION_IN_WORDS}|\)?(?=:?(?!\S))))"
    r"(?<alone>:?[ \t]*+$)?"
)
# "Ann:" or "[Ann]", at the start of a line or after its timestamp. `loose` matches any other short text before a colon.
_MARKED_NAME = regex.compile(
    rf"(?m)^[\0 \t]*+(?:(?<=\0 ){_DASH}|>> ?)?\K(?:\[(?<name>{_NAME})\](?::|(?=[ \t]*\S))|(?<name>{_NUMBERED})[ \t]*$"
    rf"|\**(?:(?<name>{_NAME})|(?<loose>(?<name>\p{{LC}}[^\0\n:,.?!*]{{0,40}})))\**[\0 \t]*(?::\**(?!\S)|：))"
)
# The places where a name may stand with no colon or brackets. The number is how many words a name in that place must
# have to be accepted even though it occurs only once.
_BARE_NAMES = [
    (regex.compile(rf"(?m)^{pattern}"), min_words)
    for pattern, min_words in (
        (rf"[ \t]*+(?<name>{_ANY_NAME})[ \t]*{_DASH}(?=\0++(?:\t|[ \t:]*+\n\s*+[^\0\n]++$))", 1),  # before the time
        (rf"[ \t]*+(?<name>{_NAME})[ \t]*{_DASH}(?=\0++ +\S)", 2),  # before a time in running text
        (rf"\0++[ \t]*+\K{_DASH}(?<name>{_NAME})(?=\t|[ \t]*\n\s*+[^\0])", 1),  # after the time
        (rf"(?=\S)(?<!\0\s+)(?<name>{_NAME})(?=[ \t]*\n\s*+\0)", 1),  # on the line above
        (rf"\0++[ \t]*\n\K(?<name>{_NAME})(?=[ \t]*\n[^\0\n])", 2),  # on the line below, as the first of a cue's lines
    )
]
_BESIDE_A_TIME = regex.compile(r"(?m)(?<=\0.{0,4}|^\0+\s*)|.*\0")  # just after a time, or before one on the same line


def ambiguous(text: str, at: int, what: str, may_be: str) -> ValueError:
    """Return an error saying that the text `what`, at offset `at`, could be either spoken words or `may_be`."""
    return ValueError(
        f"is ambiguous {at_line(text, at)}: {what!r} may be spoken, or may be {may_be}. "
        "Keep only the words, with any times written as [00:01:05], and spell out numbers that open a line"
    )


def line_count(text: str) -> int:
    """Count the lines that are not blank."""
    return sum(bool(line.strip()) for line in text.split("\n"))


def _is_time_of_day(before: regex.Match[str], found: regex.Match[str], after: regex.Match[str]) -> bool:
    """Return whether the clock `found` is later than the next one, though the clocks on either side are in order.

    It is then likely to be a time of day at the start of a spoken line, and not a timestamp.
    """
    is_late = seconds(before["clock"]) <= seconds(after["clock"]) < seconds(found["clock"])
    return is_late and not regex.match(_ZERO_PREFIX, found["clock"])


def _timestamp_spans(text: str, group: Sequence[regex.Match[str]], has_untimed_lines: bool) -> Iterator[Span]:
    """Yield the span of each timestamp in `group`, a run of clocks that share one layout.

    A duration in words belongs to the clock before it only if the two are equal. A second clock after a dash belongs
    to it only if the layout has ranges.
    """
    are_ranges = group[0]["alone"] is not None or group[0]["bracket"] or all(found["to"] for found in group)
    for at, found in enumerate(group):
        if 0 < at < len(group) - 1 and not found["gap"] and _is_time_of_day(*group[at - 1 : at + 2]):
            if not text[group[at - 1].end() : found.start()].strip() and found["alone"] is not None:
                continue  # the timestamp above has no other text, so this clock is what was said
            if has_untimed_lines and found["alone"] is None:
                raise ambiguous(text, found.start(), found["clock"], "a time that is out of order")
        counts, fields = (map(int, each) for each in (found.captures("count"), regex.findall(r"\d+", found["clock"])))
        is_other = found["count"] and list(filter(None, counts)) != list(filter(None, fields))
        yield found.span("clock" if is_other or (found["to"] and not are_ranges) else "time")


def _are_timestamps(
    text: str, group: Sequence[regex.Match[str]], lines: int, gap: str, bracket: bool, alone: bool
) -> bool:
    """Return whether the clocks in `group` are timestamps. Raise a ValueError if they could as well be spoken.

    The clocks share one layout: the `gap` after a name, whether they have a `bracket`, and whether they end the line
    (`alone`).
    """
    if alone and 4 * len(group) > 3 * lines:  # almost no words would be left, as in a table of race results
        return False
    if gap == " " and not alone and not bracket:  # "At 10:30 we left"
        return False
    clocks, repeats = [seconds(found["clock"]) for found in group], len(group) > 1
    are_rising, is_set_apart = clocks == sorted(set(clocks)), bracket or "\t" in gap or not gap
    from_zero = any(regex.match(_ZERO_PREFIX, found["clock"]) for found in group)
    opens_the_text = not text[: group[0].start()].strip()
    if from_zero and (repeats or (is_set_apart and (alone or opens_the_text))):
        return True
    if is_set_apart and alone and (repeats or gap):
        return True
    have_three_fields = all(regex.match(r"\d+:\d+[:.,]\d", found["clock"]) for found in group)
    if repeats and (are_rising or alone) and have_three_fields:
        return True
    # Rising clocks on many lines, such as "9:30", could be timestamps or could be a timetable that is read out.
    if are_rising and 3 * len(group) >= lines and len(group) >= (3 if gap else 1 if alone else 2):
        raise ambiguous(text, group[0].start(), group[0]["clock"], "a time")
    return False


def _times(text: str) -> Iterator[Span]:
    """Yield the span of every timestamp.

    Clocks at the start of a line are grouped by layout, and each group is accepted or rejected as a whole.
    """
    yield from (found.span() for found in _TIME_ANYWHERE.finditer(text))
    for form in _TIMES_IF_FIRST_IS_EARLY:
        if (alike := list(form.finditer(text))) and regex.match(_ZERO_PREFIX, alike[0]["clock"]):
            yield from (found.span() for found in alike)
    layouts, lines = defaultdict[tuple[str, bool, bool], list[regex.Match[str]]](list), line_count(text)
    for found in _CLOCK_AT_LINE_START.finditer(text):
        gap = regex.sub(r"\s{2,}", "\t", found["gap"] or "")  # after a name
        if not _TIME_ANYWHERE.match(text, found.start("time")):
            layouts[gap, bool(found["bracket"]), found["alone"] is not None].append(found)
    for layout, group in layouts.items():
        if _are_timestamps(text, group, lines, *layout):
            yield from _timestamp_spans(text, group, len(group) < lines)


def _bare_names(text: str, turns: int, are_captions: bool) -> list[Span]:
    """Return the spans of speakers' names that have no colon or brackets.

    Such a name could as well be a short line of speech. So names count only if they recur in the same place in many
    turns, or if every turn has one there.
    """
    for pattern, min_words in _BARE_NAMES:
        found = list(pattern.finditer(text))
        names, in_every_turn = {each["name"] for each in found}, len(found) == turns
        recur = 3 * len(names) <= 2 * len(found) and len(found) > 2 and (len(names) > 1 or not are_captions)
        are_numbered = any(regex.fullmatch(_NUMBERED, name) for name in names)
        look_like_names = all(name != name.upper() or regex.match(r"\p{Lo}+ ?\d", name) for name in names)
        are_long_enough = turns > 1 and not are_captions and all(len(name.split()) >= min_words for name in names)
        in_many_turns = (2 if are_captions else 4) * len(found) > turns
        if (recur and in_many_turns) or (in_every_turn and (are_numbered or (look_like_names and are_long_enough))):
            return [each.span() for each in found]
    return []


def speakers(text: str, are_captions: bool = False) -> list[Span]:
    """Return the spans of the speakers' names in `text`, whose timestamps have been replaced by TIME.

    Names count if most turns have one, or if they recur often.

    Captions need more evidence, as their lines are short, and may begin anywhere in a sentence.

    >>> [speakers(text) for text in ("Ann: Hi.\\nBob: Hello.\\nAnn: Bye.", "Note: this is spoken.\\nSo is this.")]
    [[(0, 4), (9, 13), (21, 25)], []]
    """
    turns, lines = sum(TIME in line for line in text.split("\n")), line_count(text.replace(TIME, ""))
    if turns and (bare := _bare_names(text, turns, are_captions)):
        return bare
    marked = list(_MARKED_NAME.finditer(text))
    counts = Counter(found["name"] for found in marked)
    numbered = {name for name in counts if regex.fullmatch(_NUMBERED, name)}
    recurring = numbered | {name for name, count in counts.items() if count > 1}
    has_names = turns and not all(found["loose"] for found in marked)  # beside real names, "bob's phone:" counts too
    marked = [found for found in marked if not found["loose"] or (has_names and found["name"] in recurring)]
    known = [found for found in marked if found["name"] in recurring]
    if known and 2 * len(marked) > lines:  # a dialogue, so also accept names that occur only once
        return [found.span() for found in marked]
    opening = [found for found in marked if _BESIDE_A_TIME.match(text, found.start())]
    if 2 * len(opening) > max(turns, 2 * are_captions):  # most turns open with a name
        return sorted({found.span() for found in known + opening})
    are_many = 8 * len(known) >= (turns or lines) and len({found["name"] for found in known}) > 1
    return [found.span() for found in known if are_many or found["name"] in numbered]


def blanked(text: str, spans: Iterable[Span], filler: str = TIME) -> str:
    """Return `text` with `filler` in place of each character of the spans, which may overlap."""
    parts, at = list[str](), 0
    for start, stop in sorted(spans):
        parts += text[at:start], filler * (stop - max(start, at))
        at = max(at, stop)
    return "".join(parts) + text[at:]


def words_of(text: str) -> str:
    """Return the text without its timestamps and speakers. A ValueError names a line that could be read in two ways.

    >>> words_of("Ann Lee  0:03\\nAt 10:30, then.\\n\\nBob  0:08\\n1 2 3")
    'At 10:30, then.\\n\\n1 2 3'
    """
    text = text.replace(TIME, " ")
    text = blanked(text, _times(text))
    notes = [found.span() for found in regex.finditer(f"(?m){LRC_TAG}", text)] if TIME in text else []
    text = blanked(text, speakers(text) + notes)
    # Remove the punctuation that separates a timestamp from the text, and any line that held nothing else.
    text = regex.sub(r"(?m)^[ \t]*+\0(?:[\0 \t:|–-]*+$\n*|[\0 \t]*+(?:(?<=\0):|[-–|](?= ))?[\0 \t]*+)", "", text)
    return regex.sub(r"\0[\0 \t]*+", " ", text)
