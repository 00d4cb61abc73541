"""Whisper models for the benchmarks: in openai-whisper, transformers and faster-whisper. All are imported lazily."""

import importlib
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..graph.generators import PrivateDraws

SIZES = {  # mel bands, width, heads, encoder layers, decoder layers, tokens
    "large-v3": (128, 1280, 20, 32, 32, 51866),
    "turbo": (128, 1280, 20, 32, 4, 51866),
    "base": (80, 512, 8, 6, 6, 51865),
    "tiny": (80, 384, 6, 4, 4, 51865),
    "quick": (80, 64, 1, 1, 2, 51865),
}
EOT = 50257
_TINY = "openai/whisper-tiny"


def random_whisper(size: str, device: torch.device) -> tuple[Any, Tensor]:
    """Return an openai-whisper model with random float32 weights, and a random spectrogram [1, bands, 3000]."""
    import whisper

    bands, width, heads, encoder, decoder, tokens = SIZES[size]
    with PrivateDraws(), device:
        sizes = bands, 1500, width, heads, encoder, tokens, 448, width, heads, decoder
        model = whisper.Whisper(whisper.ModelDimensions(*sizes)).to(device).requires_grad_(False)
        model.decoder.token_embedding.weight.normal_(0, 0.05)
        model.decoder.positional_embedding.normal_(0, 0.05)
        return model, torch.randn(1, bands, 3000)


def pretrained(size: str) -> Any:
    return importlib.import_module("transformers").WhisperForConditionalGeneration.from_pretrained(
        f"openai/whisper-{size}"
    )


def with_random_weights(size: str, device: torch.device, **changes: int) -> Any:
    """Return transformers' Whisper of that size, with random float32 weights. `changes` override its config."""
    transformers, (bands, width, heads, *layers, tokens) = importlib.import_module("transformers"), SIZES[size]
    sizes = {"vocab_size": tokens, "num_mel_bins": bands, "d_model": width}
    for part, count in zip(("encoder", "decoder"), layers, strict=True):
        sizes |= {f"{part}_layers": count, f"{part}_attention_heads": heads, f"{part}_ffn_dim": 4 * width}
    with PrivateDraws(), device:
        model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes | changes))
    return model.eval().requires_grad_(False)


@torch.no_grad()
def tiny_at_the_cost_of(size: str, device: torch.device) -> Any:
    """Return a model with the dimensions of `size` that computes nearly what whisper-tiny does, so it can transcribe.

    Its residual stream holds copies of tiny's stream, padded with zeros. The heads, neurons and layers that tiny lacks
    have random weights, and write almost nothing to that stream.
    """
    tiny = pretrained("tiny")
    model = with_random_weights(size, device, vocab_size=tiny.config.vocab_size, num_mel_bins=tiny.config.num_mel_bins)
    model.generation_config, known = tiny.generation_config, tiny.to(device).state_dict()
    copies, width = model.config.d_model // tiny.config.d_model, model.config.d_model

    def widen(tensor: Tensor, axis: int) -> Tensor:
        repeated = torch.cat([tensor.movedim(axis, -1)] * copies, -1)
        return torch.nn.functional.pad(repeated, (0, width - repeated.shape[-1])).movedim(-1, axis)

    for name, parameter in model.named_parameters():
        if writes := any(part in name for part in ("out_proj", "fc2", "conv2")):
            parameter.normal_(0, 1e-5)
        if (small := known.get(name)) is None:
            continue
        if "norm" in name:  # make up for the zeros lowering the variance, and the logits summing over the copies
            gain = (copies * len(small) / width) ** 0.5 if name.endswith("weight") else 1
            small = widen(small * gain / (copies if name.startswith("model.decoder.layer_norm") else 1), 0)
        elif writes or "embed" in name:
            small = widen(small, 0 if writes else 1)
        elif small.ndim == 2:
            small = widen(small / copies, 1)
        parameter[tuple(map(slice, small.shape))] = small
    return model


def in_faster_whisper(model: Any, device: torch.device, types: list[str]) -> dict[str, Any]:
    """Return a `WhisperModel` with these weights for each compute type. Raises ImportError if it is not installed."""
    peer, converters = map(importlib.import_module, ("faster_whisper", "ctranslate2.converters"))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        importlib.import_module("transformers").AutoTokenizer.from_pretrained(_TINY).save_pretrained(folder)
        converted = converters.TransformersConverter(folder, copy_files=["tokenizer.json"]).convert(
            f"{folder}/converted"
        )
        options = {"device": device.type, "device_index": device.index or 0, "cpu_threads": torch.get_num_threads()}
        return {name: peer.WhisperModel(converted, compute_type=name, **options) for name in types}


def compiled_whisper(size: str, mel: Tensor, tokens: int) -> Callable[[], object]:
    """Return a call of transformers' Whisper in float16, compiled over a static cache. It has no logit filters."""
    transformers = importlib.import_module("transformers")
    model = with_random_weights(size, mel.device).half()
    settings = transformers.GenerationConfig(
        max_new_tokens=tokens, cache_implementation="static", decoder_start_token_id=50258
    )
    model.generation_config, features = settings, mel.half()

    def generate() -> object:
        found = transformers.GenerationMixin.generate(model, input_features=features, generation_config=settings)
        if found.shape[1] != tokens + 1:
            raise RuntimeError(f"it made {found.shape[1] - 1} tokens, and not {tokens}")
        return found.tolist()

    return generate
