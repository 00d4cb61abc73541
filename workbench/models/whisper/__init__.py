"""One engine for openai-whisper's and transformers' Whisper.

`encoder`, `decoder` and `search` know neither library. For each, `*_layers` finds the weights, `*_decoding` translates
its options, and `*_patch` swaps the model's classes.
"""

import importlib
import sys
from collections.abc import Mapping

from torch import nn

from ...kernels._common.validation import Config
from ...patch import Patch

_CLASSES = {
    "openai": ("whisper.model", "Whisper"),
    "transformers": ("transformers.models.whisper.modeling_whisper", "WhisperForConditionalGeneration"),
}


def library_of(model: object) -> str | None:
    """Whose Whisper it is, if any. A library that has not been imported has no models, so none is imported here."""
    for library, (module, name) in _CLASSES.items():
        if isinstance(model, getattr(sys.modules.get(module), name, ())):
            return library
    return None


def accelerate_whispers(model: nn.Module, configs: Mapping[str, Config], graphs: bool, patch: Patch) -> None:
    for name, module in list(model.named_modules()):
        if library := library_of(module):
            importlib.import_module(f".{library}_patch", __name__).accelerate(module, name, configs, graphs, patch)
