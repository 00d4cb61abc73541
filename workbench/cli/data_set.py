"""Writes `--format clips`: a folder of clips for each recording, and one manifest for Hugging Face's audiofolder."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import wavfile

from ..io.atomic import atomic_write
from ..io.audio import load_audio
from ..io.clips import Clip
from ..io.result import spreadsheet_text
from .provenance import digest

FORMAT, VERSION = "workbench-clips", 2  # version 1 stores only a recording's name, and not its path
SUFFIX, INDEX = ".aligned.clips", ".index.json"  # the ending of a recording's folder, and the list of clips in it
MANIFEST, LEFT_OUT = "metadata.jsonl", "left_out.csv"
_DIGESTS = ".lists.sha256"  # the digests of those two files, from our last two writes
_LEFT_OUT_COLUMNS = ["recording", "start", "end", "text", "reason"]
_SPLIT_NAME = r"(?<![^-._ 0-9/])(?:train|test|training|testing|val|valid|validation|dev|eval|evaluation)(?![^-._ 0-9/])"


def loadable(path: Path) -> Path:
    """Return the path, changed so that audiofolder takes it literally.

    Hugging Face's audiofolder loader reads a word such as "test" as a split, "::" as a URL, and "$HOME" as a variable.
    So a plus sign is appended to such a word, and replaces such a character.

    >>> loadable(Path("train/my_test_1 a::b contest")).as_posix()
    'train+/my_test+_1 a++b contest'
    """
    name = re.sub(_SPLIT_NAME, r"\g<0>+", path.as_posix())
    return Path(re.sub(r"[:$%\\\ud800-\udfff]", "+", name))


def write_clips(folder: Path, audio: Path, name: str, language: str | None, clips: Sequence[Clip]) -> None:
    """Write the clips that are kept as mono 16-bit WAV files at the recording's own rate, and an index of all clips."""
    samples, rate = load_audio(audio, None)
    folder.mkdir()
    entries = [
        {key: getattr(clip, key) for key in ("start", "end", "text", "confidence", "left_out")} for clip in clips
    ]
    for number, entry in enumerate((entry for entry in entries if not entry["left_out"]), 1):
        part = samples[round(entry["start"] * rate) : round(entry["end"] * rate)]
        entry["file_name"] = f"{number:05}.wav"
        wavfile.write(folder / entry["file_name"], rate, (part * 32768).round().clip(-32768, 32767).astype(np.int16))
    index = {"format": FORMAT, "version": VERSION, "recording": name, "language": language}
    (folder / INDEX).write_text(json.dumps(index | {"clips": entries}, indent=1), encoding="ascii")


def _indices(root: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield each folder of clips under `root`, with its index converted to the current version."""
    for path in sorted(root.glob(f"**/*{SUFFIX}/{INDEX}")):
        folder = path.parent.relative_to(root)
        if not any(part.startswith(".") for part in folder.parts):
            try:
                index = json.loads(path.read_bytes())
                if index["format"] != FORMAT or index["version"] not in (1, VERSION):
                    raise ValueError(f"it is version {index['version']!r} of {index['format']!r}")
                recording = Path(folder.parent if index["version"] == 1 else "", index["recording"]).as_posix()
                own = {"recording": recording, "language": index["language"], "clips": list(index["clips"])}
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(f"{path} cannot be read ({error}); delete its folder to have it made again") from None
            yield folder, {"format": FORMAT, "version": VERSION} | own


def rename_folders(root: Path) -> None:
    """Rename the folders of a version 1 data set to the names that `loadable` returns."""
    for folder, index in list(_indices(root)):
        if not (new := root / loadable(folder)).exists():
            with atomic_write(root / folder / INDEX) as partial:
                partial.write_text(json.dumps(index, indent=1), encoding="ascii")
            os.renames(root / folder, new)


def _digests(root: Path) -> dict[str, str]:
    """Return the digests of the manifest and of the list of what is left out, for those that exist."""
    present = (root / name for name in (MANIFEST, LEFT_OUT) if (root / name).is_file())
    return {path.name: digest(path) for path in present}


def foreign_file(root: Path) -> Path | None:
    """Return a file that `write_manifest` would replace although the user wrote or edited it, if there is one."""
    ours = (root / _DIGESTS).read_bytes().split() if (root / _DIGESTS).is_file() else []
    return next((root / name for name, found in _digests(root).items() if found.encode() not in ours), None)


def _lists(root: Path) -> tuple[dict[str, bytes], str]:
    """Return the contents of the manifest and of the list of what is left out, by file name, and a summary line."""
    kept, left_out = [], []
    for folder, entry in (
        (folder, {key: index[key] for key in ("recording", "language")} | entry)
        for folder, index in _indices(root)
        for entry in index["clips"]
    ):
        if reason := entry.pop("left_out"):
            left_out.append(entry | {"reason": reason})
        elif (root / (name := (folder / entry.pop("file_name")).as_posix())).is_file():  # a user may delete clips
            kept.append(
                {"file_name": name, "text": entry.pop("text"), "duration": round(entry["end"] - entry["start"], 3)}
                | entry
            )
    rows = ([spreadsheet_text(str(entry[column])) for column in _LEFT_OUT_COLUMNS] for entry in left_out)
    csv.writer(table := io.StringIO()).writerows([_LEFT_OUT_COLUMNS, *rows])
    lines = "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in kept)
    files = {MANIFEST: lines.encode(errors="replace"), LEFT_OUT: table.getvalue().encode(errors="replace")}
    kept_seconds, lost_seconds = (sum(entry["end"] - entry["start"] for entry in each) for each in (kept, left_out))
    return files, (
        f"{len(kept)} clips, {kept_seconds:.0f} s, in {root / MANIFEST}; "
        f"{len(left_out)} left out, {lost_seconds:.0f} s, in {root / LEFT_OUT}"
    )


def write_manifest(root: Path) -> str:
    """Write both lists from all the clips that are under `root` now, whichever run made them. Return a summary line.

    Another run may be doing the same. So each run checks again after it has written, until the files are right.
    """
    while True:
        files, summary = _lists(root)
        digests = {name: digest(content) for name, content in files.items()}
        if (present := _digests(root)) == digests and not foreign_file(root):
            return summary
        known = "\n".join([f"{FORMAT} {VERSION}", *present.values(), *digests.values()])
        for name, content in {_DIGESTS: known.encode(), **files}.items():
            with atomic_write(root / name) as partial:
                partial.write_bytes(content)
