"""Accelerates the encoder, the decoding loop and the word timestamps of one `whisper.Whisper`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from whisper import decoding
from whisper.model import AudioEncoder, MultiHeadAttention

from ...graph.module_state import original_class
from ...kernels._common.torch_internals import FORWARD_HOOKS
from ...kernels._common.validation import Config
from ...patch import Patch
from ...reasons import Declined, warn_of
from ..state import installed_state, subclass_for
from . import fast_path
from .openai_decoding import FALLBACK, check_loop_is_stock, check_sdpa_is_on, task_class
from .openai_layers import decoder_layers, encoder_layers
from .word_timestamps import with_fast_word_timestamps, with_globals


def _clean_up(model: Any, first_hook: int, use_sdpa: bool) -> None:
    """Remove the hooks that Whisper's own code leaves behind when it is interrupted. They would break every later call.

    Whisper's word timing also turns `use_sdpa` off while its hooks are installed, so turn that back on.
    """
    for module in model.decoder.modules():
        hooks = vars(module)[FORWARD_HOOKS]
        for key, hook in list(hooks.items()):
            source = getattr(hook, "__module__", None)
            if key >= first_hook and source in ("whisper.model", "whisper.timing"):
                del hooks[key]
                if source == "whisper.timing" and use_sdpa:
                    MultiHeadAttention.use_sdpa = True


def _fast_methods(original: Any, configs: Mapping[str, Config], graphs: bool) -> dict[str, Callable[..., Any]]:
    """Return the methods that replace those of Whisper's class. Without `graphs`, its decoding loop is left alone."""
    fast_task = functools.cache(functools.partial(task_class, config=configs["linear"], reports=True))

    def with_fast_loop(decode: Any) -> Callable[..., Any]:
        if not graphs:
            return decode
        task = fast_task(decoding.DecodingTask)
        return torch.no_grad()(with_globals(getattr(decode, "__wrapped__", decode), DecodingTask=task))

    def with_fast_words(transcribe: Any) -> Callable[..., Any]:
        return functools.partial(fast_path.encoding_once, with_fast_word_timestamps(transcribe, configs))

    def method(name: str, transform: Callable[[Any], Any]) -> Callable[..., Any]:
        @functools.wraps(getattr(original, name))
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            function, state = getattr(original, name), installed_state(self)
            if state is None:  # the method was looked up before an undo
                return function(self, *args, **kwargs)
            try:  # on every call, so that later monkeypatches of Whisper's modules take effect
                function = transform(function)
            except Declined as declined:
                warn_of(declined.reason, f"{name} uses Whisper's own kernels")
                if name == "decode":
                    state.report(declined.reason)
            with state.lock:  # neither our KV cache nor Whisper's hooks can serve two calls at once
                first_hook, use_sdpa = RemovableHandle.next_id, MultiHeadAttention.use_sdpa
                try:
                    return function(self, *args, **kwargs)
                except BaseException:
                    _clean_up(self, first_hook, use_sdpa)
                    raise

        return call

    transforms = {"transcribe": with_fast_words, "decode": with_fast_loop, "detect_language": lambda own: own}
    return {name: method(name, transform) for name, transform in transforms.items()}


def encode(encoder: Any, x: Tensor) -> Tensor:
    if (features := fast_path.already_encoded(encoder, x)) is not None:
        return features
    check_sdpa_is_on(warns=False)  # the decoding loop gives that warning
    return fast_path.encode(encoder, encoder_layers, x)


def accelerate(model: Any, name: str, configs: Mapping[str, Config], graphs: bool, patch: Patch) -> None:
    original: Any = original_class(model)
    try:
        with_fast_word_timestamps(vars(model).get("transcribe", original.transcribe), configs)
    except Declined as declined:
        patch.skipped[name] = declined.reason.message
        return
    state = fast_path.WhisperState(model, name, patch, f"{name}.decoder", FALLBACK)
    state.install(subclass_for(model, _fast_methods(original, configs, graphs)))
    if graphs:
        state.predict(model.decoder, lambda: check_loop_is_stock(model), lambda: decoder_layers(model.decoder))
        fast_path.accelerate_encoder(model, name, "encoder", AudioEncoder, encoder_layers, encode, patch)
