"""Accelerates the encoder and `generate` of one transformers `WhisperForConditionalGeneration`."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.modeling_whisper import WhisperEncoder, WhisperForConditionalGeneration

from ... import runtime
from ...kernels._common.validation import Config
from ...patch import Patch
from .._common.class_swap import fast_path_class, original_class, swap_class
from . import fast_path, transformers_decoding
from .fast_path import Expected, Status
from .transformers_layers import decoder_layers, encoder_layers, untied_output

_FALLBACK = "transformers' own decoding loop runs"
_OTHER_LOOPS = {"assistant_model": "an assistant model"}  # with these, `generate` calls neither of our loops
_OTHER_LOOPS |= {key: key for key in ("prompt_lookup_num_tokens", "penalty_alpha", "custom_generate")}
_MORE_OUTPUTS = ("output_attentions", "output_hidden_states")


def _encode(encoder: Any, input_features: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Any:
    """The stock encoder ignores the mask too. It raises the error for an input of the wrong length or type."""
    as_dict, config = options.pop("return_dict", None), encoder.config
    wants_more = [options.pop(name, None) or getattr(config, name, False) for name in _MORE_OUTPUTS]
    if any(wants_more):
        raise Expected("attentions or hidden states are asked for, as for word timestamps; leave them out")
    if others := [name for name, value in options.items() if value is not None]:
        raise Expected(f"it is given {others[0]}; leave that out")
    frames, dtype = 2 * config.max_source_positions, encoder.dtype
    if not isinstance(input_features, Tensor) or (input_features.shape[-1], input_features.dtype) != (frames, dtype):
        raise Expected(f"its input has another length or type; pass {frames} frames of {dtype}")
    if (features := fast_path.already_encoded(encoder, input_features)) is None:
        features = fast_path.encode(encoder, encoder_layers, input_features)
    return BaseModelOutput(features) if (config.return_dict if as_dict is None else as_dict) else (features,)


def _generate(status: Status, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    for key, what in _OTHER_LOOPS.items():
        if kwargs.get(key):
            status.decline(reason := f"it is given {what}; leave that out")
            runtime.warn_once(f"{_FALLBACK}: {reason}")
    return fast_path.encoding_once(original_class(model).generate, model, *args, **kwargs)  # type: ignore[attr-defined]


def _has_known_signature(loop: Any) -> bool:
    names = [name for name in inspect.signature(loop).parameters if name != "beam_scorer"] if loop else []
    return names[1:5] == ["input_ids", "logits_processor", "stopping_criteria", "generation_config"]


def accelerate(model: Any, name: str, configs: Mapping[str, Config], graphs: bool, patch: Patch) -> None:
    cls: Any = original_class(model)
    loops: dict[str, Any] = {"_sample": transformers_decoding.sample, "_beam_search": transformers_decoding.beam_search}
    if not graphs:
        patch.skipped[name] = "all that is faster in transformers' Whisper needs graphs=True"
    elif not all(_has_known_signature(getattr(WhisperForConditionalGeneration, key, None)) for key in loops):
        patch.skipped[name] = (
            f"transformers {transformers.__version__} has other decoding loops than the ones that we replace; "
            "upgrade workbench, or install an earlier transformers"
        )
    elif any(getattr(cls, each) is not getattr(WhisperForConditionalGeneration, each) for each in ("forward", *loops)):
        patch.skipped[name] = f"{cls.__name__} has a forward or a decoding loop of its own; use transformers' class"
    else:
        status = Status(patch, name, "model.decoder", _FALLBACK)
        status.predict(model, lambda: decoder_layers(model.model.decoder, untied_output(model)))
        methods = {key: functools.partial(status.run, loop, configs["linear"]) for key, loop in loops.items()}
        methods["generate"] = functools.partial(_generate, status)
        swap_class(model, fast_path_class(model, methods, _FALLBACK), name, patch)
        fast_path.accelerate_encoder(model, name, "model.encoder", WhisperEncoder, encoder_layers, _encode, patch)
