"""Reads label files, in which each line has a start time, an end time and a text.

Audacity and ELAN write the times in seconds. HTK and TIMIT write them as integers.
"""

from collections.abc import Sequence

import regex

from .plain_text import ambiguous, line_count

# A label that marks a pause or a noise: TIMIT's and HTK's names, anything in brackets, or nothing but punctuation.
NOT_A_WORD = regex.compile(r"(?i)sil|sp|spn|pau|h#|<[^>]*>|\[[^\]]*\]|\([^)]*\)|\{[^}]*\}|[^\p{L}\p{N}]*")
_NUMBER = r"\d++(?:[.,]\d++)?"
_LABEL = regex.compile(
    r"(?m)^(?:\p{L}[^\t\n]*\t[^\t\n]*\t(?=\d+\.\d{3}\t))?"  # ELAN's tier and participant
    rf"[ \t]*+(?<start>{_NUMBER})(?<gap>[ \t]++)(?<end>{_NUMBER})(?:[ \t]++(?<text>.*)|$)"
    r"(?:\n\\\t[-\d.,]+\t[-\d.,]+[ \t]*$)?"  # Audacity's range of frequencies
)
_SCORED = regex.compile(r"(?<word>\S+)\s+(?:-\d+\.\d+|\d+\.\d\d+)(?<more>\s.*)?")  # a label, then HTK's score
# The lines of HTK's master label file that are not labels: its header, each recording's name, and the closing dot.
_MASTER_LABEL_FILE = regex.compile(r'(?m)\A#!MLF!#|^"\S+"$|^\.$')


def _are_labels(text: str, found: Sequence[regex.Match[str]], is_label_file: bool) -> bool:
    """Return whether the pairs of numbers that start the lines in `found` are times, and not spoken numbers.

    `is_label_file` says that the file's extension is .lab or .wrd, so less evidence is needed. A ValueError is raised
    if both readings are likely.
    """
    starts, ends = ([float(each[key].replace(",", ".")) for each in found] for key in ("start", "end"))
    if any(each["gap"] == "\t" and regex.search(r"[.,]\d{3}", each["end"]) for each in found):  # Audacity's own form
        return True
    # Most lines must be labels, and most labels must not end before they start.
    other_lines = line_count(_LABEL.sub("", text))
    if len(found) <= other_lines or 2 * sum(map(float.__gt__, starts, ends)) >= len(found):
        return False
    has_tabs, are_contiguous = found[0]["gap"] == "\t", len(found) > 1 and starts[1:] == ends[:-1]
    in_seconds = 2 * sum(not (each["start"] + each["end"]).isdigit() for each in found) > len(found)
    if is_label_file and (in_seconds or ends[-1] > 99):
        return True
    if not any(regex.search(r"\p{L}", each["text"] or "") for each in found):  # a table of numbers
        return False
    if (are_contiguous and is_label_file) or (has_tabs and in_seconds):
        return True
    # A single line counts only if it starts at sample 0. Integers of five digits are samples, and not years.
    is_series = len(found) > 1 or (not starts[0] and not in_seconds)
    if is_series and (has_tabs or in_seconds or max(ends) > 9999):
        return True
    # Small rising integers on every line, such as "1914 1918", could be either.
    if len(found) > 1 and not other_lines and starts == sorted(starts) and (are_contiguous or max(ends) > 99):
        raise ambiguous(text, found[0].start(), f"{found[0]['start']} {found[0]['end']}", "the times of a label")
    return False


def words_of(text: str, is_label_file: bool) -> str | None:
    """Return the words of a label file, without times, pauses and noises, or None if `text` is not a label file.

    Lines that are not labels are kept as words.
    """
    text = _MASTER_LABEL_FILE.sub("", text) if text.startswith("#!MLF!#") else text

    def spoken(line: regex.Match[str]) -> str:
        label = (line["text"] or "").strip()
        if line["end"].isdigit() and (scored := _SCORED.fullmatch(label)):
            if scored["more"] and "-" in label:
                raise ambiguous(text, line.start(), label, "a phone and its word")
            label = label if scored["more"] else scored["word"]
        return "" if NOT_A_WORD.fullmatch(label) else label

    is_labels = _are_labels(text, list(_LABEL.finditer(text)), is_label_file)
    return " ".join(_LABEL.sub(spoken, text).split()) if is_labels else None
