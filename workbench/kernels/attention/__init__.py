"""Whisper's attention. The functions are private, take contiguous tensors, and check nothing.

With `use_pdl`, all arguments but the query are loaded while earlier kernels still run, so those must not write them.
"""

import torch
from torch import Tensor

from ... import runtime
from .. import Kernel
from . import reference


def _fits(backend: str, query: Tensor, *rest: object) -> bool:
    return backend == "triton" or query.dtype == torch.float32


_SELF_ATTENTION = Kernel(__name__, reference.self_attention_decode, "self_attention_decode", fits=_fits)
_CROSS_ATTENTION = Kernel(__name__, reference.cross_attention_decode, "cross_attention_decode", fits=_fits)


def _backend_for(backend: str | None, keys: Tensor, heads: int) -> str | None:
    """Return "torch" if no back end is named and Triton has no kernel for this head size, and else `backend`."""
    return backend if backend or keys.is_cpu or keys.shape[-1] // heads in (16, 32, 64, 128) else "torch"


def self_attention_decode(
    qkv: Tensor, keys: Tensor, values: Tensor, heads: int, position: Tensor, cache_indirection: Tensor | None,
    backend: str | None = None, use_pdl: bool = False,
) -> Tensor:  # fmt: skip
    """Append one token to the KV cache, and return its attention [rows, width]. `reference.py` gives the shapes."""
    backend = _backend_for(backend, keys, heads)
    return _SELF_ATTENTION.run(backend, qkv, keys, values, heads, position, cache_indirection, use_pdl=use_pdl)


def cross_attention_decode(
    query: Tensor, keys: Tensor, values: Tensor, heads: int, backend: str | None = None, use_pdl: bool = False,
    active: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return one token's attention to the audio, as [rows, width]. `reference.py` gives the shapes."""
    backend = _backend_for(backend, keys, heads)
    return _CROSS_ATTENTION.run(backend, query, keys, values, heads, active, use_pdl=use_pdl)


def encoder_attention(qkv: Tensor, heads: int) -> Tensor:
    """Return unmasked self-attention [batch, length, width], from `qkv` [batch, length, 3 · width]."""
    if runtime.has_float32_cpu_kernels(qkv):
        from . import cpu

        if cpu.has_attention(qkv.shape[2] // 3 // heads):
            return cpu.attention(*qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
    query, key, value = qkv.chunk(3, -1)
    return reference.attend(query, key, value, heads)
