"""Records what each result was made from, in a hidden file beside it, so that a later run can tell if it is stale."""

import enum
import functools
import hashlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..io.atomic import atomic_write
from .discovery import Job

FORMAT, VERSION = "workbench-provenance", 1

Entry = dict[str, Any]


class State(enum.Enum):
    CURRENT = "is current, or has no record"
    STALE = "is from inputs that have changed since"
    OTHER_OPTIONS = "was made with other options"
    FROM_TRANSCRIPT = "was made from a transcript"
    EDITED = "is from inputs that have changed since, and has been edited"
    OTHER_RECORDING = "is that of another recording"


def _record_path(target: Path) -> Path:
    return target.with_name(f".{target.stem}.inputs")


def _digest(path: Path) -> str:
    if path.is_dir():
        listing = [(each.name, _digest(each)) for each in sorted(path.iterdir()) if each.name != ".DS_Store"]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _load(target: Path) -> dict[str, list[Entry]]:
    """By a result's name. There is none for the results of a version that kept no records."""
    try:
        stored = json.loads((path := _record_path(target)).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    if not isinstance(stored, dict) or (stored.get("format"), stored.get("version")) != (FORMAT, VERSION):
        raise ValueError(f"{path} is not a record that this workbench reads")
    return dict(stored["results"])


def _stamp(path: Path, target: Path) -> Entry:
    """What tells cheaply that a file is unchanged. Its path is relative, so that a whole tree can be moved."""
    place, status = os.path.realpath(path), path.stat()
    same_drive = os.path.splitdrive(place)[0] == os.path.splitdrive(folder := os.path.realpath(target.parent))[0]
    name = Path(os.path.relpath(place, folder) if same_drive else place).as_posix()
    return {"path": name, "size": status.st_size, "mtime_ns": status.st_mtime_ns}


def _unchanged(path: Path | None, target: Path, known: Entry | None) -> bool:
    if path is None or known is None:
        return path is None and known is None
    now = _stamp(path, target)
    return now.items() <= known.items() or (now["size"] == known["size"] and _digest(path) == known["sha256"])


def state(job: Job, target: Path, options: Mapping[str, Any]) -> State:
    if not (entries := _load(target).get(target.name)):
        return State.CURRENT
    digest = functools.cache(lambda: _digest(target))  # a folder of clips takes long, and is seldom needed
    entry = entries[0] if len(entries) > 1 and digest() == entries[0]["sha256"] != entries[1]["sha256"] else entries[-1]
    audio, transcript = entry["audio"], entry["transcript"]
    if not _unchanged(job.audio, target, audio):
        if audio["path"] != _stamp(job.audio, target)["path"]:
            return State.OTHER_RECORDING
    elif _unchanged(job.transcript, target, transcript):
        return State.CURRENT if entry["options"] == options else State.OTHER_OPTIONS
    if transcript and not job.transcript:  # it was given by --text, and Whisper's words would be worse
        return State.FROM_TRANSCRIPT
    return State.STALE if entry["sha256"] == digest() else State.EDITED


def inputs(job: Job, started: int) -> Entry:
    """An input that was written after the run `started`, in ns, may not be the one that was read. It will not match."""
    found: Entry = {"audio": None, "transcript": None}
    for name, path in zip(found, (job.audio, job.transcript), strict=True):
        if path:
            known = _stamp(path, job.targets[0])
            is_recent = started <= known["mtime_ns"] <= time.time_ns()
            found[name] = known | ({"size": -1} if is_recent else {"sha256": _digest(path)})
    return found


def record(target: Path, new: Path, made_from: Entry, options: Mapping[str, Any]) -> None:
    """Call it before `new` replaces `target`. The old entry stays, in case the process is killed between the two."""
    results = _load(target)
    entry = made_from | {"options": options, "sha256": _digest(new)}
    results[target.name] = [*results.get(target.name, [])[-1:], entry]
    with atomic_write(_record_path(target)) as partial:
        partial.write_text(json.dumps({"format": FORMAT, "version": VERSION, "results": results}), encoding="ascii")
