"""Holds what is known about running one model in parts: its receptive field, and if it is accelerated, its engines."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import runtime
from ...graph import ops
from ...graph.cuda_graphs import global_settings
from ...graph.engine import Engine, WeightNorms
from ...graph.guards.modules import StrictGuards
from ...graph.guards.reads import Reads
from ...graph.guards.watcher import watching
from ...graph.ir import Graph, GuardFailure, meta
from ...graph.module_state import weights_of
from ...graph.passes import optimise
from ...graph.passes.masks import LengthTable, mask_padding
from ...graph.passes.stream_state import with_stream_state
from ...graph.passes.time_axes import TimeAxes, TimeAxis, name_of
from ...graph.program import Program
from ...graph.tracing import trace
from ...reasons import Declined, Reason, decline, warn_of
from ...runtime import select_backend
from ..state import activation_of, clones_in_trace, installed_state, state_of
from .probe import intercepting, owner_of
from .receptive_field import example_of, measure, mismatches, random_frames

Model = Callable[[Tensor], Tensor]


class _Traceable(nn.Module):
    """Wraps a module or a function for the tracer, and redirects calls of the real modules to their clones."""

    def __init__(self, model: Model, roots: list[nn.Module]) -> None:
        super().__init__()
        self.roots = nn.ModuleList(roots)
        real = list(self.roots.named_modules())

        def call(roots: nn.Module, x: Tensor) -> Tensor:
            clones = {part: roots.get_submodule(path) for path, part in real}
            owner, method = owner_of(model)
            token = clones_in_trace.set(clones)
            try:
                return getattr(clones[owner], method)(x) if owner in clones else model(x)
            finally:
                clones_in_trace.reset(token)

        self.call = call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.roots, x)


def device_of(model: Model) -> torch.device | None:
    owner = owner_of(model)[0]
    return next((weight.device for weight in weights_of(owner)), None) if owner is not None else None


def _users_path(path: str) -> str:
    """Return a layer's path without the "roots.N" that _Traceable puts before it."""
    return ".".join(path.split(".")[2:])


def _check_maskable(time: TimeAxes) -> None:
    """Decline if anything but a framewise operation on floats would read the arbitrary values beyond a row's end."""
    padded = set()
    for node in time.graph.calls:
        if node.target is ops.pad and time.evaluate(node.args[2]) > 0:
            raise decline("pads_end", layer=name_of(node))
        if node.target is ops.convolve and node in time.axes and time.values[node.args[1]].library:
            raise decline("cudnn_convolutions")
        if node.target in ops.KERNELS and node in time.axes:
            padded.add(node)
        elif not time.is_size(node) and not padded.isdisjoint(node.all_input_nodes):
            if isinstance(value := time.values[node], Tensor) and not (value.is_floating_point() or value.is_complex()):
                raise decline("makes_integers", layer=name_of(node))  # which might be used as an index
            padded.add(node)


class Masking(NamedTuple):
    """Computes the lengths that a masked graph needs, from the number of frames in each clip."""

    table: LengthTable
    axes: set[TimeAxis]
    output: TimeAxis

    def table_for(self, frames: list[int], device: torch.device) -> Tensor:
        rows = [{axis: axis.length(count) for axis in self.axes} for count in frames]
        return self.table.fill(rows).to(device, non_blocking=True)


class Plan:
    """Measures a model for one input shape, dtype and device, and builds its engines when they are first needed."""

    def __init__(self, model: Model, like: Tensor) -> None:
        self.settings: object = global_settings()
        self.like = example_of(like)
        self.field, roots = measure(model, self.like)
        self._reads = Reads()
        if (owner := owner_of(model)[0]) is not None:
            roots, x = [owner], random_frames(self.like, (self.field.span + 8) * self.field.period)
            with intercepting(), watching(owner, self._reads):
                model(x)
            self._reads.forget_changed()  # drop guards on values that every call changes, such as a counter
        self._roots = [(weakref.ref(root), type(root), StrictGuards(root)) for root in roots]
        self._engines: dict[Hashable, Any] = {}
        states = [installed_state(part) for root in roots for part in root.modules()]
        network = next((state for state in states if state and state.options), None)
        self._options: Any = network and network.options  # None for a stock model
        if network:
            network.dependants.add(self)

    def clear(self) -> None:
        """Free the engines, as the model was moved or its patch undone."""
        self._engines, self.settings = {}, None

    def is_safe_to_run(self) -> bool:
        return self.settings == global_settings() and all(guards.storage_unchanged() for _, _, guards in self._roots)

    def holds(self) -> bool:
        roots = ((reference(), cls, guards) for reference, cls, guards in self._roots)
        unchanged = all(type(root) is cls and guards.check(root) for root, cls, guards in roots)
        return self.settings == global_settings() and unchanged and self._reads.hold()

    def _time_axes(self, model: Model, batch: int) -> TimeAxes:
        """Trace and fuse the model, and analyse that graph."""
        like, field = self.like.expand(batch, *self.like.shape[1:]), self.field
        roots: Any = [reference() for reference, _, _ in self._roots]
        dtype = next(each.dtype for root in roots for each in weights_of(root) if each.ndim == 3)
        if field.attends:
            raise decline("attention")
        if problem := runtime.why_no_kernel(like.device, dtype):
            raise decline("no_backend", problem)
        longer = random_frames(like, (field.span + 9) * field.period)
        x = longer[..., : -field.period].contiguous()
        try:
            graph = trace(_Traceable(model, roots), "__call__", (x,), {}, x.device, self._reads, activation_of)
        except Declined as declined:
            raise Declined(declined.reason._replace(layer=_users_path(declined.reason.layer))) from None
        if self._reads.queries:
            raise decline("asks_for_setting", self._reads.queries[0].__name__)
        for node in graph.calls:
            meta(node).layer = _users_path(meta(node).layer)
        graph = optimise(graph, x.device, select_backend(None, x.device, dtype), self._options.config)
        with intercepting():
            return TimeAxes(graph, longer, field.period)

    def _engine(self, key: Hashable, instead: str, build: Callable[[], tuple[Graph, Any]], fuses: bool = True) -> Any:
        """Return (engine, the second result of `build`). Return None for a stock model, or on failure (which warns)."""
        if self._options and key not in self._engines:
            self._engines[key] = None
            try:
                with torch.inference_mode(False), torch.no_grad():
                    graph, more = build()
                roots: Any = [reference() for reference, _, _ in self._roots]
                norms = WeightNorms(part for root in roots for part in root.modules())
                frozen = self._options.frozen
                engine = Engine(graph, self.like.device, frozen=frozen, fuses=fuses, on_new_weights=norms.update)
                self._engines[key] = engine, more
            except Declined as declined:
                warn_of(declined.reason, instead)
            except runtime.BackendError as error:
                warn_of(Reason("no_backend", (str(error),)), instead)
            except GuardFailure:
                warn_of(Reason("branches_on_length"), instead)
        return self._engines.get(key)

    def stateful_engine(self, model: Model, batch: int) -> tuple[Engine, list[Tensor]] | None:
        """Return an engine that carries each layer's state, and the initial state. It is tested against a whole run."""

        def build() -> tuple[Graph, list[Tensor]]:
            graph, first = with_stream_state(time := self._time_axes(model, batch), field.delay)
            program, state, parts = Program(graph), first, []
            with intercepting():
                for chunk in time.x.tensor_split([(time.periods - n) * field.period for n in (5, 4)], -1):
                    y, *state = program([chunk.contiguous(), *state])
                    parts.append(y)
            found = torch.cat(parts, -1)[..., field.delay + field.left_halo :]
            expected = time.evaluate(time.graph.outputs[0])[..., field.left_halo :][..., : found.shape[-1]]
            if mismatches(found, expected, field.tolerance).float().mean() > 0.1:
                raise decline("rewrite_differs")
            return graph, first

        field = self.field
        return self._engine(batch, "each push recomputes its context", build)

    def masked_engine(self, model: Model) -> tuple[Engine, Masking] | None:
        """Return an engine for padded batches, and its Masking. It is checked against a call on a shorter clip."""

        def build() -> tuple[Graph, Masking]:
            if select_backend(None, self.like.device, torch.float32) != "triton":
                raise decline("masks_need_triton")
            if field.period > 1:
                raise decline("downsamples")
            _check_maskable(time := self._time_axes(model, 2))
            graph = time.graph
            masking = Masking(mask_padding(graph, time.axes), set(time.axes.values()), time.axes[graph.outputs[0]])
            with intercepting():
                (found,) = Program(graph)([time.x, masking.table_for([time.periods, time.periods - 3], time.x.device)])
                expected = model(time.x[1:, ..., :-3].contiguous())
            if mismatches(found[1:, ..., : expected.shape[-1]], expected, 2 * field.tolerance).float().mean() > 0.1:
                raise decline("rewrite_differs")
            return graph, masking

        field = self.field
        # A compiled fusion group could not be checked on a masked batch, whose padding is arbitrary.
        return self._engine("masked", "run_batched computes the end of each clip twice", build, fuses=False)


def plan_for(model: Model, like: Tensor) -> Plan:
    """Return the plan for inputs like `like`. A module's plan is cached while its guards hold; a function's is not."""
    owner, method = owner_of(model)
    if owner is None:
        return Plan(model, like)
    state, key = state_of(owner), (method, like.shape[1:-1], like.dtype, like.device)
    if (known := state.plan) is None or known[0] != key or not known[1].holds():
        known = state.plan = key, Plan(model, like)
    return known[1]
