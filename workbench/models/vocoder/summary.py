"""What a fused graph runs on our kernels and what it leaves to PyTorch, for the printed patch and for `profile`."""

from collections import Counter
from typing import Any, cast

from ...kernels.conv.op import Epilogue
from .graph import Example, Graph, Node
from .steps import KERNELS

_ACTIVATIONS = {"snake": "Snake", "relu": "ReLU", "leaky_relu": "leaky ReLU", "elu": "ELU", "silu": "SiLU"}
_VIEWS = {"view", "reshape", "transpose", "permute", "mT", "squeeze", "unsqueeze", "__getitem__", "chunk", "unbind"}
_MAX_NAMED = 8


def _fused_parts(node: Node) -> list[str]:
    parts = [node.name] * (node.name != "pointwise")
    for epilogue in (each for each in node.args if isinstance(each, Epilogue)):
        parts += ["sum"] * len(epilogue.residuals)
        parts += [_ACTIVATIONS[epilogue.activation]] if epilogue.activation else []
    return parts


def _other_name(node: Node) -> str:
    if node.name == "module":
        return f"{node.layer} ({type(cast(Any, node.target).args[0]).__name__})"
    return "grouped or unbatched convolutions" if node.name in ("conv1d", "conv_transpose1d") else node.name.strip("_")


def _left_to_pytorch(graph: Graph) -> list[Node]:
    """Without views, and without arithmetic on sizes."""
    named = [node for node in graph.nodes if node.name not in ("", *KERNELS, *_VIEWS) and not node.static]
    return [
        node for node in named if node.name == "module" or not isinstance(node.example, Example) or node.example.shape
    ]


def unfused_layers(graph: Graph) -> dict[str, bool]:
    """The layers in which none of our kernels runs, each with whether that goes for its children too."""
    fused = {node.layer for node in graph.nodes if node.name in KERNELS}
    return {node.layer: node.name == "module" for node in _left_to_pytorch(graph) if node.layer not in fused}


def summarise(graph: Graph) -> str:
    fused = Counter(part for node in graph.nodes if node.name in KERNELS for part in _fused_parts(node))
    counts = ", ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in fused.most_common())
    others = sorted(_left_to_pytorch(graph), key=lambda node: node.name != "module")
    names = list(dict.fromkeys(map(_other_name, others)))
    more = f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)
    return f"fused {counts}" + f"; left to PyTorch: {', '.join(names[:_MAX_NAMED])}{more}" * bool(names)
