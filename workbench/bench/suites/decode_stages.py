"""Whisper's decoding at each step on the way from stock to ours, for the waterfall."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from whisper import decoding

from ...models.whisper import search
from ...models.whisper.decoder import Decoder, Rows


def stages(model: Any, fast: Any, mel: Tensor, options: decoding.DecodingOptions) -> dict[str, Callable[[], Any]]:
    """Each has one more change than the last. `fast` is the model accelerated, and lends its encoder."""
    half = copy.deepcopy(model)
    for layer in half.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Embedding):
            layer.half()
    plain = Decoder(model.decoder, mel.half(), backend="torch")
    plain.weights.refresh()
    rows = Rows(plain, 1, 1500, 1, {})

    class Graphed(decoding.Inference):
        def logits(self, tokens: Tensor, features: Tensor) -> Tensor:
            if tokens.shape[1] == task.sample_begin:
                return rows.start(features, tokens, range(tokens.shape[1])).transpose(0, 1).float()
            rows.token.copy_(tokens[:, -1])
            rows.position.add_(1)
            return rows.replayed_step()[:, None].float()

    class OnTheDevice(decoding.DecodingTask):
        def _main_loop(self, features: Tensor, tokens: Tensor) -> Any:
            return search.main_loop(plain, self, features, tokens, {})

    task = decoding.DecodingTask(fast, options)
    task.inference = Graphed()
    return {
        "cast once": lambda: half.decode(mel, options),
        "CUDA graph": lambda: task.run(mel),
        "rules on GPU": lambda: OnTheDevice(fast, options).run(mel),
    }
