"""The one way that a file is written: all of it, or nothing."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

_PARTIAL = ".{name}.{mark}.partial"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A hidden file to write, which then takes the place of `path`. On an error, what was there stays."""
    target = Path(os.path.realpath(path))  # a link stays a link
    name = os.fsencode(target.name)[-200:].decode(errors="ignore")  # a name has 255 bytes at most
    partial = target.with_name(_PARTIAL.format(name=name, mark=secrets.token_hex(4)))
    try:
        partial.touch(exist_ok=False)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def sweep(folder: Path, pattern: str) -> None:
    """Delete what a process that was killed in `replacing` left behind, for the names that match."""
    with contextlib.suppress(OSError):
        for partial in folder.glob(_PARTIAL.format(name=pattern, mark="[0-9a-f]" * 8)):
            partial.unlink(missing_ok=True)
