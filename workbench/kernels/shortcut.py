"""Repeats a kernel call with every decision already taken.

A vocoder on a short input waits for Python, not for the GPU. Reading each tensor's shape, type and device from
Python costs as much as the launch, so this uses the guard that torch.compile uses: one call into C++.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_guards: Any = torch._C._dynamo.guards


class Shortcut:
    """Made from one call on the current device, which nothing was watching and which gave `y`.

    `launch(x, y, *parameters)` does it again.
    """

    def __init__(self, launch: Callable[..., None], x: Tensor, y: Tensor, parameters: Sequence[Tensor]) -> None:
        self.launch, self.layout, self.kind = launch, (tuple(y.shape), y.stride(), y.dtype), x.device.type
        self.allocate = _guards._empty_strided_cuda if x.is_cuda else _guards._empty_strided_cpu
        self.current_device = torch._C._cuda_getDevice if x.is_cuda else lambda: -1
        self.first = int(parameters[0] is parameters[1])  # the guard refuses to see one tensor twice
        tensors = (x, *parameters[self.first :])
        sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
        # It checks class, shape, strides, type, device and requires_grad, and whether autocast, inference mode,
        # tracing or torch.func is on. `_state` has the rest.
        self.same = _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        self.state = self._state(x)

    def _state(self, x: Tensor) -> tuple[object, ...]:
        modes = torch.is_grad_enabled(), torch.get_autocast_dtype(self.kind), forward_ad._current_level
        return modes, torch._C._len_torch_dispatch_stack(), x.data_ptr() % 16, self.current_device()

    def __call__(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor | None:
        """The result, or None if this call is not like the first."""
        if self.first and parameters[0] is not parameters[1]:
            return None
        if not self.same(x, *parameters[self.first :]) or self._state(x) != self.state:
            return None
        y = self.allocate(*self.layout)
        self.launch(x, y, *parameters)
        return y
