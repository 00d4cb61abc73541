"""Holds what is known about running one model in parts: its analysis, its streams' state, and its engines."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Hashable, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ... import runtime
from ...graph.cuda_graphs import global_settings
from ...graph.engine import WeightNorms
from ...graph.guards.modules import StrictGuards
from ...graph.ir import example
from ...graph.passes import optimise
from ...graph.streaming.engine import PlainProgram, StreamEngine
from ...graph.streaming.pool import Pool
from ...graph.streaming.rewrite import StreamGraph
from ...graph.streaming.shapes import BATCH, Frames
from ...graph.streaming.state import Step
from ...reasons import Declined
from ...runtime import select_backend
from ..state import installed_state, state_of
from .calling import Inexact, Model, call_model, identity_of, owner_of, without_effects
from .tracing import FixedBatch, Tracing

# The most elements in one call's largest intermediate. A GPU needs long signals to be busy, and a CPU does not.
MAX_ELEMENTS = {"cuda": 1 << 26, "cpu": 1 << 23}

_plans_of_functions = weakref.WeakValueDictionary[Hashable, "Plan"]()
_lock = threading.RLock()


class Plan:
    """Analyses a model for one input shape, dtype and device, and builds its engines when they are first needed."""

    def __init__(self, model: Model, frames: Frames, is_stacked: bool = False) -> None:
        self.is_stacked = is_stacked  # whether a whole batch counts as one clip, on an axis in front of its own
        self.settings: object = global_settings()
        self.frames, self.device, self.lock, self.pool = frames, frames.example.device, threading.RLock(), Pool()
        self.identity, self.engines = identity_of(model), dict[str, Any]()
        self._function = model if owner_of(model)[0] is None else None  # its identity is valid only while it lives

        tracing = Tracing(model, frames, is_stacked)
        self.analysis, self._windows, limit = tracing.analysis, tracing.lengths.windows, tracing.lengths.limit
        self.field = self.analysis.field()._replace(min_periods=tracing.lengths.min_periods)
        self.longest, self._too_long = limit.frames, tracing.named(limit.reason)
        self.output_axis = self.analysis.rows_of(self.analysis.output)
        self._untraced_shape = tracing.single_shape

        self._roots = [(weakref.ref(root), type(root), StrictGuards(root)) for root in tracing.roots]
        self._reads, self._data_reads = tracing.reads, tracing.data_reads
        self._queries = [(query, query()) for query in dict.fromkeys(self._reads.queries)]
        states = [installed_state(part) for root in tracing.roots for part in root.modules()]
        network = next((state for state in states if state and state.options), None)
        self.options: Any = network and network.options  # None for a stock model
        if network:
            network.dependants.add(self)

        try:
            streamed = StreamGraph(self.analysis, self._windows, self.pool, backend := self.backend())
        except Declined as declined:
            raise Inexact(tracing.named(declined.reason)) from None
        self._graphs, self._max_periods = {backend: streamed.graph}, streamed.max_periods
        self.start_periods, self.needs_equal_counts = streamed.start_periods, streamed.needs_equal_counts
        self.valid_codes = streamed.valid_codes
        # A clip can go on with another plan that has the same geometry.
        self.geometry = self.field[:5], [(each.shape, each.cache_rate) for each in self.pool.layout]

    @property
    def roots(self) -> list[nn.Module]:
        return [root for reference, _, _ in self._roots if (root := reference()) is not None]

    @functools.cached_property
    def _dtype(self) -> torch.dtype:
        tensors = [each for each in vars(self.analysis.graph.constants).values() if isinstance(each, Tensor)]
        return next((each.dtype for each in tensors if each.ndim == 3 and each.is_floating_point()), torch.float32)

    def backend(self) -> str:
        has_kernels = not runtime.why_no_kernel(self.device, self._dtype)
        return select_backend(None, self.device, self._dtype) if has_kernels else "torch"

    # Guards

    def clear(self) -> None:
        """Free the engines, as the model was moved or its patch undone."""
        self.engines, self._graphs, self.settings = {}, {}, None

    def is_safe_to_run(self) -> bool:
        return self.settings == global_settings() and all(guards.storage_unchanged() for _, _, guards in self._roots)

    def may_speculate(self) -> bool:
        """Return whether a push may start before the guards are checked, which gains time on a GPU."""
        engine = self.engines.get("triton")
        return bool(engine and self.settings == global_settings() and engine.is_safe_to_speculate())

    def holds(self, *, is_new_clip: bool = True) -> bool:
        """Return whether the model is unchanged.

        In the middle of a clip, its libraries' code is taken to be, and so is a model whose own code runs every push.
        """
        if self.settings != global_settings() or any(query() != value for query, value in self._queries):
            return False
        if not is_new_clip and self._untraced_shape is not None:
            return True
        roots = ((reference(), cls, guards) for reference, cls, guards in self._roots)
        unchanged = all(type(root) is cls and guards.check(root) for root, cls, guards in roots)
        return unchanged and (self._reads if is_new_clip else self._data_reads).hold()

    # Limits

    def check_length(self, frames: int) -> None:
        if frames > self.longest:
            raise Inexact(self._too_long)

    def warn_of_noise(self) -> None:
        if self.field.draws_noise:
            runtime.warn_once(
                "this model draws noise, and each part draws its own: the result differs from a whole call as two "
                "whole calls with different seeds do"
            )

    def periods_per_call(self, clips: int) -> int:
        """Return the most periods of each of so many clips that one call should get, to bound its memory."""
        budget = MAX_ELEMENTS.get(self.device.type, MAX_ELEMENTS["cpu"]) // self.field.largest // clips
        return max(budget, 2 * self.field.span + 2 if self.field.is_local else self.field.min_periods)

    def periods_per_step(self, clips: int) -> int:
        """Return the same for a call of the stream's graph."""
        return int(min(self.periods_per_call(clips), self._max_periods))

    # Streams

    @functools.cached_property
    def _single_shape(self) -> tuple[int, ...]:
        """The shape of the result for one clip, without its time axis. The model may squeeze its batch axis."""
        if self._untraced_shape is not None:
            return self._untraced_shape
        shapes = self.analysis.shapes
        return shapes.shape(self.analysis.output, shapes.run(1, shapes.periods * shapes.period))[:-1]

    def result_of(self, parts: list[Tensor], batch: int) -> Tensor:
        """Join the samples for one push, of which there may be none."""
        if not parts:
            like, shape = example(self.analysis.output), self.analysis.shapes.shape_at(self.analysis.output, 0, batch)
            parts = [torch.empty(*shape[:-1], 0, dtype=like.dtype, device=like.device)]
        y = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, -1)
        return y.view(*self._single_shape, y.shape[-1]) if batch == 1 and y.ndim != len(self._single_shape) + 1 else y

    def _build(self, backend: str) -> StreamEngine | PlainProgram:
        graph = self._graphs.pop(backend, None) or StreamGraph(self.analysis, self._windows, self.pool, backend).graph
        if backend == "torch":
            return PlainProgram(graph)
        if self.options:
            graph = optimise(graph, self.device, backend, self.options.config)
        norms = WeightNorms(part for root in self.roots for part in root.modules())
        frozen, fuses = bool(self.options and self.options.frozen), bool(self.options)
        return StreamEngine(self.pool, graph, self.device, frozen=frozen, fuses=fuses, on_new_weights=norms.update)

    def step(self, x: Tensor, rows: np.ndarray, step: Step, *, starts_clip: bool) -> list[Tensor]:
        """Return the graph's outputs for a batch of streams. `kernels/streaming/reference.py` describes `rows`."""

        def on(backend: str) -> list[Tensor]:
            if backend not in self.engines:
                with torch.inference_mode(False), torch.no_grad():
                    self.engines[backend] = self._build(backend)
            return self.engines[backend].run(inputs, starts_clip=starts_clip)

        inputs = x, torch.from_numpy(rows).to(self.device, non_blocking=True), step
        try:
            return on(self.backend())
        except runtime.BackendError:  # if it fails again, this warns, and turns the back end off
            return runtime.run_on_backend(None, self.device, self._dtype, on)


def _frames_like(x: Tensor, axis: int) -> Frames:
    """Describe an input. For codes, the example has each codebook's lowest and highest, which are likely valid."""
    clip = x.narrow(axis, 0, 1)
    if x.is_floating_point() or x.is_complex() or not x.shape[-1]:
        values = torch.ones(2) if x.is_floating_point() else torch.arange(2)
        return Frames(values.to(x).expand(*clip.shape[:-1], 2), axis)
    low, high = clip.amin(-1), clip.amax(-1)
    return Frames(torch.stack([low, torch.where(high > low, high, low ^ 1)], -1), axis)


def _takes_batch(model: Model, frames: Frames) -> bool:
    with contextlib.suppress(Exception), without_effects():
        call_model(model, frames.make(BATCH, 64))
        return True
    return False


def _cache_of(model: Model) -> MutableMapping[Hashable, Plan]:
    """A module's plans last as long as it does. A function's last as long as a stream holds them."""
    return _plans_of_functions if (owner := owner_of(model)[0]) is None else state_of(owner).plans


def plans_of(model: Model) -> list[Plan]:
    with _lock:
        return [plan for plan in _cache_of(model).values() if plan.identity == identity_of(model)]


def plan_for(model: Model, x: Tensor) -> Plan:
    """Return the plan for inputs like x, which is cached while its guards hold.

    The batch axis is the first. If there are four axes and the first has size 1, it may be the second, as for EnCodec.
    """
    cache, axes = _cache_of(model), (0, 1) if x.ndim == 4 and len(x) == 1 else (0,)
    keys: list[Hashable] = [
        (identity_of(model), axis, x.narrow(axis, 0, 1).shape[:-1], x.dtype, x.device) for axis in axes
    ]
    keys.append((identity_of(model), None, x.shape[:-1], x.dtype, x.device))
    with _lock, torch.inference_mode(False), torch.no_grad():
        for key in keys:
            if (known := cache.get(key)) and known.holds():
                return known
            cache.pop(key, None)
        axis = int(len(axes) > 1 and not _takes_batch(model, _frames_like(x, 0)))
        try:
            cache[keys[axis]] = plan = Plan(model, _frames_like(x, axis))
        except FixedBatch:
            cache[keys[-1]] = plan = Plan(model, _frames_like(x[None], 0), is_stacked=True)
    return plan
