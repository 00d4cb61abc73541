"""Describes a Whisper's layers in one form for both libraries, and checks that they are the standard ones."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...graph.guards.modules import check_not_hooked
from ...graph.module_state import replacement_of
from ...kernels._common.torch_modes import PLAIN_TENSORS
from ...kernels.linear.reference import EPSILON
from ...reasons import decline

# Hooks from these modules change no result, so they are ignored. transformers wraps layers and hooks the embedding for
# gradient checkpointing, and leaves hooks behind once a call has asked for attentions.
_CHANGE_NO_RESULT = (
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.utils.output_capturing",
)
_SETTINGS = {"eps": EPSILON, "approximate": "none", "max_norm": None}  # for LayerNorm, GELU and Embedding


class AttentionLayers(NamedTuple):
    heads: int
    norm: nn.Module
    query: nn.Module
    key: nn.Module
    value: nn.Module
    out: nn.Module


class BlockLayers(NamedTuple):
    attention: AttentionLayers
    cross_attention: AttentionLayers | None
    mlp_norm: nn.Module
    up: nn.Module
    down: nn.Module


class EncoderLayers(NamedTuple):
    convolutions: tuple[nn.Module, nn.Module]
    positions: Tensor
    blocks: list[BlockLayers]
    norm: nn.Module
    clamps: bool = False  # whether each block's output is kept from overflowing float16


class DecoderLayers(NamedTuple):
    embedding: Sequence[Tensor]  # [tokens, width], in one or more parts to be concatenated
    positions: Tensor
    blocks: list[BlockLayers]
    norm: nn.Module
    output: Tensor | None = None  # the weight of the output layer, if that is not the embedding


def check_not_monkeypatched(
    module: Any, methods: Mapping[str, Iterable[str]], unwrap: Callable[[Any], Any] = lambda method: method
) -> None:
    """Decline if any of `methods`, which lists method names by class, has been replaced in `module`.

    The fast path bypasses those methods, so it would ignore a patched version.
    """
    for owner, names in methods.items():
        for name in names:
            if getattr(unwrap(getattr(getattr(module, owner), name)), "__globals__", None) is not vars(module):
                raise decline("monkeypatched", f"Whisper's {owner}.{name}")


def check_standard_layer(module: nn.Module, name: str, classes: Collection[type]) -> None:
    """Decline unless the module is of one of those classes, with Whisper's settings, plain weights and no hooks."""
    if replacement_of(module):
        raise decline("replaced_layer", layer=name)
    if (cls := type(module)) not in classes:
        package = cls.__module__.partition(".")[0]
        raise decline("adapter" if package == "peft" else "other_layer", cls.__name__, package, layer=name)
    check_not_hooked(module, name, ignoring=_CHANGE_NO_RESULT)
    if edited := vars(module).keys() & {"qkv_attention", "weight"}:
        raise decline("replaced_part", min(edited), layer=name)
    for key, weight in module.named_parameters(name, recurse=False):
        if type(weight) not in PLAIN_TENSORS:
            raise decline("unusual_parameter", type(weight).__name__, layer=key)
        if weight.device.type not in ("cpu", "cuda"):
            raise decline("other_device", weight.device, layer=key)
    for setting, standard in _SETTINGS.items():
        if (value := getattr(module, setting, standard)) != standard:
            raise decline("layer_setting", f"{setting}={value!r}", repr(standard), layer=name)
    if isinstance(module, nn.LayerNorm) and (module.weight is None or module.bias is None):
        raise decline("missing_weight", layer=name)


def check_standard_layers(root: nn.Module, children: Iterable[str], classes: Collection[type]) -> None:
    for child in children:
        for name, module in root.get_submodule(child).named_modules(prefix=child):
            check_standard_layer(module, name, classes)


def check_block(block: BlockLayers, name: str, *, cross: bool) -> BlockLayers:
    """Return the block, or decline if a layer has the wrong type or shape. `cross` says if it has cross-attention."""
    attentions = list(filter(None, [block.attention, block.cross_attention]))
    norms = [block.mlp_norm, *(each.norm for each in attentions)]
    linears = [block.up, block.down, *(layer for each in attentions for layer in each[2:])]
    if (
        len(attentions) != 1 + cross
        or not all(isinstance(layer, nn.LayerNorm) for layer in norms)
        or not all(isinstance(layer, nn.Linear) for layer in linears)
        or len({layer.weight.shape for layer in block.attention[2:5]}) > 1
    ):
        raise decline("other_block", layer=name)
    return block
