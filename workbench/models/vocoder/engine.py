"""Runs a vocoder's schedule.

On a GPU, an input is padded to one of a few lengths, and the kernels read the true one from memory. So a new length
seldom costs new cuDNN plans, and a short one finds its CUDA graph already there.
"""

import operator
import threading
from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ... import runtime
from .._common.cuda_graphs import Recorder, Replay, switches
from .fusion_pass import execute, schedule
from .graph import Activation, Convolution, Graph

SHORT = 1 << 24  # values in the largest signal: 2560 frames of BigVGAN-v2. Beyond it the GPU outlasts the launches
MOST_GRAPHS = 48
_LAYOUT = operator.attrgetter("shape", "dtype")


def room_for(frames: int) -> int:
    """Eight lengths an octave, and at least 16 frames apart.

    >>> [room_for(frames) for frames in (1, 17, 256, 257, 2048, 2049)]
    [16, 32, 256, 288, 2048, 2304]
    """
    step = max(16, 1 << (frames - 1).bit_length() >> 4)
    return -(-frames // step) * step


class _Buffers(NamedTuple):
    x: Tensor
    frames: Tensor
    replay: Replay


def _tensors_of(graph: Graph) -> list[Tensor]:
    tensors: list[Tensor | None] = []
    for node in graph:
        if isinstance(node.operation, Convolution):
            tensors += *node.operation.weight[:2], node.operation.bias
        elif isinstance(node.operation, Activation):
            tensors += node.operation.parameters
    return [tensor for tensor in tensors if tensor is not None]


class Engine:
    """It holds the model's own tensors and no copy of them."""

    def __init__(self, graph: Graph, *, fold: bool = True, replay: bool = True) -> None:
        self.graph, self.steps, self.tensors = graph, schedule(graph, fold=fold), _tensors_of(graph)
        ordinary = all(type(tensor) in (Tensor, nn.Parameter) for tensor in self.tensors)
        self._addresses = list(map(Tensor.data_ptr, self.tensors)) if ordinary else None
        self._layout = self._layout_now()
        self._devices = {tensor.device for tensor in self.tensors} if self._addresses and all(self._addresses) else None
        self._types = {tensor.dtype for tensor in self.tensors}
        self._shortest = max(1, *(-((node.length.offset - 1) // node.length.rate) for node in graph))
        self._short = SHORT // max(node.channels * node.length.rate for node in graph) if replay else 0
        self._lock = threading.Lock()
        self._graphs: OrderedDict[tuple[object, ...], _Buffers] = OrderedDict()
        self._recorder: Recorder | None = None
        self._stream: torch.cuda.Stream | None = None

    def _layout_now(self) -> tuple[object, ...]:
        return list(map(_LAYOUT, self.tensors)), list(map(Tensor.stride, self.tensors))

    def is_in_place(self) -> bool:
        """Whether its tensors still lie where they did, so that it is safe to run."""
        return self._addresses is None or list(map(Tensor.data_ptr, self.tensors)) == self._addresses

    def is_current(self) -> bool:
        return self.is_in_place() and self._layout_now() == self._layout

    def why_not(self, x: Tensor) -> str | None:
        if x.ndim != 3 or x.shape[1] != self.graph[0].channels or x.shape[2] < self._shortest or not len(x):
            return "its input is not [batch, channels, time], or is too short"
        allowed = {*runtime.KERNEL_TYPES} if torch.is_autocast_enabled(x.device.type) else {x.dtype}
        if self._devices != {x.device} or not self._types <= allowed:
            return "its weights are not ordinary tensors of the input's type and device"
        return None

    def __call__(self, x: Tensor) -> Tensor:
        kind, (batch, _, frames) = x.device.type, x.shape
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        room = room_for(frames) if x.is_cuda else frames
        with torch.cuda.device(x.device if x.is_cuda else -1), torch.autocast(kind, enabled=False):
            if not x.is_cuda or batch * room > self._short or torch.cuda.is_current_stream_capturing():
                return self._run(x, self._new_buffers(x, dtype, room, None))
            with self._lock:  # all the graphs share their memory, so they take turns, on the GPU too
                stream, before = torch.cuda.current_stream(), self._stream
                if before is not None and before != stream:
                    stream.wait_stream(before)
                self._stream = stream
                return self._run(x, self._kept_buffers(x, dtype, room))

    def _new_buffers(self, x: Tensor, dtype: torch.dtype, room: int, recorder: Recorder | None) -> _Buffers:
        with torch.inference_mode(False):  # or a later call outside it could not write to them
            padded = torch.empty((len(x), 1, room, x.shape[1]), dtype=dtype, device=x.device).permute(0, 3, 1, 2)
            return _Buffers(padded, torch.empty(1, dtype=torch.int64, device=x.device), Replay(recorder))

    def _kept_buffers(self, x: Tensor, dtype: torch.dtype, room: int) -> _Buffers:
        key = (len(x), room, dtype, switches())
        if key not in self._graphs:
            if len(self._graphs) == MOST_GRAPHS:
                torch.cuda.current_stream().synchronize()  # the oldest may still be running
                self._graphs.popitem(last=False)
            self._recorder = self._recorder or Recorder(x.device, lasting=False)
            self._graphs[key] = self._new_buffers(x, dtype, room, self._recorder)
        self._graphs.move_to_end(key)
        for tensor in self._graphs[key][:2]:  # it may have been allocated on another stream
            tensor.record_stream(torch.cuda.current_stream())
        return self._graphs[key]

    def _run(self, x: Tensor, buffers: _Buffers) -> Tensor:
        frames, (rate, offset) = x.shape[2], self.graph[-1].length
        buffers.x[:, :, 0, :frames].copy_(x)
        buffers.frames.fill_(frames)
        y = buffers.replay(lambda: execute(self.steps, buffers.x, buffers.frames))
        return y[:, :, 0, : rate * frames + offset].clone(memory_format=torch.contiguous_format)
