"""Defines `replace`, which puts a user's kernel into a model in place of a layer's `forward`."""

import contextlib
import difflib
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import runtime
from ..graph.module_state import is_scripted, original_class
from ..kernels._common.torch_internals import map_tensors, tensors_in
from ..kernels._common.torch_modes import is_recorded
from ..patch import Patch
from .state import ModuleState, subclass_for

Layer = type | str


class Arguments:
    """Fits the arguments of a module's `forward` to a function whose parameters have other names.

    Keywords go by position, except those that the function's `**kwargs` can take. An optional None at the end is left
    out: transformers passes its layers many, and a kernel should not have to list them.
    """

    def __init__(self, forward: Callable[..., Any], fn: Callable[..., Any] = lambda module, *args: None) -> None:
        own, taken = list(inspect.signature(forward).parameters.values())[1:], list[inspect.Parameter]()
        with contextlib.suppress(ValueError):  # an extension has no signature
            taken = list(inspect.signature(fn).parameters.values())
        named = [each for each in taken if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]
        self._defaults = {each.name: each.default for each in own}
        self._names = [each.name for each in own if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._fewest = sum(each.default is each.empty for each in named)
        self._most = len(named) if any(each.kind == each.VAR_KEYWORD for each in taken) else len(self._names)

    def _is_unset(self, name: str, value: object) -> bool:
        return value is None and self._defaults.get(name) is None

    def fit(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        keywords = {name: value for name, value in kwargs.items() if not self._is_unset(name, value)}
        count = len(args)
        for index, name in enumerate(self._names[: self._most]):
            count = max(count, index + 1) if name in keywords or index < self._fewest else count
        values = [*args, *[keywords.pop(name, self._defaults[name]) for name in self._names[len(args) : count]]]
        while self._fewest < count <= len(self._names) and self._is_unset(self._names[count - 1], values[count - 1]):
            count -= 1
        return tuple(values[:count]), keywords


class _Undifferentiable(torch.autograd.Function):
    """Makes a backward pass fail at a result that has no gradient. It would otherwise skip that path in silence."""

    @staticmethod
    def forward(context: Any, name: str, result: Tensor, *sources: Tensor) -> Tensor:
        context.name = name
        return result.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            f"the function that replaces {context.name} has no gradient; give it one with torch.autograd.Function, or "
            "return module(*args) from it when torch.is_grad_enabled()"
        )


def _failing_in_backward(result: Any, module: nn.Module, arguments: object) -> Any:
    """Return the result. If it should have had a gradient and has none, a backward pass that reaches it raises."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or is_recorded(tensors_in(result)):
        return result
    if not (sources := [each for each in (*tensors_in(arguments), *module.parameters()) if each.requires_grad]):
        return result
    name = type(module).__name__
    return map_tensors(lambda y: _Undifferentiable.apply(name, y, *sources) if y.is_floating_point() else y, result)


class Replacement:
    """Calls `fn` for the modules of one class."""

    changes = 0  # how often any replacement has been made or undone

    def __init__(self, fn: Callable[..., Any], forward: Callable[..., Any]) -> None:
        self.fn, self._arguments, self._thread = fn, Arguments(forward, fn), threading.local()

    def is_running(self, module: nn.Module) -> bool:
        """Return whether this thread is inside `fn` for the module. A call of the module then runs its own code."""
        return getattr(self._thread, "module", None) is module

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        values, keywords = self._arguments.fit(args, kwargs)
        outer, self._thread.module = getattr(self._thread, "module", None), module
        try:
            return _failing_in_backward(self.fn(module, *values, **keywords), module, (values, keywords))
        except RuntimeError as error:
            if runtime.finds_no_gpu(error):
                raise RuntimeError(f"the replacement launches a Triton kernel. {runtime.NO_GPU}") from None
            raise
        finally:
            self._thread.module = outer


def _replaced_class(module: nn.Module, fn: Callable[..., Any], patch: Patch) -> type:
    base: Any = original_class(module)
    replacement = Replacement(fn, base.forward)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return (base.forward if replacement.is_running(self) else replacement)(self, *args, **kwargs)

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:  # inside `fn`, the hooks have run already
        return (base.forward if replacement.is_running(self) else base.__call__)(self, *args, **kwargs)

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
    elif inspect.getattr_static(original_class(module), "forward") is vars(nn.Module)["forward"]:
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
    if not callable(fn) or hasattr(fn, "arg_names"):
        kernel = "; a Triton kernel needs a function that launches it" * hasattr(fn, "arg_names")
        raise TypeError(f"fn must be a function of a module and its arguments, got {type(fn).__name__}{kernel}")
    modules, patch, classes = find_layers(model, layer), Patch(), dict[type, type]()
    try:
        for name, module in modules.items():
            _check_replaceable(name, module)
            if (base := original_class(module)) not in classes:
                classes[base] = _replaced_class(module, fn, patch)
            ModuleState(module, name, patch).install(classes[base])
            patch._notes[name] = f"calls {getattr(getattr(fn, 'func', fn), '__name__', type(fn).__name__)}"
    except BaseException:
        patch.undo()
        raise
    return patch
