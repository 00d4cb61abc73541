"""Fuses the Snake activations of vocoders and codecs.

Each verified activation gets a swapped class, whose `__call__` tries our kernel before the module's own `forward`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...kernels._common.torch_internals import check_no_global_hooks, without_dispatch_modes
from ...kernels._common.torch_modes import why_no_custom_kernel
from ...kernels._common.validation import Config
from ...kernels.snake import op
from ...patch import Patch
from ...runtime import Unsupported
from .._common.class_swap import fast_path_class, swap_class
from .._common.reads import Reads
from .structure import Structure, is_candidate
from .verify import verify_snake

_AGAIN = "call that again"
_INSTEAD = "it runs its own code; if it is a Snake, call wb.snake or wb.alias_free_snake in its forward"
_NO_KERNEL = "there is no kernel for this mix of types and devices"


class FusedSnake:
    """Runs all activations that share one Structure on our kernel."""

    def __init__(self, structure: Structure, log_scale: bool, reads: Reads, config: Config) -> None:
        self.structure, self.log_scale, self.config = structure, log_scale, config
        self.reads = reads if len(reads) else None  # the global variables that it was verified with, if any
        self._reads_data = reads.has_data
        self.result_types: dict[tuple[object, ...], torch.dtype] = {}
        # for the last call's shape, which all activations of a stage share
        self.cached_launch: op.CachedLaunch | None = None

    def _result_type(self, module: nn.Module, x: Tensor, parameters: list[Tensor]) -> torch.dtype:
        """The dtype that the module itself would return, found by running it on one sample.

        Implementations of Snake differ in how they promote mixed dtypes and behave under autocast.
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
            except RuntimeError:
                raise Unsupported(_NO_KERNEL) from None
        return self.result_types[key]

    @staticmethod
    def _needs_copy_for_backward(x: Tensor, tensors: list[Tensor], compiling: bool) -> bool:
        """Our backward saves x. Eager autograd does not for a frozen Snake, so the caller may overwrite x later."""
        if x.requires_grad:
            return len(tensors) == 2 and not tensors[0].requires_grad
        return not compiling and x.is_inference() and any(tensor.requires_grad for tensor in tensors)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        """Raises Unsupported to leave this call to the module's own `forward`."""
        if len(args) != 1 or kwargs or not isinstance(x := args[0], Tensor):
            raise Unsupported("it is called with something other than one tensor")
        compiling = torch.compiler.is_compiling()
        tensors = self.structure.tensors(module, compiling)
        if tensors is None:
            raise Unsupported(f"it has been edited or hooked since accelerate(); {_AGAIN}")
        if compiling and self._reads_data:  # the compiler guards what the module's own code reads
            raise Unsupported
        if not compiling and self.reads is not None and not self.reads.hold():
            raise Unsupported(f"{', '.join(self.reads.changed()[:1])} has changed since accelerate(); {_AGAIN}")
        check_no_global_hooks(backward=True)
        if not compiling and (cached_launch := self.cached_launch) and (y := cached_launch(x, tensors)) is not None:
            return y

        if x.is_meta:  # only its shapes are wanted
            raise Unsupported
        if reason := why_no_custom_kernel(x):
            raise Unsupported(f"it is called under {reason}")
        if any(tensor.shape != shape for tensor, shape in zip(tensors, self.structure.shapes, strict=True)):
            raise Unsupported(f"its tensors have changed shape since accelerate(); {_AGAIN}")
        if x.ndim != 3 or x.shape[1] != tensors[0].numel() or x.numel() == 0:
            raise Unsupported("its input is not [batch, channels, time]")
        if x.dtype not in runtime.KERNEL_TYPES or x.device.type not in ("cpu", "cuda"):
            raise Unsupported(f"there is no kernel for {x.dtype} on {x.device.type}")
        if not compiling and runtime.select_backend(None, x.device, x.dtype) == "torch":
            raise Unsupported("no kernel can run here, and our fallback would be no faster")
        dtype = self._result_type(module, x, tensors)
        if dtype not in runtime.KERNEL_TYPES:
            raise Unsupported(_NO_KERNEL)
        parameters = tuple([tensor.to(x.device) for tensor in tensors])  # weights may be offloaded
        if torch.is_grad_enabled() and self._needs_copy_for_backward(x, tensors, compiling):
            x = x.clone()
        y = op.call(x, parameters, self.log_scale, dtype, None, self.config)
        if not compiling:
            self.cached_launch = op.cached_launch(x, y, tensors, self.log_scale, self.config)
        return y


def fused_snake_of(module: nn.Module) -> FusedSnake | None:
    return vars(type(module)).get("_fusion")


def fuse_activations(model: nn.Module, config: Mapping[str, Config], patch: Patch) -> None:
    """Fuse every verified activation. If an alias-free wrapper fails verification, the Snake inside may still pass."""
    # a model has many copies of few activations, so verify each kind once
    verified: list[tuple[type, Structure, Any]] = []
    covered: set[nn.Module] = set()

    def class_for(module: nn.Module) -> type:
        structure = Structure.of(module)
        verdict = next((v for cls, s, v in verified if cls is type(module) and s == structure), None)
        if verdict is None:
            try:
                fusion = FusedSnake(structure, *verify_snake(module, structure), config[structure.kernel])
                verdict = fast_path_class(module, {"__call__": fusion}, f"{type(module).__name__} runs its own forward")
                verdict._fusion = fusion
            except Unsupported as reason:
                verdict = reason
            verified.append((type(module), structure, verdict))
        if isinstance(verdict, Unsupported):
            raise verdict
        return verdict

    for name, module in model.named_modules():
        if module in covered or not is_candidate(module):
            continue
        try:
            fused = class_for(module)
        except Exception as reason:  # any failure on an unusual module is a reason to skip it
            why = runtime.describe(reason)  # a reason with a second clause has advice of its own
            patch.skipped[name] = why if ";" in why else f"{why}, so {_INSTEAD}"
            continue
        swap_class(module, fused, name, patch)
        covered.update(module.modules())
