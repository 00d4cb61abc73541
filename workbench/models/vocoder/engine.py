"""Runs a fused graph.

A new length needs no plan and no compilation. On a GPU, a short shape that keeps coming is captured in CUDA graphs: one
for each run of nodes between those that need the host. Other short shapes share the graphs of their length's bucket.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from ...kernels._common import torch_internals
from ...kernels.checksum import Checksum
from .._common.cuda_graphs import GraphCache, attention_without_plans
from .._common.generators import Attempts
from .._common.observers import observers
from . import buckets
from .cost_model import elements_of
from .graph import Example, Graph, Mismatch, Node, nodes_in
from .program import Program
from .regions import Region, ShapeRegion, with_regions
from .steps import KERNELS
from .summary import summarise

# Elements in the largest intermediate (18 s of DAC). It bounds the graphs' memory, and above it the host keeps up.
MAX_GRAPHED_ELEMENTS = 1 << 26
MAX_GRAPHS = 64  # for shapes, and as many for buckets
_MIN_GRAPHED_NODES = 6  # copying the inputs and outputs of fewer costs as much as launching them


_draws_nothing: Callable[[], Any] = contextlib.nullcontext


def _may_use_cublas(node: Node) -> bool:
    operands = [each for each in node.inputs if isinstance(each.example, Example)]
    return node.name == "module" or (len(operands) > 1 and node.name not in ("", "_weight_norm", *KERNELS))


def _storages(value: object) -> set[int]:
    return {storage.data_ptr() for storage in torch_internals.storages_in(value)}


class Engine:
    """The static nodes prepare the weights, and must run again when those change.

    PyTorch does not count writes through `.data`, so every call compares a checksum. With `frozen`, only the writes
    that PyTorch counts matter. `bucketed` needs kernels that can mask a signal's end.
    """

    def __init__(
        self,
        graph: Graph,
        device: torch.device,
        *,
        frozen: bool = False,
        cuda_graphs: bool = True,
        bucketed: bool = False,
        on_new_weights: Callable[[], object] = bool,
    ) -> None:
        self.graph, self.device, self.frozen, self._bucketed = graph, device, frozen, bucketed
        self._on_new_weights, self.failed_kernels = on_new_weights, dict[str, None]()
        self.calls_submodules = any(node.name == "module" for node in graph.nodes)
        called: Any = [node.target for node in graph.nodes if node.name == "module"]
        self._states = [vars(part) for call in called for part in call.args[0].modules()]
        self._hooks = [state[key] for state in self._states for key in torch_internals.HOOKS]
        self._sizes = list(map(len, self._states + self._hooks))
        self.may_draw = any(node.random for node in graph.nodes)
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
        self.graphs = GraphCache(device, MAX_GRAPHS, persistent=any(map(_may_use_cublas, graph.nodes)), by_flags=False)
        self._graphed = self._with_regions(dynamic) if cuda_graphs and self.graphs.pool else None
        self._growth = max(map(elements_of, dynamic), default=0) / max(1, sum(map(elements_of, graph.inputs)))

    @functools.cached_property
    def _planned(self) -> str:
        return summarise(self.graph)

    @property
    def summary(self) -> str:
        if not self.failed_kernels:
            return self._planned
        return f"{self._planned}; but PyTorch stands in for a kernel, as {', and '.join(self.failed_kernels)}"

    def has_new_hooks(self) -> bool:
        """Whether a submodule that it calls may have gained a hook or a `forward`, which must not run twice."""
        return list(map(len, self._states + self._hooks)) != self._sizes

    def _program(self, inputs: list[Node], nodes: list[Node], outputs: list[Any]) -> Program:
        self._programs.append(Program(inputs, nodes, outputs))
        return self._programs[-1]

    def _shape_region(self, inputs: list[Node], nodes: list[Node], outputs: list[Node]) -> Region:
        for_new_shape, order = None, buckets.schedule(self.graph, nodes) if self._bucketed else []
        if any(isinstance(item, list) for item in order):
            build = functools.partial(buckets.BucketRegion, graphs=self.graphs, program=self._program)
            for_new_shape = self._program(inputs, *with_regions(order, outputs, build))
        calls_submodules = any(node.name == "module" for node in nodes)
        return ShapeRegion(self._program(inputs, nodes, outputs), for_new_shape, self.graphs, calls_submodules)

    def _with_regions(self, dynamic: list[Node]) -> Program:
        order: list[Node | list[Node]] = []
        for needs_host, group in itertools.groupby(dynamic, operator.attrgetter("needs_host")):
            nodes = list(group)
            order.extend(
                nodes if needs_host or sum(bool(elements_of(node)) for node in nodes) < _MIN_GRAPHED_NODES else [nodes]
            )
        return self._program(self.graph.inputs, *with_regions(order, self.graph.outputs, self._shape_region))

    def _start_version(self) -> Callable[[], object]:
        if self.frozen:
            return lambda: [torch_internals.version_of(each) for each in self._sources if not each.is_inference()]
        self._checksum.start()
        return self._checksum.result

    def _prepare_weights(self) -> None:
        self.graphs.clear()  # they hold the addresses of the old ones
        with torch.inference_mode(False), torch.no_grad():
            weights = self._prepare(())
            self._on_new_weights()
        self._kept_storages = _storages([self._constants, weights])
        for program in self._programs:
            program.bind(dict(zip(self._prepared, weights, strict=True)))

    def _run(self, inputs: Sequence[Tensor], attempt: Callable[[], Any]) -> list[Any]:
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
                    with contextlib.suppress(Mismatch), attempt():  # unless old weights caused it, it recurs below
                        outputs = program(inputs)
                finally:  # the GPU writes the checksum to the host's memory, which must outlive that
                    unchanged = pending() == self._prepared_from
                if unchanged and outputs is not None:
                    return outputs
            self._was_unchanged = (version := pending()) == self._prepared_from
            if not self._was_unchanged:
                self._prepare_weights()
                self._prepared_from = version
            if on_gpu:
                with attempt():
                    return program(inputs)
        with attempt():  # threads on a CPU need not wait for each other
            return program(inputs)

    def _unshared(self, outputs: list[Any], inputs: Sequence[Tensor]) -> list[Any]:
        """The graph drops copies and keeps constants, but the caller may write to any result."""
        taken = {each.untyped_storage().data_ptr() for each in inputs}
        for index, output in enumerate(outputs):
            if isinstance(output, Tensor):
                if (address := output.untyped_storage().data_ptr()) in taken or address in self._kept_storages:
                    outputs[index] = output.clone()
                taken.add(address)
        return outputs

    def __call__(self, inputs: Sequence[Tensor], attempts: Attempts | None = None) -> Any:
        """If it raises, the call can be made in another way. With the same `attempts`, it gets the same noise."""
        kind, attempt = self.device.type, _draws_nothing
        if self.may_draw:
            attempt = functools.partial((Attempts() if attempts is None else attempts).attempt, self.device)
        with contextlib.ExitStack() as modes:
            modes.callback(runtime.kernel_fallbacks.reset, runtime.kernel_fallbacks.set(self.failed_kernels))
            if self.calls_submodules:  # inference tensors do not count their writes
                modes.enter_context(torch.inference_mode(False))
            if torch.is_grad_enabled():
                modes.enter_context(torch.no_grad())
            if self.calls_submodules and kind == "cuda":
                modes.enter_context(attention_without_plans())
            if kind == "cuda":
                if torch.cuda.current_device() != self.device.index:
                    modes.enter_context(torch.cuda.device(self.device))
                if torch.is_autocast_enabled(kind):  # a graph must not hold a cast that autocast will free
                    modes.enter_context(torch.autocast(kind, torch.get_autocast_dtype(kind), cache_enabled=False))
            return self.graph.assemble(self._unshared(list(self._run(inputs, attempt)), inputs))
