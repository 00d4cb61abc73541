"""Finds the vocoders, codecs and other networks of 1-D convolutions in a model, and gives each a `Network`.

Every network inside the model gets that fast path, down to single residual blocks. Usually only the outermost one runs.
If it cannot be traced, its own code calls the inner ones, and they are traced instead.
"""

import functools
import inspect
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from ...graph.ir import tensors_in
from ...graph.module_state import CONVOLUTIONS, TRAINED_CONVOLUTIONS, convolutions_in, original_class, weights_of
from ...kernels._common import torch_internals
from ...patch import Patch
from ...reasons import Reason, bypass
from ..state import GraphOptions, activation_of, fast_path_class, installed_state, state_of
from .network import Network, fallback_of
from .training import trainer_of

_METHODS = ("encode", "decode", "infer", "inference")  # the methods that run such models, besides `__call__`
# Convolutions must hold at least this share of a network's weights, so that a language model with a vocoder inside is
# not traced as a whole.
_MIN_SHARE = 0.1


def _entry_points(module: nn.Module) -> list[str]:
    cls = original_class(module)
    methods = [name for name in _METHODS if inspect.isfunction(inspect.getattr_static(cls, name, None))]
    return ["__call__"] * (cls.forward is not nn.Module.forward) + methods  # type: ignore[attr-defined]


def _convnext_linears(block: nn.Module) -> list[nn.Linear]:
    """Return the block's two linear layers if it is a ConvNeXt block, in which they run as 1 × 1 convolutions."""
    linears = [part for part in block.children() if isinstance(part, nn.Linear)]
    sizes = [(each.in_features, each.out_features) for each in linears]
    widths = [part.groups for part in block.children() if isinstance(part, nn.Conv1d)]
    return linears if len(sizes) == 2 and sizes[0] == sizes[1][::-1] and sizes[0][0] in widths else []


def _share_of_convolutions(module: nn.Module, convolutions: list[nn.Module], ignored: Iterable[Any] = ()) -> float:
    """Return the share of the module's weights that its convolutions hold. Codebooks and other buffers do not count."""
    linears = [layer for block in module.modules() for layer in _convnext_linears(block)]
    own = {weight for layer in (*convolutions, *linears) for weight in weights_of(layer)}
    tables = {part.weight for part in module.modules() if isinstance(part, nn.Embedding)}.union(ignored)
    sizes = {each: each.numel() for each in {*module.parameters(), *own} - tables if not nn.parameter.is_lazy(each)}
    return sum(sizes.get(each, 0) for each in own) / max(sum(sizes.values()), 1)


def _is_discriminator(module: nn.Module) -> bool:
    """Return whether the module learns only in convolutions, some of them 2-D. Such a network is only trained."""
    layers = convolutions_in(module, TRAINED_CONVOLUTIONS)
    if len(layers) <= max(len(convolutions_in(module)), 1):
        return False
    windows = [each for each in module.parameters() if not each.requires_grad]
    windows = windows if any(each.requires_grad for each in layers[0].parameters()) else []
    return _share_of_convolutions(module, layers, windows) == 1


def why_no_network(module: nn.Module) -> Reason | None:
    """Return why this module is not traced as a whole, or None if it is."""
    cls: Any = original_class(module)
    convolutions = convolutions_in(module, TRAINED_CONVOLUTIONS if _is_discriminator(module) else CONVOLUTIONS)
    if len(convolutions) < 2 or activation_of(module):
        return Reason("few_convolutions", ("only one" if convolutions else "no",))
    if "whisper" in cls.__module__:
        return Reason("part_of_whisper")
    if torch_internals.is_compiled(module):
        return Reason("compiled")
    if (share := _share_of_convolutions(module, convolutions)) < _MIN_SHARE:
        return Reason("few_weights", (f"{share:.1%}",))
    if not _entry_points(module):
        return Reason("no_entry_point", (" or ".join(_METHODS),))
    if cls.__call__ is not nn.Module.__call__:
        return Reason("own_call")
    return Reason("parametrized") if parametrize.is_parametrized(module) else None


def _fast_path(method: str, infers: bool, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # A DataParallel replica has the state of its source.
    if torch.compiler.is_compiling() or (network := installed_state(module)).module() is not module:
        raise bypass()
    trainer = network.trainers.get(True) if module.training else None
    if torch.is_grad_enabled() and any(
        each.requires_grad for each in chain(tensors_in((args, kwargs)), module.parameters())
    ):
        return trainer_of(network, module.training).call(module, method, args, kwargs)
    # Within a training loop the weights change at every step, which only the training engine is made for.
    if trainer and trainer.graphs and not torch.is_inference_mode_enabled():
        return trainer.call(module, method, args, kwargs)
    if not infers:
        raise bypass()
    return network.call(module, method, args, kwargs)


def _free_if_stale(module: nn.Module) -> None:
    """Free the engines after a move, so that moving a model off a GPU frees that GPU's memory at once."""
    if (state := state_of(module)).is_stale(module) or not all(each.is_safe_to_run() for each in state.dependants):
        state.clear()


def accelerate_vocoders(model: nn.Module, options: GraphOptions, patch: Patch) -> None:
    """Install each network's fast path. The patch lists named networks, but not numbered inner blocks."""
    compiled = [name for name, module in model.named_modules() if torch_internals.is_compiled(module)]
    networks, classes = dict[str, Network](), dict[object, Any]()
    for name, module in [each for each in model.named_modules() if not why_no_network(each[1])]:
        infers = len(convolutions_in(module)) > 1
        if (cls := (type(module), infers)) not in classes:
            methods = {method: functools.partial(_fast_path, method, infers) for method in _entry_points(module)}
            classes[cls] = fast_path_class(module, methods, fallback_of(module))
            torch_internals.call_after_move(classes[cls], _free_if_stale)
        parts = name.split(".") if name else []
        outer = [networks[path] for depth in range(len(parts)) if (path := ".".join(parts[:depth])) in networks]
        networks[name] = network = Network(module, name, patch, options, outer)
        is_numbered = bool(outer) and any(map(str.isdigit, name.removeprefix(outer[0].name).split(".")))
        network.install(classes[cls], listed=not is_numbered)
        patch.skipped.pop(name, None)  # it may be listed as a failed Snake, because it holds an `alpha`
        if outer:
            continue
        if any(not each or name.startswith(f"{each}.") for each in compiled):
            patch.skipped[name] = Reason("inside_compiled").message
        else:
            network.announce(module)
