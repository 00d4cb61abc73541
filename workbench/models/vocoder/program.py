"""Runs a list of nodes. Like torch.fx, it writes them out as a Python function, as a short call is bound by the host.

The source holds only names that we make up. Every value from the model is passed in as an object.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._common.observers import observers
from .graph import Node, nodes_in


def _observed(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    assert node.target
    if node.name == "module":  # a submodule announces itself
        return node.target(*args, **kwargs)
    with observers[0].step(node.layer, moved := list[object]([args] if node.name else [])):
        result = node.target(*args, **kwargs)
        moved += [result] if node.name else []
    return result


class Program:
    """A node that is neither among `inputs` nor `nodes` must be a constant, or get its value from `bind`."""

    def __init__(self, inputs: Sequence[Node], nodes: Sequence[Node], outputs: list[Any]) -> None:
        self._inputs, self._nodes, self._outputs = inputs, nodes, outputs
        self._targets = [node.target for node in nodes]
        own, read = {*inputs, *nodes}, [each for node in nodes for each in node.inputs] + nodes_in(outputs)
        self._free = [node for node in dict.fromkeys(read) if node not in own]
        self.bind({})

    def bind(self, values: Mapping[Node, Any]) -> None:
        self._bound = [node.args[0] if node.target is None and node.args else values.get(node) for node in self._free]

    @functools.cached_property
    def _run(self) -> Callable[..., list[Any]]:
        """It takes the inputs, the bound values and the nodes' targets. Each value is freed after its last use."""
        names = {node: f"v{index}" for index, node in enumerate([*self._inputs, *self._free, *self._nodes])}
        scope: dict[str, Any] = {}

        def source(value: Any) -> str:
            if isinstance(value, Node):
                return names[value]
            if not nodes_in(value):
                scope[name := f"c{len(scope)}"] = value
                return name
            if (kind := type(value)) is dict:
                return "{" + "".join(f"{source(key)}: {source(item)}, " for key, item in value.items()) + "}"
            if kind is slice:
                return f"slice({listed([value.start, value.stop, value.step])})"
            return (
                f"({listed(value)})" if kind is tuple else f"{source(getattr(kind, '_make', kind))}(({listed(value)}))"
            )

        def listed(values: Any) -> str:
            return "".join(f"{source(value)}, " for value in values)

        last_reader = {each: node for node in self._nodes for each in (node, *node.inputs)}
        dead: dict[Node, list[Node]] = {node: [] for node in self._nodes}
        for each in last_reader.keys() - nodes_in(self._outputs):
            dead[last_reader[each]].append(each)
        lines = ["def run(inputs, bound, targets):"]
        lines += [f"[{listed(self._inputs)}] = inputs", f"[{listed(self._free)}] = bound"]
        for index, node in enumerate(self._nodes):
            keywords = f"**{source(node.kwargs)}" if node.kwargs else ""
            lines.append(f"{names[node]} = targets[{index}]({listed(node.args)}{keywords})")
            lines += [f"del {names[each]}" for each in dead[node]]
        exec("\n    ".join([*lines, f"return [{listed(self._outputs)}]"]), scope)
        return scope.pop("run")  # or the two would form a cycle, and hold the model's tensors until it is collected

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        targets = [functools.partial(_observed, node) for node in self._nodes] if observers else self._targets
        return self._run(inputs, self._bound, targets)
