"""Runs a vocoder's fused steps.

On a GPU, inputs are padded to a few bucket lengths, and the kernels read the true length from device memory. So a new
length rarely needs new cuDNN plans, and a short input usually finds its CUDA graph already captured.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import runtime
from ...kernels._common import cdiv
from ...kernels._common.torch_modes import PLAIN_TENSORS, is_recorded
from ...runtime import Unsupported
from .._common.cuda_graphs import GraphCache, GraphedCall, GraphPool
from .._common.observers import observers
from .fusion_pass import execute, fuse
from .graph import Activation, Convolution, Graph

# Elements in the largest intermediate (2560 frames of BigVGAN-v2). Above this, launch overhead no longer matters.
MAX_GRAPHED_ELEMENTS = 1 << 24
MAX_GRAPHS = 48


def bucket_length(frames: int) -> int:
    """Round up to one of eight lengths per octave, which are at least 16 frames apart.

    >>> [bucket_length(frames) for frames in (1, 17, 256, 257, 2048, 2049)]
    [16, 32, 256, 288, 2048, 2304]
    """
    step = max(16, 1 << (frames - 1).bit_length() >> 4)
    return cdiv(frames, step) * step


class _Buffers(NamedTuple):
    x: Tensor  # [B, C, 1, padded_len], channels-last
    frames: Tensor  # int64 [1]: the true length
    graphed: GraphedCall


def _tensors_of(graph: Graph) -> list[Tensor]:
    tensors: list[Tensor | None] = []
    for node in graph:
        if isinstance(node.operation, Convolution):
            tensors += *node.operation.weight[:2], node.operation.bias
        elif isinstance(node.operation, Activation):
            tensors += node.operation.parameters
    return [tensor for tensor in tensors if tensor is not None]


class Engine:
    """Uses the model's own tensors, not copies. The two flags let the benchmark show what each optimisation gains."""

    def __init__(self, graph: Graph, *, fuse_adds: bool = True, cuda_graphs: bool = True) -> None:
        self.graph, self.steps, self.tensors = graph, fuse(graph, fuse_adds=fuse_adds), _tensors_of(graph)
        has_storage = all(type(tensor) in PLAIN_TENSORS and tensor.data_ptr() for tensor in self.tensors)
        self._devices = {tensor.device for tensor in self.tensors} if has_storage else None
        self._dtypes = {tensor.dtype for tensor in self.tensors}
        self._min_frames = max(1, *(cdiv(1 - node.length.offset, node.length.rate) for node in graph))
        per_frame = max(node.channels * node.length.rate for node in graph)
        self._max_graphed_frames = MAX_GRAPHED_ELEMENTS // per_frame if cuda_graphs else 0
        self.graphs = GraphCache(self.tensors[0].device, MAX_GRAPHS, persistent=False)

    def check_input(self, x: Tensor) -> None:
        if torch.is_grad_enabled() and is_recorded(self.tensors):
            raise Unsupported
        if x.ndim != 3 or x.shape[1] != self.graph[0].channels or x.shape[2] < self._min_frames or not len(x):
            raise Unsupported("its input is not [batch, channels, time], or is too short")
        allowed = {*runtime.KERNEL_TYPES} if torch.is_autocast_enabled(x.device.type) else {x.dtype}
        if self._devices != {x.device} or not self._dtypes <= allowed:
            raise Unsupported("its weights are not ordinary tensors of the input's type and device")

    def __call__(self, x: Tensor) -> Tensor:
        kind, (batch, channels, frames) = x.device.type, x.shape
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        padded_len = bucket_length(frames) if x.is_cuda else frames

        def new_buffers(pool: GraphPool | None) -> _Buffers:
            with torch.inference_mode(False):  # or a later call outside inference mode could not write to them
                padded = x.new_empty((batch, 1, padded_len, channels), dtype=dtype).permute(0, 3, 1, 2)
                return _Buffers(padded, x.new_empty(1, dtype=torch.int64), GraphedCall(pool))

        with torch.cuda.device(x.device if x.is_cuda else -1), torch.autocast(kind, enabled=False):
            pool = None if observers else self.graphs.pool  # in a CUDA graph, a profile could not tell layers apart
            if not pool or batch * padded_len > self._max_graphed_frames or torch.cuda.is_current_stream_capturing():
                return self._run(x, new_buffers(None))
            with self.graphs.exclusive():
                return self._run(x, self.graphs.get((batch, padded_len, dtype), lambda: new_buffers(pool)))

    def _run(self, x: Tensor, buffers: _Buffers) -> Tensor:
        frames, (rate, offset) = x.shape[2], self.graph[-1].length
        buffers.x[:, :, 0, :frames].copy_(x)
        buffers.frames.fill_(frames)
        y = buffers.graphed(lambda: execute(self.steps, buffers.x, buffers.frames))
        return y[:, :, 0, : rate * frames + offset].clone(memory_format=torch.contiguous_format)
