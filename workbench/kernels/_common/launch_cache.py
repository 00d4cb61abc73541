"""Repeats a kernel launch without repeating the Python checks that led to it.

On short inputs a vocoder is bound by the host. Reading each tensor's shape, dtype and device in Python costs as much as
the launch itself, so we use torch.compile's tensor guard, which checks them all in one C++ call.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .torch_internals import guard_and_allocator


class CachedLaunch:
    """Built from one untraced call on the current device, with input `x` and output `y`.

    `launch(x, y, *parameters)` runs the same kernel on other tensors of the same layout.
    """

    def __init__(self, launch: Callable[..., None], x: Tensor, y: Tensor, parameters: Sequence[Tensor]) -> None:
        self.launch, self.device_type = launch, x.device.type
        self.current_device = torch.cuda.current_device if x.is_cuda else lambda: -1
        self.skip = int(parameters[0] is parameters[1])  # the guard rejects duplicate tensors, so skip α when β is α
        self.guard = guard_and_allocator((x, *parameters[self.skip :]), y)
        self.state = self._state(x)

    def _state(self, x: Tensor) -> tuple[object, ...]:
        """The state that the tensor guard does not cover."""
        autocast = torch.get_autocast_dtype(self.device_type)
        return torch.is_grad_enabled(), autocast, x.data_ptr() % 16, self.current_device()

    def __call__(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor | None:
        """The result, or None if this call does not match the cached one."""
        if self.guard is None or (self.skip and parameters[0] is not parameters[1]):
            return None
        matches, allocate = self.guard
        if not matches(x, *parameters[self.skip :]) or self._state(x) != self.state:
            return None
        y = allocate()
        self.launch(x, y, *parameters)
        return y
