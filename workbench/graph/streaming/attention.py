"""Recognises attention that a model spells out, and reads its sliding window from its mask."""

import functools
import math
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...reasons import decline
from ..ir import Example, Graph, Node, example, is_node, meta, traced_value
from ..passes.patterns import ALIASES
from ..tracing.functions import arguments
from .shapes import Shapes, no_rule

ATTENTION = "scaled_dot_product_attention"
MAX_KEYS = 8192  # the most time steps that a KV cache holds. A longer window counts as none
_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_PRODUCTS, _CASTS = ("matmul", "__matmul__", "bmm"), ("to", "float", "type_as", "contiguous")
_MASKED = -1e4  # a mask adds this or less to the scores that it hides
_FIRST_LENGTH = 512  # time steps at which a mask is first computed


def arguments_of(node: Node) -> dict[str, Any]:
    return arguments(node.args, node.kwargs, _ARGUMENTS, attn_mask=None, is_causal=False, scale=None)


def _joined_masks(*terms: Tensor | tuple[Tensor, float]) -> Tensor:
    """Add up masks, each of which is a bias, or the arguments of a `masked_fill`."""
    biases = [torch.where(*term, 0.0) if isinstance(term, tuple) else term.float() for term in terms]
    return functools.reduce(torch.add, biases)


def _number(argument: Any) -> float | None:
    value = (
        meta(argument).scalar
        if is_node(argument) and isinstance(example(argument), Example)
        else traced_value(argument)
    )
    return float(value) if isinstance(value, Real) else None


def _name(node: Any) -> str:
    return ALIASES.get(name := meta(node).operation, name) if is_node(node) else ""


def _join(graph: Graph, product: Node) -> None:
    """Replace softmax(mask(scale · Q Kᵀ)) V by one node, if that is what ends in this product."""
    weights, value = product.args
    while _name(weights) in _CASTS:
        weights = weights.args[0]
    if _name(weights) != "softmax" or arguments(weights.args, weights.kwargs, ("input", "dim"))["dim"] not in (
        -1,
        len(example(weights).shape) - 1,
    ):
        return
    scores, scale, masks = weights.args[0], 1.0, list[Any]()
    while (name := _name(scores)) not in _PRODUCTS:
        if name in ("mul", "div") and len(scores.args) == 2 and (factor := _number(scores.args[1])):
            scale *= factor if name == "mul" else 1 / factor
        elif name == "add" and not scores.kwargs and is_node(scores.args[1]):
            masks.append(scores.args[1])
        elif name == "masked_fill" and not scores.kwargs:
            masks.append(scores.args[1:])
        elif name not in _CASTS:
            return
        scores = scores.args[0]
    query, transposed = scores.args
    *outer, size, length = (found := example(transposed)).shape if len(example(transposed).shape) > 1 else (0, 0)
    if example(query).shape != (*outer, length, size) or meta(transposed).static or meta(value).static:
        return
    layer, like = meta(product).layer, found._replace(shape=(*outer, length, size))
    key = graph.call(Tensor.transpose, transposed, -1, -2, operation="transpose", layer=layer, example=like)
    mask = graph.call(_joined_masks, *masks, operation="mask", layer=layer, example=example(scores)) if masks else None
    joined = graph.call(
        _spelled_out, query, key, value, mask, operation=ATTENTION, layer=layer, example=example(product)
    )
    joined.kwargs = {"scale": scale}
    product.replace_all_uses_with(joined)


def _spelled_out(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, scale: float) -> Tensor:
    bias = None if attn_mask is None else attn_mask.to(value.dtype)
    return F.scaled_dot_product_attention(query.to(value.dtype), key.to(value.dtype), value, bias, scale=scale)


def join_attention(graph: Graph) -> None:
    """Change a traced graph in place, so that all its attention is in nodes of the operation ATTENTION."""
    for node in graph.calls:
        if meta(node).operation in _PRODUCTS and len(node.args) == 2:
            with graph.fx.inserting_before(node):
                _join(graph, node)
    graph.eliminate_dead_code()


def _window_in(mask: Tensor, node: Node, length: int) -> float:
    """Return how many keys a query sees, if the mask is a causal band. If it sees all earlier ones, return infinity."""
    seen = mask if mask.dtype == torch.bool else mask > _MASKED
    seen = seen.expand(*seen.shape[:-2], length, length)
    if seen.all():
        raise decline("whole_clip", layer=meta(node).layer)
    window = int(seen[..., -1, :].sum(-1).max())
    band = torch.ones(length, length, dtype=torch.bool, device=mask.device).tril_().triu_(1 - window)
    if not torch.equal(seen, band.expand_as(seen)) or (mask.dtype != torch.bool and mask.where(band, 0).any()):
        raise no_rule(node)
    return window if window < length else math.inf


def windows_of(shapes: Shapes, nodes: list[Node]) -> list[float]:
    """Return the window of each attention node. A mask is computed at ever greater lengths, until its window shows."""

    @functools.cache
    def window(mask: Node) -> float:
        node, found, steps = (
            next(each for each in nodes if arguments_of(each)["attn_mask"] is mask),
            math.inf,
            _FIRST_LENGTH,
        )
        if mask in shapes.signals:
            raise no_rule(node)
        rate = shapes.shape(node, shapes.longer)[-2] - shapes.shape(node)[-2]
        while found == math.inf and steps <= MAX_KEYS:
            periods, steps = steps // rate + 2, 4 * steps
            value = shapes.evaluate(shapes.needed_for([mask]), periods, batch=1)[mask]
            found = _window_in(value, node, shapes.shape_at(node, periods)[-2])
        return found

    for node in nodes:
        if (given := arguments_of(node))["attn_mask"] is None and not given["is_causal"]:
            raise decline("whole_clip", layer=meta(node).layer)
    return [math.inf if (mask := arguments_of(node)["attn_mask"]) is None else window(mask) for node in nodes]
