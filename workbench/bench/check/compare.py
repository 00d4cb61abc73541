"""Compares one run's outputs with what is expected, and says in words where they are wrong.

A row runs along the last axis, and its elements are called samples.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from ..report import type_name
from .expected import Expected
from .redzones import UNWRITTEN, bits, from_redzone
from .result import Excerpt, InputCheck


def locate_differences(a: Tensor, b: Tensor) -> str:
    return locate(_per_element(bits(a) != bits(b), a).cpu().numpy())


def _per_element(mask: Tensor, like: Tensor) -> Tensor:
    return mask.any(-1) if like.is_complex() else mask


def compare(outputs: list[Tensor], expected: list[Expected], result: InputCheck) -> None:
    """Compare the outputs with what is expected, and add the errors and problems to `result`."""
    if len(outputs) != len(expected):
        counts = f"it gives {len(outputs)} tensors, and the reference gives {len(expected)}"
        result.problems.append(counts if outputs else "it returns no tensor")
        return
    for found, each in zip(outputs, expected, strict=True):
        for aspect, show in (("shape", list), ("dtype", type_name), ("device", str)):
            if (actual := getattr(found, aspect)) != (wanted := getattr(each, aspect)):
                result.problems.append(f"{each.name} has {aspect} {show(actual)}, and should have {show(wanted)}")
                break
        else:
            if found.numel():
                _compare_values(found, each, result)


def _compare_values(found: Tensor, expected: Expected, result: InputCheck) -> None:
    error, wrong = expected.compare(found)
    largest, rms = float(error.max()), float(torch.linalg.vector_norm(error)) / error.numel() ** 0.5
    was_right, name = not result.where, expected.name
    result.error = float(np.maximum(result.error, largest))  # it keeps a NaN
    result.eager_error = max(result.eager_error, expected.eager_error)
    result.relative_error = max(result.relative_error, rms / expected.scale if expected.scale else 0)
    if wrong is not None:
        result.where = result.where or locate(wrong.cpu().numpy())
        result.problems += _describe(found.to(wrong.device), expected, error, wrong)
    elif rms > expected.rms:
        result.where = result.where or "a little in every sample"
        result.problems.append(
            f"{name} is off throughout: its RMS error is {rms:.2g}, and {expected.rms:.2g} is allowed"
        )
    if expected.eager_is_inaccurate and (wrong is not None or rms > expected.rms):
        result.problems.append(
            "eager is itself far from float64 here, as the reference loses its precision in this type"
        )
    if found.is_floating_point() and found.ndim and (result.excerpt is None or (was_right and result.where)):
        result.excerpt = Excerpt.around_largest_error(found, expected, error, wrong)


def _describe(found: Tensor, expected: Expected, error: Tensor, wrong: Tensor) -> list[str]:
    marked = functools.partial(_per_element, like=found)
    kinds = {
        "was never written in {}": marked(bits(found) == UNWRITTEN),
        "depends on memory outside the inputs in {}": marked(from_redzone(found)),
        "is NaN in {} (memory that was never written is NaN too)": found.isnan(),
        "is infinite in {}": found.isinf(),
    }
    problems = []
    for words, mask in kinds.items():
        if (these := wrong & mask).any():
            problems.append(f"{expected.name} {words.format(locate(these.cpu().numpy()))}")
            wrong = wrong & ~mask
    if wrong.any():
        at = error.masked_fill(~wrong, -1).nan_to_num(torch.inf).argmax()
        actual, wanted = (each.flatten()[at].item() for each in (found, expected.exact))
        index = [int(i) for i in np.unravel_index(int(at), found.shape)]
        text = f"{expected.name} is wrong in {locate(wrong.cpu().numpy())}: {index} is {actual:.7g}, not {wanted:.7g}"
        if expected.allowed is not None:
            text += f" (off by {error.flatten()[at]:.2g}; {expected.allowed.flatten()[at]:.2g} is allowed)"
        problems.append(text)
    return problems


def _samples(count: int) -> str:
    return "sample" if count == 1 else f"{count} samples"


def _pattern(wrong: np.ndarray) -> str | None:
    """Describe the wrong places along one axis if they are its ends, one run, or periodic. Otherwise return None."""
    edges = np.flatnonzero(np.diff(wrong, prepend=False, append=False))
    starts, ends, length = edges[::2], edges[1::2], len(wrong)
    if len(starts) > 2 and len(periods := np.unique(np.diff(starts))) == 1 and np.ptp((ends - starts)[:-1]) == 0:
        period, width, first = int(periods[0]), int(ends[0] - starts[0]), int(starts[0])
        if first < period + width and ends[-1] + period >= length:
            return f"{_samples(width) if width > 1 else 'one sample'} in every {period}, from {first} on,"
    # A wrong formula is right by chance here and there, so merge runs that only a relatively small gap separates.
    apart = np.flatnonzero(starts[1:] - ends[:-1] > max(wrong.sum() // 4, 1))
    runs = list(zip(starts[np.r_[0, apart + 1]], ends[np.r_[apart, -1]], strict=True))
    if len(runs) > 2 or 2 * wrong.sum() < sum(end - start for start, end in runs):
        return None
    words = []
    for start, end in runs:
        slack = (end - start) // 50
        if start <= slack and end >= length - slack:
            words.append("every sample" if wrong.all() else f"{wrong.sum()} of the {length} samples")
        elif start <= slack or end >= length - slack:
            words.append(f"the first {_samples(end)}" if start <= slack else f"the last {_samples(length - start)}")
        else:
            words.append(f"sample {start}" if end == start + 1 else f"samples {start} to {end - 1}")
    return " and ".join(words)


def _rows(wrong: np.ndarray) -> str | None:
    """Describe the wrong rows, if a short phrase or a slice covers exactly those. Otherwise return None."""
    flat = wrong.ravel()
    if flat.all():
        return "every row" if flat.size > 1 else "the only row"
    if flat.sum() > 1 and (flat[1:].all() or flat[:-1].all()):
        return f"every row but the {'last' if flat[0] else 'first'}"
    spans = [(int(indices.min()), int(indices.max()) + 1) for indices in wrong.nonzero()]
    if not wrong[tuple(slice(*span) for span in spans)].all():
        return None
    parts = [
        str(low) if high == low + 1 else ":" if high - low == size else f"{low}:{high}"
        for (low, high), size in zip(spans, wrong.shape, strict=True)
    ]
    return f"row{'s' * int(flat.sum() > 1)} [{', '.join(parts)}]"


def locate(wrong: np.ndarray) -> str:
    """Return a phrase that says where `wrong` is True. It is a Boolean array with at least one True.

    >>> locate(np.arange(20).reshape(2, 10) % 10 >= 7)
    'the last 3 samples of every row'
    """
    if wrong.size == 1:
        return "its only value"
    rows = wrong.reshape(-1, wrong.shape[-1])
    hit, columns, count = rows.any(1), rows.any(0), int(wrong.sum())
    flat = _pattern(wrong.ravel())
    if wrong.ndim == 1 and flat:
        return flat.rstrip(",")
    across = _rows(hit.reshape(wrong.shape[:-1])) if wrong.ndim > 1 else None
    if across and 2 * count > hit.sum() * columns.sum():  # the rows are wrong in much the same places
        if not columns.all() and (along := _pattern(columns)):
            # A wrong formula is right by chance here and there, so rows that differ only a little count as alike.
            alike = rows[hit].sum(1).min() >= (1 if " of the " in along else 0.9) * columns.sum()
            if alike:
                return f"{along} of {across}"
            if " of the " not in along:
                return f"{count} samples in all, within {along} of {across}"
        if columns.all() and rows[hit].mean(1).min() > 0.8:
            return f"{'every sample' if rows[hit].all() else 'most samples'} of {across}"
    if flat and columns.sum() > len(columns) / 2:
        return f"{flat} of the flattened tensor"
    low, high = np.flatnonzero(columns)[[0, -1]]
    if wrong.ndim > 1 and 2 * (high - low) < len(columns):
        across = across or f"{hit.sum()} of the {hit.size} rows"
        return f"{count} sample{'s' * (count > 1)} in all, within samples {low} to {high} of {across}"
    first, last = ([int(i) for i in np.unravel_index(at, wrong.shape)] for at in np.flatnonzero(wrong)[[0, -1]])
    return f"{count} of {wrong.size} samples, scattered from {first} to {last}"
