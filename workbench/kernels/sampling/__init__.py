"""Whisper's greedy sampling step. The function is private, takes contiguous tensors, and checks nothing."""

from torch import Tensor

from ... import runtime
from .. import load_backend
from . import reference


def greedy_step(
    logits: Tensor, filters: reference.LogitFilters, state: reference.DecodeState, backend: str | None = None
) -> None:
    def run(chosen: str) -> None:
        if chosen == "torch":
            return reference.greedy_step(logits, filters, state)
        launches = load_backend(__name__, chosen).make_launches(logits, filters, state)
        bound = [launch.bind() for launch in launches]  # compile both first, so a failure leaves the state untouched
        for function, launch in zip(bound, launches, strict=True):
            function(*launch.tensors)

    runtime.run_on_backend(backend, logits.device, logits.dtype, run) if backend or logits.is_cuda else run("torch")
