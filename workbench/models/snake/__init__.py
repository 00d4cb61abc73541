"""Fuses the Snake activations of vocoders and codecs.

Each verified activation gets a swapped class, whose `__call__` tries our kernel before the module's own `forward`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...graph.guards.reads import Reads
from ...graph.module_state import replacement_of
from ...kernels._common.torch_internals import check_no_global_hooks, without_dispatch_modes
from ...kernels._common.torch_modes import why_no_custom_kernel
from ...kernels._common.validation import Config
from ...kernels.snake import op
from ...kernels.snake.variant import Variant
from ...patch import Patch
from ...reasons import Declined, Reason, bypass, decline
from ..state import ModuleState, fast_path_class
from .structure import Structure, is_candidate
from .verify import verify_snake


class FusedSnake:
    """Runs all activations that share one Structure on our kernel."""

    def __init__(self, structure: Structure, variant: Variant, reads: Reads, config: Config) -> None:
        self.structure, self.variant, self.config = structure, variant, config
        self.reads = reads if len(reads) else None  # guards on the global variables that it was verified with
        self._reads_data = reads.has_data
        self.result_types: dict[tuple[object, ...], torch.dtype] = {}
        # The launch for the last call's shape. All activations in one stage of a vocoder share that shape.
        self.cached_launch: op.CachedLaunch | None = None

    def parameters_for(self, module: nn.Module, x: Tensor) -> list[Tensor] | None:
        """Return α, β and any filters for a traced graph, or None if the module's own code has to run on x."""
        tensors = self.structure.tensors(module)
        if not tensors or (self.reads is not None and not self.reads.hold()):
            return None
        fits = x.ndim == 3 and x.shape[1] == tensors[0].numel()
        return tensors if fits and [each.shape for each in tensors] == list(self.structure.shapes) else None

    def _result_type(self, module: nn.Module, x: Tensor, parameters: list[Tensor]) -> torch.dtype:
        """Return the dtype that the module itself would return, found by running it on one sample.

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
                raise decline("snake_types", "this mix of types and devices") from None
        return self.result_types[key]

    @staticmethod
    def _needs_copy_for_backward(x: Tensor, tensors: list[Tensor], compiling: bool) -> bool:
        """Return whether to copy x. Our backward pass saves x where the stock one may not, so callers may modify it."""
        if x.requires_grad:
            return len(tensors) == 2 and not tensors[0].requires_grad
        return not compiling and x.is_inference() and any(tensor.requires_grad for tensor in tensors)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        """Return the activation of x, or raise Declined to leave the call to the module's own `forward`."""
        if len(args) != 1 or kwargs or not isinstance(x := args[0], Tensor):
            raise decline("snake_arguments")
        compiling = torch.compiler.is_compiling()
        tensors = self.structure.tensors(module, compiling)
        if tensors is None:
            raise bypass() if compiling or any(map(replacement_of, module.modules())) else decline("snake_edited")
        if compiling and self._reads_data:  # run the module's own code, so that Dynamo guards the data that it reads
            raise bypass()
        if not compiling and self.reads is not None and not self.reads.hold():
            raise decline("snake_global", "".join(self.reads.changed()[:1]))
        check_no_global_hooks(backward=True)
        if not compiling and (cached_launch := self.cached_launch) and (y := cached_launch(x, tensors)) is not None:
            return y

        if x.is_meta:  # only its shapes are wanted
            raise bypass()
        if reason := why_no_custom_kernel(x):
            raise decline("snake_mode", reason)
        if any(tensor.shape != shape for tensor, shape in zip(tensors, self.structure.shapes, strict=True)):
            raise decline("snake_reshaped")
        if x.ndim != 3 or x.shape[1] != tensors[0].numel() or x.numel() == 0:
            raise decline("snake_input")
        if x.dtype not in runtime.KERNEL_TYPES or x.device.type not in ("cpu", "cuda"):
            raise decline("snake_types", f"{x.dtype} on {x.device.type}")
        if not compiling and runtime.select_backend(None, x.device, x.dtype) == "torch":
            raise decline("snake_backend")
        dtype = self._result_type(module, x, tensors)
        if dtype not in runtime.KERNEL_TYPES:
            raise decline("snake_types", "this mix of types and devices")
        parameters = tuple([tensor.to(x.device) for tensor in tensors])  # weights may be offloaded
        if torch.is_grad_enabled() and self._needs_copy_for_backward(x, tensors, compiling):
            x = x.clone()
        y = op.call(x, parameters, self.variant, dtype, None, self.config)
        if not compiling:
            self.cached_launch = op.cached_launch(x, y, tensors, self.variant, self.config)
        return y


def _verified(module: nn.Module, structure: Structure, config: Config) -> tuple[FusedSnake, type] | Reason:
    """Return the fast path and the class for all modules like this one, or why they get none."""
    try:
        fused = FusedSnake(structure, *verify_snake(module, structure), config)
    except Declined as declined:
        return declined.reason
    return fused, fast_path_class(module, {"__call__": fused}, f"{type(module).__name__} runs its own forward")


def fuse_activations(model: nn.Module, config: Mapping[str, Config], patch: Patch) -> None:
    """Fuse every verified activation. If an alias-free wrapper fails verification, the Snake inside may still pass."""
    verdicts: list[tuple[type, Structure, Any]] = []  # identical modules are verified only once
    covered: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module in covered or not is_candidate(module):
            continue
        try:
            structure = Structure.of(module)
            verdict = next((each for cls, known, each in verdicts if cls is type(module) and known == structure), None)
            if verdict is None:
                verdict = _verified(module, structure, config[structure.kernel])
                verdicts.append((type(module), structure, verdict))
        except Declined as declined:
            verdict = declined.reason
        except Exception as error:  # any failure on an unusual module is a reason to skip it
            verdict = Reason("snake_unknown", (runtime.describe(error),))
        if isinstance(verdict, Reason):
            patch.skipped[name] = verdict.message
            continue
        state = ModuleState(module, name, patch)
        state.activation, cls = verdict
        state.install(cls)
        covered.update(module.modules())
