"""Finds or traces the graph for a call, runs it, and tells the patch what happened."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ... import runtime
from ...kernels._common import torch_internals
from ...kernels._common.torch_modes import is_recorded, why_no_custom_kernel
from ...kernels._common.validation import Config
from ...kernels.conv.tiling import prefers_cudnn
from ...patch import Patch
from ...runtime import Unsupported
from .._common.class_swap import original_class
from .._common.cuda_graphs import backend_flags
from .._common.engine_cache import Undo, engine_cache
from .engine import Engine
from .fusion_pass import fuse
from .graph import Example, Graph, Mismatch, is_plain, leaves, map_leaves
from .isolation import SideEffect, check_traceable, restore_rng, save_rng
from .operations import convolutions_in
from .recorder import TraceError
from .summary import summarise
from .tracer import trace

_MAX_RETRACES = 6  # in consecutive calls. Tracing takes longer than many calls, so after that we stop trying
MAX_TRACES = 12  # of one module, for its methods, types, flags and branches
_NOT_YET = "will be traced and fused by its first call without gradients; print this again after that"
_LAYER_BY_LAYER = "it runs layer by layer"


class _Graphs:
    """What is known about a module for as long as its guards hold."""

    def __init__(self, module: nn.Module) -> None:
        self.tensors = [*module.parameters(), *module.buffers()]
        self.weight_norms = [(m, hook) for m in module.modules() for hook in torch_internals.weight_norm_hooks(m)]
        self.engines: dict[Hashable, list[Engine]] = {}  # by signature, the latest to have fitted first
        self.failures: dict[Hashable, tuple[object, ...]] = {}
        self.traces, self.lock = 0, threading.RLock()
        self._sizes = [
            t for t in self.tensors if t.dtype == torch.int64 and not (t.ndim or t.is_cpu or t.is_inference())
        ]
        self._size_versions = list(map(torch_internals.version_of, self._sizes))

    def forget_if_sizes_changed(self) -> None:
        """A graph holds a CPU copy of each size that the model keeps in a 0-d tensor on a GPU."""
        if (versions := list(map(torch_internals.version_of, self._sizes))) != self._size_versions:
            self.engines, self.traces, self._size_versions = {}, 0, versions


@dataclass
class _Call:
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device
    tensors: list[Tensor] = field(init=False)
    signature: Hashable = field(init=False)  # everything but the shapes

    def __post_init__(self) -> None:
        given = leaves((self.args, self.kwargs))
        self.tensors = [leaf for leaf in given if isinstance(leaf, Tensor)]
        if unknown := [leaf for leaf in given if not (isinstance(leaf, Tensor) or is_plain(leaf))]:
            raise Unsupported(f"it is given a {type(unknown[0]).__name__}, which it might modify")
        self.signature = self._describe(lambda value: value)

    def _describe(self, plain: Callable[[Any], object]) -> Hashable:
        def leaf(value: Any) -> object:
            if not isinstance(value, Tensor):
                return plain(value)
            # The layout decides the order of seeded noise, and with an axis of one it cannot be told.
            return value.ndim, *Example.of(value)[1:], [size == 1 for size in value.shape[-2:]]

        arguments = repr(map_leaves(leaf, (self.args, self.kwargs)))
        return self.method, arguments, runtime.autocast_state(), backend_flags(), torch.get_default_dtype()

    @property
    def kind(self) -> Hashable:
        """The signature without its texts and numbers. If one sentence cannot be traced, the next is not tried."""
        return self._describe(lambda value: type(value) if type(value) in (str, int, float) else value)


@dataclass
class _Status:
    name: str
    declined: str = ""  # the reason that it last warned of
    side_effects: int = 0  # in consecutive traces
    given_up: str = ""  # guards are no use for a model that changes itself, so this outlasts them


def _first_filter(module: nn.Module | None) -> Tensor | None:
    """It tells the device and the type. `parameters()` would take as long as several launches to find it."""
    state = vars(module) if module is not None else {}
    for parameter in state.get(torch_internals.PARAMETERS, {}).values():
        if parameter is not None and parameter.ndim == 3:
            return parameter
    for child in state.get(torch_internals.CHILDREN, {}).values():
        if (found := _first_filter(child)) is not None:
            return found
    return None


def _is_within(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def fallback_of(module: nn.Module) -> str:
    return f"{type(module).__name__} runs layer by layer"


_clones: ContextVar[Mapping[nn.Module, nn.Module] | None] = ContextVar("clones", default=None)


@contextlib.contextmanager
def calling_clones(clones: Mapping[nn.Module, nn.Module]) -> Iterator[None]:
    """In this thread, a call of an accelerated network goes to its clone, which the tracer is watching."""
    token = _clones.set(clones)
    try:
        yield
    finally:
        _clones.reset(token)


class FastPath:
    """Shared by the networks of one `accelerate`. It keeps neither them nor the patch alive."""

    def __init__(self, config: Config, frozen: bool, patch: Patch) -> None:
        self.config, self.frozen, self._patch = config, frozen, weakref.ref(patch)
        self._statuses: weakref.WeakKeyDictionary[nn.Module, _Status] = weakref.WeakKeyDictionary()

    def register(self, module: nn.Module, name: str, outermost: bool) -> None:
        self._statuses[module] = _Status(name)
        if (patch := self._patch()) is None:
            return
        patch.skipped.pop(name, None)  # a network that holds an `alpha` is no Snake, but may compute one inline
        if outermost:
            try:
                check_traceable(module)
            except Unsupported as reason:
                patch.skipped[name] = f"{_LAYER_BY_LAYER}: {reason}"
            else:
                patch._notes[name] = _NOT_YET

    def _report(self, module: nn.Module, method: str, text: str, skipped: bool = False) -> None:
        if (patch := self._patch()) is None:
            return
        name = self._statuses[module].name
        for other in [other for other, note in list(patch._notes.items()) if note == _NOT_YET]:
            if _is_within(name, other):
                patch._notes.pop(other, None)
        label = name if method == "__call__" else f"{name}.{method}()".lstrip(".")
        patch._notes.pop(label, None)
        if patch.skipped.get(name, "").startswith(_LAYER_BY_LAYER):
            patch.skipped.pop(name, None)
        if skipped:
            patch.skipped[name] = text
        else:
            patch._notes[label] = text

    def _decline(self, module: nn.Module, method: str, reason: Unsupported) -> NoReturn:
        """There is nothing to warn of if all its convolutions are in inner networks, which are traced instead."""
        if not reason.args:
            raise reason
        inner = [part for part in module.modules() if part in self._statuses and part is not module]
        if set(convolutions_in(module)) <= {layer for part in inner for layer in convolutions_in(part)}:
            self._report(module, method, f"runs its own code around its fused parts: {reason}")
            raise Unsupported
        # One cause, such as a hook, stops every network around it. Only the outermost tells of it.
        status, why = self._statuses[module], str(reason)
        outer = [each for each in list(self._statuses.values()) if _is_within(status.name, each.name)]
        if any(each is not status and each.declined.endswith(why.removeprefix("it ")) for each in outer):
            raise Unsupported
        status.declined = why
        self._report(module, method, f"{_LAYER_BY_LAYER}{', around its fused blocks' * bool(inner)}: {why}", True)
        raise reason

    def __call__(self, method: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Raises Unsupported to leave this call to the module's own code."""
        if torch.compiler.is_compiling() or module not in self._statuses:  # as a replica or a slice of it is not
            raise Unsupported
        if (clones := _clones.get()) and module in clones:
            return getattr(clones[module], method)(*args, **kwargs)
        weight = _first_filter(module)
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if weight is None or any(map(why_no_custom_kernel, [weight, *tensors])) or is_recorded([weight, *tensors]):
            raise Unsupported
        if torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters()):
            raise Unsupported
        if runtime.why_no_kernel(weight.device, weight.dtype):
            raise Unsupported
        try:
            if reason := self._statuses[module].given_up:
                raise Unsupported(reason)
            torch_internals.check_no_global_hooks()
            torch_internals.check_no_cached_parametrizations()
            call = _Call(method, args, kwargs, weight.device)
            return engine_cache(module).run(
                module, None, lambda: _Graphs(module), functools.partial(self._run, module, call, weight.dtype),
                speculate=functools.partial(_speculate, call), max_rebuilds=_MAX_RETRACES,
            )  # fmt: skip
        except TraceError as reason:
            failure = Unsupported(*reason.args)
        except Unsupported as reason:
            self._decline(module, method, reason)

        # If the input is at fault, the model's own code now raises its error, and there is nothing to report.
        result = getattr(original_class(module), method)(module, *args, **kwargs)
        if entry := engine_cache(module).entries.get(None):
            entry.engine.failures[call.kind] = failure.args
        try:
            self._decline(module, method, failure)
        except Unsupported as reason:
            runtime.warn_fallback(fallback_of(module), reason)
        return result

    def _run(self, module: nn.Module, call: _Call, dtype: torch.dtype, graphs: _Graphs) -> Any:
        if torch.is_grad_enabled() and is_recorded(graphs.tensors):
            raise Unsupported

        graphs.forget_if_sizes_changed()

        def on(backend: str) -> Any:
            if backend == "torch":  # a kernel has just failed to build, which has its own warning
                raise Unsupported
            tried = list(graphs.engines.get(call.signature, ()))
            if found := _first_that_fits(graphs, call, tried):
                return found[0]
            with graphs.lock:  # another thread may have traced it while this one waited
                new = [engine for engine in graphs.engines.get(call.signature, ()) if engine not in tried]
                found = _first_that_fits(graphs, call, new)
                found = found or _first_that_fits(graphs, call, [self._build(module, call, graphs, backend)])
                if not found:
                    del graphs.engines[call.signature][0]
                    graphs.failures[call.kind] = ("a shape or a branch in it depends on the values of a tensor",)
                    raise Unsupported(*graphs.failures[call.kind])
            return found[0]

        result = runtime.run_on_backend(None, call.device, dtype, on)
        # Like an eager call, leave weights without a grad_fn, so that deepcopy works.
        for part, hook in graphs.weight_norms:
            if getattr(vars(part).get(hook.name), "grad_fn", None):
                hook(part, None)
        return result

    def _build(self, module: nn.Module, call: _Call, graphs: _Graphs, backend: str) -> Engine:
        if call.kind in graphs.failures:
            raise Unsupported(*graphs.failures[call.kind])
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Unsupported("it is first called inside a CUDA graph's capture; call it once before")
        if graphs.traces >= MAX_TRACES:
            raise Unsupported("nearly every call needs a new trace: it branches on the length, or an argument varies")
        graphs.traces += 1
        status = self._statuses[module]
        try:
            graph = fuse(
                trace(module, call.method, call.args, call.kwargs, call.device), call.device, backend, self.config
            )
            if not any(node.name == "convolution" for node in graph.nodes):
                raise Unsupported
        except SideEffect as reason:
            status.side_effects += 1
            if status.side_effects < 2:  # it may only be filling a cache, as this call will
                raise Unsupported from None
            status.given_up = str(reason)
            raise
        except TraceError:
            graphs.traces -= 1
            raise
        except Unsupported as reason:
            graphs.failures[call.kind] = reason.args
            raise
        bucketed = backend == "triton" and not prefers_cudnn(call.device)
        status.side_effects, engine = 0, Engine(graph, call.device, frozen=self.frozen, bucketed=bucketed)
        graphs.engines[call.signature] = [engine, *graphs.engines.get(call.signature, ())]
        self._report(module, call.method, summarise(graph))
        return engine


def graphs_of(module: nn.Module) -> list[Graph]:
    """The fused graphs that its calls have needed so far."""
    entry = engine_cache(module).entries.get(None)
    return [engine.graph for engines in entry.engine.engines.values() for engine in engines] if entry else []


def _speculate(call: _Call, graphs: _Graphs) -> Undo | None:
    """On a GPU, a call may start before its guards are checked."""
    engines = graphs.engines.get(call.signature, ()) if call.device.type == "cuda" else ()
    if not engines or any(engine.has_new_hooks() for engine in engines):
        return None
    if any(engine.may_draw for engine in engines):
        return functools.partial(restore_rng, call.device, save_rng(call.device))
    return lambda: None


def _first_that_fits(graphs: _Graphs, call: _Call, engines: list[Engine]) -> list[Any]:
    """The result in a list, or an empty list."""
    for engine in engines:
        try:
            result = engine(call.tensors)
        except Mismatch:
            continue
        except (runtime.BackendError, torch.OutOfMemoryError, Warning):
            raise
        except Exception as error:
            raise TraceError(f"its graph failed on this input ({runtime.describe(error)})") from error
        known = graphs.engines[call.signature]
        if known[0] is not engine:
            graphs.engines[call.signature] = [engine, *(other for other in known if other is not engine)]
        return [result]
    return []
