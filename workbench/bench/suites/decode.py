"""`workbench bench decode`: Whisper's decoding, with random weights at the real sizes.

Whisper is imported lazily, so that the other benchmarks run without it.
"""

import copy
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from ...graph.module_state import clone_module
from ...models import accelerate
from ...models.state import state_of
from ..report import Case, WrongResult, type_name
from ..roofline import bandwidth_floor
from ..runner import Comparison, Options, Suite, first_calls, single_time
from ..timing import peak_bytes
from ..whispers import EOT, SIZES, compiled_whisper, random_whisper
from .linear import LAYERS, against_blas


def compute_dtype(device: torch.device) -> torch.dtype:
    """Return the type in which Whisper runs on this device."""
    return torch.float16 if device.type == "cuda" else torch.float32


def decoding_options(device: torch.device, tokens: int, beams: int | None = None) -> Any:
    """Return Whisper's options with EOT suppressed, so that every contender generates exactly `tokens` tokens."""
    from whisper import decoding

    choices = {"language": "en", "suppress_tokens": [-1, EOT], "fp16": device.type == "cuda"}
    return decoding.DecodingOptions(sample_len=tokens, beam_size=beams, **choices)


def decoding_error(model: Any, mel: Tensor, options: Any, result: Any) -> float:
    """Teacher-force the result through the stock model in float32, and return the error in mean log-probability."""
    from whisper import decoding

    task = decoding.DecodingTask(model, options)
    tokens = torch.tensor([[*task.initial_tokens, *result.tokens]], device=mel.device)
    logits, total, gap = model(mel, tokens), 0.0, 0.0
    for position in range(task.sample_begin, tokens.shape[1]):
        for logit_filter in task.logit_filters:
            logit_filter.apply(logits[:, position - 1], tokens[:, :position])
        logprobs = logits[0, position - 1].log_softmax(-1)
        total += (chosen := float(logprobs[tokens[0, position]]))
        gap = max(gap, 0 if options.beam_size else float(logprobs.max()) - chosen)
    error = abs(total / (len(result.tokens) + 1) - result.avg_logprob)
    if len(result.tokens) != options.sample_len or not (error < 0.01 and gap < 0.05):
        raise WrongResult(f"decoding is off by {error:.2g}, or a token is {gap:.2g} below the best; it was not timed")
    return float(f"{error:.2g}")


def _numel(module: Any, *excluding: str) -> int:
    return sum(p.numel() for name, p in module.named_parameters() if not any(part in name for part in excluding))


def _stages(model: Any, fast: Any, mel: Tensor, settings: Any) -> dict[str, Callable[[], Any]]:
    """Return a decoding function for each optimisation, added one at a time.

    `fast` supplies the accelerated encoder.
    """
    from whisper import decoding

    from ...models.whisper import openai_decoding
    from ...models.whisper.decoder import DecodeBatch, Decoder
    from ...models.whisper.openai_layers import decoder_layers

    half = copy.deepcopy(model)
    for layer in half.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Embedding):
            layer.to(compute_dtype(mel.device))
    plain = Decoder(decoder_layers(model.decoder), mel.to(compute_dtype(mel.device)), backend="torch")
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

    task = decoding.DecodingTask(fast, settings)
    task.inference = Graphed()
    return {
        "cast once": lambda: half.decode(mel, settings),
        "CUDA graph": lambda: task.run(mel),
        "rules on GPU": lambda: FiltersOnDevice(fast, settings).run(mel),
    }


def _time(comparison: Comparison, contenders: Mapping[str, Callable[[], Any]], values: int, seconds: float) -> None:
    """Time the contenders, and add the floor: the time to read `values` weights and KV cache entries."""
    dtype = compute_dtype(comparison.device)
    comparison.fields["dtype"] = type_name(dtype)
    comparison.time(contenders, seconds)
    comparison.timings["floor"] = bandwidth_floor(values * dtype.itemsize, comparison.device)


def _decoding(options: Options, size: str, tokens: int, beams: int | None, extras: Collection[str] = ()) -> Comparison:
    """Time `model.decode`. `extras` adds contenders: "stages" for each optimisation, and on a GPU "transformers"."""
    model, mel = random_whisper(size, options.device)
    settings = decoding_options(mel.device, tokens, beams)
    comparison = Comparison(f"{size}, {tokens} tokens, {f'beam of {beams}' if beams else 'greedy'}", mel)
    accelerate(fast := clone_module(model))
    calls = {"Whisper": lambda: model.decode(mel, settings), "workbench": lambda: fast.decode(mel, settings)}
    if options.on_gpu:
        peaks = {name: 4 * _numel(model) + peak_bytes(call, mel.device) for name, call in calls.items()}
        kv_cache = state_of(fast).engine.kv_buffer.nbytes
        comparison.fields["peak_bytes"] = peaks | {"allowed": peaks["Whisper"] + 2 * _numel(model) + kv_cache}
    ours = _stages(model, fast, mel, settings) if "stages" in extras else {}
    ours["workbench"] = calls.pop("workbench")
    comparison.errors = {name: decoding_error(model, mel, settings, call()[0]) for name, call in ours.items()}
    if "transformers" in extras and options.on_gpu:
        calls |= comparison.build_peers({"transformers": lambda: compiled_whisper(size, mel, tokens)})
    per_step = _numel(model.decoder, "cross_attn.key", "cross_attn.value")
    per_step += 2 * model.dims.n_text_layer * 1500 * model.dims.n_text_state  # the cross-attention KV cache
    _time(comparison, calls | ours, _numel(model.encoder) + tokens * per_step, options.seconds)
    return comparison


def _encoding(options: Options, size: str) -> Comparison:
    model, mel = random_whisper(size, options.device)
    accelerate(fast := clone_module(model))
    comparison, narrow = Comparison(f"{size}, encoder", mel), mel.to(compute_dtype(mel.device))
    calls = {"Whisper": lambda: model.encoder(narrow), "workbench": lambda: fast.encoder(narrow)}
    # On a CPU the stock encoder is itself the float32 reference, so its error is zero, and ours needs some slack.
    slack = 0 if options.on_gpu else 1e-5
    comparison.check({name: call() for name, call in calls.items()}, model.encoder(mel), slack)
    _time(comparison, calls, _numel(model.encoder), options.seconds)
    return comparison


def compare_decoding(size: str = "base", *, tokens: int = 100, device: torch.device | str | None = None) -> Case:
    """Time greedy decoding by Whisper with random weights, stock and accelerated. A GPU adds each optimisation."""
    if size not in SIZES or not 1 <= tokens <= 400:
        raise ValueError(f"size must be one of {list(SIZES)} and tokens from 1 to 400, got {size!r} and {tokens!r}")
    options = Options(runtime.resolve_device(device), seconds=1)
    return _decoding(options, size, tokens, None, ["stages"] if options.on_gpu else []).record()


def first_call(size: str) -> float:
    """Return the seconds that `accelerate` and a first decoding take on a GPU. It is run in a process of its own."""
    model, mel = random_whisper(size, torch.device("cuda"))
    torch.cuda.synchronize()
    began = time.perf_counter()
    accelerate(model)
    model.decode(mel, decoding_options(mel.device, 100))
    return time.perf_counter() - began


def _first_call(options: Options, size: str) -> Iterator[Comparison]:
    if options.on_gpu:
        yield single_time(options, f"{size}, first call", "with an empty compile cache", first_calls(first_call, size))


_LINEAR_LAYERS = [(against_blas, shape) for shape in LAYERS]
SUITE = Suite(
    quick=[
        (against_blas, (1, 96, 64)),
        (_decoding, "quick", 5, None, ["stages", "transformers"]),
        (_decoding, "quick", 5, 5),
        (_encoding, "quick"),
        (_first_call, "quick"),
    ],
    cpu=[*_LINEAR_LAYERS, (_decoding, "base", 100, None), (_decoding, "base", 100, 5)],
    cuda=[
        *_LINEAR_LAYERS,
        (_decoding, "large-v3", 100, None, ["stages", "transformers"]),
        (_decoding, "large-v3", 100, 5),
        (_encoding, "large-v3"),
        (_decoding, "turbo", 100, None),
        (_first_call, "large-v3"),
    ],
)
