"""A fake CUDA device, so that the simulated ZLUDA can run on a machine with no GPU.

Its tensors are CPU tensors with a flag on their storage, which results inherit. Python sees them as being on cuda:0. A
few operators are really dispatched to the CUDA key, so kernels that were registered there from Python do run.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode

from ..kernels._common import torch_internals
from ..kernels._common.torch_internals import storages_in
from ..patch import Patch
from .workaround import replace

DEVICE = torch.device("cuda", 0)
_aten = torch.ops.aten
_FAKE_PROPERTIES: dict[Any, object] = {
    Tensor.device.__get__: DEVICE,
    Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
    Tensor.get_device: 0,
}


def _is_fake(*values: object) -> bool:
    return any(getattr(storage, "is_fake", False) for storage in storages_in(values))


def _mark(value: object, is_fake: bool, excluding: object = ()) -> None:
    old = {id(storage): storage for storage in storages_in(excluding)}
    for storage in storages_in(value):
        if id(storage) not in old:
            storage.is_fake = is_fake


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, to_cuda: bool) -> Tensor:
        context.from_cuda, moved = _is_fake(x), x.clone()
        _mark(moved, to_cuda)
        return moved

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Move.apply(gradient, context.from_cuda), None


def _is_cuda(device: Any) -> bool:
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _to(x: Tensor, *arguments: Any, copy: bool = False, **named: Any) -> Tensor:
    device, dtype, _, layout = torch_internals.to_argument_parser()(*arguments, **named)
    if device is not None and device.type not in ("cpu", "cuda"):
        return x.to(*arguments, **named)
    to_cuda = _is_fake(x) if device is None else _is_cuda(device) or _is_fake(arguments)
    y = x.to(dtype or x.dtype, copy=copy, memory_format=layout or torch.preserve_format)
    return y if to_cuda == _is_fake(x) else _Move.apply(y, to_cuda)


def _attention_kernel(query: Tensor) -> str | None:
    """Return the attention kernel that PyTorch would choose on a GPU, or None for the math back end."""
    flags, half, fits = torch.backends.cuda, query.element_size() == 2, query.ndim == 4
    kernels = {
        SDPBackend.MATH.value: (None, flags.math_sdp_enabled()),
        SDPBackend.FLASH_ATTENTION.value: ("flash", fits and half and flags.flash_sdp_enabled()),
        SDPBackend.EFFICIENT_ATTENTION.value: ("efficient", fits and flags.mem_efficient_sdp_enabled()),
        SDPBackend.CUDNN_ATTENTION.value: ("cudnn", fits and half and flags.cudnn_sdp_enabled()),
    }
    in_order = [kernels[number] for number in torch_internals.get_flag("attention_priority") if number in kernels]
    return next((name for name, offered in in_order if offered), None)


class _FunctionMode(TorchFunctionMode):
    """Intercepts the functions and properties that involve a device."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _FAKE_PROPERTIES and _is_fake(args[0]):
            return _FAKE_PROPERTIES[function]
        if function is Tensor.to:
            return _to(*args, **kwargs)
        if function in (Tensor.cuda, Tensor.cpu):
            return _to(args[0], DEVICE if function is Tensor.cuda else "cpu")
        attends = function is torch.nn.functional.scaled_dot_product_attention and _is_fake(args)
        if attends and (kernel := _attention_kernel(args[0])):
            extra = () if kernel == "flash" else (None, False)
            return getattr(_aten, f"_scaled_dot_product_{kernel}_attention").default(*args[:3], *extra)[0]
        device = kwargs.get("device")
        if device is None or function is torch_internals.to_argument_parser() or str(device) == "meta":
            return function(*args, **kwargs)
        result = function(*args, **{**kwargs, "device": "cpu"})
        _mark(result, _is_cuda(device), excluding=args)
        return _to(result, device) if isinstance(result, Tensor) else result


class _DispatchMode(torch_internals.dispatch_mode_class()):  # type: ignore[misc]
    """Propagates the flag to results, and sends `cuda_operators` to their CUDA kernels."""

    def __init__(self, functions: _FunctionMode, cuda_operators: Collection[str]) -> None:
        super().__init__()
        self.functions, self.cuda_operators, self.used = functions, cuda_operators, False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_fake(args, kwargs):
            return operator(*args, **kwargs)
        self.used = True
        if operator is _aten.convolution.default and torch.backends.cudnn.enabled:
            operator, args = _aten.cudnn_convolution.default, (*args[:2], args[4], args[3], args[5], args[8], 0, 0, 0)
        if operator.name().removeprefix("aten::") in self.cuda_operators or operator.namespace == "workbench":
            with self.functions, self:
                return torch_internals.redispatch_to_cuda(operator, *args, **kwargs)
        if decomposition := torch_internals.composite_kernel(operator):
            with self:  # in inference mode, an operator such as stft arrives undecomposed
                return decomposition(*args, **kwargs)
        result = operator(*args, **kwargs)
        _mark(result, True, excluding=(args, kwargs))
        return result


def install_fake_cuda(patch: Patch, cuda_operators: Collection[str]) -> None:
    torch_internals.dynamo()  # import it now: imported later, it would cache the fake values
    functions = _FunctionMode()
    operators = _DispatchMode(functions, cuda_operators)
    fakes: dict[str, Callable[..., object]] = {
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
    for name, fake in fakes.items():
        replace(patch, torch.cuda, name, fake)
    replace(patch, torch.accelerator, "current_accelerator", lambda check_available=False: None)  # optimisers ask
    patch._undo_stack.enter_context(functions)
    patch._undo_stack.enter_context(operators)
