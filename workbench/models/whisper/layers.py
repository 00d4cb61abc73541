"""The layers of a Whisper, whichever library it comes from, and the checks that they are the standard ones."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...runtime import Unsupported
from .._common.guards import check_not_hooked

# transformers wraps layers for gradient checkpointing, and leaves hooks behind once a call has asked for attentions.
_CHANGE_NO_RESULT = ("transformers.modeling_layers", "transformers.utils.output_capturing")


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
    embedding: nn.Module  # it is the output layer too
    positions: Tensor
    blocks: list[BlockLayers]
    norm: nn.Module


def check_not_monkeypatched(
    module: Any, methods: Mapping[str, Iterable[str]], unwrap: Callable[[Any], Any] = lambda method: method
) -> None:
    """A fast path bypasses these methods, so it would ignore a patched version."""
    for owner, names in methods.items():
        for name in names:
            if getattr(unwrap(getattr(getattr(module, owner), name)), "__globals__", None) is not vars(module):
                raise Unsupported(f"something has replaced Whisper's {owner}.{name}")


def check_standard_layers(root: nn.Module, children: Iterable[str], classes: Collection[type]) -> None:
    """Raise Unsupported unless these children consist of those classes, with no hooks or overrides."""
    for child in children:
        for name, module in root.get_submodule(child).named_modules(prefix=child):
            if type(module) not in classes:
                raise Unsupported(f"{name} is a {type(module).__name__}")
            check_not_hooked(module, name, ignoring=_CHANGE_NO_RESULT)
            if vars(module).keys() & {"qkv_attention", "weight"}:
                raise Unsupported(f"{name} has been edited")
