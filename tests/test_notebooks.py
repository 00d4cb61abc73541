"""The notebooks as they are saved, and as people use them. nbval runs them once, from top to bottom."""

import ast
import copy
import functools
import json
import re

import pytest
import torch

import workbench as wb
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
    for cell in (cells[0], *cells[2:6], cells[2], cells[4], cells[5]):  # at the end, some of them again
        exec(cell.replace("half_width = 12, 0.3", f"half_width = {design}"), names)
    names["plt"].close("all")
    assert len(names["h"]) == len(names["window"]) == int(design.split(",")[0])


def test_the_answer_on_aliasing_is_what_its_cells_find():
    need("matplotlib").use("agg")
    cells, names = code_of(ROOT / "notebooks/02_kaiser_sinc.ipynb"), {"one": torch.ones(1)}
    exec(cells[0] + "\n" + (cell := next(each for each in cells if "ALPHA = 4.0" in each)), names)
    unfiltered = names["aliasing"](functools.partial(wb.snake, log_scale=False))
    gains = [unfiltered - names["levels"][choice] for choice in ((12, 2), (32, 2), (32, 4))]
    assert gains == pytest.approx([7, 7 + 5, 24], abs=0.6)
    exec(cell.replace("ALPHA = 4.0", "ALPHA = 1.0"), names)
    assert all(names["levels"][taps, 2] < names["levels"][taps, 4] for taps, _ in names["choices"])


def test_the_planted_faults_are_found_and_any_model_fits_the_last_cell(python):
    """A padded convolution with random weights stands in for Mimi, which nbval runs."""
    need("triton")
    cells = code_of(ROOT / "notebooks/07_your_kernel.ipynb")
    first, mended = (cell for cell in cells if "@triton.jit" in cell)
    start = f"""
import torch, workbench as wb
device, RATE, display = "{"cuda" if GPU else "cpu"}", 2000, print
layer = torch.nn.Sequential()
layer.pad, layer.conv = torch.nn.ConstantPad1d((2, 0), 0), torch.nn.Conv1d(64, 1, 3)
def check(fn):
    inputs = layer.to(device), torch.randn(2, 64, 300, device=device)
    print(wb.bench.KernelBenchmark(fn, lambda module, x: module(x), inputs).check())
"""
    own = cells[-1].replace("torch.nn.ELU()", "torch.nn.LayerNorm(1994), torch.nn.Unflatten(1, (32,))")
    broken = mended.replace("(source >= 0) & ", "")
    steps = [start, first, "check(first_try)", mended, "check(triton_conv)", broken, "check(triton_conv)", own]
    printed = python("\n".join(steps))
    assert re.findall(r"(?m)^(?:first_try|triton_conv) (\w+)", printed) == ["FAILS", "passes", "FAILS"]
    assert GPU or "wrong in samples 128 to 129 and samples 256 to 257" in printed
    assert GPU or "before the start of x_ptr" in printed
    assert "Its slowest layer gets" in printed


def test_the_count_of_bytes_and_the_direct_kernel_are_as_the_prose_says(python):
    need("triton")
    cells = code_of(ROOT / "notebooks/03_fusion.ipynb")
    kernel, check = (cell for cell in cells if "direct_kernel" in cell)
    check = re.sub(r"(?m)^wb.*check\(\)$", r"print(\g<0>)", check)
    printed = python("\n".join([*cells[:4], kernel, check]), MPLBACKEND="agg")
    assert "Eager moves 38 times the input" in printed
    assert "direct passes" in printed


def test_the_answers_quote_the_recorded_times():
    """If a report is recorded again, the prose has to follow it."""

    def ratio(case, slower, faster="workbench"):
        return case["timings"][slower]["median"] / case["timings"][faster]["median"]

    snake, (long, short) = wb.bench.recorded()["cases"][0], wb.bench.recorded("vocoder-h100")["cases"][2:4]
    whisper = next(case for case in wb.bench.recorded("decode-h100")["cases"] if "CUDA graph" in case["timings"])
    mimi = next(case for case in wb.bench.recorded("codecs-h100")["cases"] if case["name"] == "Mimi, 10 s")
    quotes = {
        "00_start": [
            f"BigVGAN runs {ratio(long, 'eager'):.0f} times",
            f"decodes {ratio(whisper, 'Whisper'):.0f} times",
        ],
        "03_fusion": [f"**{ratio(snake, 'eager'):.0f} times", f"within {ratio(snake, 'workbench', 'copy') - 1:.0%} of"],
        "08_mimi": [f"**{ratio(mimi, 'eager'):.0f} times"],
        "09_whole_vocoder": [f"**{ratio(long, 'eager'):.0f} times", f"and {ratio(short, 'eager'):.0f} times"],
    }
    for name, expected in quotes.items():
        answer = "".join(json.loads((ROOT / f"notebooks/{name}.ipynb").read_bytes())["cells"][-1]["source"])
        assert [quote for quote in expected if quote not in answer] == [], name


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
    assert ("This cell was skipped" in printed_by(notebook)) == ("# needs Triton" in "".join(code_of(path)))
    if re.search(r"TuningPanel\((?!triton_bench)", "".join(code_of(path))):
        assert re.search("Registers and spills are left out.*triton cannot be imported", printed_by(notebook))
    if training := [cell.outputs for cell in cells if "STEPS = 20" in cell.source and not GPU]:
        assert training[0] == training[1], "the second run did not start from the same weights"
