"""Writes docs/reasons.md from the table in workbench/reasons.py. A test compares the two."""

from pathlib import Path

from workbench.reasons import SENTENCES

INTRODUCTION = """# Why a fast path was declined

When [`accelerate`](accelerate.md) leaves a layer or a call to the model's own code,
`print(patch)`, `profile` and any warning give one of these sentences. Most end with what to do.
The result is right either way, and only speed is lost.

To find a sentence in the source, search for its code. *layer* stands for the path of a submodule, and … for a detail.
"""


def page() -> str:
    lines = [INTRODUCTION]
    for title, sentences in SENTENCES.items():
        lines += [f"## {title}", "", "| Code | Sentence |", "|---|---|"]
        for code, sentence in sentences.items():
            text = sentence.replace("{layer}", "*layer*").replace("{}", "…").replace("__call__", "`__call__`")
            lines.append(f"| `{code}` | {text} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/reasons.md").write_text(page(), encoding="utf-8")
