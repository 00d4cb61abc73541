"""The transpose pass: moves the layers that a model runs on a signal's transpose [B, T, C] onto the signal itself.

A ConvNeXt block transposes its signal for a layer norm and two linear layers. Our signals are channels-last, so that
transpose is only a change of notation. Without it, a linear layer is a 1 × 1 convolution, and gets an epilogue.
"""

from typing import Any

import torch
from torch import Tensor

from ...kernels.conv import tiling
from .. import ops
from ..ir import Example, Graph, Node, example, is_node, meta
from ..streaming.state import attend
from ..tracing.functions import LINEAR, arguments, suits_any_layout
from .patterns import ACTIVATIONS, ALIASES

_MIN_FEATURES = 16  # a narrower linear layer, such as a classifier, is left to PyTorch
_ARITHMETIC = ("add", "sub", "mul", "div")


def _is_three_dimensional(value: object) -> bool:
    return is_node(value) and isinstance(example(value), Example) and len(example(value).shape) == 3


def _transposes(node: Node) -> bool:
    """Return whether the node swaps the last two axes of a tensor that has three."""
    if node.kwargs or not _is_three_dimensional(node) or not node.args or not _is_three_dimensional(node.args[0]):
        return False
    name, axes = meta(node).operation, node.args[1:]
    axes = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
    order = [axis % 3 if type(axis) is int else None for axis in axes]
    return name == "mT" or (name, order) in (("transpose", [1, 2]), ("transpose", [2, 1]), ("permute", [0, 2, 1]))


def _as_columns(value: Tensor) -> Tensor:
    """Return an operand of [B, T, C] as the same operand of [B, C, T]."""
    return value.mT if value.ndim > 1 else value[:, None] if value.ndim else value


def _transposed(found: Example) -> Example:
    *outer, rows, columns = (1, *found.shape) if len(found.shape) == 1 else found.shape
    return found._replace(shape=(*outer, columns, rows), transposed=len(outer) == 1 and not found.transposed)


class _Sinking:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph, self.device = graph, device
        self.signals: set[Node] = set()  # the values that have a convolution's channels as their second axis
        self.signal_of: dict[Node, Node] = {}  # for the transpose of each of those
        self.time_major: set[Node] = set()  # the values [B, T, C] that other arithmetic makes of those transposes
        self.attended: set[Node] = set()  # the results of a stream's attention, and their views

    def _transpose(self, node: Node) -> Node:
        known = {"operation": "mT", "layer": meta(node).layer, "example": _transposed(example(node))}
        return self.graph.call(_as_columns, node, **known)

    def _stays_time_major(self, node: Node) -> bool:
        """Return whether the node has the shape of an operand that is a signal's transpose, and keeps its layout."""
        sources = [each for each in node.all_input_nodes if each in self.signal_of or each in self.time_major]
        return any(example(each).shape == example(node).shape for each in sources) and suits_any_layout(node)

    def _operand(self, value: Any) -> Any:
        if not is_node(value) or not isinstance(example(value), Example) or not example(value).shape:
            return value
        return self.signal_of.get(value) or self._transpose(value)

    def _on_signal(self, node: Node) -> tuple[Any, tuple[Any, ...], dict[str, Any], str] | None:
        """Return the call that gives the node's transpose from signals, if there is one: its parts, and its name."""
        name, x = meta(node).operation, self.signal_of.get(node.args[0]) if is_node(node.args[0]) else None
        is_linear = name == "linear" and (x or node.args[0] in self.time_major or node.args[0] in self.attended)
        if is_linear and tiling.suits_linear(self.device, example(node).dtype):
            given = arguments(node.args, node.kwargs, ("input", "weight", "bias"), bias=None)
            if len(shape := example(given["weight"]).shape) == 2 and min(shape) >= _MIN_FEATURES:
                x = x or self._transpose(node.args[0])
                taps = example(given["weight"])._replace(shape=(*shape, 1))
                weight = self.graph.call(Tensor.unsqueeze, given["weight"], -1, example=taps)
                return ops.linear, (x, weight, given["bias"]), {}, LINEAR
        if name == "layer_norm" and x:
            names = ("input", "normalized_shape", "weight", "bias", "eps")
            given = arguments(node.args, node.kwargs, names, weight=None, bias=None, eps=1e-5)
            if isinstance(given["normalized_shape"], tuple | list) and len(given["normalized_shape"]) == 1:
                return ops.layer_norm, (x, *map(given.get, names[1:])), {}, name
        if name in ACTIVATIONS and x and node.all_input_nodes == [node.args[0]]:
            return node.target, (x, *node.args[1:]), node.kwargs, name
        if ALIASES.get(name, name) in _ARITHMETIC and not node.kwargs:
            shapes = [example(each).shape for each in node.all_input_nodes if each in self.signal_of]
            if example(node).shape in shapes:
                return node.target, tuple(map(self._operand, node.args)), {}, name
        return None

    def visit(self, node: Node) -> None:
        source, info = node.args[0] if node.args and is_node(node.args[0]) else None, meta(node)
        if node.target is attend or (source in self.attended and suits_any_layout(node)):
            self.attended.add(node)
        if node.target in (Tensor.size, Tensor.dim) and source in self.signal_of:
            node.args = self.signal_of[source], *[-axis % 3 for axis in node.args[1:]]
        elif not _is_three_dimensional(node) or info.random or info.static or not node.args:
            return
        elif _transposes(node):
            if source in self.signals:
                self.signal_of[node] = source
            elif source in self.time_major:
                self.signals.add(node)
            elif source in self.signal_of:
                node.replace_all_uses_with(self.signal_of[source])
        elif call := self._on_signal(node):
            target, args, kwargs, name = call
            signal = self.graph.call(target, *args, operation=name, layer=info.layer, example=_transposed(info.example))
            signal.kwargs = kwargs
            node.replace_all_uses_with(back := self._transpose(signal))
            self.signals.add(signal)
            self.signal_of[back] = signal
        elif self._stays_time_major(node):
            self.time_major.add(node)
        else:
            channels = [example(each).shape[1] for each in node.all_input_nodes if each in self.signals]
            if info.operation in ("conv1d", "conv_transpose1d") or info.example.shape[1] in channels:
                self.signals.add(node)


def sink_transposes(graph: Graph, device: torch.device) -> None:
    """Change a traced graph in place."""
    sinking = _Sinking(graph, device)
    for node in graph.calls:
        with graph.fx.inserting_before(node):
            sinking.visit(node)
    if sinking.signal_of:
        graph.eliminate_dead_code()
