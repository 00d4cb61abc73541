"""Fuses the Snake activations of vocoders and codecs.

A fused module moves to a stand-in class whose `__call__` tries our kernel first.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...kernels._common.launch_cache import Shortcut
from ...kernels._common.torch_internals import global_hook, without_dispatch_modes
from ...kernels._common.torch_modes import needs_plain_operators
from ...kernels._common.validation import Config
from ...kernels.snake import op
from ...patch import Patch
from .._common.class_swap import move, stand_in, stock_class
from .structure import Structure, Unsure, is_candidate
from .verify import log_scale_of

_NO_KERNEL = "there is no kernel for this mix of types and devices"


class _Fusion:
    """Runs the modules of one structure on our kernel, for every call where that is certain to be the same."""

    def __init__(self, structure: Structure, log_scale: bool, hints: Config) -> None:
        self.structure, self.log_scale, self.hints = structure, log_scale, hints
        self.result_types: dict[tuple[object, ...], torch.dtype] = {}
        self.shortcut: Shortcut | None = None  # of the last call: the activations of one stage all get one shape

    def _result_type(self, module: nn.Module, x: Tensor, parameters: list[Tensor]) -> torch.dtype | str:
        """Copies differ in how they treat mixed types, mixed devices and autocast, so ask this one, on one sample.

        Returns the reason if it refuses such a call, or cannot be asked.
        """
        if torch.compiler.is_compiling():
            return module.forward(x[:1, :, :1]).dtype  # unused, so the compiler drops it
        kind = x.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        key = (autocast, x.dtype, kind, *[(p.dtype, p.device == x.device) for p in parameters])
        if key not in self.result_types:
            try:
                with torch.no_grad(), without_dispatch_modes():  # selective checkpointing would record it
                    self.result_types[key] = module.forward(x[:1, :, :1]).dtype
            except runtime.BackendError as reason:
                return str(reason)
            except RuntimeError:
                return _NO_KERNEL
        return self.result_types[key]

    @staticmethod
    def _must_not_save(x: Tensor, tensors: list[Tensor], compiling: bool) -> bool:
        """Our backward pass saves x. The stock one of a frozen Snake does not, so its caller may overwrite x."""
        if x.requires_grad:
            return len(tensors) == 2 and not tensors[0].requires_grad
        return not compiling and x.is_inference() and any(tensor.requires_grad for tensor in tensors)

    def __call__(self, module: nn.Module, x: Tensor) -> Tensor | str:
        """The result, or the reason to leave this call to the module."""
        compiling = torch.compiler.is_compiling()
        tensors = self.structure.tensors(module, compiling)
        if tensors is None:
            return "it has been edited or hooked since accelerate()"
        if reason := global_hook(backward=True):
            return reason
        if not compiling and (shortcut := self.shortcut) and (y := shortcut(x, tensors)) is not None:
            return y

        if reason := needs_plain_operators(x):
            return f"it is called under {reason}"
        if any(tensor.shape != shape for tensor, shape in zip(tensors, self.structure.shapes, strict=True)):
            return "its tensors have changed shape since accelerate()"
        if x.ndim != 3 or x.shape[1] != tensors[0].numel() or x.numel() == 0:
            return "its input is not [batch, channels, time]"
        if x.dtype not in runtime.KERNEL_TYPES or x.device.type not in ("cpu", "cuda"):
            return f"there is no kernel for {x.dtype} on {x.device.type}"
        if not compiling and runtime.choose(None, x.device, x.dtype) == "torch":
            return "no kernel can run here, and it is as fast as our reference"
        dtype = self._result_type(module, x, tensors)
        if isinstance(dtype, str):
            return dtype
        if dtype not in runtime.KERNEL_TYPES:
            return _NO_KERNEL
        parameters = tuple([tensor.to(x.device) for tensor in tensors])  # weights may be offloaded
        if torch.is_grad_enabled() and self._must_not_save(x, tensors, compiling):
            x = x.clone()
        y = op.call(x, parameters, self.log_scale, dtype, None, self.hints)
        if not compiling:
            self.shortcut = op.shortcut(x, y, tensors, self.log_scale, self.hints)
        return y


def _fused_class(current: type, stock: Any, fusion: _Fusion) -> type:
    class Fused(stock):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if type(self) is not Fused or Fused._undone:  # parametrizations and FSDP move a module to a subclass
                return super().__call__(*args, **kwargs)
            if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
                result = fusion(self, args[0])
                if not isinstance(result, str):
                    return result
            else:
                result = "it is called with something other than one tensor"
            if not torch.compiler.is_compiling():
                runtime.say_once(f"{stock.__name__} runs its own forward: {result}")
            return super().__call__(*args, **kwargs)

    Fused._fusion = fusion
    return stand_in(Fused, current)


def fusion_of(module: nn.Module) -> _Fusion | None:
    return vars(type(module)).get("_fusion")


def fuse_activations(model: nn.Module, hints: Mapping[str, Config], patch: Patch) -> None:
    """Fuse every activation that is confirmed. Where a wrapper is not, the Snake inside it may still be."""
    known: list[tuple[type, Structure, type | Unsure]] = []  # a model has many copies of a few activations
    covered: set[nn.Module] = set()

    def class_for(module: nn.Module) -> type:
        structure = Structure.of(module)
        verdict = next((v for cls, s, v in known if cls is type(module) and s == structure), None)
        if verdict is None:
            try:
                fusion = _Fusion(structure, log_scale_of(module, structure), hints[structure.kernel])
                verdict = _fused_class(type(module), stock_class(module), fusion)
            except Unsure as doubt:
                verdict = doubt
            known.append((type(module), structure, verdict))
        if isinstance(verdict, Unsure):
            raise verdict
        return verdict

    for name, module in model.named_modules():
        if module in covered or not is_candidate(module):
            continue
        try:
            fused = class_for(module)
        except Exception as doubt:  # whatever an odd module makes go wrong is a reason to leave it alone
            patch.skipped[name] = str(doubt) if isinstance(doubt, Unsure) else runtime.describe(doubt)
            continue
        move(module, fused, name, patch)
        covered.update(module.modules())
