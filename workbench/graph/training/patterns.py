"""Recognises what the training kernels compute, and finds the nodes that gradients flow through."""

import math
from numbers import Integral
from typing import Any, NamedTuple

import torch

from ... import runtime
from ...kernels.training.layer import Layer
from ..ir import Graph, Node, example, meta, nodes_in
from ..passes.outlining import SIZE_READERS
from ..passes.patterns import Matcher, Pattern
from ..program import value_of_constant
from ..tracing.functions import CONVOLUTION_ARGUMENTS, CONVOLUTION_DEFAULTS, arguments

_ARGUMENTS = CONVOLUTION_ARGUMENTS | {name.replace("1d", "2d"): names for name, names in CONVOLUTION_ARGUMENTS.items()}
_SETTINGS = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}  # and the least value of each


class Convolution(NamedTuple):
    x: Node
    weight: Node
    bias: Node | None
    layer: Layer
    shape: tuple[int, ...]  # the result's shape when it was traced
    dtype: torch.dtype

    @property
    def multiply_adds(self) -> int:
        pixels = example(self.x).shape if self.layer.transposed else self.shape
        return math.prod(pixels) * math.prod(example(self.weight).shape[1:])


def _layer(given: dict[str, Any], taps: tuple[int, ...], transposed: bool) -> Layer | None:
    """Return a call's settings, if they are valid constants and it pads both sides alike."""

    def for_each_axis(value: Any) -> tuple[Any, ...]:
        values = tuple(value) if isinstance(value, tuple | list) else (value,)
        return values * len(taps) if len(values) == 1 else values

    found = {key: for_each_axis(given[key]) for key in _SETTINGS}
    if given["padding"] in ("valid", "same") and (given["padding"] == "valid" or set(found["stride"]) == {1}):
        spans = [d * (k - 1) * (given["padding"] == "same") for d, k in zip(found["dilation"], taps, strict=False)]
        found["padding"] = tuple(span // 2 if not span % 2 else None for span in spans)
    for key, values in found.items():
        if len(values) != len(taps) or not all(isinstance(x, Integral) and int(x) >= _SETTINGS[key] for x in values):
            return None
    stride, padding, dilation, extra = (tuple(map(int, values)) for values in found.values())
    fits = all(more < step for more, step in zip(extra, stride, strict=True)) and isinstance(given["groups"], Integral)
    return Layer(stride, padding, dilation, transposed, extra, int(given["groups"])) if fits else None


def convolution(name: str, args: Any, kwargs: Any, device: torch.device) -> Convolution | None:
    """Describe a call if it is a valid, batched convolution whose weight and bias do not depend on the input."""
    if name not in _ARGUMENTS:
        return None
    given = arguments(args, kwargs, _ARGUMENTS[name], **CONVOLUTION_DEFAULTS)
    x, weight, bias = tensors = [given.pop(key) for key in ("input", "weight", "bias")]
    examples, ndim = [example(each) for each in tensors if each], 4 if "2d" in name else 3
    dtypes, autocast = {each.dtype for each in examples}, torch.is_autocast_enabled(device.type)
    if meta(x).static or not all(meta(each).static for each in tensors[1:] if each) or nodes_in(given):
        return None
    if not dtypes <= {*runtime.KERNEL_TYPES} or (len(dtypes) > 1 and not autocast):
        return None
    inputs, taps = examples[0].shape, examples[1].shape
    if any(each.device != device for each in examples) or not len(inputs) == len(taps) == ndim:
        return None
    if not (layer := _layer(given, taps[2:], "transpose" in name)) or layer.groups < 1 or taps[0] % layer.groups:
        return None
    shape, channels = layer.output_shape(inputs, taps), taps[0] if layer.transposed else taps[1] * layer.groups
    if channels != inputs[1] or min(*shape, *inputs, *taps) < 1 or (bias and example(bias).shape != shape[1:2]):
        return None
    dtype = torch.get_autocast_dtype(device.type) if autocast else example(x).dtype
    return Convolution(x, weight, bias, layer, shape, dtype)


def differentiable_nodes(graph: Graph) -> set[Node]:
    """Return the nodes whose values need gradients. That includes those that return several tensors."""
    found = set()
    for node in graph.fx.nodes:
        is_source = bool(example(node)) and (
            node.op == "placeholder" or (node.op == "get_attr" and value_of_constant(graph, node).requires_grad)
        )
        follows = node.target not in SIZE_READERS and any(each in found for each in node.all_input_nodes)
        if (is_source or follows) and not meta(node).stops_gradient:
            found.add(node)
    return found


class TrainingMatcher(Matcher):
    """Matches images of one or two dimensions. `has_snake` says whether the back end fuses Snake."""

    DIMENSIONS = (3, 4)

    def __init__(self, graph: Graph, device: torch.device, has_snake: bool) -> None:
        super().__init__(graph, device)
        self._has_snake, self._differentiable = has_snake, differentiable_nodes(graph)
        self.resizes: dict[Node, Pattern] = {}  # the paddings and crops of signals [B, C, T], which stay PyTorch's

    def _is_fused(self, kind: str, settings: tuple[Any, ...]) -> bool:
        if kind in ("snake", "alias_free"):
            return self._has_snake and self._differentiable.isdisjoint(settings[0][2:])  # its filters are constants
        if kind == "activation":
            return settings[0] in ("relu", "leaky_relu") and settings[1] >= 0
        return kind in ("sum", "identity") or (kind == "scale" and isinstance(settings[0], float))

    def match(self, node: Node) -> Pattern | None:
        if found := convolution(meta(node).operation, node.args, node.kwargs, self.device):
            return Pattern("conv", (found.x,), (found,))
        cuts_gradient = meta(node).stops_gradient and not self._differentiable.isdisjoint(node.all_input_nodes)
        # A clone may keep the user's later write away from what the backward pass reads.
        pattern = None if cuts_gradient or meta(node).operation == "clone" else super().match(node)
        if pattern and pattern.kind in ("pad", "crop") and len(example(node).shape) == 3:
            self.resizes[node] = pattern
        return pattern if pattern and self._is_fused(pattern.kind, pattern.settings) else None
