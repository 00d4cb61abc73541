"""Finds the layers of transformers' Whisper."""

import inspect
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import GELUActivation
from transformers.models.whisper import modeling_whisper as modeling

from ...reasons import decline
from .layers import (
    AttentionLayers,
    BlockLayers,
    DecoderLayers,
    EncoderLayers,
    check_block,
    check_not_monkeypatched,
    check_standard_layer,
    check_standard_layers,
)

_NAMES = ["WhisperEncoderLayer", "WhisperDecoderLayer", "WhisperAttention", "WhisperPositionalEmbedding"]
# Before 4.53, each attn_implementation has a class of its own.
_NAMES += [name for name in ("WhisperSdpaAttention", "WhisperFlashAttention2") if hasattr(modeling, name)]
_CLASSES = {getattr(modeling, name) for name in _NAMES}
_CLASSES |= {nn.Linear, nn.LayerNorm, nn.ModuleList, nn.Embedding, GELUActivation}
_BYPASSED_METHODS = {
    name: ["forward"]
    for name in (*_NAMES, "WhisperEncoder", "WhisperDecoder", "WhisperModel", "WhisperForConditionalGeneration")
}


def _attention(block: Any, name: str, key: str) -> AttentionLayers:
    layer, norm = getattr(block, key), getattr(block, f"{key}_layer_norm")
    if layer.scaling != (standard := layer.head_dim**-0.5):
        raise decline("layer_setting", f"scaling={layer.scaling}", standard, layer=f"{name}.{key}")
    return AttentionLayers(layer.num_heads, norm, layer.q_proj, layer.k_proj, layer.v_proj, layer.out_proj)


def _blocks(module: Any, *, cross: bool) -> list[BlockLayers]:
    check_not_monkeypatched(modeling, _BYPASSED_METHODS, inspect.unwrap)
    check_standard_layers(module, ["layer_norm"], [nn.LayerNorm])
    check_standard_layers(module, ["layers", "embed_positions"], _CLASSES)
    rates = ("dropout", "activation_dropout", "layerdrop")
    if any(part.training and getattr(part, rate, 0) for part in module.modules() for rate in rates):
        raise decline("dropout")
    found = []
    for index, layer in enumerate(module.layers):
        name = f"layers.{index}"
        if getattr(layer.activation_fn, "act", None) is not functional.gelu:
            raise decline("other_gelu", layer=f"{name}.activation_fn")
        own = _attention(layer, name, "self_attn")
        other = _attention(layer, name, "encoder_attn") if hasattr(layer, "encoder_attn") else None
        layers = BlockLayers(own, other, layer.final_layer_norm, layer.fc1, layer.fc2)
        found.append(check_block(layers, name, cross=cross))
    return found


def encoder_layers(module: Any) -> EncoderLayers:
    blocks, convolutions = _blocks(module, cross=False), (module.conv1, module.conv2)
    return EncoderLayers(convolutions, module.embed_positions.weight, blocks, module.layer_norm, clamps=True)


def decoder_layers(module: Any, output: Tensor | None) -> DecoderLayers:
    check_standard_layer(module, "the decoder", [modeling.WhisperDecoder])
    check_standard_layers(module, ["embed_tokens"], [nn.Embedding])
    blocks, positions = _blocks(module, cross=True), module.embed_positions.weight
    return DecoderLayers([module.embed_tokens.weight], positions, blocks, module.layer_norm, output)


def untied_output(model: Any) -> Tensor | None:
    """Return the output layer's weight [tokens, width], or None if it is tied to the embedding.

    This also checks the modules through which `generate` calls the decoder, which the decoder's guards do not cover.
    """
    check_standard_layer(model, "the model", [type(model)])
    check_standard_layer(model.model, "model", [modeling.WhisperModel])
    check_standard_layer(model.proj_out, "proj_out", [nn.Linear])
    weight = model.proj_out.weight
    embedding = getattr(model.model.decoder.embed_tokens, "weight", weight)
    if model.proj_out.bias is not None or weight.shape != embedding.shape:
        raise decline("other_output_layer")
    return None if weight is embedding else weight
