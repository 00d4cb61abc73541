"""Makes one Whisper's `transcribe(word_timestamps=True)` use our median filter and DTW.

Whisper looks both up as module globals, so monkeypatching them would affect every model and thread. Instead, this model
runs copies of Whisper's own functions whose globals are replaced.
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
from ...reasons import decline


def with_globals(function: Any, **replacements: object) -> Callable[..., Any]:
    """Return a copy of `function` that sees `replacements` in place of those globals."""
    if not replacements.keys() <= set(getattr(getattr(function, "__code__", None), "co_names", ())):
        callees = " and ".join(replacements)
        raise decline("monkeypatched", f"the function of Whisper's that calls {callees}")
    names = function.__globals__ | replacements
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def with_fast_word_timestamps(transcribe: Any, config: Mapping[str, Config]) -> Callable[..., Any]:
    """Return a copy of Whisper's `transcribe` whose word timestamps use our median filter and DTW."""
    from whisper import timing

    def path(cost: Tensor) -> np.ndarray:
        try:
            if cost.numel():
                return dtw([cost], config=config["dtw"])[0].cpu().numpy()
        except ValueError:  # Whisper's attention is NaN on a final window of one frame, and its own DTW tolerates that
            runtime.warn_once("Whisper's own DTW is used where its attention gives NaN, as it does on a single frame")
        return timing.dtw(cost)

    median = functools.partial(median_filter, config=config["median_filter"])
    find = with_globals(timing.find_alignment, median_filter=median, dtw=path)
    add = getattr(transcribe, "__globals__", {}).get("add_word_timestamps")
    return with_globals(transcribe, add_word_timestamps=with_globals(add, find_alignment=find))
