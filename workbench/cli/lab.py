"""`workbench lab`: a folder of notebooks that are the user's to edit, and JupyterLab on it."""

import argparse
import os
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..io.atomic import replacing
from ..io.package_data import DATA, INSTALLED, NOTEBOOKS
from .errors import Refusal

_FIRST = "00_start.ipynb"


def _furnish(folder: Path) -> tuple[int, list[str]]:
    """Copy what `folder` lacks of the notebooks and data. Returns how many files, and the notebooks that differ."""
    files = {Path(path.name): path for path in sorted(NOTEBOOKS.glob("*.ipynb"))}
    files |= {"data" / path.relative_to(DATA): path for path in sorted(DATA.rglob("*")) if path.is_file()}
    copied, edited = 0, []
    for name, source in files.items():
        target = folder / name
        if not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as partial:
                shutil.copyfile(source, partial)
            copied += 1
        elif name.suffix == ".ipynb" and target.is_file() and target.read_bytes() != source.read_bytes():
            edited.append(name.name)
    return copied, edited


def _prepare(folder: Path | None) -> Path:
    """The folder to open. A clone's notebooks are the user's already."""
    if folder is None and not INSTALLED:
        return NOTEBOOKS
    folder = (folder or Path("~/workbench-notebooks")).expanduser().absolute()
    try:
        copied, edited = _furnish(folder)
    except OSError as error:
        raise Refusal(f"cannot copy the notebooks ({error}); name another place with --folder") from error
    print(f"workbench: the notebooks are in {folder}" + f" ({copied} files copied)" * bool(copied), flush=True)
    if edited:
        print(f"workbench: kept your {', '.join(edited)}; rename one to get this release's beside it", flush=True)
    return folder


def lab(arguments: argparse.Namespace, options: Sequence[str]) -> None:
    folder = _prepare(arguments.folder)
    from jupyterlab.labapp import LabApp

    # As arguments, these win over a configuration file that opens the server to all. A person's own arguments win
    # over them, under any of Jupyter's spellings.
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
