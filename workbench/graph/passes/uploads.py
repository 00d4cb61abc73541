"""The upload pass: keeps the host from waiting for the GPU when a model copies a tensor from the CPU to it."""

import torch
from torch import Tensor

from ..ir import Example, Graph, Node, example, meta

_FILLED = ("zeros", "ones", "full")


def _upload(x: Tensor, like: Example) -> Tensor:
    """The driver stages ordinary memory before it returns, so x may be freed at once. Pinned memory is read later."""
    return x.to(like.device, like.dtype, non_blocking=not x.is_pinned())


def _without_waiting(graph: Graph, node: Node) -> Node:
    source, like = node.args[0], example(node)
    known = {"layer": meta(node).layer, "example": like, "static": False}
    if meta(source).operation in _FILLED and example(source).dtype == like.dtype:  # it can be filled on the GPU
        filled = graph.call(source.target, *source.args, operation=meta(source).operation, **known)
        filled.kwargs = {**source.kwargs, "device": like.device}
        return filled
    return graph.call(_upload, source, like, operation=meta(node).operation, needs_host=True, **known)


def upload_without_waiting(graph: Graph, device: torch.device) -> None:
    """Change a traced graph in place."""
    for node in graph.calls:
        info = meta(node)
        is_move = info.operation in ("to", "cuda") and not info.static and "memory_format" not in node.kwargs
        if is_move and example(node.args[0]).device.type == "cpu" != device.type and info.example.device == device:
            with graph.fx.inserting_before(node):
                node.replace_all_uses_with(_without_waiting(graph, node))
