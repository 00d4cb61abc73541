"""The progress bar of long work."""

import sys
from typing import Any

from tqdm import tqdm

_FORMAT = "aligning {percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}"


def progress_bar(total: int, wanted: bool) -> Any:
    """In a terminal or a notebook, but not in a log. As text: a widget leaves an error in a saved notebook."""
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    shown = wanted and (in_notebook or (sys.stderr is not None and sys.stderr.isatty()))
    file = sys.stdout if in_notebook else sys.stderr  # where Jupyter would paint it red
    return tqdm(total=total, file=file, bar_format=_FORMAT, leave=False, disable=not shown)
