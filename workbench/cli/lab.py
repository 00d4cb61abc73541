"""Runs `workbench lab`, which gives the user editable copies of the notebooks, and starts JupyterLab on them."""

import argparse
import os
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..io.atomic import atomic_write
from ..io.package_data import DATA, INSTALLED, NOTEBOOKS
from . import CommandError

_FIRST = "00_start.ipynb"


def _copy_missing_files(folder: Path) -> tuple[int, list[str]]:
    """Copy the notebooks and data that `folder` lacks. Return the number copied, and the edited notebooks' names."""
    files = {Path(path.name): path for path in sorted(NOTEBOOKS.glob("*.ipynb"))}
    files |= {"data" / path.relative_to(DATA): path for path in sorted(DATA.rglob("*")) if path.is_file()}
    copied, edited = 0, []
    for name, source in files.items():
        target = folder / name
        if not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(target) as partial:
                shutil.copyfile(source, partial)
            copied += 1
        elif name.suffix == ".ipynb" and target.is_file() and target.read_bytes() != source.read_bytes():
            edited.append(name.name)
    return copied, edited


def _prepare(folder: Path | None) -> Path:
    """Fill the user's folder and return it. In a clone, the default is the clone's own notebooks, edited in place."""
    if folder is None and not INSTALLED:
        return NOTEBOOKS
    folder = (folder or Path("~/workbench-notebooks")).expanduser().absolute()
    try:
        copied, edited = _copy_missing_files(folder)
    except OSError as error:
        raise CommandError(f"cannot copy the notebooks ({error}); name another place with --folder") from error
    print(f"workbench: the notebooks are in {folder}" + f" ({copied} files copied)" * bool(copied), flush=True)
    if edited:
        print(f"workbench: kept your {', '.join(edited)}; rename one to get this release's beside it", flush=True)
    return folder


def lab(arguments: argparse.Namespace, options: Sequence[str]) -> None:
    folder = _prepare(arguments.folder)
    from jupyterlab.labapp import LabApp

    # Passed as arguments, these override a config file that would expose the server. The user's own arguments override
    # them in turn, under any of Jupyter's aliases.
    root = ("--ServerApp.root_dir", "--notebook-dir")
    defaults: dict[tuple[str, ...], str] = {
        ("--ip", "--ServerApp.ip"): "127.0.0.1",
        root: str(folder),
        ("--IdentityProvider.token", "--ServerApp.token"): os.environ.get("JUPYTER_TOKEN") or secrets.token_hex(24),
        ("--LabApp.default_url", *root): f"/lab/tree/{_FIRST}",
    }
    given = {option.split("=")[0] for option in options}
    ours = [f"{names[0]}={value}" for names, value in defaults.items() if given.isdisjoint(names)]
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # as in most GPU containers
        ours.append("--allow-root")
    server = LabApp.initialize_server(argv=[*ours, *options])
    server.identity_provider.token_generated = True  # or the address that it prints would hide the token
    server.start()
