"""Shows the kernels' source code, which it reads from the package's own files."""

import ast
import html
from pathlib import Path

from IPython.display import Code

_KERNELS = Path(__file__).parent.parent / "kernels"
_LONGEST_UNFOLDED = 30  # lines
_FUNCTIONS = {
    ("snake", "torch"): ("snake/reference.py", "snake"),
    ("snake", "triton"): ("snake/gpu.py", "activate", "plain_kernel"),
    ("snake", "numba"): ("snake/cpu.py", "activate", "_plain"),
    ("alias_free_snake", "torch"): ("snake/reference.py", "upsample", "snake", "downsample", "alias_free_snake"),
    ("alias_free_snake", "direct"): ("snake/gpu.py", "upsampled_sample", "_direct", "direct_kernel"),
    ("alias_free_snake", "triton"): ("snake/gpu.py", "interpolate", "decimate", "_polyphase", "polyphase_kernel"),
    ("alias_free_snake", "numba"): ("snake/cpu.py", "alias_free_tile"),
    ("backward", "torch"): ("snake/backward/reference.py", "_fold", "gradients"),
    ("backward", "triton"): ("snake/backward/gpu.py", "snake_backward", "polyphase_run"),
    ("backward", "numba"): ("snake/backward/cpu.py", "_snake_backward", "_sample", "_two_phases", "_polyphase"),
    ("conv1d", "torch"): ("conv/reference.py", "conv1d"),
    ("conv1d", "triton"): ("conv/gpu/kernel.py", "conv_kernel"),
    ("conv1d", "numba"): ("conv/cpu/gemm.py", "_product", "_kernel"),
    ("median_filter", "torch"): ("median/reference.py", "median_filter"),
    ("median_filter", "triton"): ("median/gpu.py", "_two_medians", "median_kernel"),
    ("median_filter", "numba"): ("median/cpu.py", "_median", "_network_kernel"),
    ("dtw", "torch"): ("dtw/reference.py", "totals", "dtw"),
    ("dtw", "triton"): ("dtw/gpu.py", "_recurrence", "_wavefront"),
    ("dtw", "numba"): ("dtw/cpu.py", "_cell", "_four_rows", "_dtw"),
    ("linear", "torch"): ("linear/reference.py", "linear"),
    ("linear", "triton"): ("linear/gpu.py", "gemv_kernel"),
    ("linear", "numba"): ("linear/cpu.py", "_tile_outputs", "_products"),
}


class _Listing(Code):
    def _repr_html_(self) -> str:
        """Return HTML that folds if it is long. It scrolls sideways, as wrapped lines would hide the indentation."""
        code = super()._repr_html_().replace("<pre>", '<pre style="white-space:pre;overflow-x:auto">', 1)
        if len(lines := self.data.splitlines()) <= _LONGEST_UNFOLDED:
            return code
        return f"<details><summary>Show {len(lines)} lines of {html.escape(lines[0][2:])}</summary>{code}</details>"


def source(kernel: str, version: str) -> Code:
    """Return a kernel's source. `version` is "torch", "triton", "numba" or "direct". Triton need not be installed."""
    if (kernel, version) not in _FUNCTIONS:
        raise ValueError(f"(kernel, version) must be one of {list(_FUNCTIONS)}, got {(kernel, version)}")
    file, *names = _FUNCTIONS[kernel, version]
    text = (_KERNELS / file).read_text(encoding="utf-8")
    lines, found = text.replace("  # fmt: skip", "").splitlines(), {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found[node.name] = "\n".join(lines[first - 1 : node.end_lineno])
    return _Listing(f"# workbench/kernels/{file}\n\n" + "\n\n\n".join(found[name] for name in names), language="python")
