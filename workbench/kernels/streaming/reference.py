"""A stream's last inputs and its KV cache, in plain PyTorch: the specification.

Each row of a batch is another stream. `rows` is int64 [B, 4], with the columns below. Time is counted in periods of the
model's input, and a layer has `rate` time steps in each. A stream has two slots of state, which a call reads and writes
in turn, and a KV cache with room to spare. So no call overwrites what it reads, and a call may be repeated or dropped.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCE, TARGET = 0, 1  # the slots to read and to write. The stream's KV cache has the index `target // 2`
POSITION, COUNT = 2, 3  # the periods before this call, and those in it. A row's later time steps are padding


def extend(x: Tensor, state: Tensor, rows: Tensor, rate: int, drop: int) -> Tensor:
    """Return x [B, C, T] after the time steps in `state` [slots, history, C], and without its last `drop` steps.

    The `history` steps that end each row go to its target slot.
    """
    joined = torch.cat([state[rows[:, SOURCE]], x.mT], 1)
    latest = rows[:, COUNT, None] * rate + torch.arange(state.shape[1], device=x.device)
    state[rows[:, TARGET]] = joined.take_along_dim(latest[..., None], 1)
    return joined[:, : joined.shape[1] - drop].mT


def attend(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, rows: Tensor, rate: int, delay: int, window: int,
    scale: float,
) -> Tensor:  # fmt: skip
    """Return causal attention [B, heads, T, size], in which a query sees the latest `window` keys, its own included.

    The keys and values go into `cache` [streams, 2, key heads, capacity, size], which is a ring. It must hold T steps
    besides those that the queries see. A stream's first `delay` steps come before its clip, and are not attended to.
    """
    steps, capacity, device = query.shape[2], cache.shape[3], query.device
    earlier = min(window - 1, capacity - steps)
    offsets, streams = torch.arange(-earlier, steps, device=device), rows[:, TARGET, None] // 2
    times = rows[:, POSITION, None] * rate + offsets
    ring, places = cache.movedim(3, 1), times % capacity
    ring[streams, places[:, earlier:]] = torch.stack([key, value], 1).movedim(3, 1)
    exists = times >= delay  # elsewhere, the ring may hold another stream's NaN
    keys, values = ring[streams, places].masked_fill_(~exists[..., None, None, None], 0).movedim(1, 3).unbind(1)
    distance = offsets[earlier:, None] - offsets
    mask = (distance >= 0) & (distance < window) & (exists[:, None, None] | (distance == 0))
    if (group := query.shape[1] // key.shape[1]) > 1:
        keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    return F.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
