"""Traces one call of a model, by running a clone of it under the recorder. It takes a fraction of a second.

A submodule with no convolution becomes a single node if it is large, like a transformer, or if it cannot be recorded.
The graph then calls the model's own submodule, which may do whatever it likes.
"""

import contextlib
import dataclasses
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels._common import torch_internals
from ...runtime import Unsupported
from .._common.cuda_graphs import attention_without_plans, capture_lock, watch_syncs
from .._common.guards import StrictGuards
from .._common.reads import Reads
from .._common.watcher import watching
from ..snake import fused_snake_of
from . import operations, steps
from .graph import Example, Graph, Node, constant, identities, is_plain, map_leaves
from .isolation import Clone, SideEffect, check_traceable
from .recorder import MOVE_IN, MOVE_OUT, Opaque, Recorder, Unrecordable, failed, tensors_in, versions_of
from .sizes import retire, value_of

_MAX_INLINED_MODULES = 6  # in a submodule with no convolution. An alias-free activation has five


class _Tracer(Recorder):
    def __init__(self, device: torch.device, syncs: list[Any], reads: Reads) -> None:
        super().__init__(device, syncs, reads)
        self.entered: dict[str, None] = {}

    def call_submodule(self, path: str, real: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.entered[path] = None
        if not self._recording or self._busy:
            return forward(*args, **kwargs)
        outer, self._layer = (self._layer, self._recoverable), path
        try:
            if operations.convolutions_in(real) and not fused_snake_of(real):
                return forward(*args, **kwargs)
            return self._call_without_convolutions(real, forward, args, kwargs)
        finally:
            self._layer, self._recoverable = outer

    def _call_without_convolutions(self, real: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        node = None
        with self._own_work():
            target = functools.partial(steps.call_submodule, real)
            with contextlib.suppress(Unrecordable):  # it matters only if the submodule cannot be recorded either
                node = Node(target, map_leaves(self.node_of, args), map_leaves(self.node_of, kwargs), "module")
            if node and (result := self._snake(real, forward, node, args)) is not None:
                return result
            tensors = tensors_in((args, kwargs))
            versions, groups = versions_of(tensors), self.aliases.groups_of(tensors)
        if node is None:
            return forward(*args, **kwargs)
        start, writes, counts = len(self.nodes), len(self._written), (self.draws.count, self._host_steps)
        queries, modes = len(self.reads.queries), (torch.is_inference_mode_enabled(), torch.is_grad_enabled())
        recoverable, self._recoverable, given = self._recoverable, True, identities((args, kwargs))
        self._recording = len(list(real.modules())) <= _MAX_INLINED_MODULES
        result = forward(*args, **kwargs)
        with self._own_work():
            for tensor in tensors_in(result):
                self.node_of(tensor)
        if self._recording:
            return result

        del self.nodes[start:]
        self._recording, self._recoverable = True, recoverable
        node.required, node.random = True, self.draws.count > counts[0]
        node.needs_host = node.random or self._host_steps > counts[1]
        if len(self.reads.queries) > queries:
            node.target = functools.partial(steps.call_submodule_in_modes, real, modes)
        with self._own_work():
            written = versions_of(tensors) != versions or groups.intersection(self._written[writes:])
            if written or identities((args, kwargs)) != given:
                raise Unrecordable("modifies its argument in place")
            if self.settings_changed():
                raise Unrecordable("runs with other settings of autocast, gradients or cuDNN")
            return self._bind(node, result.detach() if isinstance(result, Tensor) else map_leaves(value_of, result))
        return result

    def _snake(self, real: nn.Module, forward: Any, call: Node, args: Any) -> Tensor | None:
        """A verified activation is one node, whatever its own code looks like."""
        fusion = fused_snake_of(real)
        tensors = fusion and fusion.structure.tensors(real)
        if fusion and fusion.reads is not None and not fusion.reads.hold():
            return None
        if not fusion or not tensors or len(args) != 1 or call.kwargs or not isinstance(x := args[0], Tensor):
            return None
        if [tensor.shape for tensor in tensors] != list(fusion.structure.shapes) or self.settings_changed():
            return None
        if x.ndim != 3 or x.shape[1] != tensors[0].numel() or {t.device for t in (x, *tensors)} != {self.device}:
            return None
        call.name, call.kwargs = "snake", {"parameters": [*map(constant, tensors)], "log_scale": fusion.log_scale}
        call.target = functools.partial(steps.call_with_one_argument, real)
        with torch_internals.without_function_modes():
            dtype = forward(x[:1, :, :1]).dtype
        return self._bind(call, torch.zeros_like(x, dtype=dtype))


def trace(
    module: nn.Module, method: str, args: Any, kwargs: Any, device: torch.device, reads: Reads | None = None
) -> Graph:
    """The graph of one call, which is valid while `reads` and the module's guards hold.

    Raises Unsupported unless replaying the graph does everything that the call does.
    """
    check_traceable(module)
    reads = Reads() if reads is None else reads
    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    with (
        capture_lock,
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        watch_syncs(device) as syncs,
        attention_without_plans(),
        contextlib.ExitStack() as cleanup,
    ):
        clone, tracer, inputs = Clone(module), _Tracer(device, syncs, reads), list[Node]()
        cleanup.callback(lambda: list(map(retire, tracer.numbers)))

        def as_input(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                inputs.append(
                    Node(None, example=Example.of(leaf := leaf.detach().clone().requires_grad_(leaf.requires_grad)))
                )
                tracer.track(leaf, inputs[-1])
            return leaf

        args, kwargs = map_leaves(as_input, (args, kwargs))
        entry = getattr(clone.module, "forward" if method == "__call__" else method)
        defaults = tensors_in([each.default for each in inspect.signature(entry).parameters.values()])
        held = [*clone.tensors.values(), *zip(defaults, defaults, strict=True)]
        for real, own in held:
            tracer.track(own, node := constant(real))
            if real.dtype == torch.int64 and not real.ndim:  # not static, or the fusion pass would fix its value
                node.on_cpu = dataclasses.replace(constant(real.cpu()), static=False)
        protected = [*tensors_in((args, kwargs)), *(own for _, own in held)]
        tracer.read_only, versions = tracer.aliases.groups_of(protected), versions_of(protected)
        tracer.unusable = clone.unusable
        for path, part in list(clone.module.named_modules())[1:]:
            part.forward = functools.partial(tracer.call_submodule, path, module.get_submodule(path), part.forward)

        given, guards, written = identities((args, kwargs)), StrictGuards(clone.module), list[str]()
        call, watched = getattr(clone.module, method), watching(module, reads, tracer.report, written)
        try:
            with watched, torch.inference_mode(inference), torch.set_grad_enabled(gradients), tracer.draws, tracer:
                result = call(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise tracer.failure or failed("", error) from None
        if tracer.failure:
            raise tracer.failure
        if state := clone.what_changed(guards) or next(iter(written + reads.changed()), None):
            raise SideEffect(f"it keeps state between calls, in {state}; {MOVE_OUT}")
        if versions_of(protected) != versions:
            raise SideEffect(f"it writes to its input or to its weights; {MOVE_OUT}")
        if identities((args, kwargs)) != given:
            raise Unsupported(f"it writes to a list or a dict that it is given; {MOVE_OUT}")
        for parameter in set(tracer.flags_read):
            reads.add("requires_grad", functools.partial(getattr, parameter, "requires_grad"))
        parts, assemble = torch_internals.flatten(result)
        if unknown := [part for part in parts if not (is_plain(part) or isinstance(part, Tensor))]:
            kind = "cache" if type(unknown[0]) is Opaque else type(unknown[0]).__name__
            raise Unsupported(f"it returns a {kind}, which cannot be built again; have it return tensors only")
        try:
            return Graph(inputs, tracer.nodes, [tracer.node_of(part) for part in parts], assemble, (*tracer.entered,))
        except Unrecordable as reason:
            raise Unsupported(f"it {reason}; {MOVE_IN}") from None
