"""Accelerates the encoder and `generate` of one transformers `WhisperForConditionalGeneration`."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.modeling_whisper import WhisperEncoder, WhisperForConditionalGeneration

from ... import runtime
from ...kernels._common.validation import Config
from ...patch import Patch
from ...runtime import Unsupported
from .._common.class_swap import fast_path_class, original_class, swap_class
from . import fast_path, transformers_decoding
from .transformers_layers import encoder_layers

_FALLBACK = "transformers' own decoding loop runs"
_MORE_OUTPUTS = ("output_attentions", "output_hidden_states")


def _encode(encoder: Any, input_features: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Any:
    """The stock encoder ignores the mask too. It raises the error for an input of the wrong length or type."""
    as_dict, config = options.pop("return_dict", None), encoder.config
    wants_more = [options.pop(name, None) or getattr(config, name, False) for name in _MORE_OUTPUTS]
    if (
        any(wants_more)
        or any(value is not None for value in options.values())
        or not isinstance(input_features, Tensor)
    ):
        raise Unsupported
    if (input_features.shape[-1], input_features.dtype) != (2 * config.max_source_positions, encoder.dtype):
        raise Unsupported
    if (features := fast_path.already_encoded(encoder, input_features)) is None:
        features = fast_path.encode(encoder, encoder_layers, input_features)
    return BaseModelOutput(features) if (config.return_dict if as_dict is None else as_dict) else (features,)


def _generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("assistant_model") is not None:
        runtime.warn_once(f"{_FALLBACK}: it is given an assistant model")
    return fast_path.encoding_once(original_class(model).generate, model, *args, **kwargs)  # type: ignore[attr-defined]


def accelerate(model: Any, name: str, configs: Mapping[str, Config], graphs: bool, patch: Patch) -> None:
    cls: Any = original_class(model)
    loops = {"_sample": transformers_decoding.sample, "_beam_search": transformers_decoding.beam_search}
    if not graphs:
        patch.skipped[name] = "all that is faster in transformers' Whisper needs graphs=True"
    elif not all(hasattr(cls, method) for method in loops):
        patch.skipped[name] = "this version of transformers has other decoding loops than the ones we replace"
    elif any(getattr(cls, each) is not getattr(WhisperForConditionalGeneration, each) for each in ("forward", *loops)):
        patch.skipped[name] = f"{cls.__name__} has a forward or a decoding loop of its own"
    else:
        methods: dict[str, Any] = {key: functools.partial(loop, configs["linear"]) for key, loop in loops.items()}
        fast = fast_path_class(model, methods | {"generate": _generate}, _FALLBACK)
        swap_class(model, fast, name, patch)
        fast_path.accelerate_encoder(model, name, "model.encoder", WhisperEncoder, _encode, patch)
