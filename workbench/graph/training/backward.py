"""The backward pass: derives, from a forward graph, the graph that computes the gradients of its inputs and parameters.

It visits the nodes in reverse, and collects the terms of each value's gradient. A convolution's input gradient is put
off until that sum is needed. Its kernel then adds the other terms, applies the activation's derivative and sums for the
bias, all in its epilogue. The parameters' gradients are put off too, so that a few launches finish all of them.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels import training, weight_norm
from ...kernels.training import reference
from ...kernels.training.layer import Epilogue
from ...kernels.weight_norm.jobs import Gradient, Sum
from ..ir import Graph, Node, Rewriter, Subgraph, example, is_node, meta
from ..program import value_of_constant
from ..summary import SCALING
from . import ops
from .fusion import form_of, is_image, peaks_of
from .patterns import differentiable_nodes
from .tapes import is_reshape, rewind


class _Deferred(NamedTuple):
    """Stands for the input gradient of a forward node: a convolution, or an alias-free Snake."""

    node: Node
    grad: Node
    product: Node | None = None  # the library's result, which only lacks its epilogue


class Backward(NamedTuple):
    graph: Graph  # it takes the outputs' gradients and then the `saved` values, and returns a gradient for each source
    saved: list[Node]  # nodes of the forward graph
    tapes: dict[Node, Node]  # maps each node that rewinds a tape to the forward node that recorded it
    reads: set[str]  # the attributes of the constants whose values it reads


def _image_of(operand: Node) -> Node:
    return operand.args[0] if operand.target is training.scale else operand


class _Builder(Rewriter):
    def __init__(self, forward: Graph, backend: str) -> None:
        super().__init__(Subgraph(forward.constants, [], [], []))
        self.forward, self.backend, self.differentiable = forward, backend, differentiable_nodes(forward)
        self.saved, self.tapes, self.layer = list[Node](), dict[Node, Node](), ""
        self.terms = defaultdict[Node, list[Any]](list)  # each is a node or a _Deferred
        self.partial_sums = defaultdict[Node, list[Node]](list)  # for each bias, α and β
        self.sums_of: dict[Node, Node] = {}  # for a gradient, its partial sums over all but the channels
        self.scaled: dict[Node, Node] = {}  # for a gradient, its Scaled

    def _value(self, node: Node) -> Any:
        if node.graph is self.forward.fx and node not in self.values and not meta(node).attribute:
            self.saved.append(node)
            self.values[node] = self.graph.input("saved", example=example(node))
        return super()._value(node)

    def _emit(self, target: Any, *args: Any, **known: Any) -> Node:
        return self.call(target, *args, layer=self.layer, **known)

    def _launch(self, operation: str, target: Any, *args: Any) -> Node:
        return self._emit(target, *args, self.backend, operation=operation, is_kernel=True)

    def _in_forward(self, target: Any, node: Node, *args: Any) -> Node:
        """Return a forward node that reads something small from this one, so that only that is saved."""
        if found := [user for user in node.users if user.target is target and user.args == (node, *args)]:
            return found[0]
        with self.forward.fx.inserting_after(self.forward.inputs[-1] if node.op == "placeholder" else node):
            return self.forward.call(target, node, *args, stops_gradient=True)

    def give(self, node: Any, term: Node | _Deferred) -> None:
        if is_node(node) and node in self.differentiable:
            self.terms[node].append(term)

    # Adding up terms

    def _image(self, grad: Node, like: Node) -> Node:
        """Return a gradient in the layout and the type of an image."""
        if is_image(grad) and example(grad) == example(like):
            return grad
        known = {"operation": "to channels-last", "example": example(like), "signal_dtype": example(like).dtype}
        return self._emit(ops.as_image, grad, form_of(example(like)), self.backend, **known)

    def _unpacked(self, call: Node, like: Node, has_sums: bool) -> Node:
        grad = self._emit(operator.getitem, call, 0, example=example(like), signal_dtype=example(like).dtype)
        if has_sums:
            self.sums_of[grad] = self._emit(operator.getitem, call, 2)
        return grad

    def _give_snake_sums(self, call: Node, parameters: Sequence[Node]) -> None:
        for at, parameter in enumerate(parameters, 3):
            if parameter in self.differentiable:
                self.partial_sums[parameter].append(self._emit(operator.getitem, call, at))

    def _finish(self, term: Node | _Deferred, like: Node, epilogue: Epilogue) -> Node:
        """Return a term after an epilogue, from one kernel where that is possible."""
        outer, is_sum = self.layer, not epilogue.activation and epilogue.factor == 1 and not epilogue.second
        if not isinstance(term, _Deferred):
            term = self._image(term, like)
            if is_sum and not epilogue.first and (term in self.sums_of or not epilogue.sums):
                return term
            call = self._launch("gradient's epilogue", ops.pointwise, term, epilogue)
        elif term.product:
            call = self._emit(reference.finish, term.product, epilogue, operation="gradient's epilogue")
        elif term.node.target is ops.convolve:
            (x, weight, layer, *_), self.layer = term.node.args, meta(term.node).layer
            operands = term.grad, weight, layer, self._in_forward(Tensor.size, _image_of(x)), epilogue
            call = self._launch("input gradient", ops.input_gradient, *operands)
        elif is_sum:
            (x, parameters, variant, _), self.layer = term.node.args, meta(term.node).layer
            call = self._launch(
                "input gradient", ops.alias_free_gradients, term.grad, x, epilogue.first, parameters, variant
            )
            self._give_snake_sums(call, parameters[:2])
        else:
            return self._finish(self._finish(term, like, Epilogue()), like, epilogue)
        if epilogue.activation and epilogue.activation.alpha:
            self._give_snake_sums(call, epilogue.activation[1:3])
        self.layer = outer
        return self._unpacked(call, like, epilogue.sums)

    def _sum_images(self, terms: list[Node | _Deferred], like: Node, epilogue: Epilogue) -> Node:
        """Add up an image's terms, each in the kernel of the next. The last kernel also applies the `epilogue`."""
        *others, last = sorted(terms, key=lambda term: isinstance(term, _Deferred))
        first = self._sum_images(others, like, Epilogue()) if others else None
        return self._finish(last, like, epilogue._replace(first=first))

    def total(self, node: Node) -> Node | None:
        """Return a value's gradient, or None if it has none."""
        if node in self.partial_sums:
            self._add_up_partial_sums()
        if not (terms := self.terms.pop(node, [])):
            return None
        if is_image(node):
            return self._sum_images(terms, node, Epilogue())
        while len(terms) > 1:
            terms = [self._emit(torch.add, *terms[:2], operation="add"), *terms[2:]]
        return terms[0]

    # The rules

    def _parts(self, node: Node) -> dict[int, Node]:
        return {user.args[1]: user for user in node.users if user.target in (operator.getitem, ops.normalised)}

    def _chain(self, node: Node) -> None:
        """Differentiate a convolution with its epilogue, or an epilogue alone."""
        x, (bias, first, second, factor, activation, keep_input, *_) = node.args[0], node.args[-2]
        parts = self._parts(node)
        after, before = (self.terms.pop(parts.get(at), []) for at in range(2))  # the activation's output and input
        if not after and not before:
            return
        in_one_call = node.target is ops.convolve and self.backend == "torch"
        like, epilogue = (
            next(iter(parts.values())),
            Epilogue(factor=factor, sums=bias in self.differentiable and not in_one_call),
        )
        if activation and after:
            snake_input = self._in_forward(operator.getitem, node, 1) if keep_input and activation.alpha else x
            others = self._sum_images(before, like, Epilogue()) if before else None
            saved = snake_input if activation.alpha else self._signs_of(parts[0])
            epilogue = epilogue._replace(activation=activation, saved=saved, second=others)
        grad = self._sum_images(after or before, like, epilogue)
        for residual in (first, second):
            self.give(residual, grad)
        if in_one_call:
            return self._library_gradients(node, grad)
        if epilogue.sums:
            self.partial_sums[bias].append(self.sums_of[grad])
        if node.target is ops.convolve:
            return self._products(node, grad)
        self.give(x, grad)

    def _signs_of(self, image: Node) -> Node:
        """Return the image's float16 values if it has them, so that only those are saved."""
        scaled = [user for user in image.users if user.target is training.scale]
        return self._emit(operator.getitem, scaled[0], 0) if scaled else image

    def _products(self, node: Node, grad: Node) -> None:
        x, weight = node.args[:2]
        if is_scaled := (image := _image_of(x)) is not x:
            if grad not in self.scaled:
                self.scaled[grad] = self._launch(SCALING, training.scale, grad, peaks_of(grad, self._emit))
            grad = self.scaled[grad]
        self.give(image, _Deferred(node, grad))
        if weight in self.differentiable:
            if image.target is ops.alias_free_snake:  # its input is saved, so computing it again halves the memory
                x = self._launch("alias-free Snake", ops.alias_free_snake, *image.args[:-1])
                if is_scaled:  # its peak is known from the forward pass
                    x = self._launch(SCALING, training.scale, x, self._in_forward(operator.getitem, node.args[0], 1))
            self.give(weight, self._launch("weight gradient", training.weight_gradient, x, grad, *node.args[1:3]))

    def _library_gradients(self, node: Node, grad: Node) -> None:
        x, weight, layer, (bias, *_), _ = node.args
        if any(wanted := tuple(each in self.differentiable for each in (x, weight, bias))):
            saved = x if wanted[1] else self._in_forward(Tensor.size, x)
            call = self._emit(reference.gradients, grad, saved, weight, layer, wanted, operation="gradients")
            dx, dw, db = (self._emit(operator.getitem, call, at) for at in range(3))
            self.give(x, _Deferred(node, grad, dx))
            self.give(weight, dw)
            if wanted[2]:
                self.partial_sums[bias].append(db)

    def _prepared_weights(self, node: Node) -> None:
        layers = [
            Gradient(node.args[0][at].v, node.args[0][at].g, self.terms.pop(part))
            for at, part in self._parts(node).items()
            if part in self.terms
        ]
        if layers:
            call = self._launch("weight norm's gradient", weight_norm.gradients, layers)
            for at, source in enumerate(each for v, g, _ in layers for each in (v, g)):
                if source is not None and source in self.differentiable:
                    self.give(source, self._emit(operator.getitem, call, at))

    def _spectral_norms(self, node: Node) -> None:
        if grads := {at: grad for at, part in self._parts(node).items() if (grad := self.total(part))}:
            call = self._launch(
                "spectral norm's gradient", ops.spectral_gradients, node, list(grads), [*grads.values()]
            )
            for index, at in enumerate(grads):
                self.give(node.args[0][at][0], self._emit(operator.getitem, call, index))

    def _tape(self, node: Node) -> None:
        (taped, *sources), parts = node.args, self._parts(node)
        taped = value_of_constant(self.forward, taped)
        grads = [self.total(parts[at]) if at in parts else None for at in range(taped.results)]
        if wanted := taped.sources_of([at for at, grad in enumerate(grads) if grad]):
            tape = self._in_forward(operator.getitem, node, -1)
            self.tapes[call := self._emit(rewind, tape, grads, wanted, operation="autograd")] = node
            for index, at in enumerate(wanted):
                self.give(sources[at], self._emit(operator.getitem, call, index))

    def _add_up_partial_sums(self) -> None:
        """Finish the gradients of the biases and of Snake's parameters."""
        sums, self.partial_sums, self.layer = self.partial_sums, defaultdict(list), ""
        call = self._launch("bias gradients", weight_norm.sum_rows, [Sum(example(x).shape, sums[x]) for x in sums])
        for at, node in enumerate(sums):
            self.give(node, self._emit(operator.getitem, call, at))

    def visit(self, node: Node) -> None:
        self.layer, source = meta(node).layer, node.args[0]
        if node.target in (ops.convolve, ops.pointwise):
            self._chain(node)
        elif node.target is weight_norm.prepare:
            self._prepared_weights(node)
        elif node.target is weight_norm.spectral_norms:
            self._spectral_norms(node)
        elif node.target is operator.call:
            self._tape(node)
        elif node.target in (operator.getitem, ops.normalised) or not (grad := self.total(node)):
            return
        elif node.target is ops.alias_free_snake:
            self.give(source, term := _Deferred(node, self._image(grad, node)))
            if source not in self.differentiable:  # the same kernel gives the gradients of α and β
                self._finish(term, node, Epilogue())
        elif node.target is ops.snake:
            call = self._emit(ops.snake_gradients, grad, source, *node.args[2:], operation="input gradient")
            self._give_snake_sums(call, node.args[2][:2])
            self.give(source, self._emit(operator.getitem, call, 0))
        elif is_reshape(node):
            self.give(
                source, self._emit(Tensor.reshape, grad, self._in_forward(Tensor.size, source), operation="reshape")
            )
        elif is_image(source) or (example(node) is not None and example(node).dtype == example(source).dtype):
            self.give(source, grad)
        else:
            self.give(source, self._emit(Tensor.to, grad, example(source).dtype, operation="to"))


def _constants_read(nodes: list[Node]) -> set[str]:
    """Without a norm, a weight's gradient needs only its shape, so the weight may change before the backward pass."""
    plain = [job.v for node in nodes if node.target is weight_norm.gradients for job in node.args[0] if job.g is None]
    return {
        meta(each).attribute
        for node in nodes
        for each in node.all_input_nodes
        if each not in plain or node.target is not weight_norm.gradients
    }


def differentiate(forward: Graph, given: Sequence[int], sources: Sequence[Node], backend: str) -> Backward:
    """Return the backward graph for the case that only the outputs at these indices get gradients."""
    builder, outputs = _Builder(forward, backend), forward.outputs
    for index in given:
        builder.give(outputs[index], builder.graph.input("grad"))
    for node in reversed(forward.calls):
        if node in builder.differentiable:
            builder.visit(node)
    grads = [builder.total(node) for node in sources]
    for at, grad in enumerate(grads):
        if grad and sources[at].op == "placeholder":  # the caller may `view` it
            grads[at] = builder.call(ops.as_contiguous, grad, backend, operation="to PyTorch's layout")
    graph = builder.finish(grads)
    return Backward(graph, builder.saved, builder.tapes, _constants_read([*graph.calls, *builder.tapes.values()]))
