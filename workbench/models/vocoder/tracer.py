"""Traces a vocoder by running a clone of it on proxy tensors, which hold no data and record each operation.

Only operations that give the same result on a zero-padded, channels-last signal are supported. Any other operation
raises Unsupported. Unlike Dynamo, this takes a fraction of a second and never specialises on the length.
"""

import copy
import functools
import random
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import runtime
from ...kernels._common.torch_internals import BUILTIN_ATTRIBUTES, COMPILED_CALL, check_no_cached_parametrizations
from ...runtime import Unsupported
from .._common.class_swap import clone_module
from .._common.cuda_graphs import backend_flags
from .._common.guards import MAX_DEPTH, Guards, check_not_hooked, is_config_object
from ..snake import fused_snake_of
from .graph import Activation, Add, Convolution, Divide, Graph, Length, Node, Operation, Pointwise, Weight

_POINTWISE = {
    **{name: getattr(Tensor, name) for name in ("add", "mul", "div")},
    **{name: getattr(torch, name) for name in ("tanh", "sigmoid", "clamp", "clip")},
    **{name: getattr(F, name) for name in ("relu", "leaky_relu", "elu", "silu")},
}
_CONVOLUTIONS = {
    "conv1d": ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    "conv_transpose1d": ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation"),
}


class _Proxy(Tensor):
    """Stands for a signal (its `_value` is the index of a graph node) or for a Weight."""

    _tracer: "_Tracer"
    _value: int | Weight | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        given = [*args, *kwargs.values()]
        given += [item for each in given if isinstance(each, list | tuple) for item in each]  # as in torch.cat
        return next(each for each in given if isinstance(each, _Proxy))._tracer.record(name, args, kwargs)


class _SymbolicSize:
    """A dimension of a signal. It can only be compared with another of the same rate, as residual units do to crop."""

    def __init__(self, length: Length, unsupported: Callable[[str], NoReturn]) -> None:
        self.length, self.unsupported = length, unsupported

    def __sub__(self, other: object = None) -> int:
        if not isinstance(other, _SymbolicSize) or other.length.rate != self.length.rate:
            self.unsupported("what it does depends on the length")
        return self.length.offset - other.length.offset

    def __eq__(self, other: object) -> bool:
        return self - other == 0

    __bool__ = __index__ = __hash__ = __sub__


def _global_state() -> tuple[object, ...]:
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return depth, torch.is_grad_enabled(), backend_flags()


class _Tracer:
    def __init__(self) -> None:
        self.graph: Graph = [Node(None, (), 0, Length(1, 0))]
        self.settings, self.failure = _global_state(), ""

    def unsupported(self, reason: str) -> NoReturn:
        self.failure = self.failure or reason  # in case the model catches the error
        raise Unsupported(reason)

    def proxy(self, value: int | Weight | None) -> _Proxy:
        proxy = torch.empty(0, device="meta").as_subclass(_Proxy)
        proxy._tracer, proxy._value = self, value
        return proxy

    def value_of(self, value: object, kind: type) -> Any:
        if not isinstance(value, _Proxy) or not isinstance(value._value, kind):
            self.unsupported("it computes with a tensor that is neither a signal nor the weight of a convolution")
        return value._value

    def node(self, operation: Operation, *signals: object, channels: int = 0, length: Length | None = None) -> _Proxy:
        sources = tuple(self.value_of(signal, int) for signal in signals)
        first, *others = nodes = [self.graph[source] for source in sources]
        if any((node.channels, node.length) != (first.channels, first.length) for node in others):
            self.unsupported("it adds signals of different shapes")
        if not isinstance(operation, Convolution):
            self.require_conv_consumer(*nodes)
        if _global_state() != self.settings:
            self.unsupported("it changes autocast, gradients or cuDNN's settings as it runs")
        self.graph.append(Node(operation, sources, channels or first.channels, length or first.length))
        return self.proxy(len(self.graph) - 1)

    def require_conv_consumer(self, *nodes: Node) -> None:
        """Called when something other than a convolution consumes `nodes`.

        The model's input and activation outputs must feed only convolutions. Then, under autocast too, every other
        signal has the dtype of a convolution's output.
        """
        if any(node.operation is None or isinstance(node.operation, Activation) for node in nodes):
            self.unsupported("its input, or the result of an activation, goes elsewhere than to a convolution")

    def activation(self, operation: Activation, *args: object, **kwargs: object) -> _Proxy:
        if len(args) != 1 or kwargs:
            self.unsupported("it calls an activation with something other than one tensor")
        y = self.node(operation, *args)
        if self.graph[-1].channels != operation.parameters[0].numel():
            self.unsupported("an activation has another number of channels than its input")
        return y

    def convolution(self, transposed: bool, input: object, weight: object, bias: object = None, **given: Any) -> _Proxy:
        settings = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0, "groups": 1} | given
        settings = {key: value[0] if isinstance(value, tuple | list) else value for key, value in settings.items()}
        source, taps = self.value_of(input, int), self.value_of(weight, Weight)
        (outer, inner, width), stride, groups = taps.tensor.shape, settings["stride"], settings["groups"]
        span = settings["dilation"] * (width - 1)
        if settings["padding"] == "valid" or (settings["padding"] == "same" and span % 2 == 0):
            settings["padding"] = 0 if settings["padding"] == "valid" else span // 2
        if isinstance(settings["padding"], str) or (stride != 1 and not transposed):
            self.unsupported("it has a convolution with a stride, or with uneven padding")
        in_channels, out_channels = (outer, inner * groups) if transposed else (inner * groups, outer)
        if not self.graph[source].channels:
            self.graph[source] = self.graph[source]._replace(channels=in_channels)
        bias_weight = None if bias is None else self.value_of(bias, Weight)
        if in_channels != self.graph[source].channels or (
            bias_weight and (bias_weight.tensor.shape != (out_channels,) or bias_weight[1:] != (None, 0))
        ):
            self.unsupported("a convolution does not fit its input or its bias")
        rate, offset = self.graph[source].length
        if transposed:
            offset = (offset - 1) * stride + span + 1 + settings["output_padding"] - 2 * settings["padding"]
        else:
            offset += 2 * settings["padding"] - span
        operation = Convolution(taps, bias_weight and bias_weight.tensor, transposed=transposed, **settings)
        return self.node(operation, input, channels=out_channels, length=Length(rate * stride, offset))

    def pointwise(self, name: str, x: object, *args: object, **kwargs: object) -> _Proxy:
        if name == "add" and len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
            return self.node(Add(), x, args[0])
        if not all(value is None or isinstance(value, int | float) for value in (*args, *kwargs.values())):
            self.unsupported(f"it calls {name} with something other than numbers")
        if name == "div" and len(args) == 1 and not kwargs and args[0] in range(1, 1024):
            return self.node(Divide(int(args[0])), x)  # type: ignore[call-overload]
        return self.node(Pointwise(lambda signal: _POINTWISE[name](signal, *args, **kwargs)), x)

    def record(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _CONVOLUTIONS:
            return self.convolution(name != "conv1d", **dict(zip(_CONVOLUTIONS[name], args, strict=False)), **kwargs)
        if name == "_weight_norm" and len(args) == 3:
            direction, magnitude = (self.value_of(value, Weight) for value in args[:2])
            if direction.magnitude is None and magnitude.magnitude is None:
                return self.proxy(Weight(direction.tensor, magnitude.tensor, args[2]))
        if name.removesuffix("_") in _POINTWISE and args:
            in_place = kwargs.pop("inplace", False) or name.endswith("_")
            y = self.pointwise(name.removesuffix("_"), *args, **kwargs)
            if in_place:  # views are not supported, so no other proxy aliases this one
                args[0]._value, y = y._value, args[0]
            return y
        if name in ("shape", "size", "ndim", "dim") and not kwargs:
            _, _, channels, length = self.graph[self.value_of(args[0], int)]
            # distinct negative rates keep batch, channels and time from comparing equal
            sizes = (Length(-1, 0), Length(-2 if channels else -3, channels), length)
            shape = tuple(_SymbolicSize(size, self.unsupported) for size in sizes)
            return 3 if name.endswith("dim") else shape[args[1]] if args[1:] else shape
        self.unsupported(f"it uses {name}")


class _ForbidRandom(torch.overrides.TorchFunctionMode):
    def __init__(self, tracer: _Tracer) -> None:
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.startswith(("rand", "bernoulli", "multinomial", "normal", "uniform")):
            self.tracer.unsupported("it draws random numbers")
        return func(*args, **kwargs or {})


def _rng_states() -> object:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _isolated_copy(value: Any, tracer: _Tracer, depth: int = MAX_DEPTH) -> Any:
    """A copy of an attribute, so that the traced clone cannot mutate the real model. Tensors in it become unusable."""
    if isinstance(value, Tensor):
        return tracer.proxy(None)
    if depth and type(value) is tuple:
        return tuple(_isolated_copy(item, tracer, depth - 1) for item in value)
    if not depth or not (isinstance(value, dict | list | deque | set | np.ndarray) or is_config_object(value)):
        return value
    try:
        clone = copy.copy(value)
    except Exception:  # the guards still detect a write to it
        return value
    if clone is not value:
        if isinstance(value, dict | list | deque):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                clone[key] = _isolated_copy(item, tracer, depth - 1)
        if is_config_object(clone):
            vars(clone).update({key: _isolated_copy(item, tracer, depth - 1) for key, item in vars(value).items()})
    return clone


def trace(module: nn.Module) -> Graph:
    """Raises Unsupported unless the graph does everything that calling the module on one tensor does."""
    for name, part in module.named_modules():
        check_not_hooked(part, name)
        if vars(part).get(COMPILED_CALL):
            raise Unsupported(f"{name or 'it'} is compiled")
    check_no_cached_parametrizations()
    with torch.no_grad():
        tracer = _Tracer()
        clone = clone_module(module, lambda _, tensor: tracer.proxy(Weight(tensor)))
        for name, part in clone.named_modules():
            for key in vars(part).keys() - BUILTIN_ATTRIBUTES:
                vars(part)[key] = _isolated_copy(vars(part)[key], tracer)
            if fusion := fused_snake_of(original := module.get_submodule(name)):
                tensors = fusion.structure.tensors(original)
                if tensors is None or [tensor.shape for tensor in tensors] != list(fusion.structure.shapes):
                    raise Unsupported(f"{name} has been edited since accelerate()")
                part.forward = functools.partial(tracer.activation, Activation(tuple(tensors), fusion.log_scale))
        guards, rng_states = Guards(clone, strict=True), _rng_states()
        try:
            with _ForbidRandom(tracer):
                y = clone(tracer.proxy(0))
        except Exception as error:
            raise Unsupported(tracer.failure or f"it cannot be traced ({runtime.describe(error)})") from None
    if tracer.failure or not isinstance(y, _Proxy) or y._value != len(tracer.graph) - 1:
        raise Unsupported(tracer.failure or "it does not return the last signal that it computes")
    tracer.require_conv_consumer(tracer.graph[-1])
    if _rng_states() != rng_states:
        raise Unsupported("it draws random numbers")
    if not guards.check(clone):
        raise Unsupported("it keeps state between calls")
    return tracer.graph
