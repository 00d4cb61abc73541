"""The fusion-group pass: makes each run of PyTorch's operations between our kernels one call, for Inductor to fuse.

A group runs its operations one by one until its compiled form is ready, and has been checked against them.
"""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...kernels._common import torch_internals
from .. import inductor, ops
from ..ir import Graph, Node, Subgraph, meta, nodes_in
from ..module_state import replacement_of, weights_of
from ..program import Program, value_of_constant
from ..streaming.state import ON_SIGNALS, WITH_STATE
from .cost_model import is_recurrent
from .outlining import Schedule, is_buffered, outline, size_nodes


def _agrees(found: Tensor, expected: Tensor) -> bool:
    """Return whether a compiled result has the layout of PyTorch's, and its values to within a few roundings."""
    strides = [[step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1] for x in (found, expected)]
    if (found.shape, found.dtype, strides[0]) != (expected.shape, expected.dtype, strides[1]):
        return False
    if not (found.is_floating_point() or found.is_complex()):
        return torch.equal(found, expected)
    tolerance, norm = max(2 * torch.finfo(found.dtype).eps, 2e-6), torch.linalg.vector_norm
    wide = torch.promote_types(found.dtype, torch.float32)
    return torch.equal(found, expected) or bool(
        norm(found - expected, dtype=wide) <= tolerance * norm(expected, dtype=wide)
    )


class FusionGroup:
    def __init__(self, graph: Subgraph) -> None:
        self.graph, self.program = graph, Program(graph)

    def weights(self) -> set[int]:
        """Return the ids of the tensors that the group may read besides its inputs."""
        nodes = [each for node in self.graph.calls for each in node.all_input_nodes if meta(each).attribute]
        values = [value_of_constant(self.graph, node) for node in nodes]
        modules = [each for each in values if isinstance(each, nn.Module)]
        held = [(weights_of(each), [[*vars(part).values()] for part in each.modules()]) for each in modules]
        return set(map(id, torch_internals.tensors_in([values, held])))

    def __call__(self, *inputs: Any) -> list[Any]:
        fusion = _fusion.get()
        return fusion.run(self, inputs) if fusion else self.program(inputs)


class Fusion:
    """Holds the compiled forms of a graph's groups, for one shape of its inputs and one set of prepared weights."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._recordings = device, dict[FusionGroup, inductor.Recording]()
        self._jobs: dict[FusionGroup, Future[Any]] | None = None  # None while the groups are being recorded
        self._unchecked: dict[FusionGroup, Future[Any]] = {}
        self._compiled: dict[FusionGroup, Callable[[list[Tensor]], list[Any]]] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Make the groups in the block run their compiled forms. The first such block records and submits them."""
        token = _fusion.set(self)
        try:
            yield
        finally:
            _fusion.reset(token)
        if self._jobs is None:
            jobs = inductor.submit([each.source for each in self._recordings.values()])
            self._jobs = dict(zip(self._recordings, jobs, strict=True))

    def has_just_finished(self) -> bool:
        """Return True once, when all the groups are compiled. Their next run checks them, outside a capture."""
        if not self._jobs or not all(map(Future.done, self._jobs.values())):
            return False
        self._unchecked, self._jobs = self._jobs, {}
        return True

    def run(self, group: FusionGroup, inputs: tuple[Any, ...]) -> list[Any]:
        tensors = [each for each in torch_internals.tensors_in(inputs) if each.device == self._device]
        if compiled := self._compiled.get(group):
            return compiled(tensors)
        if self._jobs is None and group not in self._recordings:
            result, recording = inductor.record(lambda: group.program(inputs), tensors, group.weights(), self._device)
            self._recordings |= {group: recording} if recording else {}
            return result
        result = group.program(inputs)
        if job := self._unchecked.pop(group, None):
            try:
                self._adopt(group, job.result(), tensors, result)
            except Exception as error:
                runtime.warn_once(f"PyTorch's operations between our kernels stay unfused ({runtime.describe(error)})")
        return result

    def _adopt(self, group: FusionGroup, function: Callable[..., Any], tensors: list[Tensor], result: Any) -> None:
        """Use the compiled function if it gives this result. It does not if a rounding is amplified, as in a phase."""
        (parts, assemble), device = torch_internals.flatten(result), self._device
        others = {at: each for at, each in enumerate(parts) if not is_buffered(each, device)}
        weights, places = self._recordings[group].weights, range(len(parts))

        def compiled(given: list[Tensor]) -> list[Any]:
            with torch.autocast(device.type, enabled=False):  # the recording has autocast's casts
                found = iter(function(*given, *weights))
            return assemble([others[at] if at in others else next(found) for at in places])

        found = torch_internals.flatten(compiled(tensors))[0]
        if all(_agrees(found[at], parts[at]) for at in places if at not in others):
            self._compiled[group] = compiled


_fusion: ContextVar[Fusion | None] = ContextVar("fusion", default=None)


def _is_fusable(graph: Subgraph, node: Node) -> bool:
    if node.target is ops.call_submodule and any(map(replacement_of, value_of_constant(graph, node.args[0]).modules())):
        return False  # a user's own function must run as they wrote it
    is_ours = node.target in (*ops.KERNELS, *ON_SIGNALS, *WITH_STATE)
    return not (is_ours or meta(node).random or meta(node).needs_host or is_recurrent(graph, node))


def with_fusion_groups(graph: Subgraph) -> Graph:
    """Return the graph with each run of two or more of PyTorch's operations as one call of a FusionGroup.

    Sizes and noise that do not depend on a run are moved ahead of it, so that they do not end it.
    """
    schedule, run, sizes = Schedule(), dict[Node, None](), size_nodes(graph)

    def end_run() -> None:
        work = sum(1 + (node.target in ops.COMPOSITES) for node in run if node not in sizes)
        schedule.extend([list(run)] if work >= 2 else run)
        run.clear()

    for node in graph.calls:
        is_independent = run.keys().isdisjoint(nodes_in((node.args, node.kwargs)))
        if is_independent and (node in sizes or ops.is_noise(node) or ops.unpacks_kernel(node)):
            schedule.append(node)
        elif meta(node).operation == "cumsum":  # in a sine source, it adds up every difference in rounding before it
            schedule.extend([*run, node])
            run.clear()
        elif _is_fusable(graph, node):
            run[node] = None
        else:
            end_run()
            schedule.append(node)
    end_run()
    return outline(graph, schedule, FusionGroup)
