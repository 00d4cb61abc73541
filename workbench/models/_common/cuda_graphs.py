"""Runs a function from a CUDA graph, which costs one launch however many kernels it holds."""

import contextlib
import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ... import runtime

capturing = threading.RLock()  # PyTorch allows one capture at a time, and no random draw on the GPU during one


def switches() -> tuple[object, ...]:
    """The global settings that choose kernels, which a graph would freeze."""
    flags = torch.backends.cuda
    precision = getattr(flags.matmul, "fp32_precision", None) or flags.matmul.allow_tf32
    attention = flags.flash_sdp_enabled(), flags.mem_efficient_sdp_enabled(), flags.cudnn_sdp_enabled()
    cudnn: Any = torch.backends.cudnn
    convolutions = cudnn.conv.fp32_precision if hasattr(cudnn, "conv") else cudnn.allow_tf32
    return (
        precision,
        attention,
        convolutions,
        cudnn.benchmark,
        cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
    )


@dataclass
class _Place:
    """A stream to capture on, and a pool of memory for what is captured. Both last as long as the process.

    A graph holds the address of cuBLAS's workspace for its stream, and torch.compile frees all workspaces at will. So
    nothing else runs on this stream, and its workspace comes from a pool that keeps whatever is freed into it.
    """

    stream: "torch.cuda.Stream"
    first: "torch.cuda.CUDAGraph | None" = None  # it keeps the pool alive


_vacant: defaultdict[torch.device, list[_Place]] = defaultdict(list)


class Recorder:
    """Its graphs share memory. They must not run at once, and each may overwrite another's result."""

    def __init__(self, device: torch.device, *, lasting: bool = True) -> None:
        """Graphs that use no cuBLAS need no `lasting` pool, and give their memory back when they go."""
        with capturing:  # streams are dealt from a pool, and hardly anyone asks for those of a high priority
            reuse = lasting and _vacant[device]
            self._place = _vacant[device].pop() if reuse else _Place(torch.cuda.Stream(device, -1))
        if lasting:
            weakref.finalize(self, _vacant[device].append, self._place)

    def record(self, function: Callable[[], Any]) -> "tuple[torch.cuda.CUDAGraph, Any]":
        graph, place = torch.cuda.CUDAGraph(), self._place
        with capturing, torch.cuda.stream(place.stream), contextlib.ExitStack() as after:
            if gc.isenabled():  # collecting another graph would spoil this one
                gc.disable()
                after.callback(gc.enable)
            graph.capture_begin(place.first.pool() if place.first else None, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
                place.first = place.first or graph
        return graph, result


def recorder_for(device: torch.device) -> Recorder | None:
    if runtime.under_zluda(device):
        runtime.say_once("running without CUDA graphs: they are untried under ZLUDA")
    elif device.type == "cuda":
        return Recorder(device)
    return None


class Replay:
    """The first call runs the function, and then records it. Later calls replay that, and give the same tensors.

    The function must read and write only tensors that stay where they are. It is not kept, so nothing is kept alive.
    """

    def __init__(self, recorder: Recorder | None) -> None:
        """With None, the function is called every time."""
        self._recorder = recorder
        self._graph: torch.cuda.CUDAGraph | None = None
        self._result: Any = None

    def __call__(self, function: Callable[[], Any]) -> Any:
        if self._graph is not None:
            self._graph.replay()
            return self._result
        result = function()  # which also compiles
        if self._recorder is not None:
            try:
                self._graph, self._result = self._recorder.record(function)
            except RuntimeError as error:
                self._recorder = None
                runtime.say_once(f"running without a CUDA graph, as the capture failed: {runtime.describe(error)}")
        return result
