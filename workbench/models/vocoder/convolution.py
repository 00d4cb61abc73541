"""PyTorch's convolution on channels-last signals [B, C, 1, T], with a workaround for slow dilated kernels.

For a few dilated shapes, cuDNN's heuristics choose a kernel that is some 200 times too slow: in 9.19 on an H100, one
layer of BigVGAN-v2 in bfloat16 takes 47 ms at 704 frames. So each new dilated shape is timed once, and where it is that
slow, we use space-to-batch, which turns it into an undilated convolution.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._common.cuda_graphs import backend_flags
from .graph import Convolution

_SLOW_FLOPS = 5e12  # the slow kernel reaches 0.5e12 FLOP/s, and a good one 100e12 or more
_use_space_to_batch: dict[tuple[object, ...], bool] = {}


def _direct_conv(operation: Convolution, x: Tensor, taps: Tensor) -> Tensor:
    _, _, stride, padding, dilation, transposed, output_padding, groups = operation
    geometry = (1, stride), (0, padding), (1, dilation), transposed, (0, output_padding), groups
    return torch.convolution(x, taps, None, *geometry)


def space_to_batch_conv(operation: Convolution, x: Tensor, taps: Tensor) -> Tensor:
    """Reshape time to [T / dilation, dilation]. The dilated filter is then an ordinary one along the first axis."""
    padding, dilation, length = operation.padding, operation.dilation, x.shape[3] + 2 * operation.padding
    rows = F.pad(x[:, :, 0].mT, (0, 0, padding, padding + -length % dilation)).unflatten(1, (-1, dilation))
    y = F.conv2d(rows.permute(0, 3, 1, 2), taps.mT, groups=operation.groups)
    return y.flatten(2)[:, :, None, : length - dilation * (taps.shape[3] - 1)]


def _seconds(function: Callable[..., Tensor], *arguments: object) -> float:
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    function(*arguments)  # the first call plans
    before.record()
    function(*arguments)
    after.record()
    after.synchronize()
    return before.elapsed_time(after) / 1e3


def _prefers_space_to_batch(operation: Convolution, x: Tensor, taps: Tensor) -> bool:
    if torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return True  # the choice must not depend on a timing
    key = (x.device, x.dtype, x.shape, taps.shape, operation[2:], backend_flags())
    verdict = _use_space_to_batch.get(key)
    if verdict is None and not torch.cuda.is_current_stream_capturing():
        seconds, flops = _seconds(_direct_conv, operation, x, taps), 2 * taps.numel() * len(x) * x.shape[3]
        slow = seconds > max(5e-4, flops / _SLOW_FLOPS)
        verdict = slow and seconds > 4 * _seconds(space_to_batch_conv, operation, x, taps)
        if len(_use_space_to_batch) > 10_000:
            _use_space_to_batch.clear()
        _use_space_to_batch[key] = verdict
    return bool(verdict)


def convolve(operation: Convolution, x: Tensor) -> Tensor:
    """Without the bias. The weight is made channels-last on every call, as we cannot detect writes through `.data`."""
    weight = operation.weight.value().unsqueeze(2)
    # Changing a weight's layout is slow on a CPU, so there we convert the signal instead when it is smaller.
    keep_weight_layout = x.is_cpu and x.numel() < weight.numel() and weight.is_contiguous()
    layout = torch.contiguous_format if keep_weight_layout else torch.channels_last
    x, taps = x.contiguous(memory_format=layout), weight.to(x.dtype, memory_format=layout)
    dilated = x.is_cuda and operation.dilation > 1 and not operation.transposed
    function = space_to_batch_conv if dilated and _prefers_space_to_batch(operation, x, taps) else _direct_conv
    return function(operation, x, taps).contiguous(memory_format=torch.channels_last)
