"""Recognises attention that a model spells out, and reads its sliding window from its mask."""

import bisect
import contextlib
import functools
import math
import re
from numbers import Real
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ...reasons import decline
from ..ir import Example, Graph, Node, example, is_node, meta, nodes_in, traced_value
from ..passes.patterns import ALIASES
from ..tracing.functions import arguments
from .shapes import Shapes, no_rule

ATTENTION = "scaled_dot_product_attention"
MAX_KEYS = 8192  # the most time steps that a KV cache holds. A longer window counts as none
_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_CASTS = ("to", "float", "type_as", "contiguous")
_MASKED = -1e4  # a mask adds this or less to the scores that it hides
_FIRST_LENGTH = 2048  # time steps at which a mask is first computed


def arguments_of(node: Node) -> dict[str, Any]:
    return arguments(node.args, node.kwargs, _ARGUMENTS, attn_mask=None, is_causal=False, scale=None)


def _joined_masks(*terms: Tensor | tuple[Any, ...]) -> Tensor:
    """Add up masks, each of which is a bias, or the arguments of a `torch.where`."""
    biases = [torch.where(*term) if isinstance(term, tuple) else term.float() for term in terms]
    return functools.reduce(torch.add, biases)


def _is_number(argument: Any) -> bool:
    is_tensor = is_node(argument) and isinstance(example(argument), Example)
    return isinstance(meta(argument).scalar if is_tensor else traced_value(argument), Real)


def _scale(*factors: tuple[Any, int]) -> float:
    """Multiply numbers, each to the power of 1 or −1. The graph does that, as they may be computed from sizes."""
    return math.prod([float(factor) ** power for factor, power in factors], start=1.0)


def _name(node: Any) -> str:
    return ALIASES.get(name := meta(node).operation, name) if is_node(node) else ""


def _factors(node: Node) -> tuple[Node, Node, bool] | None:
    """If the node multiplies two matrices, return them, and whether it transposes the second."""
    if _name(node) in ("matmul", "__matmul__", "bmm") and len(node.args) == 2:
        return node.args[0], node.args[1], False
    if _name(node) == "einsum" and len(node.args) == 3:
        equation = node.args[0].replace(" ", "")
        for pattern, transposes in (
            (r"(.*)(\w)(\w),\1\3(\w)->\1\2\4", False),
            (r"(.*)(\w)(\w),\1(\w)\3->\1\2\4", True),
        ):
            if re.fullmatch(pattern, equation):
                return node.args[1], node.args[2], transposes
    return None


def _scores(node: Node) -> tuple[Node, list[Any], list[Any]] | None:
    """Return the product that a softmax's input is made from, and the arguments for `_scale` and `_joined_masks`."""
    if _factors(node):
        return node, [], []
    name, steps = _name(node), list[tuple[Any, list[Any], list[Any]]]()
    given: Any = node.args if name else ()
    pairs = [given, given[::-1]] if len(given) == 2 and not node.kwargs else []
    if name in _CASTS:
        steps = [(given[0], [], [])]
    elif name in ("mul", "div"):
        steps = [(x, [(y, 1 if name == "mul" else -1)], []) for x, y in pairs[: 1 + (name == "mul")] if _is_number(y)]
    elif name == "add":
        steps = [(x, [], [y]) for x, y in pairs if not _is_number(y)]
    elif name == "masked_fill" and len(given) == 3:
        steps = [(given[0], [], [(given[1], given[2], 0.0)])]
    elif name == "where" and len(given) == 3 and example(given[0]).dtype == torch.bool:
        steps = [(given[1], [], [(given[0], 0.0, given[2])]), (given[2], [], [(given[0], given[1], 0.0)])]
    for source, factors, masks in steps:
        if found := _scores(source):
            return found[0], found[1] + factors, found[2] + masks
    return None


def _join(graph: Graph, product: Node, weights: Node, value: Node) -> None:
    """Replace softmax(mask(scale · Q Kᵀ)) V by one node, if that is what ends in this product."""
    while _name(weights) in _CASTS:
        weights = weights.args[0]
    if _name(weights) != "softmax" or not (found := _scores(weights.args[0])):
        return
    (scores, factors, masks), shape, layer = found, example(weights).shape, meta(product).layer
    query, key, is_transposed = cast("tuple[Node, Node, bool]", _factors(scores))
    is_over_keys = arguments(weights.args, weights.kwargs, ("input", "dim"))["dim"] in (-1, len(shape) - 1)
    is_square = len(shape) == len(example(key).shape) > 2 and shape[-1] == shape[-2]
    if not is_over_keys or not is_square or meta(key).static or meta(value).static:
        return
    if not is_transposed:
        *outer, size, length = example(key).shape
        like = example(key)._replace(shape=(*outer, length, size))
        key = graph.call(Tensor.transpose, key, -1, -2, operation="transpose", layer=layer, example=like)
    mask = graph.call(_joined_masks, *masks, operation="mask", layer=layer, example=example(scores)) if masks else None
    factors = [(meta(x).scalar or x if is_node(x) else x, power) for x, power in factors]
    scale = _scale(*[(traced_value(x), power) for x, power in factors])
    scale = graph.call(_scale, *factors, example=scale) if nodes_in(factors) else scale
    known = {"operation": ATTENTION, "layer": layer, "example": example(product)}
    joined = graph.call(_spelled_out, query, key, value, mask, **known)
    joined.kwargs = {"scale": scale}
    product.replace_all_uses_with(joined)


def _spelled_out(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, scale: float) -> Tensor:
    bias = None if attn_mask is None else attn_mask.to(value.dtype)
    return F.scaled_dot_product_attention(query.to(value.dtype), key.to(value.dtype), value, bias, scale=scale)


def join_attention(graph: Graph) -> None:
    """Change a traced graph in place, so that all its attention is in nodes of the operation ATTENTION."""
    for node in graph.calls:
        if (factors := _factors(node)) and not factors[2]:
            with graph.fx.inserting_before(node):
                _join(graph, node, *factors[:2])
    graph.eliminate_dead_code()


def _window_in(mask: Tensor, node: Node) -> float:
    """Return how many keys a query sees, if the mask is a causal band. If it sees all earlier ones, return infinity."""
    seen, length = mask if mask.dtype == torch.bool else mask > _MASKED, mask.shape[-1]
    if seen.all():
        raise decline("whole_clip", layer=meta(node).layer)
    window = int(seen[..., -1, :].sum(-1).max())
    band = torch.ones(length, length, dtype=torch.bool, device=mask.device).tril_().triu_(1 - window)
    if not torch.equal(seen, band.expand_as(seen)) or (mask.dtype != torch.bool and mask.where(band, 0).any()):
        raise no_rule(node)
    return window if window < length else math.inf


def _window_of(shapes: Shapes, node: Node, mask: Node) -> tuple[float, float]:
    """Compute a mask at ever greater lengths, until its window shows."""
    if mask in shapes.signals:
        raise no_rule(node)
    needed, rate = shapes.needed_for([mask]), shapes.shape(node, shapes.longer)[-2] - shapes.shape(node)[-2]

    def mask_at(periods: int) -> Tensor | None:
        with contextlib.suppress(RuntimeError, IndexError):  # it may be cut from a buffer, which has an end
            value, length = shapes.evaluate(needed, periods, batch=1)[mask], shapes.shape_at(node, periods)[-2]
            return value.expand(*value.shape[:-2], length, length)
        return None

    window, longest, steps = math.inf, math.inf, _FIRST_LENGTH
    while window == longest == math.inf and steps <= MAX_KEYS:
        periods, steps = steps // rate + 2, 4 * steps
        if (value := mask_at(periods)) is None:
            longest = bisect.bisect(range(periods), False, lo=shapes.periods, key=lambda n: mask_at(n) is None) - 1
            value = mask_at(longest)
        if value is None:
            raise no_rule(node)
        window = _window_in(value, node)
    return window, longest


def windows_of(shapes: Shapes, nodes: list[Node]) -> list[tuple[float, float]]:
    """Return the window of each attention node, and the most periods for which its mask can be made."""
    found: dict[Node | None, tuple[float, float]] = {None: (math.inf, math.inf)}
    for node in nodes:
        if (mask := arguments_of(node)["attn_mask"]) is None and not arguments_of(node)["is_causal"]:
            raise decline("whole_clip", layer=meta(node).layer)
        found[mask] = found.get(mask) or _window_of(shapes, node, mask)
    return [found[arguments_of(node)["attn_mask"]] for node in nodes]
