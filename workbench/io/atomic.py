"""Writes files atomically.

The new file is made in a hidden folder beside its target, and then renamed. The folder's name holds the machine and the
process, so that a later run can tell whether the writer has died.
"""

import contextlib
import os
import platform
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

_MACHINE = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
_ABANDONED = 24 * 3600  # any temporary folder this many seconds old is deleted, as its writer may be on another machine


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path for a file or a folder, which then replaces `path`.

    After an error, `path` is unchanged.
    """
    target = Path(os.path.realpath(path))  # write through a symbolic link
    folder = target.with_name(f".workbench-{_MACHINE}-{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        # Avoid `mkdtemp`: on Windows, a file made in its folder stays readable only by its owner, even after a move.
        folder.mkdir()
        (temporary := folder / "new" / target.name).parent.mkdir()
        yield temporary
        for written in temporary.iterdir() if temporary.is_dir() else [temporary]:
            with written.open("r+b") as file:
                os.fsync(file.fileno())
        if temporary.is_dir() and target.is_dir():  # a rename cannot replace a folder that has files
            (folder / "old").mkdir()
            target.rename(folder / "old" / target.name)
        if target.is_file():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:  # name the caller's path, not the temporary one
        raise (OSError(error.errno, error.strerror, os.fspath(path)) if error.errno else error) from None
    finally:
        _clean_up(folder)


def _clean_up(folder: Path) -> None:
    """Delete a temporary folder, after restoring any old target that was moved into it and never replaced.

    If restoring fails, the folder stays, so that `recover` can try again.
    """
    with contextlib.suppress(OSError):
        for old in folder.glob("old/*"):
            if not os.path.lexists(target := folder.with_name(old.name)):
                old.rename(target)
        shutil.rmtree(folder)


def recover(parent: Path) -> None:
    """Clean up after the writes in `parent` whose process was killed. Those that are still under way are left alone."""
    import psutil

    for folder in parent.glob(".workbench-*.partial"):
        with contextlib.suppress(OSError):  # its writer has just finished, and deleted it
            ours, _, process = folder.name.rpartition("-")[0].rpartition("-")
            is_dead = ours == f".workbench-{_MACHINE}" and not psutil.pid_exists(int(process))
            if is_dead or time.time() - folder.stat().st_mtime > _ABANDONED:
                _clean_up(folder)
