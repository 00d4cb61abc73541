"""The notebooks as they are saved, and without Triton. nbval runs them as they are."""

import json
import re

import pytest
from conftest import ROOT
from helpers import need

each_notebook = pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)


def printed_by(notebook):
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    return "".join("".join(output.get("text") or output["data"].get("text/plain", "")) for output in outputs)


@each_notebook
def test_it_is_saved_with_its_pictures(path):
    text = path.read_text(encoding="utf-8")
    assert all(cell["execution_count"] for cell in json.loads(text)["cells"] if cell["cell_type"] == "code")
    assert text.count('"image/png"') >= 5
    assert "vnd.jupyter.widget" not in text, "save it with docs/render.py"


@each_notebook
@pytest.mark.usefixtures("tiny")
def test_it_runs_without_triton(path, tmp_path):
    nbformat, nbclient = need("nbformat"), need("nbclient")
    notebook = nbformat.read(path, 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import sys; sys.modules['triton'] = None"))
    for cell in notebook.cells:  # nbval has trained for the whole time
        cell.source = cell.source.replace("SECONDS = 30", "SECONDS = 10")
    nbclient.NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)
    assert ("aligning   0%" in printed_by(notebook)) == ("wb.bench.speech" in path.read_text(encoding="utf-8"))
    if "TuningPanel" in path.read_text(encoding="utf-8"):
        assert re.search("Registers and spills are left out.*triton cannot be imported", printed_by(notebook))
