"""Traces a model for the stream-state pass, until every operation in its graph has a rule or can be measured.

A layer whose operations cannot be followed becomes a single node. If that cannot be measured, the layer around it does,
and in the end the whole model.
"""

import contextlib
import functools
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
from ...graph.streaming.analysis import Analysis, LongerPeriod, period_of_strides
from ...graph.streaming.attention import join_attention
from ...graph.streaming.lengths import Lengths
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
        self.call = lambda clones, x: getattr(clones[0], method)(x, *others) if owner is not None else model(x)

    def forward(self, x: Tensor) -> Tensor:
        return signal_of(self.call(self.roots, x.clone()))


class _Whole(nn.Module):
    """Calls a model that cannot be traced. With `by_clip`, it gets the clips of a batch one by one."""

    def __init__(self, model: Model, by_clip: bool) -> None:
        super().__init__()
        self.call, self.by_clip, self.ndim = functools.partial(call_model, model), by_clip, 0

    def forward(self, x: Tensor) -> Tensor:
        y = torch.stack([self.call(clip.clone()) for clip in x.split(1)]) if self.by_clip else self.call(x.clone())
        self.ndim = self.ndim or y.ndim
        return y if y.ndim == self.ndim else y[None]  # the model may squeeze a batch of one


class Tracing:
    """Analyses a model for inputs like `frames`. It raises Inexact if the model cannot be run in parts."""

    def __init__(self, model: Model, frames: Frames) -> None:
        self._model, self._frames, self._opaque = model, frames, set[str]()
        self._whole: _Whole | None = None
        self.roots: list[nn.Module] = [owner] if (owner := owner_of(model)[0]) is not None else []
        self.reads = Reads()
        self.single_shape: tuple[int, ...] | None = None  # of the result for one clip, if the graph does not show it
        torch_internals.dynamo()  # the meta device imports it, which must not happen under a dispatch mode
        try:
            self.analysis, self.lengths = self._analyse()
        except Declined as declined:
            raise Inexact(self.named(declined.reason)) from None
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
        like = self._frames.example
        x = (
            stand_in(self._frames.shape(batch, length), like.dtype, like.device)
            if shapes_only
            else self._frames.make(batch, length)
        )
        if self._whole is not None:
            return self._one_node(self._whole, x)
        tracer = functools.partial(InliningTracer, opaque=self._opaque, shapes_only=shapes_only)
        while True:
            traceable = _Traceable(self._model, self.roots)
            if owner_of(self._model)[0] is None:
                traceable.call = functools.partial(self._call_on_clones, traceable.call, self.roots.copy())
            try:
                graph = trace(traceable, "__call__", (x,), {}, x.device, self.reads, activation_of, tracer)
            except ForeignModule as foreign:
                self.roots.append(foreign.args[0])
            else:
                join_attention(graph)
                return graph

    @staticmethod
    def _call_on_clones(call: Any, roots: list[nn.Module], clones: Any, x: Tensor) -> Any:
        with _redirected(roots, list(clones)):
            return call(clones, x)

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

    def _trace_at(self, analysis: Analysis, periods: int) -> Graph:
        has_opaque = any(map(is_opaque, analysis.graph.calls))
        if has_opaque and analysis.field().largest * periods > _MAX_REAL_ELEMENTS:
            raise decline("trace_failed", "it is too long")
        return self._trace(
            periods * analysis.shapes.period, shapes_only=not has_opaque and periods > analysis.shapes.periods
        )

    # The search

    def _analyse_graph(self) -> tuple[Analysis, Lengths]:
        like = self._frames.example
        is_waveform = like.is_floating_point() and like.numel() <= 4 and self._whole is None
        graph, length = self._trace_from(_WAVEFORM if is_waveform else _FIRST_LENGTH, self._longest_first_trace())
        period = period_of_strides(graph)
        while True:
            if length % period or (is_waveform and not 8 <= length // period <= 64) or length < 8 * period:
                graph, length = self._trace_from(_PERIODS * period, _MAX_PERIODS * period)
            try:
                analysis = Analysis(graph, self._frames, period, length // period)
            except LongerPeriod as longer:
                period *= longer.args[0]
            else:
                self.data_reads = self.reads.without_libraries()  # further traces would mostly repeat these
                return analysis, Lengths(analysis, functools.partial(self._trace_at, analysis))

    def _make_opaque(self, path: str) -> bool:
        """Make the innermost layer at `path` that is not yet a single node into one, and all others of its class."""
        modules = dict(_Traceable(self._model, self.roots).named_modules(remove_duplicate=False))
        while path and (path in self._opaque or isinstance(modules[path], nn.ModuleList | nn.ModuleDict)):
            path = path.rpartition(".")[0]
        if path.count(".") < 2:
            return False
        kind = type(modules[path])
        self._opaque |= {path} | {name for name, part in modules.items() if type(part) is kind is not nn.Sequential}
        return True

    def _analyse(self) -> tuple[Analysis, Lengths]:
        while True:
            try:
                return self._analyse_graph()
            except Declined as declined:
                reason = declined.reason
            if reason.code == "writes_input":
                raise decline("changes_state", layer=reason.layer)
            if reason.code in REFUSALS:
                raise Declined(reason)
            if reason.code == "trace_failed" or not self._make_opaque(reason.layer):
                return self._analyse_whole(reason)

    def _analyse_whole(self, cause: Reason) -> tuple[Analysis, Lengths]:
        """Measure the model as one operation. What its calls change is put back."""
        with without_effects(), watching(self._model, Reads(), undone=[]):
            self.single_shape = self._shape_for_one_clip()
            for by_clip in (False, True):
                self._whole = _Whole(self._model, by_clip)
                try:
                    return self._analyse_graph()
                except Declined as declined:
                    reason = declined.reason
                if reason.code in REFUSALS and reason.code != "mixes_clips":
                    break
        raise decline("not_followed", self.named(cause)) if reason.code == "unbounded" else Declined(reason)

    def _shape_for_one_clip(self) -> tuple[int, ...]:
        length, limit = _FIRST_LENGTH, self._longest_first_trace()
        while True:
            try:
                return tuple(call_model(self._model, self._frames.make(1, length)).shape[:-1])
            except NoSignal:
                raise
            except Exception as error:  # too short, or the input is wrong at every length
                if 2 * length > limit:
                    given = f"{self._frames.example.dtype} {self._frames.shape(1, length)}"
                    raise ValueError(
                        f"the model fails on frames of {given}, and on fewer ({runtime.describe(error)})"
                    ) from error
            length *= 4

    def _longest_first_trace(self) -> int:
        return (
            4 * _MAX_PERIODS // self._frames.example.numel() + 256
        )  # only waveforms, with few channels, need to be long
