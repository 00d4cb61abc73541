"""Runs a fused graph.

A new length needs no plan and no compilation, so its kernels are simply launched. On a GPU, a short shape that comes
again is captured in CUDA graphs: one for each run of nodes between those that need the host.
"""

import contextlib
import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels._common import torch_internals
from ...kernels.checksum import Checksum
from .._common.cuda_graphs import GraphCache, GraphedCall, attention_without_plans, capture_lock, watch_syncs
from .._common.observers import observers
from .graph import Example, Graph, Mismatch, Node, map_leaves, nodes_in
from .isolation import restore_rng, save_rng
from .program import Program
from .steps import KERNELS

# Elements in the largest intermediate (18 s of DAC). It bounds the graphs' memory, and above it the host keeps up.
MAX_GRAPHED_ELEMENTS = 1 << 26
MAX_GRAPHS = 48
_MIN_GRAPHED_NODES = 6  # copying the inputs and outputs of fewer costs as much as launching them


def _size(node: Node) -> int:
    return math.prod(node.example.shape) if isinstance(node.example, Example) else 0


def _may_use_cublas(node: Node) -> bool:
    operands = [each for each in node.inputs if isinstance(each.example, Example)]
    return node.name == "module" or (len(operands) > 1 and node.name not in ("", "_weight_norm", *KERNELS))


def _storages(value: object) -> set[int]:
    return {storage.data_ptr() for storage in torch_internals.storages_in(value)}


class _Captured:
    def __init__(self) -> None:
        self.calls = 0
        self.buffers: list[Any] = []
        self.graphed = GraphedCall(None)


class _GraphedRegion:
    """Runs directly the first time that it sees a shape. The second time, it is captured too."""

    def __init__(self, program: Program, graphs: GraphCache, device: torch.device, calls_submodules: bool) -> None:
        self.program, self._graphs, self._device = program, graphs, device
        self._calls_submodules, self._waits = calls_submodules, False

    def _is_buffered(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.device == self._device

    def _key(self, value: Any) -> object:
        """A graph fixes the value of everything that does not lie in a buffer."""
        if self._is_buffered(value):
            return value.shape, value.stride(), value.dtype
        return value.tolist() if isinstance(value, Tensor) else value

    def __call__(self, *inputs: Any) -> list[Any]:
        captured: _Captured = self._graphs.get((id(self), *map(self._key, inputs)), _Captured)
        captured.calls += 1
        if captured.calls == 1 and self._calls_submodules:  # the trace gave them zeros, on which they may wait less
            with capture_lock, watch_syncs(self._device) as syncs:
                outputs = self.program(inputs)
            self._waits |= bool(syncs)
            return outputs
        if captured.calls == 1 or self._waits:
            return self.program(inputs)
        if not captured.buffers:
            with torch.inference_mode(False):  # or a later call outside inference mode could not write to them
                captured.buffers = [torch.empty_like(each) if self._is_buffered(each) else each for each in inputs]
            captured.graphed = GraphedCall(self._graphs.pool)
        for buffer, value in zip(captured.buffers, inputs, strict=True):
            if self._is_buffered(value):
                buffer.copy_(value)
        # The graphs share their memory, so the next replay of any of them may overwrite these outputs.
        outputs = captured.graphed(lambda: self.program(captured.buffers))
        return [each.clone() if isinstance(each, Tensor) else each for each in outputs]


class Engine:
    """The static nodes prepare the weights, and must run again when those change.

    PyTorch does not count writes through `.data`, so every call compares a checksum. With `frozen`, only the writes
    that PyTorch counts matter.
    """

    def __init__(self, graph: Graph, device: torch.device, *, frozen: bool = False, cuda_graphs: bool = True) -> None:
        self.graph, self.device, self.frozen = graph, device, frozen
        self.calls_submodules = any(node.name == "module" for node in graph.nodes)
        called: Any = [node.target for node in graph.nodes if node.name == "module"]
        self._states = [vars(part) for call in called for part in call.args[0].modules()]
        self._hooks = [state[key] for state in self._states for key in torch_internals.HOOKS]
        self._sizes = list(map(len, self._states + self._hooks))
        self.may_draw = self.calls_submodules or any(node.random for node in graph.nodes)
        static, dynamic = ([node for node in graph.nodes if node.static == which] for which in (True, False))
        needed = [source for node in dynamic for source in node.inputs] + nodes_in(graph.outputs)
        self._prepared = list(dict.fromkeys(node for node in needed if node.static and node.target))
        self._sources = [*{source.args[0] for node in static for source in node.inputs if not source.target}]
        self._constants = [source.args[0] for source in needed if not source.target and source.args] + self._sources
        self._kept_storages = _storages(self._constants)
        self._prepared_from: object = None
        self._was_unchanged = False  # whether the last call found the weights as they were prepared
        self._checksum = Checksum(self._sources, device, "numba" if device.type == "cpu" else "triton")

        self._prepare = Program([], static, list(self._prepared))
        self._whole = Program(graph.inputs, graph.nodes, graph.outputs)  # it frees each prepared weight after its use
        self._programs = [Program(graph.inputs, dynamic, graph.outputs)]  # those that read prepared weights
        self.graphs = GraphCache(device, MAX_GRAPHS, persistent=any(map(_may_use_cublas, graph.nodes)))
        self._graphed = self._with_regions(dynamic) if cuda_graphs and self.graphs.pool else None
        self._growth = max(map(_size, dynamic), default=0) / max(1, sum(map(_size, graph.inputs)))

    def has_new_hooks(self) -> bool:
        """Whether a submodule that it calls may have gained a hook or a `forward`, which must not run twice."""
        return list(map(len, self._states + self._hooks)) != self._sizes

    def _with_regions(self, dynamic: list[Node]) -> Program:
        nodes: list[Node] = []
        renamed: dict[Node, Node] = {}

        def rename(value: Any) -> Any:
            return map_leaves(lambda leaf: renamed.get(leaf, leaf) if isinstance(leaf, Node) else leaf, value)

        for needs_host, group in itertools.groupby(dynamic, operator.attrgetter("needs_host")):
            inside = set(region := list(group))
            if needs_host or sum(bool(_size(node)) for node in region) < _MIN_GRAPHED_NODES:
                for node in region:
                    renamed[node] = dataclasses.replace(node, args=rename(node.args), kwargs=rename(node.kwargs))
                    nodes.append(renamed[node])
                continue
            sources = dict.fromkeys(source for node in region for source in node.inputs)
            inputs = [source for source in sources if not source.static and source not in inside]
            read = {*nodes_in(self.graph.outputs), *(x for node in dynamic if node not in inside for x in node.inputs)}
            outputs = [node for node in region if node in read]
            self._programs.append(program := Program(inputs, region, list(outputs)))
            graphed = _GraphedRegion(program, self.graphs, self.device, any(node.name == "module" for node in region))
            nodes.append(call := Node(graphed, rename(tuple(inputs))))
            renamed |= {node: Node(operator.getitem, (call, index)) for index, node in enumerate(outputs)}
            nodes += [renamed[node] for node in outputs]
        self._programs.append(Program(self.graph.inputs, nodes, rename(self.graph.outputs)))
        return self._programs[-1]

    def _start_version(self) -> Callable[[], object]:
        if self.frozen:
            return lambda: [torch_internals.version_of(each) for each in self._sources if not each.is_inference()]
        self._checksum.start()
        return self._checksum.result

    def _prepare_weights(self) -> None:
        self.graphs.clear()  # they hold the addresses of the old ones
        with torch.inference_mode(False), torch.no_grad():
            weights = self._prepare(())
        self._kept_storages = _storages([self._constants, weights])
        for program in self._programs:
            program.bind(dict(zip(self._prepared, weights, strict=True)))

    def _run(self, inputs: Sequence[Tensor], undo_draws: Callable[[], None]) -> list[Any]:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return self._whole(inputs)
        short = self._growth * sum(map(Tensor.numel, inputs)) <= MAX_GRAPHED_ELEMENTS
        # In a CUDA graph, a profile could not tell the layers apart.
        program = self._graphed if self._graphed and short and not observers else self._programs[0]
        on_gpu = self.device.type == "cuda" or self.graphs.pool
        with self.graphs.exclusive():
            pending, outputs = self._start_version(), None
            if on_gpu and self._was_unchanged and not self.frozen:  # so that the GPU has work while the host waits
                try:
                    with contextlib.suppress(Mismatch):  # unless old weights caused it, it recurs below
                        outputs = program(inputs)
                finally:  # the GPU writes the checksum to the host's memory, which must outlive that
                    unchanged = pending() == self._prepared_from
                if unchanged and outputs is not None:
                    return outputs
                undo_draws()
            self._was_unchanged = (version := pending()) == self._prepared_from
            if not self._was_unchanged:
                self._prepare_weights()
                self._prepared_from = version
            if on_gpu:
                return program(inputs)
        return program(inputs)  # threads on a CPU need not wait for each other

    def _unshared(self, outputs: list[Any], inputs: Sequence[Tensor]) -> list[Any]:
        """The graph drops copies and keeps constants, but the caller may write to any result."""
        taken = _storages(list(inputs))
        for index, output in enumerate(outputs):
            if isinstance(output, Tensor):
                if (address := output.untyped_storage().data_ptr()) in taken or address in self._kept_storages:
                    outputs[index] = output.clone()
                taken.add(address)
        return outputs

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        """If it raises, it has drawn no random numbers, so the call can be made again in another way."""
        kind, saved = self.device.type, save_rng(self.device) if self.may_draw else None

        def undo_draws() -> None:
            if saved:
                restore_rng(self.device, saved)

        with contextlib.ExitStack() as modes:
            if self.calls_submodules:  # inference tensors do not count their writes
                modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.no_grad())
            if self.calls_submodules and kind == "cuda":
                modes.enter_context(attention_without_plans())
            if kind == "cuda":
                if torch.cuda.current_device() != self.device.index:
                    modes.enter_context(torch.cuda.device(self.device))
                if torch.is_autocast_enabled(kind):  # a graph must not hold a cast that autocast will free
                    modes.enter_context(torch.autocast(kind, torch.get_autocast_dtype(kind), cache_enabled=False))
            try:
                return self.graph.assemble(self._unshared(list(self._run(inputs, undo_draws)), inputs))
            except Exception:
                undo_draws()
                raise
