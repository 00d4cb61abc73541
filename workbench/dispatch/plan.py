"""The result of `dispatch_blas`: each matmul that was found, and whether it goes to our GEMV kernel or to BLAS."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..kernels.linear import max_kernel_rows


@dataclass(frozen=True)
class Matmul:
    name: str
    shape: tuple[int, ...]  # rows, inputs and outputs, for the example
    fused: tuple[str, ...]
    device: str
    _obstacle: str = ""  # why our kernel cannot take it, whatever its number of rows
    _dtype: torch.dtype = torch.float32

    def _decision(self) -> tuple[str, str]:
        if self._obstacle:
            return "library", self._obstacle
        if not (max_rows := max_kernel_rows(self.device, self._dtype)):
            return "library", f"our kernel does not take {self._dtype} on {self.device}".replace("torch.", "")
        if self.shape[0] <= max_rows:
            return "kernel", f"{max_rows} rows or fewer: bound by reading the weights"
        return "library", f"over {max_rows} rows: a GEMM, which reuses each weight"

    @property
    def route(self) -> str:
        return self._decision()[0]

    @property
    def reason(self) -> str:
        return self._decision()[1]


class Node(NamedTuple):
    """Describes one operation, for plotting the graph."""

    label: str
    sources: tuple[int, ...]
    matmul: int | None  # the index in the plan of the matmul that it belongs to


@dataclass(frozen=True, repr=False)
class Plan:
    """Holds a sequence of matmuls, and prints as a table."""

    _matmuls: tuple[Matmul, ...]
    _before: Sequence[Node]
    _after: Sequence[Node]

    def __len__(self) -> int:
        return len(self._matmuls)

    def __iter__(self) -> Iterator[Matmul]:
        return iter(self._matmuls)

    def __getitem__(self, index: int) -> Matmul:
        return self._matmuls[index]

    def on(self, device: str) -> "Plan":
        """Return the plan that the same calls would have on a device that need not be here, such as "cuda"."""
        kind = str(device).partition(":")[0]
        return replace(self, _matmuls=tuple(replace(matmul, device=kind) for matmul in self))

    def _table(self) -> list[tuple[str, ...]]:
        rows = [(p.name, "{} × {} → {}".format(*p.shape), " + ".join(p.fused), p.route, p.reason) for p in self]
        return [("matmul", "rows × in → out", "with", "route", "reason"), *rows]

    def __repr__(self) -> str:
        if not self:
            return "No matmul was found."
        widths = [max(map(len, column)) for column in zip(*self._table(), strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in self._table())

    def _repr_html_(self) -> str:
        def line(row: Sequence[str], tag: str) -> str:
            cells = "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in row)
            return f"<tr>{cells}</tr>"

        head, *rows = self._table()
        body = line(head, "th") + "".join(line(row, "td") for row in rows)
        return f'<table class="tex2jax_ignore mathjax_ignore" style="margin-left:0">{body}</table>'
