"""Replaces runs of nodes by one call each, for the passes that make regions, buckets and fusion groups."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..ir import Example, Graph, Node, Rewriter, Subgraph, example, meta

Schedule = list[Node | list[Node]]
SIZE_READERS = (Tensor.size, Tensor.dim, ops.sizes)


def outline(graph: Subgraph, schedule: Schedule, build: Callable[[Subgraph], Callable[..., list[Any]]]) -> Graph:
    """Return the graph in the order of `schedule`, where each list of nodes is one call of `build(their subgraph)`."""
    rewriter = Rewriter(graph)
    for item in schedule:
        if not isinstance(item, list):
            rewriter.copy(item)
            continue
        inside, sources = set(item), dict.fromkeys(source for node in item for source in node.all_input_nodes)
        inputs = [source for source in sources if not meta(source).attribute and source not in inside]
        results = [node for node in item if not inside.issuperset(node.users)]
        run = rewriter.graph.constant(build(Subgraph(graph.constants, inputs, item, results)), "region", static=False)
        call = rewriter.call(operator.call, run, *inputs, required=True)
        for at, node in enumerate(results):
            rewriter.values[node] = rewriter.call(operator.getitem, call, at, example=example(node))
    return rewriter.finish(graph.outputs)


def whole(graph: Graph) -> Subgraph:
    return Subgraph(graph.constants, graph.inputs, graph.calls, graph.outputs)


def size_nodes(graph: Subgraph, inputs: Sequence[Node] = ()) -> set[Node]:
    """Return the nodes that read sizes, or compute with sizes alone. They run on the host, and launch nothing."""
    found = {*inputs, *[node for node in graph.inputs if ops.is_number(example(node))]}
    for node in graph.calls:
        makes_tensors = isinstance(example(node), Example) or meta(node).operation or node.target is operator.call
        from_sizes = all(each in found or meta(each).attribute for each in node.all_input_nodes)
        if node.target in SIZE_READERS or (from_sizes and not makes_tensors):
            found.add(node)
    return found


def is_buffered(value: object, device: torch.device) -> bool:
    """Return whether a CUDA graph reads this input from a buffer. Any other input's value is baked into the graph."""
    return isinstance(value, Tensor) and value.device == device


def key_of(values: Sequence[Any], device: torch.device) -> tuple[object, ...]:
    """Return the properties of these inputs that a CUDA graph bakes in, for use in its cache key."""

    def key(value: Any) -> object:
        if isinstance(value, Tensor):
            return (value.shape, value.stride(), value.dtype) if value.device == device else repr(value.tolist())
        return key_of(value, device) if isinstance(value, tuple | list) else value

    return tuple(map(key, values))
