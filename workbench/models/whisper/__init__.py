"""Accelerates one `whisper.Whisper`: its encoder, its decoding and its word times. Other models are not touched."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...kernels._common.validation import Config
from ...patch import Patch
from .._common.class_swap import move, stand_in, stock_class
from .._common.engine_cache import kept, release
from .word_timestamps import on_our_kernels, seeing


def _model_class(current: type, stock: Any, hints: Mapping[str, Config], graphs: bool) -> type:
    from . import fast_path

    task_over = functools.cache(functools.partial(fast_path.task_class, hints=hints["linear"]))

    def on_our_loop(decode: Any) -> Callable[..., Any]:
        task = task_over(fast_path.decoding.DecodingTask)
        return torch.no_grad()(seeing(getattr(decode, "__wrapped__", decode), DecodingTask=task)) if graphs else decode

    def method(name: str, change: Callable[[Any], Any]) -> Callable[..., Any]:
        @functools.wraps(getattr(stock, name))
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            function = getattr(stock, name)
            try:  # on every call, so that later changes to Whisper's modules are followed
                function = function if Fast._undone else change(function)
            except LookupError as reason:
                runtime.say_once(f"{name} uses Whisper's own kernels: {reason}")
            # Our cache serves one call at a time, and so do the hooks that Whisper installs.
            with kept(self).lock:
                return function(self, *args, **kwargs)

        return call

    class Fast(stock):
        transcribe = method("transcribe", functools.partial(on_our_kernels, hints=hints))
        decode = method("decode", on_our_loop)
        detect_language = method("detect_language", lambda function: function)

    return stand_in(Fast, current)


def _encoder_class(current: type, stock: Any, free: Callable[[], None]) -> type:
    from . import fast_path

    class Fast(stock):
        def forward(self, x: Tensor) -> Tensor:
            y = None if torch.compiler.is_compiling() or Fast._undone else fast_path.encode(self, x)
            return super().forward(x) if y is None else y

        def _apply(self, *args: Any, **kwargs: Any) -> Any:
            """Moving a model off a card should free the card."""
            before = self.positional_embedding.device
            super()._apply(*args, **kwargs)
            if self.positional_embedding.device != before:
                free()
            return self

    return stand_in(Fast, current)


@contextlib.contextmanager
def fast_decoding(model: Any) -> Iterator[Callable[[Tensor, Any], list[Any]]]:
    """Lends our loop to a model, which stays as it is: a function from a batch and options to Whisper's results."""
    from . import fast_path

    task = fast_path.task_class(fast_path.decoding.DecodingTask, {})
    with contextlib.ExitStack() as after:

        def decode(features: Tensor, options: Any) -> list[Any]:
            after.callback(release, model)  # the cache of a large batch is far more than `accelerate` would keep
            return task(model, options).run(features)

        yield decode


def _release(modules: "weakref.WeakSet[nn.Module]") -> None:
    release(*modules)


def speed_up_whispers(model: nn.Module, hints: Mapping[str, Config], graphs: bool, patch: Patch) -> None:
    openai: Any = sys.modules.get("whisper.model")  # a model of it has imported it
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "WhisperForConditionalGeneration":
            patch.skipped[name] = "it is transformers' Whisper; load the same files with wb.load_whisper"
        elif openai and isinstance(module, openai.Whisper):
            stock: Any = stock_class(module)
            try:
                on_our_kernels(vars(module).get("transcribe", stock.transcribe), hints)
            except LookupError as change:
                patch.skipped[name] = str(change)
                continue
            free = functools.partial(_release, weakref.WeakSet([module, encoder := module.encoder]))
            patch._way_back.callback(free)
            move(module, _model_class(type(module), stock, hints, graphs), name, patch)
            inner = f"{name}.encoder".lstrip(".")
            if graphs and stock_class(encoder) is openai.AudioEncoder:
                move(encoder, _encoder_class(type(encoder), openai.AudioEncoder, free), inner, patch)
            elif graphs:
                patch.skipped[inner] = f"it is a {type(encoder).__name__}, and not Whisper's own"
