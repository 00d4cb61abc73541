"""Finds the layers of transformers' Whisper."""

import inspect
from typing import Any

from torch import nn
from torch.nn import functional
from transformers.activations import GELUActivation
from transformers.models.whisper import modeling_whisper as modeling

from ...runtime import Unsupported
from .._common.guards import check_not_hooked
from .layers import (
    AttentionLayers,
    BlockLayers,
    DecoderLayers,
    EncoderLayers,
    check_not_monkeypatched,
    check_standard_layers,
)

_NAMES = ("WhisperEncoderLayer", "WhisperDecoderLayer", "WhisperAttention", "WhisperPositionalEmbedding")
_CLASSES = {getattr(modeling, name) for name in _NAMES}
_CLASSES |= {nn.Linear, nn.LayerNorm, nn.ModuleList, nn.Embedding, GELUActivation}
_BYPASSED_METHODS = {
    name: ["forward"]
    for name in (*_NAMES, "WhisperEncoder", "WhisperDecoder", "WhisperModel", "WhisperForConditionalGeneration")
}


def _attention(layer: Any, norm: nn.Module) -> AttentionLayers:
    if layer.scaling != layer.head_dim**-0.5:
        raise Unsupported("an attention layer has another scaling than Whisper's")
    return AttentionLayers(layer.num_heads, norm, layer.q_proj, layer.k_proj, layer.v_proj, layer.out_proj)


def _blocks(module: Any, others: tuple[str, ...]) -> list[BlockLayers]:
    check_not_monkeypatched(modeling, _BYPASSED_METHODS, inspect.unwrap)
    check_standard_layers(module, ("layers", "layer_norm", "embed_positions", *others), _CLASSES)
    rates = ("dropout", "activation_dropout", "layerdrop")
    if any(part.training and getattr(part, rate, 0) for part in module.modules() for rate in rates):
        raise Unsupported("it is in training mode, with dropout; call model.eval()")
    found = []
    for layer in module.layers:
        if getattr(layer.activation_fn, "act", None) is not functional.gelu:
            raise Unsupported("a block has another activation than Whisper's GELU")
        cross = (
            _attention(layer.encoder_attn, layer.encoder_attn_layer_norm) if hasattr(layer, "encoder_attn") else None
        )
        own = _attention(layer.self_attn, layer.self_attn_layer_norm)
        found.append(BlockLayers(own, cross, layer.final_layer_norm, layer.fc1, layer.fc2))
    return found


def encoder_layers(module: Any) -> EncoderLayers:
    blocks, convolutions = _blocks(module, ()), (module.conv1, module.conv2)
    return EncoderLayers(convolutions, module.embed_positions.weight, blocks, module.layer_norm, clamps=True)


def decoder_layers(module: Any) -> DecoderLayers:
    if type(module) is not modeling.WhisperDecoder:
        raise Unsupported(f"the decoder is a {type(module).__name__}")
    check_not_hooked(module, "the decoder")
    blocks = _blocks(module, ("embed_tokens",))
    return DecoderLayers(module.embed_tokens, module.embed_positions.weight, blocks, module.layer_norm)


def check_around_decoder(model: Any) -> None:
    """The decoder's guards do not cover the modules through which `generate` calls it."""
    for name, module in (("the model", model), ("model", model.model), ("proj_out", model.proj_out)):
        check_not_hooked(module, name)
    if type(model.model) is not modeling.WhisperModel or type(output := model.proj_out) is not nn.Linear:
        raise Unsupported("its inner model or its output layer has been replaced")
    if output.bias is not None or output.weight is not getattr(model.model.decoder.embed_tokens, "weight", None):
        raise Unsupported("its output layer is not tied to the token embedding")
