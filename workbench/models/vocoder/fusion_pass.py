"""The fusion pass: turns a traced graph into convolutions, usually with one kernel between two of them.

Biases and residuals are not added where the model adds them. They stay pending until an operation needs the sum, and
`fused_add_snake` then adds them in the same pass as the activation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.add_snake import MAX_TERMS, AddSnakeArgs, fused_add_snake
from .._common.observers import observers
from .convolution import convolve
from .graph import Activation, Add, Convolution, Divide, Graph, Length, Pointwise


class Step(NamedTuple):
    """Signals are [B, C, 1, T] and channels-last, and lie in numbered slots. Slot 0 is the input."""

    run: Callable[..., Sequence[Tensor]]  # (frames, *sources) -> targets
    sources: tuple[int, ...]
    targets: tuple[int, ...]
    weights: tuple[Tensor, ...]  # they tell a profile which layer this is
    dead: tuple[int, ...] = ()  # slots that no later step reads


class _PendingSum(NamedTuple):
    slots: tuple[int, ...]
    biases: tuple[Tensor, ...] = ()
    zero_padded: bool = False  # it is one tensor, with zeros past the signal's true length


def _convolve(operation: Convolution, frames: Tensor, x: Tensor) -> tuple[Tensor]:
    return (convolve(operation, x),)


def _add_snake_step(
    total: _PendingSum, length: Length, activation: Activation, divisor: int, keep_sum: bool
) -> Callable[..., Sequence[Tensor]]:
    def run(frames: Tensor, *terms: Tensor) -> Sequence[Tensor]:
        biases, parameters = (tuple(map(Tensor.contiguous, each)) for each in (total.biases, activation.parameters))
        args = AddSnakeArgs(terms, biases, divisor, parameters, activation.log_scale, frames, *length)
        return fused_add_snake(args, keep_sum)[: 1 + keep_sum]

    return run


def _pointwise(operation: Pointwise, frames: Tensor, x: Tensor) -> tuple[Tensor]:
    return (operation.function(x).contiguous(memory_format=torch.channels_last),)


def fuse(graph: Graph, *, fuse_adds: bool = True) -> list[Step]:
    """The output is the last step's first target. With `fuse_adds=False`, every addition is a kernel of its own."""
    steps: list[Step] = []
    sums = [_PendingSum((0,))]
    last_reader = {source: index for index, node in enumerate(graph) for source in node.sources}

    def emit(
        run: Callable[..., Sequence[Tensor]], sources: tuple[int, ...], weights: tuple[Tensor, ...] = (), count: int = 1
    ) -> tuple[int, ...]:
        steps.append(Step(run, sources, tuple(2 * len(steps) + 1 + each for each in range(count)), weights))
        return steps[-1].targets

    def emit_add_snake(
        index: int, activation: Activation | None = None, divisor: int = 1, keep_sum: bool = False
    ) -> list[_PendingSum]:
        activation = activation or Activation((), False)
        run = _add_snake_step(sums[index], graph[index].length, activation, divisor, keep_sum)
        slots = emit(run, sums[index].slots, activation.parameters, 1 + keep_sum)
        return [_PendingSum((slot,), zero_padded=True) for slot in slots]

    def materialise(index: int, *, zero_padded: bool = False) -> tuple[int, ...]:
        total = sums[index]
        if len(total.slots) > 1 or total.biases or (zero_padded and not total.zero_padded):
            (sums[index],) = emit_add_snake(index)
        return sums[index].slots

    for index, (operation, sources, _, _) in enumerate(graph[1:], 1):
        source = sources[0]
        if isinstance(operation, Convolution):
            padded = materialise(source, zero_padded=True)
            slots = emit(functools.partial(_convolve, operation), padded, (operation.weight.tensor,))
            sums.append(_PendingSum(slots, () if operation.bias is None else (operation.bias,)))
        elif isinstance(operation, Activation):
            keep_sum = len(sums[source].slots) > 1 and last_reader[source] > index
            result, *kept = emit_add_snake(source, operation, keep_sum=keep_sum)
            sums[source] = kept[0] if keep_sum else sums[source]
            sums.append(result)
        elif isinstance(operation, Add):
            while sum(len(sums[each].slots) for each in sources) > MAX_TERMS:
                materialise(max(sources, key=lambda each: len(sums[each].slots)))
            left, right = (sums[each] for each in sources)
            sums.append(_PendingSum(left.slots + right.slots, left.biases + right.biases))
        elif isinstance(operation, Divide):
            sums += emit_add_snake(source, divisor=operation.divisor)
        elif isinstance(operation, Pointwise):
            sums.append(_PendingSum(emit(functools.partial(_pointwise, operation), materialise(source))))
        if not fuse_adds or index == len(graph) - 1:
            materialise(index)

    last_step = {slot: number for number, step in enumerate(steps) for slot in step.sources}
    return [
        step._replace(dead=tuple({slot for slot in step.sources if last_step[slot] == number}))
        for number, step in enumerate(steps)
    ]


def _run(step: Step, frames: Tensor, signals: list[Tensor]) -> Sequence[Tensor]:
    if not observers:
        return step.run(frames, *signals)
    with observers[0].step(step.weights, signals):
        signals += (outputs := step.run(frames, *signals))
    return outputs


def execute(steps: Sequence[Step], x: Tensor, frames: Tensor) -> Tensor:
    slots = {0: x}
    for step in steps:
        slots.update(zip(step.targets, _run(step, frames, [slots[slot] for slot in step.sources]), strict=True))
        for slot in step.dead:
            del slots[slot]
    return slots[steps[-1].targets[0]]
