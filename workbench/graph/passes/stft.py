"""The STFT pass: splits `torch.stft` and `torch.istft` into parts that a CUDA graph can hold, and a bucket can pad."""

import torch
from torch import Tensor

from .. import ops
from ..ir import Graph, GuardFailure, Node, example, meta, nodes_in
from ..tracing.functions import arguments

_STFT = ("input", "n_fft", "hop_length", "win_length", "window", "center", "pad_mode", "normalized", "onesided")
_ISTFT = ("input", "n_fft", "hop_length", "win_length", "window", "center", "normalized", "onesided", "length")
_MIN_ENVELOPE = 1e-11  # `torch.istft` refuses a window whose overlapping squares sum to less


def _stft(graph: Graph, node: Node) -> Node | None:
    """Pad the signal as `center=True` would, but with `ops.pad`, which can find its true end."""
    given = arguments(node.args, node.kwargs, _STFT, center=True, pad_mode="reflect")
    x, n_fft, layer = given.pop("input"), given["n_fft"], meta(node).layer
    is_plain = given.keys() <= {*_STFT, "return_complex", "align_to_window"} and given["pad_mode"] == "reflect"
    if not is_plain or given["center"] is not True or type(n_fft) is not int or len(example(x).shape) != 2:
        return None
    (batch, length), half = example(x).shape, n_fft // 2
    signal = graph.call(Tensor.unsqueeze, x, 1, layer=layer, example=example(x)._replace(shape=(batch, 1, length)))
    like = example(x)._replace(shape=(batch, 1, length + 2 * half))
    padded = graph.call(
        Tensor.squeeze,
        graph.call(ops.pad, signal, half, half, "reflect", layer=layer, example=like),
        1,
        layer=layer,
        example=like._replace(shape=like.shape[::2]),
    )
    spectrum = graph.call(torch.stft, padded, operation="stft", layer=layer, example=example(node))
    spectrum.kwargs = given | {"center": False}
    return spectrum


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
    spectrum, n_fft, hop, _, window = map(given.__getitem__, _ISTFT[:5])
    if nodes_in([given[key] for key in given.keys() - {"input", "window"}]) or not (window and meta(window).static):
        return None
    shape, hop, known = example(spectrum).shape, hop or n_fft // 4, {"layer": meta(node).layer, "operation": "istft"}
    is_plain = given["center"] and given["length"] is None and not given["return_complex"] and n_fft <= 32 * hop
    if not is_plain or len(shape) != 3 or shape[1] != n_fft // 2 + 1 or example(window).dtype != example(node).dtype:
        return None
    window = graph.call(_checked_window, window, n_fft, hop, example=example(window)._replace(shape=(n_fft,)))
    like = example(node)._replace(shape=(shape[0], n_fft, shape[2]), transposed=True)
    frames = graph.call(
        _frames, spectrum, window, "ortho" if given["normalized"] else "backward", example=like, **known
    )
    return graph.call(ops.overlap_add, frames, window, hop, example=example(node), **known)


def split_stfts(graph: Graph) -> None:
    """Change a traced graph in place."""
    for node in graph.calls:
        if (split := {"stft": _stft, "istft": _istft}.get(meta(node).operation)) and not meta(node).static:
            with graph.fx.inserting_before(node):
                if new := split(graph, node):
                    node.replace_all_uses_with(new)
