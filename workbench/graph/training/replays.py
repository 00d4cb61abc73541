"""Decides which calls of a training graph run from CUDA graphs, and captures and replays both of their passes."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import runtime
from ...kernels._common.tables import Indirect
from ..cuda_graphs import GraphPool
from ..engine import may_use_cublas
from ..ir import Graph, meta, tensors_in
from ..ops import NoiseBuffers, is_noise
from ..passes.outlining import key_of
from ..program import Program, observer
from . import ops
from .captures import Arenas, Capture, copies
from .programs import Given, Pass, Programs

# A shape is captured once it has had this many of the latest calls. Random lengths then never take up an arena.
RECURRING, _LATEST = 4, 8
_MAX_CAPTURES = 16  # of one graph's forward pass
_HEADROOM = 4  # times what a call saves: for its arena, the backward pool, and the rest of the step
Directly = Callable[[Program], list[Any]]  # runs a pass with this program, without a CUDA graph of ours


class _Captured(NamedTuple):
    """Holds the CUDA graphs of one shape in one arena. A backward pass whose capture has failed has None."""

    forward: Capture
    noise: NoiseBuffers
    backward: dict[Given, Capture | None]


class Saved:
    """Holds what one call saves. Autograd frees it with its own saved tensors, and that frees the call's arena."""

    values: list[Any]
    shape: Hashable = None
    captured: _Captured | None = None
    forked = False  # whether it ran on several streams, within the user's own capture
    watched: list[Tensor]  # the tensors that the backward graph reads, and that the user can write to
    state: object  # their versions and addresses


def fits_capture(graph: Graph) -> bool:
    return not any(meta(node).needs_host or (meta(node).random and not is_noise(node)) for node in graph.calls)


def _is_export(output: Any) -> bool:
    return getattr(output, "target", None) is ops.export


class Replays:
    def __init__(self, fused: Graph, programs: Programs, arenas: Arenas) -> None:
        self._programs, self._arenas, self._card = programs, arenas, arenas.card
        self._uses_cublas = any(map(may_use_cublas, fused.calls))
        self._latest = deque[Hashable](maxlen=_LATEST)
        # For the latest shapes that have run without a CUDA graph: their noise, and the bytes that they saved.
        self._warm_ups: dict[Hashable, tuple[NoiseBuffers, int]] = {}
        self._captured: dict[Hashable, _Captured | None] = {}  # by shape and arena

    def _user_captures(self) -> bool:
        return self._card.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _may_replay(self) -> bool:
        """A profile must see each node, and the user's own capture cannot hold a replay."""
        return not observer.get() and not self._user_captures()

    def _forked(self, run: Pass, directly: Directly) -> list[Any]:
        """Run a pass within the user's own capture, with the parallel branches that ours would have."""
        assert self._card.graphs.pool
        with self._card.graphs.pool.forking():
            return directly(run.parallel)

    def _capture(
        self, run: Pass, function: Callable[..., Any], inputs: Sequence[Any], slots: Tensor, pool: GraphPool
    ) -> Any:
        try:
            if self._uses_cublas:
                self._card.keep_workspaces_apart()
            return Capture(function, inputs, slots, pool, len(run.graph.calls))
        except RuntimeError as error:
            runtime.warn_once(f"training without a CUDA graph, as the capture failed: {runtime.describe(error)}")
            return None

    def _new_slots(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int64, device=self._card.device)

    def _capture_forward(self, inputs: Sequence[Tensor], noise: NoiseBuffers, pool: GraphPool) -> _Captured | None:
        run, slots = self._programs.forward, self._new_slots(len({*filter(_is_export, self._programs.outputs)}))

        def function(buffers: list[Any]) -> list[Any]:
            with noise.in_use():
                return run.parallel([*buffers, slots])

        capture = self._capture(run, function, inputs, slots, pool)
        return capture and _Captured(capture, noise, {})

    def _replay_forward(self, inputs: Sequence[Tensor], saved: Saved) -> list[Any] | None:
        if not (arena := self._arenas.free()):
            return None
        is_due = self._latest.count(saved.shape) >= RECURRING and saved.shape in self._warm_ups
        if (key := (saved.shape, arena)) not in self._captured and is_due and len(self._captured) < _MAX_CAPTURES:
            noise, nbytes = self._warm_ups[saved.shape]
            has_room = self._card.free_bytes() > _HEADROOM * nbytes
            self._captured[key] = self._capture_forward(inputs, noise.like(), arena.pool) if has_room else None
            if not has_room:
                runtime.warn_once("training without CUDA graphs, as the GPU has too little memory left for them")
        if not (captured := self._captured.get(key)):
            return None
        arena.give_to(saved)
        saved.captured, results, count = captured, captured.forward.results, len(self._programs.outputs)
        indirect = {each.slot.storage_offset(): each for each in results[:count] if isinstance(each, Indirect)}
        new = [captured.forward.slots.new_empty(each.shape, dtype=each.dtype) for _, each in sorted(indirect.items())]
        captured.noise.refill()
        captured.forward.replay(list(inputs), new)
        outputs = [new[x.slot.storage_offset()] if isinstance(x, Indirect) else x for x in copies(results[:count])]
        saved.values = results[count:]
        return outputs

    def forward(self, inputs: Sequence[Tensor], saved: Saved, directly: Directly) -> list[Any]:
        """Return the outputs and fill in `saved`, from a CUDA graph or else by calling `directly`."""
        run, is_on_card = self._programs.forward, all(each.device == self._card.device for each in inputs)
        if not (is_on_card and self._may_replay()):
            saved.forked = is_on_card and self._user_captures() and self._card.may_fork()
            return self._forked(run, directly) if saved.forked else directly(run.direct)
        saved.shape = key_of(inputs, self._card.device)
        with self._card.graphs.exclusive():
            self._latest.append(saved.shape)
            if (outputs := self._replay_forward(inputs, saved)) is not None:
                return outputs
        with (noise := NoiseBuffers()).in_use():
            outputs = directly(run.direct)
        if saved.shape not in self._warm_ups:
            self._warm_ups = {shape: each for shape, each in self._warm_ups.items() if shape in self._latest}
            self._warm_ups[saved.shape] = noise, sum(each.nbytes for each in tensors_in(saved.values))
        return outputs

    def _replay_backward(
        self, captures: dict[Given, Any], run: Pass, given: dict[int, Tensor], values: list[Any], is_warm: bool
    ) -> Any:
        grads = [(grad.contiguous(), _is_export(self._programs.outputs[at])) for at, grad in given.items()]
        indirect, buffered = ([grad for grad, is_image in grads if is_image == wanted] for wanted in (True, False))
        if (key := tuple(given)) not in captures and is_warm:
            free = iter((slots := self._new_slots(len(indirect))).split(1))
            inputs = [Indirect(tuple(x.shape), x.dtype, next(free)) if is_image else x for x, is_image in grads]
            pool = self._card.backward_pool
            captures[key] = self._capture(run, lambda buffers: run.parallel(buffers + values), inputs, slots, pool)
        if capture := captures.get(key):
            capture.replay(buffered, indirect)
        return capture and copies(capture.results)

    def backward(
        self, saved: Saved, run: Pass, given: dict[int, Tensor], values: list[Any], directly: Directly
    ) -> list[Any]:
        """Return the gradients for these gradients and saved values, from a CUDA graph or else from `directly`."""
        results = self._forked(run, directly) if saved.forked and self._user_captures() else None
        if saved.captured:
            with self._card.graphs.exclusive():
                if self._may_replay():
                    is_warm = saved.shape in run.warm
                    results = self._replay_backward(saved.captured.backward, run, given, values, is_warm)
                results = results or directly(run.direct)
        results = results or directly(run.direct)
        if saved.shape not in run.warm:
            run.warm = {*run.warm.intersection(self._latest), saved.shape}
        return results
