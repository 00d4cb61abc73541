"""Recognises the nodes of a graph that our kernels can compute, however the model has spelled them."""

import itertools
import operator
from numbers import Real
from typing import Any, NamedTuple

import torch

from ... import runtime
from . import operations
from .graph import Example, Graph, Node, derived, nodes_in
from .operations import arguments

_ALIASES = {
    **dict.fromkeys(("__add__", "__radd__"), "add"),
    **dict.fromkeys(("__mul__", "__rmul__", "multiply"), "mul"),
    **dict.fromkeys(("__truediv__", "__div__", "truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("__sub__", "subtract"), "sub"),
    "__pow__": "pow",
}
# PyTorch computes these in any layout and keeps it, so a signal need not be transposed for them.
_ELEMENTWISE = {"gelu", "glu", "tanh", "sigmoid", "softplus", "mish", "selu", "celu", "hardtanh", "hardswish", "relu6"}
_FOLLOW_ONLY = ("sum", "crop", "elementwise")  # these are taken after one of our operations, and never to lead to one


class Op(NamedTuple):
    """An operation on signals [B, C, T]. Its `settings`, by `kind`:

    conv: a Convolution             scale, shift: a number, or a node [B or 1, C or 1, 1]     sum, identity: none
    gate: a node [B or 1, 1, T]     norm: weight, bias, ε                                     pad: left, right, mode
    crop: a slice of time           activation: its name, a slope, and for Snake α and the gain
    snake, alias_free: the parameters of a verified module, and whether they are logarithms
    elementwise: none. It stays PyTorch's operation, and takes the signal as our kernels leave it
    """

    kind: str
    signals: tuple[Node, ...]
    settings: tuple[Any, ...] = ()

    @property
    def inputs(self) -> list[Node]:
        settings = (self.settings[0][1:],) if self.kind == "conv" else self.settings
        return [*self.signals, *nodes_in(settings)]


def _shape(value: object) -> tuple[int, ...] | None:
    return value.example.shape if isinstance(value, Node) and isinstance(value.example, Example) else None


def _operands(node: object, name: str) -> tuple[Any, ...]:
    """Of a plain call of `name`, or else nothing."""
    found = isinstance(node, Node) and _ALIASES.get(node.name, node.name) == name and not node.kwargs
    return node.args if found else ()  # type: ignore[attr-defined]


def _pairs(node: object, name: str) -> list[tuple[Any, ...]]:
    """Both orders of a commutative operation's operands."""
    return list(itertools.permutations(operands)) if len(operands := _operands(node, name)) == 2 else []


def _base_of_square(node: object) -> object:
    power, product = _operands(node, "pow"), _operands(node, "mul")
    if power[1:] == (2,) or (len(product) == 2 and product[0] is product[1]):
        return (power or product)[0]
    return next(iter(_operands(node, "square")), None)


def _time_slice(index: object) -> slice | None:
    """Of x[..., a:b] or x[:, :, a:b]."""
    if not isinstance(index, tuple) or index[:-1] not in ((...,), (slice(None),) * 2):
        return None
    window = index[-1]
    plain = isinstance(window, slice) and window.step is None and not any(map(_is_tensor, (window.start, window.stop)))
    return window if plain else None


class Matcher:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.ops: dict[Node, Op] = {}
        self.nodes: list[Node] = []  # the graph's, and those that matching adds

    def _new(self, target: Any, *args: Any, **fields: Any) -> Node:
        self.nodes.append(derived(target, *args, **fields))
        return self.nodes[-1]

    def _is_signal(self, value: Any, like: Node | None = None) -> bool:
        shape = _shape(value)
        if shape is None or len(shape) != 3 or value.static or not all(shape) or shape != _shape(like or value):
            return False
        return value.example.device == self.device and value.example.dtype in runtime.KERNEL_TYPES

    def _broadcast_shape(self, value: Any) -> tuple[int, ...] | None:
        shape = _shape(value)
        if shape is None or len(shape) > 3 or value.example.device != self.device:
            return None
        return (1,) * (3 - len(shape)) + shape if value.example.dtype.is_floating_point else None

    def _per_channel(self, value: Any, per_clip: bool = True) -> bool:
        shape = self._broadcast_shape(value)
        return shape is not None and shape[2] == 1 and (per_clip or shape[0] == 1)

    def _number(self, value: Any) -> float | None:
        """Also of a constant 0-d tensor, such as `torch.rsqrt(torch.tensor(2))`."""
        if isinstance(value, Node) and value.on_cpu and value.on_cpu.static:
            value = _evaluate(value.on_cpu).item()
        return float(value) if isinstance(value, Real) else None

    def _inline_snake(self, node: Node) -> Op | None:
        """x + g · sin²(αx) or x + sin²(αx) / β, in any order."""
        for x, term in _pairs(node, "add"):
            quotient = [(*_operands(term, "div"), True)] if len(_operands(term, "div")) == 2 else []
            for square, gain, divides in [(*pair, False) for pair in _pairs(term, "mul")] + quotient:
                for angle in _operands(_base_of_square(square), "sin"):
                    for same, alpha in _pairs(angle, "mul"):
                        fits = self._per_channel(alpha, False) and self._per_channel(gain, False)
                        if same is x and fits and self._is_signal(x, node):
                            gain = self._new(_reciprocal, gain) if divides else gain
                            return Op("activation", (x,), ("snake", 0.0, alpha, gain))
        return None

    def _arithmetic(self, node: Node) -> Op | None:
        for name, kind, inverse in (("div", "scale", _reciprocal), ("sub", "shift", operator.neg)):
            if len(operands := _operands(node, name)) == 2 and self._is_signal(operands[0], node):
                if number := self._number(operands[1]):
                    return Op(kind, operands[:1], (1 / number if name == "div" else -number,))
                if self._per_channel(operands[1]):
                    return Op(kind, operands[:1], (self._new(inverse, operands[1]),))
        for name, kind, neutral in (("add", "shift", 0), ("mul", "scale", 1)):
            for x, other in _pairs(node, name):
                if not self._is_signal(x, node):
                    continue
                if (number := self._number(other)) is not None:
                    return Op("identity", (x,)) if number == neutral else Op(kind, (x,), (number,))
                if name == "add" and self._is_signal(other, node):
                    return Op("sum", (x, other))
                if self._per_channel(other):
                    return Op(kind, (x,), (other,))
                if name == "mul" and (shape := self._broadcast_shape(other)) and shape[1] == 1 < x.example.shape[1]:
                    return Op("gate", (x,), (other,))
        return None

    def _reduced_stack(self, node: Node) -> Op | None:
        """The mean or sum of stacked signals."""
        given = arguments(node, ("input", "dim"))
        stack = given.pop("input", None)
        if given != {"dim": 0} or not isinstance(stack, Node) or stack.name != "stack":
            return None
        stacked = arguments(stack, ("tensors", "dim"), dim=0)
        terms = stacked.pop("tensors")
        if stacked != {"dim": 0} or not all(self._is_signal(term, node) for term in terms):
            return None
        total = terms[-1]
        for term in terms[-2::-1]:
            total = self._new(torch.add, total, term, name="add", example=node.example, layer=node.layer)
            self.ops[total] = Op("sum", total.args)
        return Op("scale", (total,), (1 / len(terms),)) if node.name == "mean" else Op("identity", (total,))

    def _unary(self, node: Node, x: Node) -> Op | None:
        name = node.name
        if name == "snake":
            parameters, log_scale = node.kwargs.values()
            return Op("snake" if len(parameters) == 2 else "alias_free", (x,), (parameters, log_scale))
        if name in ("relu", "leaky_relu", "elu", "silu"):
            setting, default = {"leaky_relu": ("negative_slope", 0.01), "elu": ("alpha", 1)}.get(name, ("inplace", 0))
            given = arguments(node, ("input", setting), **{setting: default})
            slope = self._number(given[setting])
            known = given.keys() <= {"input", setting, "inplace"}  # ELU has two more, which scale it
            if known and slope is not None and (name != "elu" or slope == 1):
                return Op("activation", (x,), (name, slope if name == "leaky_relu" else 0.0, None, None))
        if name in _ELEMENTWISE and node.inputs == [x] and node.example.shape[::2] == x.example.shape[::2]:
            return Op("elementwise", (x,))
        if name == "instance_norm" and len(node.args) == 1:
            given = {"weight": None, "bias": None} | node.kwargs
            if given.get("use_input_stats") and given.get("running_mean") is None and type(given.get("eps")) is float:
                return Op("norm", (x,), (given["weight"], given["bias"], given["eps"]))
        if name == "pad":
            given = arguments(node, ("input", "pad", "mode", "value"), mode="constant", value=None)
            along_time = len(given["pad"]) == 2 and not any(map(_is_tensor, given["pad"]))
            if along_time and not given["value"] and given["mode"] in ("constant", "reflect", "replicate"):
                return Op("pad", (x,), (*given["pad"], given["mode"]))
        if name == "__getitem__" and (window := _time_slice(node.args[1])):
            return Op("crop", (x,), (window,))
        if name in ("contiguous", "clone", "detach") and len(node.args) == 1 and not node.kwargs:
            return Op("identity", (x,))
        return None

    def match(self, node: Node) -> Op | None:
        if not self._is_signal(node):
            return None
        if found := operations.convolution(node, self.device):
            return Op("conv", (found.x,), (found,))
        if node.name in ("mean", "sum"):
            return self._reduced_stack(node)
        unary = self._unary(node, node.args[0]) if node.args and self._is_signal(node.args[0]) else None
        return unary or self._inline_snake(node) or self._arithmetic(node)


def _is_tensor(value: object) -> bool:
    return _shape(value) is not None


def _reciprocal(x: torch.Tensor) -> torch.Tensor:
    return x.float().reciprocal()


def _evaluate(node: Node) -> Any:
    if node.target is None:
        return node.args[0]
    return node.target(*[_evaluate(each) if isinstance(each, Node) else each for each in node.args], **node.kwargs)


def recognise(graph: Graph, device: torch.device) -> tuple[list[Node], dict[Node, Op]]:
    """The graph's nodes, and what our kernels take: convolutions, and what leads to one or follows from one.

    Arithmetic elsewhere is left alone, as its tensors may well be [B, T, C], and would gain only two transposes.
    """
    matcher = Matcher(device)
    for node in graph.nodes:
        if op := matcher.match(node):
            matcher.ops[node] = op
        matcher.nodes.append(node)
    ops = matcher.ops
    taken = {node for node, op in ops.items() if op.kind in ("conv", "snake", "alias_free")}
    for node in reversed(matcher.nodes):
        if node in taken and (source := ops[node].signals[0]) in ops and ops[source].kind not in _FOLLOW_ONLY:
            taken.add(source)
    for node in matcher.nodes:
        if node in ops and not taken.isdisjoint(ops[node].signals):
            taken.add(node)
    return matcher.nodes, {node: op for node, op in ops.items() if node in taken}
