"""The constant-folding pass: moves all that depends only on weights, such as weight norm and packing, out of a call."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ..ir import Graph, Rewriter, meta, subgraph
from ..program import Program


def fold_constants(graph: Graph) -> tuple[Graph, Callable[[], list[Any]]]:
    """Return the graph without its static calls, and a function that runs them and returns their results.

    The new graph, and every graph that is derived from it, reads the results of that function's latest call.
    """
    static = [node for node in graph.calls if meta(node).static]
    results = [node for node in static if not all(meta(user).static for user in node.users)]
    rewriter, prepared = Rewriter(graph), SimpleNamespace()
    rewriter.graph.constants.prepared = prepared
    names = [f"c{index}" for index in range(len(results))]
    for node, name in zip(results, names, strict=True):
        rewriter.values[node] = rewriter.graph.add("get_attr", f"prepared.{name}", (), {}, node.name, meta(node))
    for node in graph.calls:
        if not meta(node).static:
            rewriter.copy(node)
    program = Program(subgraph(graph, [], static, results))

    def prepare() -> list[Any]:
        vars(prepared).update(zip(names, values := program(()), strict=True))
        return values

    return rewriter.finish(graph.outputs), prepare
