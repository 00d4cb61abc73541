"""Decode attention over a KV cache. The functions are private, take contiguous tensors, and check nothing.

Pass `use_pdl` only if no running kernel writes any argument but the query: the others are loaded before it ends.
"""

from typing import Any

from torch import Tensor

from ... import runtime
from .. import load_backend
from . import reference


def _run(name: str, backend: str | None, use_pdl: bool, *arguments: Any) -> Tensor:
    """Each back end has a function called `name`. Triton's returns its output and its launches."""

    def run(chosen: str) -> Tensor:
        if chosen == "torch":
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
