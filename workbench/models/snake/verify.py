"""Verifies numerically that a module computes the same function as our kernel.

The module itself is never run or changed. We test a CPU clone with random tensors, so this works for a model on any
device, with uninitialised weights, or with parts that cannot be deep-copied.
"""

import contextlib
import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...graph.generators import PrivateDraws
from ...graph.guards.reads import Reads
from ...graph.guards.watcher import Obstacle, watching
from ...graph.module_state import Path, clone_module
from ...kernels.snake import op
from ...kernels.snake.variant import CAUSAL, RATIOS, Variant
from ...reasons import Declined, Reason, decline
from .structure import Structure

# Each case is a length, and the scales of x, α and β. The extremes reveal a clamp, and the smallest β reveals a
# different epsilon. αx stays moderate, so that rounding error is not mistaken for a different formula.
_TEST_CASES = (
    (37, 1.0, 1.0, 1.0),
    (1, 1.0, 1.0, 1.0),
    (2, 1.0, 1.0, 1.0),
    (16, 1e5, 1e-5, 1e-5),
    (16, 1e-3, 1e3, 1e3),
    (16, 1.0, 1.0, 1e-8),
)
_TOLERANCE = 1e-4


def _close(expected: Tensor, actual: Tensor | None) -> bool:
    return actual is not None and bool((expected - actual).norm() <= _TOLERANCE * expected.norm())


def _agrees(module: nn.Module, structure: Structure, variant: Variant, case: int, reads: Reads) -> bool:
    """Return whether the module computes what our reference does, in one of the test cases."""
    length, *scales = _TEST_CASES[case]
    random = torch.Generator().manual_seed(case)
    channels = math.prod(structure.shapes[0])
    x = scales[0] * torch.randn(2, channels, length + (length == channels > 2), generator=random, dtype=torch.float32)
    tensors: dict[Path, Tensor] = {}
    for index, (path, shape) in enumerate(zip(structure.paths, structure.shapes, strict=True)):
        noise = torch.randn(shape, generator=random, dtype=torch.float32)
        if index >= 2:
            value = noise / 4  # an asymmetric filter reveals one that is flipped or ignored
        elif variant.log_scale:
            value = noise / 4 + math.log(scales[1 + index])
        else:
            value = (noise / 4).exp() * scales[1 + index] * (-1 if case == 2 else 1)
        tensors.setdefault(path, value.requires_grad_())

    expected = op.call(x.requires_grad_(), tuple(tensors[p] for p in structure.paths), variant, x.dtype, "torch", {})
    clone, given = clone_module(module, lambda path, _: tensors.get(path)), x.clone()
    for part in clone.modules():
        part.training = case % 2 == 0

    def refuse(reason: Reason, obstacle: Obstacle) -> None:
        if obstacle is Obstacle.EFFECT:
            raise Declined(reason)

    written: list[str] = []  # the first two cases are watched: one in training mode, and one in evaluation mode
    try:
        with contextlib.ExitStack() as watched:
            if case < 2:
                watched.enter_context(PrivateDraws())
                watched.enter_context(watching(clone, reads, refuse, written))
            actual = clone.forward(given)
    except Declined:
        raise
    except Exception as error:
        raise decline("snake_failed", runtime.describe(error)) from None
    if not isinstance(actual, Tensor) or actual.shape != x.shape:
        raise decline("snake_result")
    if not torch.equal(given, x):
        raise decline("snake_writes")
    same_attributes = structure.tensors(clone) is not None and vars(clone).keys() == vars(module).keys()
    if written or not same_attributes or Structure.of(clone) != structure:
        raise decline("snake_state")
    if not _close(expected, actual):
        return False
    if case == 0:
        inputs, weights = (x, *tensors.values()), torch.randn(x.shape, generator=random, dtype=x.dtype)
        found = torch.autograd.grad(actual, inputs, weights, allow_unused=True) if actual.requires_grad else None
        if found is None or not all(map(_close, torch.autograd.grad(expected, inputs, weights), found)):
            raise decline("other_gradients")
    return True


def verify_snake(module: nn.Module, structure: Structure) -> tuple[Variant, Reads]:
    """Return the variant of Snake that the module computes, and guards on what else its code reads.

    Modules name their settings in many ways, so each variant is tried. It declines unless one matches in every case.
    """
    resamplings: Any = itertools.product(RATIOS, CAUSAL) if structure.kernel == "alias_free_snake" else [(2, False)]
    variants = [Variant(log_scale, *resampling) for resampling in resamplings for log_scale in (True, False)]
    # `torch.device` sends every operation through Python, so it is entered only if it changes the default.
    on_cpu = contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
    with torch.inference_mode(False), torch.enable_grad(), on_cpu, torch.autocast("cpu", enabled=False):
        for variant in variants:
            reads = Reads()
            if all(_agrees(module, structure, variant, case, reads) for case in range(len(_TEST_CASES))):
                if reads.queries:
                    raise decline("snake_setting", reads.queries[0].__name__)
                reads.drop_libraries()
                return variant, reads
    raise decline("other_numbers", structure.kernel)
