"""The notebooks as they are saved, and as people use them. nbval runs them once, from top to bottom."""

import ast
import copy
import json
import re
import textwrap

import pytest

from tests.conftest import GPU, ROOT
from tests.helpers import need

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def printed_by(notebook):
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    return "".join("".join(output.get("text") or output["data"].get("text/plain", "")) for output in outputs)


@each_notebook
def test_it_is_saved_with_its_pictures(path):
    text = path.read_text(encoding="utf-8")
    assert all(cell["execution_count"] for cell in json.loads(text)["cells"] if cell["cell_type"] == "code")
    assert text.count("image/png") >= 5
    assert "vnd.jupyter.widget" not in text, "save it with scripts/render_notebooks.py"


def code_of(path):
    cells = json.loads(path.read_bytes())["cells"]
    return [re.sub(r"(?m)^%.*", "", "".join(cell["source"])) for cell in cells if cell["cell_type"] == "code"]


@each_notebook
def test_every_check_says_what_it_expected(path):
    for node in ast.walk(ast.parse(code := "\n".join(code_of(path)))):
        if isinstance(node, ast.Assert):
            assert node.msg is not None, ast.unparse(node)
            assert "expected" in ast.unparse(node.msg)
    assert ".testing." not in code, "those assertions do not say what was expected"


@pytest.mark.parametrize("design", ["16, 0.3", "2, 0.3", "13, 0.1", "8, 0.05", "64, 0.6"])
def test_the_derivation_of_the_filter_follows_the_numbers(design):
    """Its cells check their result against wb.kaiser_sinc."""
    need("matplotlib").use("agg")
    cells, names = code_of(ROOT / "notebooks/02_kaiser_sinc.ipynb"), {}
    for cell in (cells[0], *cells[4:-1], cells[4], cells[6]):  # at the end, two of them out of order
        exec(cell.replace("half_width = 12, 0.3", f"half_width = {design}"), names)
    names["plt"].close("all")
    assert len(names["h"]) == len(names["window"]) == int(design.split(",")[0])


def test_the_planted_fault_and_the_exercise_fail_and_the_solution_passes(python):
    need("triton")
    path = ROOT / "notebooks/07_your_kernel.ipynb"
    cells, prose = code_of(path), "".join("".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"])
    exercise = next(cell for cell in cells if "your turn" in cell)
    solution = textwrap.indent(re.search(r"```python\n(.*?)```", prose, re.DOTALL)[1], "    ")
    solved = re.sub(r".*your turn.*\n", solution, exercise)
    script = "\n".join([*cells[:4], exercise, solved, solved.replace("(t >= k) & ", "")])
    verdicts = re.findall(r"(?m)^(?:first_snake|fir) (\w+)", printed := python(script))
    assert verdicts == ["passes", "FAILS", "FAILS", "passes", "FAILS"]
    assert GPU or "the first 3863 samples of every row but the first" in printed
    assert "the first 11 samples" in printed


@pytest.mark.matrix
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.usefixtures("tiny")
def test_every_cell_runs_twice_and_without_triton(path, tmp_path):
    nbformat, nbclient = need("nbformat"), need("nbclient")
    notebook = nbformat.read(path, 4)
    cells = [copy.deepcopy(cell) for cell in notebook.cells if cell.cell_type == "code" for _ in range(2)]
    notebook.cells = [nbformat.v4.new_code_cell("import sys; sys.modules['triton'] = None"), *cells]
    for cell in cells:  # nbval has trained for all the steps
        cell.source = cell.source.replace("STEPS = 300", "STEPS = 20")
    nbclient.NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)
    assert ("aligning   0%" in printed_by(notebook)) == ("wb.bench.speech" in path.read_text(encoding="utf-8"))
    if re.search(r"TuningPanel\((?!bench|mine)", "".join(code_of(path))):
        assert re.search("Registers and spills are left out.*triton cannot be imported", printed_by(notebook))
    if training := [cell.outputs for cell in cells if "STEPS = 20" in cell.source and not GPU]:
        assert training[0] == training[1], "the second run did not start from the same weights"
