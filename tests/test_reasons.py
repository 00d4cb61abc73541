"""Every reason that the package gives is in the table, and the docs show that table."""

import ast
import runpy

from tests.conftest import ROOT
from workbench.reasons import SENTENCES

TABLE = {code: sentence for group in SENTENCES.values() for code, sentence in group.items()}


def uses():
    """Each code in a call that makes a reason, with its number of details if that can be told."""
    for path in ROOT.glob("workbench/**/*.py"):
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(call, ast.Call) and getattr(call.func, "id", "") in ("decline", "Reason", "Unrecordable"):
                first, *details = call.args
                if call.func.id == "Reason" and details:
                    details = getattr(details[0], "elts", [ast.Starred(None)])
                count = None if any(isinstance(each, ast.Starred) for each in details) else len(details)
                for code in [first.body, first.orelse] if isinstance(first, ast.IfExp) else [first]:
                    if isinstance(code, ast.Constant):
                        yield code.value, count


def test_each_code_is_used_with_the_details_that_its_sentence_needs():
    found = list(uses())
    assert {code for code, _ in found} == TABLE.keys()
    assert [code for code, count in found if count not in (None, TABLE[code].count("{}"))] == []
    assert len(TABLE) == sum(map(len, SENTENCES.values())), "a code is in two groups"


def test_the_docs_have_the_table():
    page = runpy.run_path(str(ROOT / "scripts/write_reasons.py"))["page"]()
    assert (ROOT / "docs/reasons.md").read_text(encoding="utf-8") == page, "run scripts/write_reasons.py"
