"""Puts our median filter and DTW under one Whisper's `transcribe(word_timestamps=True)`.

Whisper reaches both through the globals of its modules, which all models share. So this model runs copies of Whisper's
own functions that see other globals: the code stays Whisper's, and no other model or thread is touched.
"""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ... import runtime
from ...kernels._common.validation import Config
from ...kernels.dtw import dtw
from ...kernels.median import median_filter


def seeing(function: Any, **replacements: object) -> Callable[..., Any]:
    """A copy of `function` for which these globals are replaced."""
    if not replacements.keys() <= set(getattr(getattr(function, "__code__", None), "co_names", ())):
        raise LookupError(f"something has replaced the function of Whisper's that calls {' and '.join(replacements)}")
    names = function.__globals__ | replacements
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def on_our_kernels(transcribe: Any, hints: Mapping[str, Config]) -> Callable[..., Any]:
    from whisper import timing

    def path(cost: Tensor) -> np.ndarray:
        try:
            if cost.numel():
                return dtw([cost], config=hints["dtw"])[0].cpu().numpy()
        except ValueError:  # NaN, which Whisper makes of the last 20 ms of a file, and carries on with
            runtime.say_once("Whisper's own DTW is used where its attention gives NaN, as it does on a single frame")
        return timing.dtw(cost)

    median = functools.partial(median_filter, config=hints["median_filter"])
    find = seeing(timing.find_alignment, median_filter=median, dtw=path)
    add = getattr(transcribe, "__globals__", {}).get("add_word_timestamps")
    return seeing(transcribe, add_word_timestamps=seeing(add, find_alignment=find))
