"""`--format clips`: a folder of clips for each recording, and one manifest for Hugging Face's audiofolder."""

import csv
import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import wavfile

from ..io import clips
from ..io.atomic import atomic_write
from ..io.audio import load_audio
from ..io.result import Alignment, spreadsheet_text

FORMAT, VERSION = "workbench-clips", 1
SUFFIX, INDEX = ".aligned.clips", ".index.json"  # of a recording's folder, and the list of the clips in it
MANIFEST, LEFT_OUT = "metadata.jsonl", "left_out.csv"
_DIGESTS = ".lists.sha256"  # of those two, as we last wrote them and the time before
_LEFT_OUT_COLUMNS = ["recording", "start", "end", "text", "reason"]


def write_clips(folder: Path, audio: Path, alignment: Alignment, limits: tuple[float, float]) -> None:
    """As 16-bit WAV files with one channel, at the recording's own rate."""
    (samples, rate), found = load_audio(audio, None), clips.cut(alignment, *limits)
    folder.mkdir()
    entries = [clip._asdict() for clip in found]
    for number, entry in enumerate((entry for entry in entries if not entry["left_out"]), 1):
        part = samples[round(entry["start"] * rate) : round(entry["end"] * rate)]
        entry["file_name"] = f"{number:05}.wav"
        wavfile.write(folder / entry["file_name"], rate, (part * 32768).round().clip(-32768, 32767).astype(np.int16))
    index = {"format": FORMAT, "version": VERSION, "recording": audio.name, "language": alignment.language}
    (folder / INDEX).write_text(json.dumps(index | {"clips": entries}, indent=1), encoding="ascii")


def _entries(root: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in sorted(root.glob(f"**/*{SUFFIX}/{INDEX}")):
        folder = path.parent.relative_to(root)
        if not any(part.startswith(".") for part in folder.parts):
            try:
                index = json.loads(path.read_bytes())
                if (index["format"], index["version"]) != (FORMAT, VERSION):
                    raise ValueError(f"it is version {index['version']!r} of {index['format']!r}")
                shared = {"recording": (folder.parent / index["recording"]).as_posix(), "language": index["language"]}
                yield from ((folder, shared | entry) for entry in index["clips"])
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(f"{path} cannot be read ({error}); delete its folder to have it made again") from None


def _digests(root: Path) -> dict[str, str]:
    present = (root / name for name in (MANIFEST, LEFT_OUT) if (root / name).is_file())
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in present}


def foreign_file(root: Path) -> Path | None:
    """A list that `write_manifest` would replace, though it is the user's own, or has the user's corrections."""
    ours = (root / _DIGESTS).read_bytes().split() if (root / _DIGESTS).is_file() else []
    return next((root / name for name, digest in _digests(root).items() if digest.encode() not in ours), None)


def write_manifest(root: Path) -> str:
    """From all the clips that are under `root` now, whichever run made them. Returns a summary."""
    kept, left_out = [], []
    for folder, entry in _entries(root):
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
    digests = [*_digests(root).values(), *(hashlib.sha256(content).hexdigest() for content in files.values())]
    for name, content in {_DIGESTS: "\n".join([f"{FORMAT} {VERSION}", *digests]).encode(), **files}.items():
        with atomic_write(root / name) as partial:
            partial.write_bytes(content)
    kept_seconds, lost_seconds = (sum(entry["end"] - entry["start"] for entry in each) for each in (kept, left_out))
    return (
        f"{len(kept)} clips, {kept_seconds:.0f} s, in {root / MANIFEST}; "
        f"{len(left_out)} left out, {lost_seconds:.0f} s, in {root / LEFT_OUT}"
    )
