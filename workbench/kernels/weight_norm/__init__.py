"""Weight norm, spectral norm and the parameters' gradients, for all the layers of a model at once.

A layer's share takes a few microseconds, so a launch for each would cost more than the work.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import Kernel
from .._common import tables
from ..training.layer import Weight, empty_image
from . import reference
from .jobs import Gradient, Preparation, SpectralNorm, Sum

_KERNELS = {
    each.__name__: Kernel(__name__, each, each.__name__)
    for each in (reference.prepare, reference.gradients, reference.sum_rows, reference.spectral_norms, reference.spectral_gradients)
}  # fmt: skip


class Format(NamedTuple):
    """Says how the products want a layer's weight."""

    dtype: torch.dtype
    groups: int
    to_tf32: bool
    is_flipped_too: bool


def _run(name: str, backend: str, like: Tensor, *arguments: Any) -> None:
    _KERNELS[name].run_in_graph(backend if tables.can_upload(like.device) else "torch", *arguments)


def _run_by_type(name: str, backend: str, jobs: Sequence[Any], types_of: Callable[[Any], Hashable]) -> None:
    batches = defaultdict(list)
    for job in jobs:
        batches[types_of(job)].append(job)
    for batch in batches.values():
        _run(name, backend, batch[0].v, batch)


def _dense(x: Tensor | None, like: Tensor) -> Any:
    return x if x is None else x.to(like.dtype).contiguous()


def _two_terms(terms: Sequence[Tensor], join: Callable[[list[Tensor]], Tensor]) -> list[Tensor]:
    return list(terms) if len(terms) <= 2 else [terms[0], join(list(terms[1:]))]


def prepare(layers: Sequence[tuple[Tensor, Tensor | None, Format]], backend: str) -> list[Weight]:
    """Return the channels-last weight of each layer, from its v and, if it has weight norm, its g."""
    jobs = []
    for v, g, (dtype, groups, to_tf32, is_flipped_too) in layers:
        swapped = v.shape[1] * groups, len(v) // groups, *v.shape[2:]
        result = Weight(empty_image(v.shape, v, dtype), empty_image(swapped, v, dtype) if is_flipped_too else None)
        jobs.append(Preparation(v.contiguous(), _dense(g, v), result, groups, to_tf32))
    _run_by_type("prepare", backend, jobs, lambda job: (job.v.dtype, job.result.direct.dtype))
    return [job.result for job in jobs]


def gradients(layers: Sequence[tuple[Tensor, Tensor | None, Sequence[Tensor]]], backend: str) -> list[Tensor | None]:
    """Return the gradients of v and of g for each layer in turn, from the channels-last terms of its weight's."""
    jobs = []
    for v, g, terms in layers:
        if len({each.dtype for each in terms}) > 1 or len(terms) > 2:
            terms = [each.float() for each in terms]
        terms = _two_terms(terms, lambda rest: sum(rest[1:], rest[0]))
        dg = None if g is None else v.new_empty(g.shape)
        jobs.append(Gradient(v.contiguous(), _dense(g, v), terms, v.new_empty(v.shape), dg))
    _run_by_type("gradients", backend, jobs, lambda job: (job.v.dtype, job.terms[0].dtype))
    return [each for job in jobs for each in (job.dv, job.dg)]


def sum_rows(vectors: Sequence[tuple[Sequence[int], Sequence[Tensor]]], backend: str) -> list[Tensor]:
    """Return the gradient of each bias or Snake parameter, from its shape and its partial sums [rows, C]."""
    jobs = [Sum(_two_terms(terms, torch.cat), terms[0].new_empty(shape)) for shape, terms in vectors]
    _run("sum_rows", backend, jobs[0].total, jobs)
    return [job.total for job in jobs]


def spectral_norms(
    layers: Sequence[Sequence[Tensor]], iterations: int, v_first: bool, epsilon: float, backend: str
) -> list[SpectralNorm]:
    """Normalise weights, each given with its u and v. `v_first` says which of those an iteration starts with."""
    jobs = []
    for layer in layers:
        given = [each.contiguous() for each in layer]
        jobs.append(SpectralNorm(*given, *map(torch.empty_like, given), given[0].new_empty(())))  # type: ignore[call-arg]
    backend = backend if all(job.weight.dtype == torch.float32 for job in jobs) else "torch"
    _run("spectral_norms", backend, jobs[0].weight, jobs, iterations, v_first, epsilon)
    return jobs


def spectral_gradients(jobs: Sequence[SpectralNorm], grads: Sequence[Tensor], backend: str) -> list[Tensor]:
    """Return the weights' gradients from those of the normalised weights. As in PyTorch, u and v count as constants."""
    results = [torch.empty_like(job.weight) for job in jobs]
    backend = backend if all(each.dtype == torch.float32 for each in results) else "torch"
    _run("spectral_gradients", backend, results[0], jobs, list(map(_dense, grads, results)), results)
    return results
