"""The layout pass: inserts the transposes between our kernels and PyTorch's operations.

Our kernels take and give channels-last signals. Any other operation gets its operands in the layout and the type that
the stock model would give it. Each conversion is made once, however many nodes need it.
"""

import operator
from typing import Any

from .. import ops
from ..ir import Example, Graph, Node, example, meta

_DENSE = (ops.convolve, ops.pointwise, ops.alias_free_snake)  # not a crop, whose result is a strided view


def producer_of(node: Node) -> Node:
    """Return the node that computes this value. A kernel that also keeps its activation's input returns a pair."""
    return node.args[0] if node.target is operator.getitem and node.args[0].target in _DENSE else node


def _is_channels_last(node: Node) -> bool:
    return isinstance(example(node), Example) and meta(producer_of(node)).signal_dtype is not None


def convert_layouts(graph: Graph) -> None:
    """Change a fused graph in place."""
    conversions: dict[tuple[Any, ...], Node] = {}

    def converted(user: Node, target: Any, value: Node, *settings: Any) -> Node:
        value = value.args[0] if value.target is ops.identity else value
        if (key := (target, value, *settings)) not in conversions:
            with graph.fx.inserting_before(user):
                conversions[key] = graph.call(*key, layer=meta(user).layer)
        return conversions[key]

    for node in list(graph.fx.nodes):
        if node.target in (ops.sizes, ops.identity):  # they take any layout
            continue
        dtype = meta(node).signal_dtype
        signals = ops.signals_of(node) if dtype else []
        for operand in node.all_input_nodes:
            found, producer = example(operand), producer_of(operand)
            if operand in signals and (producer.target not in _DENSE or meta(producer).signal_dtype != dtype):
                node.replace_input_with(operand, converted(node, ops.as_signal, operand, found.shape[1], dtype))
            elif operand not in signals and _is_channels_last(operand):
                node.replace_input_with(operand, converted(node, ops.as_stock, operand, found.dtype, found.transposed))
    for node in graph.fx.find_nodes(op="call_function", target=ops.identity):
        graph.fx.erase_node(node)
