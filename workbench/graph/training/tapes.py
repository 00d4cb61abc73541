"""The tape pass: leaves PyTorch's own operations to autograd, so that the backward pass needs no rule for any of them.

Each connected run of them within one layer becomes one call. It returns its results without their history, and a Tape
that holds it. A run never joins two branches, which would keep them from running at the same time.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ... import runtime
from ..ir import Example, Graph, GuardFailure, Node, Rewriter, Subgraph, ancestors, example, meta, nodes_in
from ..ops import flatten
from ..passes.outlining import SIZE_READERS, Schedule
from ..program import Program
from ..tracing.functions import RESHAPES, operands
from . import ops
from .patterns import differentiable_nodes


class _Attach(torch.autograd.Function):
    """Makes a tensor require gradients. Unlike a leaf, it is then kept only if an operation saves it."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None


@dataclass
class Tape:
    """Holds autograd's edges at views of the inputs and the results. An edge would not keep a Function's node alive."""

    inputs: Any
    results: Any


class Taped:
    """Runs a subgraph, whose first `count` inputs need gradients."""

    def __init__(self, graph: Subgraph, count: int) -> None:
        self._graph, self._program, self._count, self.results = graph, Program(graph), count, len(graph.outputs)
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)

    def sources_of(self, results: Sequence[int]) -> list[int]:
        """Return the inputs that get gradients from these results. A node such as `view_as` reads only a shape."""

        def sources(node: Node) -> list[Node]:
            is_cut = node not in self._graph.calls or meta(node).stops_gradient or node.target in SIZE_READERS
            return [] if is_cut else nodes_in(operands(node))

        inputs = self._graph.inputs[: self._count]
        reached = ancestors([*inputs, *self._graph.calls], [self._graph.outputs[at] for at in results], sources)
        return [at for at, node in enumerate(inputs) if node in reached]

    def __call__(self, *inputs: Any) -> list[Any]:
        with torch.enable_grad():
            given = [_Attach.apply(self._anchor, x.detach()).view_as(x) for x in inputs[: self._count]]
            edges, results = list(map(get_gradient_edge, given)), self._program([*given, *inputs[self._count :]])
            ends = [
                get_gradient_edge(y.view_as(y)) if isinstance(y, Tensor) and y.requires_grad else None for y in results
            ]
        return [*[y.detach() if isinstance(y, Tensor) else y for y in results], Tape(edges, ends)]


def rewind(tape: Tape, grads: Sequence[Tensor | None], wanted: Sequence[int]) -> Sequence[Tensor]:
    """Return the gradients of the `wanted` inputs, from those of the results that have one."""
    ends, given = zip(*[pair for pair in zip(tape.results, grads, strict=True) if pair[1] is not None], strict=True)
    found = torch.autograd.grad(ends, [tape.inputs[at] for at in wanted], given, retain_graph=True, allow_unused=True)
    if any(each is None for each in found):  # as in `broadcast_tensors`, whose results each have one operand
        runtime.warn_once("a backward pass computes its call again, as an operand in it has got no gradient")
        raise GuardFailure
    return found


def is_reshape(node: Node) -> bool:
    """Return whether the node only changes its first argument's shape. Its gradient is then a reshape too."""
    return meta(node).operation in RESHAPES and bool(node.args) and example(node).dtype == example(node.args[0]).dtype


def _has_rule(node: Node) -> bool:
    unpacks = node.target is operator.getitem and meta(node.args[0]).is_kernel
    return meta(node).is_kernel or unpacks or node.target in (ops.as_image, ops.as_stock, ops.normalised)


def _schedule(graph: Graph, differentiable: set[Node]) -> Schedule:
    schedule, run = Schedule(), list[Node]()
    for node in graph.calls:
        reads_run = any(each in run for each in node.all_input_nodes)
        is_part = reads_run and node.target in (flatten, operator.getitem)
        is_taped = node in differentiable and not _has_rule(node) and (reads_run or not is_reshape(node))
        is_number = (
            reads_run and not isinstance(example(node), Example) and not (meta(node).operation or _has_rule(node))
        )
        if is_part or is_number or (is_taped and reads_run and meta(node).layer == meta(run[0]).layer):
            run.append(node)
            continue
        if run and (reads_run or is_taped or meta(node).random):
            schedule, run = [*schedule, run], []
        (run if is_taped and not is_reshape(node) else schedule).append(node)
    return schedule + [run] * bool(run)


def with_tapes(graph: Graph) -> Graph:
    """Return the graph with each run of PyTorch's differentiable operations as one call of a Taped."""
    differentiable, rewriter = differentiable_nodes(graph), Rewriter(graph)
    for item in _schedule(graph, differentiable):
        if not isinstance(item, list):
            rewriter.copy(item)
            continue
        sources = [
            each for each in dict.fromkeys(nodes_in([node.all_input_nodes for node in item])) if each not in item
        ]
        sources.sort(key=lambda each: each not in differentiable)
        results = [node for node in item if not set(node.users) <= set(item)]
        taped = Taped(Subgraph(graph.constants, sources, item, results), len(differentiable.intersection(sources)))
        known = {"layer": meta(item[0]).layer, "operation": meta(item[0]).operation, "required": True}
        call = rewriter.call(operator.call, rewriter.graph.constant(taped, "taped", static=False), *sources, **known)
        for at, node in enumerate(results):
            rewriter.values[node] = rewriter.call(
                operator.getitem, call, at, example=example(node), stops_gradient=node not in differentiable
            )
    return rewriter.finish(graph.outputs)
