"""Calls what a user passes as a model: a module, a method of one, or any function."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ...graph.ir import is_plain
from ...graph.module_state import restored, running_modules, weights_of
from ...graph.streaming.measure import Observer, intercepting
from ...kernels._common import torch_internals

Model = Callable[..., Any]


class Inexact(ValueError):
    """A part of the model's output cannot be computed from a part of its input."""

    def __init__(self, reason: object) -> None:
        super().__init__(f"this model cannot be run exactly in parts: {reason}")
        self.reason = reason


class NoSignal(TypeError):
    """The model does not return exactly one signal."""


def check_model(model: object) -> None:
    if not callable(model):
        raise TypeError(f"model must be a module or a function of one tensor, got {type(model).__name__}")


def check_frames(name: str, frames: object, layout: str = "[B, C, frames]", min_axes: int = 2) -> None:
    if not isinstance(frames, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor {layout}, got {type(frames).__name__}")
    if frames.ndim < min_axes or 0 in frames.shape[:-1]:
        raise ValueError(f"{name} must have shape {layout}, got {list(frames.shape)}")


def kind_of(frames: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return frames.shape[:-1], frames.dtype, frames.device


def describe(kind: tuple[torch.Size, torch.dtype, torch.device]) -> str:
    return f"{kind[1]} [{''.join(f'{size}, ' for size in kind[0])}frames] on {kind[2]}"


def owner_of(model: Any) -> tuple[Any, str]:
    """Return (module, method name) if the model is a module or a module's method, and otherwise (None, "")."""
    if isinstance(model, nn.Module):
        return model, "__call__"
    owner = getattr(model, "__self__", None)
    named = isinstance(owner, nn.Module) and inspect.ismethod(model) and getattr(owner, model.__name__, None) == model
    return (owner, model.__name__) if named else (None, "")


def device_of(model: Model) -> torch.device | None:
    owner = owner_of(model)[0]
    return next((weight.device for weight in weights_of(owner)), None) if owner is not None else None


def identity_of(model: Any) -> Hashable:
    """Return a key that is equal for two objects that make the same call, such as two lambdas from one line of code.

    It is valid only while one of them is alive.
    """
    if isinstance(model, functools.partial):
        return (
            identity_of(model.func),
            *map(identity_of, model.args),
            *[(k, identity_of(v)) for k, v in model.keywords.items()],
        )
    if inspect.ismethod(model):
        return id(model.__self__), model.__name__
    if isinstance(model, FunctionType) and not model.__kwdefaults__:
        cells = map(id, model.__closure__ or ())
        return id(model.__code__), id(model.__globals__), *cells, *map(identity_of, model.__defaults__ or ())
    if isinstance(model, list | tuple):
        return tuple(map(identity_of, model))
    return (id(model), "__call__") if not is_plain(model) else repr(model)


def other_arguments(model: Model) -> list[Any]:
    """Return a value for each argument that a module's method requires besides its input: None, or for a plural [None].

    EnCodec's `decode` requires `audio_scales`, a scale for each chunk, which is None unless the model normalises.
    """
    owner, method = owner_of(model)
    if owner is None:
        return []
    _, *others = inspect.signature(getattr(owner, method.replace("__call__", "forward"))).parameters.values()
    required = [each for each in others if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD]
    return [[None] if each.name.endswith("s") else None for each in required]


def signal_of(result: Any) -> Tensor:
    """Return the one signal in what a model returns. Beside it, there may be caches, losses, and other numbers."""
    tensors = torch_internals.tensors_in(result)
    signals = [each for each in tensors if each.ndim > 1] if len(tensors) > 1 else tensors
    if len(signals) != 1:
        found = f"the model returns a {type(result).__name__} with {len(signals)} signals"
        raise NoSignal(f"{found}; pass a function that returns one tensor, with time last")
    return signals[0] if signals[0].ndim else signals[0][None]


def call_model(model: Model, x: Tensor) -> Tensor:
    return signal_of(model(x, *other_arguments(model)))


class _EarlyExit(BaseException):
    """Ends a call early. It is a BaseException, so a model does not catch it by accident."""


@contextlib.contextmanager
def without_effects(observer: Observer | None = None) -> Iterator[None]:
    """Enclose calls of `call_model` whose results are not kept, and put back what they change in any module.

    Their noise is zero, and their operators go through the observer.
    """

    def observe(name: str, func: Any, args: Any, kwargs: Any) -> Any:
        for module in set(running_modules(call_model.__code__)[-1:]) - seen:
            seen.add(module)
            undo.enter_context(restored(module.modules()))
            buffers.update(map(id, module.buffers()))
        written = args[3:5] if "batch_norm" in name and args[5:6] == (True,) else args[:1] * name.endswith("_")
        for each in [each for each in written if id(each) in buffers]:
            undo.callback(each.copy_, each.clone())
        return observer(name, func, args, kwargs) if observer else func(*args, **kwargs)

    seen, buffers = set[nn.Module](), set[int]()
    with contextlib.ExitStack() as undo, intercepting(observe):
        yield


def guess_input(model: Model) -> Tensor | None:
    """Return an empty input [1, C, 0] that the model's first convolution or embedding would take, or None."""

    def stop_at_the_first_layer(name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name == "convolution":
            weight, transposed, groups = args[1], args[6], args[8]
            channels = len(weight) if transposed else weight.shape[1] * groups
            raise _EarlyExit(weight.new_empty(1, channels, 0) if weight.ndim == 3 else None)
        if name == "embedding" and not x.is_floating_point():
            raise _EarlyExit(x.new_empty(1, x.shape[1], 0, device=args[0].device))
        return func(*args, **kwargs)

    if (owner := owner_of(model)[0]) is not None and any(map(nn.parameter.is_lazy, owner.parameters())):
        return None  # a call would fix its sizes
    try:
        with without_effects(stop_at_the_first_layer):
            for device in ["cpu", "cuda"][: 1 + torch.cuda.is_initialized()]:
                for channels, dtype in [(1, torch.float32), *((codebooks, torch.int64) for codebooks in range(1, 33))]:
                    x = torch.ones(1, channels, 16, dtype=dtype, device=device)
                    with contextlib.suppress(Exception):
                        call_model(model, x)
    except _EarlyExit as found:
        return found.args[0]
    return None
