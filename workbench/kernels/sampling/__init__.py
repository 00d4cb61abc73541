"""One step of Whisper's search. The functions are private, take contiguous tensors, and check nothing."""

from typing import Any

from torch import Tensor

from ... import runtime
from .. import load_backend
from . import reference
from .reference import Beams, DecodeState, LogitFilters

_MAX_KERNEL_BEAMS = 16  # one program holds a clip's beams in registers


def _run(name: str, backend: str | None, logits: Tensor, *arguments: Any) -> None:
    def run(chosen: str) -> None:
        if chosen == "numba" and name == "greedy_step":
            return load_backend(__name__, chosen).greedy_step(logits, *arguments)
        if chosen != "triton":
            return getattr(reference, name)(logits, *arguments)
        launches = getattr(load_backend(__name__, chosen), name)(logits, *arguments)
        bound = [launch.bind() for launch in launches]  # compile both first, so a failure leaves the state untouched
        bound[0](*launches[0].tensors)
        try:
            bound[1](*launches[1].tensors)
        except runtime.BackendError:
            arguments[1].position.sub_(1)  # the first launch has advanced it, and so will the fallback
            raise

    runtime.run_on_backend(backend, logits.device, logits.dtype, run)


def greedy_step(logits: Tensor, filters: LogitFilters, state: DecodeState, backend: str | None = None) -> None:
    _run("greedy_step", backend, logits, filters, state)


def beam_step(
    logits: Tensor, filters: LogitFilters, state: DecodeState, beams: Beams, backend: str | None = None
) -> None:
    _run("beam_step", backend if beams.size <= _MAX_KERNEL_BEAMS else "torch", logits, filters, state, beams)
