"""Finds the layers of openai-whisper's encoder and decoder."""

from typing import Any

from torch import nn
from whisper import model as openai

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

_CLASSES = {openai.ResidualAttentionBlock, openai.MultiHeadAttention, openai.Linear, openai.LayerNorm}
_CLASSES |= {nn.Sequential, nn.ModuleList, nn.GELU, nn.Embedding}
_BYPASSED_METHODS = {
    **{name: ["forward"] for name in ("AudioEncoder", "TextDecoder", "ResidualAttentionBlock", "Linear", "LayerNorm")},
    "MultiHeadAttention": ["forward", "qkv_attention"],
}


def _attention(layer: Any, norm: nn.Module) -> AttentionLayers:
    return AttentionLayers(layer.n_head, norm, layer.query, layer.key, layer.value, layer.out)


def _blocks(module: Any, others: tuple[str, ...]) -> list[BlockLayers]:
    check_not_monkeypatched(openai, _BYPASSED_METHODS)
    check_standard_layers(module, ("blocks", *others), _CLASSES)
    found = []
    for block in module.blocks:
        if len(mlp := list(block.mlp)) != 3 or getattr(mlp[1], "approximate", None) != "none":
            raise Unsupported("a block has another MLP or GELU than Whisper's")
        cross = block.cross_attn and _attention(block.cross_attn, block.cross_attn_ln)
        found.append(BlockLayers(_attention(block.attn, block.attn_ln), cross, block.mlp_ln, mlp[0], mlp[2]))
    return found


def encoder_layers(module: Any) -> EncoderLayers:
    blocks = _blocks(module, ("ln_post",))
    return EncoderLayers((module.conv1, module.conv2), module.positional_embedding, blocks, module.ln_post)


def decoder_layers(module: Any) -> DecoderLayers:
    if type(module) is not openai.TextDecoder:
        raise Unsupported(f"the decoder is a {type(module).__name__}")
    check_not_hooked(module, "the decoder")
    blocks = _blocks(module, ("token_embedding", "ln"))
    return DecoderLayers(module.token_embedding, module.positional_embedding, blocks, module.ln)
