"""A CUDA card for a machine that has none, so that the simulated ZLUDA has something to run on.

Its tensors are CPU tensors whose storage bears a mark, which results inherit. Python is told that they are on cuda:0.
A few operators are really dispatched to their CUDA kernels, so whatever was registered there from Python serves them.
"""

import importlib
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..patch import Patch
from .workaround import replace

CARD = torch.device("cuda", 0)
_aten = torch.ops.aten
_CUDA_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_ANSWERS: dict[Any, object] = {
    Tensor.device.__get__: CARD,
    Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
    Tensor.get_device: 0,
}


def _storages(*values: object) -> list[Any]:
    tensors = [t for t in tree_leaves(values) if isinstance(t, Tensor) and torch._C._has_storage(t)]
    return [tensor.untyped_storage() for tensor in tensors]


def _on_card(*values: object) -> bool:
    return any(getattr(storage, "on_card", False) for storage in _storages(values))


def _mark(value: object, on_card: bool, but_not: object = ()) -> None:
    old = {id(storage): storage for storage in _storages(but_not)}
    for storage in _storages(value):
        if id(storage) not in old:
            storage.on_card = on_card


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, to_card: bool) -> Tensor:
        context.from_card, moved = _on_card(x), x.clone()
        _mark(moved, to_card)
        return moved

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Move.apply(gradient, context.from_card), None


def _is_card(device: Any) -> bool:
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _to(x: Tensor, *arguments: Any, copy: bool = False, **named: Any) -> Tensor:
    device, dtype, _, layout = torch._C._nn._parse_to(*arguments, **named)
    if device is not None and device.type not in ("cpu", "cuda"):
        return x.to(*arguments, **named)
    to_card = _on_card(x) if device is None else _is_card(device) or _on_card(arguments)
    y = x.to(dtype or x.dtype, copy=copy, memory_format=layout or torch.preserve_format)
    return y if to_card == _on_card(x) else _Move.apply(y, to_card)


def _attention_kernel(query: Tensor) -> str | None:
    """The one that PyTorch would choose on a card, or None for math."""
    flags, half, fits = torch.backends.cuda, query.element_size() == 2, query.ndim == 4
    kernels = {
        SDPBackend.MATH.value: (None, flags.math_sdp_enabled()),
        SDPBackend.FLASH_ATTENTION.value: ("flash", fits and half and flags.flash_sdp_enabled()),
        SDPBackend.EFFICIENT_ATTENTION.value: ("efficient", fits and flags.mem_efficient_sdp_enabled()),
        SDPBackend.CUDNN_ATTENTION.value: ("cudnn", fits and half and flags.cudnn_sdp_enabled()),
    }
    in_order = [kernels[number] for number in torch._C._get_sdp_priority_order() if number in kernels]
    return next((name for name, offered in in_order if offered), None)


class _Functions(TorchFunctionMode):
    """Whatever names a device."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _ANSWERS and _on_card(args[0]):
            return _ANSWERS[function]
        if function is Tensor.to:
            return _to(*args, **kwargs)
        if function in (Tensor.cuda, Tensor.cpu):
            return _to(args[0], CARD if function is Tensor.cuda else "cpu")
        attends = function is torch.nn.functional.scaled_dot_product_attention and _on_card(args)
        if attends and (kernel := _attention_kernel(args[0])):
            extra = () if kernel == "flash" else (None, False)
            return getattr(_aten, f"_scaled_dot_product_{kernel}_attention").default(*args[:3], *extra)[0]
        device = kwargs.get("device")
        if device is None or function is torch._C._nn._parse_to or str(device) == "meta":
            return function(*args, **kwargs)
        result = function(*args, **{**kwargs, "device": "cpu"})
        _mark(result, _is_card(device), but_not=args)
        return _to(result, device) if isinstance(result, Tensor) else result


class _Operators(TorchDispatchMode):
    """Passes the mark on, and sends `on_cuda` to their CUDA kernels."""

    def __init__(self, functions: _Functions, on_cuda: Collection[str]) -> None:
        super().__init__()
        self.functions, self.on_cuda, self.used = functions, on_cuda, False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _on_card(args, kwargs):
            return operator(*args, **kwargs)
        self.used = True
        if operator is _aten.convolution.default and torch.backends.cudnn.enabled:
            operator, args = _aten.cudnn_convolution.default, (*args[:2], args[4], args[3], args[5], args[8], 0, 0, 0)
        if operator.name().removeprefix("aten::") in self.on_cuda or operator.namespace == "workbench":
            with self.functions, self:
                return operator.redispatch(_CUDA_KEY, *args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
            with self:  # in inference mode, an operator such as stft arrives whole
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = operator(*args, **kwargs)
        _mark(result, True, but_not=(args, kwargs))
        return result


def pretend_a_card(patch: Patch, on_cuda: Collection[str]) -> None:
    importlib.import_module("torch._dynamo")  # a dispatch mode would import it later, and it would keep these answers
    functions = _Functions()
    operators = _Operators(functions, on_cuda)
    answers: dict[str, Callable[..., object]] = {
        "is_available": lambda: True,
        "is_initialized": lambda: operators.used,
        "max_memory_reserved": lambda device=None: int(operators.used),
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "_exchange_device": lambda index: 0,
        "_maybe_exchange_device": lambda index: 0,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: None,
        "is_bf16_supported": lambda including_emulation=True: True,
        "get_device_capability": lambda device=None: (8, 8),
    }
    for name, answer in answers.items():
        replace(patch, torch.cuda, name, answer)
    replace(patch, torch.accelerator, "current_accelerator", lambda check_available=False: None)  # optimisers ask
    patch._way_back.enter_context(functions)
    patch._way_back.enter_context(operators)
