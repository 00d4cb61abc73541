"""Accelerates the encoder and `generate` of one transformers `WhisperForConditionalGeneration`."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.modeling_whisper import WhisperEncoder, WhisperForConditionalGeneration

from ...graph.module_state import original_class
from ...kernels._common.validation import Config
from ...patch import Patch
from ...reasons import Reason, decline, warn_of
from ..state import fast_path_class, installed_state
from . import fast_path, transformers_decoding
from .transformers_layers import decoder_layers, encoder_layers, untied_output

_FALLBACK = "transformers' own decoding loop runs"
_OTHER_LOOPS = {"assistant_model": "an assistant model"}  # with these, `generate` calls neither of our loops
_OTHER_LOOPS |= {key: key for key in ("prompt_lookup_num_tokens", "penalty_alpha", "custom_generate")}
_MORE_OUTPUTS = ("output_attentions", "output_hidden_states")


def _encode(encoder: Any, input_features: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Any:
    """Replace the encoder's `forward`, which also ignores the mask. Decline a bad input, so the original raises."""
    as_dict, config = options.pop("return_dict", None), encoder.config
    wants_more = [options.pop(name, None) or getattr(config, name, False) for name in _MORE_OUTPUTS]
    if any(wants_more):
        raise decline("more_outputs", warns=False)
    if others := [name for name, value in options.items() if value is not None]:
        raise decline("extra_argument", others[0], warns=False)
    frames, dtype = 2 * config.max_source_positions, encoder.dtype
    if not isinstance(input_features, Tensor) or (input_features.shape[-1], input_features.dtype) != (frames, dtype):
        raise decline("encoder_input", frames, dtype, warns=False)
    if (features := fast_path.already_encoded(encoder, input_features)) is None:
        features = fast_path.encode(encoder, encoder_layers, input_features)
    return BaseModelOutput(features) if (config.return_dict if as_dict is None else as_dict) else (features,)


def _generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    for key, what in _OTHER_LOOPS.items():
        if kwargs.get(key) and (state := installed_state(model)):
            state.report(reason := Reason("extra_argument", (what,)))
            warn_of(reason, _FALLBACK)
    return fast_path.encoding_once(original_class(model).generate, model, *args, **kwargs)  # type: ignore[attr-defined]


def _has_known_signature(loop: Any) -> bool:
    names = [name for name in inspect.signature(loop).parameters if name != "beam_scorer"] if loop else []
    return names[1:5] == ["input_ids", "logits_processor", "stopping_criteria", "generation_config"]


def accelerate(model: Any, name: str, configs: Mapping[str, Config], graphs: bool, patch: Patch) -> None:
    cls: Any = original_class(model)
    loops: dict[str, Any] = {"_sample": transformers_decoding.sample, "_beam_search": transformers_decoding.beam_search}
    if not graphs:
        patch.skipped[name] = Reason("needs_graphs").message
    elif not all(_has_known_signature(getattr(WhisperForConditionalGeneration, key, None)) for key in loops):
        patch.skipped[name] = Reason("new_transformers", (transformers.__version__,)).message
    elif any(getattr(cls, each) is not getattr(WhisperForConditionalGeneration, each) for each in ("forward", *loops)):
        patch.skipped[name] = Reason("own_loop", (cls.__name__,)).message
    else:
        state = fast_path.WhisperState(model, name, patch, f"{name}.model.decoder", _FALLBACK)
        state.predict(model, lambda: decoder_layers(model.model.decoder, untied_output(model)))
        configured = {key: functools.partial(loop, configs["linear"]) for key, loop in loops.items()}
        methods = {key: functools.partial(fast_path.reported, loop) for key, loop in configured.items()}
        state.install(fast_path_class(model, {**methods, "generate": _generate}, _FALLBACK))
        fast_path.accelerate_encoder(model, name, "model.encoder", WhisperEncoder, encoder_layers, _encode, patch)
