"""The layout pass: inserts the transposes between our kernels and PyTorch's operations.

Our kernels take and give channels-last signals. Arithmetic, sums and views take them too, if their results only
lead back to our kernels, as in a WaveNet's gate or an RMS norm. Any other operation gets its operands in the layout and
the type that the stock model would give it. Each conversion is made once, however many nodes need it.
"""

import operator
from collections.abc import Container
from typing import Any

from torch import Tensor

from .. import ops
from ..ir import Example, Graph, Node, example, meta
from ..streaming.state import ON_SIGNALS
from ..tracing.functions import suits_any_layout
from .outlining import SIZE_READERS
from .patterns import Recognised

_DENSE = (ops.convolve, ops.pointwise, ops.alias_free_snake)  # not a crop, whose result is a strided view
_MIN_CHANNELS = 16  # PyTorch's inner loop runs over a channels-last signal's channels, and is slow if they are few


def mark_any_layout(found: Recognised, also: Container[Node] = ()) -> None:
    """Set `any_layout` on those of PyTorch's operations in a traced graph that can run on channels-last signals.

    `also` has the nodes for which the caller has a channels-last form.
    """
    patterns, free = found.patterns, dict[Node, None]()

    def accepts(user: Node | None, operand: Node) -> bool:
        if user in patterns:
            return operand in patterns[user].signals or patterns[user].kind in ("scale", "shift", "gate")
        return user in free or (user is not None and user.target in SIZE_READERS)

    for node in reversed(found.nodes):
        is_suited = node.target in (ops.flatten, operator.getitem) or node in also or suits_any_layout(node)
        if node not in patterns and is_suited and all(accepts(user, node) for user in found.users[node]):
            free[node] = None
    for node in reversed(free):
        meta(node).any_layout = any(
            example(each).shape[1] >= _MIN_CHANNELS if each in patterns else meta(each).any_layout
            for each in node.all_input_nodes
        )


def producer_of(node: Node) -> Node:
    """Return the node that computes this value. A kernel that also keeps its activation's input returns a pair."""
    return node.args[0] if node.target is operator.getitem and node.args[0].target in _DENSE else node


def _is_channels_last(node: Node) -> bool:
    return isinstance(example(node), Example) and meta(producer_of(node)).signal_dtype is not None


def _without_identity(node: Node) -> Node:
    return node.args[0] if node.target is ops.identity else node


def convert_layouts(graph: Graph) -> None:
    """Change a fused graph in place."""
    conversions: dict[tuple[Any, ...], Node] = {}

    def converted(user: Node, target: Any, value: Node, *settings: Any) -> Node:
        if (key := (target, _without_identity(value), *settings)) not in conversions:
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
            if operand in signals and node.target in ON_SIGNALS and meta(producer).signal_dtype in (None, dtype):
                node.replace_input_with(operand, _without_identity(operand))
            elif operand in signals and (producer.target not in _DENSE or meta(producer).signal_dtype != dtype):
                node.replace_input_with(operand, converted(node, ops.as_signal, operand, found.shape[1], dtype))
            elif operand not in signals and _is_channels_last(operand):
                if meta(node).any_layout and meta(producer).signal_dtype == found.dtype:
                    node.replace_input_with(operand, _without_identity(operand))
                else:
                    stock = converted(node, ops.as_stock, operand, found.dtype, found.transposed)
                    node.replace_input_with(operand, stock)
        if meta(node).any_layout and meta(node).operation == "view":
            node.target = Tensor.reshape
        elif meta(node).any_layout and meta(node).operation == "contiguous":
            node.target, node.args, node.kwargs, meta(node).operation = Tensor.detach, node.args[:1], {}, ""
    for node in graph.fx.find_nodes(op="call_function", target=ops.identity):
        graph.fx.erase_node(node)
