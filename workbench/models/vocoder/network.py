"""The fast path of one network: it finds or traces the graph for a call, runs it, and tells the patch how that went."""

import contextlib
import functools
import importlib
import operator
import threading
import weakref
from collections.abc import Callable, Container, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...graph import ops
from ...graph.cuda_graphs import global_settings
from ...graph.engine import Engine, WeightNorms
from ...graph.generators import Attempts
from ...graph.guards.reads import Reads
from ...graph.ir import Example, Graph, GuardFailure, is_plain, leaves, map_leaves, versions_of
from ...graph.module_state import CONVOLUTIONS, TRAINED_CONVOLUTIONS, convolutions_in, original_class, weights_of
from ...graph.passes import optimise
from ...graph.summary import GraphListing
from ...graph.tracing import check_traceable, trace
from ...kernels._common import torch_internals
from ...kernels._common.torch_internals import BUFFERS, CHILDREN, PARAMETERS
from ...kernels._common.torch_modes import PLAIN_TENSORS, is_recorded, needs_custom_op, why_no_custom_kernel
from ...kernels.conv.tiling import prefers_cudnn
from ...patch import Patch
from ...reasons import Declined, Reason, bypass, decline, warn_of
from ..replacement import Replacement
from ..state import GraphOptions, ModuleState, activation_of, installed_state

MAX_TRACES = 12  # per module, over all its methods, dtypes, flags and branches
_MAX_RETRACES = 6  # the most consecutive calls that may retrace. Then we give up, as one trace costs many calls
# Checking a large model's guards only to decline again is slow. So after 4 declines in a row, only 1 call in 16 checks.
_CHECKED_FIRST, _CHECKED_EVERY = 4, 16
_HOLD_FILTERS = (*TRAINED_CONVOLUTIONS, nn.ModuleList)  # a parametrized weight lies in a ModuleList
_SIDE_EFFECTS = ("keeps_state", "writes_input")
# These reasons are reported for every network. Other silent reasons hold for inner blocks too, so they are shown once.
_ABOUT_ONE_NETWORK = ("slower", "small_layers", "nothing_to_fuse")
_NOT_CALLED_YET = Reason("not_called_yet")


class Call:
    def __init__(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.method, self.args, self.kwargs, self.leaves = method, args, kwargs, leaves((args, kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.attempts, self.may_speculate = Attempts(), True
        self.has_raised = False  # whether its trace or its graph raised an error, which may be the input's fault

    def prepare(self, weight: Tensor) -> None:
        """Compute the call's `signature`, which covers everything but shapes. `weight` is any convolution weight."""
        if unknown := [leaf for leaf in self.leaves if not (isinstance(leaf, Tensor) or is_plain(leaf))]:
            raise decline("object_argument", type(unknown[0]).__name__)
        self.device, self.dtype, self.signature = weight.device, weight.dtype, self._describe(lambda value: value)

    def _describe(self, plain: Callable[[Any], object]) -> Hashable:
        def leaf(value: Any) -> object:
            if not isinstance(value, Tensor):
                return repr(plain(value))
            # Seeded noise depends on the layout, which is ambiguous for an axis of size 1, so the key notes those.
            shape, is_transposed = (1, 1, *value.shape), not value.is_contiguous() and Example.of(value).transposed
            return (
                len(shape),
                value.dtype,
                value.device,
                is_transposed,
                value.requires_grad,
                shape[-2] == 1,
                shape[-1] == 1,
            )

        values = (*self.args, *self.kwargs.values())
        is_flat = len(values) == len(self.leaves) and all(map(operator.is_, values, self.leaves))
        nesting = tuple(self.kwargs) if is_flat else repr(map_leaves(lambda _: 0, (self.args, self.kwargs)))
        return self.method, nesting, *map(leaf, self.leaves), global_settings(), torch.get_default_dtype()

    @property
    def kind(self) -> Hashable:
        """Return the signature with types in place of strings and numbers, so one failed trace covers all values."""
        return self._describe(lambda value: type(value) if type(value) in (str, int, float) else value)


class Traces:
    """Holds a network's engines, and the kinds of call that were declined, for as long as its guards hold."""

    def __init__(self, module: nn.Module) -> None:
        self.tensors, self.weight_norms = weights_of(module), WeightNorms(module.modules())
        self.queries: dict[Callable[[], object], None] = {}  # the getters of PyTorch settings that the model calls
        self.engines: dict[Hashable, list[Engine]] = {}  # by `key_of`; the most recently used comes first
        self.declined: dict[Hashable, Reason] = {}  # by `Call.kind`
        self.count, self.lock = 0, threading.RLock()
        self._sizes = [each for each in self.tensors if each.dtype == torch.int64 and not (each.ndim or each.is_cpu)]
        self._size_versions = versions_of(self._sizes)

    def key_of(self, call: Call) -> Hashable:
        return call.signature, *map(operator.call, self.queries)

    def engines_for(self, call: Call) -> list[Engine]:
        return self.engines.get(self.key_of(call), [])

    def after_call(self) -> None:
        self.weight_norms.detach()

    def forget_if_sizes_changed(self) -> None:
        """Drop the engines if a size in a 0-d tensor on a GPU has changed, as a graph holds a copy on the CPU."""
        if (versions := versions_of(self._sizes)) != self._size_versions:
            self.engines, self.count, self._size_versions = {}, 0, versions

    def may_speculate(self, call: Call) -> bool:
        """Return whether the call may start before its guards are checked, which gains time on a GPU."""
        engines = self.engines_for(call) if call.device.type == "cuda" and call.may_speculate else ()
        return bool(engines) and all(map(Engine.is_safe_to_speculate, engines))

    def run_first_that_fits(self, call: Call, engines: list[Engine]) -> tuple[Engine, Any] | None:
        """Return the first of these engines whose graph fits the call, with its result, and move it to the front."""
        for engine in engines:
            try:
                result = engine(call.tensors, call.attempts)
            except GuardFailure:
                continue
            except (runtime.BackendError, torch.OutOfMemoryError, Warning):
                raise
            except Exception as error:
                call.has_raised = True
                if isinstance(error, Declined):
                    raise
                raise decline("graph_failed", runtime.describe(error)) from error
            if (known := self.engines_for(call))[:1] != [engine]:
                self.engines[self.key_of(call)] = [engine, *(other for other in known if other is not engine)]
            return engine, result
        return None


def _first_filter(module: nn.Module | None) -> Tensor | None:
    """Return any convolution weight, for its device and dtype. `parameters()` would cost several launches' time."""
    state = vars(module) if module is not None else {}
    for store in (PARAMETERS, BUFFERS) if isinstance(module, _HOLD_FILTERS) else (PARAMETERS,):
        for weight in state.get(store, {}).values():
            if weight is not None and weight.ndim in (3, 4):
                return weight
    for child in state.get(CHILDREN, {}).values():
        if (found := _first_filter(child)) is not None:
            return found
    return None


def _check_mode(module: nn.Module, inputs: list[Tensor]) -> Tensor:
    """Decline if no graph can serve a call in the current mode. Otherwise return one of the convolution weights."""
    if (weight := _first_filter(module)) is None:
        raise decline("weights_elsewhere")
    tensors = [weight, *inputs]
    if mode := why_no_custom_kernel(next((each for each in tensors if type(each) not in PLAIN_TENSORS), weight)):
        raise decline("under_mode", mode, warns=False)
    if needs_custom_op(tensors):  # a dispatch mode is watching it, as in a profile or a stream's measurement
        raise bypass()
    if problem := runtime.why_no_kernel(weight.device, weight.dtype):
        raise decline("no_kernel", problem, warns=False)
    torch_internals.check_no_global_hooks()
    torch_internals.check_no_cached_parametrizations()
    return weight


def fallback_of(module: nn.Module) -> str:
    return f"{type(module).__name__} runs layer by layer"


def label_of(name: str, method: str) -> str:
    """Return the name under which the patch shows a method of a network."""
    return name if method == "__call__" else f"{name}.{method}()".lstrip(".")


class Network(ModuleState):
    """Traces, caches and runs the graphs of one accelerated module, and reports to the patch how each call ran.

    `outer` lists the Networks of its parent modules, the outermost first.
    """

    options: GraphOptions
    KINDS: tuple[type, ...] = CONVOLUTIONS  # the layers that its graphs run on our kernels
    TOO_SMALL = Reason("slower", warns=False)  # for a call on which a graph would lose time

    def __init__(
        self, module: nn.Module, name: str, patch: Patch | None, options: GraphOptions, outer: list["Network"]
    ) -> None:
        super().__init__(module, name, patch)
        self.options, self._outer = options, list(map(weakref.ref, outer))
        self.trainers: dict[bool, Any] = {}  # they serve the calls with gradients, by the module's `training` flag
        self._start_afresh()
        self._warned_of: Reason | None = None  # the latest reason that this network, and no outer one, has reported
        self._skipped: set[str] = set()  # it holds this network's name while that is listed in `patch.skipped`

    def _start_afresh(self) -> None:
        """Reset what earlier calls have taught. That outlasts a failed guard, but not a `replace` or its undo."""
        self._replacement_changes, self._consecutive_rebuilds = Replacement.changes, 0
        self._costs: dict[tuple[str, str], Any] = {}  # by method and device type. Each says if a call `is_slower`
        self._side_effects: set[Reason] = set()  # the side effects seen since the last successful trace
        self._given_up: Reason | None = None  # set once two traces show the same side effect, which ends all tracing
        self._declined_signature, self._times_declined = object(), 0  # the signature last declined, and a repeat count

    @property
    def outer(self) -> list["Network"]:
        return list(filter(None, (reference() for reference in self._outer)))

    @property
    def graphs(self) -> list[Graph]:
        """The fused graphs that its calls have needed so far."""
        return [engine.graph for engines in self.engine.engines.values() for engine in engines] if self.engine else []

    # One call

    def call(self, module: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of the module's method, or raise Declined to leave the call to its own code."""
        call = Call(method, args, kwargs)
        if self._replacement_changes != Replacement.changes:
            self._start_afresh()
            call.may_speculate = False  # an old graph might call the user's new function, which would then run twice
        try:
            self._check_cost(call)
            call.prepare(_check_mode(module, call.tensors))
            return self._with_guards(module, call)
        except Declined as declined:
            reason = declined.reason
        if not (call.attempts or call.has_raised):
            raise Declined(self._report_declined(module, method, reason))

        # The module's own code gets the noise that the graph has drawn. If the input is at fault, that code raises its
        # own error, and there is nothing to report.
        with call.attempts.attempt(call.device) if call.attempts else contextlib.nullcontext():
            result = getattr(original_class(module), method)(module, *args, **kwargs)
        if call.has_raised and self.engine:
            self.engine.declined[call.kind] = reason
        warn_of(self._report_declined(module, method, reason), fallback_of(module))
        return result

    def _check_cost(self, call: Call) -> None:
        kind = call.tensors[0].device.type if call.tensors else ""
        if (cost := self._costs.get((call.method, kind))) and cost.is_slower(call.tensors, kind, bool(self.name)):
            raise Declined(self.TOO_SMALL)

    def _with_guards(self, module: nn.Module, call: Call) -> Any:
        times = self._times_declined + 1 if call.signature == self._declined_signature else 0
        self._times_declined = times
        if times >= _CHECKED_FIRST and times % _CHECKED_EVERY:
            raise bypass()  # the patch has the reason already
        self._declined_signature = None
        try:
            if self._given_up:
                raise Declined(self._given_up)
            return self.run(
                module, None, lambda: self._new_traces(module), functools.partial(self._run, module, call),
                speculate=lambda traces, _: traces.may_speculate(call), max_rebuilds=_MAX_RETRACES,
            )  # fmt: skip
        except Declined as declined:
            if declined.reason.warns and not call.has_raised:
                self._declined_signature = call.signature
            raise

    def _run(self, module: nn.Module, call: Call, traces: Traces) -> Any:
        """Run the engine that fits the call, or else a new one."""
        self._check_gradients(traces.tensors)
        call.has_raised = False  # a speculative run may have set it
        traces.forget_if_sizes_changed()

        def on(backend: str) -> tuple[Engine, Any]:
            if backend == "torch":  # a kernel has just failed to build, which has its own warning
                raise decline("kernels_failed", warns=False)
            if found := traces.run_first_that_fits(call, tried := traces.engines_for(call)):
                return found
            with traces.lock:  # another thread may have traced it while this one waited
                found = traces.run_first_that_fits(call, [new for new in traces.engines_for(call) if new not in tried])
                found = found or traces.run_first_that_fits(call, [self._build(module, call, traces, backend)])
                if not found:  # not even the graph of this very call fits it
                    traces.engines[traces.key_of(call)] = traces.engines_for(call)[1:]
                    raise Declined(traces.declined.setdefault(call.kind, Reason("data_dependent")))
            return found

        engine, result = runtime.run_on_backend(None, call.device, call.dtype, on)
        traces.after_call()
        self._report(module, call.method, engine.summary, engine)
        return result

    def _build(self, module: nn.Module, call: Call, traces: Traces, backend: str) -> Engine:
        """Trace the call, run the passes, and return the new engine."""
        if reason := traces.declined.get(call.kind):
            raise Declined(reason)
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise decline("first_call_in_capture")
        if traces.count >= MAX_TRACES:
            raise decline("too_many_traces")
        if backend == "triton":
            importlib.import_module("...kernels._common.triton_internals", __package__).start_hashing()
        engine = self._engine_for(self._trace(module, call, traces), call, traces, backend)
        traces.engines[traces.key_of(call)] = [engine, *traces.engines_for(call)]
        return engine

    # `training.py` has other answers to these four.

    def _new_traces(self, module: nn.Module) -> Traces:
        return Traces(module)

    def _check_gradients(self, tensors: list[Tensor]) -> None:
        if torch.is_grad_enabled() and is_recorded(tensors):
            raise decline("gradients", warns=False)

    def _record(self, module: nn.Module, call: Call, reads: Reads) -> Graph:
        return trace(module, call.method, call.args, call.kwargs, call.device, reads, activation_of)

    def _engine_for(self, traced: Graph, call: Call, traces: Traces, backend: str) -> Engine:
        graph = optimise(traced, call.device, backend, self.options.config)
        if not any(node.target is ops.convolve for node in graph.calls):
            raise Declined(traces.declined.setdefault(call.kind, Reason("nothing_to_fuse", warns=False)))
        self._costs[call.method, call.device.type] = graph.cost
        self._check_cost(call)
        bucketed, update = backend == "triton" and not prefers_cudnn(call.device), traces.weight_norms.update
        engine = Engine(graph, call.device, frozen=self.options.frozen, bucketed=bucketed, on_new_weights=update)
        engine.listing = GraphListing(traced.fx, graph.fx, self.name)
        return engine

    def _trace(self, module: nn.Module, call: Call, traces: Traces) -> Graph:
        """Trace the call and return its graph. Its reads are guarded even if it declines, as they may be the cause."""
        reads = Reads()
        try:
            graph = self._record(module, call, reads)
        except Declined as declined:
            reason = declined.reason
            call.has_raised = reason.code == "trace_failed"
            if reason.code in _SIDE_EFFECTS:
                if reason not in self._side_effects:  # it may only be filling a cache, so try again on the next call
                    self._side_effects.add(reason)
                    raise decline("next_call", warns=False) from None
                self._given_up = reason
            if not call.has_raised:
                traces.declined[call.kind] = reason
            raise
        finally:
            if not call.has_raised:  # otherwise guards would pile up, and bad inputs would count towards MAX_TRACES
                reads.forget_changed()
                self.reads.append(reads)
                traces.count += 1
                traces.queries |= dict.fromkeys(reads.queries)
        self._side_effects.clear()
        return graph

    # What the patch shows

    def announce(self, module: nn.Module) -> None:
        """Report what is known of an outermost network before its first call."""
        try:
            check_traceable(module, training=any(map(torch_internals.norm_hooks, module.modules())) and module.training)
        except Declined as declined:
            self._report(module, "__call__", Reason("layer_by_layer", (declined.reason,)), skipped=True)
        else:
            self._report(module, "__call__", _NOT_CALLED_YET)

    def _report(
        self, module: nn.Module, method: str, note: Reason | str, engine: Engine | None = None, skipped: bool = False
    ) -> None:
        """Record in the patch how a method ran. Drop the notes of inner networks that ran inside `engine`'s graph."""
        if (patch := self.patch()) is None:
            return
        label, patch.graph = label_of(self.name, method), engine and engine.listing
        if not skipped and patch._notes.get(label) == note:
            return
        for network in (self, *self.outer):
            if patch._notes.get(network.name) is _NOT_CALLED_YET:
                patch._notes.pop(network.name, None)
        patch._notes.pop(label, None)
        for inner in self._inner(module, engine.graph.modules) if engine else ():
            if inner.patch() is patch:
                patch._notes.pop(inner.name, None)
        if skipped:
            patch.skipped[self.name] = str(note)
            self._skipped.add(self.name)
        else:
            patch._notes[label] = note
            if self._skipped:
                patch.skipped.pop(self._skipped.pop(), None)

    def _inner(self, module: nn.Module, paths: Container[str] | None = None) -> list["Network"]:
        """Return the networks inside this one, or only those at `paths`."""
        parts = [part for path, part in module.named_modules() if path and (paths is None or path in paths)]
        return [state for state in map(installed_state, parts) if isinstance(state, Network)]

    def _is_shown(self, method: str) -> bool:
        """Return whether this network is outermost, or already has a line in the printed patch."""
        patch = self.patch()
        return not self._outer or (patch is not None and label_of(self.name, method) in patch._notes)

    def _report_declined(self, module: nn.Module, method: str, reason: Reason) -> Reason:
        """Record why a call was declined. Return the reason, with `warns` off if another network reports or runs it."""
        if reason.code == "spectral_norm" and self.trainers:  # a discriminator is being validated
            reason = Reason("layer_by_layer", (reason,), warns=False)
        if not reason.warns:
            if reason.code in _ABOUT_ONE_NETWORK or (reason.code != "bypassed" and self._is_shown(method)):
                self._report(module, method, reason)
            return reason
        inner = self._inner(module)
        covered = {layer for each in inner for layer in convolutions_in(each.module(), TRAINED_CONVOLUTIONS)}
        if covered.issuperset(convolutions_in(module, self.KINDS)):
            self._report(module, method, Reason("only_blocks", (reason,)))  # the inner blocks are traced instead
            return reason._replace(warns=False)
        # One cause, such as a hook, stops every network around it. Only the outermost reports it.
        if any(each._has_same_cause(reason, self.name) for each in self.outer):
            if self._is_shown(method):
                self._report(module, method, Reason("layer_by_layer", (reason,)))
            return reason._replace(warns=False)
        self._warned_of = reason
        self._report(module, method, Reason("around_blocks" if inner else "layer_by_layer", (reason,)), skipped=True)
        return reason

    def _has_same_cause(self, reason: Reason, inner_name: str) -> bool:
        """Return whether this network has already warned of the same cause that an inner network gives."""
        if (own := self._warned_of) is None or (own.code, own.details) != (reason.code, reason.details):
            return False
        return not own.layer or f"{self.name}.{own.layer}".strip(".") == f"{inner_name}.{reason.layer}".strip(".")
