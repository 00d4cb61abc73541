"""The host-wait pass: rewrites the operations that make the host wait for the GPU, where there is another way.

Such a wait splits a CUDA graph in two, and leaves the GPU idle until the host has caught up.
"""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..ir import Example, Graph, GuardFailure, Node, example, is_node, meta, nodes_in
from ..tracing.functions import arguments

_ISTFT = ("input", "n_fft", "hop_length", "win_length", "window", "center", "normalized", "onesided", "length")
_FILLED = ("zeros", "ones", "full")
_MIN_ENVELOPE = 1e-11  # `torch.istft` refuses a window whose overlapping squares sum to less


def _checked_window(window: Tensor, n_fft: int, hop: int) -> Tensor:
    """Return the window centred in n_fft samples. Raise GuardFailure if `torch.istft` would refuse it at any length.

    From n_fft / hop frames on, more frames only repeat the envelope's middle.
    """
    spare = n_fft - len(window)
    window = torch.nn.functional.pad(window, (spare // 2, spare - spare // 2))
    squares = window.cpu().square().expand(1, n_fft // hop + 2, -1)
    if any(ops.summed_frames(squares[:, :count], hop).min() < _MIN_ENVELOPE for count in range(2, len(squares[0]) + 1)):
        raise GuardFailure
    return window


def _frames(spectrum: Tensor, window: Tensor, norm: str) -> Tensor:
    if spectrum.shape[1] != len(window) // 2 + 1:
        raise GuardFailure
    return (torch.fft.irfft(spectrum.mT, len(window), norm=norm) * window).mT


def _istft(graph: Graph, node: Node) -> Node | None:
    """`torch.istft` reads its envelope back in every call, to check it. That depends only on the window."""
    defaults = {"center": True, "normalized": False, "onesided": None, "length": None, "return_complex": False}
    given = arguments(node.args, node.kwargs, _ISTFT, hop_length=None, win_length=None, window=None, **defaults)
    spectrum, n_fft, hop, _, window = map(given.get, _ISTFT[:5])
    if nodes_in([given[key] for key in given.keys() - {"input", "window"}]) or not (window and meta(window).static):
        return None
    shape, hop, known = example(spectrum).shape, hop or n_fft // 4, {"layer": meta(node).layer, "operation": "istft"}
    is_plain = given["center"] and given["length"] is None and not given["return_complex"] and n_fft <= 32 * hop
    if not is_plain or len(shape) != 3 or shape[1] != n_fft // 2 + 1 or example(window).dtype != example(node).dtype:
        return None
    window = graph.call(_checked_window, window, n_fft, hop, example=example(window)._replace(shape=(n_fft,)))
    like = Example((shape[0], n_fft, shape[2]), *example(node)[1:3], transposed=True)
    frames = graph.call(
        _frames, spectrum, window, "ortho" if given["normalized"] else "backward", example=like, **known
    )
    return graph.call(ops.overlap_add, frames, window, hop, example=example(node), **known)


def _upload(x: Tensor, like: Example) -> Tensor:
    """The driver stages ordinary memory before it returns, so x may be freed at once. Pinned memory is read later."""
    return x.to(like.device, like.dtype, non_blocking=not x.is_pinned())


def _without_waiting(graph: Graph, node: Node, device: torch.device) -> Node | None:
    info = meta(node)
    source: Any = node.args[0] if node.args and is_node(node.args[0]) else None
    if info.operation == "istft":
        return _istft(graph, node)
    if info.operation not in ("to", "cuda") or not source or "memory_format" in node.kwargs:
        return None
    if example(source).device.type != "cpu" or info.example.device != device:
        return None
    known = {"layer": info.layer, "example": info.example, "static": False}
    if meta(source).operation in _FILLED and example(source).dtype == info.example.dtype:
        filled = graph.call(source.target, *source.args, operation=meta(source).operation, **known)
        filled.kwargs = {**source.kwargs, "device": device}
        return filled
    return graph.call(_upload, source, info.example, operation=info.operation, needs_host=True, **known)


def avoid_host_waits(graph: Graph, device: torch.device) -> None:
    """Change a traced graph in place."""
    for node in [each for each in graph.calls if meta(each).needs_host and not meta(each).static]:
        with graph.fx.inserting_before(node):
            if new := _without_waiting(graph, node, device):
                node.replace_all_uses_with(new)
    graph.eliminate_dead_code()
