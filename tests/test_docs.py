"""The manual's examples run, its links lead somewhere, and it lists all that is public."""

import inspect
import re

import pytest

import workbench as wb
from tests.conftest import ROOT
from tests.helpers import need

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
@pytest.mark.usefixtures("tiny")  # downloaded first, as its progress bar is not among what they print
def test_the_examples_run_and_print_what_they_say(page, python):
    script = "\n".join(examples(page))
    if "wb.align(" in script:
        need("av")
    printed = python(script, TORCH_LOGS="-torch.utils.flop_counter")  # that module remarks on a missing Triton
    assert printed.splitlines() == re.findall(r"print\(.*\)  # (.*)", script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_function_is_listed_with_its_parameters():
    listed = dict(re.findall(r"\| `(wb[\w.]+)\((.*?)\)` \|", (ROOT / "docs/api.md").read_text(encoding="utf-8")))
    public = {
        f"{prefix}.{name}": list(inspect.signature(getattr(module, name)).parameters)
        for prefix, module in (("wb", wb), ("wb.bench", wb.bench), ("wb.compat", wb.compat), ("wb.ui", wb.ui))
        for name in module.__all__
        if callable(getattr(module, name))
    }
    assert {name: re.findall(r"(?:^|, )\*?(\w+)", text) for name, text in listed.items()} == public
