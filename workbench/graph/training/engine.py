"""Runs a traced call with gradients, as one autograd Function whose two passes are graphs."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from ...kernels._common import torch_internals
from ...kernels._common.tables import Indirect
from ...kernels._common.torch_modes import is_vmapped, needs_custom_op
from ..engine import may_use_cublas, unshared
from ..generators import Attempts, generator_states, rewound
from ..ir import Graph, Node, Subgraph, example, leaves, meta, versions_of
from ..ops import NoiseBuffers, is_noise
from ..passes.branches import on_streams
from ..passes.outlining import key_of
from ..program import Program, evaluate, observer, value_of_constant
from ..summary import GraphListing, summarise
from . import ops
from .backward import Backward, differentiate
from .captures import Arenas, Capture, copies
from .fusion import fuse
from .norms import spectral_norm
from .patterns import differentiable_nodes
from .tapes import with_tapes

# A shape is captured once it has had this many of the latest calls. Random lengths then never take up an arena.
RECURRING, _LATEST = 4, 8
_MAX_CAPTURES = 16  # of forward passes, for one engine
_MAX_UNREAD = 3  # nodes in other streams whose operands a stream keeps alive, before it waits for them
_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: a parameter or "
    "an input of an accelerated module has changed since its forward pass"
)


class _Pass:
    """Holds the forward graph or a backward one, in the form that runs directly and in the form that is captured."""

    def __init__(self, graph: Subgraph, pinned: Callable[[], dict[Node, int]] = dict) -> None:
        self.graph, self.direct, self._pinned = graph, Program(graph), pinned
        self.streams: dict[Node, int] = {}
        self.warm: set[Hashable] = set()  # the shapes whose kernels are compiled and whose plans are made

    @functools.cached_property
    def parallel(self) -> Program:
        self.streams |= self._pinned()
        return Program(on_streams(self.graph, self.streams, _MAX_UNREAD))


class _CapturedCall:
    """Holds the CUDA graphs of one shape in one arena."""

    def __init__(self, forward: Capture, noise: NoiseBuffers) -> None:
        self.forward, self.noise, self.backward = forward, noise, dict[tuple[int, ...], Capture | None]()


class _Saved:
    """Holds what one call saves. Autograd frees it with its own saved tensors, which frees the call's arena."""

    values: list[Any]
    shape: Hashable = None
    captured: _CapturedCall | None = None
    watched: list[Tensor]  # what the backward graph reads that the user can write to
    state: object  # their versions and addresses


def _state_of(tensors: list[Tensor]) -> object:
    return versions_of(tensors), list(map(Tensor.data_ptr, tensors))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, engine: "TrainingEngine", others: list[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        """Return the outputs that need gradients, and put all the outputs into `others`."""
        ctx.engine, ctx.tensors, ctx.versions, ctx.observer = engine, tensors, versions_of(tensors), observer.get()
        ctx.before = engine.snapshot()
        others[:], saved = engine.forward(tensors[: engine.input_count])
        vars(token := torch.empty(0, device="cpu"))["saved"] = saved
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        ctx.layer = ctx.observer and ctx.observer.current_layer()
        return tuple([others[at] for at in engine.differentiable])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        engine, saved = ctx.engine, None
        given = {at: grad for at, grad in zip(engine.differentiable, grads, strict=True) if grad is not None}
        if not given:
            return (None,) * (2 + len(ctx.tensors))
        # An earlier backward pass may have freed it, though it went through other outputs, as the stock model allows.
        with contextlib.suppress(RuntimeError):
            saved = vars(ctx.saved_tensors[0])["saved"]
        is_plain = not torch.is_grad_enabled() and not needs_custom_op(grads) and not is_vmapped(next(iter(given.values())))
        if saved and is_plain and saved.state == _state_of(saved.watched):
            with ctx.observer.backward_pass(ctx.layer) if ctx.observer else contextlib.nullcontext():
                found = engine.backward(saved, given)
        elif versions_of(ctx.tensors) == ctx.versions:
            found = engine.recompute(ctx.tensors, ctx.before, given)
        else:
            raise RuntimeError(_CHANGED)
        return None, None, *found


class TrainingEngine:
    """Runs a traced call on our kernels, and gives its results a backward pass that does too.

    It prepares the weights in every call. With `arenas`, a shape that recurs runs from CUDA graphs.
    """

    def __init__(self, traced: Graph, device: torch.device, backend: str, arenas: Arenas | None, name: str) -> None:
        self.graph, self.device, self._backend, self._traced = fuse(traced, device, backend), device, backend, traced
        self.listing, self.failed_kernels = GraphListing(traced.fx, self.graph.fx, name), dict[str, None]()
        self._planned, self._autocast = summarise(self.graph), torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)

        self._taped = forward = with_tapes(self.graph)
        needs, outputs = differentiable_nodes(forward), forward.outputs
        constants = [node for node in forward.fx.find_nodes(op="get_attr") if example(node)]
        parameters = [node for node in constants if node in needs]
        self.input_count, self._sources = len(traced.inputs), [*forward.inputs[:-1], *parameters]
        self._parameters = [value_of_constant(forward, node) for node in parameters]
        self._kept = {each.data_ptr() for each in torch_internals.storages_in([value_of_constant(forward, node) for node in constants])}
        self.differentiable = [at for at, node in enumerate(outputs) if node in needs]
        self._backward_passes: dict[tuple[int, ...], tuple[Backward, _Pass]] = {}

        whole = differentiate(forward, self.differentiable, self._sources, backend)  # no other case saves more
        self._saved, self._output_count = whole.saved, len(outputs)
        self._forward = _Pass(Subgraph(forward.constants, forward.inputs, forward.calls, [*outputs, *whole.saved]))
        self._add_backward_pass(tuple(self.differentiable), whole)
        self._exports = sorted({(node.args[3], node) for node in outputs if getattr(node, "target", None) is ops.export})
        self._read_again = self._parameters_read_again(whole, parameters)
        vectors = {each: None for node in traced.calls if node.target is spectral_norm for each in node.args[1:3]}
        self._vectors = {node: value_of_constant(traced, node) for node in vectors}

        calls = self.graph.calls
        self._may_draw, self._uses_cublas = any(meta(node).random for node in calls), any(map(may_use_cublas, calls))
        fits_capture = not any(meta(node).needs_host or (meta(node).random and not is_noise(node)) for node in calls)
        self._arenas = arenas if fits_capture and arenas and arenas.card.graphs.pool else None
        self._latest, self._noise = deque[Hashable](maxlen=_LATEST), dict[Hashable, NoiseBuffers]()
        self._captured: dict[Hashable, _CapturedCall | None] = {}  # by shape and arena. None if its capture has failed

    def _parameters_read_again(self, whole: Backward, parameters: list[Node]) -> list[Tensor]:
        """Return the parameters whose values the backward pass reads. A plain weight has been copied, and is not one."""
        nodes = [each for tape in whole.tapes.values() for each in tape.all_input_nodes]
        for node in whole.graph.calls:
            is_batch = meta(node).operation == "weight norm's gradient"
            nodes += [each for v, g, _ in node.args[0] if g for each in (v, g)] if is_batch else node.all_input_nodes
        read = {meta(node).attribute for node in nodes}
        return [value for node, value in zip(parameters, self._parameters, strict=True) if meta(node).attribute in read]

    def _add_backward_pass(self, given: tuple[int, ...], found: Backward) -> tuple[Backward, _Pass]:
        def pinned() -> dict[Node, int]:  # autograd rewinds a tape in the stream that recorded it
            return {node: self._forward.streams[recorder] for node, recorder in found.tapes.items()}

        graph = found.graph
        return self._backward_passes.setdefault(given, (found, _Pass(Subgraph(graph.constants, graph.inputs, graph.calls, graph.outputs), pinned)))

    @property
    def summary(self) -> str:
        failures = f"; but PyTorch stands in for a kernel, as {', and '.join(self.failed_kernels)}"
        return f"trains with {self._planned}{failures * bool(self.failed_kernels)}"

    def is_safe_to_speculate(self) -> bool:
        return False

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        token = runtime.kernel_fallbacks.set(self.failed_kernels)
        try:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
                yield
        finally:
            runtime.kernel_fallbacks.reset(token)

    def _with_autocast(self, dtype: Any) -> Any:
        """A graph must not hold a cast that autocast will free."""
        return torch.autocast(self.device.type, dtype or None, bool(dtype), cache_enabled=False)

    def _capture(self, run: _Pass, build: Callable[[], Any]) -> Any:
        try:
            if self._uses_cublas and self._arenas:
                self._arenas.card.keep_workspaces_apart()
            return build()
        except RuntimeError as error:
            runtime.warn_once(f"training without a CUDA graph, as the capture failed: {runtime.describe(error)}")
            return None

    # The forward pass

    def _capture_forward(self, inputs: Sequence[Tensor], shape: Hashable, pool: Any) -> _CapturedCall:
        slots, noise = inputs[0].new_empty(len(self._exports), dtype=torch.int64), self._noise[shape].like()

        def run(buffers: list[Any]) -> list[Any]:
            with noise.in_use():
                return self._forward.parallel([*buffers, slots])

        return _CapturedCall(Capture(run, inputs, slots, pool, len(self._forward.graph.calls)), noise)

    def _replay_forward(self, inputs: Sequence[Tensor], saved: _Saved, arenas: Arenas) -> list[Any] | None:
        """Return the outputs from a CUDA graph, which is captured if it is time to, or None."""
        with arenas.card.graphs.exclusive():
            if not (arena := arenas.take(saved)):
                return None
            is_due = self._latest.count(saved.shape) >= RECURRING and saved.shape in self._noise
            if (key := (saved.shape, arena)) not in self._captured and is_due and len(self._captured) < _MAX_CAPTURES:
                self._captured[key] = self._capture(self._forward, lambda: self._capture_forward(inputs, saved.shape, arena.pool))
            if not (captured := self._captured.get(key)):
                arena.holder = lambda: None
                return None
            results = captured.forward.results
            outputs, saved.values, saved.captured = results[: self._output_count], results[self._output_count :], captured
            places = {id(each.slot): each for each in outputs if isinstance(each, Indirect)}
            new = {each.slot.storage_offset(): inputs[0].new_empty(each.shape, dtype=each.dtype) for each in places.values()}
            captured.noise.refill()
            captured.forward.replay(list(inputs), [new[index] for index in range(len(new))])
            return [new[each.slot.storage_offset()] if isinstance(each, Indirect) else each for each in copies(outputs)]

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Any], _Saved]:
        saved, outputs, noise = _Saved(), None, None
        saved.watched = self._read_again
        if self._arenas and inputs and all(each.device == self.device for each in inputs) and _may_replay():
            saved.shape = key_of(inputs, self.device)
            self._latest.append(saved.shape)
            outputs = self._replay_forward(inputs, saved, self._arenas)
            noise = NoiseBuffers()
        if outputs is None:
            with noise.in_use() if noise else contextlib.nullcontext():
                results = self._forward.direct([*inputs, None])
            if noise:
                self._noise = {shape: self._noise[shape] for shape in self._latest if shape in self._noise} | {saved.shape: noise}
            outputs, saved.values = unshared(results[: self._output_count], inputs, self._kept), results[self._output_count :]
            outputs = [each.detach() if isinstance(each, Tensor) else each for each in outputs]
            saved.watched = saved.watched + [each for each in leaves(saved.values) if isinstance(each, Tensor)]
        saved.state = _state_of(saved.watched)
        return outputs, saved

    def __call__(self, inputs: Sequence[Tensor], attempts: Attempts) -> Any:
        """Return the traced call's result for these tensors, or raise GuardFailure if the graph does not fit them."""
        outputs: list[Any] = []
        attempt = attempts.attempt(self.device) if self._may_draw else contextlib.nullcontext()
        with self._running(), attempt, self._with_autocast(self._autocast) if self._autocast else contextlib.nullcontext():
            if not self.differentiable:
                with torch.no_grad():
                    return self.graph.assemble(self.forward(inputs)[0])
            results = _Function.apply(self, outputs, *inputs, *self._parameters)
        for at, result in zip(self.differentiable, results, strict=True):
            outputs[at] = result
        return self.graph.assemble(outputs)

    # The backward pass

    def _replay_backward(self, saved: _Saved, run: _Pass, given: dict[int, Tensor], values: list[Any]) -> list[Any] | None:
        assert self._arenas and saved.captured
        outputs, captures, grads = self._taped.outputs, saved.captured.backward, [each.contiguous() for each in given.values()]
        is_indirect = [outputs[at].target is ops.export and outputs.count(outputs[at]) == 1 for at in given]
        indirect, buffered = ([grad for grad, flag in zip(grads, is_indirect, strict=True) if flag == wanted] for wanted in (True, False))
        if (key := tuple(given)) not in captures and saved.shape in run.warm:
            slots = grads[0].new_empty(len(indirect), dtype=torch.int64)
            free, pool = iter(slots.split(1)), self._arenas.card.backward_pool
            inputs = [Indirect(tuple(x.shape), x.dtype, next(free)) if flag else x for x, flag in zip(grads, is_indirect, strict=True)]
            captures[key] = self._capture(run, lambda: Capture(lambda buffers: run.parallel(buffers + values), inputs, slots, pool, len(run.graph.calls)))
        if not (capture := captures.get(key)):
            return None
        capture.replay(buffered, indirect)
        return copies(capture.results)

    def backward(self, saved: _Saved, given: dict[int, Tensor]) -> list[Tensor | None]:
        """Return the gradients of the inputs and the parameters, from those of some of the outputs."""
        key = tuple(given)
        found, run = self._backward_passes.get(key) or self._add_backward_pass(key, differentiate(self._taped, key, self._sources, self._backend))
        by_node = dict(zip(self._saved, saved.values, strict=True))
        values = [by_node[node] for node in found.saved]
        with contextlib.ExitStack() as modes:
            modes.enter_context(self._running())
            if torch.is_autocast_enabled(self.device.type):
                modes.enter_context(self._with_autocast(False))
            if saved.captured and self._arenas:
                modes.enter_context(self._arenas.card.graphs.exclusive())
                if _may_replay() and (results := self._replay_backward(saved, run, given, values)):
                    return results
            results = run.direct([*given.values(), *values])
        if saved.shape in self._noise:
            run.warm = {shape for shape in run.warm if shape in self._noise} | {saved.shape}
        return results

    # Second derivatives, and the other cases that autograd itself must handle

    def snapshot(self) -> tuple[list[Tensor], Any]:
        """Return what `recompute` needs of the state before a call: spectral norm's vectors, and the generators'."""
        return copies(list(self._vectors.values())), self._may_draw and generator_states(self.device)

    def recompute(self, tensors: Sequence[Tensor], before: tuple[list[Tensor], Any], given: dict[int, Tensor]) -> list[Tensor | None]:
        """Run the traced graph again under autograd, and return the gradients of `tensors`."""
        traced, create_graph = self._traced, torch.is_grad_enabled()
        constants = {meta(node).attribute: node for node in traced.fx.find_nodes(op="get_attr")}
        sources = [*traced.inputs, *[constants[meta(node).attribute] for node in self._sources[self.input_count :]]]
        with torch.enable_grad(), self._with_autocast(self._autocast), rewound(before[1]) if before[1] else contextlib.nullcontext():
            aliases = [each.view_as(each) for each in tensors]  # so that no hook of a parameter runs twice
            values = dict(zip([*sources, *self._vectors], aliases + before[0], strict=True))
            for node in traced.calls:
                args, kwargs = evaluate(traced, (node.args, node.kwargs), values)
                with torch.set_grad_enabled(not meta(node).stops_gradient):
                    values[node] = node.target(*args, **kwargs)
        outputs, wanted = [evaluate(traced, traced.outputs[at], values) for at in given], [each for each in aliases if each.requires_grad]
        found = iter(torch.autograd.grad(outputs, wanted, list(given.values()), create_graph=create_graph, allow_unused=True))
        return [next(found) if each.requires_grad else None for each in aliases]


def _may_replay() -> bool:
    """A profile must see each node, and the user's own capture cannot hold a replay."""
    return not observer.get() and not torch.cuda.is_current_stream_capturing()
