"""Captures a vocoder's graph, by running a twin of it on tensors that hold nothing and write down what is done to them.

Only operations that can be repeated exactly on a padded, channels-last signal are known. Any other ends the capture.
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
from ...kernels._common.torch_internals import parametrization_cache
from .._common.class_swap import stock_class, twin_of
from .._common.cuda_graphs import switches
from .._common.guards import DEPTH, Snapshot, is_hooked, is_record
from ..snake import fusion_of
from ..snake.structure import OF_EVERY_MODULE, Unsure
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


class _Symbol(Tensor):
    """A signal, which is a node of the graph, or else a weight."""

    _tracer: "_Tracer"
    _meaning: int | Weight | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        given = [*args, *kwargs.values()]
        given += [item for each in given if isinstance(each, list | tuple) for item in each]  # as in torch.cat
        return next(each for each in given if isinstance(each, _Symbol))._tracer.record(name, args, kwargs)


class _Size:
    """The length of a signal. It can be compared with another of the same rate, as residual units do to crop."""

    def __init__(self, length: Length, refuse: Callable[[str], NoReturn]) -> None:
        self.length, self.refuse = length, refuse

    def __sub__(self, other: object = None) -> int:
        if not isinstance(other, _Size) or other.length.rate != self.length.rate:
            self.refuse("what it does depends on the length")
        return self.length.offset - other.length.offset

    def __eq__(self, other: object) -> bool:
        return self - other == 0

    __bool__ = __index__ = __hash__ = __sub__


def _settings() -> tuple[object, ...]:
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return depth, torch.is_grad_enabled(), switches()


class _Tracer:
    def __init__(self) -> None:
        self.graph: Graph = [Node(None, (), 0, Length(1, 0))]
        self.settings, self.refusal = _settings(), ""

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason  # in case the model catches the error
        raise Unsure(reason)

    def symbol(self, meaning: int | Weight | None) -> _Symbol:
        symbol = torch.empty(0, device="meta").as_subclass(_Symbol)
        symbol._tracer, symbol._meaning = self, meaning
        return symbol

    def meaning(self, value: object, kind: type) -> Any:
        if not isinstance(value, _Symbol) or not isinstance(value._meaning, kind):
            self.refuse("it computes with a tensor that is neither a signal nor the weight of a convolution")
        return value._meaning

    def node(self, operation: Operation, *signals: object, channels: int = 0, length: Length | None = None) -> _Symbol:
        sources = tuple(self.meaning(signal, int) for signal in signals)
        first, *others = nodes = [self.graph[source] for source in sources]
        if any((node.channels, node.length) != (first.channels, first.length) for node in others):
            self.refuse("it adds signals of different shapes")
        if not isinstance(operation, Convolution):
            self.only_convolutions_read(*nodes)
        if _settings() != self.settings:
            self.refuse("it changes autocast, gradients or cuDNN's settings as it runs")
        self.graph.append(Node(operation, sources, channels or first.channels, length or first.length))
        return self.symbol(len(self.graph) - 1)

    def only_convolutions_read(self, *nodes: Node) -> None:
        """So under autocast too, every other signal has the type of a convolution's result."""
        if any(node.operation is None or isinstance(node.operation, Activation) for node in nodes):
            self.refuse("its input, or the result of an activation, goes elsewhere than to a convolution")

    def activation(self, operation: Activation, *args: object, **kwargs: object) -> _Symbol:
        if len(args) != 1 or kwargs:
            self.refuse("it calls an activation with something other than one tensor")
        y = self.node(operation, *args)
        if self.graph[-1].channels != operation.parameters[0].numel():
            self.refuse("an activation has another number of channels than its input")
        return y

    def convolution(
        self, transposed: bool, input: object, weight: object, bias: object = None, **given: Any
    ) -> _Symbol:
        settings = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0, "groups": 1} | given
        settings = {key: value[0] if isinstance(value, tuple | list) else value for key, value in settings.items()}
        source, taps = self.meaning(input, int), self.meaning(weight, Weight)
        (outer, inner, width), stride, groups = taps.tensor.shape, settings["stride"], settings["groups"]
        reach = settings["dilation"] * (width - 1)
        if settings["padding"] == "valid" or (settings["padding"] == "same" and reach % 2 == 0):
            settings["padding"] = 0 if settings["padding"] == "valid" else reach // 2
        if isinstance(settings["padding"], str) or (stride != 1 and not transposed):
            self.refuse("it has a convolution with a stride, or with uneven padding")
        takes, gives = (outer, inner * groups) if transposed else (inner * groups, outer)
        if not self.graph[source].channels:
            self.graph[source] = self.graph[source]._replace(channels=takes)
        offsets = None if bias is None else self.meaning(bias, Weight)
        if takes != self.graph[source].channels or (
            offsets and (offsets.tensor.shape != (gives,) or offsets[1:] != (None, 0))
        ):
            self.refuse("a convolution does not fit its input or its bias")
        rate, offset = self.graph[source].length
        if transposed:
            offset = (offset - 1) * stride + reach + 1 + settings["output_padding"] - 2 * settings["padding"]
        else:
            offset += 2 * settings["padding"] - reach
        operation = Convolution(taps, offsets and offsets.tensor, transposed=transposed, **settings)
        return self.node(operation, input, channels=gives, length=Length(rate * stride, offset))

    def pointwise(self, name: str, x: object, *args: object, **kwargs: object) -> _Symbol:
        if name == "add" and len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
            return self.node(Add(), x, args[0])
        if not all(value is None or isinstance(value, int | float) for value in (*args, *kwargs.values())):
            self.refuse(f"it calls {name} with something other than numbers")
        if name == "div" and len(args) == 1 and not kwargs and args[0] in range(1, 1024):
            return self.node(Divide(int(args[0])), x)  # type: ignore[call-overload]
        return self.node(Pointwise(lambda signal: _POINTWISE[name](signal, *args, **kwargs)), x)

    def record(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _CONVOLUTIONS:
            return self.convolution(name != "conv1d", **dict(zip(_CONVOLUTIONS[name], args, strict=False)), **kwargs)
        if name == "_weight_norm" and len(args) == 3:
            direction, magnitude = (self.meaning(value, Weight) for value in args[:2])
            if direction.magnitude is None and magnitude.magnitude is None:
                return self.symbol(Weight(direction.tensor, magnitude.tensor, args[2]))
        if name.removesuffix("_") in _POINTWISE and args:
            in_place = kwargs.pop("inplace", False) or name.endswith("_")
            y = self.pointwise(name.removesuffix("_"), *args, **kwargs)
            if in_place:  # no view can exist, so this object is the only name of that memory
                args[0]._meaning, y = y._meaning, args[0]
            return y
        if name in ("shape", "size", "ndim", "dim") and not kwargs:
            _, _, channels, length = self.graph[self.meaning(args[0], int)]
            sizes = (Length(-1, 0), Length(-2 if channels else -3, channels), length)  # a rate of its own for each kind
            shape = tuple(_Size(size, self.refuse) for size in sizes)
            return 3 if name.endswith("dim") else shape[args[1]] if args[1:] else shape
        self.refuse(f"it uses {name}")


class _NoDraws(torch.overrides.TorchFunctionMode):
    def __init__(self, tracer: _Tracer) -> None:
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.startswith(("rand", "bernoulli", "multinomial", "normal", "uniform")):
            self.tracer.refuse("it draws random numbers")
        return func(*args, **kwargs or {})


def _generators() -> object:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _own(value: Any, tracer: _Tracer, depth: int = DEPTH) -> Any:
    """A copy of an attribute that the twin may write to. A tensor in it can no longer be read."""
    if isinstance(value, Tensor):
        return tracer.symbol(None)
    if depth and type(value) is tuple:
        return tuple(_own(item, tracer, depth - 1) for item in value)
    if not depth or not (isinstance(value, dict | list | deque | set | np.ndarray) or is_record(value)):
        return value
    try:
        twin = copy.copy(value)
    except Exception:  # the snapshot still sees a write to it
        return value
    if twin is not value:
        if isinstance(value, dict | list | deque):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                twin[key] = _own(item, tracer, depth - 1)
        if is_record(twin):
            vars(twin).update({key: _own(item, tracer, depth - 1) for key, item in vars(value).items()})
    return twin


def capture(module: nn.Module) -> Graph:
    """Raises Unsure, with the reason, unless the graph does all that calling the module on one tensor does."""
    for name, part in module.named_modules():
        if is_hooked(part) or stock_class(part).__call__ is not nn.Module.__call__:
            raise Unsure(f"{name or 'it'} has a hook or a replaced forward, or is compiled")
    if reason := parametrization_cache():
        raise Unsure(reason)
    with torch.no_grad():
        tracer = _Tracer()
        twin = twin_of(module, lambda _, tensor: tracer.symbol(Weight(tensor)))
        for name, part in twin.named_modules():
            vars(part).update({key: _own(v, tracer) for key, v in vars(part).items() if key not in OF_EVERY_MODULE})
            if fusion := fusion_of(original := module.get_submodule(name)):
                tensors = fusion.structure.tensors(original)
                if tensors is None or [tensor.shape for tensor in tensors] != list(fusion.structure.shapes):
                    raise Unsure(f"{name} has been edited since accelerate()")
                part.forward = functools.partial(tracer.activation, Activation(tuple(tensors), fusion.log_scale))
        before, generators = Snapshot(twin), _generators()
        try:
            with _NoDraws(tracer):
                y = twin(tracer.symbol(0))
        except Exception as error:
            raise Unsure(tracer.refusal or f"it cannot be followed ({runtime.describe(error)})") from None
    if tracer.refusal or not isinstance(y, _Symbol) or y._meaning != len(tracer.graph) - 1:
        raise Unsure(tracer.refusal or "it does not return the last signal that it computes")
    tracer.only_convolutions_read(tracer.graph[-1])
    if _generators() != generators:
        raise Unsure("it draws random numbers")
    if not before.holds(twin):
        raise Unsure("it keeps state between calls")
    return tracer.graph
