"""Whisper's attention. The functions are private, take contiguous tensors, and check nothing.

Pass `use_pdl` only if no running kernel writes any argument but the query: the others are loaded before it ends.
"""

from typing import Any

import torch
from torch import Tensor

from ... import runtime
from .. import load_backend
from . import reference


def _run(name: str, backend: str | None, use_pdl: bool, *arguments: Any) -> Tensor:
    """Each back end has a function called `name`. Triton's returns its output and its launches."""

    def run(chosen: str) -> Tensor:
        if chosen == "torch" or (chosen == "numba" and x.dtype != torch.float32):
            return getattr(reference, name)(*arguments)
        if chosen == "numba":
            return getattr(load_backend(__name__, chosen), name)(*arguments)
        y, launches = getattr(load_backend(__name__, chosen), name)(*arguments, use_pdl)
        for launch in launches:
            launch.run()
        return y

    x, keys, _, heads = arguments[:4]
    fits = x.is_cpu or (keys.shape[-1] // heads) in (16, 32, 64, 128)  # the head sizes of Triton's kernels
    return runtime.run_on_backend(backend, x.device, x.dtype, run) if backend or fits else run("torch")


def self_attention_decode(
    qkv: Tensor, keys: Tensor, values: Tensor, heads: int, position: Tensor, cache_indirection: Tensor | None,
    backend: str | None = None, use_pdl: bool = False,
) -> Tensor:  # fmt: skip
    return _run("self_attention_decode", backend, use_pdl, qkv, keys, values, heads, position, cache_indirection)


def cross_attention_decode(
    query: Tensor, keys: Tensor, values: Tensor, heads: int, backend: str | None = None, use_pdl: bool = False,
    active: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return _run("cross_attention_decode", backend, use_pdl, query, keys, values, heads, active)


def encoder_attention(qkv: Tensor, heads: int) -> Tensor:
    """Self-attention with no mask, from [batch, length, 3 · width]."""
    if runtime.has_float32_cpu_kernels(qkv):
        from . import cpu_encoder

        if cpu_encoder.fits(qkv.shape[2] // 3 // heads):
            return cpu_encoder.self_attention(qkv, heads)
    query, key, value = qkv.chunk(3, -1)
    return reference.attend(query, key, value, heads)
