"""Estimates whether a fused graph would be slower than the model's own code, by counting passes over memory.

Our kernels work on channels-last signals. An operation that needs PyTorch's layout, such as a group norm, has its
signal transposed before it and back after it. Where that happens around most convolutions, it costs more than fusion
saves. The products themselves take about as long either way.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .graph import Example, Node
from .patterns import Op

# The unit is the time to read and write one element, as a pointwise operation does.
_TRANSPOSE = 4
_CLIP = 40_000  # on a CPU, Python launches a convolution for each clip of a batch
_SAVED = {"snake": 5, "alias_free": 20, "norm": 2, "identity": 0, "crop": 0, "elementwise": 0}  # or else 1
# With no signal of so many elements, a GPU waits for its launches, which a graph saves; and a CPU stays in its cache.
_SMALL = {"cuda": 1 << 21, "cpu": 1 << 18}


def elements_of(node: Node) -> int:
    return math.prod(node.example.shape) if isinstance(node.example, Example) else 0


def _is_recurrent(node: Node) -> bool:
    called: Any = node.target
    layers = called.args[0].modules() if node.name == "module" else ()
    return node.name in ("lstm", "gru") or any(isinstance(layer, nn.RNNBase) for layer in layers)


class Cost(NamedTuple):
    """For each element of the inputs, so that it serves every length."""

    excess: float = 0  # over the model's own code
    largest: float = 0  # the elements of the largest signal
    convolutions: int = 0
    transposes: int = 0
    is_recurrent: bool = False

    def is_slower(self, inputs: Sequence[Tensor], device_type: str, is_part: bool) -> bool:
        """`is_part` says that the graph is a part of a model whose other layers run in PyTorch.

        On a GPU, each call of such a part waits for the checksum of its weights, and so the host loses its lead. Saving
        launches is worth that only for a recurrent layer, which makes hundreds.
        """
        size = sum(map(Tensor.numel, inputs))
        if self.largest * size < _SMALL[device_type]:
            exempt = self.is_recurrent if device_type == "cuda" else self.transposes <= 2  # its input and its output
            return is_part and self.excess > 0 and not exempt
        more_clips = len(inputs[0]) - 1 if device_type == "cpu" and inputs[0].ndim == 3 else 0
        return self.excess * size + more_clips * self.convolutions * _CLIP > 0


def estimate(inputs: Sequence[Node], ops: Mapping[Node, Op], users: Mapping[Node, Sequence[Node | None]]) -> Cost:
    """`ops` are the operations that run on channels-last signals."""
    crossing = {signal for op in ops.values() for signal in op.signals if signal not in ops}
    crossing |= {node for node in ops if any(user not in ops for user in users[node])}
    transposed = [node for node in crossing if not node.example.transposed and min(node.example.shape[1:]) > 1]
    excess = _TRANSPOSE * sum(map(elements_of, transposed))
    for node, op in ops.items():
        kind = op.settings[0] if op.kind == "activation" else op.kind
        excess -= _SAVED.get(kind, 1) * elements_of(node)
        excess -= elements_of(op.signals[0]) * (kind == "conv")  # PyTorch's libraries reorder the input and the output
    size, convolutions = max(sum(map(elements_of, inputs)), 1), sum(op.kind == "conv" for op in ops.values())
    largest, is_recurrent = max(map(elements_of, [*ops, *crossing]), default=0), any(map(_is_recurrent, users))
    return Cost(excess / size, largest / size, convolutions, len(transposed), is_recurrent)
