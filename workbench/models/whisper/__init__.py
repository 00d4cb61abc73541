"""One engine for openai-whisper's and transformers' Whisper.

`encoder`, `decoder` and `search` know neither library. For each, `*_layers` finds the weights, `*_decoding` translates
its options, and `*_patch` swaps the model's classes.
"""

import importlib
import re
import sys
from collections.abc import Mapping

from torch import nn

from ...kernels._common.validation import Config
from ...patch import Patch

OLDEST_TRANSFORMERS = (4, 46)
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


def transformers_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sys.modules["transformers"].__version__)[:2]))


def accelerate_whispers(model: nn.Module, configs: Mapping[str, Config], graphs: bool, patch: Patch) -> None:
    for name, module in list(model.named_modules()):
        if (library := library_of(module)) == "transformers" and transformers_version() < OLDEST_TRANSFORMERS:
            found, oldest = sys.modules[library].__version__, ".".join(map(str, OLDEST_TRANSFORMERS))
            patch.skipped[name] = f"transformers {found} is too old; upgrade it to {oldest} or later"
        elif library:
            importlib.import_module(f".{library}_patch", __name__).accelerate(module, name, configs, graphs, patch)
    for path, whole in _CLASSES.values():
        if type(model).__module__ == path and not library_of(model):
            patch.skipped[""] = f"it is a {type(model).__name__}; only a whole {whole} is accelerated, so pass that"
