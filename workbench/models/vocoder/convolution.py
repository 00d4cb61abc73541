"""The library's convolution, on channels-last signals [B, C, 1, T].

For a few dilated shapes, cuDNN's heuristics choose a kernel that is some 200 times too slow: in 9.19 on an H100, one
layer of BigVGAN-v2 in bfloat16 takes 47 ms at 704 frames. So each new dilated shape is timed once, and where it is that
slow, the dilation becomes an axis of an undilated convolution.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._common.cuda_graphs import switches
from .graph import Convolution

_SLOW = 5e12  # operations a second. That kernel makes 0.5e12, and a good one 100e12 or more
_by_phases: dict[tuple[object, ...], bool] = {}


def _as_it_is(operation: Convolution, x: Tensor, taps: Tensor) -> Tensor:
    _, _, stride, padding, dilation, transposed, extra, groups = operation
    return torch.convolution(x, taps, None, (1, stride), (0, padding), (1, dilation), transposed, (0, extra), groups)


def by_phases(operation: Convolution, x: Tensor, taps: Tensor) -> Tensor:
    """With time written in rows of `dilation` samples, the taps meet one column, row after row."""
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


def _prefers_phases(operation: Convolution, x: Tensor, taps: Tensor) -> bool:
    if torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return True  # no result may then depend on a clock
    key = (x.device, x.dtype, x.shape, taps.shape, operation[2:], switches())
    verdict = _by_phases.get(key)
    if verdict is None and not torch.cuda.is_current_stream_capturing():
        taken, work = _seconds(_as_it_is, operation, x, taps), 2 * taps.numel() * len(x) * x.shape[3]
        verdict = taken > max(5e-4, work / _SLOW) and taken > 4 * _seconds(by_phases, operation, x, taps)
        if len(_by_phases) > 10_000:
            _by_phases.clear()
        _by_phases[key] = verdict
    return bool(verdict)


def convolve(operation: Convolution, x: Tensor) -> Tensor:
    """Without the bias. The weight is laid out anew on every call, as no counter sees a write through `.data`."""
    weight = operation.weight.value().unsqueeze(2)
    # A CPU is slow to lay out a weight, so there the signal gives way where it is the smaller.
    signal_gives_way = x.is_cpu and x.numel() < weight.numel() and weight.is_contiguous()
    layout = torch.contiguous_format if signal_gives_way else torch.channels_last
    x, taps = x.contiguous(memory_format=layout), weight.to(x.dtype, memory_format=layout)
    dilated = x.is_cuda and operation.dilation > 1 and not operation.transposed
    function = by_phases if dilated and _prefers_phases(operation, x, taps) else _as_it_is
    return function(operation, x, taps).contiguous(memory_format=torch.channels_last)
