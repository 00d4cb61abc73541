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

from ... import runtime
from ...kernels._common import torch_internals
from ...runtime import Unsupported
from .._common.cuda_graphs import attention_without_plans, capture_lock, watch_syncs
from ..snake import fused_snake_of
from . import operations, steps
from .graph import Example, Graph, Node, constant, identities, is_plain, map_leaves
from .isolation import Clone, SideEffect, check_traceable
from .recorder import Opaque, Recorder, TraceError, Unrecordable, address_of, global_state, tensors_in, versions_of
from .sizes import retire, value_of

_MAX_INLINED_MODULES = 6  # in a submodule with no convolution. An alias-free activation has five


class _Tracer(Recorder):
    def call_submodule(self, path: str, real: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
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
            versions, addresses = versions_of(tensors), {address_of(tensor) for tensor in tensors} - {0}
        if node is None:
            return forward(*args, **kwargs)
        start, writes, counts = len(self.nodes), len(self._written), (self._draws, self._host_steps)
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
        node.required, node.random, node.needs_host = True, self._draws > counts[0], self._host_steps > counts[1]
        with self._own_work():
            written = versions_of(tensors) != versions or addresses.intersection(self._written[writes:])
            if written or identities((args, kwargs)) != given:
                raise Unrecordable("modifies its argument in place")
            if global_state() != self.settings:
                raise Unrecordable("runs with other settings of autocast, gradients or cuDNN")
            return self._bind(node, result.detach() if isinstance(result, Tensor) else map_leaves(value_of, result))
        return result

    def _snake(self, real: nn.Module, forward: Any, call: Node, args: Any) -> Tensor | None:
        """A verified activation is one node, whatever its own code looks like."""
        fusion = fused_snake_of(real)
        tensors = fusion and fusion.structure.tensors(real)
        if not fusion or not tensors or len(args) != 1 or call.kwargs or not isinstance(x := args[0], Tensor):
            return None
        if [tensor.shape for tensor in tensors] != list(fusion.structure.shapes) or global_state() != self.settings:
            return None
        if x.ndim != 3 or x.shape[1] != tensors[0].numel() or {t.device for t in (x, *tensors)} != {self.device}:
            return None
        call.name, call.kwargs = "snake", {"parameters": [*map(constant, tensors)], "log_scale": fusion.log_scale}
        call.target = functools.partial(steps.call_with_one_argument, real)
        return self._bind(call, torch.zeros_like(x, dtype=forward(x[:1, :, :1]).dtype))


def trace(module: nn.Module, method: str, args: Any, kwargs: Any, device: torch.device) -> Graph:
    """The graph of one call. Raises Unsupported unless replaying the graph does everything that the call does."""
    check_traceable(module)
    with (
        capture_lock,
        torch.inference_mode(False),
        torch.no_grad(),
        watch_syncs(device) as syncs,
        attention_without_plans(),
        contextlib.ExitStack() as cleanup,
    ):
        clone, tracer, inputs = Clone(module), _Tracer(device, syncs), list[Node]()
        cleanup.callback(lambda: list(map(retire, tracer.numbers)))

        def as_input(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                inputs.append(Node(None, example=Example.of(leaf := leaf.clone())))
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
        tracer.read_only, versions = {*map(address_of, protected)} - {0}, versions_of(protected)
        for path, part in list(clone.module.named_modules())[1:]:
            part.forward = functools.partial(tracer.call_submodule, path, module.get_submodule(path), part.forward)

        given = identities((args, kwargs))
        with clone.without_side_effects(device):
            try:
                tracer.generators.start()
                with tracer:
                    result = getattr(clone.module, method)(*args, **kwargs)
                tracer.check_generators()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise tracer.failure or TraceError(f"tracing it failed ({runtime.describe(error)})") from None
            if tracer.failure:
                raise tracer.failure
        if versions_of(protected) != versions:
            raise SideEffect("it writes to its input or to its weights")
        if identities((args, kwargs)) != given:
            raise Unsupported("it writes to a list or a dict that it is given")
        parts, assemble = torch_internals.flatten(result)
        if unknown := [part for part in parts if not (is_plain(part) or isinstance(part, Tensor))]:
            kind = "cache" if type(unknown[0]) is Opaque else type(unknown[0]).__name__
            raise Unsupported(f"it returns a {kind}, which cannot be built again")
        try:
            return Graph(inputs, tracer.nodes, [tracer.node_of(part) for part in parts], assemble)
        except Unrecordable as reason:
            raise Unsupported(f"it {reason}") from None
