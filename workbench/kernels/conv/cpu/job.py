"""The record that describes a convolution to a kernel. `numba_launch.run_job` runs it."""

import numpy as np
from torch import Tensor

from ..._common.numba_launch import JOB_FIELDS, as_integer
from ..op import MAX_RESIDUALS, Epilogue
from ..reference import ACTIVATIONS

_OPERANDS = (
    *("x", "y", "kept", "first", "second"),  # addresses of signals, or 0 if absent. The last two are the residuals
    *("bias", "scale", "shift", "alpha", "gain", "gate"),  # addresses of `Epilogue.vectors`, or 0
    "per_clip",  # has a bit for each vector, which is set if each clip has its own
    *("x_length", "y_length"),  # the values in one clip
    *("channels", "activation"),
)
_SIZES = (
    *("w", "taps", "dilation", "phases"),  # the weight's address, and sizes as in `PackedWeight`
    *("advance", "left", "crop"),  # in values: the step from row to row in x, its padding, and the outputs to drop
    "tile",  # the rows of the product that are computed together
    "span",  # the tiles in a task of the depthwise kernel. The other fields are for `gemm.py`
    *("in_channels", "rows", "columns"),
    *("depth", "width", "at_once", "block_k"),  # a panel's sizes, the panels in a task, and the words in a block
    *("paired", "winograd", "by_columns"),  # flags
)
# All the kernels share one type. Numba names machine code by a record type's serial number, which differs from process
# to process, so with two types the code that it has cached for one could be called for the other.
_TYPE = np.dtype([*((name, "=i8") for name in (*JOB_FIELDS, *_OPERANDS, *_SIZES)), ("factor", "=f4"), ("slope", "=f4")])


def job_of(**fields: int) -> np.ndarray:
    """Return a job for another kernel than a convolution, which gives some of the fields a meaning of its own."""
    return np.array([tuple([fields.get(name, 0) for name in _TYPE.names or ()])], _TYPE)


def make_job(x: Tensor, epilogue: Epilogue, y: Tensor, kept: Tensor, **sizes: int) -> np.ndarray:
    """Return a job in an array of one. The caller keeps the tensors alive."""
    (batch, channels, length), vectors = y.shape, epilogue.vectors
    residuals = (*epilogue.residuals, *[None] * MAX_RESIDUALS)[:MAX_RESIDUALS]
    addresses = map(as_integer, (x, y, kept if epilogue.keep_input else None, *residuals, *vectors))
    per_clip = sum(1 << i for i, v in enumerate(vectors) if v is not None and len(v) > 1) if batch > 1 else 0
    numbers = per_clip, x.numel() // batch, channels * length, channels, ACTIVATIONS.index(epilogue.activation)
    integers = *[0] * len(JOB_FIELDS), *addresses, *numbers, *[sizes.get(name, 0) for name in _SIZES]
    return np.array([(*integers, epilogue.factor, epilogue.slope)], _TYPE)
