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
from .isolation import COMPILED
from .operations import convolutions_in, weights_of

_METHODS = ("encode", "decode", "infer", "inference")  # by which such models are run, besides being called
# The least share of a network's weights that convolutions hold, so that a language model with a vocoder inside is not
# traced whole.
_MIN_SHARE = 0.1


def _entry_points(module: nn.Module) -> list[str]:
    cls = original_class(module)
    methods = [name for name in _METHODS if inspect.isfunction(inspect.getattr_static(cls, name, None))]
    return ["__call__"] * (cls.forward is not nn.Module.forward) + methods  # type: ignore[attr-defined]


def _share_of_convolutions(module: nn.Module) -> float:
    """Of the module's weights. Codebooks, and buffers outside the convolutions, are not counted."""
    own = {weight for layer in convolutions_in(module) for weight in weights_of(layer)}
    tables = {part.weight for part in module.modules() if isinstance(part, nn.Embedding)}
    sizes = {each: each.numel() for each in {*module.parameters(), *own} - tables if not nn.parameter.is_lazy(each)}
    return sum(sizes.get(each, 0) for each in own) / max(sum(sizes.values()), 1)


def why_no_network(module: nn.Module) -> str | None:
    """Why this module is not traced as a whole, or None if it is."""
    cls: Any = original_class(module)
    if len(convolutions := convolutions_in(module)) < 2 or fused_snake_of(module):
        return (
            f"has {'only one' if convolutions else 'no'} nn.Conv1d or nn.ConvTranspose1d, and a traced graph needs two"
        )
    if "whisper" in cls.__module__:
        return "is a part of a Whisper; accelerate the whisper.Whisper or WhisperForConditionalGeneration around it"
    if torch_internals.is_compiled(module):
        return COMPILED
    if (share := _share_of_convolutions(module)) < _MIN_SHARE:
        return (
            f"has only {share:.1%} of its weights in 1-D convolutions, which is too little for our kernels to gain; "
            "torch.compile may speed up its other layers"
        )
    if not _entry_points(module):
        return f"has no forward, nor a method named {' or '.join(_METHODS)}; call its layers from one of those"
    if cls.__call__ is not nn.Module.__call__:
        return "has a __call__ of its own; move that code into its forward"
    return "has a parametrization of its own; remove it" if parametrize.is_parametrized(module) else None


def _free_if_stale(module: nn.Module) -> None:
    """Moving a model off a GPU should free that GPU's memory at once."""
    if (cache := engine_cache(module)).is_stale(module) or not all(each.is_safe_to_run() for each in cache.dependants):
        cache.clear()


def accelerate_vocoders(model: nn.Module, config: Config, frozen: bool, patch: Patch) -> None:
    """The patch lists the networks that have a name of their own, and not the numbered blocks inside them."""
    networks = {name: module for name, module in model.named_modules() if not why_no_network(module)}
    compiled = [name for name, module in model.named_modules() if torch_internals.is_compiled(module)]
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
        patch.skipped.pop(name, None)  # a network that holds an `alpha` is no Snake, but may compute one inline
        is_compiled = any(not each or name.startswith(f"{each}.") for each in compiled)
        fast_path.register(module, name, outermost=outer == len(parts) and not is_compiled)
        if outer == len(parts) and is_compiled:
            patch.skipped[name] = f"a module around it {COMPILED}"
