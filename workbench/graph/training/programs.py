"""Holds a forward graph with its backward graphs, ready to run."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ..ir import Graph, Node, Subgraph, example, meta
from ..passes.branches import on_streams
from ..passes.outlining import whole
from ..program import Program, value_of_constant
from .backward import Backward, differentiate
from .patterns import differentiable_nodes
from .tapes import with_tapes

Given = tuple[int, ...]  # the indices of the outputs that have gradients
_STREAMS = 4  # each has memory of its own. On an H100, six were no faster, and took 1.5 GiB more for BigVGAN
_MAX_UNREAD = 2  # a stream keeps tensors alive for this many readers in other streams, and then waits for them


class Pass:
    """Holds a graph in the form that runs directly, and in the form with parallel branches that is captured."""

    def __init__(self, graph: Subgraph, pinned: Callable[[], dict[Node, int]] = dict) -> None:
        self.graph, self.direct, self._pinned = graph, Program(graph), pinned
        self.streams: dict[Node, int] = {}
        self.warm: set[Hashable] = set()  # the shapes whose kernels are compiled and whose plans are made

    @functools.cached_property
    def parallel(self) -> Program:
        self.streams |= self._pinned()
        return Program(on_streams(self.graph, self.streams, _MAX_UNREAD, _STREAMS))


class BackwardPass(NamedTuple):
    run: Pass
    saved: list[int]  # it takes the gradients, and then the saved values at these indices


class Programs:
    """The forward pass returns the `outputs`, and then what it saves. A backward pass gives the `sources` gradients."""

    def __init__(self, fused: Graph, backend: str) -> None:
        self._graph, self._backend = (graph := with_tapes(fused)), backend
        needs, constants = differentiable_nodes(graph), graph.fx.find_nodes(op="get_attr")
        self.constants = {node: value_of_constant(graph, node) for node in constants if example(node)}
        parameters = [node for node in self.constants if node in needs]
        self.outputs, self.sources = graph.outputs, [*graph.inputs[:-1], *parameters]
        self.parameters = [self.constants[node] for node in parameters]
        self.differentiable = tuple(at for at, node in enumerate(self.outputs) if node in needs)

        complete = differentiate(graph, self.differentiable, self.sources, backend)  # no other case saves more
        self._saved = {node: at for at, node in enumerate(complete.saved)}
        self.forward = Pass(whole(graph)._replace(outputs=[*self.outputs, *complete.saved]))
        self._backward = {self.differentiable: self._ready(complete)}
        self.read_again = [value for node, value in self.constants.items() if meta(node).attribute in complete.reads]

    def _ready(self, found: Backward) -> BackwardPass:
        streams = self.forward.streams  # autograd rewinds a tape in the stream that recorded it
        run = Pass(whole(found.graph), lambda: {node: streams[recorder] for node, recorder in found.tapes.items()})
        return BackwardPass(run, [self._saved[node] for node in found.saved])

    def backward(self, given: Given) -> BackwardPass:
        if given not in self._backward:
            self._backward[given] = self._ready(differentiate(self._graph, given, self.sources, self._backend))
        return self._backward[given]
