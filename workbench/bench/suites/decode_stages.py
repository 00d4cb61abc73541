"""Whisper's decoding after each optimisation in turn, for the waterfall plot."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from whisper import decoding

from ...models.whisper import openai_decoding
from ...models.whisper.decoder import DecodeBatch, Decoder
from ...models.whisper.openai_layers import decoder_layers


def stages(model: Any, fast: Any, mel: Tensor, options: decoding.DecodingOptions) -> dict[str, Callable[[], Any]]:
    """Each stage adds one optimisation to the previous one. `fast`, the accelerated model, supplies the encoder."""
    half = copy.deepcopy(model)
    for layer in half.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Embedding):
            layer.half()
    plain = Decoder(decoder_layers(model.decoder), mel.half(), backend="torch")
    plain.weights.refresh()
    batch = DecodeBatch(plain, 1, 1500, 1, {})

    class Graphed(decoding.Inference):
        def logits(self, tokens: Tensor, features: Tensor) -> Tensor:
            if tokens.shape[1] == task.sample_begin:
                return torch.stack(batch.prefill(features, tokens)[::-1], 1).float()  # Whisper reads the first and last
            batch.token.copy_(tokens[:, -1])
            batch.position.add_(1)
            return batch.graphed_decode_one_token()[:, None].float()

    class FiltersOnDevice(decoding.DecodingTask):
        def _main_loop(self, features: Tensor, tokens: Tensor) -> Any:
            return openai_decoding.main_loop(plain, self, features, tokens, {})

    task = decoding.DecodingTask(fast, options)
    task.inference = Graphed()
    return {
        "cast once": lambda: half.decode(mel, options),
        "CUDA graph": lambda: task.run(mel),
        "rules on GPU": lambda: FiltersOnDevice(fast, options).run(mel),
    }
