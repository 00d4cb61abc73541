"""Records a call on a CPU as a list of launches on fixed buffers, as a CUDA graph does on a GPU.

A push has hundreds of short kernels, and the weights that they read evict Python's own data from the caches. So working
out each launch takes about as long as running it.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...kernels._common import torch_internals
from ...kernels._common.numba_utils import launches

_ALIGNMENT = 64  # bytes


def _again(operator: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
    found = operator(*args, **kwargs)
    for result, value in zip(
        results, [found] if isinstance(found, Tensor) else torch_internals.tensors_in(found), strict=True
    ):
        result.copy_(value)


class Recording:
    """Runs and records `function(inputs)`, which may only call PyTorch's operators and our kernels."""

    def __init__(self, function: Callable[[Sequence[Any]], list[Tensor]], inputs: Sequence[Any]) -> None:
        self._calls: list[Callable[[], object]] = []
        self._kept: list[object] = []  # our kernels hold only addresses
        self._free = defaultdict[int, list[np.ndarray]](list)
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = [each.clone() if isinstance(each, Tensor) else each for each in inputs]
            token, leave = launches.set(self._calls), torch_internals.push_transparent_mode(self._dispatch)
            try:
                self.outputs = function(self._inputs)
            finally:
                leave()
                launches.reset(token)

    def _reused(self, like: Tensor) -> Tensor:
        """Return such a tensor in the buffer that was freed last, which is likely still in the cache."""
        size = like.untyped_storage().nbytes()
        free = self._free[capacity := 1 << (size - 1).bit_length()]
        if not free:
            self._kept.append(memory := np.empty(capacity + _ALIGNMENT, np.uint8))
            free.append(memory[-memory.ctypes.data % _ALIGNMENT :])
        view = (buffer := free.pop())[:size]
        weakref.finalize(view, free.append, buffer)
        return torch.from_numpy(view).view(like.dtype).as_strided(like.shape, like.stride())

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if "empty" in operator.name():
            return self._reused(result) if result.numel() else result
        if "lift_fresh" in operator.name():
            self._kept.append(result)
        elif not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            is_in_place = bool(args) and result is args[0]
            # A later operator may transpose a tensor in place, so the recording has views of its own.
            args, kwargs, results = torch_internals.map_tensors(
                Tensor.detach, (args, kwargs, torch_internals.tensors_in(result))
            )
            if is_in_place:
                self._calls.append(functools.partial(operator, *args, **kwargs))
            elif set(torch_internals.storages_in(args)).isdisjoint(torch_internals.storages_in(results)):
                self._calls.append(functools.partial(_again, operator, args, kwargs, results))
        return result

    def replay(self, inputs: Sequence[Any]) -> None:
        """Compute `outputs` again, for other tensors of the same shapes."""
        for buffer, value in zip(self._inputs, inputs, strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(value)
        for call in self._calls:
            call()
