"""Runs vocoders, codecs and other networks of 1-D convolutions from traced graphs, where no gradient is needed.

`tracer` records a call, `patterns` finds what our kernels can compute, `fusion_pass` makes epilogues of that, and
`engine` runs the result. `fast_path` keeps a module's engines, and picks one for each call.

Every network inside the model gets that fast path, down to single residual blocks. Usually only the outermost one runs.
If it cannot be traced, its own code calls the inner ones, and they are traced instead.
"""

import functools
import inspect
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from ...kernels._common import torch_internals
from ...kernels._common.validation import Config
from ...patch import Patch
from .._common.class_swap import fast_path_class, original_class, swap_class
from .._common.engine_cache import engine_cache
from ..snake import fused_snake_of
from .fast_path import FastPath, fallback_of
from .operations import convolutions_in

_METHODS = ("encode", "decode", "infer", "inference")  # by which such models are run, besides being called
# Of the parameters besides codebooks, in convolutions. So a language model with a vocoder inside is not traced whole.
_MIN_SHARE = 0.1


def _entry_points(module: nn.Module) -> list[str]:
    cls = original_class(module)
    methods = [name for name in _METHODS if inspect.isfunction(inspect.getattr_static(cls, name, None))]
    return ["__call__"] * (cls.forward is not nn.Module.forward) + methods  # type: ignore[attr-defined]


def _is_network(module: nn.Module) -> bool:
    cls, convolutions = original_class(module), convolutions_in(module)
    # Whisper has two convolutions, and a path of its own.
    if len(convolutions) < 2 or "whisper" in cls.__module__ or fused_snake_of(module) or not _entry_points(module):
        return False
    if cls.__call__ is not nn.Module.__call__ or torch_internals.is_compiled(module):
        return False
    tables = {part.weight for part in module.modules() if isinstance(part, nn.Embedding)}
    sizes = {p: p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p) and p not in tables}
    share = sum(sizes.get(parameter, 0) for layer in convolutions for parameter in layer.parameters())
    return share >= _MIN_SHARE * sum(sizes.values()) and not parametrize.is_parametrized(module)


def _free_if_stale(module: nn.Module) -> None:
    """Moving a model off a GPU should free that GPU's memory at once."""
    if (cache := engine_cache(module)).is_stale(module) or not all(each.is_safe_to_run() for each in cache.dependants):
        cache.clear()


def accelerate_vocoders(model: nn.Module, config: Config, frozen: bool, patch: Patch) -> None:
    """The patch lists the networks that have a name of their own, and not the numbered blocks inside them."""
    networks = {name: module for name, module in model.named_modules() if _is_network(module)}
    fast_path, classes = FastPath(config, frozen, patch), dict[type, Any]()
    for name, module in networks.items():
        if (cls := type(module)) not in classes:
            methods = {method: functools.partial(fast_path, method) for method in _entry_points(module)}
            classes[cls] = fast_path_class(module, methods, fallback_of(module))
            classes[cls]._fast_path = fast_path
            torch_internals.call_after_move(classes[cls], _free_if_stale)
        parts = name.split(".") if name else []
        outer = next(depth for depth in range(len(parts) + 1) if ".".join(parts[:depth]) in networks)
        listed = not any(part.isdigit() for part in parts[outer:])
        swap_class(module, classes[cls], name if listed else None, patch)
        fast_path.register(module, name, outermost=outer == len(parts))
