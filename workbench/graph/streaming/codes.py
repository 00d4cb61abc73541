"""Finds which codes a model can look up, from the sizes of its tables."""

import operator
from typing import Any

import torch
from torch import Tensor

from ..ir import Node, ancestors, example, meta
from ..program import evaluate
from .analysis import Analysis
from .shapes import BATCH, is_opaque


def _integers(analysis: Analysis, nodes: list[Node], x: Tensor) -> dict[Node, Any]:
    """Compute those of the nodes that do not come from a signal of floats."""
    values = {analysis.input: x.contiguous()}
    for node in nodes[1:]:
        is_ready = all(each in values or meta(each).attribute for each in node.all_input_nodes)
        is_float = node in analysis.signals and getattr(example(node), "dtype", torch.int64).is_floating_point
        if is_ready and not is_float and not is_opaque(node):
            args, kwargs = evaluate(analysis.graph, (node.args, node.kwargs), values)
            values[node] = node.target(*args, **kwargs)
    return values


def valid_codes(analysis: Analysis) -> tuple[Tensor, Tensor] | None:
    """Return the least and the greatest code of each codebook, where an index is a code plus a fixed offset."""
    shapes, like = analysis.shapes, analysis.shapes.frames.example
    lookups = {node: found for node in analysis.signals if (found := analysis.lookup_of(node))}
    if like.is_floating_point() or not lookups:
        return None
    needed = ancestors(shapes.nodes, [index for _, index in lookups.values()], operator.attrgetter("all_input_nodes"))
    # If each code is its codebook's number, an index shows which codebook it is from.
    books, shape = torch.arange(1, like[..., 0].numel() + 1), shapes.frames.shape(BATCH, shapes.period)
    given = books.view_as(like[..., :1]).to(like)
    runs = [_integers(analysis, needed, scale * given.expand(shape)) for scale in (0, 1, 2)]
    low, high = (torch.full_like(books, bound) for bound in (torch.iinfo(like.dtype).min, torch.iinfo(like.dtype).max))
    for node, (table, index) in lookups.items():
        if index in runs[0]:
            offset, once, twice = (run[index].flatten().long().cpu() for run in runs)
            size, wraps = shapes.shape(table)[0], meta(node).operation != "embedding"
            if torch.equal(twice - once, book := once - offset) and 0 < book.min() <= book.max() <= len(books):
                low.scatter_reduce_(0, book - 1, -size * wraps - offset, "amax")
                high.scatter_reduce_(0, book - 1, size - 1 - offset, "amin")
    return low.view_as(given).to(like), high.view_as(given).to(like)
