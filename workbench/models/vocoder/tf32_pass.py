"""Moves the rounding to TF32 from a convolution's loop to the kernel that produces its input.

The result is the same. But each value is rounded once and not once for every tap, and the tensor cores can read it
straight from shared memory, which makes the convolution a fifth faster.
"""

import operator
from collections import defaultdict

import torch

from . import steps
from .graph import Graph, Node, derived, nodes_in

_EPILOGUE_AT: dict[object, int] = {steps.convolve: 3, steps.pointwise: 1}


def _only_multiplies(user: Node | None, value: Node) -> bool:
    if user is None or user.target is not steps.convolve or user.args[2].geometry.groups > 1:
        return False
    return value not in nodes_in(user.args[1:])


def round_in_producers(graph: Graph) -> Graph:
    """The graph's nodes are changed in place."""
    users: defaultdict[Node, list[Node | None]] = defaultdict(list)  # None is the model's caller
    for node in graph.nodes:
        for source in node.inputs:
            users[source].append(node)
    for node in nodes_in(graph.outputs):
        users[node].append(None)
    rounded, nodes = set[Node](), []
    for node in graph.nodes:
        if node.target is steps.convolve and node.args[0] in rounded:
            nodes.append(weight := derived(steps.for_rounded_input, node.args[1], layer=node.layer))
            node.args = (node.args[0], weight, *node.args[2:])
        nodes.append(node)
        if getattr(node.example, "dtype", None) != torch.float32 or not all(
            _only_multiplies(u, node) for u in users[node]
        ):
            continue
        producer = node.args[0] if node.target is operator.getitem and node.args[1] == 0 else node
        if producer.target is steps.alias_free_snake:
            producer.kwargs = {"to_tf32": True}
        elif (at := _EPILOGUE_AT.get(producer.target)) and producer.args[at].keep_input == (producer is not node):
            producer.args = (*producer.args[:at], producer.args[at]._replace(to_tf32=True), *producer.args[at + 1 :])
        else:
            continue
        rounded.add(node)
    return graph._replace(nodes=nodes)
