"""The tracer for calls with gradients. It records every submodule's operations, and notes where gradients stop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...reasons import Declined, Reason
from .. import ops as inference_ops
from ..guards.reads import Reads
from ..ir import Graph, Node, example, meta
from ..tracing import ActivationOf, Tracer, check_traceable, trace
from ..tracing.recorder import Unrecordable
from . import ops
from .norms import forward_without_state
from .patterns import convolution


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
        self.abort(reason if reason.code in ("own_backward", "checkpoints") else Reason("not_trainable"))

    def hold(self, name: str, tensor: Tensor, copy: bool = True) -> Tensor:
        return super().hold(name, tensor, copy and not tensor.requires_grad)

    def track(self, tensor: Tensor, node: Node | None) -> None:
        super().track(tensor, node)
        self.made_by[id(tensor)] = tensor.grad_fn
        if node is not None:
            meta(node).stops_gradient = not (tensor.grad_fn if node.op == "call_function" else tensor.requires_grad)

    def node_of(self, leaf: Any) -> Any:
        """A `torch.autograd.Function` is seen only as its operations, and then as a change of its result's history."""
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
        return super()._bind(node, result)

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
            raise Declined(Reason("not_trainable", layer=meta(node).layer))
        if node.target is inference_ops.call_activation:
            node.target, node.args = ops.snake, (node.args[0], example(node).dtype, *node.args[2:])
    graph.eliminate_dead_code()
    return graph
