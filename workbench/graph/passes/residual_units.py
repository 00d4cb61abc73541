"""The residual-unit pass: runs a convolution, its activation and the 1 × 1 convolution after it as one kernel.

A vocoder's last stages have few channels and many samples, so they are bound by memory. Where the channels fit in one
tile, the signal between the two convolutions is then never stored.
"""

import torch

from ...kernels.conv import tiling
from ...kernels.conv.op import Epilogue, Hidden
from ...kernels.conv.weights import Geometry
from .. import ops
from ..ir import Graph, Node, example, expect, is_node, meta, nodes_in

_ALWAYS_COMPILED = (None, "snake", "relu", "leaky_relu")  # a kernel has at most one other activation


def _can_join(first: Node, second: Node, device: torch.device) -> bool:
    if first.target is not ops.convolve or list(first.users) != [second] or first in nodes_in(second.args[1:]):
        return False
    (_, packing, _, inner), (_, _, window, outer) = first.args[:4], second.args[:4]
    padding = [example(each) if is_node(each) else each for each in (window.left, window.right)]
    if (window.geometry, window.width, padding, window.crop) != (Geometry(), 1, [0, 0], None):
        return False
    kept = {name: getattr(inner, name) for name in ("bias", "alpha", "gain", "activation", "slope")}
    _, shape, geometry, dtype, _, is_linear = packing.args
    _, (outputs, _, _), _, second_dtype, _, second_is_linear = second.args[1].args
    if inner != Epilogue(**kept) or dtype != second_dtype or is_linear or second_is_linear:
        return False
    costly = {inner.activation, outer.activation}.difference(_ALWAYS_COMPILED)
    return len(costly) < 2 and tiling.fits_unit(shape, geometry, outputs, device, dtype)


def fuse_residual_units(graph: Graph, device: torch.device) -> None:
    """Change a fused graph in place."""
    for second in graph.calls:
        if second.target is ops.convolve and _can_join(first := second.args[0], second, device):
            _, weight, window, epilogue, *settings = second.args
            with graph.fx.inserting_before(second):
                for padding in nodes_in(window):
                    graph.call(expect, padding, 0, required=True, static=False)
            second.args = *first.args[:3], epilogue._replace(hidden=Hidden(first.args[3], weight)), *settings
            meta(second).layer = meta(first).layer
            graph.fx.erase_node(first)
