"""The fast path of a network whose calls record gradients."""

import functools
import operator
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...graph.guards.reads import Reads
from ...graph.ir import Graph, elements_of, meta, tensors_in
from ...graph.module_state import TRAINED_CONVOLUTIONS, replacement_of
from ...graph.training import ops
from ...graph.training.captures import Arenas
from ...graph.training.engine import TrainingEngine
from ...graph.training.norms import HookedWeights
from ...graph.training.patterns import convolution
from ...graph.training.replays import fits_capture
from ...graph.training.results import Results
from ...graph.training.tracing import trace_with_gradients
from ...kernels._common import torch_internals
from ...reasons import Declined, Reason, decline
from ..state import activation_of
from .network import Call, Network, Traces

# In the average convolution of a graph that runs without CUDA graphs. Below that, the model's own code is faster.
MIN_MULTIPLY_ADDS = {"cpu": 1e8, "cuda": 2e10}
_USUAL, _LATEST = 6, 16  # a shape that has had this many of the latest calls is not a random one
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def _which_require_grad(tensors: list[Tensor]) -> tuple[bool, ...]:
    return tuple(map(_REQUIRES_GRAD, tensors))


def _has_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class _Work(NamedTuple):
    """Says whether a graph's layers are large enough to repay the time that Python takes to run each."""

    per_element: float  # multiply-adds in the average convolution, for each element of the input
    is_captured: bool  # whether CUDA graphs can hold it
    shapes: Sequence[object]  # of the latest calls with gradients

    @classmethod
    def of(cls, traced: Graph, device: torch.device, shapes: Sequence[object]) -> "_Work":
        calls = [convolution(meta(node).operation, node.args, node.kwargs, device) for node in traced.calls]
        products = [each.multiply_adds for each in calls if each]
        size = max(sum(map(elements_of, traced.inputs)), 1)
        return cls(
            sum(products) / max(len(products), 1) / size, _has_cuda_graphs(device) and fits_capture(traced), shapes
        )

    def is_slower(self, inputs: Sequence[Tensor], device_type: str, is_part: bool) -> bool:
        """With random lengths, no CUDA graph is captured."""
        is_irregular = len(set(self.shapes)) > 2 and self.shapes.count(self.shapes[-1]) < _USUAL
        is_small = self.per_element * sum(map(Tensor.numel, inputs)) < MIN_MULTIPLY_ADDS[device_type]
        return is_small and (is_irregular or not self.is_captured)


class _TrainingTraces(Traces):
    """Has an engine for each set of frozen weights. All of them share the network's arenas."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.queries |= dict.fromkeys([torch.is_grad_enabled, functools.partial(_which_require_grad, self.tensors)])
        self.hooked_weights, self.arenas = HookedWeights(module.modules()), dict[torch.device, Arenas]()

    def may_speculate(self, call: Call) -> bool:
        return False

    def after_call(self) -> None:
        self.hooked_weights.install()


class Trainer(Network):
    """Serves a network's calls with gradients. `train()` and `eval()` have one each, so a switch loses no graph."""

    KINDS, TOO_SMALL = TRAINED_CONVOLUTIONS, Reason("small_layers", warns=False)

    def __init__(self, network: Network, outer: list["Trainer"]) -> None:
        super().__init__(network.module(), network.name, network.patch(), network.options, [*outer])
        self._skipped = network._skipped
        self._shapes = defaultdict[str, deque[object]](lambda: deque(maxlen=_LATEST))  # by method

    def call(self, module: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            self._shapes[method].append(tuple([each.shape for each in tensors_in((args, kwargs))]))
        return super().call(module, method, args, kwargs)

    def is_safe_to_run(self) -> bool:
        return not self._entry or self._entry.guards.storage_unchanged()

    def _new_traces(self, module: nn.Module) -> Traces:
        return _TrainingTraces(module)

    def _check_gradients(self, tensors: list[Tensor]) -> None:
        torch_internals.check_no_global_hooks(backward=True)
        try:
            with torch.autograd.graph.disable_saved_tensors_hooks(""):
                pass
        except RuntimeError:
            raise decline("under_mode", "checkpointing, or other hooks on saved tensors", warns=False) from None

    def _record(self, module: nn.Module, call: Call, reads: Reads) -> Graph:
        torch_internals.check_tensor_hooks()
        try:
            return trace_with_gradients(module, call.method, call.args, call.kwargs, call.device, reads, activation_of)
        except Declined as declined:
            is_expected = any(map(replacement_of, module.modules()))  # a user's own kernel has its own backward pass
            raise Declined(declined.reason._replace(warns=declined.reason.warns and not is_expected)) from None

    def _engine_for(self, traced: Graph, call: Call, traces: Any, backend: str) -> Any:
        self._costs[call.method, call.device.type] = _Work.of(traced, call.device, self._shapes[call.method])
        self._check_cost(call)
        paths = [each.name.removeprefix(self.name).lstrip(".") for each in self._inner(self.module())]
        if part := Results(traced).first_reader(paths):  # the parts run almost as fast from graphs of their own
            reason = Reason("only_blocks", (Reason("inner_result", layer=part),), warns=False)
            raise Declined(traces.declined.setdefault(call.kind, reason))
        if _has_cuda_graphs(call.device) and call.device not in traces.arenas:
            traces.arenas[call.device] = Arenas(call.device)
        backend = "triton" if backend == "triton" else "torch"
        engine = TrainingEngine(traced, call.device, backend, traces.arenas.get(call.device), self.name)
        if not any(node.target is ops.convolve for node in engine.graph.calls):
            raise Declined(traces.declined.setdefault(call.kind, Reason("nothing_to_fuse", warns=False)))
        if torch.is_grad_enabled() and not engine.programs.differentiable:  # as a method under `inference_mode` does
            raise Declined(traces.declined.setdefault(call.kind, Reason("gradients", warns=False)))
        return engine


def trainer_of(network: Network, is_training: bool) -> Trainer:
    """Return the network's Trainer for a mode, which is made on first use."""
    if is_training not in network.trainers:
        outer = [trainer_of(each, is_training) for each in network.outer]
        network.dependants.add(network.trainers.setdefault(is_training, Trainer(network, outer)))
    return network.trainers[is_training]
