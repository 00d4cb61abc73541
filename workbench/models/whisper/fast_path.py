"""Decides, on each call, between a fast path and Whisper's own, and keeps what the fast paths build."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from whisper import decoding
from whisper import model as stock

from ... import runtime
from ...kernels._common.torch_modes import needs_plain_operators, watched
from ...kernels._common.validation import Config
from .._common.engine_cache import Kept, kept, release
from . import decoder, encoder, search
from .weights import NotStock, check_methods, edited, signature, survey

_BYPASSED = {
    "DecodingTask": ["__init__", "_main_loop"],
    "PyTorchInference": ["logits", "rearrange_kv_cache"],
    **{name: ["update"] for name in ("GreedyDecoder", "BeamSearchDecoder")},
    **{name: ["apply"] for name in ("SuppressBlank", "SuppressTokens", "ApplyTimestampRules")},
}


def _why_stock(x: Tensor) -> str | None:
    if reason := needs_plain_operators(x):
        return f"it is under {reason}"
    if x.device.type not in ("cpu", "cuda") or x.dtype not in runtime.KERNEL_TYPES:
        return f"there is no fast path for {x.dtype} on {x.device.type}"
    if torch.is_autocast_enabled(x.device.type):
        return "autocast is on"
    return None if stock.MultiHeadAttention.use_sdpa else "Whisper's use_sdpa is off"


@contextlib.contextmanager
def _working(module: nn.Module, x: Tensor) -> Iterator[Kept]:
    """Buffers that were made in inference mode could not be written outside it."""
    card = torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext()
    with kept(module).lock, card, torch.inference_mode(False), torch.no_grad():
        yield kept(module)


def encode(module: Any, mel: Tensor) -> Tensor | None:
    """None leaves it to the module. That is so on a CPU, which has nothing to gain, and for training and compilers."""
    if not isinstance(mel, Tensor) or not mel.is_cuda or mel.ndim != 3 or watched([mel]) or _why_stock(mel):
        return None
    if torch.cuda.is_current_stream_capturing() or getattr(module, "_is_replica", False):
        return None
    if torch.is_grad_enabled() and watched(list(module.parameters())):
        return None
    try:
        with _working(module, mel) as held:
            # The survey takes a fifth as long as the GPU does, so the GPU starts first. Its result counts only if
            # the survey then finds nothing changed.
            ready = held.engine is not None and held.engine.weights.serve(mel)
            early = held.engine(module, mel) if ready else None
            wanted = signature(*survey(module, encoder.PARTS), mel)
            if ready and wanted == held.signature:
                return early
            return held.current(wanted, lambda: encoder.Encoder(module, mel))(module, mel)
    except NotStock as reason:
        release(module)
        runtime.say_once(f"Whisper's own encoder runs: {reason}")
        return None


class _Loop:
    """Goes before Whisper's DecodingTask, or whichever class stands in its place, and changes only the loop."""

    hints: Config

    def run(self: Any, mel: Tensor) -> list[Any]:
        # Whisper cannot combine a batch with a group, and our beams serve one clip.
        if len(mel) > 1 and (self.n_group > 1 or self.options.beam_size):
            return [result for clip in mel for result in self.run(clip[None])]
        return super().run(mel)  # type: ignore[misc]

    def _main_loop(self: Any, features: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, list[float]]:
        module = self.model.decoder
        try:
            check_methods(decoding, _BYPASSED)
            if reason := _why_stock(features):
                raise NotStock(reason)
            if getattr(self.model.install_kv_cache_hooks, "__globals__", None) is not vars(stock):
                raise NotStock("something has replaced install_kv_cache_hooks")
            if type(module) is not stock.TextDecoder or edited(vars(module)):
                raise NotStock("the decoder is hooked, edited or wrapped")
            room = len(module.positional_embedding)
            if self.sample_len < 1 or not tokens.numel() or max(tokens.shape[1], self.n_ctx) > room:
                raise NotStock("there is no room for a token")
            with _working(self.model, features) as held:
                structure, parameters = survey(module, decoder.PARTS)
                wanted = signature(structure, [*parameters, module.positional_embedding], features)
                engine = held.current(wanted, lambda: decoder.Decoder(module, features))
                return search.main_loop(engine, self, features, tokens, self.hints)
        except NotStock as reason:
            release(self.model)
            runtime.say_once(f"Whisper's own decoding loop runs: {reason}")
        return super()._main_loop(features, tokens)  # type: ignore[misc]


def task_class(current: type, hints: Config) -> type:
    return type(current.__name__, (_Loop, current), {"hints": hints})
