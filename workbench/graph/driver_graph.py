"""Captures a CUDA graph in a way that leaves the random number generator alone.

Before torch 2.13, `torch.cuda.CUDAGraph` puts the GPU's global generator into a capture mode, in which a random draw by
any other thread raises an error. So on those versions we call the driver directly. Such a graph cannot hold random ops.
"""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Sequence
from ctypes import byref, c_ulonglong, c_void_p
from typing import Any

import torch

from ..kernels._common import torch_internals

_THREAD_LOCAL = _AUTO_FREE_ON_LAUNCH = _NON_BLOCKING = 1  # the driver's values for a capture, a graph and a stream


@functools.cache
def _function(name: str) -> Any:
    """Return a function of CUDA's driver. HIP has the same functions, under another prefix."""
    try:
        if torch.version.hip:
            return getattr(torch_internals.linked_libraries(), f"hip{name.removesuffix('_v2')}")
        return getattr(ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1"), f"cu{name}")
    except (OSError, AttributeError) as error:
        raise RuntimeError(f"the driver has no {name} ({error})") from error


def _call(name: str, *arguments: object) -> None:
    if code := _function(name)(*arguments):
        raise RuntimeError(f"the driver's {name} failed with error {code}")


class _DriverGraph:
    """Implements the methods of `torch.cuda.CUDAGraph` that we use, by calling the driver."""

    def __init__(self, side_streams: Sequence[Any]) -> None:
        self._side_streams = side_streams

    def pool(self) -> Any:
        return self._pools

    def _stream(self) -> c_void_p:
        return c_void_p(torch_internals.current_stream_handle(self._device))

    def capture_begin(self, pools: Any, capture_error_mode: str) -> None:
        """The allocator routes one stream to a pool, so each stream has its own."""
        self._device, streams = torch.cuda.current_device(), [torch.cuda.current_stream(), *self._side_streams]
        self._pools = pools or [torch.cuda.graph_pool_handle() for _ in streams]
        with contextlib.ExitStack() as routes:
            for stream, pool in zip(streams, self._pools, strict=True):
                with torch.cuda.stream(stream):
                    end, release = torch_internals.allocate_from_pool(self._device, pool)
                routes.callback(end)
                weakref.finalize(self, release).atexit = False
            _call("StreamBeginCapture_v2", self._stream(), _THREAD_LOCAL)
            self._end_allocations = routes.pop_all().close

    def capture_end(self) -> None:
        graph, self._executable = c_void_p(), c_void_p()
        try:
            _call("StreamEndCapture", self._stream(), byref(graph))
        finally:
            self._end_allocations()
        try:
            _call("GraphInstantiateWithFlags", byref(self._executable), graph, c_ulonglong(_AUTO_FREE_ON_LAUNCH))
        finally:
            _call("GraphDestroy", graph)
        weakref.finalize(self, _function("GraphExecDestroy"), self._executable).atexit = False

    def replay(self) -> None:
        _call("GraphLaunch", self._executable, self._stream())


def new_graph(side_streams: Sequence[Any]) -> Any:
    """Return a graph to capture in the current stream, which may fork into `side_streams`."""
    return torch.cuda.CUDAGraph() if torch.__version__ >= "2.13" else _DriverGraph(side_streams)


@functools.cache
def urgent_stream(device: torch.device) -> Any:
    """Return a stream of the highest priority, or None. PyTorch's own are recycled, so one might be in a capture."""
    try:
        with torch.cuda.device(device):
            _call("StreamCreateWithPriority", byref(handle := c_void_p()), _NON_BLOCKING, -100)
    except RuntimeError:
        return None
    return torch.cuda.ExternalStream(handle.value, device)
