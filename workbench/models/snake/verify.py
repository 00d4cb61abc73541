"""Confirms by its numbers that a module computes what our kernel does.

The module itself is never run or changed. A twin with random tensors is, on the CPU, so that this works for
a model on any device, with uninitialised weights, or with parts that cannot be copied.
"""

import math

import torch
from torch import Tensor, nn

from ... import runtime
from ...kernels.snake import op
from .._common.class_swap import Path, twin_of
from .structure import Structure, Unsure

# Length, size of x, and sizes of α and β. The extremes expose a clamp, and the smallest β another epsilon.
# αx stays moderate, so that rounding cannot pass for a difference.
_TRIALS = (
    (37, 1.0, 1.0, 1.0),
    (1, 1.0, 1.0, 1.0),
    (2, 1.0, 1.0, 1.0),
    (16, 1e5, 1e-5, 1e-5),
    (16, 1e-3, 1e3, 1e3),
    (16, 1.0, 1.0, 1e-8),
)
_TOLERANCE = 1e-4


def _close(ours: Tensor | None, theirs: Tensor | None) -> bool:
    return ours is not None and theirs is not None and bool((ours - theirs).norm() <= _TOLERANCE * ours.norm())


def _agrees(module: nn.Module, structure: Structure, log_scale: bool, trial: int) -> bool:
    length, *sizes = _TRIALS[trial]
    random = torch.Generator().manual_seed(trial)
    channels = math.prod(structure.shapes[0])
    x = sizes[0] * torch.randn(2, channels, length + (length == channels > 2), generator=random, dtype=torch.float32)
    tensors: dict[Path, Tensor] = {}
    for index, (path, shape) in enumerate(zip(structure.paths, structure.shapes, strict=True)):
        noise = torch.randn(shape, generator=random, dtype=torch.float32)
        if index >= 2:
            value = noise / 4  # a lopsided filter, so that a reversed or ignored one shows
        elif log_scale:
            value = noise / 4 + math.log(sizes[1 + index])
        else:
            value = (noise / 4).exp() * sizes[1 + index] * (-1 if trial == 2 else 1)
        tensors.setdefault(path, value.requires_grad_())

    ours = op.call(x.requires_grad_(), tuple(tensors[p] for p in structure.paths), log_scale, x.dtype, "torch", {})
    twin, given = twin_of(module, lambda path, _: tensors.get(path)), x.clone()
    for part in twin.modules():
        part.training = trial % 2 == 0
    try:
        theirs = twin.forward(given)
    except Exception as error:
        raise Unsure(f"it does not run on a [batch, channels, time] tensor ({runtime.describe(error)})") from None
    if not isinstance(theirs, Tensor) or theirs.shape != x.shape:
        raise Unsure("it does not return one tensor of its input's shape")
    if not torch.equal(given, x):
        raise Unsure("it writes to its input")
    if structure.tensors(twin) is None or vars(twin).keys() != vars(module).keys() or Structure.of(twin) != structure:
        raise Unsure("it keeps state between calls")
    if not _close(ours, theirs):
        return False
    if trial == 0:
        inputs, weights = (x, *tensors.values()), torch.randn(x.shape, generator=random, dtype=x.dtype)
        found = torch.autograd.grad(theirs, inputs, weights, allow_unused=True) if theirs.requires_grad else None
        if found is None or not all(map(_close, torch.autograd.grad(ours, inputs, weights), found)):
            raise Unsure("its gradients differ from Snake's")
    return True


def log_scale_of(module: nn.Module, structure: Structure) -> bool:
    """Whether the module stores logarithms. Raises Unsure unless it matches the kernel in every trial."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        for log_scale in (True, False):
            if all(_agrees(module, structure, log_scale, trial) for trial in range(len(_TRIALS))):
                return log_scale
    raise Unsure(f"its numbers differ from {structure.kernel}'s: another formula, epsilon or padding")
