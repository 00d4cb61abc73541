"""One step of Whisper's search. The functions are private, take contiguous tensors, and check nothing."""

from torch import Tensor

from .. import Kernel
from . import reference
from .reference import Beams, DecodeState, LogitFilters

_MAX_KERNEL_BEAMS = 16  # one program holds a clip's beams in registers

_GREEDY = Kernel(__name__, reference.greedy_step, "greedy_step")
_BEAM = Kernel(__name__, reference.beam_step, "beam_step", fits=lambda backend, *arguments: backend == "triton")


def greedy_step(logits: Tensor, filters: LogitFilters, state: DecodeState, backend: str | None = None) -> None:
    """Filter `logits` [rows, vocabulary], and append each row's most likely token to `state`."""
    _GREEDY.run(backend, logits, filters, state)


def beam_step(
    logits: Tensor, filters: LogitFilters, state: DecodeState, beams: Beams, backend: str | None = None
) -> None:
    """Filter `logits` [rows, vocabulary], and replace each clip's beams with their best continuations."""
    _BEAM.run(backend if beams.size <= _MAX_KERNEL_BEAMS else "torch", logits, filters, state, beams)
