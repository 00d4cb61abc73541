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
    """Yields a temporary path to write, which then replaces `path`. After an error, the old file is untouched."""
    target = Path(os.path.realpath(path))  # write through a symbolic link
    try:
        with tempfile.TemporaryDirectory(SUFFIX, ".workbench-", target.parent) as folder:
            yield (temporary := Path(folder, target.name))
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            if target.is_file():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    except OSError as error:  # name the caller's path, not the temporary one
        raise (OSError(error.errno, error.strerror, os.fspath(path)) if error.errno else error) from None
