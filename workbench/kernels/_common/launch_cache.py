"""Repeats a kernel call with every decision already taken.

A vocoder on a short input waits for Python, not for the GPU. Reading each tensor's shape, type and device from
Python costs as much as the launch, so this uses the guard that torch.compile uses: one call into C++.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .torch_internals import guard_and_allocator


class Shortcut:
    """Made from one call on the current device, which nothing was watching and which gave `y`.

    `launch(x, y, *parameters)` does it again.
    """

    def __init__(self, launch: Callable[..., None], x: Tensor, y: Tensor, parameters: Sequence[Tensor]) -> None:
        self.launch, self.kind = launch, x.device.type
        self.current_device = torch.cuda.current_device if x.is_cuda else lambda: -1
        self.first = int(parameters[0] is parameters[1])  # the guard refuses to see one tensor twice
        self.guard = guard_and_allocator((x, *parameters[self.first :]), y)
        self.state = self._state(x)

    def _state(self, x: Tensor) -> tuple[object, ...]:
        """What the guard does not check."""
        return torch.is_grad_enabled(), torch.get_autocast_dtype(self.kind), x.data_ptr() % 16, self.current_device()

    def __call__(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor | None:
        """The result, or None if this call is not like the first."""
        if self.guard is None or (self.first and parameters[0] is not parameters[1]):
            return None
        is_alike, allocate = self.guard
        if not is_alike(x, *parameters[self.first :]) or self._state(x) != self.state:
            return None
        y = allocate()
        self.launch(x, y, *parameters)
        return y
