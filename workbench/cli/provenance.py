"""Records what each result was made from, in a hidden file beside it, so that a later run can tell if it is stale."""

import enum
import functools
import hashlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..io.atomic import atomic_write

if TYPE_CHECKING:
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


def digest(source: Path | bytes) -> str:
    """Return the SHA-256 of some bytes, of a file, or of a folder's names and contents."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    if source.is_dir():
        listing = [(each.name, digest(each)) for each in sorted(source.iterdir()) if each.name != ".DS_Store"]
        return digest(json.dumps(listing).encode())
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _load(target: Path) -> dict[str, list[Entry]]:
    """Return the entries that are recorded beside `target`, by result name. Results with no record have none."""
    try:
        stored = json.loads((path := _record_path(target)).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    if not isinstance(stored, dict) or (stored.get("format"), stored.get("version")) != (FORMAT, VERSION):
        raise ValueError(f"{path} is not a record that this workbench reads")
    return dict(stored["results"])


def _stamp(path: Path, target: Path) -> Entry:
    """Return a file's path, size and modification time, which tell cheaply whether it has changed.

    The path is relative to `target`, so that a whole tree can be moved.
    """
    place, status = os.path.realpath(path), path.stat()
    same_drive = os.path.splitdrive(place)[0] == os.path.splitdrive(folder := os.path.realpath(target.parent))[0]
    name = Path(os.path.relpath(place, folder) if same_drive else place).as_posix()
    return {"path": name, "size": status.st_size, "mtime_ns": status.st_mtime_ns}


def _unchanged(path: Path | None, target: Path, known: Entry | None) -> bool:
    """Return whether the input file `path` is the one that the entry `known` describes."""
    if path is None or known is None:
        return path is None and known is None
    now = _stamp(path, target)
    return now.items() <= known.items() or (now["size"] == known["size"] and digest(path) == known["sha256"])


def state(job: "Job", target: Path, options: Mapping[str, Any]) -> State:
    """Compare the existing result `target` with the job's present inputs and options."""
    if not (entries := _load(target).get(target.name)):
        return State.CURRENT
    on_disk = functools.cache(lambda: digest(target))  # a folder of clips takes long to hash, and is seldom needed
    # The older entry applies if a run was killed after recording a new entry, but before saving the result itself.
    is_older = len(entries) > 1 and on_disk() == entries[0]["sha256"] != entries[1]["sha256"]
    entry = entries[0 if is_older else -1]
    audio, transcript = entry["audio"], entry["transcript"]
    if not _unchanged(job.audio, target, audio):
        if audio["path"] != _stamp(job.audio, target)["path"]:
            return State.OTHER_RECORDING
    elif _unchanged(job.transcript, target, transcript):
        return State.CURRENT if entry["options"] == options else State.OTHER_OPTIONS
    if transcript and not job.transcript:  # it came from --text, and a transcription would be worse
        return State.FROM_TRANSCRIPT
    return State.STALE if entry["sha256"] == on_disk() else State.EDITED


def inputs(job: "Job", started: int) -> Entry:
    """Return the stamps and digests of the job's recording and transcript.

    A file that changed after the run `started`, in ns, may not be the one that was read. It gets a size of −1, so that
    the next run finds the result stale.
    """
    found: Entry = {"audio": None, "transcript": None}
    for name, path in zip(found, (job.audio, job.transcript), strict=True):
        if path:
            known = _stamp(path, job.targets[0])
            is_recent = started <= known["mtime_ns"] <= time.time_ns()
            found[name] = known | ({"size": -1} if is_recent else {"sha256": digest(path)})
    return found


def record(target: Path, new: Path, made_from: Entry, options: Mapping[str, Any]) -> None:
    """Record what the result `new` was made from. Call this before `new` replaces `target`.

    The old entry stays, in case the process is killed between the two steps.
    """
    results = _load(target)
    entry = made_from | {"options": options, "sha256": digest(new)}
    results[target.name] = [*results.get(target.name, [])[-1:], entry]
    with atomic_write(_record_path(target)) as partial:
        partial.write_text(json.dumps({"format": FORMAT, "version": VERSION, "results": results}), encoding="ascii")
