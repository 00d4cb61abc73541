"""Tells users what a graph runs: in one line for the printed patch, by layer for `profile`, and node by node."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from . import ops
from .ir import Example, Graph, Node, example, meta
from .program import value_of_constant
from .tracing.functions import VIEWS

_ACTIVATIONS = {"snake": "Snake", "relu": "ReLU", "leaky_relu": "leaky ReLU", "elu": "ELU", "silu": "SiLU"}
_ACTIVATIONS["gelu"] = "GELU"
_LAYOUT_NAMES = {ops.as_signal: "to channels-last", ops.as_stock: "to PyTorch's layout", ops.pad: "pad"}
SCALING = "to scaled float16"
_CONVERSIONS = _LAYOUT_NAMES[ops.as_signal], _LAYOUT_NAMES[ops.as_stock], SCALING
_MAX_NAMED = 8
_MAX_ALIGNED = 60  # characters. A longer call, such as a stack of many tensors, does not widen the other rows


def _fused_parts(kernel: Node) -> list[str]:
    if meta(kernel).is_kernel:  # in training, its name lists its parts
        return (
            [] if meta(kernel).static or meta(kernel).operation in _CONVERSIONS else meta(kernel).operation.split(" + ")
        )
    epilogue = ops.epilogue_of(kernel)
    parts = [meta(kernel).operation] * (kernel.target is not ops.pointwise) + ["sum"] * len(epilogue.residuals)
    parts[1:1] = ["layer norm"] * (epilogue.norm_epsilon is not None)
    if hidden := epilogue.hidden:
        parts[1:1] = filter(None, [_ACTIVATIONS.get(hidden.epilogue.activation or ""), "convolution"])
    return [*parts, _ACTIVATIONS[epilogue.activation]] if epilogue.activation else parts


def _is_left_to_pytorch(node: Node) -> bool:
    """Return whether PyTorch computes a tensor in this node in every call. Views and 0-d arithmetic do not count."""
    info = meta(node)
    if info.static or ops.is_kernel(node) or info.operation in ("", *VIEWS, *_CONVERSIONS):
        return False
    if node.target is ops.call_submodule or not isinstance(info.example, Example):
        return True
    values = [node, *node.all_input_nodes]
    return any(each.target is ops.as_stock or getattr(example(each), "shape", ()) for each in values)


def unfused_layers(graph: Graph) -> dict[str, bool]:
    """Map each layer in which none of our kernels runs to whether the same is true of all its children."""
    fused = {meta(node).layer for node in graph.calls if ops.is_kernel(node)}
    left = [node for node in graph.calls if _is_left_to_pytorch(node) and meta(node).layer not in fused]
    return {meta(node).layer: node.target is ops.call_submodule for node in left}


def summarise(graph: Graph) -> str:
    """Return one line that counts what is fused, and names what is left to PyTorch."""

    def name_of(node: Node) -> str:
        if node.target is ops.call_submodule:
            return f"{meta(node).layer} ({type(value_of_constant(graph, node.args[0])).__name__})"
        name = meta(node).operation
        return "grouped or unbatched convolutions" if name in ("conv1d", "conv_transpose1d") else name.strip("_")

    fused = Counter(part for node in graph.calls if ops.is_kernel(node) for part in _fused_parts(node))
    counts = ", ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in fused.most_common())
    others = sorted(filter(_is_left_to_pytorch, graph.calls), key=lambda node: node.target is not ops.call_submodule)
    names = list(dict.fromkeys(map(name_of, others)))
    more = f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)
    return f"fused {counts}" + f"; left to PyTorch: {', '.join(names[:_MAX_NAMED])}{more}" * bool(names)


def with_failures(summary: str, failed_kernels: Collection[str]) -> str:
    return summary + f"; but PyTorch stands in for a kernel, as {', and '.join(failed_kernels)}" * bool(failed_kernels)


class Operation(NamedTuple):
    """Describes a node that computes a tensor in every call."""

    name: str
    layer: str
    inputs: list[int]  # indices of earlier operations
    shape: tuple[int, ...] | None  # when it was traced, if that is known
    is_ours: bool  # whether it is one of our kernels


def _name_of(node: Node) -> str | None:
    """Return what a listing calls the node, or None if it is not listed."""
    if node.op == "placeholder":
        return "input" if example(node) else None
    if node.op == "call_function" and (meta(node).is_kernel or meta(node).operation in _CONVERSIONS):
        return meta(node).operation
    if ops.is_kernel(node):
        parts, epilogue = _fused_parts(node), ops.epilogue_of(node)
        first = len(parts) - len(epilogue.residuals) - bool(epilogue.activation)
        others = [name for name in ("bias", "scale", "shift", "gate") if getattr(epilogue, name) is not None]
        return " + ".join(parts[:first] + others + parts[first:])
    if node.target is ops.call_activation:
        return "Snake" if len(node.args[2]) == 2 else "alias-free Snake"
    if node.op == "call_function" and _is_left_to_pytorch(node):
        return "the module's own code" if node.target is ops.call_submodule else meta(node).operation.strip("_")
    return _LAYOUT_NAMES.get(node.target)


def operations_of(graph: Any, network: str) -> list[Operation]:
    """Return the operations of an fx graph, without the preparation of weights, views and arithmetic on sizes.

    `network` is the path of the traced module in the model.
    """
    operations: list[Operation] = []
    sources: dict[Node, list[int]] = {}  # for each node, the listed operations that its tensors come from
    for node in graph.nodes:
        tensors = [each for each in node.all_input_nodes if each.target is not ops.sizes]
        tensors = [each for each in tensors if not ops.is_number(example(each))]
        sources[node] = list(dict.fromkeys(index for each in tensors for index in sources[each]))
        if name := _name_of(node):
            results = [each for each in map(example, [node, *node.users]) if isinstance(each, Example)]
            shape = example(node.args[0]) if node.target in (ops.as_signal, ops.as_stock) else next(iter(results), None)
            layer, is_ours = f"{network}.{meta(node).layer}".strip("."), ops.is_kernel(node)
            operations.append(Operation(name, layer, sources[node], shape and shape.shape, is_ours))
            sources[node] = [len(operations) - 1]
    return operations


class GraphListing(NamedTuple):
    """Holds the graphs behind `patch.graph`, without weights. It prints one line for each fused operation."""

    traced: Any  # the torch.fx.Graph before the passes
    fused: Any  # the torch.fx.Graph after the passes
    network: str  # the path of the traced module in the model

    def __repr__(self) -> str:
        operations = operations_of(self.fused, self.network)
        calls = [f"%{at} = {each.name}" for at, each in enumerate(operations)]
        calls = [
            f"{call} ({', '.join(f'%{index}' for index in each.inputs)})" if each.inputs else call
            for call, each in zip(calls, operations, strict=True)
        ]
        shapes = [str(list(each.shape)) if each.shape is not None else "" for each in operations]
        widths = max((len(call) for call in calls if len(call) <= _MAX_ALIGNED), default=0), max(map(len, shapes))
        rows = zip(calls, shapes, operations, strict=True)
        return "\n".join(
            f"{call:{widths[0]}}  {shape:{widths[1]}}  {each.layer}".rstrip() for call, shape, each in rows
        )
