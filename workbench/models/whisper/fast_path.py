"""Decides on each call whether our encoder and our decoding loop can replace Whisper's."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import whisper.model
from torch import Tensor, nn
from whisper import decoding

from ... import runtime
from ...kernels._common import torch_internals
from ...kernels._common.torch_modes import is_recorded, why_no_custom_kernel
from ...kernels._common.validation import Config
from ...runtime import Unsupported
from .._common.engine_cache import engine_cache
from . import search
from .decoder import Decoder
from .encoder import Encoder
from .weights import check_not_monkeypatched

_BYPASSED_METHODS = {
    "DecodingTask": ["__init__", "_main_loop"],
    "PyTorchInference": ["logits", "rearrange_kv_cache"],
    **{name: ["update"] for name in ("GreedyDecoder", "BeamSearchDecoder")},
    **{name: ["apply"] for name in ("SuppressBlank", "SuppressTokens", "ApplyTimestampRules")},
}


def _check_input(x: Tensor) -> None:
    if reason := why_no_custom_kernel(x):
        raise Unsupported(f"it is under {reason}")
    if x.device.type not in ("cpu", "cuda") or x.dtype not in runtime.KERNEL_TYPES:
        raise Unsupported(f"there is no fast path for {x.dtype} on {x.device.type}")
    if torch.is_autocast_enabled(x.device.type):
        raise Unsupported("autocast is on")
    if not whisper.model.MultiHeadAttention.use_sdpa:
        raise Unsupported("Whisper's use_sdpa is off")


def _run_engine(
    owner: nn.Module, module: nn.Module, engine_class: Any, x: Tensor, call: Callable[[Any], Any], speculate: bool
) -> Any:
    """Inference mode is turned off, because buffers allocated in it could not be written outside it."""
    torch_internals.check_no_global_hooks()
    cache, device = engine_cache(owner), torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext()
    with cache.lock, device, torch.inference_mode(False), torch.no_grad():
        key, build = (x.device, x.dtype), lambda: engine_class(module, x)
        return cache.run(module, key, build, call, speculate=lambda engine: (lambda: None) if speculate else None)


def encode(module: Any, mel: Tensor) -> Tensor:
    """Declines without a warning on a CPU, where there is nothing to gain, and in training and other special modes."""
    if not isinstance(mel, Tensor) or not mel.is_cuda or mel.ndim != 3 or is_recorded([mel]):
        raise Unsupported
    try:
        _check_input(mel)
    except Unsupported:
        raise Unsupported from None  # the decoding loop gives that warning
    if torch.cuda.is_current_stream_capturing() or torch_internals.is_replica(module):
        raise Unsupported
    if torch.is_grad_enabled() and is_recorded(list(module.parameters())):
        raise Unsupported
    return _run_engine(module, module, Encoder, mel, lambda encoder: encoder(module, mel), speculate=True)


class _FastLoop:
    """A mixin for Whisper's DecodingTask that replaces only the token loop."""

    config: Config

    def run(self: Any, mel: Tensor) -> list[Any]:
        # Whisper cannot combine a batch with beam_size or best_of, and our beam search handles one clip.
        if len(mel) > 1 and (self.n_group > 1 or self.options.beam_size):
            return [result for clip in mel for result in self.run(clip[None])]
        return super().run(mel)  # type: ignore[misc]

    def _main_loop(self: Any, features: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, list[float]]:
        def call(decoder: Decoder) -> Any:
            if self.sample_len < 1 or not tokens.numel() or max(tokens.shape[1], self.n_ctx) > len(decoder.positions):
                raise Unsupported("the prompt is empty or exceeds the context, or sample_len is under 1")
            return search.main_loop(decoder, self, features, tokens, self.config)

        try:
            check_not_monkeypatched(decoding, _BYPASSED_METHODS)
            _check_input(features)
            if getattr(self.model.install_kv_cache_hooks, "__globals__", None) is not vars(whisper.model):
                raise Unsupported("something has replaced install_kv_cache_hooks")
            return _run_engine(self.model, self.model.decoder, Decoder, features, call, speculate=False)
        except Unsupported as reason:
            runtime.warn_fallback("Whisper's own decoding loop runs", reason)
        return super()._main_loop(features, tokens)  # type: ignore[misc]


def task_class(current: type, config: Config) -> type:
    return type(current.__name__, (_FastLoop, current), {"config": config})
