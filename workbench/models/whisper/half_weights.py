"""Halves the memory that a decode step reads on a CPU, without changing its result.

OpenAI's weights are float16 numbers, though they are held in float32. Our GEMV kernel reads a float16 copy and widens
it, so the arithmetic stays float32. A fine-tune whose weights do not fit float16 exactly gets no copies.
"""

import torch
from torch import Tensor

from ... import runtime
from ...kernels import linear, load_backend


class HalfWeights:
    def __init__(self, weights: list[Tensor]) -> None:
        self._weights, self._copies = weights, dict[int, Tensor]()

    def refresh(self) -> None:
        """Make the copies again. Call it whenever the weights may have changed."""
        old, new, self._copies = self._copies, {}, {}
        if not runtime.has_float32_cpu_kernels(self._weights[0]):
            return
        narrow = load_backend(linear.__name__, "numba").narrow_exactly
        for weight in self._weights:
            new[id(weight)] = old[id(weight)] if old else torch.empty_like(weight, dtype=torch.float16)
            if not narrow(weight, new[id(weight)]):
                return
        self._copies = new

    def best_for(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return the weight to multiply x by. Many rows are not bound by memory, and BLAS needs the original."""
        few_rows = self._copies and x.numel() <= linear.MAX_CPU_ROWS * x.shape[-1]
        return self._copies[id(weight)] if few_rows else weight
