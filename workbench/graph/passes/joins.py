"""The join pass: runs a convolution and the layer after it as one kernel, where one tile holds all the channels.

In a residual unit, that layer is a 1 × 1 convolution. A vocoder's last stages have few channels and many samples, so
they are bound by memory, and the signal between the two is then never stored. In a ConvNeXt block, it is a layer norm.
"""

import torch

from ...kernels.conv import tiling
from ...kernels.conv.op import MAX_NORM_CHANNELS, Epilogue, Hidden
from ...kernels.conv.weights import Geometry
from .. import ops
from ..ir import Graph, Node, example, expect, meta, nodes_in, traced_value

_ALWAYS_COMPILED = (None, "snake", "relu", "leaky_relu")  # a kernel has at most one other activation


def _has_only(epilogue: Epilogue, *names: str) -> bool:
    return epilogue == Epilogue(**{name: getattr(epilogue, name) for name in names})


def _is_unit(first: Node, second: Node, device: torch.device) -> bool:
    (_, packing, _, inner), (_, _, window, outer) = first.args[:4], second.args[:4]
    padding = [traced_value(each) for each in (window.left, window.right)]
    if (window.geometry, window.width, padding, window.crop) != (Geometry(), 1, [0, 0], None):
        return False
    _, shape, geometry, dtype, _, is_linear = packing.args
    _, (outputs, _, _), _, second_dtype, _, second_is_linear = second.args[1].args
    if (
        not _has_only(inner, "bias", "alpha", "gain", "activation", "slope")
        or dtype != second_dtype
        or is_linear
        or second_is_linear
    ):
        return False
    costly = {inner.activation, outer.activation}.difference(_ALWAYS_COMPILED)
    return len(costly) < 2 and tiling.fits_unit(shape, geometry, outputs, device, dtype)


def _join_unit(graph: Graph, first: Node, second: Node) -> None:
    _, weight, window, epilogue, *settings = second.args
    for padding in nodes_in(window):
        graph.call(expect, padding, 0, required=True, static=False)
    second.args = *first.args[:3], epilogue._replace(hidden=Hidden(first.args[3], weight)), *settings


def _takes_norm(first: Node, norm: Node) -> bool:
    (_, _, window, epilogue), channels = first.args[:4], example(norm).shape[1]
    is_depthwise = window.geometry.groups > 1 and not window.geometry.transposed and channels <= MAX_NORM_CHANNELS
    is_plain = list(norm.args[1]) == [channels] and type(norm.args[4]) is float and _has_only(epilogue, "bias")
    return is_depthwise and is_plain and example(norm).dtype == example(first).dtype


def _join_norm(graph: Graph, first: Node, norm: Node) -> None:
    _, (channels,), *vectors, epsilon = norm.args
    scale, shift = (each and graph.call(ops.channel_vector, each, channels) for each in vectors)
    epilogue = first.args[3]._replace(scale=scale, shift=shift, norm_epsilon=epsilon)
    norm.target, norm.args = ops.convolve, (*first.args[:3], epilogue, *first.args[4:])


def join_layers(graph: Graph, device: torch.device) -> None:
    """Change a fused graph in place."""
    for second in graph.calls:
        first = second.args[0] if second.target in (ops.convolve, ops.layer_norm) else None
        if (
            not first
            or first.target is not ops.convolve
            or list(first.users) != [second]
            or first in nodes_in(second.args[1:])
        ):
            continue
        is_norm = second.target is ops.layer_norm
        if _takes_norm(first, second) if is_norm else _is_unit(first, second, device):
            with graph.fx.inserting_before(second):
                (_join_norm if is_norm else _join_unit)(graph, first, second)
            meta(second).layer, meta(second).operation = meta(first).layer, meta(first).operation
            graph.fx.erase_node(first)
