"""The mask pass: lets our kernels run on padded signals, whose true lengths they read from a table on the device.

A kernel treats the true end of each row as the end of its signal, and skips the tiles beyond it. So the padding changes
no result and takes little time, but the output's padding holds arbitrary values. A length bucket pads every row alike;
a batch of clips pads each row to the longest.
"""

import operator
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..ir import Graph, Node, is_node


class LengthTable:
    """Has an entry for each distinct pair of a kernel's input length and output length."""

    def __init__(self) -> None:
        self.entries: dict[tuple[Hashable, Hashable], Node] = {}

    def fill(self, rows: Sequence[Any]) -> Tensor:
        """Return the table on the CPU, as int32 [entries, batch, 2]. `rows[b][key]` is that length in batch row b."""
        pairs = [[(lengths[before], lengths[after]) for lengths in rows] for before, after in self.entries]
        return torch.from_numpy(np.array(pairs, np.int32))


def mask_padding(
    graph: Graph, length_of: Mapping[Node, Hashable], targets: Container[Any] = ops.KERNELS
) -> LengthTable:
    """Change a fused graph in place, so that it takes a filled table as its last input.

    `length_of` gives each signal a key for its length. Signals with the same key are always equally long. Calls of
    `targets` get their entry of the table as the keyword `lengths`.
    """
    table = LengthTable()
    with graph.fx.inserting_before(None):
        given = graph.input("lengths")
    for node in graph.calls:
        pads_only_left = node.target is ops.pad and not is_node(node.args[2]) and node.args[2] <= 0
        if node.target in targets and node.args[0] in length_of and not pads_only_left:
            before = length_of[node.args[0]]
            if (pair := (before, length_of.get(node, before))) not in table.entries:
                with graph.fx.inserting_before(node):
                    table.entries[pair] = graph.call(operator.getitem, given, len(table.entries))
            node.update_kwarg("lengths", table.entries[pair])
    return table
