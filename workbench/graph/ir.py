"""The graph that every pass works on: a `torch.fx.Graph`, its constants, and what is known about each node.

Sizes are nodes too, so one graph serves any length. The nodes of an fx graph form reference cycles, so only the garbage
collector frees them. Tensors and modules are therefore kept outside the fx graph, in `Graph.constants`.
"""

import copy
import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from numbers import Number
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, fx
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.fx.node import map_arg

from ..kernels._common.torch_internals import version_of

Node = Any  # an fx.Node. Its `args` are typed as a union that no pass could use without a cast
_PLAIN = (type(None), type(...), str, Number, enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format)
_COMMON_LEAVES = {Tensor, torch.nn.Parameter, int, float, bool, type(None), fx.Node}


class GuardFailure(Exception):
    """A call does not fit the graph: a shape has another form, or the model would take another branch."""


def expect(found: object, expected: object) -> None:
    """Raise GuardFailure unless the two are equal. This is the target of a guard node."""
    if found != expected:
        raise GuardFailure


class Example(NamedTuple):
    """Describes a tensor as it was when it was traced."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    transposed: bool = False  # whether its last two axes are swapped in memory

    @classmethod
    def of(cls, x: Tensor) -> Self:
        transposed = x.ndim == 3 and not x.is_contiguous() and x.mT.is_contiguous()
        return cls(tuple(x.shape), x.dtype, x.device, transposed)


@dataclass
class Meta:
    """Holds what the tracer and the passes know about one node."""

    operation: str = ""  # the name of the PyTorch function or of our kernel, or "module" for a call of a submodule
    layer: str = ""  # the path of the submodule that it belongs to
    example: Any = None  # an Example of its result, or the result itself if that is a number
    static: bool = False  # it depends on weights and constants only
    random: bool = False
    required: bool = False  # it runs even if nothing reads it, as a guard or a random draw must
    needs_host: bool = False  # it waits for the GPU or works on another device, so no CUDA graph can hold it
    attribute: str = ""  # the path of its value in `Graph.constants`, for a constant or a folded node
    scalar: Any = None  # the value of a 0-d tensor that depends only on constants
    signal_dtype: torch.dtype | None = None  # set if it takes its signals channels-last, in this type
    any_layout: bool = False  # it is PyTorch's, but it and all that reads it can take a channels-last signal as it is
    stops_gradient: bool = False  # in training: its tensor needs no gradient, even if its operands do
    is_kernel: bool = False  # in training: it is one of our kernels, and its results are new tensors


def meta(node: Node) -> Meta:
    return node.meta["workbench"]


def example(node: Node) -> Any:
    return meta(node).example


def traced_value(argument: Any) -> Any:
    """Return a node's example, or the argument itself if it is no node."""
    return example(argument) if is_node(argument) else argument


def elements_of(node: Node) -> int:
    """Return the number of elements that the node's tensor had when it was traced, or 0 if it is no tensor."""
    return math.prod(found.shape) if isinstance(found := example(node), Example) else 0


def create_node(graph: fx.Graph, op: str, target: Any, args: Any, kwargs: Any, name: str) -> Node:
    """Create an fx node. Newer versions search the arguments that `create_node` is given, which triples its time."""
    node = graph.create_node(op, target, name=name)
    if args:
        node.args = tuple(args)
    if kwargs:
        node.kwargs = kwargs
    return node


@dataclass(eq=False)
class Graph:
    constants: SimpleNamespace = field(default_factory=SimpleNamespace)  # the values of the `get_attr` nodes
    assemble: Callable[[list[Any]], Any] = list  # puts the outputs into the containers that the model returns
    modules: tuple[str, ...] = ()  # the paths of the submodules that the traced call entered
    cost: Any = None  # the estimate from passes/cost_model.py, set by the fusion pass
    inputs: list[Node] = field(default_factory=list)
    fx: Any = field(default_factory=fx.Graph)

    @property
    def calls(self) -> list[Node]:
        """The nodes in the order in which they run, without the inputs, the constants and the output."""
        return [node for node in self.fx.nodes if node.op == "call_function"]

    @property
    def outputs(self) -> list[Any]:
        """The results, each of which is a node or a plain value."""
        return list(self.fx.find_nodes(op="output")[0].args[0])

    def add(self, op: str, target: Any, args: Any, kwargs: Any, name: str, info: Meta) -> Node:
        """Create a node at the fx graph's insertion point, which is the end unless a pass has moved it."""
        node = create_node(self.fx, op, target, args, kwargs, name.strip("_") or "value")
        node.meta["workbench"] = info
        return node

    def input(self, name: str, **known: Any) -> Node:
        self.inputs.append(self.add("placeholder", name, (), {}, name, Meta(**known)))
        return self.inputs[-1]

    def constant(self, value: object, name: str = "constant", static: bool = True) -> Node:
        setattr(self.constants, target := f"c{len(vars(self.constants))}", value)
        info = Meta(example=Example.of(value) if isinstance(value, Tensor) else None, static=static, attribute=target)
        return self.add("get_attr", target, (), {}, name, info)

    def call(self, target: Any, *args: Any, **known: Any) -> Node:
        """Add a call of `target`. Unless `known` says otherwise, it is static if all its arguments are."""
        info = Meta(**known)
        node = self.add("call_function", target, args, {}, info.operation or target.__name__, info)
        info.static = known.get("static", all(meta(each).static for each in node.all_input_nodes))
        return node

    def finish(self, outputs: Sequence[Any]) -> Self:
        """Add the output node, and remove the nodes that it does not need."""
        self.add("output", "output", (list(outputs),), {}, "output", Meta())
        self.eliminate_dead_code()
        return self

    def eliminate_dead_code(self) -> None:
        self.fx.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or meta(node).required)


class Subgraph(NamedTuple):
    """Selects the calls that compute `outputs` from `inputs`. Other nodes that they read must be constants."""

    constants: SimpleNamespace
    inputs: list[Node]
    calls: list[Node]
    outputs: list[Any]


class Rewriter:
    """Builds a new graph from an old one. Wherever it takes arguments, they may hold nodes of either graph."""

    def __init__(self, old: Graph | Subgraph) -> None:
        self.graph = Graph(copy.copy(old.constants))
        self.values: dict[Node, Any] = {}  # maps each old node to its value in the new graph
        for node in old.inputs:
            self.values[node] = self.graph.input(node.name, **vars(meta(node)))

    def _value(self, node: Node) -> Any:
        if node.graph is self.graph.fx:
            return node
        if node not in self.values and (attribute := meta(node).attribute):
            self.values[node] = self.graph.add("get_attr", attribute, (), {}, node.name, meta(node))
        return self.values[node]

    def translate(self, value: Any, replaced: Mapping[Node, Node] | None = None) -> Any:
        """Return the value with old nodes mapped to new ones, after applying the substitutions in `replaced`."""
        return map_arg(value, (lambda node: self._value(replaced.get(node, node))) if replaced else self._value)

    def call(self, target: Any, *args: Any, **known: Any) -> Node:
        return self.graph.call(target, *self.translate(args), **known)

    def copy(self, node: Node, args: Any = None, replaced: Mapping[Node, Node] | None = None, **changes: Any) -> Node:
        """Copy a call, perhaps with other arguments, and with `changes` to its Meta."""
        args, kwargs = self.translate((node.args if args is None else args, node.kwargs), replaced)
        info = Meta(**vars(meta(node)) | changes)
        self.values[node] = self.graph.add(node.op, node.target, args, kwargs, node.name, info)
        return self.values[node]

    def finish(self, outputs: Sequence[Any]) -> Graph:
        return self.graph.finish(self.translate(list(outputs)))


def copy_of(graph: Graph) -> Graph:
    """Return a copy of a graph, for the passes that change one in place."""
    rewriter = Rewriter(graph)
    for node in graph.calls:
        rewriter.copy(node)
    return rewriter.finish(graph.outputs)


def ancestors(nodes: Sequence[Node], roots: Iterable[Node], inputs_of: Callable[[Node], list[Node]]) -> list[Node]:
    """Return the `nodes` that are roots or that a root depends on. `inputs_of` gives each node's inputs."""
    reached = set(roots)
    for node in reversed(nodes):
        if node in reached:
            reached.update(inputs_of(node))
    return [node for node in nodes if node in reached]


def is_node(value: object) -> bool:
    return isinstance(value, fx.Node)


def nodes_in(value: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(value, found.append)
    return found


def is_plain(value: object) -> bool:
    """Return whether the value is of an immutable type that a graph can store."""
    return isinstance(value, _PLAIN)


def map_leaves(function: Callable[[Any], Any], value: Any, sizes_are_leaves: bool = False) -> Any:
    """Apply a function to each value in nested lists, tuples, dicts and slices.

    Unlike fx's `map_aggregate`, it returns ordinary lists and dicts, which a model's code can be given.
    """
    if (kind := type(value)) in _COMMON_LEAVES:
        return function(value)
    if kind is tuple or kind is list or kind is immutable_list:
        items = [map_leaves(function, item, sizes_are_leaves) for item in value]
        return tuple(items) if kind is tuple else items
    if kind is torch.Size and not sizes_are_leaves:
        items = list(map(function, value))
        return torch.Size(items) if all(isinstance(item, int) for item in items) else tuple(items)
    if kind is dict or kind is immutable_dict:
        return {key: map_leaves(function, item, sizes_are_leaves) for key, item in value.items()}
    if kind is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    if isinstance(value, tuple) and hasattr(kind, "_fields") and hasattr(kind, "_make"):
        return kind._make(map_leaves(function, list(value), sizes_are_leaves))
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def versions_of(tensors: Iterable[Tensor]) -> list[int]:
    """Return the tensors' version counters. Inference tensors have none, and are left out."""
    return list(map(version_of, filterfalse(Tensor.is_inference, tensors)))


def identities(value: Any) -> str:
    """Return a text that changes if a list or a dict in the value is modified."""
    return repr(map_leaves(id, value))
