"""Compares one run's outputs with what is expected, and describes the differences."""

import functools

import numpy as np
import torch
from torch import Tensor

from ..report import type_name
from .expected import Expected
from .locate import locate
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
