"""Finds the layers of openai-whisper's encoder and decoder."""

from typing import Any

from torch import nn
from whisper import model as openai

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

_CLASSES = {openai.ResidualAttentionBlock, openai.MultiHeadAttention, openai.Linear, openai.LayerNorm}
_CLASSES |= {nn.Sequential, nn.ModuleList, nn.GELU}
_BYPASSED_METHODS = {
    **{name: ["forward"] for name in ("AudioEncoder", "TextDecoder", "ResidualAttentionBlock", "Linear", "LayerNorm")},
    "MultiHeadAttention": ["forward", "qkv_attention"],
}


def _attention(layer: Any, norm: nn.Module) -> AttentionLayers:
    return AttentionLayers(layer.n_head, norm, layer.query, layer.key, layer.value, layer.out)


def _blocks(module: Any, norm: str, *, cross: bool) -> list[BlockLayers]:
    """Check the encoder's or decoder's blocks and its final layer norm, named `norm`, and return the blocks' layers."""
    check_not_monkeypatched(openai, _BYPASSED_METHODS)
    check_standard_layers(module, ["blocks"], _CLASSES)
    check_standard_layers(module, [norm], [openai.LayerNorm])
    found = []
    for index, block in enumerate(module.blocks):
        if len(mlp := list(block.mlp)) != 3 or type(mlp[1]) is not nn.GELU:
            raise decline("other_mlp", layer=f"blocks.{index}.mlp")
        other = block.cross_attn and _attention(block.cross_attn, block.cross_attn_ln)
        layers = BlockLayers(_attention(block.attn, block.attn_ln), other, block.mlp_ln, mlp[0], mlp[2])
        found.append(check_block(layers, f"blocks.{index}", cross=cross))
    return found


def encoder_layers(module: Any) -> EncoderLayers:
    blocks = _blocks(module, "ln_post", cross=False)
    return EncoderLayers((module.conv1, module.conv2), module.positional_embedding, blocks, module.ln_post)


def decoder_layers(module: Any) -> DecoderLayers:
    check_standard_layer(module, "the decoder", [openai.TextDecoder])
    check_standard_layers(module, ["token_embedding"], [nn.Embedding])
    blocks = _blocks(module, "ln", cross=True)
    return DecoderLayers([module.token_embedding.weight], module.positional_embedding, blocks, module.ln)
