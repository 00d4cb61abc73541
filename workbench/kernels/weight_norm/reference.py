"""The work on a model's weights in plain PyTorch, one layer after another: the specification of `gpu.py`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._common.layout import round_to_tf32
from .jobs import Gradient, Preparation, SpectralNorm, Sum


def _row_sums(x: Tensor) -> Tensor:
    return x.sum(tuple(range(1, x.ndim)), keepdim=True)


def prepare(jobs: list[Preparation]) -> None:
    for v, g, (direct, flipped), groups, to_tf32 in jobs:
        weight = v if g is None else v * (g / torch.linalg.vector_norm(v, dim=tuple(range(1, v.ndim)), keepdim=True))
        direct.copy_(round_to_tf32(weight.float()) if to_tf32 else weight)
        if flipped is not None:
            swapped = direct.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
            flipped.copy_(swapped.flip(tuple(range(2, v.ndim))))


def gradients(jobs: list[Gradient]) -> None:
    for v, g, terms, dv, dg in jobs:
        dv.copy_(terms[0])
        for term in terms[1:]:
            dv += term
        if g is not None and dg is not None:
            norm = torch.linalg.vector_norm(v, dim=tuple(range(1, v.ndim)), keepdim=True)
            torch.div(_row_sums(dv * v), norm, out=dg)
            dv.addcmul_(v, dg / norm, value=-1).mul_(g / norm)


def sum_rows(jobs: list[Sum]) -> None:
    for terms, total in jobs:
        torch.sum(torch.cat(terms), 0, out=total.view(-1))


def power_iteration(
    matrix: Tensor, u: Tensor, v: Tensor, iterations: int, v_first: bool, epsilon: float
) -> tuple[Tensor, Tensor]:
    for step in range(v_first, v_first + 2 * iterations):
        if step % 2:
            v = F.normalize(matrix.T @ u, dim=0, eps=epsilon)
        else:
            u = F.normalize(matrix @ v, dim=0, eps=epsilon)
    return u, v


def spectral_norms(jobs: list[SpectralNorm], iterations: int, v_first: bool, epsilon: float) -> None:
    for weight, u, v, normalised, new_u, new_v, sigma in jobs:
        with torch.autocast(weight.device.type, enabled=False):
            u, v = power_iteration(matrix := weight.flatten(1), u, v, iterations, v_first, epsilon)
            torch.div(weight, sigma.copy_(u @ (matrix @ v)), out=normalised)
        new_u.copy_(u)
        new_v.copy_(v)


def spectral_gradients(jobs: list[SpectralNorm], grads: list[Tensor], results: list[Tensor]) -> None:
    for (weight, _, _, normalised, u, v, sigma), grad, result in zip(jobs, grads, results, strict=True):
        torch.div(grad - (grad * normalised).sum() * u.outer(v).view_as(weight), sigma, out=result)
