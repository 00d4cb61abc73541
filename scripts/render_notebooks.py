"""Runs the notebooks and saves them with their pictures: python scripts/render_notebooks.py [NOTEBOOK ...]"""

import re
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from workbench.io.atomic import atomic_write

FOLDER = Path(__file__).parent.parent / "notebooks"
WIDGET = "application/vnd.jupyter.widget-view+json"


def render(path: Path) -> None:
    """A saved widget has no kernel behind it, so each panel is kept as a plain picture and its text."""
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, record_timing=False, store_widget_state=False).execute(cwd=path.parent)
    for cell in notebook.cells:
        kept = []
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            if output.get("name") == "stdout":
                output.text = re.sub(r"\r(aligning[^\r]*| *)", "", output.text)  # the progress bar
            if output.get("name") == "stderr" or output.get("text") == "":  # warnings name paths of this machine
                continue
            if WIDGET not in data:
                kept.append(output)
            if "wb-still-" in data.get("text/html", ""):  # GitHub would show this HTML without its style
                del data["text/html"]
                kept.append(nbformat.v4.new_output("stream", text=data["text/plain"] + "\n"))
        if "outputs" in cell:
            cell.outputs = kept
    notebook.metadata.pop("widgets", None)
    with atomic_write(path) as partial:
        nbformat.write(notebook, partial)


if __name__ == "__main__":
    for path in [Path(name) for name in sys.argv[1:]] or sorted(FOLDER.glob("*.ipynb")):
        began = time.perf_counter()
        render(path)
        print(f"{path.name}: {time.perf_counter() - began:.0f} s")
