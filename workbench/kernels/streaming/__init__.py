"""The two operations by which a stream's layers read and write their state. They check nothing."""

import torch
from torch import Tensor

from .. import Kernel
from .._common.layout import channels_last, empty_channels_last
from . import reference

_MAX_HEAD_SIZE = 256


def _extend(backend: str, x: Tensor, state: Tensor, rows: Tensor, rate: int, drop: int) -> Tensor:
    batch, channels, length = x.shape
    x = x if x.stride()[1:] == (1, channels) and not x.is_neg() else channels_last(x)  # a crop is not copied
    y = empty_channels_last((batch, channels, state.shape[1] + length - drop), x)
    EXTEND.module(backend).extend(x, state, rows, rate, y)
    return y


def _attend(backend: str, query: Tensor, key: Tensor, value: Tensor, *rest: object) -> Tensor:
    batch, heads, steps, size = query.shape
    if size > _MAX_HEAD_SIZE or (backend == "numba" and query.dtype != torch.float32):
        return reference.attend(query, key, value, *rest)  # type: ignore[arg-type]
    operands = [x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value)]
    ATTEND.module(backend).attend(*operands, *rest, y := query.new_empty(batch, steps, heads, size))
    return y.transpose(1, 2)


EXTEND = Kernel(__name__, reference.extend, _extend)
ATTEND = Kernel(__name__, reference.attend, _attend)
