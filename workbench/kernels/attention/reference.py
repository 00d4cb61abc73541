"""Decode attention (one new token per sequence) over a KV cache, in plain PyTorch: the specification."""

import torch
from torch import Tensor
from torch.nn import functional


def attend(query: Tensor, keys: Tensor, values: Tensor, heads: int, **options: object) -> Tensor:
    """Return multi-head attention. The inputs and the result are [batch, length, width]."""
    split = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (query, keys, values))
    return functional.scaled_dot_product_attention(*split, **options).transpose(1, 2).flatten(2)  # type: ignore[arg-type]


def cross_attention_decode(query: Tensor, keys: Tensor, values: Tensor, heads: int, active: Tensor | None) -> Tensor:
    """Return the attention of `query` [rows, width] to a KV cache [clips, frames, width], as [rows, width].

    A clip's rows are consecutive. A clip that is not `active` (bool [clips]) has finished. Its result is zero, so a
    kernel need not read its cache.
    """
    y = attend(query.unflatten(0, (len(keys), -1)), keys, values, heads)
    return (y if active is None else y.where(active[:, None, None], 0)).flatten(0, 1)


def self_attention_decode(
    qkv: Tensor, keys: Tensor, values: Tensor, heads: int, position: Tensor, cache_indirection: Tensor | None
) -> Tensor:
    """Append this token's key and value to the KV cache at `position` [1], and attend to everything up to it.

    `qkv` is [rows, 3 · width], and the caches are [rows, length, width]. An earlier token t of row r is in cache row
    `cache_indirection[r, t]`, so that beam search reorders an index and never copies the cache. None is the identity.
    """
    query, key, value = qkv[:, None].chunk(3, -1)
    keys.index_copy_(1, position, key)
    values.index_copy_(1, position, value)
    # A CUDA graph needs static shapes, so a GPU reads the whole cache and masks it. Unused slots must be finite.
    times = torch.arange(int(position) + 1 if qkv.is_cpu else keys.shape[1], device=qkv.device)
    slots: tuple[slice, slice] | tuple[Tensor, Tensor] = slice(None), slice(len(times))
    if cache_indirection is not None:
        own = torch.arange(len(qkv), device=qkv.device)[:, None]
        slots = cache_indirection[:, : len(times)].where(times < position, own), times
    mask = None if qkv.is_cpu else (times <= position)[None]
    return attend(query, keys[slots], values[slots], heads, attn_mask=mask)[:, 0]
