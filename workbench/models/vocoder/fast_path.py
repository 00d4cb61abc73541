"""Finds or traces the graph for a call, and runs it."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ... import runtime
from ...kernels._common import torch_internals
from ...kernels._common.torch_modes import is_recorded, needs_custom_op, why_no_custom_kernel
from ...kernels._common.validation import Config
from ...kernels.conv.tiling import prefers_cudnn
from ...patch import Patch
from ...runtime import Unsupported
from .._common.class_swap import original_class
from .._common.cuda_graphs import backend_flags
from .._common.engine_cache import engine_cache
from .._common.generators import Attempts
from .._common.reads import Reads
from .engine import Engine
from .fusion_pass import fuse
from .graph import Example, Graph, Mismatch, is_plain, leaves, map_leaves
from .isolation import SideEffect, check_traceable
from .operations import weights_of
from .recorder import MOVE_IN, TraceError
from .status import LAYER_BY_LAYER, NEXT_CALL, NOT_YET, Refusal, Status, Statuses
from .tracer import trace
from .weight_norms import WeightNorms

_MAX_RETRACES = 6  # in consecutive calls. Tracing takes longer than many calls, so after that we stop trying
_HOLD_FILTERS = (nn.Conv1d, nn.ConvTranspose1d, nn.ModuleList)  # the last, as the list of a weight's parametrizations
MAX_TRACES = 12  # of one module, for its methods, types, flags and branches
_GRADIENTS = "it ran layer by layer in its last call, which recorded gradients; call it under torch.no_grad()"
_TOO_MANY_TRACES = (
    "nearly every call needs a new trace: it branches on the length, or an argument varies; pass numbers that vary "
    "as tensors"
)
_NOTHING_TO_FUSE = "it is left to PyTorch, as our kernel takes only batched convolutions that are dense or depthwise"
_SLOWER = (
    "it is left to PyTorch, which is faster at this size: our kernels would need its signals transposed too often, or "
    "a launch for each of many short clips"
)


class _Expected(Unsupported):
    """The call runs the model's own code for a reason that the patch shows, and that needs no warning."""


class _Graphs:
    """What is known about a module for as long as its guards hold."""

    def __init__(self, module: nn.Module) -> None:
        self.tensors = weights_of(module)
        self.weight_norms = WeightNorms(module)
        self.queries: dict[Callable[[], object], None] = {}  # the settings of PyTorch that its code asks for
        self.engines: dict[Hashable, list[Engine]] = {}  # by `key_of`, the latest to have fitted first
        self.failures: dict[Hashable, tuple[type[Unsupported], tuple[object, ...]]] = {}
        self.traces, self.lock = 0, threading.RLock()
        self._sizes = [
            t for t in self.tensors if t.dtype == torch.int64 and not (t.ndim or t.is_cpu or t.is_inference())
        ]
        self._size_versions = list(map(torch_internals.version_of, self._sizes))

    def key_of(self, call: "_Call") -> Hashable:
        return call.signature, *[query() for query in self.queries]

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
    attempts: Attempts
    given: list[Any]  # the leaves of the arguments
    tensors: list[Tensor]
    signature: Hashable = field(init=False)  # everything but the shapes

    def __post_init__(self) -> None:
        if unknown := [leaf for leaf in self.given if not (isinstance(leaf, Tensor) or is_plain(leaf))]:
            raise Unsupported(f"it is given a {type(unknown[0]).__name__}, which it might modify; call it without that")
        self.signature = self._describe(lambda value: value)

    def _describe(self, plain: Callable[[Any], object]) -> Hashable:
        def leaf(value: Any) -> object:
            if not isinstance(value, Tensor):
                return plain(value)
            # The layout decides the order of seeded noise, and with an axis of one it cannot be told.
            return value.ndim, *Example.of(value)[1:], value.requires_grad, [size == 1 for size in value.shape[-2:]]

        arguments = repr(map_leaves(leaf, (self.args, self.kwargs)))
        return self.method, arguments, runtime.autocast_state(), backend_flags(), torch.get_default_dtype()

    @property
    def kind(self) -> Hashable:
        """The signature without its texts and numbers. If one sentence cannot be traced, the next is not tried."""
        return self._describe(lambda value: type(value) if type(value) in (str, int, float) else value)


def _first_filter(module: nn.Module | None) -> Tensor | None:
    """It tells the device and the type. `parameters()` would take as long as several launches to find it."""
    state = vars(module) if module is not None else {}
    for store in (torch_internals.PARAMETERS, torch_internals.BUFFERS):
        for weight in state.get(store, {}).values():
            if (
                weight is not None
                and weight.ndim == 3
                and (store == torch_internals.PARAMETERS or isinstance(module, _HOLD_FILTERS))
            ):
                return weight
    for child in state.get(torch_internals.CHILDREN, {}).values():
        if (found := _first_filter(child)) is not None:
            return found
    return None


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
        self.config, self.frozen, self._statuses = config, frozen, Statuses(patch)

    def register(self, module: nn.Module, name: str, outermost: bool) -> None:
        self._statuses[module] = Status(name, outermost)
        if outermost:
            try:
                check_traceable(module)
            except Unsupported as reason:
                self._statuses.report(module, "__call__", f"{LAYER_BY_LAYER}: {reason}", skipped=True)
            else:
                self._statuses.report(module, "__call__", NOT_YET)

    def __call__(self, method: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Raises Unsupported to leave this call to the module's own code."""
        if torch.compiler.is_compiling() or module not in self._statuses:  # as a replica or a slice of it is not
            raise Unsupported
        if (clones := _clones.get()) and module in clones:
            return getattr(clones[module], method)(*args, **kwargs)
        status, given = self._statuses[module], leaves((args, kwargs))
        tensors = [leaf for leaf in given if isinstance(leaf, Tensor)]
        cost = status.costs.get((method, tensors[0].device.type)) if tensors else None
        if cost and cost.is_slower(tensors, tensors[0].device.type, bool(status.name)):
            self._statuses.report(module, method, _SLOWER)
            return getattr(original_class(module), method)(module, *args, **kwargs)
        attempts = Attempts()
        try:
            weight = _check_mode(module, _first_filter(module), tensors)
            torch_internals.check_no_global_hooks()
            torch_internals.check_no_cached_parametrizations()
            call = _Call(method, args, kwargs, weight.device, attempts, given, tensors)
            return self._with_guards(module, status, call, weight.dtype)
        except Unsupported as reason:
            if not (attempts or isinstance(reason, TraceError)):
                self._decline(module, method, reason)
            failure = type(reason)(*reason.args)  # without its traceback

        # If the input is at fault, the model's own code now raises its error, and there is nothing to report.
        with attempts.attempt(call.device) if attempts else contextlib.nullcontext():
            result = getattr(original_class(module), method)(module, *args, **kwargs)
        if isinstance(failure, TraceError) and (entry := engine_cache(module).entries.get(None)):
            entry.engine.failures[call.kind] = Unsupported, failure.args
        try:
            self._decline(module, method, failure)
        except Unsupported as reason:
            runtime.warn_fallback(fallback_of(module), reason)
        return result

    def _with_guards(self, module: nn.Module, status: Status, call: _Call, dtype: torch.dtype) -> Any:
        if status.refusal and status.refusal.stands(call.signature):
            raise Unsupported  # the patch has the reason already
        refusal, status.refusal = status.refusal, None
        try:
            if status.given_up:
                raise Unsupported(status.given_up)
            return engine_cache(module).run(
                module, None, lambda: _Graphs(module), functools.partial(self._run, module, call, dtype),
                speculate=functools.partial(_speculate, call), max_rebuilds=_MAX_RETRACES,
            )  # fmt: skip
        except Unsupported as reason:
            if not isinstance(reason, TraceError | _Expected):
                status.refusal = refusal if refusal and refusal.kind == call.signature else Refusal(call.signature)
            raise

    def _decline(self, module: nn.Module, method: str, reason: Unsupported) -> NoReturn:
        if isinstance(reason, _Expected):
            is_own = reason.args[0] in (_SLOWER, _NOTHING_TO_FUSE)
            (self._statuses.report if is_own else self._statuses.report_if_listed)(module, method, str(reason))
            raise Unsupported from None
        self._statuses.decline(module, method, reason)

    def _run(self, module: nn.Module, call: _Call, dtype: torch.dtype, graphs: _Graphs) -> Any:
        if torch.is_grad_enabled() and is_recorded(graphs.tensors):
            raise _Expected(_GRADIENTS)

        graphs.forget_if_sizes_changed()

        def on(backend: str) -> tuple[Engine, Any]:
            if backend == "torch":  # a kernel has just failed to build, which has its own warning
                raise _Expected("it ran layer by layer in its last call, as our kernels cannot be built here")
            tried = list(graphs.engines.get(graphs.key_of(call), ()))
            if found := _first_that_fits(graphs, call, tried):
                return found
            with graphs.lock:  # another thread may have traced it while this one waited
                new = [engine for engine in graphs.engines.get(graphs.key_of(call), ()) if engine not in tried]
                found = _first_that_fits(graphs, call, new)
                found = found or _first_that_fits(graphs, call, [self._build(module, call, graphs, backend)])
                if not found:
                    del graphs.engines[graphs.key_of(call)][0]
                    reason = f"a shape or a branch in it depends on the values of a tensor; {MOVE_IN}"
                    graphs.failures[call.kind] = Unsupported, (reason,)
                    raise Unsupported(reason)
            return found

        engine, result = runtime.run_on_backend(None, call.device, dtype, on)
        graphs.weight_norms.detach()
        self._statuses.report(module, call.method, engine.summary, paths=engine.graph.modules)
        return result

    def _trace(self, module: nn.Module, call: _Call, graphs: _Graphs) -> Graph:
        """What its code has read is guarded even if it cannot be traced, since that may be the cause."""
        status, reads = self._statuses[module], Reads()
        try:
            graph = trace(module, call.method, call.args, call.kwargs, call.device, reads)
        except SideEffect as reason:
            if str(reason) not in status.side_effects:  # it may only be filling a cache, as this call will
                status.side_effects.add(str(reason))
                raise _Expected(NEXT_CALL) from None
            status.given_up = str(reason)
            raise
        finally:
            reads.forget_changed()
            engine_cache(module).reads.append(reads)
            graphs.queries |= dict.fromkeys(reads.queries)
        status.side_effects.clear()
        return graph

    def _build(self, module: nn.Module, call: _Call, graphs: _Graphs, backend: str) -> Engine:
        if failure := graphs.failures.get(call.kind):
            raise failure[0](*failure[1])
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Unsupported("it is first called inside a CUDA graph's capture; call it once before")
        if graphs.traces >= MAX_TRACES:
            raise Unsupported(_TOO_MANY_TRACES)
        graphs.traces += 1
        try:
            graph = fuse(self._trace(module, call, graphs), call.device, backend, self.config)
            if not any(node.name == "convolution" for node in graph.nodes):
                raise _Expected(_NOTHING_TO_FUSE)
        except TraceError:
            graphs.traces -= 1
            del engine_cache(module).reads[-1:]  # or they would pile up, one for each bad input
            raise
        except Unsupported as reason:
            if reason.args != (NEXT_CALL,):
                graphs.failures[call.kind] = type(reason), reason.args
            raise
        self._statuses[module].costs[call.method, call.device.type] = graph.cost
        if graph.cost.is_slower(call.tensors, call.device.type, bool(self._statuses[module].name)):
            raise _Expected(_SLOWER)
        bucketed = backend == "triton" and not prefers_cudnn(call.device)
        engine = Engine(
            graph, call.device, frozen=self.frozen, bucketed=bucketed, on_new_weights=graphs.weight_norms.update
        )
        key = graphs.key_of(call)
        graphs.engines[key] = [engine, *graphs.engines.get(key, ())]
        return engine


def _check_mode(module: nn.Module, weight: Tensor | None, inputs: list[Tensor]) -> Tensor:
    """Returns `weight`, unless this is a kind of call that no graph serves."""
    if weight is None:
        raise Unsupported("the weights of its convolutions are not stored in them; make them parameters again")
    tensors = [weight, *inputs]
    if mode := next(filter(None, map(why_no_custom_kernel, tensors)), None):
        raise _Expected(f"it ran layer by layer in its last call, which was under {mode}")
    if needs_custom_op(tensors):  # a dispatch mode is watching it, as in a profile or a stream's measurement
        raise Unsupported
    if torch.is_grad_enabled() and any(each.requires_grad for each in itertools.chain(tensors, module.parameters())):
        raise _Expected(_GRADIENTS)
    if problem := runtime.why_no_kernel(weight.device, weight.dtype):
        advice = "ours take float32, float16 and bfloat16, with Numba on a CPU or Triton on a GPU"
        raise _Expected(f"it ran layer by layer in its last call, as no kernel can run ({problem}); {advice}")
    return weight


def graphs_of(module: nn.Module) -> list[Graph]:
    """The fused graphs that its calls have needed so far."""
    entry = engine_cache(module).entries.get(None)
    return [engine.graph for engines in entry.engine.engines.values() for engine in engines] if entry else []


def _speculate(call: _Call, graphs: _Graphs) -> bool:
    """On a GPU, a call may start before its guards are checked."""
    engines = graphs.engines.get(graphs.key_of(call), ()) if call.device.type == "cuda" else ()
    return bool(engines) and not any(engine.has_new_hooks() for engine in engines)


def _first_that_fits(graphs: _Graphs, call: _Call, engines: list[Engine]) -> tuple[Engine, Any] | None:
    """That engine, and its result."""
    for engine in engines:
        try:
            result = engine(call.tensors, call.attempts)
        except Mismatch:
            continue
        except (runtime.BackendError, torch.OutOfMemoryError, Warning):
            raise
        except Unsupported as reason:
            raise TraceError(*reason.args) from None
        except Exception as error:
            raise TraceError(f"its graph failed on this input ({runtime.describe(error)}); {MOVE_IN}") from error
        known = graphs.engines[key := graphs.key_of(call)]
        if known[0] is not engine:
            graphs.engines[key] = [engine, *(other for other in known if other is not engine)]
        return engine, result
    return None
