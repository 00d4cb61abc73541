"""Runs a graph as a Python function that torch.fx generates, since a short call is bound by the host."""

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Protocol

from torch import fx, nn

from .ir import Graph, Meta, Node, Subgraph, create_node, is_node, map_leaves, meta, nodes_in


class Observer(Protocol):
    """Tells `wb.profile` which layer a fast path is running, since fast paths run no module hooks."""

    def fast_path(self, module: nn.Module) -> AbstractContextManager[object]:
        """Enclose a module's fast path, which may raise Declined."""

    def node(self, layer: str, moved: list[object]) -> AbstractContextManager[object]:
        """Enclose one node. `layer` is a path in the traced module. `moved` receives the node's inputs and result."""

    def for_backward(self) -> Callable[[], AbstractContextManager[object]]:
        """Return what encloses the backward pass of the fast path that is running. That may be in another thread."""


observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def _observed(watching: Observer, info: Meta, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with watching.node(info.layer, moved := list[object]([args] if info.operation else [])):
        result = target(*args, **kwargs)
        moved += [result] if info.operation else []
    return result


class _Attribute:
    """Stands for an attribute of the generated function's `self`. fx writes an argument's `repr` into the source."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __repr__(self) -> str:
        return f"self.{self._path}"


class _Lowering:
    """Copies a graph into a form whose generated source holds only literals and generated names.

    fx spells out each function's import path and each argument's `repr`. That fails for most of what a model may call
    or pass, such as a property, a custom operator or a NumPy scalar. So all of them become attributes of `root`.
    """

    def __init__(self, graph: Graph | Subgraph) -> None:
        self.fx, self.root = fx.Graph(), copy.copy(graph.constants)
        self.observable: dict[str, Meta] = {}  # by the attribute that holds the node's function
        self._values: dict[Node, Any] = {node: self.fx.placeholder(f"x{at}") for at, node in enumerate(graph.inputs)}
        for node in graph.calls:
            kwargs = {key: self._lower(value) for key, value in node.kwargs.items()}
            self._values[node] = call = self._call(node.target, *map(self._lower, node.args), **kwargs)
            if meta(node).operation != "module":  # the profile sees a submodule's call through its hooks
                self.observable[call.target] = meta(node)
        self.fx.output(list(map(self._lower, graph.outputs)))

    def _store(self, value: object) -> str:
        setattr(self.root, name := f"v{len(vars(self.root))}", value)
        return name

    def _call(self, function: object, /, *args: Any, **kwargs: Any) -> Node:
        return create_node(self.fx, "call_module", name := self._store(function), args, kwargs, name)

    def _lower(self, value: Any) -> Any:
        if is_node(value):
            return self._values.get(value) or _Attribute(meta(value).attribute)
        if value is None or type(value) in (int, bool, float) or (type(value) is tuple and not value):
            return value
        if not nodes_in(value):
            return _Attribute(self._store(map_leaves(lambda leaf: leaf, value)))
        if isinstance(value, slice):
            return slice(*map(self._lower, (value.start, value.stop, value.step)))
        if isinstance(value, dict):
            return self._call(dict, self._lower(tuple(value.items())))
        items = tuple(map(self._lower, value))
        if hasattr(value, "_make"):  # a named tuple
            return self._call(type(value)._make, items)
        return items if isinstance(value, tuple) else list(items)


def value_of_constant(graph: Graph | Subgraph, node: Node) -> Any:
    """Return the value of a constant, or the latest value of a node that depends only on weights."""
    return operator.attrgetter(meta(node).attribute)(graph.constants)


def evaluate(graph: Graph | Subgraph, arguments: Any, values: Mapping[Node, Any]) -> Any:
    """Return the arguments with each node replaced by its value, which is in `values` unless it is a constant."""

    def value_of(leaf: Any) -> Any:
        return leaf if not is_node(leaf) else values[leaf] if leaf in values else value_of_constant(graph, leaf)

    return map_leaves(value_of, arguments)


def interpret(graph: Subgraph, inputs: Sequence[Any], visit: Callable[[Node, dict[Node, Any]], None]) -> None:
    """Run a graph node by node. After each, `visit` gets the node, and the values of it and of its operands."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    last_reader = {source: node for node in graph.calls for source in (node, *node.all_input_nodes)}
    for node in graph.calls:
        args, kwargs = evaluate(graph, (node.args, node.kwargs), values)
        values[node] = node.target(*args, **kwargs)
        visit(node, values)
        for source in (node, *node.all_input_nodes):
            if last_reader[source] is node:
                values.pop(source, None)


class Program:
    """Runs a graph on a list of inputs, and returns the list of its outputs. Each value is freed after its last use."""

    def __init__(self, graph: Graph | Subgraph) -> None:
        self._graph = graph

    @functools.cached_property
    def _compiled(self) -> tuple[Callable[..., list[Any]], SimpleNamespace, dict[str, Meta]]:
        lowering = _Lowering(self._graph)
        code = lowering.fx.python_code("self")
        exec(code.src, code.globals)
        return code.globals.pop("forward"), lowering.root, lowering.observable

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        forward, root, observable = self._compiled
        if watching := observer.get():
            root = copy.copy(root)
            for name, info in observable.items():
                setattr(root, name, functools.partial(_observed, watching, info, getattr(root, name)))
        return forward(root, *inputs)
