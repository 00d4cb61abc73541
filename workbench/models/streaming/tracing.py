"""Traces a model for the stream-state pass, until every operation in its graph has a rule or can be measured.

A layer whose operations cannot be followed becomes a single node. If that cannot be measured, the layer around it does,
and in the end the whole model.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...graph import ops
from ...graph.guards.reads import Reads
from ...graph.guards.watcher import watching
from ...graph.ir import Example, Graph
from ...graph.stand_ins import stand_in
from ...graph.streaming.analysis import Analysis
from ...graph.streaming.attention import join_attention
from ...graph.streaming.lengths import Lengths, OtherBranch
from ...graph.streaming.period import MAX_PERIOD, LongerPeriod, period_of_strides
from ...graph.streaming.shapes import BATCH, Frames, fixes_batch, free_batch, is_opaque
from ...graph.tracing import trace
from ...graph.tracing.inlining import ForeignModule, InliningTracer
from ...kernels._common import torch_internals
from ...reasons import REFUSALS, Declined, Reason, decline
from ..state import activation_of
from .calling import Inexact, Model, NoSignal, call_model, other_arguments, owner_of, signal_of, without_effects

_PERIODS, _MAX_PERIODS = 16, 1 << 12  # in a trace. It is made longer only if the model needs that
_FIRST_LENGTH = 24  # frames in the first trace, when the period is not known yet
_WAVEFORM = 15360  # samples in the first trace of an encoder. Most hops divide this number
_MAX_REAL_ELEMENTS = 1 << 26  # in a trace that has to call a layer which is a single node
_FINAL_REFUSALS = REFUSALS - {"mixes_clips"}  # a model that mixes clips is tried again, with its batch as one clip

_clones: ContextVar[dict[int, nn.Module]] = ContextVar("clones", default={})  # noqa: B039
_redirect_lock = threading.RLock()


@contextlib.contextmanager
def _redirected(modules: list[nn.Module], clones: list[nn.Module]) -> Iterator[None]:
    """Make these modules act as their clones in this thread, since a function holds the modules themselves."""

    def redirect(module: nn.Module, name: str) -> Any:
        clone = _clones.get().get(id(module))
        return object.__getattribute__(module, name) if clone is None else getattr(clone, name)

    with _redirect_lock, contextlib.ExitStack() as undo:
        for module, cls in [(module, type(module)) for module in modules]:
            undo.callback(object.__setattr__, module, "__class__", cls)
            module.__class__ = type(cls.__name__, (cls,), {"__getattribute__": redirect, "__module__": cls.__module__})
        undo.callback(_clones.reset, _clones.set(dict(zip(map(id, modules), clones, strict=True))))
        yield


class _Traceable(nn.Module):
    """Holds the outermost modules that a model calls, so that the tracer clones them."""

    def __init__(self, model: Model, roots: list[nn.Module]) -> None:
        super().__init__()
        self.roots, (owner, method), others = nn.ModuleList(roots), owner_of(model), other_arguments(model)

        def call(clones: Any, x: Tensor) -> Any:
            if owner is not None:
                return getattr(clones[0], method)(x, *others)
            with _redirected(roots, list(clones)):
                return model(x)

        self.call = call
        self.__wrapped__ = model if owner is None else None  # the guards follow this attribute, to a function's closure

    def forward(self, x: Tensor) -> Tensor:
        return signal_of(self.call(self.roots, x.clone()))


class _Whole(nn.Module):
    """Calls a model that cannot be traced. If the input `is_stacked`, the model gets each of its rows in turn."""

    def __init__(self, model: Model, is_stacked: bool) -> None:
        super().__init__()
        self.call, self.is_stacked, self.ndim = functools.partial(call_model, model), is_stacked, 0

    def forward(self, x: Tensor) -> Tensor:
        y = torch.stack([self.call(row.clone()) for row in x]) if self.is_stacked else self.call(x.clone())
        self.ndim = self.ndim or y.ndim
        return y if y.ndim == self.ndim else y[None]  # the model may squeeze a batch of one


class FixedBatch(Exception):
    """The model takes only one batch size, or mixes the clips of a batch."""


class Tracing:
    """Analyses a model for inputs like `frames`. It raises Inexact if the model cannot be run in parts.

    After FixedBatch, pass `is_stacked` and frames with one more axis in front, whose one clip is the whole batch.
    """

    def __init__(self, model: Model, frames: Frames, is_stacked: bool = False) -> None:
        self._model, self._frames, self._is_stacked = model, frames, is_stacked
        self._opaque: dict[str, Reason] = {}  # the paths of the layers that are single nodes, with the cause
        self._whole: _Whole | None = None
        self.roots: list[nn.Module] = [owner] if (owner := owner_of(model)[0]) is not None else []
        self.reads = Reads()
        self.single_shape: tuple[int, ...] | None = None  # of the result for one clip, if the graph does not show it
        # Only a waveform, which has few channels, may need to be long.
        self._longest_first_trace = 4 * _MAX_PERIODS // frames.example.numel() + 256
        torch_internals.dynamo()  # the meta device imports it, which must not happen under a dispatch mode
        try:
            self.analysis, self.lengths = self._analyse()
        except Declined as declined:
            reason = declined.reason
            if reason.code == "unbounded" and (cause := self._opaque.get(reason.layer)):
                reason = Reason("not_followed", (self.named(cause),), reason.layer)
            raise Inexact(self.named(reason)) from None
        self.reads.forget_changed()
        self.data_reads.forget_changed()

    def named(self, reason: Reason) -> Reason:
        """Return the reason with its layer as the user knows it, and with that layer's class."""
        _, index, path = [*reason.layer.split(".", 2), "", ""][:3]
        if not index:
            return reason._replace(layer=type(self.roots[0]).__name__ if owner_of(self._model)[0] else "the function")
        kind = type(self.roots[int(index)].get_submodule(path)).__name__
        return reason._replace(layer=f"{path} ({kind})" if path else kind)

    # One graph

    def _trace(self, length: int, shapes_only: bool = False) -> Graph:
        if fixes_batch(graph := self._trace_batch(BATCH, length, shapes_only)):
            free_batch(graph, self._trace_batch(BATCH + 1, length, shapes_only), self._frames.batch_axis)
        return graph

    def _trace_batch(self, batch: int, length: int, shapes_only: bool) -> Graph:
        frames, like = self._frames, self._frames.example
        x = (
            stand_in(frames.shape(batch, length), like.dtype, like.device)
            if shapes_only
            else frames.make(batch, length)
        )
        if self._whole is not None:
            return self._one_node(self._whole, x)
        tracer = functools.partial(InliningTracer, opaque=self._opaque, shapes_only=shapes_only)
        while True:
            traceable = _Traceable(self._model, self.roots.copy())
            try:
                graph = trace(traceable, "__call__", (x,), {}, x.device, self.reads, activation_of, tracer)
            except ForeignModule as foreign:
                self.roots.append(foreign.args[0])
            else:
                join_attention(graph)
                return graph

    @staticmethod
    def _one_node(whole: _Whole, x: Tensor) -> Graph:
        graph = Graph()
        try:
            y = whole(x)
        except Exception as error:
            raise decline("trace_failed", runtime.describe(error)) from error
        call: tuple[Any, ...] = graph.constant(whole), (graph.input("x", example=Example.of(x)),), {}, None
        return graph.finish(
            [graph.call(ops.call_submodule, *call, operation="module", example=Example.of(y), needs_host=True)]
        )

    def _trace_from(self, length: int, limit: int) -> tuple[Graph, int]:
        """Trace the model at this length, or at the first of its doublings that is not too short for the model."""
        while True:
            try:
                return self._trace(length), length
            except Declined as declined:
                if declined.reason.code != "trace_failed" or 2 * length > limit:
                    raise
            length *= 4

    def _trace_at(self, analysis: Analysis, batch: int, length: int) -> Graph:
        has_opaque, periods = any(map(is_opaque, analysis.graph.calls)), length // analysis.shapes.period
        if has_opaque and analysis.field().largest * periods > _MAX_REAL_ELEMENTS:
            raise decline("trace_failed", "it is too long")
        shapes_only = not has_opaque and periods > analysis.shapes.periods
        return self._trace(length, shapes_only) if batch == BATCH else self._trace_batch(batch, length, shapes_only)

    # The search

    def _first_length(self) -> int:
        """Guess an encoder's period from the strides of its modules, to save a trace."""
        strides = [part.stride[0] for root in self.roots for part in root.modules() if isinstance(part, nn.Conv1d)]
        is_waveform = self._frames.example.is_floating_point() and self._frames.example.numel() <= 4
        return _WAVEFORM if is_waveform and math.prod(strides) >= 256 and self._whole is None else _FIRST_LENGTH

    def _analyse_graph(self) -> tuple[Analysis, Lengths]:
        graph, length = self._trace_from(first := self._first_length(), self._longest_first_trace)
        period, remainder = period_of_strides(graph), 0
        while True:
            if length % period or length < 8 * period or length == first > 64 * period:
                graph, length = self._trace_from(_PERIODS * period, _MAX_PERIODS * period)
            try:
                analysis = Analysis(graph, self._frames, period, length // period)
                self.data_reads = self.reads.without_libraries()  # further traces would mostly repeat these
                return analysis, Lengths(analysis, functools.partial(self._trace_at, analysis))
            except LongerPeriod as longer:
                if (period := period * longer.args[0]) > MAX_PERIOD:
                    raise decline("uses_position") from None
            except OtherBranch as branch:
                if remainder or not branch.frames:
                    raise
                remainder = branch.frames  # a branch that pads or crops such a clip often suits every clip
                graph = self._trace(length + remainder)

    def _make_opaque(self, cause: Reason) -> bool:
        """Make the innermost layer around the cause that is not yet a single node into one, and all of its class."""
        modules, path = dict(_Traceable(self._model, self.roots).named_modules(remove_duplicate=False)), cause.layer
        cause = self._opaque.get(path, cause)
        while path and (path in self._opaque or isinstance(modules[path], nn.ModuleList | nn.ModuleDict)):
            path = path.rpartition(".")[0]
        if path.count(".") < 2:
            self._opaque[""] = cause
            return False
        kind = type(modules[path])
        alike = [name for name, part in modules.items() if type(part) is kind is not nn.Sequential]
        self._opaque |= dict.fromkeys([path, *alike], cause)
        return True

    def _analyse(self) -> tuple[Analysis, Lengths]:
        has_warmed_up = False
        while not self._is_stacked:
            try:
                return self._analyse_graph()
            except Declined as declined:
                reason = declined.reason
            if reason.code == "keeps_state" and not has_warmed_up:  # a library may only be filling a cache
                has_warmed_up, self.reads = True, Reads()
                with contextlib.suppress(Exception), without_effects():
                    call_model(self._model, self._frames.make(1, _FIRST_LENGTH))
                continue
            if reason.code == "writes_input":
                raise decline("changes_state", layer=reason.layer)
            if reason.code in _FINAL_REFUSALS:
                raise Declined(reason)
            if reason.code in ("trace_failed", "mixes_clips") or not self._make_opaque(reason):
                break
        return self._analyse_whole()

    def _analyse_whole(self) -> tuple[Analysis, Lengths]:
        """Measure the model as one operation. What its calls change is put back."""
        self._whole = _Whole(self._model, self._is_stacked)
        with without_effects(), watching(self._model, Reads(), undone=[]):
            self.single_shape = self._shape_for_one_clip()
            try:
                return self._analyse_graph()
            except Declined as declined:
                if declined.reason.code in _FINAL_REFUSALS:
                    raise
                if not self._is_stacked:
                    raise FixedBatch from None
                problem = runtime.describe(declined.__cause__) if declined.__cause__ else declined.reason
                raise decline("some_lengths", problem) from None

    def _shape_for_one_clip(self) -> tuple[int, ...]:
        length = _FIRST_LENGTH
        while True:
            x = self._frames.make(1, length)
            try:
                return tuple(call_model(self._model, x[0] if self._is_stacked else x).shape[:-1])
            except NoSignal:
                raise
            except Exception as error:  # too short, or the input is wrong at every length
                if 2 * length > self._longest_first_trace:
                    if not self._is_stacked:
                        raise FixedBatch from None
                    problem = f"the model fails on frames of {x.dtype} {list(x.shape[1:])}, and on fewer"
                    raise ValueError(f"{problem} ({runtime.describe(error)})") from error
            length *= 4
