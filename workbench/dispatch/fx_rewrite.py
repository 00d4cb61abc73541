"""The FX pass: finds each matmul and its epilogue (bias, activation, residual), and replaces them with `linear`."""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from .. import runtime
from ..kernels._common.torch_internals import example_sizes, module_path
from ..kernels._common.torch_internals import example_value as _value
from ..kernels.linear import linear
from .plan import Matmul, Node, Plan

_MATMULS = ("linear", "matmul", "mm", "addmm")
_OTHER_MATMULS = ("bmm", "baddbmm", "einsum", "scaled_dot_product_attention")
_WHOLE_LAYERS = ("multi_head_attention_forward", "_native_multi_head_attention", "_transformer_encoder_layer_fwd")
_CASTS, _TRANSPOSES = ("to", "type", "type_as", "half", "float", "bfloat16"), ("t", "T", "mT")
_NAMESPACES = (torch, functional, operator)


def _operation(node: Any) -> str:
    """Return the common name of a PyTorch function, method or operator, or "" for any other node."""
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return ""
    if isinstance(node.target, str):
        return node.target
    name = getattr(node.target, "__name__", "")
    if getattr(node.target, "namespace", None) == "aten":  # as in an exported module
        return name.partition(".")[0]
    if node.target is getattr:
        return str(node.args[1])
    return name if any(getattr(home, name, None) is node.target for home in _NAMESPACES) else ""


def _same_shape(one: Any, other: Any) -> bool:
    """Return whether two nodes have the same symbolic shape, so that the answer holds for every input of this graph."""
    return str(_value(one).shape) == str(_value(other).shape)


def _untransposed(matrix: fx.Node) -> fx.Node | None:
    name = _operation(matrix)
    swaps = name == "transpose" and len(matrix.args) == 3 and matrix.args[1:] in ((0, 1), (1, 0), (-1, -2), (-2, -1))
    return matrix.args[0] if swaps or name in _TRANSPOSES else None  # type: ignore[return-value]


def _uncast(node: Any, like: fx.Node, matmul: fx.Node) -> Any:
    """Return the weight before its cast, which `linear` does itself, or else `node` unchanged.

    Skipping the cast delays the read of the weight, so no other operation may lie between the cast and the matmul.
    """
    if _operation(node) not in _CASTS or len(node.users) > 1:
        return node
    between = node
    while (between := between.next) is not matmul:
        if between.op.startswith("call") and _operation(between) not in (*_CASTS, *_TRANSPOSES, "transpose"):
            return node
    source, cast, x = _value(node.args[0]), _value(node), _value(like)
    return node.args[0] if source.is_floating_point() and (source.device, cast.dtype) == (x.device, x.dtype) else node


def _activation(node: fx.Node) -> str | None:
    name, options = _operation(node).removesuffix("_"), [*node.args[1:], *node.kwargs.values()]
    if name == "gelu":
        return "gelu_tanh" if "tanh" in options else "gelu"
    return name if name in ("relu", "silu") else None


@dataclass
class _Match:
    x: fx.Node
    weight: fx.Node
    transposed: bool  # whether the weight is [inputs, outputs]
    bias: Any
    chain: list[fx.Node]  # the matmul, then each operation of its epilogue
    activation: str | None = None
    residual: Any = None
    absorbed: list[fx.Node] = field(default_factory=list)

    def absorb_next(self) -> bool:
        """Try to add the next node to the epilogue, and return whether that worked.

        The node must directly follow the chain, or an operation in between might mutate an operand.
        """
        last = self.chain[-1]
        node = last.next
        if list(last.users) != [node] or self.residual is not None:
            return False
        if self.activation is None and node.args[:1] == (last,) and (activation := _activation(node)):
            self.activation = activation
        else:
            name, others = _operation(node), [each for each in node.args if each is not last]
            adds = name == "add" or (name in ("iadd", "add_") and node.args[0] is last)
            if not adds or node.kwargs or len(others) != 1 or not isinstance(other := _value(others[0]), Tensor):
                return False
            if (other.dtype, other.device) != (_value(last).dtype, _value(last).device):
                return False
            if self.bias is None and self.activation is None and str(other.shape) == str(_value(last).shape[-1:]):
                self.bias = others[0]
            elif _same_shape(others[0], last) and other.is_contiguous():  # the sum would inherit a strided layout
                self.residual = others[0]
            else:
                return False
        self.chain.append(node)
        return True


def _match(node: fx.Node) -> _Match | None:
    name, arguments = _operation(node), list[Any](node.args)
    if name == "linear":
        arguments += [node.kwargs.get(key) for key in ("input", "weight", "bias")[len(arguments) :]]
    elif name not in _MATMULS or node.kwargs:
        return None
    x, matrix, bias = list[Any]([*arguments[1:], arguments[0]] if name == "addmm" else [*arguments, None][:3])
    if not (_value(x).is_floating_point() and _value(x).layout == _value(matrix).layout == torch.strided):
        return None
    if _value(matrix).ndim != 2 or (bias is not None and str(_value(bias).shape) != str(_value(node).shape[-1:])):
        return None
    weight = matrix if name == "linear" else _untransposed(matrix)
    found = _Match(x, _uncast(weight or matrix, x, node), weight is None, _uncast(bias, x, node), [node])
    while found.absorb_next():
        pass
    kept = (None, found.weight, found.bias)
    found.absorbed = [each for each in dict.fromkeys([matrix, weight, bias]) if each not in kept]
    return found


def _label(node: fx.Node) -> str:
    name = _operation(node) or getattr(node.target, "__name__", node.name)
    return "attention" if "attention" in name else name


def _name(node: fx.Node) -> str:
    """Return a linear layer's path; or else the path of the module that computes the matmul, and the operation."""
    inside = module_path(node).removeprefix("L.module").lstrip(".")
    return inside if inside and _operation(node) == "linear" else f"{inside}.{_label(node)}".lstrip(".")


def _describe_unmatched(node: fx.Node) -> Matmul:
    """Describe a matmul that is left to PyTorch. For a batched one, the shape is that of one matrix."""
    given = [*node.args, *node.kwargs.values()]
    operands = [each for each in given if isinstance(_value(each), Tensor)] or node.all_input_nodes
    device = _value(operands[0]).device.type
    if _operation(node) in _WHOLE_LAYERS:
        *rows, width = example_sizes(operands[0])
        return Matmul(_name(node), (math.prod(rows), width, width), (), device, "PyTorch runs the whole layer at once")
    if "attention" in _operation(node):
        shape = (*example_sizes(operands[0])[-2:], example_sizes(operands[1])[-2])
        return Matmul(_name(node), shape, (), device, "attention has kernels of its own")
    shape = (*(1, 1, *example_sizes(operands[-2:][0]))[-2:], (1, *example_sizes(node))[-1])
    return Matmul(_name(node), shape, (), device, "it is not x times one dense matrix")


def _describe_match(node: fx.Node, match: _Match) -> Matmul:
    result = _value(node)
    *rows, inputs = example_sizes(match.x)
    casts = [each for each in match.absorbed if _value(each).dtype != _value(each.args[0]).dtype]
    parts = {"cast": casts, "bias": match.bias, match.activation or "": match.activation, "residual": match.residual}
    weight, obstacle = _value(match.weight), ""
    if not {result.dtype, weight.dtype} <= set(runtime.KERNEL_TYPES):
        obstacle = "our kernel computes in float32, and this is float64"
    elif not (weight.T if match.transposed else weight).is_contiguous():
        obstacle = "its weight is not contiguous along the inputs"
    elif result.device.type == "cuda" and (problem := runtime.why_no_kernel(result.device, result.dtype)):
        obstacle = problem
    shape = (math.prod(rows), inputs, example_sizes(node)[-1])
    fused = tuple(part for part, there in parts.items() if there)
    return Matmul(_name(node), shape, fused, result.device.type, obstacle, result.dtype)


def _plot_nodes(graph: fx.Graph, owners: dict[fx.Node, int]) -> list[Node]:
    nodes = [node for node in graph.nodes if node.op.startswith("call") and isinstance(_value(node), Tensor | tuple)]
    places = {node: place for place, node in enumerate(nodes)}
    sources = [tuple(places[each] for each in node.all_input_nodes if each in places) for node in nodes]
    return [Node(*each) for each in zip(map(_label, nodes), sources, map(owners.get, nodes), strict=True)]


def rewrite(module: fx.GraphModule) -> Plan:
    """Replace each matmul and its epilogue with a call of `linear`, in place, and return the plan."""
    graph, matmuls = module.graph, list[Matmul]()
    matches: dict[fx.Node, _Match | None] = {}
    owners: dict[fx.Node, int] = {}
    for node in graph.nodes:
        if _operation(node) in _MATMULS + _OTHER_MATMULS + _WHOLE_LAYERS:
            matches[node] = match = _match(node)
            owners |= dict.fromkeys([*match.chain, *match.absorbed] if match else [node], len(matmuls))
            matmuls.append(_describe_match(node, match) if match else _describe_unmatched(node))
    before, erased = _plot_nodes(graph, owners), set()

    # in reverse, because a match may refer to an earlier match's output
    for match in filter(None, reversed(matches.values())):
        last = match.chain[-1]
        with graph.inserting_before(last):
            weight = graph.call_method("t", (match.weight,)) if match.transposed else match.weight
            named = {"activation": match.activation, "residual": match.residual}
            fused = graph.call_function(linear, (match.x, weight, match.bias), named)
        fused.meta, owners[fused] = last.meta, owners[last]
        last.replace_all_uses_with(fused)
        for node in [*reversed(match.chain), *match.absorbed]:
            if not node.users and node not in erased:
                erased.add(node)
                graph.erase_node(node)
    graph.lint()
    module.recompile()
    return Plan(tuple(matmuls), before, _plot_nodes(graph, owners))
