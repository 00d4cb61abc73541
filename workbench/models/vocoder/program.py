"""Runs a list of nodes. Arguments are resolved to slots beforehand, as a short call is bound by this loop."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._common.observers import observers
from .graph import Node, nodes_in

Slots = list[Any]


def _reader(value: Any, slot_of: Callable[[Node], int]) -> Callable[[Slots], Any]:
    """A function that gives `value`, with each node in it replaced by the contents of its slot."""
    if isinstance(value, Node):
        return operator.itemgetter(slot_of(value))
    if not nodes_in(value):
        return lambda slots: value
    kind = type(value)
    if kind is dict:
        keys, read = list(value), _reader(list(value.values()), slot_of)
        return lambda slots: dict(zip(keys, read(slots), strict=True))
    template = [value.start, value.stop, value.step] if kind is slice else list(value)
    readers = [(index, _reader(item, slot_of)) for index, item in enumerate(template) if nodes_in(item)]
    build = (lambda items: slice(*items)) if kind is slice else getattr(kind, "_make", kind)

    def read_all(slots: Slots) -> Any:
        items = template.copy()
        for index, read_one in readers:
            items[index] = read_one(slots)
        return build(items)

    return read_all


class Program:
    """A node that is neither among `inputs` nor `nodes` must be a constant, or get its value from `bind`."""

    def __init__(self, inputs: Sequence[Node], nodes: Sequence[Node], outputs: list[Any]) -> None:
        self._slot_of = {node: slot for slot, node in enumerate([*inputs, *nodes])}
        self._first = len(inputs)

        def slot_of(node: Node) -> int:
            return self._slot_of.setdefault(node, len(self._slot_of))

        last_reader = {node: node for node in nodes} | {source: node for node in nodes for source in node.inputs}
        dead: dict[Node, list[int]] = {node: [] for node in nodes}
        for source in last_reader.keys() - nodes_in(outputs):
            dead[last_reader[source]].append(slot_of(source))
        self._steps = [
            (node, node.target, _reader(node.args, slot_of), _reader(node.kwargs, slot_of), dead[node])
            for node in nodes
        ]
        self._outputs = _reader(outputs, slot_of)
        self.bind({})

    def bind(self, values: Mapping[Node, Any]) -> None:
        self._initial = [
            node.args[0] if node.target is None and node.args else values.get(node) for node in self._slot_of
        ]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        slots = self._initial.copy()
        slots[: self._first] = inputs
        target: Any
        for slot, (node, target, args, kwargs, dead) in enumerate(self._steps, self._first):
            if observers and node.name != "module":  # a submodule announces itself
                with observers[0].step(node.layer, moved := [args(slots)] if node.name else []):
                    slots[slot] = target(*args(slots), **kwargs(slots))
                    moved += slots[slot : slot + bool(node.name)]
            else:
                slots[slot] = target(*args(slots), **kwargs(slots))
            for index in dead:
                slots[index] = None
        return self._outputs(slots)
