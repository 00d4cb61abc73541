"""Recognises the nodes of a graph that our kernels can compute, however the model has spelled them."""

import itertools
import operator
from collections import defaultdict
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import runtime
from .. import ops
from ..ir import Example, Graph, Node, ancestors, example, is_node, meta, nodes_in
from ..streaming.state import ON_SIGNALS
from ..tracing.functions import arguments, convolution

ALIASES = {
    **dict.fromkeys(("__add__", "__radd__"), "add"),
    **dict.fromkeys(("__mul__", "__rmul__", "multiply"), "mul"),
    **dict.fromkeys(("__truediv__", "__div__", "truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("__sub__", "subtract"), "sub"),
    "__pow__": "pow",
}
# PyTorch computes these in any layout and keeps it, so a signal need not be transposed for them.
_ELEMENTWISE = {"gelu", "glu", "tanh", "sigmoid", "softplus", "mish", "selu", "celu", "hardtanh", "hardswish", "relu6"}
ACTIVATIONS = ("relu", "leaky_relu", "elu", "silu", "gelu")  # an epilogue has these, and Snake
_FOLLOW_ONLY = ("sum", "crop", "elementwise")  # these are taken after one of our kernels, but not before one


class Pattern(NamedTuple):
    """Describes an operation on signals [B, C, T]. Its `settings` depend on its `kind`:

    conv: a Convolution             scale, shift: a number, or a node [B or 1, C or 1, 1]     sum, identity: none
    gate: a node [B or 1, 1, T]     norm: weight, bias, ε                                     pad: left, right, mode
    crop: a slice of time           activation: its name, a slope, and for Snake α and the gain
    snake, alias_free: the parameters of a verified module, and its Variant
    elementwise: its other arguments, if any. It is computed as it was, directly on the channels-last signal
    """

    kind: str
    signals: tuple[Node, ...]
    settings: tuple[Any, ...] = ()

    @property
    def inputs(self) -> list[Node]:
        settings = (self.settings[0][1:],) if self.kind == "conv" else self.settings
        return [*self.signals, *nodes_in(settings)]


def _shape(value: object) -> tuple[int, ...] | None:
    return example(value).shape if is_node(value) and isinstance(example(value), Example) else None


def _operands(node: Any, name: str) -> tuple[Any, ...]:
    """Return the arguments if the node is a call of `name` without keywords, and otherwise nothing."""
    found = is_node(node) and ALIASES.get(operation := meta(node).operation, operation) == name and not node.kwargs
    return node.args if found else ()


def _pairs(node: object, name: str) -> list[tuple[Any, ...]]:
    """Return both orders of a commutative operation's operands."""
    return list(itertools.permutations(operands)) if len(operands := _operands(node, name)) == 2 else []


def _base_of_square(node: object) -> object:
    power, product = _operands(node, "pow"), _operands(node, "mul")
    if power[1:] == (2,) or (len(product) == 2 and product[0] is product[1]):
        return (power or product)[0]
    return next(iter(_operands(node, "square")), None)


def _time_slice(index: object) -> slice | None:
    """Return the slice of time if the index is that of x[..., a:b] or x[:, :, a:b]."""
    if not isinstance(index, tuple) or index[:-1] not in ((...,), (slice(None),) * 2):
        return None
    window = index[-1]
    plain = isinstance(window, slice) and window.step is None and not any(map(_is_tensor, (window.start, window.stop)))
    return window if plain else None


class Matcher:
    DIMENSIONS: tuple[int, ...] = (3,)  # the numbers of axes that a signal may have

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.device, self._new = device, graph.call
        self.patterns: dict[Node, Pattern] = {}

    def _is_signal(self, value: Any, like: Node | None = None) -> bool:
        shape = _shape(value)
        if shape is None or len(shape) not in self.DIMENSIONS or meta(value).static:
            return False
        if not all(shape) or shape != _shape(like or value):
            return False
        return example(value).device == self.device and example(value).dtype in runtime.KERNEL_TYPES

    def _broadcast_shape(self, value: Any) -> tuple[int, ...] | None:
        shape = _shape(value)
        if shape is None or len(shape) > 3 or example(value).device != self.device:
            return None
        return (1,) * (3 - len(shape)) + shape if example(value).dtype.is_floating_point else None

    def _per_channel(self, value: Any, per_clip: bool = True) -> bool:
        shape = self._broadcast_shape(value)
        return shape is not None and shape[2] == 1 and (per_clip or shape[0] == 1)

    def _number(self, value: Any) -> float | None:
        """Return the value of a number, or of a constant 0-d tensor such as `torch.rsqrt(torch.tensor(2))`."""
        value = meta(value).scalar if is_node(value) else value
        return float(value) if isinstance(value, Real) else None

    def _inline_snake(self, node: Node) -> Pattern | None:
        """Match x + g · sin²(αx) or x + sin²(αx) / β, in any order."""
        for x, term in _pairs(node, "add"):
            quotient = [(*_operands(term, "div"), True)] if len(_operands(term, "div")) == 2 else []
            for square, gain, divides in [(*pair, False) for pair in _pairs(term, "mul")] + quotient:
                for angle in _operands(_base_of_square(square), "sin"):
                    for same, alpha in _pairs(angle, "mul"):
                        fits = self._per_channel(alpha, False) and self._per_channel(gain, False)
                        if same is x and fits and self._is_signal(x, node):
                            gain = self._new(_reciprocal, gain) if divides else gain
                            return Pattern("activation", (x,), ("snake", 0.0, alpha, gain))
        return None

    def _arithmetic(self, node: Node) -> Pattern | None:
        for name, kind, inverse in (("div", "scale", _reciprocal), ("sub", "shift", operator.neg)):
            if len(operands := _operands(node, name)) == 2 and self._is_signal(operands[0], node):
                if number := self._number(operands[1]):
                    return Pattern(kind, operands[:1], (1 / number if name == "div" else -number,))
                if self._per_channel(operands[1]):
                    return Pattern(kind, operands[:1], (self._new(inverse, operands[1]),))
        for name, kind, neutral in (("add", "shift", 0), ("mul", "scale", 1)):
            for x, other in _pairs(node, name):
                if not self._is_signal(x, node):
                    continue
                if (number := self._number(other)) is not None:
                    return Pattern("identity", (x,)) if number == neutral else Pattern(kind, (x,), (number,))
                if name == "add" and self._is_signal(other, node):
                    return Pattern("sum", (x, other))
                if self._per_channel(other):
                    return Pattern(kind, (x,), (other,))
                if name == "mul" and (shape := self._broadcast_shape(other)) and shape[1] == 1 < example(x).shape[1]:
                    return Pattern("gate", (x,), (other,))
        return None

    def _reduced_stack(self, node: Node) -> Pattern | None:
        """Match the mean or the sum of stacked signals."""
        given = arguments(node.args, node.kwargs, ("input", "dim"))
        stack = given.pop("input", None)
        if given != {"dim": 0} or not is_node(stack) or meta(stack).operation != "stack":
            return None
        stacked = arguments(stack.args, stack.kwargs, ("tensors", "dim"), dim=0)
        terms = stacked.pop("tensors")
        if stacked != {"dim": 0} or not all(self._is_signal(term, node) for term in terms):
            return None
        total = terms[-1]
        for term in terms[-2::-1]:
            total = self._new(torch.add, total, term, operation="add", example=example(node), layer=meta(node).layer)
            self.patterns[total] = Pattern("sum", total.args)
        return (
            Pattern("scale", (total,), (1 / len(terms),))
            if meta(node).operation == "mean"
            else Pattern("identity", (total,))
        )

    def _unary(self, node: Node, x: Node) -> Pattern | None:
        name = meta(node).operation
        if name == "snake":
            parameters, variant = node.args[2:]
            return Pattern("snake" if len(parameters) == 2 else "alias_free", (x,), (parameters, variant))
        if name == "gelu" and len(node.args) == 1 and node.kwargs.get("approximate", "none") == "none":
            return Pattern("activation", (x,), (name, 0.0, None, None))
        if name in ACTIVATIONS and name != "gelu":
            setting, default = {"leaky_relu": ("negative_slope", 0.01), "elu": ("alpha", 1)}.get(name, ("inplace", 0))
            given = arguments(node.args, node.kwargs, ("input", setting), **{setting: default})
            slope = self._number(given[setting])
            known = given.keys() <= {"input", setting, "inplace"}  # ELU has two more, which scale it
            if known and slope is not None and (name != "elu" or slope == 1):
                return Pattern("activation", (x,), (name, slope if name == "leaky_relu" else 0.0, None, None))
        if name in _ELEMENTWISE and node.all_input_nodes == [x] and example(node).shape[::2] == example(x).shape[::2]:
            return Pattern("elementwise", (x,))
        if node.target in (ops.layer_norm, *ON_SIGNALS):
            return Pattern("elementwise", (x,), node.args[1:])
        if name == "instance_norm" and len(node.args) == 1:
            given = {"weight": None, "bias": None, **node.kwargs}
            if given.get("use_input_stats") and given.get("running_mean") is None and type(given.get("eps")) is float:
                return Pattern("norm", (x,), (given["weight"], given["bias"], given["eps"]))
        if name == "pad":
            given = arguments(node.args, node.kwargs, ("input", "pad", "mode", "value"), mode="constant", value=None)
            along_time = len(given["pad"]) == 2 and not any(map(_is_tensor, given["pad"]))
            if along_time and not given["value"] and given["mode"] in ("constant", "reflect", "replicate"):
                return Pattern("pad", (x,), (*given["pad"], given["mode"]))
        if name == "__getitem__" and (window := _time_slice(node.args[1])):
            return Pattern("crop", (x,), (window,))
        if name in ("contiguous", "clone", "detach") and len(node.args) == 1 and not node.kwargs:
            return Pattern("identity", (x,))
        return None

    def match(self, node: Node) -> Pattern | None:
        if not self._is_signal(node):
            return None
        if found := convolution(meta(node).operation, node.args, node.kwargs, self.device):
            return Pattern("conv", (found.x,), (found,))
        if meta(node).operation in ("mean", "sum"):
            return self._reduced_stack(node)
        unary = self._unary(node, node.args[0]) if node.args and self._is_signal(node.args[0]) else None
        return unary or self._inline_snake(node) or self._arithmetic(node)


def _is_tensor(value: object) -> bool:
    return _shape(value) is not None


def _reciprocal(x: torch.Tensor) -> torch.Tensor:
    return x.float().reciprocal()


class Recognised:
    """Holds the patterns that our kernels take: convolutions, Snake modules, and the operations next to them.

    Arithmetic elsewhere is left alone, as its tensors may well be [B, T, C], and would gain only two transposes.
    """

    def __init__(self, graph: Graph, matched: dict[Node, Pattern]) -> None:
        calls = graph.calls
        chosen = {node for node, pattern in matched.items() if pattern.kind in ("conv", "snake", "alias_free")}
        for node in reversed(calls):
            source = matched[node].signals[0] if node in chosen else None
            if source in matched and matched[source].kind not in _FOLLOW_ONLY:
                chosen.add(source)
        for node in calls:
            if node in matched and not chosen.isdisjoint(matched[node].signals):
                chosen.add(node)
        self.patterns = {node: matched[node] for node in calls if node in chosen}
        self._remove_duplicates()

        # A pattern reads its signals and its settings, and not the nodes between them, such as a Snake's sine.
        outputs = nodes_in(graph.outputs)
        self.nodes = ancestors(calls, outputs + [node for node in calls if meta(node).required], self._inputs_of)
        self.patterns = {node: self.patterns[node] for node in self.nodes if node in self.patterns}
        self.users: defaultdict[Node, list[Node | None]] = defaultdict(list)  # None is the model's caller
        for node in self.nodes:
            for source in () if self.reads_size(node) else self._inputs_of(node):
                self.users[source].append(node)
        for node in outputs:
            self.users[node].append(None)

    def _remove_duplicates(self) -> None:
        """Make the patterns skip identities, and share an activation, as the parallel blocks of a HiFi-GAN can."""
        first: dict[Pattern, Node] = {}
        aliases: dict[Node, Node] = {}
        for node, pattern in self.patterns.items():
            pattern = pattern._replace(signals=tuple(aliases.get(each, each) for each in pattern.signals))
            if pattern.kind == "activation" and first.setdefault(pattern, node) is not node:
                pattern = Pattern("identity", (first[pattern],))
            if pattern.kind == "identity":
                aliases[node] = pattern.signals[0]
            self.patterns[node] = pattern

    def _inputs_of(self, node: Node) -> list[Node]:
        return self.patterns[node].inputs if node in self.patterns else nodes_in((node.args, node.kwargs))

    def has_type(self, node: Node, dtype: torch.dtype) -> bool:
        """Return whether the node may be stored in `dtype`. Under autocast, convolutions cast a float32 input."""
        return example(node).dtype == dtype or all(
            user in self.patterns and self.patterns[user].kind == "conv" and example(user).dtype == dtype
            for user in self.users[node]
        )

    def reads_size(self, node: Node) -> bool:
        """Return whether the node reads a size of one of our signals. We compute sizes without the signal itself."""
        return node.target in (Tensor.size, Tensor.dim) and node.args[0] in self.patterns


def recognise(graph: Graph, matcher: Matcher) -> Recognised:
    """Match patterns in a traced graph. This adds the nodes that patterns need, such as a divisor's reciprocal."""
    for node in graph.calls:
        with graph.fx.inserting_before(node):
            if pattern := matcher.match(node):
                matcher.patterns[node] = pattern
    return Recognised(graph, matcher.patterns)
