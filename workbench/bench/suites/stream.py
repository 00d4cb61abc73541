"""`workbench bench stream`: small pushes, an hour in tiles, and a batch of clips of mixed lengths."""

import copy
import functools
import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...graph.streaming.measure import intercepting
from ...models import accelerate
from ...models.streaming.offline import run_batched, run_tiled
from ...models.streaming.stream import Stream
from .. import codecs
from ..bigvgan import MELS, vocoder
from ..runner import Comparison, Options, Suite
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
    calls = {"eager": under_way(subject.stock, start), "workbench": under_way(subject.fast, start)}
    if late:
        calls[f"{late} pushes on"] = under_way(subject.fast, late)
    comparison.time(calls | {"one long call": lambda: subject.fast(long)}, options.seconds)
    comparison.timings["one long call"] = scaled(comparison.timings["one long call"], PUSH / long_frames)
    return comparison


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
        (_tiles, "BigVGAN tiny", 0.5, (16,)),
        (_batch, "BigVGAN tiny", 4, 0.2),
    ],
    cpu=[(_pushes, "BigVGAN base", 256, 256, None)],
    cuda=[
        *((_pushes, name, 256, 2048, 2000) for name in ("BigVGAN v2", "DAC")),
        *((_tiles, name, 3600, (2048, 8192)) for name in ("BigVGAN v2", "DAC")),
        *((_batch, name, 32, 10) for name in ("BigVGAN v2", "DAC", "SNAC", "HiFi-GAN")),
    ],
)
