"""What is known about running one model in parts: its receptive field, and if it is accelerated, its engines."""

import re
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...runtime import Unsupported, select_backend
from .._common.cuda_graphs import backend_flags
from .._common.engine_cache import engine_cache
from .._common.guards import StrictGuards
from .._common.reads import Reads
from .._common.watcher import watching
from ..vocoder.engine import Engine
from ..vocoder.fast_path import FastPath, calling_clones
from ..vocoder.fusion_pass import fuse
from ..vocoder.graph import Graph, Mismatch
from ..vocoder.operations import weights_of
from ..vocoder.program import Program
from ..vocoder.tracer import trace
from ..vocoder.weight_norms import WeightNorms
from .masked import masked_graph
from .probe import intercepting, owner_of
from .receptive_field import example_of, measure, mismatches, random_frames
from .stateful import stateful_graph
from .time_axes import TimeAxes

Model = Callable[[Tensor], Tensor]
_OWN_PATH = re.compile(r"^roots\.\d+(\.?)")  # _Traceable's part of a layer's path
_DIFFERS = "its rewritten graph gives another result"


class _Traceable(nn.Module):
    """The tracer runs a clone of a module, but a function calls the real ones. So their calls are passed on."""

    def __init__(self, model: Model, roots: list[nn.Module]) -> None:
        super().__init__()
        self.roots = nn.ModuleList(roots)
        real = list(self.roots.named_modules())

        def call(roots: nn.Module, x: Tensor) -> Tensor:
            clones = {part: roots.get_submodule(path) for path, part in real}
            owner, method = owner_of(model)
            with calling_clones(clones):
                return getattr(clones[owner], method)(x) if owner in clones else model(x)

        self.call = call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.roots, x)


def device_of(model: Model) -> torch.device | None:
    owner = owner_of(model)[0]
    return next((weight.device for weight in weights_of(owner)), None) if owner is not None else None


def settings() -> Hashable:
    return runtime.autocast_state(), backend_flags()


class Plan:
    """For one kind of input."""

    def __init__(self, model: Model, like: Tensor) -> None:
        self.settings, self.like = settings(), example_of(like)
        self.field, roots = measure(model, self.like)
        self._reads = Reads()
        if (owner := owner_of(model)[0]) is not None:
            roots, x = [owner], random_frames(self.like, (self.field.span + 8) * self.field.period)
            with intercepting(), watching(owner, self._reads):
                model(x)
            self._reads.forget_changed()  # such as a counter of calls
        self._roots = [(weakref.ref(root), type(root), StrictGuards(root)) for root in roots]
        self._engines: dict[Hashable, Any] = {}
        accelerated = [part for root in roots for part in root.modules() if "_fast_path" in vars(type(part))]
        self._fast_path: FastPath | None = next((vars(type(part))["_fast_path"] for part in accelerated), None)
        for part in accelerated[:1]:
            engine_cache(part).dependants.add(self)

    def clear(self) -> None:
        """The model was moved, or its patch undone."""
        self._engines, self.settings = {}, None

    def is_safe_to_run(self) -> bool:
        return self.settings == settings() and all(guards.storage_unchanged() for _, _, guards in self._roots)

    def holds(self) -> bool:
        roots = ((reference(), cls, guards) for reference, cls, guards in self._roots)
        unchanged = all(type(root) is cls and guards.check(root) for root, cls, guards in roots)
        return self.settings == settings() and unchanged and self._reads.hold()

    def _time_axes(self, model: Model, batch: int) -> TimeAxes:
        like, field = self.like.expand(batch, *self.like.shape[1:]), self.field
        roots: Any = [reference() for reference, _, _ in self._roots]
        dtype = next(each.dtype for root in roots for each in weights_of(root) if each.ndim == 3)
        if field.attends:
            raise Unsupported("it has attention")
        if problem := runtime.why_no_kernel(like.device, dtype):
            raise Unsupported(problem)
        assert self._fast_path
        x, backend = (
            random_frames(like, (field.span + 8) * field.period),
            select_backend(None, like.device, dtype),
        )
        graph = trace(_Traceable(model, roots), "__call__", (x,), {}, x.device, self._reads)
        if self._reads.queries:
            raise Unsupported(f"it calls torch.{self._reads.queries[0].__name__}")
        for node in graph.nodes:
            node.layer = _OWN_PATH.sub("", node.layer)
        return TimeAxes(fuse(graph, x.device, backend, self._fast_path.config), field, like)

    def _engine(self, key: Hashable, instead: str, build: Callable[[], tuple[Graph, Any]]) -> Any:
        """The engine and what `build` returns beside its graph; or None, for a stock model or after a warning."""
        if self._fast_path and key not in self._engines:
            self._engines[key] = None
            try:
                with torch.inference_mode(False), torch.no_grad():
                    graph, more = build()
                norms = WeightNorms(nn.ModuleList([reference() for reference, _, _ in self._roots]))  # type: ignore[misc]
                engine = Engine(graph, self.like.device, frozen=self._fast_path.frozen, on_new_weights=norms.update)
                self._engines[key] = engine, more
            except (Unsupported, runtime.BackendError) as reason:
                runtime.warn_once(f"{instead}: {_OWN_PATH.sub(lambda found: 'it' * (not found[1]), str(reason))}")
            except Mismatch:
                runtime.warn_once(f"{instead}: its code branches on the length")
        return self._engines.get(key)

    def stateful_engine(self, model: Model, batch: int) -> tuple[Engine, list[Tensor]] | None:
        """With a first state. It is checked against the whole call."""

        def build() -> tuple[Graph, list[Tensor]]:
            graph, first = stateful_graph(time := self._time_axes(model, batch), field)
            program, state, parts = Program(graph.inputs, graph.nodes, graph.outputs), first, []
            with intercepting():
                for chunk in time.x.tensor_split([(time.periods - n) * field.period for n in (5, 4)], -1):
                    y, *state = program([chunk.contiguous(), *state])
                    parts.append(y)
            found = torch.cat(parts, -1)[..., field.delay + field.settling :]
            expected = time.evaluate(time.graph.outputs[0])[..., field.settling :][..., : found.shape[-1]]
            if mismatches(found, expected, field.tolerance).float().mean() > 0.1:
                raise Unsupported(_DIFFERS)
            return graph, first

        field = self.field
        return self._engine(batch, "each push recomputes its context", build)

    def masked_engine(self, model: Model) -> tuple[Engine, int] | None:
        """With the output's length less its whole hops. It is checked against a call on a shorter clip."""

        def build() -> tuple[Graph, int]:
            if select_backend(None, self.like.device, torch.float32) != "triton":
                raise Unsupported("only the Triton kernels mask rows")
            if field.period > 1:
                raise Unsupported("it downsamples")
            graph, (output,) = masked_graph(time := self._time_axes(model, 2)), time.graph.outputs
            frames = torch.tensor([time.periods, time.periods - 3], dtype=torch.int32, device=time.x.device)
            with intercepting():
                found = Program(graph.inputs, graph.nodes, graph.outputs)([time.x, frames])[0]
                expected = model(time.x[1:, ..., :-3].contiguous())
            if mismatches(found[1:, ..., : expected.shape[-1]], expected, 2 * field.tolerance).float().mean() > 0.1:
                raise Unsupported(_DIFFERS)
            return graph, time.axes[output].offset

        field = self.field
        return self._engine("masked", "run_batched computes the end of each clip twice", build)


def plan_for(model: Model, like: Tensor) -> Plan:
    """A module's last plan is kept while its guards hold. A function's is not, as nothing tells when it changes."""
    owner, method = owner_of(model)
    if owner is None:
        return Plan(model, like)
    cache, key = engine_cache(owner), (method, like.shape[1:-1], like.dtype, like.device)
    if (known := cache.plan) is None or known[0] != key or not known[1].holds():
        known = cache.plan = key, Plan(model, like)
    return known[1]
