"""Estimates whether a fused graph would be slower than the model's own code, by counting passes over memory.

Our kernels work on channels-last signals. An operation that needs PyTorch's layout, such as a group norm, has its
signal transposed before it and back after it. Where that happens around most convolutions, it costs more than fusion
saves. The products themselves take about as long either way.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from .. import ops
from ..ir import Graph, Node, Subgraph, elements_of, example, meta
from ..program import value_of_constant
from ..tracing.functions import RECURRENT
from .patterns import Recognised

# Costs are in units of the time to read and write one element, as a pointwise operation does.
_TRANSPOSE = {"cuda": 3, "cpu": 4}  # on an H100, 4 leaves out UnivNet, which gains, and 2 takes wav2vec2, which loses
_CLIP = 40_000  # the cost per clip of a convolution on a CPU, where Python launches each clip separately
_SAVED = {"snake": 5, "alias_free": 20, "norm": 2, "identity": 0, "crop": 0, "elementwise": 0}  # per element; default 1
# If all signals have fewer elements, a GPU is launch-bound, which a CUDA graph fixes, and a CPU works in its cache.
_SMALL = {"cuda": 1 << 21, "cpu": 1 << 18}


class Cost(NamedTuple):
    """Holds the estimate. Its first two fields are per input element, so that one estimate serves every length."""

    excess: float  # the fused graph's time minus the time of the model's own code
    largest: float  # the elements of the largest signal
    convolutions: int
    transposes: int
    is_recurrent: bool

    def is_slower(self, inputs: Sequence[Tensor], device_type: str, is_part: bool) -> bool:
        """Return whether to leave these inputs to PyTorch. `is_part` says that the model has other layers too.

        On a GPU, each call of such a part waits for the checksum of its weights, so the host cannot run ahead of the
        GPU. The launches saved make up for that only with a recurrent layer, which makes hundreds of them.
        """
        size = sum(map(Tensor.numel, inputs))
        if self.largest * size < _SMALL[device_type]:
            exempt = self.is_recurrent if device_type == "cuda" else self.transposes <= 2  # 2: its input and output
            return is_part and self.excess > 0 and not exempt
        more_clips = len(inputs[0]) - 1 if device_type == "cpu" and inputs[0].ndim == 3 else 0
        return self.excess * size + more_clips * self.convolutions * _CLIP > 0


def is_recurrent(graph: Graph | Subgraph, node: Node) -> bool:
    layers = value_of_constant(graph, node.args[0]).modules() if node.target is ops.call_submodule else ()
    return meta(node).operation in RECURRENT or any(isinstance(layer, nn.RNNBase) for layer in layers)


def estimate(traced: Graph, found: Recognised, device_type: str) -> Cost:
    """Return the cost of fusing these patterns in a traced graph."""
    patterns = found.patterns
    channels_last = {*patterns, *[node for node in found.nodes if meta(node).any_layout]}
    crossing = {signal for each in patterns.values() for signal in each.signals} - channels_last
    crossing |= {node for node in patterns if not channels_last.issuperset(found.users[node])}
    transposed = [node for node in crossing if not example(node).transposed and min(example(node).shape[1:]) > 1]
    excess = _TRANSPOSE[device_type] * sum(map(elements_of, transposed))
    for node, pattern in patterns.items():
        kind = pattern.settings[0] if pattern.kind == "activation" else pattern.kind
        excess -= _SAVED.get(kind, 1) * elements_of(node)
        if kind == "conv":  # PyTorch's libraries reorder the input and the output
            excess -= elements_of(pattern.signals[0])
    size, largest = (
        max(sum(map(elements_of, traced.inputs)), 1),
        max(map(elements_of, [*patterns, *crossing]), default=0),
    )
    convolutions = sum(pattern.kind == "conv" for pattern in patterns.values())
    has_recurrence = any(is_recurrent(traced, node) for node in traced.calls)
    return Cost(excess / size, largest / size, convolutions, len(transposed), has_recurrence)
