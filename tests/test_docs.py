"""The manual's examples run, its links lead somewhere, and it lists all that is public."""

import inspect
import re
import shutil

import pytest

import workbench as wb
from tests.conftest import GPU, ROOT
from tests.helpers import need

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
@pytest.mark.usefixtures("tiny")  # downloaded first, as its progress bar is not among what they print
def test_the_examples_run_and_print_what_they_say(page, python):
    script = "\n".join(examples(page))
    if "wb.align(" in script:
        need("av")
    if "import triton" in script:
        need("triton")
    printed = python(script, TORCH_LOGS="-torch.utils.flop_counter")  # that module remarks on a missing Triton
    comments = re.findall(r"print\(.*\)  # (.*(?:\n#  .*)*)", script)  # further lines of output are indented
    assert printed.splitlines() == [line for comment in comments for line in comment.split("\n# ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^)#]+)", re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_function_is_listed_with_its_parameters():
    listed = dict(re.findall(r"\| `(wb[\w.]+)\((.*?)\)` \|", (ROOT / "docs/api.md").read_text(encoding="utf-8")))
    public = {
        f"{prefix}.{name}": [p for p in inspect.signature(getattr(module, name)).parameters if p[0] != "_"]
        for prefix, module in (("wb", wb), ("wb.bench", wb.bench), ("wb.compat", wb.compat), ("wb.ui", wb.ui))
        for name in module.__all__
        if callable(getattr(module, name))
    }
    assert {name: re.findall(r"(?:^|, )\**(\w+)", text) for name, text in listed.items()} == public


@pytest.mark.parametrize("interpret", [None, "1"])
def test_the_recipe_for_a_new_kernel_works_when_followed(python, tmp_path, interpret):
    need("triton")
    site = tmp_path / "site"
    for folder in ("workbench", "data"):
        shutil.copytree(ROOT / folder, site / folder)
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    for name, code in re.findall(r"```py\n# (workbench/\S+\.py).*?\n(.*?)```", page, re.DOTALL):
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(code, encoding="utf-8")
    with (site / "workbench/bench/__init__.py").open("a") as file:
        file.write("from .suites import softsign  # noqa: F401\n")
    script = f"""
        import pytest, torch, workbench as wb
        from workbench.kernels.softsign import softsign

        x = torch.randn(3, 1001)[:, 1:]
        torch.testing.assert_close(softsign(x, backend={"triton" if interpret else "numba"!r}), x / (1 + abs(x)))
        with pytest.warns(RuntimeWarning, match="under autograd"):
            assert softsign(x.requires_grad_()).requires_grad
        if not {interpret}:
            panel = wb.ui.TuningPanel("softsign")
            panel._controls["dtype"].value = torch.bfloat16
            print(*panel._controls, *panel._result.lines)
    """
    printed = python(script, path=site, TRITON_INTERPRET=interpret)
    assert interpret or re.search(r"block warps .*of float64.*× the floor", printed)
    assert interpret or GPU or "registers per thread" in printed


LAYERS = ["runtime", "reasons", "patch", "kernels", "compat", "graph", "dispatch", "models"]
LAYERS += ["io", "alignment", "bench", "ui", "cli"]


def test_a_layer_imports_only_from_those_above_it():
    for path in ROOT.glob("workbench/*/**/*.py"):
        parts = path.relative_to(ROOT / "workbench").parts
        lines = re.findall(rf"from \.{{{len(parts)}}}(\w+)?(?!\.\.)[\w.]* import (.*)", path.read_text("utf-8"))
        used = {name for first, names in lines for name in ([first] if first else names.split(", "))} & set(LAYERS)
        assert used <= set(LAYERS[: LAYERS.index(parts[0]) + 1]), path
