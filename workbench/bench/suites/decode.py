"""`workbench bench decode`: Whisper's decoding, with random weights at the real sizes.

Whisper is imported lazily, so that the other benchmarks run without it.
"""

import copy
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from ...graph.generators import PrivateDraws
from ...models import accelerate
from ...models.state import state_of
from .. import report
from ..baselines import compiled_whisper, working_baselines
from ..report import Case, WrongResult, type_name
from ..roofline import bandwidth_floor
from ..timing import measure, peak_bytes, run_in_subprocess
from ..whispers import EOT, SIZES
from . import linear


def random_whisper(size: str, device: torch.device) -> tuple[Any, Tensor]:
    """In float32, as `whisper.load_model` gives it; and a spectrogram."""
    import whisper

    bands, width, heads, encoder, decoder, tokens = SIZES[size]
    with PrivateDraws(), device:
        sizes = bands, 1500, width, heads, encoder, tokens, 448, width, heads, decoder
        model = whisper.Whisper(whisper.ModelDimensions(*sizes)).to(device).requires_grad_(False)
        model.decoder.token_embedding.weight.normal_(0, 0.05)
        model.decoder.positional_embedding.normal_(0, 0.05)
        return model, torch.randn(1, bands, 3000)


def decoding_options(device: torch.device, tokens: int, beams: int | None = None) -> Any:
    """EOT is suppressed, so that every contender generates exactly `tokens` tokens."""
    from whisper import decoding

    choices = {"language": "en", "suppress_tokens": [-1, EOT], "fp16": device.type == "cuda"}
    return decoding.DecodingOptions(sample_len=tokens, beam_size=beams, **choices)


def _sharing_weights(model: Any) -> Any:
    """A copy of the module tree that shares the original's parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def decoding_error(model: Any, mel: Tensor, options: Any, result: Any) -> float:
    """Teacher-force the result through the stock model in float32. Returns the error in mean log-probability."""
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


def _case(
    name: str,
    mel: Tensor,
    functions: Mapping[str, Callable[[], Any]],
    values: int,
    errors: dict[str, float],
    **more: Any,
) -> Case:
    """`values` is the number of weights and cache entries that must be read, which gives the floor."""
    dtype = torch.float16 if mel.is_cuda else torch.float32
    timings = measure(functions, mel.device, seconds=1)
    timings["floor"] = bandwidth_floor(values * dtype.itemsize, mel.device)
    return report.new_case(name, mel, timings, errors, dtype=type_name(dtype), **more)


def _decoding(
    size: str, model: Any, mel: Tensor, tokens: int, beams: int | None = None, extras: Collection[str] = ()
) -> Case:
    """`extras` are more contenders: "stages" and "transformers"."""
    from .decode_stages import stages

    options, dims, more = decoding_options(mel.device, tokens, beams), model.dims, dict[str, Any]()
    accelerate(fast := _sharing_weights(model))
    functions = {"Whisper": lambda: model.decode(mel, options), "workbench": lambda: fast.decode(mel, options)}
    if mel.is_cuda:
        peaks = {name: 4 * _numel(model) + peak_bytes(call, mel.device) for name, call in functions.items()}
        kv_cache = state_of(fast).engine.kv_buffer.nbytes
        more["peak_bytes"] = peaks | {"allowed": peaks["Whisper"] + 2 * _numel(model) + kv_cache}
    ours = stages(model, fast, mel, options) if "stages" in extras else {}
    ours["workbench"] = functions.pop("workbench")
    more["errors"] = {name: decoding_error(model, mel, options, call()[0]) for name, call in ours.items()}
    makers = {"transformers": lambda: compiled_whisper(size, mel, tokens)} if "transformers" in extras else {}
    baselines, more["left_out"] = working_baselines(makers)
    per_step = _numel(model.decoder, "cross_attn.key", "cross_attn.value")
    per_step += 2 * dims.n_text_layer * 1500 * dims.n_text_state  # the cross-attention KV cache
    name = f"{size}, {tokens} tokens, {f'beam of {beams}' if beams else 'greedy'}"
    return _case(name, mel, functions | baselines | ours, _numel(model.encoder) + tokens * per_step, **more)


def _encoding(size: str, model: Any, mel: Tensor) -> Case:
    accelerate(fast := _sharing_weights(model))
    exact, half = model.encoder(mel), mel.half()
    functions = {"Whisper": lambda: model.encoder(half), "workbench": lambda: fast.encoder(half)}
    errors = {name: report.relative_error(call(), exact) for name, call in functions.items()}
    if not errors["workbench"] <= 1.5 * errors["Whisper"]:
        raise WrongResult(f"the encoder is off by {errors['workbench']} of float32's norm, so it was not timed")
    return _case(f"{size}, encoder", mel, functions, _numel(model.encoder), errors)


def compare_decoding(size: str = "base", *, tokens: int = 100, device: torch.device | str | None = None) -> Case:
    """Greedy decoding by a Whisper with random weights, stock and accelerated; on a GPU, with the steps between."""
    if size not in SIZES or not 1 <= tokens <= 400:
        raise ValueError(f"size must be one of {list(SIZES)} and tokens from 1 to 400, got {size!r} and {tokens!r}")
    device = runtime.resolve_device(device)
    return _decoding(size, *random_whisper(size, device), tokens, extras=["stages"] * (device.type == "cuda"))


def first_call(size: str) -> float:
    model, mel = random_whisper(size, torch.device("cuda"))
    torch.cuda.synchronize()
    began = time.perf_counter()
    accelerate(model)
    model.decode(mel, decoding_options(mel.device, 100))
    return time.perf_counter() - began


def suite(device: torch.device, *, sweep: bool, quick: bool) -> Iterator[Case]:
    on_gpu, tokens = device.type == "cuda", 5 if quick else 100
    if not runtime.why_no_kernel(device, torch.float32):
        for shape in [(1, 96, 64)] if quick else linear.LinearBenchmark.SHAPES["cuda"]:
            yield linear.case(shape, device, sweep=sweep)
    first, *others = ["quick"] if quick else ["large-v3", "turbo"] if on_gpu else ["base"]
    model, mel = random_whisper(first, device)
    yield _decoding(first, model, mel, tokens, extras=["stages", "transformers"] * on_gpu)
    yield _decoding(first, model, mel, tokens, 5)
    if on_gpu:
        yield _encoding(first, model, mel)
    del model
    for size in others:
        yield _decoding(size, *random_whisper(size, device), tokens)
    if on_gpu:
        with tempfile.TemporaryDirectory() as empty:
            seconds = run_in_subprocess(first_call, first, TRITON_CACHE_DIR=empty)
        yield report.single_time(f"{first}, first call", "with an empty compile cache", [seconds])


def table(case: dict[str, Any]) -> str:
    lines = [report.table(case)]
    if peaks := case.get("peak_bytes"):
        lines.append("  peak memory: " + ", ".join(f"{name} {size / 2**30:.2f} GiB" for name, size in peaks.items()))
    if curves := case.get("curves"):
        lines.append(f"  faster than the library up to {linear.crossover(case['library'], curves[0]['medians'])} rows")
    return "\n".join(lines)
