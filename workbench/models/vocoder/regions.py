"""Cuts a fused graph into regions, each of which is replayed from CUDA graphs."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .._common.cuda_graphs import GraphCache, GraphedCall, capture_lock, watch_syncs
from .graph import Node, map_nodes, nodes_in
from .program import Program

Region = Callable[..., list[Any]]
# These draw the same numbers as filling their result does.
NOISE = {"randn": Tensor.normal_, "randn_like": Tensor.normal_, "rand": Tensor.uniform_, "rand_like": Tensor.uniform_}


class _Noise:
    """A CUDA graph holds no draw. It reads its noise from buffers, which are filled again before each replay."""

    def __init__(self) -> None:
        self.buffers: list[tuple[Tensor, Any]] = []  # each with the function that fills it
        self.taken = 0

    def refill(self) -> None:
        for buffer, fill in self.buffers:
            fill(buffer)

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        self.taken, token = 0, _noise.set(self)
        try:
            return program(inputs)
        finally:
            _noise.reset(token)


_noise: ContextVar[_Noise | None] = ContextVar("noise", default=None)


def draw(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """The target of a node that is in NOISE. The run before a capture makes the buffers."""
    if (noise := _noise.get()) is None:
        return function(*args, **kwargs)
    if noise.taken == len(noise.buffers):
        with torch.inference_mode(False):  # or a later call outside inference mode could not write to it
            noise.buffers.append((function(*args, **kwargs), NOISE[function.__name__]))
    noise.taken += 1
    return noise.buffers[noise.taken - 1][0]


def with_regions(
    schedule: Sequence[Node | list[Node]],
    outputs: list[Any],
    build: Callable[[list[Node], list[Node], list[Node]], Region],
) -> tuple[list[Node], list[Any]]:
    """The nodes and outputs, with each list of nodes replaced by one call of `build(inputs, nodes, outputs)`."""
    every = [node for item in schedule for node in (item if isinstance(item, list) else [item])]
    nodes, renamed = list[Node](), dict[Node, Node]()

    for item in schedule:
        if isinstance(item, Node):
            renamed[item] = dataclasses.replace(
                item, args=map_nodes(renamed, item.args), kwargs=map_nodes(renamed, item.kwargs)
            )
            nodes.append(renamed[item])
            continue
        inside, sources = set(item), dict.fromkeys(source for node in item for source in node.inputs)
        inputs = [source for source in sources if not source.static and source not in inside]
        read = {*nodes_in(outputs), *(source for node in every if node not in inside for source in node.inputs)}
        results = [node for node in item if node in read]
        nodes.append(call := Node(build(inputs, item, results), map_nodes(renamed, tuple(inputs))))
        renamed |= {node: Node(operator.getitem, (call, index)) for index, node in enumerate(results)}
        nodes += [renamed[node] for node in results]
    return nodes, map_nodes(renamed, outputs)


def is_buffered(value: object, device: torch.device) -> bool:
    return isinstance(value, Tensor) and value.device == device


def key_of(value: Any, device: torch.device) -> object:
    """A CUDA graph fixes the value of everything that does not lie in a buffer."""
    if is_buffered(value, device):
        return value.shape, value.stride(), value.dtype
    return value.tolist() if isinstance(value, Tensor) else value


class Captured:
    def __init__(self) -> None:
        self.calls = 0
        self.buffers: list[Any] = []
        self.graphed, self.noise = GraphedCall(None), _Noise()


class ShapeRegion:
    """Has a CUDA graph for each shape that keeps coming. Until then, it calls `for_new_shape` if there is one."""

    def __init__(
        self, program: Program, for_new_shape: Program | None, graphs: GraphCache, calls_submodules: bool
    ) -> None:
        self._program, self._uncaptured, self._graphs = program, for_new_shape or program, graphs
        self._calls_submodules, self._waits = calls_submodules, False
        # Among hundreds of lengths, some come twice by chance. Where new ones are fast, those are not worth a capture.
        self._captured_at = 3 if for_new_shape else 2

    def __call__(self, *inputs: Any) -> list[Any]:
        device = self._graphs.device
        captured: Captured = self._graphs.get((id(self), *[key_of(each, device) for each in inputs]), Captured)
        captured.calls += 1
        if captured.calls == self._captured_at - 1 and self._calls_submodules:
            with capture_lock, watch_syncs(device) as syncs:  # the trace gave them zeros, on which they may wait less
                outputs = self._program(inputs)
            self._waits |= bool(syncs)
            return outputs
        if captured.calls < self._captured_at or self._waits:
            return self._uncaptured(inputs)
        if not captured.buffers:
            with torch.inference_mode(False):  # or a later call outside inference mode could not write to them
                captured.buffers = [torch.empty_like(each) if is_buffered(each, device) else each for each in inputs]
            captured.graphed = GraphedCall(self._graphs.pool)
        for buffer, value in zip(captured.buffers, inputs, strict=True):
            if is_buffered(value, device):
                buffer.copy_(value)
        captured.noise.refill()
        # The graphs share their memory, so the next replay of any of them may overwrite these outputs.
        outputs = captured.graphed(lambda: captured.noise.run(self._program, captured.buffers))
        return [each.clone() if isinstance(each, Tensor) else each for each in outputs]
