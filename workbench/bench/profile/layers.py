"""Follows a call through a model's layers: to mark them in the profiler's trace, and to count their work."""

import bisect
import contextlib
import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...graph.module_state import has_forward
from ...kernels._common.torch_internals import (
    next_autograd_number,
    profiler_range,
    running_autograd_number,
    storages_in,
    tensors_in,
    written_arguments,
)
from ...reasons import Declined, Reason
from ..launches import unique_bytes
from ..roofline import Flops
from .trace import BACKWARD, OPTIMISER, PREFIX

_GATHERS = ("aten::embedding", "aten::index", "aten::gather")  # they read only as much as they write


@contextlib.contextmanager
def around_modules(names: Mapping[nn.Module, str], enclose: Callable[[str], Any]) -> Iterator[None]:
    """Make each of this thread's calls of a named module run inside `enclose(name)`.

    The hooks are global, because a hook on a module would turn off its fast path.
    """
    thread, entered = threading.get_ident(), list[tuple[nn.Module, Any]]()

    def before(module: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling() and module in names and threading.get_ident() == thread:
            entered.append((module, context := enclose(names[module])))
            context.__enter__()

    def after(module: nn.Module, args: object, result: object) -> None:
        if (
            not torch.compiler.is_compiling()
            and entered
            and entered[-1][0] is module
            and threading.get_ident() == thread
        ):
            entered.pop()[1].__exit__(None, None, None)

    for hook in (before, after):
        vars(hook)["only_observes"] = True
    with register_module_forward_pre_hook(before), register_module_forward_hook(after, always_call=True):
        try:
            yield
        finally:
            while entered:  # after an interrupt, which skips the hooks
                entered.pop()[1].__exit__(None, None, None)


def _public_methods(module: nn.Module) -> set[str]:
    own_classes = (each for each in type(module).__mro__ if not each.__module__.startswith("torch."))
    members = (member for each in own_classes for member in vars(each).items())
    return {name for name, value in members if isinstance(value, FunctionType) and not name.startswith("_")}


@contextlib.contextmanager
def around_methods(names: Mapping[nn.Module, str], enclose: Callable[[str], Any]) -> Iterator[None]:
    """Do what `around_modules` does for the modules that have no `forward`, such as a codec's quantizer.

    They are used through methods such as `encode`, which no hook sees.
    """
    thread, entered = threading.get_ident(), set[nn.Module]()

    def call(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or module in entered or threading.get_ident() != thread:
            return method(*args, **kwargs)
        entered.add(module)
        try:
            with enclose(names[module]):
                return method(*args, **kwargs)
        finally:
            entered.remove(module)

    with contextlib.ExitStack() as undo:
        for module in (each for each in names if not has_forward(each)):
            for name in _public_methods(module) - vars(module).keys():
                vars(module)[name] = functools.partial(call, module, getattr(module, name))
                undo.callback(vars(module).pop, name)
        yield


class Marker:
    """Marks layers in the profiler's trace. It is also the `Observer` that the fast paths report to."""

    def __init__(self, names: Mapping[nn.Module, str], layers: Mapping[str, str]) -> None:
        """Store the layers' names. `layers` maps the path of every module to the layer that it is counted under."""
        self._names, self._layers, self._open = names, layers, [""]
        self.seen = {"": None}  # in the order of their first call
        self.node_bytes: Counter[str] = Counter()  # by layer, the bytes that a traced graph's nodes moved
        self.declined: dict[str, Reason] = {}  # why a fast path did not run
        self.wait: Callable[[], object] = lambda: None
        self._suffix = ""

    @contextlib.contextmanager
    def layer(self, name: str) -> Iterator[None]:
        self.seen.setdefault(name + self._suffix)
        self.wait()
        self._open.append(name)
        with profiler_range(PREFIX + name + self._suffix):
            try:
                yield
            finally:
                self.wait()
                self._open.pop()

    @contextlib.contextmanager
    def fast_path(self, module: nn.Module) -> Iterator[None]:
        with self.layer(name := self._names.get(module, self._open[-1])):
            try:
                yield
            except Declined as declined:
                self.declined[name] = declined.reason
                raise

    @contextlib.contextmanager
    def node(self, layer: str, moved: list[object]) -> Iterator[None]:
        with self.layer(name := self._layers.get(f"{self._open[-1]}.{layer}".strip("."), self._open[-1])):
            yield
        self.node_bytes[name + self._suffix] += unique_bytes([t for t in tensors_in(moved) if storages_in(t)])

    def for_backward(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        return functools.partial(self._backward_pass, self._open[-1])

    @contextlib.contextmanager
    def _backward_pass(self, name: str) -> Iterator[None]:
        before, self._suffix = self._suffix, BACKWARD
        try:
            with self.layer(name):
                yield
        finally:
            self._suffix = before


@dataclass(eq=False)
class _Call:
    layer: str


class WorkCounter:
    """Counts each layer's FLOPs, and the bytes that it must move: what it reads, and what others read from it.

    A layer's own intermediates are left out, since one fused kernel would keep them in registers.
    """

    def __init__(self, layers: Container[str]) -> None:
        self.flops: defaultdict[str, Flops] = defaultdict(Flops)
        self.nbytes: Counter[str] = Counter()
        self.calls: Counter[str] = Counter()
        self._layers = layers
        self._open = [(_Call(""), set[int]())]  # a stack of (call, the addresses that its module has read)
        self._writers: dict[int, tuple[_Call, int]] = {}  # storage address -> (last writer, uncounted bytes)
        self._first_nodes, self._backward = [0], [(_Call(BACKWARD), set[int]())]  # for each stretch of the forward pass

    def _begin_stretch(self) -> None:
        """Note that the autograd nodes that are made from now on belong to the innermost open layer."""
        self._first_nodes.append(next_autograd_number())
        self._backward.append((_Call(self._open[-1][0].layer + BACKWARD), set()))

    @contextlib.contextmanager
    def optimisers(self) -> Iterator[None]:
        """Count the updates in a block as a layer of their own."""
        with (
            register_optimizer_step_pre_hook(lambda *_: self._open.append((_Call(OPTIMISER), set()))),
            register_optimizer_step_post_hook(lambda *_: self._open.__delitem__(-1)),
        ):
            yield

    @contextlib.contextmanager
    def module(self, name: str) -> Iterator[None]:
        """Enclose a module's call. One that is not a layer counts towards its parent, but its reads count afresh."""
        self.calls[name] += 1
        self._open.append((_Call(name) if name in self._layers else self._open[-1][0], set()))
        self._begin_stretch()
        yield
        self._open.pop()
        self._begin_stretch()

    def count_written(self, value: object, reader: object = None) -> None:
        for storage in storages_in(value):
            writer, size = self._writers.get(storage.data_ptr(), (None, 0))
            if writer and writer is not reader:
                self.nbytes[writer.layer] += size
                self._writers[storage.data_ptr()] = writer, 0

    def record(self, operator: Any, args: Any, kwargs: Any, result: Any, flops: Flops) -> None:
        number = running_autograd_number()
        call, read = self._open[-1] if number is None else self._backward[bisect.bisect(self._first_nodes, number) - 1]
        name = call.layer
        self.flops[name] = self.flops[name].plus(flops)
        inputs, outputs = ([t for t in tensors_in(each) if storages_in(t)] for each in ((args, kwargs), result))
        addresses = {storage.data_ptr() for storage in storages_in(inputs)}
        outputs = [tensor for tensor in outputs if tensor.untyped_storage().data_ptr() not in addresses]
        if not (outputs := outputs + written_arguments(operator, args, kwargs)):
            return  # a view moves nothing
        kind = operator.name()
        for tensor in () if "_like" in kind or "::new_" in kind else inputs:
            writer, _ = self._writers.get(tensor.untyped_storage().data_ptr(), (None, 0))
            if writer is not call and tensor.data_ptr() not in read:
                read.add(tensor.data_ptr())
                self.nbytes[name] += min(
                    map(unique_bytes, [tensor, outputs] if kind.startswith(_GATHERS) else [tensor])
                )
        self.count_written(inputs, call)
        self._writers |= {tensor.untyped_storage().data_ptr(): (call, unique_bytes(tensor)) for tensor in outputs}
