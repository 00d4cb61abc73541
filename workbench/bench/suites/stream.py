"""`workbench bench stream`: small pushes, many streams at once, an hour in tiles, and clips of mixed lengths."""

import copy
import functools
import importlib
import itertools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...graph.streaming.measure import intercepting
from ...models import accelerate
from ...models.streaming.offline import run_batched, run_tiled
from ...models.streaming.stream import Stream, push_streams
from ...runtime import select_backend
from .. import codecs
from ..bigvgan import MELS, vocoder
from ..report import type_name
from ..runner import Comparison, Options, Suite, first_calls, single_time, warm_up_fully
from ..timing import measure, peak_bytes, scaled

PUSH = 8  # frames


class _Subject(NamedTuple):
    stock: nn.Module
    fast: nn.Module
    channels: int
    frame_rate: float

    def frames(self, count: int) -> Tensor:
        weight = next(self.stock.parameters())
        return torch.randn(1, self.channels, count, generator=torch.Generator().manual_seed(count)).to(weight)

    def check(self, comparison: Comparison, x: Tensor, result: Tensor) -> None:
        """Check our result for x against one unchunked call of the stock model, in its own dtype and in float64."""
        with intercepting():  # turns the model's random noise off
            exact, eager = copy.deepcopy(self.stock).double()(x.double()), self.stock(x)
        comparison.check({"eager": eager, "workbench": result}, exact, slack=1e-6)


class _ChannelsFirst(nn.Module):
    """Lets a model that takes [B, frames, C], as HiFi-GAN does, take [B, C, frames]."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x.mT)


def _subject(name: str, options: Options) -> _Subject:
    """Build a model and its accelerated copy. Of a codec, only the decoder is taken, which starts from latents.

    SNAC's noise gets a gain of zero, so that its results can be compared.
    """
    stock: Any
    if name.startswith("BigVGAN"):
        stock, channels, rate = vocoder(name.split()[1]), MELS, 93.75
    elif name == "HiFi-GAN":
        stock, channels, rate = _ChannelsFirst(codecs.build(name).copy()), 80, 62.5
    else:
        stock = codecs.build("DAC decode" if name == "DAC" else name).copy().decoder
        channels, rate = (1024, 86.13) if name == "DAC" else (768, 46.88)
        for path, parameter in stock.named_parameters():
            if ".linear." in path and path.endswith("original0"):
                parameter.zero_()
    stock.to(options.device, torch.bfloat16 if options.on_gpu else torch.float32)
    accelerate(fast := copy.deepcopy(stock))
    return _Subject(stock, fast, channels, rate)


@torch.no_grad()
def _pushes(options: Options, name: str, frames: int, long_frames: int, late: int | None) -> Comparison:
    """Time a push once the stream is under way, and also after `late` pushes. The check uses a clip of `frames` frames.

    The floor is the time of one call on `long_frames` frames, scaled down to the 8 frames of a push.
    """
    subject = _subject(name, options)
    x, long = subject.frames(frames), subject.frames(long_frames)
    chunks, stream = x.split(PUSH, -1), Stream(subject.fast)

    def under_way(model: nn.Module, count: int) -> Callable[[], Tensor]:
        stream, endless = Stream(model), itertools.cycle(chunks)
        for _ in range(count):
            stream.push(next(endless))
        return lambda: stream.push(next(endless))

    comparison = Comparison(f"{name}, a push", chunks[0])
    subject.check(comparison, x, torch.cat([*map(stream.push, chunks), stream.flush()], -1))
    comparison.fields["lookahead"] = stream.lookahead
    start = 2 * stream.lookahead // PUSH + 4
    context = x[..., : PUSH + 2 * stream.lookahead]
    calls = {"eager": under_way(subject.stock, start), "overlap-save": lambda: subject.stock(context)}
    calls["workbench"] = under_way(subject.fast, start)
    warm_up_fully(options.device, calls["workbench"])
    if late:
        calls[f"{late} pushes on"] = under_way(subject.fast, late)
    comparison.time(calls | {"one long call": lambda: subject.fast(long)}, options.seconds)
    comparison.timings["one long call"] = scaled(comparison.timings["one long call"], PUSH / long_frames)
    return comparison


@torch.no_grad()
def _many(options: Options, name: str, count: int) -> Comparison:
    """Time a push for each of `count` streams at different positions. The floor is one stream with that batch size."""
    subject = _subject(name, options)
    x, streams = subject.frames(128 + count), [Stream(subject.fast) for _ in range(count)]
    first = push_streams(streams, [x[..., : 96 + index] for index in range(count)])[0]
    chunks = [x[..., 96 + index : 96 + index + PUSH].contiguous() for index in range(count)]
    comparison, whole = (
        Comparison(f"{name}, a push for each of {count} streams", batch := torch.cat(chunks)),
        Stream(subject.fast),
    )
    second = push_streams(streams, chunks)[0]
    subject.check(comparison, x[..., : 96 + PUSH], torch.cat([first, second, streams[0].flush()], -1))
    streams[0].push(x), whole.push(x[..., :96].repeat(count, 1, 1))
    calls = {
        "one by one": lambda: list(map(Stream.push, streams, chunks)),
        "workbench": lambda: push_streams(streams, chunks),
        "one batch": lambda: whole.push(batch),
    }
    warm_up_fully(options.device, *calls.values())
    comparison.time(calls, options.seconds)
    return comparison


def _mimi(options: Options) -> Any:
    model = codecs.build("Mimi", options.quick).copy()
    return model.to(options.device, torch.bfloat16 if options.on_gpu else torch.float32)


def _transformers_peer(model: Any) -> Callable[[Tensor], object]:
    """It keeps a KV cache, but not the convolutions' last inputs, so its samples are wrong at each frame's start."""
    config = getattr(model.decoder, "config", model.config)
    cache = importlib.import_module("transformers").DynamicCache(config=config)
    return lambda codes: model.decode(codes, None, cache)


def _moshi_peer(like: Tensor, batch: int) -> Callable[[Tensor], object]:
    """Kyutai's own Mimi in its streaming mode, which has CUDA graphs, and compiles its rotary embedding."""
    model = codecs.import_alone("moshi.models.loaders", ["sentencepiece"]).get_mimi(None, like.device).to(like.dtype)
    model.streaming_forever(batch)
    with codecs.importable():
        model.decode(torch.zeros(batch, 8, 1, dtype=torch.int64, device=like.device))  # this call compiles
    return model.decode


@torch.no_grad()
def _mimi_pushes(options: Options, count: int) -> Comparison:
    """Time one frame for each of `count` streams of Mimi's decoder, once their attention windows are full."""
    stock, generator = _mimi(options), torch.Generator().manual_seed(0)
    accelerate(fast := _mimi(options))
    codes = torch.randint(32, (1, 8, 140), generator=generator).to(options.device)
    frame, streams = codes[..., :1].contiguous(), [Stream(fast.decode) for _ in range(count)]
    comparison = Comparison(
        "Mimi, a push" + f" for each of {count} streams" * (count > 1), batch := frame.repeat(count, 1, 1)
    )
    comparison.fields |= {"dtype": type_name(stock.dtype), "backend": select_backend(None, options.device, stock.dtype)}
    parts = [push_streams(streams, [chunk] * count)[0] for chunk in codes.split(1, -1)]
    results = {"eager": stock.decode(codes)[0], "workbench": torch.cat(parts, -1)}
    comparison.check(results, _mimi(options).to(stock.dtype).double().decode(codes)[0], slack=1e-6)
    push_streams(streams, [codes[..., : index % 16] for index in range(count)])  # so that their positions differ
    peers = {"transformers": lambda: _transformers_peer(stock), "moshi": lambda: _moshi_peer(results["eager"], count)}
    built = comparison.build_peers({} if options.quick else peers, batch)
    with codecs.importable():
        calls: dict[str, Any] = {name: functools.partial(peer, batch) for name, peer in built.items()}
        if count == 1:
            calls |= {
                "stock": functools.partial(Stream(stock.decode).push, frame),
                "workbench": lambda: streams[0].push(frame),
            }
        else:
            calls["workbench"] = functools.partial(push_streams, streams, batch.split(1))
        for call in [*calls.values()] * 130:
            call()
        warm_up_fully(options.device, calls["workbench"])
        comparison.time(calls, options.seconds)
    return comparison


@torch.no_grad()
def _first_samples(device: str) -> float:
    options = Options(torch.device(device), 0)
    accelerate(model := _mimi(options))
    began = time.perf_counter()
    Stream(model.decode).push(torch.zeros(1, 8, 1, dtype=torch.int64, device=options.device)).cpu()
    return time.perf_counter() - began


def _first_calls(options: Options) -> Iterator[Comparison]:
    cold, *warm = first_calls(_first_samples, str(options.device), count=4)
    yield single_time(options, "Mimi's first samples, empty caches", "from Stream(...), in a new process", [cold])
    yield single_time(options, "Mimi's first samples, warm caches", "from Stream(...), in a new process", warm)


@torch.no_grad()
def _tiles(options: Options, name: str, seconds: float, single_frames: tuple[int, ...]) -> Comparison:
    """Time `run_tiled` on `seconds` of audio. The check uses a short clip that spans a seam between tiles.

    The floor comes from the best throughput of a single call at any of the lengths in `single_frames`.
    """
    subject = _subject(name, options)
    x = subject.frames(round(seconds * subject.frame_rate))
    comparison = Comparison(f"{name}, {'an hour' if seconds == 3600 else f'{seconds} s'}", x)
    short = subject.frames(round(min(seconds, 2) * subject.frame_rate) + 100)
    subject.check(comparison, short, run_tiled(subject.fast, short, max_frames=short.shape[-1] // 2 + 50))
    if options.on_gpu:  # the peak does not count the input and the output
        results = list[Tensor]()
        peak = peak_bytes(lambda: results.append(run_tiled(subject.fast, x)), x.device) - results.pop().nbytes
        comparison.fields["peak_bytes"] = {"workbench": peak}
    comparison.time_calls("workbench", lambda: run_tiled(subject.fast, x))
    calls = {str(count): functools.partial(subject.fast, subject.frames(count)) for count in single_frames}
    timings = measure(calls, x.device, seconds=options.seconds / 4)
    rates = [scaled(timing, x.shape[-1] / int(count)) for count, timing in timings.items()]
    comparison.timings["single calls"] = min(rates, key=lambda timing: timing["median"])
    return comparison


@torch.no_grad()
def _batch(options: Options, name: str, count: int, seconds: float) -> Comparison:
    """Time `count` clips, from a tenth of `seconds` to all of it: in `run_batched`, and one by one.

    Each of five rounds has new lengths. The contender "lengths repeated" runs one by one on lengths that it has seen.
    The floor is one call on `count` equal clips of the same total length.
    """
    subject = _subject(name, options)
    x = subject.frames(round(seconds * subject.frame_rate))

    def clips(seed: int) -> list[Tensor]:
        places = [(index + random.Random(count * seed + index).random()) / count for index in range(count)]
        return [x[0, :, : int((1 + 9 * place) * (seconds / 10) * subject.frame_rate)].contiguous() for place in places]

    def one_by_one(given: list[Tensor]) -> None:
        for clip in given:
            subject.fast(clip[None])

    comparison, first = Comparison(f"{name}, {count} clips, up to", x), clips(0)
    subject.check(comparison, first[3][None], run_batched(subject.fast, first)[3][None])
    for seed in (6, 7, 8):  # as for the floor, three calls let the allocator grow and CUDA graphs be captured
        run_batched(subject.fast, clips(seed))
    comparison.timings = {"one by one": [], "lengths repeated": [], "workbench": []}
    for given in map(clips, range(1, 6)):
        comparison.time_calls("one by one", functools.partial(one_by_one, given))
        comparison.time_calls("workbench", functools.partial(run_batched, subject.fast, given))
    comparison.time_calls("lengths repeated", functools.partial(one_by_one, first), 3, warm_up=3)
    equal = x[..., : round(sum(clip.shape[-1] for clip in first) / count)].repeat(count, 1, 1)
    comparison.time_calls("equal clips", functools.partial(subject.fast, equal), 5, warm_up=3)
    return comparison


SUITE = Suite(
    quick=[
        (_pushes, "BigVGAN tiny", 64, 64, 20),
        (_many, "BigVGAN tiny", 2),
        (_mimi_pushes, 2),
        (_tiles, "BigVGAN tiny", 0.5, (16,)),
        (_batch, "BigVGAN tiny", 4, 0.2),
    ],
    cpu=[(_pushes, "BigVGAN base", 256, 256, None), (_mimi_pushes, 1), (_first_calls,)],
    cuda=[
        *((_pushes, name, 256, 2048, 2000) for name in ("BigVGAN v2", "DAC")),
        (_many, "BigVGAN v2", 32),
        *((_mimi_pushes, count) for count in (1, 256)),
        *((_tiles, name, 3600, (2048, 8192)) for name in ("BigVGAN v2", "DAC")),
        *((_batch, name, 32, 10) for name in ("BigVGAN v2", "DAC", "SNAC", "HiFi-GAN")),
    ],
)
