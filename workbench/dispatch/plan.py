"""What `dispatch_blas` found, and where each product goes."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..kernels.linear import FEW_ROWS, is_decoding


@dataclass(frozen=True)
class Product:
    name: str
    shape: tuple[int, ...]  # rows, inputs and outputs, for the example
    fused: tuple[str, ...]
    device: str
    _obstacle: str = ""  # what keeps it from our kernel, however few its rows

    def _decision(self) -> tuple[str, str]:
        if self._obstacle:
            return "library", self._obstacle
        if self.device != "cuda":
            return "library", f"our kernel is for GPUs, and this is on {self.device}"
        if is_decoding(self.shape[0]):
            return "kernel", f"{FEW_ROWS} rows or fewer: reading the weights is all the work"
        return "library", f"over {FEW_ROWS} rows: each weight is used many times"

    @property
    def route(self) -> str:
        return self._decision()[0]

    @property
    def reason(self) -> str:
        return self._decision()[1]


class Node(NamedTuple):
    """One operation, for a picture of the graph."""

    label: str
    sources: tuple[int, ...]
    product: int | None  # its place in the plan, if it is part of a product


@dataclass(frozen=True, repr=False)
class Plan:
    """A sequence of products, which prints as a table."""

    _products: tuple[Product, ...]
    _before: Sequence[Node]
    _after: Sequence[Node]

    def __len__(self) -> int:
        return len(self._products)

    def __iter__(self) -> Iterator[Product]:
        return iter(self._products)

    def __getitem__(self, index: int) -> Product:
        return self._products[index]

    def on(self, device: str) -> "Plan":
        """The routes that the same calls would take on a device that need not be here, such as "cuda"."""
        kind = str(device).partition(":")[0]
        return replace(self, _products=tuple(replace(product, device=kind) for product in self))

    def _table(self) -> list[tuple[str, ...]]:
        rows = [(p.name, "{} × {} → {}".format(*p.shape), " + ".join(p.fused), p.route, p.reason) for p in self]
        return [("product", "rows × in → out", "with", "route", "reason"), *rows]

    def __repr__(self) -> str:
        if not self:
            return "No matrix product was found."
        widths = [max(map(len, column)) for column in zip(*self._table(), strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in self._table())

    def _repr_html_(self) -> str:
        def line(row: Sequence[str], tag: str) -> str:
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in row)
                + "</tr>"
            )

        head, *rows = self._table()
        body = line(head, "th") + "".join(line(row, "td") for row in rows)
        return f'<table class="tex2jax_ignore mathjax_ignore" style="margin-left:0">{body}</table>'
