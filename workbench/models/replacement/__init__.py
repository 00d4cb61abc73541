"""Defines `replace`, which puts a user's kernel into a model in place of a layer's `forward`."""

import difflib
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ... import runtime
from ...graph.module_state import has_forward, is_scripted, original_class
from ...patch import Patch
from ..state import ModuleState, subclass_for
from .arguments import Arguments
from .gradients import Watch, in_backward_of

Layer = type | str


class Replacement:
    """Calls `fn` for the modules of one class."""

    changes = 0  # how often any replacement has been made or undone

    def __init__(self, fn: Callable[..., Any], forward: Callable[..., Any]) -> None:
        self.fn, self._forward, self._arguments, self._thread = fn, forward, Arguments(forward, fn), threading.local()

    def is_running(self, module: nn.Module) -> bool:
        """Return whether `fn` is calling this module, in either pass. The module then runs its own code."""
        return getattr(self._thread, "call", (None, None))[0] is module or in_backward_of(module)

    def own_code(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (watch := getattr(self._thread, "call", (None, None))[1]) is None:
            return self._forward(module, *args, **kwargs)
        return watch.own_code(functools.partial(self._forward, module, *args, **kwargs), Replacement.__call__.__code__)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        values, keywords = self._arguments.fit(args, kwargs)
        self._arguments.check(keywords, module)
        watch = Watch(module, (args, kwargs)) if torch.is_grad_enabled() and not torch.compiler.is_compiling() else None
        outer, self._thread.call = getattr(self._thread, "call", (None, None)), (module, watch)
        try:
            if watch is None or not watch.sources:
                return self.fn(module, *values, **keywords)
            with watch:
                result = self.fn(module, *values, **keywords)
            return watch.finish(result)
        except RuntimeError as error:
            if runtime.finds_no_gpu(error):
                raise RuntimeError(f"the replacement launches a Triton kernel. {runtime.NO_GPU}") from None
            raise
        finally:
            self._thread.call = outer


def _do_nothing(module: nn.Module, args: object) -> None:
    """Be a hook, as `nn.TransformerEncoderLayer` calls none of its layers in inference unless it has one."""


def _replaced_class(module: nn.Module, fn: Callable[..., Any], patch: Patch) -> type:
    base: Any = original_class(module)
    replacement = Replacement(fn, base.forward)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return (replacement.own_code if replacement.is_running(self) else replacement)(self, *args, **kwargs)

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:  # inside `fn`, the hooks have run already
        return (replacement.own_code if replacement.is_running(self) else base.__call__)(self, *args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(base.forward)  # transformers reads it to choose arguments
    cls = subclass_for(module, methods := {"forward": forward, "__call__": call, "_replacement": replacement})

    def undo() -> None:
        """Empty the class too, as a parametrization that is added later derives its own class from it."""
        for name in methods:
            delattr(cls, name)
        Replacement.changes += 1

    patch._record(None, undo)
    Replacement.changes += 1
    return cls


def find_layers(model: nn.Module, layer: Layer) -> dict[str, nn.Module]:
    """Return the modules of this class, or the one with this name, by their names. There is at least one."""
    if isinstance(layer, str):
        modules = dict(model.named_modules(remove_duplicate=False))
        if layer in modules:
            return {layer: modules[layer]}
        if layer in {type(module).__name__ for module in modules.values()}:
            raise ValueError(f"{layer!r} is the name of a class; pass the class itself, or the name of one module")
        hint = "".join(f"; did you mean {name!r}?" for name in difflib.get_close_matches(layer, modules, 1))
        raise ValueError(f"the model has no module named {layer!r}{hint}")
    if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
        raise TypeError(f"layer must be a subclass of torch.nn.Module or a module's name, got {type(layer).__name__}")
    cls = vars(layer).get("_original_class", layer)  # the caller may have taken `type` of an accelerated module
    if found := {name: module for name, module in model.named_modules() if isinstance(module, cls)}:
        return found
    if namesakes := {type(each).__module__ for each in model.modules() if type(each).__name__ == cls.__name__}:
        raise ValueError(
            f"the model's {cls.__name__} is another class of that name, from {min(namesakes)}. If its cell has been "
            "run again, build the model again"
        )
    raise ValueError(f"the model has no {cls.__name__}")


def _check_replaceable(name: str, module: nn.Module) -> None:
    if is_scripted(module):
        problem = "is a TorchScript module, which runs no Python"
    elif "forward" in vars(module):
        problem = "has a forward set on the instance, as offloading and torch.compile do, which would still run"
    elif not has_forward(module):
        problem = f"is a {type(module).__name__}, which has no forward; choose a module inside or around it"
    else:
        return
    raise ValueError(f"{name or 'the model'} {problem}")


def replace(model: nn.Module, layer: Layer, fn: Callable[..., Any]) -> Patch:
    """Make the model's modules of class `layer`, or the one of that name, call `fn(module, *args)` as their `forward`.

    Inside `fn`, `module(*args)` runs the module's own code. The returned patch has `.changed` and `.undo()`.

    >>> model = nn.Sequential(nn.ReLU(), nn.Tanh())
    >>> with replace(model, nn.Tanh, lambda module, x: 2 * x):
    ...     model(torch.tensor([-1.0, 3.0]))
    tensor([0., 6.])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}; for a pipeline, pass its model")
    runtime.check_function("fn", fn, "a module and its arguments")
    modules, patch, classes = find_layers(model, layer), Patch(), dict[type, type]()
    try:
        for name, module in modules.items():
            _check_replaceable(name, module)
            if (base := original_class(module)) not in classes:
                classes[base] = _replaced_class(module, fn, patch)
            ModuleState(module, name, patch).install(classes[base])
            patch._notes[name] = f"calls {runtime.name_of(fn)}"
        for part in (each for each in model.modules() if isinstance(each, nn.TransformerEncoderLayer)):
            if not set(part.modules()).isdisjoint(modules.values()):
                patch._record(None, part.register_forward_pre_hook(_do_nothing).remove)
    except BaseException:
        patch.undo()
        raise
    return patch
