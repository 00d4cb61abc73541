"""The tracer for streams, which records the operations of every submodule, a transformer's included.

Only a submodule that cannot be recorded, or that the caller names, becomes a single node.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels._common import torch_internals
from ...reasons import Declined, Reason
from ..guards.reads import Reads
from ..guards.watcher import Obstacle
from ..ir import Example, Meta, Node, ancestors, meta, nodes_in
from ..module_state import own_attributes, running_modules, shallow_clone
from ..stand_ins import stand_in, without_values
from . import ActivationOf, Tracer, check_unhooked, functions, trace
from .recorder import Unrecordable
from .sizes import Symbolic, symbolic


class ForeignModule(BaseException):
    """Its argument is a module outside the traced one, which the call has reached. No model catches it by accident."""


def _self_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, None] | None:
    """Compute `F.multi_head_attention_forward` from operations that have rules, or return None if it is unusual."""
    call = inspect.signature(F.multi_head_attention_forward).bind(*args, **kwargs)
    call.apply_defaults()
    given, unusual = call.arguments, ("bias_k", "add_zero_attn", "key_padding_mask", "static_k", "q_proj_weight")
    x, mask = given["query"], given["attn_mask"]
    is_plain = all(given[name] is None or given[name] is False for name in unusual) and x.ndim == 3
    if not is_plain or not x is given["key"] is given["value"] or (given["training"] and given["dropout_p"]):
        return None
    if mask is not None and mask.ndim != 2:
        return None
    projected = F.linear(x.transpose(0, 1), given["in_proj_weight"], given["in_proj_bias"])
    query, key, value = projected.unflatten(2, (3, given["num_heads"], -1)).permute(2, 0, 3, 1, 4).unbind()
    y = F.scaled_dot_product_attention(
        query, key, value, ~mask if mask is not None and mask.dtype == torch.bool else mask
    )
    return F.linear(y.transpose(1, 2).flatten(2), given["out_proj_weight"], given["out_proj_bias"]).transpose(
        0, 1
    ), None


class InliningTracer(Tracer):
    """`opaque` has the paths of the submodules to call as they are. With `shapes_only`, tensors are stand-ins."""

    def __init__(
        self, device: torch.device, reads: Reads, activation_of: ActivationOf, opaque: Container[str], shapes_only: bool
    ) -> None:
        super().__init__(device, reads, activation_of)
        self._opaque, self._shapes_only, self._hooked = opaque, shapes_only, set[str]()
        if einops := sys.modules.get("einops.einops"):  # it would return the sizes of another call, as plain numbers
            getattr(getattr(einops, "_reconstruct_from_shape", None), "cache_clear", bool)()
            reads.forget_changed()
        self._known: set[nn.Module] = set()  # the traced modules and their clones

    # Modules

    def check(self, module: nn.Module) -> None:
        if name := next((name for name, part in module.named_modules() if torch_internals.is_compiled(part)), None):
            raise Declined(Reason("compiled", layer=name))

    def forward_of(self, path: str, real: nn.Module, clone: nn.Module) -> Callable[..., Any]:
        """Take a submodule's hooks off its clone and put them inside its `forward`, since its node will run them."""
        self._known |= {real, clone}
        try:
            check_unhooked(real, path)
        except Declined:
            self._hooked.add(path)
            self._known.add(hooked := shallow_clone(clone))
            for key in torch_internals.HOOKS:
                vars(clone)[key].clear()
            return hooked.__call__
        return clone.forward

    def may_be_opaque(self, real: nn.Module) -> bool:
        return True

    def is_inlined(self, real: nn.Module) -> bool:
        return self._layer not in self._opaque and self._layer not in self._hooked

    def forget_caches(self, real: nn.Module, clone: nn.Module) -> None:
        """Undo the filling of a cache that was empty, such as a codebook that is computed from two buffers."""
        for key, value in own_attributes(clone).items():
            if isinstance(value, Tensor) and vars(real).get(key) is None:
                with contextlib.suppress(Unrecordable):
                    if not self._depends_on_input(super().node_of(value)):
                        vars(clone).update({key: None}) if key in vars(real) else vars(clone).pop(key)

    def node_of(self, leaf: Any) -> Any:
        """Hold a global tensor as a constant, unless it may have come from NumPy or an extension in this call."""
        try:
            return super().node_of(leaf)
        except Unrecordable as unrecordable:
            if unrecordable.reason.code != "unknown_tensor":
                raise
            if foreign := [each for each in running_modules(trace.__code__) if each not in self._known]:
                raise ForeignModule(foreign[-1]) from None
            if self._exposures and not isinstance(leaf, nn.Parameter):
                raise
        self.read_only |= self.aliases.groups_of([self.hold("tensor", leaf, copy=False)])
        return super().node_of(leaf)

    # Values

    def _depends_on_input(self, node: Node) -> bool:
        """Return whether the node depends on noise, or on the input's values and not only its sizes."""
        found = ancestors(
            [*self.graph.inputs, *self.graph.calls], [node], lambda each: nodes_in(functions.operands(each))
        )
        return any(each.op == "placeholder" or meta(each).random for each in found)

    def keeps_node(self, name: str, result: Any) -> bool:
        """One of a filled tensor's sizes may be `len(x)`, which `free_batch` then computes from the input."""
        return name in functions.FILLS and bool(result.ndim)

    def specialise(self, number: Symbolic) -> Any:
        if self._recording:
            self._guard(number.source, number.value)
        return number.value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward and self._recording and not self._busy:
            with self:
                if result := _self_attention(*args, **kwargs):
                    return result
        return super().__torch_function__(func, types, args, kwargs)

    def _record(self, func: Any, name: str, args: Any, *rest: Any) -> Any:
        """Guard a number that is read from positions, as transformers does to check its masks."""
        if name in functions.TO_NUMBER and (node := self.node_of(args[0])) not in self.on_cpu:
            if self._depends_on_input(node):
                self.abort(Reason("reads_signal"))
            if not meta(node).static:
                read = self._add(Tensor.item, (node,), {}, Meta(example=args[0].item(), needs_host=True))
                return functions.TO_NUMBER[name](self.specialise(symbolic(self, read)))
        return super()._record(func, name, args, *rest)

    # Shapes alone

    def as_input(self, leaf: Any) -> Any:
        if not self._shapes_only:
            return super().as_input(leaf)
        self.track(leaf, self.graph.input("x", example=Example.of(leaf)))
        return leaf

    def zeros(self, like: Tensor | tuple[int, ...], dtype: torch.dtype, sources: list[Tensor]) -> Tensor:
        shape = like.shape if isinstance(like, Tensor) else like
        return stand_in(shape, dtype, self.device) if self._shapes_only else super().zeros(like, dtype, sources)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not self._shapes_only:
            return super()._run(func, args, kwargs)
        if (name := functions.name_of(func)) in functions.EXPOSE_MEMORY:  # a kernel would read past a stand-in
            self.abort(Reason("unknown_result", (name,)))
        if name in functions.SIZES:
            return func(*args, **kwargs)
        return without_values(func, name, args, kwargs)

    def report(self, reason: Reason, obstacle: Obstacle) -> None:
        super().report(reason, Obstacle.EFFECT if self._shapes_only else obstacle)
