"""Attention for one new token of each row, in plain PyTorch: the specification."""

import torch
from torch import Tensor
from torch.nn import functional


def attend(query: Tensor, keys: Tensor, values: Tensor, heads: int, **options: object) -> Tensor:
    """Each is [batch, length, width]."""
    split = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (query, keys, values))
    return functional.scaled_dot_product_attention(*split, **options).transpose(1, 2).flatten(2)  # type: ignore[arg-type]


def to_audio(query: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    """query is [rows, width], and the others [clips, frames, width]. Each clip has an equal run of the rows."""
    return attend(query.unflatten(0, (len(keys), -1)), keys, values, heads).flatten(0, 1)


def to_past(new: Tensor, keys: Tensor, values: Tensor, heads: int, position: Tensor, origin: Tensor | None) -> Tensor:
    """Store this token's key and value at `position` [1], and attend to all up to there.

    `new` is [rows, 3 · width]: query, key and value. The caches are [rows, length, width]. Row r's token t is in the
    caches' row `origin[r, t]`, so that beams trade their pasts without a copy; None means that none has.
    """
    query, key, value = new[:, None].chunk(3, -1)
    keys.index_copy_(1, position, key)
    values.index_copy_(1, position, value)
    # A CUDA graph needs fixed shapes, so there all slots are read, and those to come must be finite.
    times = torch.arange(int(position) + 1 if new.is_cpu else keys.shape[1], device=new.device)
    slots = (slice(None), slice(len(times))) if origin is None else (origin[:, : len(times)], times)
    mask = None if new.is_cpu else (times <= position)[None]
    return attend(query, keys[slots], values[slots], heads, attn_mask=mask)[:, 0]
