"""Traces one call of a module, by running a clone of it under the recorder. It takes a fraction of a second.

A submodule with no convolution becomes a single node if it is large, like a transformer, or if it cannot be recorded.
The graph then calls the model's own submodule, which may do whatever it likes. A submodule that `replace` has given a
user's function is treated in the same way, even if it holds a convolution.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...kernels._common import torch_internals
from ...kernels._common.torch_modes import PLAIN_TENSORS
from ...kernels.snake.variant import Variant
from ...reasons import Declined, decline
from .. import ops
from ..cuda_graphs import attention_without_plans, capture_lock
from ..guards.modules import StrictGuards, check_not_hooked
from ..guards.reads import Reads
from ..guards.watcher import watching
from ..ir import Example, Graph, Meta, identities, is_plain, map_leaves, tensors_in, versions_of
from ..module_state import CONVOLUTIONS, IsolatedClone, replacement_of
from .recorder import Opaque, Recorder, Unrecordable, failure_of
from .sizes import retire, value_of

_MAX_INLINED_MODULES = 6  # in a submodule with no convolution. An alias-free activation has five
# Hooks from these modules do nothing. transformers leaves its own behind once a call has asked for hidden states.
_IDLE_HOOKS = ("transformers.utils.output_capturing", "workbench.models.replacement")


class Activation(Protocol):
    """Describes a module that is verified to compute Snake or its alias-free form. The tracer makes it one node."""

    variant: Variant

    def parameters_for(self, module: nn.Module, x: Tensor) -> list[Tensor] | None:
        """Return α, β and any filters, or None if the module's own code has to run on x."""


ActivationOf = Callable[[nn.Module], Activation | None]


def check_unhooked(module: nn.Module, name: str, training: bool = False) -> None:
    """With `training`, backward hooks count too, and the older spectral norm's does not."""
    ignored = *_IDLE_HOOKS, torch_internals.SpectralNorm.__module__
    check_not_hooked(module, name, backward=training, ignoring=ignored, own_call=True)
    if not training and torch_internals.norm_hooks(module) != torch_internals.weight_norm_hooks(module):
        raise decline("spectral_norm", layer=name)


def check_traceable(module: nn.Module, training: bool = False) -> None:
    """Decline a module with a hook, which a graph would not run, or with compiled code, which a clone would bypass."""
    for name, part in module.named_modules():
        check_unhooked(part, name, training)
        if torch_internals.is_compiled(part):
            raise decline("compiled", layer=name)


def _why_unusable(tensor: Tensor) -> str | None:
    """Return what keeps a graph from holding this tensor, if anything does."""
    if type(tensor) not in PLAIN_TENSORS:
        return f"a {type(tensor).__name__}"
    if tensor.is_meta:
        return "on the meta device"
    if tensor.layout != torch.strided or tensor.is_quantized:
        return "quantised" if tensor.is_quantized else "sparse"
    return "left with its memory freed" if tensor.numel() and not tensor.untyped_storage().nbytes() else None


def _same_values(first: Tensor, second: Tensor) -> bool:
    """Return whether they are equal, where NaN in the first matches anything."""
    if torch.equal(first, second):
        return True
    return first.shape == second.shape and bool(((first == second) | first.isnan()).all())


def _overwrites_argument(forward: Any, args: Any, kwargs: Any) -> bool:
    """Return whether a call changes the values of its arguments, as a Triton or Numba kernel can, unseen by PyTorch.

    It gets new values for this, since most of a trace's are zeros.
    """
    pairs: list[tuple[Tensor, Tensor]] = []

    def varied(leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and leaf.is_floating_point()):
            return value_of(leaf)
        values = (3 * torch.arange(1, leaf.numel() + 1, device=leaf.device).sin()).to(leaf.dtype).view(leaf.shape)
        pairs.append((values, given := torch.empty_like(leaf).copy_(values)))
        return given

    args, kwargs = map_leaves(varied, (args, kwargs))
    with contextlib.suppress(Exception):  # it may refuse these values
        forward(*args, **kwargs)
    return not all(torch.equal(*pair) for pair in pairs)


class Tracer(Recorder):
    """Adds to the recorder what concerns modules: their tensors, and the calls of submodules."""

    def __init__(self, device: torch.device, reads: Reads, activation_of: ActivationOf) -> None:
        super().__init__(device, reads)
        self._activation_of, self._activation_dtypes = activation_of, dict[object, torch.dtype]()
        self.entered: dict[str, None] = {}  # the paths of the submodules that were called
        self.held: dict[int, tuple[str, Tensor, Tensor]] = {}  # by id: name, the model's tensor, the clone's tensor

    # `inlining.py` has other answers to these five.

    def check(self, module: nn.Module) -> None:
        check_traceable(module)

    def forward_of(self, path: str, real: nn.Module, clone: nn.Module) -> Callable[..., Any]:
        return clone.forward

    def may_be_opaque(self, real: nn.Module) -> bool:
        """Return whether the submodule may become a single node."""
        return not any(isinstance(part, CONVOLUTIONS) for part in real.modules())

    def is_inlined(self, real: nn.Module) -> bool:
        """Return whether to try recording the operations of a submodule that may become a single node."""
        return len(list(real.modules())) <= _MAX_INLINED_MODULES

    def forget_caches(self, real: nn.Module, clone: nn.Module) -> None:
        """Undo those of the call's changes to a module's clone that do not count as state."""

    def hold(self, name: str, tensor: Tensor, copy: bool = True) -> Tensor:
        """Make one of the model's tensors a constant of the graph, and return the tensor for the clone to use."""
        if problem := _why_unusable(tensor):
            self.unusable[id(tensor)] = name, problem
            return tensor
        if id(tensor) not in self.held:
            own = tensor.detach().clone() if copy and not isinstance(tensor, nn.Parameter) else tensor
            self.held[id(tensor)] = name, tensor, own
            self.track(own, node := self.graph.constant(tensor, name))
            if tensor.dtype == torch.int64 and not tensor.ndim:  # not static, or the fusion pass would fix its value
                self.on_cpu[node] = self.graph.constant(tensor.cpu(), name, static=False)
        return self.held[id(tensor)][2]

    def as_input(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().clone().requires_grad_(leaf.requires_grad)
            self.track(leaf, self.graph.input("x", example=Example.of(leaf)))
        return leaf

    def call_submodule(self, path: str, real: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the `forward` of a submodule of the clone. `real` is the model's own submodule."""
        self.entered[path] = None
        if replacement := replacement_of(real):
            if replacement.is_running(forward.__self__):  # the user's function calls the module's own code
                return forward(*args, **kwargs)
            forward = functools.partial(replacement, forward.__self__)
        if not self._recording or self._busy:
            return forward(*args, **kwargs)
        outer, self._layer = (self._layer, self._recoverable), path
        try:
            if not (self.may_be_opaque(real) or replacement or self._activation_of(real)):
                return forward(*args, **kwargs)
            return self._inline_or_call(real, forward, args, kwargs)
        finally:
            self._layer, self._recoverable = outer

    def _inline_or_call(self, real: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """Record the submodule's operations if it `is_inlined` and they can be recorded, or else one call of it."""
        operands = None
        with self._own_work():
            with contextlib.suppress(Unrecordable):  # without operands, we can only record the submodule's operations
                operands = self.nodes_of(args, keep_sizes=True), self.nodes_of(kwargs, keep_sizes=True)
            if operands and (result := self._activation(real, forward, args, kwargs)) is not None:
                return result
            tensors = tensors_in((args, kwargs))
            versions, groups = versions_of(tensors), self.aliases.groups_of(tensors)
        if operands is None:
            return forward(*args, **kwargs)
        before, recoverable, given = self.progress(), self._recoverable, identities((args, kwargs))
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._recording, self._recoverable = self.is_inlined(real), True
        result = self._with_plain_sizes_if_needed(forward, args, kwargs)
        with self._own_work():
            for tensor in tensors_in(result):
                self.node_of(tensor)
        if self._recording:
            return result

        self.erase_since(before)
        self._recording, self._recoverable, now = True, recoverable, self.progress()
        # Libraries such as transformers skip the checks that would wait for the GPU if they see a capture.
        waits = now.syncs > before.syncs and now.capture_checks == before.capture_checks
        random = now.draws > before.draws
        needs_host = random or waits or now.host_operations > before.host_operations
        with self._own_work():
            written = versions_of(tensors) != versions or not groups.isdisjoint(self._written[before.writes :])
            written = written or (now.exposures > before.exposures and _overwrites_argument(forward, args, kwargs))
            if written or identities((args, kwargs)) != given:
                raise Unrecordable("writes_argument")
            if self.settings_changed():
                raise Unrecordable("changes_settings")
            call = self.graph.constant(real, self._layer), *operands, modes if now.queries > before.queries else None
            info = Meta("module", required=True, random=random, needs_host=needs_host)
            result = result.detach() if isinstance(result, Tensor) else map_leaves(value_of, result)
            return self._bind(self._add(ops.call_submodule, call, {}, info), result)
        return result

    def _with_plain_sizes_if_needed(self, forward: Any, args: Any, kwargs: Any) -> Any:
        """Call a submodule. If it fails while it is recorded, stop recording and call it again, with real integers.

        Triton, Numba and C extensions refuse a symbolic size.
        """
        if self._recording:
            try:
                return forward(*args, **kwargs)
            except Exception:
                if self.failure:
                    raise
                self._recording = False
        return forward(*map(value_of, args), **{name: value_of(value) for name, value in kwargs.items()})

    def _activation(self, real: nn.Module, forward: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Record a verified activation as one node, and return its result. Return None for any other call."""
        activation, x = self._activation_of(real), args[0] if len(args) == 1 and not kwargs else None
        if not activation or not isinstance(x, Tensor) or self.settings_changed():
            return None
        tensors = activation.parameters_for(real, x)
        if not tensors or {each.device for each in (x, *tensors)} != {self.device}:
            return None
        if (key := (activation, *[each.dtype for each in (x, *tensors)])) not in self._activation_dtypes:
            with torch_internals.without_function_modes():  # run one sample to learn the dtype and what its code reads
                self._activation_dtypes[key] = forward(x[:1, :, :1]).dtype
        parameters = [self.node_of(self.hold(self._layer, each)) for each in tensors]
        call = self.node_of(x), self.graph.constant(real, self._layer), parameters, activation.variant
        node = self._add(ops.call_activation, call, {}, Meta("snake"))
        return self._bind(node, self.zeros(x, self._activation_dtypes[key], [x, *tensors]))


def _record(tracer: Tracer, module: nn.Module, method: str, args: Any, kwargs: Any, inference: bool) -> Any:
    """Call a clone of the module under the tracer, and return its result. Decline if the call has a side effect."""
    args, kwargs = map_leaves(tracer.as_input, (args, kwargs))
    (_, _, clone), *parts = IsolatedClone(module, tracer.hold).parts
    tracer.forward_of("", module, clone)
    for name, parameter in inspect.signature(getattr(clone, method.replace("__call__", "forward"))).parameters.items():
        for tensor in tensors_in(parameter.default):
            tracer.hold(name, tensor, copy=False)
    protected = [*tensors_in((args, kwargs)), *(own for _, _, own in tracer.held.values())]
    tracer.read_only, versions = tracer.aliases.groups_of(protected), versions_of(protected)
    for path, real, part in parts:
        part.forward = functools.partial(tracer.call_submodule, path, real, tracer.forward_of(path, real, part))

    given, guards, written = identities((args, kwargs)), StrictGuards(clone), list[str]()
    call, watched = getattr(clone, method), watching(module, tracer.reads, tracer.report, written)
    gradients = torch.is_grad_enabled()
    try:
        with watched, torch.inference_mode(inference), torch.set_grad_enabled(gradients), tracer.draws, tracer:
            result = call(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise Declined(tracer.failure or failure_of("", error)) from None
    if tracer.failure:
        raise Declined(tracer.failure)

    for _, real, part in parts:
        tracer.forget_caches(real, part)
    changed = [] if guards.check(clone) else [guards.changed(clone)]
    changed += [name for name, real, own in tracer.held.values() if real is not own and not _same_values(real, own)]
    if changed := changed + written + tracer.reads.changed():
        raise decline("keeps_state", changed[0])
    if versions_of(protected) != versions:
        raise decline("writes_input")
    if identities((args, kwargs)) != given:
        raise decline("writes_container")
    return result


def trace(
    module: nn.Module, method: str, args: Any, kwargs: Any, device: torch.device, reads: Reads | None = None,
    activation_of: ActivationOf = lambda module: None, make_tracer: Callable[..., Tracer] = Tracer,
) -> Graph:  # fmt: skip
    """Return the graph of one call of a method. It is valid while `reads` and the module's guards hold.

    It raises Declined unless running the graph does everything that the call does.
    """
    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    tracer = make_tracer(device, Reads() if reads is None else reads, activation_of)
    tracer.check(module)
    with capture_lock, torch.inference_mode(False), torch.set_grad_enabled(gradients), attention_without_plans():
        try:
            parts, tracer.graph.assemble = torch_internals.flatten(
                _record(tracer, module, method, args, kwargs, inference)
            )
            if unknown := [part for part in parts if not (is_plain(part) or isinstance(part, Tensor))]:
                raise decline("returns_object", "cache" if type(unknown[0]) is Opaque else type(unknown[0]).__name__)
            outputs = list(map(tracer.node_of, parts))
        except Unrecordable as unrecordable:
            raise Declined(unrecordable.reason) from None
        finally:
            for number in tracer.numbers:
                retire(number)
    for parameter in set(tracer.flags_read):
        tracer.reads.add("requires_grad", functools.partial(getattr, parameter, "requires_grad"))
    tracer.graph.modules = tuple(tracer.entered)
    return tracer.graph.finish(outputs)
