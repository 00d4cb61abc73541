"""The tracer for calls with gradients. It records every submodule's operations, and notes where gradients stop."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...reasons import Reason, decline
from .. import ops as inference_ops
from ..guards.reads import Reads
from ..ir import Graph, Node, ancestors, example, meta
from ..program import value_of_constant
from ..tracing import ActivationOf, Tracer, check_traceable, trace
from ..tracing.recorder import Unrecordable
from . import ops
from .norms import forward_without_state, spectral_norm
from .patterns import convolution

_inputs_of = operator.attrgetter("all_input_nodes")


class _TrainingTracer(Tracer):
    def __init__(self, device: torch.device, reads: Reads, activation_of: ActivationOf) -> None:
        super().__init__(device, reads, activation_of)
        self.made_by: dict[int, object] = {}  # by a tensor's id, its `grad_fn` when it was recorded
        # A tensor that is saved for a backward pass goes to `drop`, unless the model has set hooks of its own.
        self._probe, self._has_dropped = torch.zeros((), device="cpu", requires_grad=True), False

    def drop(self, tensor: Tensor) -> None:
        """Save nothing for a backward pass, as a trace has none."""
        self._has_dropped = True

    def check(self, module: nn.Module) -> None:
        check_traceable(module, training=True)

    def forward_of(self, path: str, real: nn.Module, clone: nn.Module) -> Callable[..., Any]:
        return forward_without_state(clone)

    def may_be_opaque(self, real: nn.Module) -> bool:
        return False

    def is_inlined(self, real: nn.Module) -> bool:
        return True

    def _give_up(self, reason: Reason) -> None:
        cause = reason.message.removeprefix("it ").rpartition("; ")[0]  # its remedy holds only for inference
        self.abort(reason if reason.code == "checkpoints" else Reason("not_trainable", (cause,)))

    def hold(self, name: str, tensor: Tensor, copy: bool = True) -> Tensor:
        return super().hold(name, tensor, copy and not tensor.requires_grad)

    def track(self, tensor: Tensor, node: Node | None) -> None:
        super().track(tensor, node)
        self.made_by[id(tensor)] = tensor.grad_fn
        if node is not None:
            meta(node).stops_gradient = not (tensor.grad_fn if node.op == "call_function" else tensor.requires_grad)

    def node_of(self, leaf: Any) -> Any:
        """A `torch.autograd.Function` is seen only as its operations, and then as a change of its result's history."""
        if id(leaf) in self.reads.tensors and id(leaf) not in self.held:  # such as a global or a cached window
            self.read_only |= self.aliases.groups_of([self.hold("outside", leaf, copy=False)])
            if not self.read_only.isdisjoint(self._written):
                self.abort(Reason("writes_input"))
        node = super().node_of(leaf)
        if isinstance(leaf, Tensor) and leaf.grad_fn is not self.made_by[id(leaf)]:
            raise Unrecordable("own_backward")
        return node

    def _bind(self, node: Node, result: Any) -> Any:
        if isinstance(result, Tensor) and result.grad_fn and not torch.is_grad_enabled():
            raise Unrecordable("own_backward")
        meta(node).stops_gradient, self._has_dropped = not torch.is_grad_enabled(), False
        if self._probe.sin().requires_grad and not self._has_dropped:
            raise Unrecordable("checkpoints")
        meta(node).required |= node.target is spectral_norm  # its power iteration counts, even if its result is dropped
        return super()._bind(node, result)

    def may_be_constant(self, literal: Tensor) -> bool:
        """No array can hold a signal, since reading one ends the trace. The guards watch those that outlive a call."""
        return True

    def alias(self, tensor: Tensor) -> Tensor:
        with torch.enable_grad():
            return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()

    def skipped(self, name: str, args: Any, kwargs: Any) -> Any:
        return convolution(name, args, kwargs, self.device)

    def zeros(self, like: Tensor | tuple[int, ...], dtype: torch.dtype, sources: list[Tensor]) -> Tensor:
        zeros = super().zeros(like, dtype, sources)
        return zeros.add_(self._probe) if any(each.requires_grad for each in sources) else zeros


def trace_with_gradients(
    module: nn.Module, method: str, args: Any, kwargs: Any, device: torch.device, reads: Reads,
    activation_of: ActivationOf,
) -> Graph:  # fmt: skip
    """Return the graph of a call, or raise Declined. Its nodes read no module, so autograd can follow all of them."""
    tracer = _TrainingTracer(device, reads, activation_of)
    try:
        with torch.autograd.graph.saved_tensors_hooks(tracer.drop, lambda nothing: nothing):
            graph = trace(module, method, args, kwargs, device, reads, activation_of, lambda *_: tracer)
    finally:
        tracer.made_by.clear()  # autograd's nodes refer back to the tracer, in a cycle that Python cannot see
    for node in graph.calls:
        if node.target is inference_ops.call_submodule:
            raise decline("not_trainable", "has code that cannot be recorded", layer=meta(node).layer)
        before = ancestors(graph.calls, node.args[:1], _inputs_of) if node.target is spectral_norm else ()
        if any(each.target is spectral_norm for each in before):
            raise decline("not_trainable", "has two spectral norms", layer=meta(node).layer)
        if node.target is inference_ops.call_activation:
            node.target, node.args = ops.snake, (node.args[0], example(node).dtype, *node.args[2:])
    graph.eliminate_dead_code()
    used = {id(value_of_constant(graph, node)) for node in graph.fx.find_nodes(op="get_attr") if node.users}
    for name, tensor, _ in tracer.held.values():
        if id(tensor) in used and not isinstance(tensor, nn.Parameter):
            reads.add_tensor(name, tensor)
    return graph
