"""`accelerate`: puts the kernels into somebody else's model."""

import warnings
from collections.abc import Mapping

from torch import nn

from ..kernels import dtw, linear, median
from ..kernels._common.validation import Config, checked
from ..kernels.snake.op import HINTS
from ..patch import Patch
from .snake import fuse_activations
from .vocoder import run_vocoders_whole
from .whisper import speed_up_whispers

_HINTS_OF_KERNELS = {
    "snake": HINTS,
    "alias_free_snake": HINTS,
    "median_filter": median.HINTS,
    "dtw": dtw.HINTS,
    "linear": linear.HINTS,
}


def _checked(config: Mapping[str, Config] | None) -> dict[str, Config]:
    config = {} if config is None else config
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict from a kernel's name to its hints, got {type(config).__name__}")
    for key in config:
        if key not in _HINTS_OF_KERNELS:
            kernels = list(_HINTS_OF_KERNELS)
            warnings.warn(f"workbench: config key {key!r} is ignored; the kernels are {kernels}", stacklevel=3)
    return {name: checked(config.get(name), allowed) for name, allowed in _HINTS_OF_KERNELS.items()}


def accelerate(model: nn.Module, *, config: Mapping[str, Config] | None = None, graphs: bool = True) -> Patch:
    """Make Snake activations and Whisper run on our kernels, in place. The results stay as they were.

    `config` maps a kernel's name to its hints, as in `{"alias_free_snake": {"run": 16}}`. `graphs=False` leaves out
    whatever costs warm-up or extra memory: that is a vocoder's captured graph, and Whisper's fast encoder and decoder.
    The Patch lists what was `.changed`, what was `.skipped` and why, and can `.undo()` it all.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}; of a pipeline, pass its vocoder")
    hints = _checked(config)
    patch = Patch()
    try:
        fuse_activations(model, hints, patch)
        if graphs:
            run_vocoders_whole(model, patch)
        speed_up_whispers(model, hints, graphs, patch)
    except BaseException:
        patch.undo()
        raise
    if not patch.changed and not patch.skipped:
        patch.skipped[""] = "it holds no Snake activation, and no whisper.Whisper"
    return patch
