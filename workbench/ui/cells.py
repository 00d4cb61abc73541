"""Lets a notebook with Triton kernels in its cells run from top to bottom where there is no Triton."""

from importlib.util import find_spec

from IPython.core.getipython import get_ipython

_MARK = "# needs triton"
_REMARK = "This cell was skipped: it needs Triton, which is not installed here."


def _skip_if_marked(lines: list[str]) -> list[str]:
    is_marked = bool(lines) and lines[0].lower().startswith(_MARK)
    return [f"print({_REMARK!r})\n"] if is_marked and not find_spec("triton") else lines


def skip_cells_without_triton() -> None:
    """From now on, a cell that starts with `# needs Triton` says so in place of running, if Triton is not installed."""
    if (shell := get_ipython()) and _skip_if_marked not in shell.input_transformers_post:
        shell.input_transformers_post.append(_skip_if_marked)
