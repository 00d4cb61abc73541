"""Atomic file writes."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

SUFFIX = ".partial"  # of the hidden folder, which only a killed process leaves behind


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path for a file or a folder, which then replaces `path`. An error leaves the old one."""
    target = Path(os.path.realpath(path))  # write through a symbolic link
    try:
        with tempfile.TemporaryDirectory(SUFFIX, ".workbench-", target.parent) as folder:
            yield (temporary := Path(folder, target.name))
            for written in temporary.iterdir() if temporary.is_dir() else [temporary]:
                with written.open("r+b") as file:
                    os.fsync(file.fileno())
            if temporary.is_dir() and target.is_dir():  # a rename cannot replace a folder that has files
                target.rename(Path(folder, f"old-{target.name}"))
            if target.is_file():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    except OSError as error:  # name the caller's path, not the temporary one
        raise (OSError(error.errno, error.strerror, os.fspath(path)) if error.errno else error) from None
