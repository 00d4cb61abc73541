"""The two attentions of a decode step, for contiguous tensors. They are private, so nothing is checked.

`settled` promises that no kernel in flight writes any argument but the first.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import runtime
from .. import kernels
from . import reference


def _run(plan: str, specified: Callable[..., Tensor], backend: str | None, settled: bool, *arguments: Any) -> Tensor:
    def run(chosen: str) -> Tensor:
        if chosen == "torch":
            return specified(*arguments)
        y, launches = getattr(kernels(__name__, chosen), plan)(*arguments, settled)
        for launch in launches:
            launch.run()
        return y

    x, keys, _, heads = arguments[:4]
    fits = x.is_cuda and (keys.shape[-1] // heads).bit_count() == 1  # Triton's tiles are powers of two
    return runtime.on_backend(backend, x.device, x.dtype, run) if backend or fits else run("torch")


def to_past(
    new: Tensor, keys: Tensor, values: Tensor, heads: int, position: Tensor, origin: Tensor | None,
    backend: str | None = None, settled: bool = False,
) -> Tensor:  # fmt: skip
    return _run("plan_past", reference.to_past, backend, settled, new, keys, values, heads, position, origin)


def to_audio(
    query: Tensor, keys: Tensor, values: Tensor, heads: int, backend: str | None = None, settled: bool = False
) -> Tensor:
    return _run("plan_audio", reference.to_audio, backend, settled, query, keys, values, heads)
