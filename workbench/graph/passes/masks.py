"""The mask pass: lets our kernels run on padded signals, whose true lengths they read from a table on the device.

A kernel treats the true end of each row as the end of its signal, and skips the tiles beyond it. So the padding changes
no result and takes little time, but the output's padding holds arbitrary values. A length bucket pads every row alike;
a batch of clips pads each row to the longest.
"""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..ir import Graph, Node


class LengthTable:
    """Has an entry for each distinct pair of a kernel's input length and output length."""

    def __init__(self) -> None:
        self.entries: dict[tuple[Hashable, Hashable], Node] = {}

    def fill(self, rows: Sequence[Any]) -> Tensor:
        """Return the table on the CPU, as int32 [entries, batch, 2]. `rows[b][key]` is that length in batch row b."""
        pairs = [[(lengths[before], lengths[after]) for lengths in rows] for before, after in self.entries]
        return torch.tensor(pairs, dtype=torch.int32, device="cpu")


def mask_padding(graph: Graph, length_of: Mapping[Node, Hashable]) -> LengthTable:
    """Change a fused graph in place, so that it takes a filled table as its last input.

    `length_of` gives each signal a key for its length. Signals with the same key are always equally long.
    """
    table = LengthTable()
    with graph.fx.inserting_before(None):
        given = graph.input("lengths")
    for node in graph.calls:
        if node.target in ops.KERNELS and node.args[0] in length_of:
            before = length_of[node.args[0]]
            if (pair := (before, length_of.get(node, before))) not in table.entries:
                with graph.fx.inserting_before(node):
                    table.entries[pair] = graph.call(operator.getitem, given, len(table.entries))
            node.update_kwarg("lengths", table.entries[pair])
    return table
