"""Accelerates the encoder, the decoding loop and the word timestamps of one `whisper.Whisper`."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...kernels._common.torch_internals import call_after_move
from ...kernels._common.validation import Config
from ...patch import Patch
from ...runtime import Unsupported
from .._common.class_swap import make_swappable, original_class, swap_class
from .._common.engine_cache import engine_cache
from .word_timestamps import with_fast_word_timestamps, with_globals


def _model_class(current: type, original: Any, configs: Mapping[str, Config], graphs: bool) -> type:
    from . import fast_path  # it imports whisper, which a vocoder does not need

    task_class = functools.cache(functools.partial(fast_path.task_class, config=configs["linear"]))

    def with_fast_loop(decode: Any) -> Callable[..., Any]:
        if not graphs:
            return decode
        task = task_class(fast_path.decoding.DecodingTask)
        return torch.no_grad()(with_globals(getattr(decode, "__wrapped__", decode), DecodingTask=task))

    def method(name: str, transform: Callable[[Any], Any]) -> Callable[..., Any]:
        @functools.wraps(getattr(original, name))
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            function = getattr(original, name)
            try:  # on every call, so that later monkeypatches of Whisper's modules take effect
                function = function if Fast._undone else transform(function)
            except Unsupported as reason:
                runtime.warn_fallback(f"{name} uses Whisper's own kernels", reason)
            with engine_cache(self).lock:  # neither our KV cache nor Whisper's hooks can serve two calls at once
                return function(self, *args, **kwargs)

        return call

    class Fast(original):
        transcribe = method("transcribe", functools.partial(with_fast_word_timestamps, config=configs))
        decode = method("decode", with_fast_loop)
        detect_language = method("detect_language", lambda function: function)

    return make_swappable(Fast, current)


def _encoder_class(current: type, original: Any, cache_owners: "weakref.WeakSet[nn.Module]") -> type:
    from . import fast_path

    class Fast(original):
        def forward(self, x: Tensor) -> Tensor:
            if not torch.compiler.is_compiling() and not Fast._undone:
                try:
                    return fast_path.encode(self, x)
                except Unsupported as reason:
                    runtime.warn_fallback("Whisper's own encoder runs", reason)
            return super().forward(x)

    def free_if_moved(encoder: Any) -> None:
        """Moving a model off a GPU should free that GPU's memory at once."""
        for cache in map(engine_cache, cache_owners):
            if any(device != encoder.positional_embedding.device for device, _ in cache.entries):
                cache.clear()

    call_after_move(Fast, free_if_moved)
    return make_swappable(Fast, current)


@contextlib.contextmanager
def fast_decoding(model: Any) -> Iterator[Callable[[Tensor, Any], list[Any]]]:
    """Yields `decode(features, options)`, which runs our decoding loop without changing the model."""
    from . import fast_path

    task = fast_path.task_class(fast_path.decoding.DecodingTask, {})
    with contextlib.ExitStack() as cleanup:

        def decode(features: Tensor, options: Any) -> list[Any]:
            cleanup.callback(engine_cache(model).clear)  # the KV cache of a large batch is too big to keep
            return task(model, options).run(features)

        yield decode


def accelerate_whispers(model: nn.Module, configs: Mapping[str, Config], graphs: bool, patch: Patch) -> None:
    openai: Any = sys.modules.get("whisper.model")  # if it has not been imported, there can be no Whisper
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "WhisperForConditionalGeneration":
            patch.skipped[name] = "it is transformers' Whisper; load the same files with wb.load_whisper"
        elif openai and isinstance(module, openai.Whisper):
            original: Any = original_class(module)
            try:
                with_fast_word_timestamps(vars(module).get("transcribe", original.transcribe), configs)
            except Unsupported as reason:
                patch.skipped[name] = str(reason)
                continue
            swap_class(module, _model_class(type(module), original, configs, graphs), name, patch)
            encoder, encoder_name = module.encoder, f"{name}.encoder".lstrip(".")
            if graphs and original_class(encoder) is openai.AudioEncoder:
                fast = _encoder_class(type(encoder), openai.AudioEncoder, weakref.WeakSet([module, encoder]))
                swap_class(encoder, fast, encoder_name, patch)
            elif graphs:
                patch.skipped[encoder_name] = f"it is a {type(encoder).__name__}, and not Whisper's own"
