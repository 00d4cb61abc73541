"""Describes a Whisper's layers in one form for both libraries, and checks that they are the standard ones."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...kernels._common.torch_modes import PLAIN_TENSORS
from ...kernels.linear.reference import EPSILON
from ...runtime import Unsupported
from .._common.guards import check_not_hooked

# Hooks from these modules change no result, so they are ignored. transformers wraps layers and hooks the embedding for
# gradient checkpointing, and leaves hooks behind once a call has asked for attentions.
_CHANGE_NO_RESULT = (
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.utils.output_capturing",
)
_SETTINGS = {"eps": EPSILON, "approximate": "none", "max_norm": None}  # of a LayerNorm, a GELU and an embedding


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
                raise Unsupported(f"something has replaced Whisper's {owner}.{name}; undo that patch")


def check_standard_layer(module: nn.Module, name: str, classes: Collection[type]) -> None:
    """Decline unless the module is of one of those classes, with Whisper's settings, plain weights and no hooks."""
    if (cls := type(module)) not in classes:
        package = cls.__module__.partition(".")[0]
        remedy = "merge the adapter with merge_and_unload()" if package == "peft" else "put Whisper's own layer back"
        raise Unsupported(f"{name} is a {cls.__name__} from {package}; {remedy}")
    try:
        check_not_hooked(module, name, ignoring=_CHANGE_NO_RESULT)
    except Unsupported as reason:
        remedy = "load the model on one device, with no offloading" if hasattr(module, "_hf_hook") else "remove that"
        raise Unsupported(f"{reason}; {remedy}") from None
    if edited := vars(module).keys() & {"qkv_attention", "weight"}:
        raise Unsupported(f"{name} has had its {min(edited)} replaced; put Whisper's own back")
    for key, weight in module.named_parameters(name, recurse=False):
        if type(weight) not in PLAIN_TENSORS:
            raise Unsupported(f"{key} is a {type(weight).__name__}; load the model without quantising or sharding it")
        if weight.device.type not in ("cpu", "cuda"):
            raise Unsupported(f"{key} is on {weight.device}; load it on a CPU or a CUDA device")
    for setting, standard in _SETTINGS.items():
        if (value := getattr(module, setting, standard)) != standard:
            raise Unsupported(f"{name} has {setting}={value!r}; the fast path needs {standard!r}")
    if isinstance(module, nn.LayerNorm) and (module.weight is None or module.bias is None):
        raise Unsupported(f"{name} lacks a weight or a bias; put Whisper's own layer back")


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
        raise Unsupported(f"{name} is not built like Whisper's blocks; put Whisper's own layers back")
    return block
