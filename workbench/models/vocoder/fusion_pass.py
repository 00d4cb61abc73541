"""The pass: turns a graph into convolutions with at most one kernel between them.

A bias or a residual is not added where the model adds it. It stays pending until something needs the sum, and the join
kernel then adds it on its way to the activation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.add_snake import TERMS, Join, join
from .convolution import convolve
from .graph import Activation, Add, Convolution, Divide, Graph, Length, Pointwise


class Step(NamedTuple):
    """Signals are [B, C, 1, T] and channels-last, and lie in numbered slots. Slot 0 is the input."""

    run: Callable[..., Sequence[Tensor]]  # from the true number of frames and the sources, to the targets
    sources: tuple[int, ...]
    targets: tuple[int, ...]
    spent: tuple[int, ...] = ()  # slots that no later step reads


class _Sum(NamedTuple):
    slots: tuple[int, ...]
    biases: tuple[Tensor, ...] = ()
    clean: bool = False  # nothing is pending, and it is zero past its end


def _convolve(operation: Convolution, frames: Tensor, x: Tensor) -> tuple[Tensor]:
    return (convolve(operation, x),)


def _joining(
    total: _Sum, length: Length, activation: Activation, divisor: int, keep: bool
) -> Callable[..., Sequence[Tensor]]:
    def run(frames: Tensor, *terms: Tensor) -> Sequence[Tensor]:
        biases, parameters = (tuple(map(Tensor.contiguous, each)) for each in (total.biases, activation.parameters))
        return join(Join(terms, biases, divisor, parameters, activation.log_scale, frames, *length), keep)[: 1 + keep]

    return run


def _apply(operation: Pointwise, frames: Tensor, x: Tensor) -> tuple[Tensor]:
    return (operation.function(x).contiguous(memory_format=torch.channels_last),)


def schedule(graph: Graph, *, fold: bool = True) -> list[Step]:
    """The last step's first target is the output. `fold=False` adds everything at once, to show what folding gains."""
    steps: list[Step] = []
    sums = [_Sum((0,))]
    last_reader = {source: index for index, node in enumerate(graph) for source in node.sources}

    def emit(run: Callable[..., Sequence[Tensor]], sources: tuple[int, ...], count: int = 1) -> tuple[int, ...]:
        steps.append(Step(run, sources, tuple(2 * len(steps) + 1 + each for each in range(count))))
        return steps[-1].targets

    def joined(index: int, activation: Activation | None = None, divisor: int = 1, keep: bool = False) -> list[_Sum]:
        run = _joining(sums[index], graph[index].length, activation or Activation((), False), divisor, keep)
        return [_Sum((slot,), clean=True) for slot in emit(run, sums[index].slots, 1 + keep)]

    def settled(index: int, *, clean: bool = False) -> tuple[int, ...]:
        total = sums[index]
        if len(total.slots) > 1 or total.biases or (clean and not total.clean):
            (sums[index],) = joined(index)
        return sums[index].slots

    for index, (operation, sources, _, _) in enumerate(graph[1:], 1):
        source = sources[0]
        if isinstance(operation, Convolution):
            slots = emit(functools.partial(_convolve, operation), settled(source, clean=True))
            sums.append(_Sum(slots, () if operation.bias is None else (operation.bias,)))
        elif isinstance(operation, Activation):
            keep = len(sums[source].slots) > 1 and last_reader[source] > index
            result, *kept = joined(source, operation, keep=keep)
            sums[source] = kept[0] if keep else sums[source]
            sums.append(result)
        elif isinstance(operation, Add):
            while sum(len(sums[each].slots) for each in sources) > TERMS:
                settled(max(sources, key=lambda each: len(sums[each].slots)))
            left, right = (sums[each] for each in sources)
            sums.append(_Sum(left.slots + right.slots, left.biases + right.biases))
        elif isinstance(operation, Divide):
            sums += joined(source, divisor=operation.divisor)
        elif isinstance(operation, Pointwise):
            sums.append(_Sum(emit(functools.partial(_apply, operation), settled(source))))
        if not fold or index == len(graph) - 1:
            settled(index)

    last_step = {slot: number for number, step in enumerate(steps) for slot in step.sources}
    return [
        step._replace(spent=tuple({slot for slot in step.sources if last_step[slot] == number}))
        for number, step in enumerate(steps)
    ]


def execute(steps: Sequence[Step], x: Tensor, frames: Tensor) -> Tensor:
    slots = {0: x}
    for run, sources, targets, spent in steps:
        slots.update(zip(targets, run(frames, *[slots[slot] for slot in sources]), strict=True))
        for slot in spent:
            del slots[slot]
    return slots[steps[-1].targets[0]]
