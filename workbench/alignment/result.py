"""What an alignment gives."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Word:
    """Times are in seconds. A word for which no time was found is not `placed`, and has a confidence of 0."""

    text: str
    start: float
    end: float
    confidence: float
    placed: bool


@dataclass(frozen=True, kw_only=True)
class Alignment:
    """The words of a recording, in order. `language` is None if there were no words to detect it for."""

    words: list[Word]
    language: str | None

    def __str__(self) -> str:
        lines = ["  start     end  confidence  word"]
        for word in self.words:
            note = "" if word.placed else "  (not placed)"
            lines.append(f"{word.start:7.3f} {word.end:7.3f}  {word.confidence:10.2f}  {word.text}{note}")
        return "\n".join(lines)
