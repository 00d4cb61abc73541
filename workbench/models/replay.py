"""Runs a function from a CUDA graph, which costs one launch however many kernels it holds."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import runtime

_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process


def why_no_graph(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"{device.type} has none"
    if "ZLUDA" in torch.cuda.get_device_name(device):
        return "they are untried under ZLUDA"
    return "the caller is capturing one" if torch.cuda.is_current_stream_capturing() else None


def switches() -> tuple[object, ...]:
    """The global settings that choose kernels, which a graph would freeze."""
    flags = torch.backends.cuda
    precision = getattr(flags.matmul, "fp32_precision", None) or flags.matmul.allow_tf32
    attention = flags.flash_sdp_enabled(), flags.mem_efficient_sdp_enabled(), flags.cudnn_sdp_enabled()
    return precision, attention, torch.are_deterministic_algorithms_enabled()


class Replay:
    """The first call runs the function, and then records it. Later calls replay that, and give the same tensors.

    The function must read and write only tensors that stay where they are. It is not kept, so nothing is kept alive.
    """

    def __init__(self, stream: "torch.cuda.Stream | None") -> None:
        """`stream` is a spare one to record on, or None to call the function every time."""
        self._stream = stream
        self._graph: torch.cuda.CUDAGraph | None = None
        self._result: Any = None

    def __call__(self, function: Callable[[], Any]) -> Any:
        if self._graph is not None:
            self._graph.replay()
            return self._result
        if (spare := self._stream) is None:
            return function()
        current = torch.cuda.current_stream(spare.device)
        spare.wait_stream(current)
        try:
            with torch.cuda.stream(spare):
                result = function()  # it compiles, and gives the libraries their workspaces on this stream
                self._record(function)
        finally:
            current.wait_stream(spare)
        if isinstance(result, torch.Tensor):
            result.record_stream(current)
        return result

    def _record(self, function: Callable[[], Any]) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with _capturing:
                graph.capture_begin(capture_error_mode="thread_local")  # other threads may go on using the GPU
                try:
                    result = function()
                except BaseException:
                    with contextlib.suppress(RuntimeError):
                        graph.capture_end()
                    raise
                graph.capture_end()
        except RuntimeError as error:
            self._stream = None
            runtime.say_once(f"running without a CUDA graph, which could not be captured: {runtime.describe(error)}")
        else:
            self._graph, self._result = graph, result


def spare_stream(device: torch.device) -> "torch.cuda.Stream | None":
    """For a Replay. Graphs that share one share cuBLAS's workspace, so they must not run at once."""
    if problem := why_no_graph(device):
        if device.type == "cuda":
            runtime.say_once(f"running without CUDA graphs: {problem}")
        return None
    return torch.cuda.Stream(device)
