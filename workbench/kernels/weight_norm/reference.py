"""The work on a model's weights in plain PyTorch, one layer after another: the specification of `gpu.py`."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._common import torch_internals
from ..training.layer import Weight, empty_image
from ..training.reference import scale
from .jobs import Gradient, Preparation, SpectralNorm, Sum


def prepare(jobs: Sequence[Preparation], channels_last: bool) -> list[Weight]:
    weights = []
    for v, g, dtype, groups, is_scaled, is_flipped_too, is_exact in jobs:
        weight = (v if g is None else torch_internals.weight_norm(v, g)).to(dtype)
        weight, peak = scale(weight) if is_scaled else (weight, None)
        images = [weight]
        if is_flipped_too:
            images.append(weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(*range(2, v.ndim)))
        direct, *flipped = (empty_image(x.shape, x).copy_(x) if channels_last else x for x in images)
        weights.append(Weight(direct, flipped[0] if flipped else None, is_exact, peak))
    return weights


def _dots(first: Tensor, second: Tensor) -> Tensor:
    """A matmul might round to TF32 or follow autocast, and cuBLAS cannot start up inside the user's CUDA graph."""
    return (first * second).sum(-1)


def _through_weight_norm(grad: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Return dv and dg. dv takes the place of `grad`, as on a CPU new memory costs more than the arithmetic."""
    norm = torch.linalg.vector_norm(v, dim=tuple(range(1, v.ndim)), keepdim=True)
    rows = grad.view(len(v), 1, -1), v.reshape(len(v), 1, -1)
    dg = (rows[0] @ rows[1].mT if v.is_cpu else _dots(*rows)).view_as(norm) / norm
    return grad.addcmul_(v, dg / norm, value=-1).mul_(g / norm), dg


def gradients(jobs: Sequence[Gradient]) -> list[tuple[Tensor, Tensor | None]]:
    results: list[tuple[Tensor, Tensor | None]] = []
    for v, g, terms in jobs:
        total = functools.reduce(Tensor.add_, [term.to(v.dtype) for term in terms])
        results.append((total, None) if g is None else _through_weight_norm(total.contiguous(), v, g))
    return results


def sum_rows(jobs: Sequence[Sum]) -> list[Tensor]:
    return [
        (terms[0] if len(terms) == len(terms[0]) == 1 else torch.cat(terms).sum(0)).view(shape) for shape, terms in jobs
    ]


def _power_iteration(
    matrix: Tensor, u: Tensor, v: Tensor, iterations: int, v_first: bool, epsilon: float
) -> tuple[Tensor, Tensor]:
    for step in range(v_first, v_first + 2 * iterations):
        if step % 2:
            v = F.normalize(_dots(matrix.T, u), dim=0, eps=epsilon)
        else:
            u = F.normalize(_dots(matrix, v), dim=0, eps=epsilon)
    return u, v


def spectral_norms(
    layers: Sequence[Sequence[Tensor]], iterations: int, v_first: bool, epsilon: float
) -> list[SpectralNorm]:
    results = []
    for weight, u, v in layers:
        u, v = _power_iteration(weight.detach().flatten(1), u.clone(), v.clone(), iterations, v_first, epsilon)
        sigma = _dots(u, _dots(weight.flatten(1), v)).to(weight.dtype)
        results.append(SpectralNorm(weight / sigma, u, v, sigma))
    return results


def spectral_gradients(norms: Sequence[SpectralNorm], grads: Sequence[Tensor]) -> list[Tensor]:
    return [
        (grad - (grad * normalised).sum() * u.outer(v).view(grad.shape)) / sigma
        for (normalised, u, v, sigma), grad in zip(norms, grads, strict=True)
    ]
