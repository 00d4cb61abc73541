"""Makes the results of one autograd Function behave as the stock model's, which each have a history of their own.

An *inner* result is one that another result is computed from, as a feature map is. Autograd gives it only the gradient
that comes from outside the network, since the rest stays within the backward graph.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from ...kernels._common import torch_internals
from ..ir import Graph, Node, ancestors, is_node, meta
from ..passes.outlining import SIZE_READERS
from .patterns import differentiable_nodes
from .tapes import is_reshape

_INCOMPLETE = (
    "torch.autograd.grad cannot give the gradient of an accelerated module's feature map, or of any result that its "
    "other results depend on. Call retain_grad() on that result and use backward(), or accelerate with graphs=False"
)


def _aliases(traced: Graph, needs: set[Node]) -> dict[int, tuple[int, bool]]:
    """Map each result that is another tensor of the call, perhaps reshaped, to that tensor and whether it is reshaped.

    A tensor is given by its index among the results and then the inputs.
    """
    places, found = {node: at for at, node in enumerate([*traced.outputs, *traced.inputs]) if is_node(node)}, {}
    for at, node in enumerate(traced.outputs):
        chain = [node] if is_node(node) else []
        while chain and is_reshape(last := chain[-1]) and len(last.users) == 1:
            if (last in needs) != (last.args[0] in needs):
                break
            chain.append(last.args[0])
        if bases := [each for each in chain if places.get(each, at) != at]:
            found[at] = places[bases[-1]], bases[-1] is not node
    return found


class Results:
    """Describes the results of a traced graph, by their indices."""

    def __init__(self, traced: Graph) -> None:
        self._aliases = _aliases(traced, needs := differentiable_nodes(traced))
        own = {at: node for at, node in enumerate(traced.outputs) if at not in self._aliases and node in needs}

        def sources(node: Node) -> list[Node]:
            return [each for each in node.all_input_nodes if each in needs]

        read = set(ancestors(traced.calls, [each for node in own.values() for each in sources(node)], sources))
        self.inner = [at for at, node in own.items() if node in read]
        self.final, self._traced = [at for at in own if at not in self.inner], traced

    def first_reader(self, paths: Sequence[str]) -> str | None:
        """Return the first of these submodules whose convolutions all depend on an inner result, as a decoder's may."""
        later, layers = {self._traced.outputs[at] for at in self.inner}, list[tuple[str, bool]]()
        for node in self._traced.calls if later else ():
            if depends := node.target not in SIZE_READERS and not later.isdisjoint(node.all_input_nodes):
                later.add(node)
            if meta(node).operation.startswith("conv"):
                layers.append((f"{meta(node).layer}.", depends))
        found = ({depends for layer, depends in layers if layer.startswith(f"{path}.")} for path in paths)
        return next((path for path, each in zip(paths, found, strict=True) if each == {True}), None)

    def restore_aliases(self, outputs: list[Any], inputs: Sequence[Tensor]) -> list[Any]:
        tensors = [*outputs, *inputs]
        for at, (base, is_reshaped) in self._aliases.items():
            outputs[at] = tensors[base].reshape(outputs[at].shape) if is_reshaped else tensors[base]
        return outputs


def _add_missing(result: Tensor, given: Tensor | None, grad: Tensor) -> None:
    """Complete a retained gradient, to which autograd has already added the part that was `given`."""
    result.grad = grad.clone() if result.grad is None else result.grad + (grad if given is None else grad - given)


class InnerGradients:
    """Notices if the user wants the gradient of one of a call's inner results. The call must then be computed again."""

    def __init__(self, results: Results, outputs: list[Any]) -> None:
        self._inner = {at: weakref.ref(outputs[at]) for at in results.inner}
        self._numbers, final = {at: outputs[at].output_nr for at in results.inner}, outputs[results.final[0]]
        self._hooks = torch_internals.divert_hooks(final.grad_fn, set(self._numbers.values()))
        final.register_hook(self._check_request)

    @unserializable_hook
    def _check_request(self, grad: object) -> None:
        """Autograd calls this whenever it reaches the Function, even if it only reads a result's gradient there."""
        for node, number in torch_internals.requested_gradients():
            if getattr(node, "inner", None) is self and number in self._numbers.values():
                raise RuntimeError(_INCOMPLETE)

    def hooks(self, function: object, given: dict[int, Tensor]) -> list[tuple[int, Any]]:
        """Return the hooks that must get the whole gradient, each with its result."""
        found = [(at, hook) for at, number in self._numbers.items() for hook in self._hooks.get(number, {}).values()]
        for at, reference in self._inner.items():
            if (result := reference()) is not None and result.retains_grad and result.grad_fn is function:
                found.append((at, functools.partial(_add_missing, result, given.get(at))))
        return found
