"""Whisper's greedy choice of the next token, for contiguous tensors. It is private, so nothing is checked."""

from torch import Tensor

from ... import runtime
from .. import kernels
from . import reference


def take_the_best(logits: Tensor, rules: reference.Rules, lines: reference.Lines, backend: str | None = None) -> None:
    def run(chosen: str) -> None:
        if chosen == "torch":
            return reference.take_the_best(logits, rules, lines)
        plans = kernels(__name__, chosen).plan(logits, rules, lines)
        for launch, plan in [(plan.bind(), plan) for plan in plans]:  # both are built before either changes anything
            launch(*plan.tensors)

    runtime.on_backend(backend, logits.device, logits.dtype, run) if backend or logits.is_cuda else run("torch")
