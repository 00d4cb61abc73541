"""Runs openai-whisper's and transformers' Whisper on one engine.

`encoder`, `decoder` and `search` depend on neither library. For each library, `*_layers` finds the weights,
`*_decoding` translates its options, and `*_patch` swaps the model's classes.
"""

import importlib
import re
import sys
from collections.abc import Mapping

from torch import nn

from ...kernels._common.validation import Config
from ...patch import Patch
from ...reasons import Reason

OLDEST_TRANSFORMERS = (4, 46)
_CLASSES = {
    "openai": ("whisper.model", "Whisper"),
    "transformers": ("transformers.models.whisper.modeling_whisper", "WhisperForConditionalGeneration"),
}


def library_of(model: object) -> str | None:
    """Return the library whose Whisper the model is, or None. It imports neither library."""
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
            patch.skipped[name] = Reason("old_transformers", (found, oldest)).message
        elif library:
            importlib.import_module(f".{library}_patch", __name__).accelerate(module, name, configs, graphs, patch)
    for path, whole in _CLASSES.values():
        if type(model).__module__ == path and not library_of(model):
            patch.skipped[""] = Reason("whisper_part", (type(model).__name__, whole)).message
