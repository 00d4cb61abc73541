"""Defines `accelerate`, which patches a third-party model to run on our kernels."""

import warnings
from collections.abc import Mapping

from torch import nn

from ..graph.module_state import weights_of
from ..kernels import config_spaces, tuned
from ..kernels._common.validation import Config, check_config
from ..patch import Patch
from ..reasons import Reason
from .snake import fuse_activations
from .state import GraphOptions, beneath_replacements
from .vocoder import accelerate_vocoders, why_no_network
from .whisper import accelerate_whispers


def _configs_for(model: nn.Module, config: Mapping[str, Config] | None) -> dict[str, Config]:
    """Return each kernel's config: the user's, over any that was tuned on the model's device."""
    config, spaces = {} if config is None else config, config_spaces()
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict from a kernel's name to its config, got {type(config).__name__}")
    for key in config:
        if key not in spaces:
            warnings.warn(f"workbench: config key {key!r} is ignored; the kernels are {list(spaces)}", stacklevel=3)
    stored = next((tuned.configs_of(weight.device) for weight in weights_of(model)), {})
    return {name: {**stored.get(name, {}), **check_config(config.get(name), keys)} for name, keys in spaces.items()}


def accelerate(
    model: nn.Module, *, config: Mapping[str, Config] | None = None, graphs: bool = True, frozen: bool = False
) -> Patch:
    """Make vocoders, codecs, Snake activations and Whisper run on our kernels, in place. Results change by rounding.

    That includes training, for a vocoder or a codec and for its discriminators.

    `config` maps a kernel's name to its block sizes, as in `{"alias_free_snake": {"run": 16}}`. `graphs=False` leaves
    out everything that costs warm-up or extra memory: a vocoder's traced graph, and Whisper's fast encoder and decoder.
    `frozen=True` lets a vocoder keep its prepared weights, on your promise not to write to them through `.data`. The
    returned patch lists what was `.changed`, and what was `.skipped` and why. It has the `.graph` of the last call, and
    `.undo()`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}; for a pipeline, pass its model")
    configs = _configs_for(model, config)
    patch = Patch()
    try:
        with beneath_replacements(model):
            fuse_activations(model, configs, patch)
            if graphs:
                accelerate_vocoders(model, GraphOptions(configs["conv1d"], frozen), patch)
            accelerate_whispers(model, configs, graphs, patch)
    except BaseException:
        patch.undo()
        raise
    if not patch.changed and not patch.skipped:
        reason = why_no_network(model) if graphs else Reason("graphs_off")
        patch.skipped[""] = Reason("nothing_found", (reason,)).message
    return patch
