"""The data that comes with the project, and benchmark reports on disk."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ..io.atomic import replacing
from ..io.package_data import CLIP, DATA

FORMAT, VERSION = "workbench-bench", 1

Report = dict[str, Any]


def clip() -> Path:
    """A WAV file of real speech: 7 s, mono, 16 kHz. Its transcript is beside it, as `.txt`."""
    return CLIP


def recorded(name: str | os.PathLike[str] = "snake-h100") -> Report:
    """A benchmark report: one that comes with the project, by name, or a file that `workbench bench` wrote."""
    shipped = {path.stem: path for path in sorted(DATA.glob("benchmarks/*.json"))}
    path = shipped[name] if isinstance(name, str) and name in shipped else Path(name)
    if not path.is_file():
        raise FileNotFoundError(f"{name} is neither a file nor one of the recorded benchmarks, {list(shipped)}")
    try:
        report = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f"{path} is not a report of `workbench bench`")
    if report.get("version") != VERSION:
        raise ValueError(f"{path} has format version {report.get('version')}, and this workbench reads {VERSION}")
    return report


def save(report: Report, path: Path) -> None:
    """Write all of the report or, if that fails, leave what was there."""
    text = json.dumps({"format": FORMAT, "version": VERSION, **report}, indent=1)
    text = re.sub(r"[{\[]\n[^{}\[\]]*\n *[}\]]", lambda innermost: re.sub(r"\n *", " ", innermost[0]), text)
    with replacing(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")
