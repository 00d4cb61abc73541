"""Runs a fused graph, and keeps its prepared weights up to date.

A new length needs no planning and no compilation. On a GPU, a short input shape that recurs is captured in CUDA graphs,
one for each run of nodes that does not need the host. Other short inputs share the graphs of their length bucket.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import runtime
from ..kernels import tuned
from ..kernels._common import torch_internals
from ..kernels.checksum import Checksum
from . import ops
from .cuda_graphs import GraphCache, attention_without_plans
from .driver_graph import urgent_stream
from .generators import Attempts
from .ir import Example, Graph, GuardFailure, Node, elements_of, example, meta, versions_of
from .module_state import weights_of
from .passes import regions
from .passes.constant_folding import fold_constants
from .passes.outlining import outline
from .program import Program, observer, value_of_constant
from .summary import GraphListing, summarise, with_failures

# CUDA graphs are used only if the largest intermediate has at most this many elements (18 s of DAC). That bounds their
# memory, and on longer inputs the host launches kernels fast enough without them.
MAX_GRAPHED_ELEMENTS = 1 << 26
MAX_GRAPHS = 64  # the limit for exact shapes, and separately for length buckets

_draws_nothing: Callable[[], Any] = contextlib.nullcontext


def may_use_cublas(node: Node) -> bool:
    operands = [each for each in node.all_input_nodes if isinstance(example(each), Example)]
    is_pytorchs = meta(node).operation not in ("", "_weight_norm") and not ops.is_kernel(node)
    return node.target is ops.call_submodule or (len(operands) > 1 and is_pytorchs)


def _storages(value: object) -> set[int]:
    return {storage.data_ptr() for storage in torch_internals.storages_in(value)}


def unshared(outputs: list[Any], inputs: Sequence[Tensor], kept: set[int]) -> list[Any]:
    """Clone each output that shares memory, or whose storage is `kept`. A graph drops the model's own clones."""
    used = {each.untyped_storage().data_ptr() for each in inputs if isinstance(each, Tensor)}
    for index, output in enumerate(outputs):
        if isinstance(output, Tensor):
            if (address := output.untyped_storage().data_ptr()) in used or address in kept:
                outputs[index] = output.clone()
            used.add(address)
    return outputs


class WeightNorms:
    """Recomputes `layer.weight` for the older `weight_norm`, whose hook a graph does not call."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._hooks = [(part, hook) for part in modules for hook in torch_internals.weight_norm_hooks(part)]

    @torch.no_grad()
    def update(self) -> None:
        """Recompute the weights. Call it whenever their parameters may have changed."""
        for part, hook in self._hooks:
            hook(part, None)

    def detach(self) -> None:
        """Detach the recomputed weights, as a stock call without gradients does. `deepcopy` refuses a `grad_fn`."""
        for part, hook in self._hooks:
            if getattr(weight := vars(part).get(hook.name), "grad_fn", None):
                vars(part)[hook.name] = weight.detach()  # type: ignore[union-attr]


class Engine:
    """Runs a fused graph, and prepares its weights again whenever they change.

    Writes through `.data` do not bump `Tensor._version`, so every call compares a checksum of the weights. With
    `frozen`, only the versions are compared. `bucketed` needs kernels that can mask a signal's padding. Without
    `fuses`, no fusion group is compiled.
    """

    def __init__(
        self,
        graph: Graph,
        device: torch.device,
        *,
        frozen: bool = False,
        cuda_graphs: bool = True,
        bucketed: bool = False,
        fuses: bool = True,
        on_new_weights: Callable[[], object] = bool,
    ) -> None:
        self.graph, self.device, self.frozen = graph, device, frozen
        self._on_new_weights, self.failed_kernels = on_new_weights, dict[str, None]()
        self.listing: GraphListing | None = None  # for `patch.graph`
        calls = graph.calls
        self._may_draw = any(meta(node).random for node in calls)

        submodules = [value_of_constant(graph, node.args[0]) for node in calls if node.target is ops.call_submodule]
        states = [vars(part) for module in submodules for part in module.modules()]
        self._submodule_dicts = states + [state[key] for state in states for key in torch_internals.HOOKS]
        self._submodule_sizes = list(map(len, self._submodule_dicts))

        constants = {
            node: value_of_constant(graph, node) for node in graph.fx.find_nodes(op="get_attr") if example(node)
        }
        self._constants = list(constants.values())
        self._sources = [*{value for node, value in constants.items() if any(meta(user).static for user in node.users)}]
        self._kept_storages, self._source_addresses = _storages(self._constants), [*map(Tensor.data_ptr, self._sources)]
        self._checksum = Checksum(self._sources, device, "numba" if device.type == "cpu" else "triton")
        self._prepared_from: object = None  # the checksum or the versions of the weights that were last prepared
        self._was_unchanged = False  # whether the last call found the weights as they were prepared

        folded, self._prepare = fold_constants(graph)
        self._growth = max(map(elements_of, folded.calls), default=0) / max(1, sum(map(elements_of, graph.inputs)))
        self._unfolded, self._direct = Program(graph), Program(folded)
        self.graphs = GraphCache(device, MAX_GRAPHS, persistent=any(map(may_use_cublas, calls)), by_flags=False)
        self._folded, self._bucketed, self._has_regions = folded, bucketed, cuda_graphs and bool(self.graphs.pool)
        self._fuses, self._tuned_at = fuses, tuned.changes
        read = {source for node in folded.calls for source in node.all_input_nodes}
        self._read_in_replay = [value for node, value in constants.items() if node in read]
        self._read_in_replay += [weight for module in submodules for weight in weights_of(module)]
        self._addresses = list(map(Tensor.data_ptr, self._read_in_replay))
        has_one_graph = self._has_regions and not any(meta(node).needs_host for node in folded.calls)
        self._side_stream = urgent_stream(device) if has_one_graph and device.type == "cuda" else None
        self._started: Any = torch.cuda.Event() if self._side_stream else None

    @functools.cached_property
    def _short(self) -> Program:
        build = functools.partial(regions.Region, graphs=self.graphs, bucketed=self._bucketed, fuses=self._fuses)
        return Program(outline(self._folded, regions.split_at_host_work(self._folded), build))

    @functools.cached_property
    def _long(self) -> Program:
        build = functools.partial(regions.Region, graphs=self.graphs, captures=False, fuses=self._fuses)
        return Program(outline(self._folded, [self._folded.calls], build))

    @functools.cached_property
    def _planned(self) -> str:
        return summarise(self.graph)

    @property
    def summary(self) -> str:
        """One line on what runs on our kernels, and what is left to PyTorch."""
        return with_failures(self._planned, self.failed_kernels)

    def is_safe_to_speculate(self) -> bool:
        """Return whether it may run before the guards are checked: the tensors that its CUDA graphs read are where they
        were, and no submodule that it calls has gained a hook or a `forward`, which a retry would run twice.
        """
        is_in_place = list(map(Tensor.data_ptr, self._read_in_replay)) == self._addresses
        return is_in_place and list(map(len, self._submodule_dicts)) == self._submodule_sizes

    def _prepare_weights(self) -> None:
        if list(map(Tensor.data_ptr, self._sources)) != self._source_addresses:  # only a speculative call gets here
            raise RuntimeError("a weight has moved")
        self.graphs.clear()  # the CUDA graphs hold the addresses of the old weights
        with torch.inference_mode(False), torch.no_grad():
            weights = self._prepare()
            self._on_new_weights()
        self._kept_storages = _storages([self._constants, weights])
        if self.device.type == "cuda" and self._prepared_from is None:
            convolutions = [node for node in self._folded.calls if node.target is ops.convolve]
            ops.precompile(convolutions, functools.partial(value_of_constant, self._folded))

    def _speculate(self, program: Program, inputs: Sequence[Tensor], attempt: Callable[[], Any]) -> tuple[Any, object]:
        """Run before the weights are known to be unchanged. Return the outputs, or None, and the weights' checksum.

        The checksum is launched last, in a stream of its own, so that it delays neither the host nor the GPU. But it
        comes first if the program waits for the GPU.
        """
        outputs, main, side = None, self.graphs.stream, self._side_stream
        if side:
            self._started.record(main)
        else:
            self._checksum.start(main)
        try:
            with contextlib.suppress(GuardFailure), attempt():  # a genuine failure recurs in the next run
                outputs = program(inputs)
        finally:  # always wait, as the GPU is still writing the checksum to pinned host memory
            if side:
                self._started.wait(side)
                try:  # `with torch.cuda.stream` would take as long as five launches
                    torch.cuda.set_stream(side)
                    self._checksum.start(side)
                finally:
                    torch.cuda.set_stream(main)
            version = self._checksum.result()
        return outputs, version

    def _read_version(self) -> object:
        """Return the weights' checksum, or if `frozen`, their versions."""
        if self.frozen:
            return versions_of(self._sources)
        self._checksum.start()
        return self._checksum.result()

    def _run(self, inputs: Sequence[Tensor], attempt: Callable[[], Any]) -> list[Any]:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return self._unfolded(inputs)  # the caller's own CUDA graph must prepare the weights in every replay
        program = self._direct
        if self._has_regions and not observer.get():  # in a region, a profile could not tell the layers apart
            elements = sum([each.numel() for each in inputs if isinstance(each, Tensor)])
            program = self._short if self._growth * elements <= MAX_GRAPHED_ELEMENTS else self._long
        on_gpu = self.device.type == "cuda" or self.graphs.pool
        with self.graphs.exclusive():
            if self._tuned_at != tuned.changes:  # the CUDA graphs hold the old configs
                self._tuned_at = tuned.changes
                self.graphs.clear()
            if on_gpu and self._was_unchanged and not self.frozen:
                outputs, version = self._speculate(program, inputs, attempt)
                if version == self._prepared_from and outputs is not None:
                    return outputs
            else:
                version = self._read_version()
            self._was_unchanged = version == self._prepared_from
            if not self._was_unchanged:
                self._prepare_weights()
                self._prepared_from = version
            if on_gpu:
                with attempt():
                    return program(inputs)
        with attempt():  # on a CPU, run outside the lock, as threads share no buffers
            return program(inputs)

    def __call__(self, inputs: Sequence[Tensor], attempts: Attempts | None = None) -> Any:
        """Return the traced call's result for these tensors, or raise GuardFailure if the graph does not fit them.

        After a failure, the caller can retry another way. Passing the same `attempts` gives the retry the same noise.
        """
        kind, attempt = self.device.type, _draws_nothing
        if self._may_draw:
            attempt = functools.partial((Attempts() if attempts is None else attempts).attempt, self.device)
        with contextlib.ExitStack() as modes:
            modes.callback(runtime.kernel_fallbacks.reset, runtime.kernel_fallbacks.set(self.failed_kernels))
            if self._submodule_dicts:  # `call_submodule` reads version counters, which inference tensors lack
                modes.enter_context(torch.inference_mode(False))
            if torch.is_grad_enabled():
                modes.enter_context(torch.no_grad())
            if self._submodule_dicts and kind == "cuda":
                modes.enter_context(attention_without_plans())
            if kind == "cuda":
                if torch.cuda.current_device() != self.device.index:
                    modes.enter_context(torch.cuda.device(self.device))
                if torch.is_autocast_enabled(kind):  # a graph must not hold a cast that autocast will free
                    modes.enter_context(torch.autocast(kind, torch.get_autocast_dtype(kind), cache_enabled=False))
            return self.graph.assemble(unshared(list(self._run(inputs, attempt)), inputs, self._kept_storages))
