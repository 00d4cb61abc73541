"""Runs a whole vocoder from a traced graph, for calls that need no gradients.

`tracer` records the graph, `fusion_pass` fuses everything between two convolutions into one kernel, and `engine` runs
the result, from a CUDA graph on short inputs.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...kernels._common import torch_internals
from ...kernels._common.torch_modes import is_recorded, why_no_custom_kernel
from ...patch import Patch
from ...runtime import Unsupported
from .._common.class_swap import fast_path_class, swap_class
from .._common.engine_cache import engine_cache
from ..snake import fused_snake_of
from .engine import Engine
from .tracer import trace

_MAX_RETRACES = 6  # in consecutive calls. Tracing takes longer than many calls, so after that we stop trying


def _run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    """Raises Unsupported to leave this call to the module's own `forward`."""
    if torch.compiler.is_compiling() or len(args) != 1 or kwargs or not isinstance(x := args[0], Tensor):
        raise Unsupported
    if why_no_custom_kernel(x) or is_recorded([x, next(module.parameters(), None)]):
        raise Unsupported
    if runtime.why_no_kernel(x.device, x.dtype) or torch_internals.is_replica(module):
        raise Unsupported
    torch_internals.check_no_global_hooks()
    torch_internals.check_no_cached_parametrizations()
    if x.is_cuda and (torch.version.hip or not torch.backends.cudnn.enabled or runtime.under_zluda(x.device)):
        raise Unsupported("on a GPU, channels-last convolutions are known to be faster only with NVIDIA's cuDNN")

    def build() -> tuple[Engine, list[Any]]:
        hooks = [(part, hook) for part in module.modules() for hook in torch_internals.weight_norm_hooks(part)]
        return Engine(trace(module)), hooks

    def call(built: tuple[Engine, list[Any]]) -> Tensor:
        engine, weight_norms = built
        engine.check_input(x)

        def on(backend: str) -> Tensor:
            if backend == "torch":  # a kernel has just failed to build, which has its own warning
                raise Unsupported
            return engine(x)

        y = runtime.run_on_backend(None, x.device, x.dtype, on)
        for part, hook in weight_norms:  # like an eager call, leave weights without a grad_fn, so that deepcopy works
            if getattr(vars(part).get(hook.name), "grad_fn", None):
                hook(part, None)
        return y

    # A `forward` may branch on autocast, so each autocast state has its own trace.
    autocast = tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))
    cache = engine_cache(module)
    return cache.run(module, autocast, build, call, speculate=x.is_cuda, keep_others=True, max_rebuilds=_MAX_RETRACES)


def _free_if_stale(module: nn.Module) -> None:
    """Moving a model off a GPU should free that GPU's memory at once."""
    if engine_cache(module).is_stale(module):
        engine_cache(module).clear()


def _is_vocoder(module: nn.Module) -> bool:
    """Whether it upsamples, and all its parameters belong to convolutions and fused activations."""
    layers = [m for m in module.modules() if isinstance(m, nn.Conv1d | nn.ConvTranspose1d) or fused_snake_of(m)]
    return (
        any(isinstance(layer, nn.ConvTranspose1d) for layer in layers)
        and any(map(fused_snake_of, layers))
        and set(module.parameters()) <= {parameter for layer in layers for parameter in layer.parameters()}
    )


def accelerate_vocoders(model: nn.Module, patch: Patch) -> None:
    """Accelerate the outermost vocoders that can be traced. Where none can, report the outermost failure."""
    covered: set[nn.Module] = set()
    failures: dict[str, str] = {}
    for name, module in list(model.named_modules()):
        if module in covered or not _is_vocoder(module):
            continue
        failed_parents = [path for path in failures if not path or name.startswith(f"{path}.")]
        try:
            trace(module)
        except Exception as reason:  # any failure on an unusual module is a reason to skip it
            if not failed_parents:
                failures[name] = runtime.describe(reason)
            continue
        traced_class = fast_path_class(module, _run, f"{type(module).__name__} runs layer by layer")
        torch_internals.call_after_move(traced_class, _free_if_stale)
        swap_class(module, traced_class, name, patch)
        covered.update(module.modules())
        failures = {path: why for path, why in failures.items() if path not in failed_parents}
    for name, why in failures.items():
        patch.skipped.setdefault(name, f"its activations are fused, but it runs layer by layer: {why}")
