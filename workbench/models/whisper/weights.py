"""Reads a Whisper's weights into the form that the fast paths use, after checking that they would compute the same."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from whisper import model as stock

from ...kernels._common.torch_internals import copy_all, global_hook
from ...kernels.linear.reference import EPSILON

Pair = tuple[Tensor, Tensor]  # a weight and its bias

# Each class that may stand in a block, and the one setting of it that matters.
_SETTINGS: dict[type, str] = {
    stock.ResidualAttentionBlock: "",
    stock.MultiHeadAttention: "n_head",
    stock.Linear: "",
    stock.LayerNorm: "eps",
    nn.Sequential: "",
    nn.ModuleList: "",
    nn.GELU: "approximate",
    nn.Embedding: "max_norm",
}
_BYPASSED = {
    **{name: ["forward"] for name in ("AudioEncoder", "TextDecoder", "ResidualAttentionBlock", "Linear", "LayerNorm")},
    "MultiHeadAttention": ["forward", "qkv_attention"],
}


class NotStock(Exception):
    """Why only Whisper's own code can serve this model."""


def check_methods(module: Any, methods: Mapping[str, Iterable[str]]) -> None:
    """What a fast path does in Whisper's place must still be Whisper's."""
    for owner, names in methods.items():
        for name in names:
            if getattr(getattr(getattr(module, owner), name), "__globals__", None) is not vars(module):
                raise NotStock(f"something has replaced Whisper's {owner}.{name}")


def edited(attributes: Mapping[str, Any]) -> bool:
    return bool(attributes["_forward_hooks"] or attributes["_forward_pre_hooks"] or "forward" in attributes)


def survey(root: nn.Module, parts: Iterable[str]) -> tuple[list[object], list[Tensor]]:
    """The structure and the parameters below those children. It runs on every call, so it avoids Module's methods."""
    check_methods(stock, _BYPASSED)
    if reason := global_hook():
        raise NotStock(reason)
    modules: list[Any] = [root._modules[part] for part in parts]
    structure: list[object] = []
    parameters: list[Any] = []
    for module in modules:
        attributes, setting = module.__dict__, _SETTINGS.get(type(module))
        if setting is None or edited(attributes) or "qkv_attention" in attributes or "weight" in attributes:
            name = next(name for name, each in root.named_modules() if each is module)
            raise NotStock(
                f"{name} is hooked or edited" if setting is not None else f"{name} is a {type(module).__name__}"
            )
        structure += type(module), attributes.get(setting)
        if attributes["_parameters"]:
            parameters += attributes["_parameters"].values()
        if attributes["_modules"]:
            modules += [child for child in attributes["_modules"].values() if child is not None]
    parameters = [parameter for parameter in parameters if parameter is not None]
    if others := set(map(type, parameters)) - {Tensor, nn.Parameter}:
        raise NotStock(f"a weight is a {others.pop().__name__}")
    return structure, parameters


class Block(NamedTuple):
    heads: int
    attention_norm: Pair
    query_key_value: Pair
    attention_out: Pair
    mlp_norm: Pair
    up: Pair
    down: Pair
    cross: "Cross | None"


class Cross(NamedTuple):
    heads: int
    norm: Pair
    query: Pair
    key: Pair
    value: Pair
    out: Pair


class Weights:
    """Tensors of one type, at fixed addresses. Those of the model are used in place where they are fit.

    The others are copies, which `refresh` fills again. It is called once for each clip, as no counter sees a write
    through `.data`, and casting takes hardly longer than checking would.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._copies: list[Tensor] = []
        self._sources: list[Tensor] = []
        self._taken: list[Tensor] = []
        self._addresses: list[int] = []

    def take(self, *parts: Tensor) -> Tensor:
        """The parts, joined."""
        for part in parts:
            if part.device != self.device:
                raise NotStock(f"a weight is on {part.device}, and the input is on {self.device}")
            self._taken.append(part.detach())
            self._addresses.append(part.data_ptr())
        if len(parts) == 1 and parts[0].dtype == self.dtype and parts[0].is_contiguous():
            return parts[0].detach()
        sizes = [len(part) for part in parts]
        joined = torch.empty((sum(sizes), *parts[0].shape[1:]), dtype=self.dtype, device=self.device)
        self._copies += joined.split(sizes)
        self._sources += [part.detach() for part in parts]
        return joined

    def serve(self, like: Tensor) -> bool:
        """Whether they can be read for such an input. An offloader may have taken a tensor's storage away."""
        there = list(map(Tensor.data_ptr, self._taken)) == self._addresses
        return there and (like.device, like.dtype) == (self.device, self.dtype)

    def refresh(self) -> None:
        if self._copies:
            copy_all(self._copies, self._sources)

    def layers(self, *layers: Any) -> Pair:
        if any(type(layer) is not stock.Linear for layer in layers) or len({each.weight.shape for each in layers}) > 1:
            raise NotStock("a block does not have Whisper's linear layers")
        biases = [each.weight.new_zeros(len(each.weight)) if each.bias is None else each.bias for each in layers]
        return self.take(*(layer.weight for layer in layers)), self.take(*biases)

    def norm(self, layer: Any) -> Pair:
        if type(layer) is not stock.LayerNorm or layer.eps != EPSILON or layer.weight is None or layer.bias is None:
            raise NotStock("a LayerNorm is not as Whisper makes it")
        return self.take(layer.weight), self.take(layer.bias)

    def block(self, block: Any, *, cross: bool) -> Block:
        own, other, mlp = block.attn, block.cross_attn, list(block.mlp)
        if len(mlp) != 3 or getattr(mlp[1], "approximate", None) != "none" or (other is not None) != cross:
            raise NotStock("a block is not as Whisper makes it")
        crossing = None
        if cross:
            projections = (self.layers(layer) for layer in (other.query, other.key, other.value, other.out))
            crossing = Cross(other.n_head, self.norm(block.cross_attn_ln), *projections)
        attention = self.norm(block.attn_ln), self.layers(own.query, own.key, own.value), self.layers(own.out)
        return Block(
            own.n_head, *attention, self.norm(block.mlp_ln), self.layers(mlp[0]), self.layers(mlp[2]), crossing
        )


def signature(structure: list[object], parameters: list[Tensor], like: Tensor) -> tuple[object, ...]:
    """While this stays the same, so do the Weights. They hold their sources, so no other tensor can take an address."""
    places = list(map(Tensor.data_ptr, parameters)), list(map(Tensor.stride, parameters))
    return like.device, like.dtype, structure, places, list(map(Tensor.numel, parameters))
