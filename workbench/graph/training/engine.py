"""Runs a traced call with gradients, as one autograd Function whose two passes are graphs."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import runtime
from ...kernels._common import torch_internals
from ...kernels._common.torch_modes import gradients_by_autograd, is_vmapped, needs_custom_op
from ..engine import unshared
from ..generators import Attempts, States, generator_states, rewound
from ..ir import Graph, GuardFailure, example, meta, tensors_in, versions_of
from ..program import Program, evaluate, observer, value_of_constant
from ..summary import GraphListing, summarise, with_failures
from .captures import Arenas, copies
from .fusion import fuse
from .norms import spectral_norm
from .programs import Programs
from .replays import Replays, Saved, fits_capture
from .results import InnerGradients, Results

_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: a parameter or "
    "a buffer of an accelerated module, or its input, has changed since its forward pass"
)


class _Before(NamedTuple):
    """Holds what a call started from, so that it can be computed again."""

    tensors: Sequence[Tensor]  # its inputs and parameters
    versions: list[int]  # of those, and of the graph's other constants
    singular_vectors: list[Tensor]
    generators: States


def _state_of(tensors: list[Tensor]) -> object:
    return versions_of(tensors), list(map(Tensor.data_ptr, tensors))


class GraphFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, engine: "TrainingEngine", outputs: list[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        """Put all the outputs into `outputs`, and return those that need gradients."""
        ctx.engine, ctx.before, watching = engine, engine.before(tensors), observer.get()
        ctx.observed, ctx.inner = watching.for_backward() if watching else contextlib.nullcontext, None
        outputs[:], saved = engine.forward(tensors[: len(tensors) - len(engine.programs.parameters)])
        vars(token := torch.empty(0, device="cpu"))["saved"] = saved
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        return tuple([outputs[at] for at in engine.programs.differentiable])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        engine, saved = ctx.engine, None
        given = {at: grad for at, grad in zip(engine.programs.differentiable, grads, strict=True) if grad is not None}
        hooks = ctx.inner.hooks(ctx, given) if ctx.inner else []
        found = None if given else [None] * len(ctx.before.tensors)
        # A backward pass through other outputs may have freed it. The stock model allows that if they share no layer.
        with contextlib.suppress(RuntimeError):
            saved = vars(ctx.saved_tensors[0])["saved"]
        is_recorded = torch.is_grad_enabled() or needs_custom_op(grads) or any(map(is_vmapped, [*given.values()][:1]))
        if not (found or is_recorded or hooks) and saved and saved.state == _state_of(saved.watched):
            with ctx.observed(), contextlib.suppress(GuardFailure):
                found = engine.backward(saved, given)
        found = found or engine.recompute(ctx.before, given, hooks)
        for source, grad in zip(ctx.before.tensors, found, strict=True):
            if grad is None and source.is_leaf:  # the stock model's backward pass would not reach it
                torch_internals.skip_hooks_without_gradient(source)
        return None, None, *found


class TrainingEngine:
    """Runs a traced call on our kernels, and gives its results a backward pass that does too.

    It prepares the weights in every call. With `arenas`, a shape that recurs runs from CUDA graphs.
    """

    def __init__(self, traced: Graph, device: torch.device, backend: str, arenas: Arenas | None, name: str) -> None:
        self.graph, self.device, self._traced = fuse(traced, device, backend), device, traced
        self.listing, self.failed_kernels = GraphListing(traced.fx, self.graph.fx, name), dict[str, None]()
        self.programs, self._planned = Programs(self.graph, backend), f"in training: {summarise(self.graph)}"
        self._replays = Replays(self.graph, self.programs, arenas) if arenas and fits_capture(self.graph) else None
        self._autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        self._kept = {each.data_ptr() for each in torch_internals.storages_in(list(self.programs.constants.values()))}
        vectors = [each for node in traced.calls if node.target is spectral_norm for each in node.args[1:3]]
        self._singular_vectors = {node: value_of_constant(traced, node) for node in vectors}
        self._may_draw, self.results = any(meta(node).random for node in traced.calls), Results(traced)
        constants = {meta(node).attribute: node for node in traced.fx.find_nodes(op="get_attr") if example(node)}
        self._trained = [constants.pop(meta(node).attribute) for node in self.programs.sources[len(traced.inputs) :]]
        others = [node for node in constants.values() if node not in self._singular_vectors]
        self._frozen = {node: value_of_constant(traced, node) for node in others}  # weights, buffers and literals

    @property
    def summary(self) -> str:
        return with_failures(self._planned, self.failed_kernels)

    @contextlib.contextmanager
    def _running(self, autocast: torch.dtype | None) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            modes.callback(runtime.kernel_fallbacks.reset, runtime.kernel_fallbacks.set(self.failed_kernels))
            if (kind := self.device.type) == "cuda" and torch.cuda.current_device() != self.device.index:
                modes.enter_context(torch.cuda.device(self.device))
            if autocast or torch.is_autocast_enabled(kind):  # a graph must not hold a cast that autocast will free
                modes.enter_context(torch.autocast(kind, autocast, bool(autocast), cache_enabled=False))
            yield

    def _forward_directly(self, inputs: Sequence[Tensor], saved: Saved, program: Program) -> list[Any]:
        results, count = program([*inputs, None]), len(self.programs.outputs)
        saved.values, saved.watched = results[count:], saved.watched + tensors_in(results[count:])
        return [x.detach() if isinstance(x, Tensor) else x for x in unshared(results[:count], inputs, self._kept)]

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Any], Saved]:
        (saved := Saved()).watched = self.programs.read_again
        directly = functools.partial(self._forward_directly, inputs, saved)
        outputs = (
            self._replays.forward(inputs, saved, directly) if self._replays else directly(self.programs.forward.direct)
        )
        saved.state = _state_of(saved.watched)
        return outputs, saved

    def backward(self, saved: Saved, given: dict[int, Tensor]) -> list[Tensor | None]:
        """Return the gradients of the inputs and the parameters, from those of some of the outputs."""
        run, indices = self.programs.backward(tuple(given))
        values = [saved.values[at] for at in indices]

        def directly(program: Program) -> list[Any]:
            return unshared(program([*given.values(), *values]), [*given.values()], set())

        with self._running(None):
            return (
                self._replays.backward(saved, run, given, values, directly) if self._replays else directly(run.direct)
            )

    def __call__(self, inputs: Sequence[Tensor], attempts: Attempts) -> Any:
        """Return the traced call's result for these tensors, or raise GuardFailure if the graph does not fit them."""
        outputs: list[Any] = []
        with (
            self._running(self._autocast),
            attempts.attempt(self.device) if self._may_draw else contextlib.nullcontext(),
        ):
            if not self.programs.differentiable:
                with torch.no_grad():
                    return self.graph.assemble(self.results.restore_aliases(self.forward(inputs)[0], inputs))
            results = GraphFunction.apply(self, outputs, *inputs, *self.programs.parameters)
        for at, result in zip(self.programs.differentiable, results, strict=True):
            outputs[at] = result
        if self.results.inner:
            results[0].grad_fn.inner = InnerGradients(self.results, outputs)
        return self.graph.assemble(self.results.restore_aliases(outputs, inputs))

    # Second derivatives, and the other backward passes that autograd itself must run

    def before(self, tensors: Sequence[Tensor]) -> _Before:
        generators = generator_states(self.device) if self._may_draw else {}
        versions = versions_of([*tensors, *self._frozen.values()])
        return _Before(tensors, versions, copies(list(self._singular_vectors.values())), generators)

    def recompute(self, before: _Before, given: dict[int, Tensor], hooks: list[tuple[int, Any]]) -> list[Tensor | None]:
        """Run the traced graph again under autograd, and return the gradients of the inputs and the parameters.

        Each of the `hooks` is put on the output with its index.
        """
        if versions_of([*before.tensors, *self._frozen.values()]) != before.versions:
            raise RuntimeError(_CHANGED)
        traced = self._traced

        def run(*tensors: Tensor) -> list[Tensor]:
            nodes = *traced.inputs, *self._trained, *self._singular_vectors
            values = dict(zip(nodes, [*tensors, *before.singular_vectors], strict=True))
            values |= {node: tensor.detach() for node, tensor in self._frozen.items()}  # it may be unfrozen by now
            with self._running(self._autocast), rewound(before.generators):
                for node in traced.calls:
                    args, kwargs = evaluate(traced, (node.args, node.kwargs), values)
                    with torch.set_grad_enabled(not meta(node).stops_gradient):
                        values[node] = node.target(*args, **kwargs)
            for at, hook in hooks:
                values[traced.outputs[at]].register_hook(hook)
            return [values[traced.outputs[at]] for at in given]

        return gradients_by_autograd(run, before.tensors, [x.requires_grad for x in before.tensors], [*given.values()])
