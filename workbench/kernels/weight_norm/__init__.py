"""Weight norm, spectral norm and the parameters' gradients, for all the layers of a model at once.

A layer's share takes a few microseconds, so a launch for each would cost more than the work.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import Kernel
from ..training.layer import Weight
from . import reference
from .jobs import Gradient, Preparation, SpectralNorm, Sum


def _run(function: Callable[..., Any], backend: str, *arguments: Any) -> Any:
    """Run a function of `reference.py`, or its namesake in `gpu.py`."""
    return Kernel(__name__, function, function.__name__).run_in_graph(backend, *arguments)


def prepare(jobs: Sequence[Preparation], backend: str) -> list[Weight]:
    """Return each layer's weight. With the Triton back end, it is channels-last."""
    return _run(reference.prepare, backend, jobs, backend == "triton")


def gradients(jobs: Sequence[Gradient], backend: str) -> list[Tensor | None]:
    """Return the gradients of v and of g, for each layer in turn. The terms have the layout of the prepared weight."""
    return [each for pair in _run(reference.gradients, backend, jobs) for each in pair]


def sum_rows(jobs: Sequence[Sum], backend: str) -> list[Tensor]:
    """Return the gradient of each bias or Snake parameter, from its partial sums."""
    return _run(reference.sum_rows, backend, jobs)


def _for_float32(tensors: Sequence[Tensor], backend: str) -> str:
    return backend if all(each.dtype == torch.float32 for each in tensors) else "torch"


def spectral_norms(
    layers: Sequence[Sequence[Tensor]], iterations: int, v_first: bool, epsilon: float, backend: str
) -> list[SpectralNorm]:
    """Normalise weights, each given with its u and v. `v_first` says which of those an iteration updates first."""
    backend = _for_float32([each for layer in layers for each in layer], backend)
    return _run(reference.spectral_norms, backend, layers, iterations, v_first, epsilon)


def spectral_gradients(norms: Sequence[SpectralNorm], grads: Sequence[Tensor], backend: str) -> list[Tensor]:
    """Return the weights' gradients from those of the normalised weights. As in PyTorch, u and v count as constants."""
    return _run(reference.spectral_gradients, _for_float32([*grads, *norms[0]], backend), norms, grads)
