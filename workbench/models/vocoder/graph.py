"""The traced graph: a list of calls whose arguments are earlier calls. Sizes are nodes too, so it serves any length."""

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

_PLAIN = (type(None), type(...), str, Number, enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format)


class Mismatch(Exception):
    """A call does not fit the graph: a shape has another form, or the model would take another branch."""


class Example(NamedTuple):
    """What a tensor looked like when it was traced."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    transposed: bool = False  # whether its last two axes are swapped in memory

    @classmethod
    def of(cls, x: Tensor) -> Self:
        transposed = x.ndim == 3 and not x.is_contiguous() and x.mT.is_contiguous()
        return cls(tuple(x.shape), x.dtype, x.device, transposed)


@dataclass(eq=False, repr=False)
class Node:
    target: Callable[..., Any] | None  # None for an input, and for a constant, whose value is args[0]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    name: str = ""  # PyTorch's name for the operation, or "module" for a call of a whole submodule
    layer: str = ""  # the path of the submodule that it belongs to
    example: Any = None  # an Example, or a number
    static: bool = False  # it depends on weights and constants only
    random: bool = False
    required: bool = False  # it runs even if nothing reads it, as a guard or a random draw must
    needs_host: bool = False  # it waits for the GPU or works on another device, so no CUDA graph can hold it
    on_cpu: "Node | None" = None  # for a 0-d tensor that only sizes and constants decide: the same value, on the CPU

    @property
    def inputs(self) -> list["Node"]:
        return [] if self.target is None else nodes_in((self.args, self.kwargs))


class Shape(tuple[Any, ...]):
    """A `torch.Size` with nodes in it. `x.new(size)` would read a plain tuple as data."""

    _make = torch.Size


class Graph(NamedTuple):
    inputs: list[Node]
    nodes: list[Node]  # in the order in which they run, without inputs and constants
    outputs: list[Any]  # nodes and plain values
    assemble: Callable[[list[Any]], Any]  # puts the outputs into the containers that the model returns
    modules: tuple[str, ...] = ()  # the paths of the submodules that the call has entered
    cost: Any = None  # once it is fused, the estimate of cost_model.py


def is_plain(value: object) -> bool:
    """Whether it is an immutable value that can be stored in a graph."""
    return isinstance(value, _PLAIN)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Through lists, tuples, dicts and slices."""
    kind = type(value)
    if kind in (list, tuple):
        return kind([map_leaves(function, item) for item in value])
    if kind in (torch.Size, Shape):
        items = [map_leaves(function, item) for item in value]
        return (torch.Size if all(isinstance(item, int) for item in items) else Shape)(items)
    if kind is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if kind is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    if isinstance(value, tuple) and hasattr(kind, "_fields") and hasattr(kind, "_make"):
        return kind._make([map_leaves(function, item) for item in value])
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def identities(value: Any) -> str:
    """It changes if a list or a dict in the value is modified."""
    return repr(map_leaves(id, value))


def nodes_in(value: Any) -> list[Node]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Node)]


def map_nodes(new: Mapping[Node, Node], value: Any) -> Any:
    """With the nodes that are in `new` replaced."""
    return map_leaves(lambda leaf: new.get(leaf, leaf) if isinstance(leaf, Node) else leaf, value)


def constant(value: Tensor) -> Node:
    return Node(None, (value,), example=Example.of(value), static=True)


def derived(target: Callable[..., Any], *args: Any, **fields: Any) -> Node:
    """A node that is static if all its arguments are."""
    return Node(target, args, static=all(node.static for node in nodes_in(args)), **fields)


def expect(found: object, expected: object) -> None:
    """The target of a guard."""
    if found != expected:
        raise Mismatch


def live_nodes(
    nodes: list[Node],
    outputs: Iterable[Any],
    inputs_of: Callable[[Node], list[Node]] = lambda node: node.inputs,
    keep_required: bool = True,
) -> list[Node]:
    """Dead-code elimination."""
    live = set(nodes_in(list(outputs)))
    for node in reversed(nodes):
        if (node.required and keep_required) or node in live:
            live.update([node, *inputs_of(node)])
    return [node for node in nodes if node in live]
