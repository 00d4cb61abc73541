"""Builds the tables of `kernel.py`'s jobs, and launches them."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common import cdiv, tables
from .._common.launch import Launch, placeholder
from .._common.torch_internals import foreach_copy
from ..training.layer import Weight, empty_image
from . import kernel
from .jobs import Gradient, Preparation, SpectralNorm, Sum

Job = Sequence[Any]  # its number of programs, and then its fields, of which the first is a tensor


def _launch(
    function: Any, jobs: Sequence[Job], typed: Sequence[int] = (1,), scalars: Any = (), constants: Any = ()
) -> None:
    """Launch a kernel once for each combination of types. `typed` has the fields whose types it takes."""
    batches = defaultdict(list)
    for job in jobs:
        batches[tuple([job[at].dtype for at in typed])].append(job)
    for types, batch in batches.items():
        (*firsts, grid), device = itertools.accumulate((job[0] for job in batch), initial=0), batch[0][1].device
        table = tables.upload([*firsts, *[field for job in batch for field in job[1:]]], device)
        tensors = *[placeholder(device, dtype) for dtype in types], table
        Launch(function, grid, tensors, (len(batch), *scalars), constants, 4).run()


def _row(v: Tensor, g: Tensor | None) -> tuple[Any, ...]:
    """Return the start of a job that has a program for each row of v."""
    return len(v), v.contiguous(), None if g is None else g.to(v.dtype).contiguous(), v.shape[1], math.prod(v.shape[2:])


def prepare(jobs: Sequence[Preparation], channels_last: bool) -> list[Weight]:
    weights, measured, rows, flips = [], [], [], []
    for v, g, dtype, groups, is_scaled, is_flipped_too, is_exact in jobs:
        dtype, peaks = (torch.float16, v.new_empty(1 + len(v))) if is_scaled else (dtype, None)
        sizes, tile = (len(v) // groups, v.shape[1], math.prod(v.shape[2:])), kernel.TILE.value
        flipped = empty_image((sizes[1] * groups, sizes[0], *v.shape[2:]), v, dtype) if is_flipped_too else None
        peak = None if peaks is None else peaks[:1]
        weights.append(Weight(direct := empty_image(v.shape, v, dtype), flipped, is_exact, peak))
        rows.append((*(row := _row(v, g)), direct, peaks, len(v) * is_scaled))
        measured += [(*row, peaks)] * is_scaled
        flips += [
            (groups * cdiv(sizes[0], tile) * cdiv(sizes[1], tile) * sizes[2], direct, flipped, *sizes)
        ] * is_flipped_too
    _launch(kernel.row_peaks_kernel, measured)
    _launch(kernel.prepare_kernel, rows, (1, 5))
    _launch(kernel.flip_kernel, flips)
    return weights


def gradients(jobs: Sequence[Gradient]) -> list[tuple[Tensor, Tensor | None]]:
    rows = []
    for v, g, terms in jobs:
        if len(terms) > 2 or terms[0].dtype != terms[-1].dtype:
            terms = [functools.reduce(Tensor.add_, map(Tensor.float, terms))]
        rows.append(
            (*_row(v, g), *[*terms, None][:2], v.new_empty(v.shape), None if g is None else v.new_empty(g.shape))
        )
    _launch(kernel.gradient_kernel, rows, (1, 5))
    return [row[-2:] for row in rows]


def sum_rows(jobs: Sequence[Sum]) -> list[Tensor]:
    rows = []
    for shape, (first, *rest) in jobs:
        second = torch.cat(rest) if len(rest) > 1 else rest[0] if rest else first[:0]
        rows.append(
            (
                cdiv(columns := first.shape[1], kernel.TILE.value),
                first.new_empty(shape),
                columns,
                first,
                len(first),
                second,
                len(second),
            )
        )
    _launch(kernel.sum_kernel, rows)
    return [row[1] for row in rows]


def _divide(
    norms: Sequence[SpectralNorm], matrices: Sequence[Tensor], results: Sequence[Tensor], dots: Sequence[Any]
) -> None:
    jobs = zip(norms, matrices, results, dots, strict=True)
    _launch(
        kernel.divide_kernel,
        [(len(u), w, sigma, y, each, u, v, len(u), len(v)) for (_, u, v, sigma), w, y, each in jobs],
    )


def spectral_norms(
    layers: Sequence[Sequence[Tensor]], iterations: int, v_first: bool, epsilon: float
) -> list[SpectralNorm]:
    """Multiply by W and Wᵀ in turn. Each product normalises its input, and one after the last iteration gives σ."""
    weights, us, vs = ([each.contiguous() for each in tensors] for tensors in zip(*layers, strict=True))
    norms = [SpectralNorm(*[x.new_empty(x.shape) for x in layer], layer[0].new_empty(())) for layer in layers]  # type: ignore[call-arg]
    vectors = us if v_first else vs
    for step in range(v_first, v_first + 2 * iterations + 1):
        units, others = zip(*[(norm.u, norm.v) if step % 2 else (norm.v, norm.u) for norm in norms], strict=True)
        jobs = zip(weights, vectors, units, vectors := list(map(torch.empty_like, others)), strict=True)
        rows = [(cdiv(len(y), 16), w, x, unit, y, len(y), len(x)) for w, x, unit, y in jobs]
        _launch(kernel.power_kernel, rows, (1,), (-1.0 if step == v_first else epsilon,), (step % 2,))
    if not iterations:
        foreach_copy(list(others), vs if v_first else us)
    _launch(
        kernel.dots_kernel, [(1, y, x, norm.sigma, len(y)) for y, x, norm in zip(vectors, others, norms, strict=True)]
    )
    _divide(norms, weights, [norm.normalised for norm in norms], [None] * len(norms))
    return norms


def spectral_gradients(norms: Sequence[SpectralNorm], grads: Sequence[Tensor]) -> list[Tensor]:
    grads, dots = [grad.contiguous() for grad in grads], [torch.empty_like(norm.u) for norm in norms]
    jobs = zip(grads, norms, dots, strict=True)
    _launch(kernel.dots_kernel, [(len(grad), grad, norm.normalised, each, len(norm.v)) for grad, norm, each in jobs])
    _divide(norms, grads, results := list(map(torch.empty_like, grads)), dots)
    return results
