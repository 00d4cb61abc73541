"""Puts our median filter and DTW under one Whisper's `transcribe(word_timestamps=True)`.

Whisper reaches both through the globals of its modules, which all models share. So this model runs copies of Whisper's
own functions that see other globals: the code stays Whisper's, and no other model or thread is touched.
"""

import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from .. import runtime
from ..kernels.dtw import dtw
from ..kernels.hints import Config
from ..kernels.median import median_filter
from ..patch import Patch
from .stand_in import move, stand_in, stock_class


def _seeing(function: Any, **replacements: object) -> Callable[..., Any]:
    """A copy of `function` for which these globals are replaced."""
    if not replacements.keys() <= set(getattr(getattr(function, "__code__", None), "co_names", ())):
        raise LookupError(f"something has replaced the function of Whisper's that calls {' and '.join(replacements)}")
    names = function.__globals__ | replacements
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _on_our_kernels(transcribe: Any, hints: Mapping[str, Config]) -> Callable[..., Any]:
    from whisper import timing

    def path(cost: Tensor) -> np.ndarray:
        try:
            if cost.numel():
                return dtw([cost], config=hints["dtw"])[0].cpu().numpy()
        except ValueError:  # NaN, which Whisper makes of the last 20 ms of a file, and carries on with
            runtime.say_once("Whisper's own DTW is used where its attention gives NaN, as it does on a single frame")
        return timing.dtw(cost)

    median = functools.partial(median_filter, config=hints["median_filter"])
    find = _seeing(timing.find_alignment, median_filter=median, dtw=path)
    add = getattr(transcribe, "__globals__", {}).get("add_word_timestamps")
    return _seeing(transcribe, add_word_timestamps=_seeing(add, find_alignment=find))


def _timed_class(current: type, stock: Any, hints: Mapping[str, Config]) -> type:
    class Timed(stock):
        @functools.wraps(stock.transcribe)
        def transcribe(self, *args: Any, **kwargs: Any) -> Any:
            function = stock.transcribe
            try:  # on every call, so that later changes to Whisper's modules are followed
                function = function if Timed._undone else _on_our_kernels(function, hints)
            except LookupError as change:
                runtime.say_once(f"transcribe uses Whisper's own kernels: {change}")
            return function(self, *args, **kwargs)

    return stand_in(Timed, current)


def speed_up_word_times(model: nn.Module, hints: Mapping[str, Config], patch: Patch) -> None:
    openai = getattr(sys.modules.get("whisper.model"), "Whisper", ())  # a model of it has imported it
    for name, module in model.named_modules():
        if type(module).__name__ == "WhisperForConditionalGeneration":
            patch.skipped[name] = "it is transformers' Whisper; load the same files with wb.load_whisper"
        elif isinstance(module, openai):
            stock: Any = stock_class(module)
            try:
                _on_our_kernels(vars(module).get("transcribe", stock.transcribe), hints)
            except LookupError as change:
                patch.skipped[name] = str(change)
            else:
                move(module, _timed_class(type(module), stock, hints), name, patch)
