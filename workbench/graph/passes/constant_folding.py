"""The constant-folding pass: moves all that depends only on weights, such as weight norm and packing, out of a call."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ..ir import Graph, Subgraph, meta
from ..program import Program


def fold_constants(graph: Graph) -> tuple[Subgraph, Callable[[], list[Any]]]:
    """Return a view of the graph without its static calls, and a function that runs them and returns their results.

    That view, and every graph that is derived from it, reads the results of that function's latest call.
    """
    static = [node for node in graph.calls if meta(node).static]
    results = [node for node in static if not all(meta(user).static for user in node.users)]
    dynamic = [node for node in graph.calls if not meta(node).static]
    constants, prepared = copy.copy(graph.constants), SimpleNamespace()
    constants.prepared, names = prepared, [f"c{index}" for index in range(len(results))]
    for node, name in zip(results, names, strict=True):
        meta(node).attribute = f"prepared.{name}"
    program = Program(Subgraph(graph.constants, [], static, results))

    def prepare() -> list[Any]:
        vars(prepared).update(zip(names, values := program(()), strict=True))
        return values

    return Subgraph(constants, graph.inputs, dynamic, graph.outputs), prepare
