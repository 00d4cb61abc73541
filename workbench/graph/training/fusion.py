"""The fusion pass for training: builds the forward graph, in which each convolution has its epilogue.

All that depends only on weights comes first, so that a few launches prepare every layer's weight. An image is converted
to or from PyTorch's layout where it is first needed. One of the model's results is copied out as soon as it exists.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels import training, weight_norm
from ...kernels.training import is_swapped, tiling
from ...kernels.training.layer import Activation, Epilogue
from ...kernels.weight_norm.jobs import Preparation
from ..ir import Example, Graph, Node, Rewriter, ancestors, example, meta, nodes_in
from ..passes.layout import mark_any_layout
from ..passes.patterns import Pattern, Recognised, recognise
from ..summary import SCALING
from . import ops
from .norms import spectral_norm
from .patterns import Convolution, TrainingMatcher, differentiable_nodes

_STAGES = {"conv": 0, "sum": 1, "scale": 2, "activation": 3, "snake": 3}  # the order of an epilogue
_NAMES = {"conv": "convolution", "snake": "Snake", "relu": "ReLU", "leaky_relu": "leaky ReLU"}


def form_of(image: Example) -> tuple[int, int, torch.dtype, bool]:
    """Return what `ops.as_image` needs to make an image like this one. For an image, `transposed` means swapped."""
    return len(image.shape), image.shape[1], image.dtype, image.transposed


def is_image(node: Node) -> bool:
    return meta(node).signal_dtype is not None


def peaks_of(image: Node, emit: Callable[..., Node]) -> Node | None:
    """Return the node for an image's `Results.peaks`, if it is a kernel's result."""
    is_result = image.target is operator.getitem and image.args[1] == 0 and meta(image.args[0]).is_kernel
    return emit(operator.getitem, image.args[0], ops.PEAKS, stops_gradient=True) if is_result else None


def _weight_norm_of(weight: Node) -> tuple[Node, Node] | None:
    """Return v and g, if the node is a weight norm with one norm for each row."""
    if meta(weight).operation != "_weight_norm" or weight.args[2:] != (0,):
        return None
    v, g = map(example, weight.args[:2])
    return weight.args[:2] if g.shape == (v.shape[0], *[1] * (len(v.shape) - 1)) else None


class _Fusion(Rewriter):
    def __init__(self, traced: Graph, found: Recognised, resizes: dict[Node, Pattern], backend: str) -> None:
        super().__init__(traced)
        self.resizes = resizes
        self.found, self.patterns, self.users, self.backend = found, found.patterns, found.users, backend
        self.differentiable, self.layer = differentiable_nodes(traced), ""
        self.slots, self.outputs = self.graph.input("slots"), nodes_in(traced.outputs)
        self.position = {node: index for index, node in enumerate(found.nodes)}
        self.conversions: dict[tuple[Any, ...], Node] = {}
        self.weights: dict[Node, Node] = {}  # the prepared weight of each convolution
        self.scaled: set[Node] = set()  # the convolutions that take Scaled operands
        self.exported: dict[Node, Node] = {}
        self.spectral_batches: list[Node] = []
        self.singular_vectors: dict[tuple[Node, Node], tuple[int, int]] = {}  # for u and v, the job that updates them

    def _emit(self, target: Any, *args: Any, **known: Any) -> Node:
        return self.call(target, *args, layer=self.layer, **known)

    def _launch(self, operation: str, target: Any, *args: Any, **known: Any) -> Node:
        return self._emit(target, *args, self.backend, operation=operation, is_kernel=True, **known)

    # Weights

    def _emit_spectral_norms(self, nodes: list[Node]) -> None:
        batches = defaultdict(list)
        for node in sorted(nodes, key=lambda node: node.args[3]):  # a layer's last call has the most iterations
            batches[node.args[3:]].append(node)
        for settings, batch in batches.items():
            jobs = self._launch(
                "spectral norm", weight_norm.spectral_norms, [node.args[:3] for node in batch], *settings
            )
            for index, node in enumerate(batch):
                known = {"example": example(node), "stops_gradient": meta(node).stops_gradient}
                self.values[node] = self._emit(ops.normalised, jobs, index, **known)
                self.singular_vectors |= {node.args[1:3]: (len(self.spectral_batches), index)} if settings[0] else {}
            self.spectral_batches.append(jobs)

    def _emit_static(self, nodes: list[Node]) -> None:
        """Add what depends only on weights. A layer that is called twice computes its weight norm once."""
        spectral, norms = [node for node in nodes if node.target is spectral_norm], dict[object, Node]()
        first = [node for node in ancestors(nodes, spectral, lambda node: node.all_input_nodes) if node not in spectral]
        for node in first:
            self.copy(node)
        self._emit_spectral_norms(spectral)
        for node in [each for each in nodes if each not in self.values]:
            key = (node.args, meta(node).stops_gradient) if meta(node).operation == "_weight_norm" else node
            self.values[node] = norms[key] = norms.get(key) or self.copy(node)

    def _emit_weights(self) -> None:
        layers = defaultdict[tuple[Any, ...], list[Node]](list)
        for node, (kind, _, settings) in self.patterns.items():
            if kind == "conv":
                layers[self.translate(settings[0].weight), settings[0].dtype, settings[0].layer.groups].append(node)
        jobs = []
        for (weight, dtype, groups), nodes in layers.items():
            (shape, stored, device, _), calls = example(weight), [self.patterns[node].settings[0] for node in nodes]
            is_triton = self.backend == "triton"
            is_tf32 = is_triton and dtype == stored == torch.float32
            is_exact = is_tf32 and tiling.needs_float32(shape, max(each.multiply_adds for each in calls))
            is_scaled = is_tf32 and not is_exact and all(tiling.suits_scaling(shape, x.layer, device) for x in calls)
            self.scaled.update(nodes * is_scaled)
            ours = [x for x in calls if is_scaled or tiling.owns_product(shape, x.layer, device, dtype, is_exact)]
            flips = is_triton and any(each.layer.transposed or each.x in self.differentiable for each in ours)
            v, g = _weight_norm_of(weight) or (weight, None)
            jobs.append(Preparation(v, g, dtype, groups, is_scaled, flips, is_exact))
        if jobs:
            prepared = self._launch("weight preparation", weight_norm.prepare, jobs)
            for index, ((weight, dtype, _), nodes) in enumerate(layers.items()):
                known = {
                    "example": example(weight)._replace(dtype=dtype),
                    "stops_gradient": meta(weight).stops_gradient,
                }
                self.weights |= dict.fromkeys(nodes, self._emit(operator.getitem, prepared, index, **known))

    # Layouts

    def _converted(self, target: Any, value: Node, *settings: Any, **known: Any) -> Node:
        if (key := (target, value, *settings)) not in self.conversions:
            name = "to channels-last" if target is ops.as_image else "to PyTorch's layout"
            self.conversions[key] = self._emit(*key, self.backend, operation=name, **known)
        return self.conversions[key]

    def _image(self, node: Node, dtype: torch.dtype, swapped: bool) -> Node:
        value, wanted = self.translate(node), example(node)._replace(dtype=dtype, transposed=swapped)
        if is_image(value) and example(value) == wanted:
            return value
        return self._converted(ops.as_image, value, form_of(wanted), example=wanted, signal_dtype=dtype)

    def _scaled(self, image: Node) -> Node:
        if (key := (training.scale, image)) not in self.conversions:
            self.conversions[key] = self._launch(SCALING, *key, peaks_of(image, self._emit))
        return self.conversions[key]

    def _stock(self, node: Node, any_layout: bool = False) -> Node:
        value, found = self.translate(node), example(node)
        if not is_image(value) or (any_layout and example(value).dtype == found.dtype):
            return value
        return self._converted(ops.as_stock, value, found.dtype, found.transposed, example=found)

    def _size(self, node: Node, axis: int) -> Node:
        """Return a size of a pattern's result, which may vanish into an epilogue."""
        if node in self.values:
            return self._emit(Tensor.size, node, axis, example=example(node).shape[axis])
        kind, signals, settings = self.patterns[node]
        if kind != "conv":
            return self._size(signals[0], axis)
        shape, conv = self._emit(Tensor.size, signals[0]), settings[0]
        return self._emit(
            ops.output_size, shape, conv.layer, example(conv.weight).shape, axis, example=conv.shape[axis]
        )

    # Chains

    def _could_add(self, node: Node) -> bool:
        return node in self.patterns and self.patterns[node].kind in ("conv", "sum") and len(self.users[node]) == 1

    def _follows(self, chain: list[Node], user: Node | None) -> bool:
        """Return whether the user of a chain's last node fits into its epilogue."""
        last, kinds = chain[-1], [self.patterns[node].kind for node in chain]
        if user not in self.patterns or (kind := self.patterns[user].kind) == "conv" or kind not in _STAGES:
            return False
        if _STAGES[kind] < _STAGES[kinds[-1]] + (kind != "sum") or self.users[last].count(user) > 1:
            return False
        if (user in self.differentiable) != (last in self.differentiable):
            return False
        dtype, is_activation = example(chain[0]).dtype, _STAGES[kind] == _STAGES["activation"]
        if kind == "sum":  # the later of the two chains takes the sum, as the other is ready by then
            later = max(self.patterns[user].signals, key=lambda each: self.position.get(each, -1))
            if kinds.count("sum") == 2 or (later is not last and self._could_add(later)):
                return False
        return (is_activation or len(self.users[last]) == 1) and self.found.has_type(user, dtype)

    def _chain_from(self, head: Node, claimed: set[Node]) -> list[Node]:
        chain = [head]
        while (user := next(iter(self.users[chain[-1]]), None)) not in claimed and self._follows(chain, user):
            chain.append(user)
        return chain

    def _epilogue(self, chain: list[Node], source: Node, dtype: torch.dtype, swapped: bool) -> Epilogue:
        epilogue = Epilogue()
        for previous, node in zip([source, *chain], chain, strict=False):
            kind, signals, settings = self.patterns[node]
            if kind == "conv":
                epilogue = Epilogue(settings[0].bias)
            elif kind == "sum":
                other = self._image(signals[signals[0] is previous], dtype, swapped)
                epilogue = epilogue._replace(second=other) if epilogue.first else epilogue._replace(first=other)
            elif kind == "scale":
                epilogue = epilogue._replace(factor=settings[0])
            elif kind == "snake":
                (alpha, beta), variant = settings
                epilogue = epilogue._replace(activation=Activation(0.0, alpha, beta, variant.log_scale))
            else:
                epilogue = epilogue._replace(activation=Activation(settings[1]))
        # Others may read the activation's input, and so does Snake's derivative.
        is_read = len(self.users[previous]) > 1 or (kind == "snake" and node in self.differentiable)
        return epilogue._replace(keep_input=len(chain) > 1 and is_read)

    def _name(self, node: Node) -> str:
        kind, _, settings = self.patterns[node]
        return _NAMES.get(settings[0] if kind == "activation" else kind, kind)

    def _emit_chain(self, chain: list[Node]) -> None:
        """Add the one kernel that computes the chain."""
        head, last, dtype = chain[0], chain[-1], example(chain[0]).dtype
        kind, (source, *_), settings = self.patterns[head]
        conv: Convolution | None = settings[0] if kind == "conv" else None
        value, self.layer = self.translate(source), meta(head).layer
        swapped = is_swapped(example(conv.weight).shape) if conv else is_image(value) and example(value).transposed
        x = self._image(source, dtype, swapped := swapped and self.backend == "triton")
        x = self._scaled(x) if head in self.scaled else x
        operands = (ops.convolve, x, self.weights[head], conv.layer) if conv else (ops.pointwise, x)
        epilogue, name = self._epilogue(chain, source, dtype, swapped), " + ".join(map(self._name, chain))
        # If only the result's size is read, the kernel still runs, since that size holds only if its checks pass.
        known = {"stops_gradient": last not in self.differentiable, "required": not self.users[last]}
        call = self._launch(name, *operands, epilogue, **known)
        image = {"example": example(last)._replace(dtype=dtype, transposed=swapped), "signal_dtype": dtype}
        for at, node in enumerate(chain[::-1][: 1 + epilogue.keep_input]):
            self._define(node, self._emit(operator.getitem, call, at, **image))

    def _define(self, node: Node, value: Node) -> None:
        self.values[node] = value
        if node in self.outputs and is_image(value) and not example(node).transposed:
            operands = value, example(node).dtype, self.slots, len(self.exported)
            self.exported[node] = self._launch("to PyTorch's layout", ops.export, *operands, example=example(node))

    def _emit_alone(self, node: Node) -> None:
        kind, (source,), settings = self.patterns[node]
        if kind == "identity":
            value = self.translate(source)
            return self._define(node, value if is_image(value) else self._image(source, example(source).dtype, False))
        dtype = torch.promote_types(example(source).dtype, example(node).dtype)
        known = {"example": example(node)._replace(dtype=dtype, transposed=False), "signal_dtype": dtype}
        operands = ops.alias_free_snake, self._image(source, dtype, False), *settings
        return self._define(node, self._launch("alias-free Snake", *operands, **known))

    def _emit_pytorchs(self, node: Node) -> None:
        any_layout, name = meta(node).any_layout, meta(node).operation
        operands = {each: self._stock(each, any_layout) for each in node.all_input_nodes if each in self.patterns}
        new = self.copy(node, replaced=operands)
        if any_layout and name == "view":
            new.target = Tensor.reshape
        elif any_layout and (resize := self.resizes.get(node)):
            new.target = ops.pad if resize.kind == "pad" else ops.crop
            new.args, new.kwargs = (new.args[0], *self.translate(resize.settings)), {}
        if node.target is ops.snake and self.differentiable.isdisjoint(filters := node.args[2][2:]):
            meta(new).is_kernel, meta(new).operation = True, "alias-free Snake" if filters else "Snake"

    def run(self, traced: Graph) -> Graph:
        self._emit_static([node for node in self.found.nodes if meta(node).static])
        self._emit_weights()
        chains: dict[Node, list[Node]] = {}  # by their last node, where all their operands are ready
        claimed: set[Node] = set()
        for node in [each for each in self.found.nodes if not meta(each).static]:
            self.layer, pattern = meta(node).layer, self.patterns.get(node)
            if self.found.reads_size(node):
                self.values[node] = self._size(*node.args) if node.target is Tensor.size else example(node)
            elif pattern is None:
                self._emit_pytorchs(node)
            elif pattern.kind not in _STAGES:
                self._emit_alone(node)
            elif node not in claimed:
                claimed.update(chain := self._chain_from(node, claimed))
                chains[chain[-1]] = chain
            if node in chains:
                self._emit_chain(chains[node])
        outputs = [
            (self.exported.get(each) or self._stock(each)) if each in self.patterns else each for each in traced.outputs
        ]
        if vectors := [(*pair, *job) for pair, job in self.singular_vectors.items()]:
            self._emit(
                ops.store_singular_vectors,
                self.spectral_batches,
                vectors,
                operation="spectral norm",
                is_kernel=True,
                required=True,
                stops_gradient=True,
            )
        return self.finish(outputs)


def fuse(traced: Graph, device: torch.device, backend: str) -> Graph:
    """Return the forward graph. After the call's tensors it takes the `slots` of `ops.export`."""
    found = recognise(traced, matcher := TrainingMatcher(traced, device, has_snake=backend == "triton"))
    if backend == "triton":
        mark_any_layout(found, matcher.resizes)
    graph = _Fusion(traced, found, matcher.resizes, backend).run(traced)
    graph.assemble, graph.modules = traced.assemble, traced.modules
    traced.eliminate_dead_code()  # remove the nodes that `recognise` added
    return graph
