"""Accelerates the encoder, the decoding loop and the word timestamps of one `whisper.Whisper`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from whisper import decoding
from whisper.model import AudioEncoder, MultiHeadAttention

from ... import runtime
from ...kernels._common.torch_internals import FORWARD_HOOKS
from ...kernels._common.validation import Config
from ...patch import Patch
from ...runtime import Unsupported
from .._common.class_swap import make_swappable, original_class, swap_class
from .._common.engine_cache import engine_cache
from . import fast_path
from .openai_decoding import FALLBACK, check_loop_is_stock, check_sdpa_is_on, task_class
from .openai_layers import decoder_layers, encoder_layers
from .word_timestamps import with_fast_word_timestamps, with_globals


def _clean_up(model: Any, first_hook: int, use_sdpa: bool) -> None:
    """Remove the hooks that Whisper's own code leaves behind when it is interrupted. They would break every later call.

    Its word timing also turns `use_sdpa` off for as long as it has hooks.
    """
    for module in model.decoder.modules():
        hooks = vars(module)[FORWARD_HOOKS]
        for key, hook in list(hooks.items()):
            source = getattr(hook, "__module__", None)
            if key >= first_hook and source in ("whisper.model", "whisper.timing"):
                del hooks[key]
                if source == "whisper.timing" and use_sdpa:
                    MultiHeadAttention.use_sdpa = True


def _model_class(current: type, original: Any, configs: Mapping[str, Config], status: fast_path.Status | None) -> type:
    """`status` is the decoder's, or None if that is left alone."""
    fast_task = functools.cache(functools.partial(task_class, config=configs["linear"], status=status))

    def with_fast_loop(decode: Any) -> Callable[..., Any]:
        if not status:
            return decode
        task = fast_task(decoding.DecodingTask)
        return torch.no_grad()(with_globals(getattr(decode, "__wrapped__", decode), DecodingTask=task))

    def method(name: str, transform: Callable[[Any], Any]) -> Callable[..., Any]:
        @functools.wraps(getattr(original, name))
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            function = getattr(original, name)
            try:  # on every call, so that later monkeypatches of Whisper's modules take effect
                function = function if Fast._undone else transform(function)
            except Unsupported as reason:
                runtime.warn_fallback(f"{name} uses Whisper's own kernels", reason)
                if status and name == "decode":
                    status.decline(reason)
            with engine_cache(self).lock:  # neither our KV cache nor Whisper's hooks can serve two calls at once
                first_hook, use_sdpa = RemovableHandle.next_id, MultiHeadAttention.use_sdpa
                try:
                    return function(self, *args, **kwargs)
                except BaseException:
                    _clean_up(self, first_hook, use_sdpa)
                    raise

        return call

    class Fast(original):
        transcribe = method(
            "transcribe",
            lambda own: functools.partial(fast_path.encoding_once, with_fast_word_timestamps(own, configs)),
        )
        decode = method("decode", with_fast_loop)
        detect_language = method("detect_language", lambda function: function)

    return make_swappable(Fast, current)


def encode(encoder: Any, x: Tensor) -> Tensor:
    if (features := fast_path.already_encoded(encoder, x)) is not None:
        return features
    check_sdpa_is_on(fast_path.Expected)  # the decoding loop gives that warning
    return fast_path.encode(encoder, encoder_layers, x)


def accelerate(model: Any, name: str, configs: Mapping[str, Config], graphs: bool, patch: Patch) -> None:
    original: Any = original_class(model)
    try:
        with_fast_word_timestamps(vars(model).get("transcribe", original.transcribe), configs)
    except Unsupported as reason:
        patch.skipped[name] = str(reason)
        return
    status = fast_path.Status(patch, name, "decoder", FALLBACK) if graphs else None
    swap_class(model, _model_class(type(model), original, configs, status), name, patch)
    if status:
        status.predict(model.decoder, lambda: check_loop_is_stock(model), lambda: decoder_layers(model.decoder))
        fast_path.accelerate_encoder(model, name, "encoder", AudioEncoder, encoder_layers, encode, patch)
