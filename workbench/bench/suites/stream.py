"""`workbench bench stream`: small pushes, an hour in tiles, and a batch of clips of mixed lengths."""

import copy
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import runtime
from ...models import accelerate
from ...models.streaming.offline import run_batched, run_tiled
from ...models.streaming.probe import intercepting
from ...models.streaming.stream import Stream
from .. import codecs, report
from ..bigvgan import MELS, vocoder
from ..report import Case, WrongResult, new_case, relative_error
from ..timing import measure, peak_bytes, scaled, summary, wall_times

PUSH = 8  # frames


class _Subject(NamedTuple):
    name: str
    stock: nn.Module
    fast: nn.Module
    channels: int
    frame_rate: float

    def frames(self, count: int) -> Tensor:
        weight = next(self.stock.parameters())
        return torch.randn(1, self.channels, count, generator=torch.Generator().manual_seed(count)).to(weight)

    def errors(self, x: Tensor, **results: Tensor) -> dict[str, float]:
        """Raises WrongResult if one is more than 1.5 times as far from float64 as the stock model's whole call."""
        with intercepting():  # with no noise
            exact, eager = copy.deepcopy(self.stock).double()(x.double()), self.stock(x)
        errors = {name: relative_error(y, exact) for name, y in {"eager": eager, **results}.items()}
        if not all(error <= 1.5 * errors["eager"] + 1e-6 for error in errors.values()):
            raise WrongResult(f"{self.name} in parts is further from float64 than the stock model is: {errors}")
        return errors


class _ChannelsFirst(nn.Module):
    """HiFi-GAN takes [B, frames, C]."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x.mT)


def _subject(name: str, device: torch.device, dtype: torch.dtype) -> _Subject:
    """Codecs start from their latents. SNAC's noise gets a gain of zero, so that its results can be compared."""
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
    accelerate(fast := copy.deepcopy(stock.to(device, dtype)))
    return _Subject(name, stock, fast, channels, rate)


def pushes(subject: _Subject, quick: bool = False) -> Case:
    """Once the stream is under way. The floor is 8 frames' share of one long call."""
    x = subject.frames(64 if quick else 256)
    chunks, long = x.split(PUSH, -1), subject.frames(2048) if x.is_cuda else x

    def under_way(model: nn.Module, count: int) -> Callable[[], Tensor]:
        stream, endless = Stream(model), itertools.cycle(chunks)
        for _ in range(count):
            stream.push(next(endless))
        return lambda: stream.push(next(endless))

    stream = Stream(subject.fast)
    errors = subject.errors(x, workbench=torch.cat([*map(stream.push, chunks), stream.flush()], -1))
    start = 2 * stream.lookahead // PUSH + 4
    calls = {"eager": under_way(subject.stock, start), "workbench": under_way(subject.fast, start)}
    calls |= {"2000 pushes on": under_way(subject.fast, 2000)} if x.is_cuda and not quick else {}
    timings = measure(calls | {"one long call": lambda: subject.fast(long)}, x.device, seconds=0.1 if quick else 1)
    timings["one long call"] = scaled(timings["one long call"], PUSH / long.shape[-1])
    return new_case(f"{subject.name}, a push", chunks[0], timings, errors, lookahead=stream.lookahead)


def an_hour(subject: _Subject) -> Case:
    """The floor is the best rate of a single call. The check is of 2 s that lie across a seam."""
    short = subject.frames(round(2 * subject.frame_rate) + 100)
    errors = subject.errors(short, workbench=run_tiled(subject.fast, short, max_frames=short.shape[-1] // 2 + 50))
    x = subject.frames(round(3600 * subject.frame_rate))
    results, calls = list[Tensor](), {str(n): functools.partial(subject.fast, subject.frames(n)) for n in (2048, 8192)}
    peak = peak_bytes(lambda: results.append(run_tiled(subject.fast, x)), x.device) - results.pop().nbytes
    timings = {"workbench": summary(wall_times(lambda: run_tiled(subject.fast, x), x.device, 1))}
    rates = [scaled(timing, x.shape[-1] / int(n)) for n, timing in measure(calls, x.device).items()]
    timings["single calls"] = min(rates, key=lambda timing: timing["median"])
    return new_case(f"{subject.name}, an hour", x, timings, errors, peak_bytes={"workbench": peak})


def a_batch(subject: _Subject) -> Case:
    """32 clips of 1 to 10 s. Each round has other lengths, and the second contender has seen its own before."""
    x = subject.frames(round(10 * subject.frame_rate))

    def clips(seed: int) -> list[Tensor]:
        lengths = [
            int((1 + 9 * (i + random.Random(32 * seed + i).random()) / 32) * subject.frame_rate) for i in range(32)
        ]
        return [x[0, :, :length].contiguous() for length in lengths]

    def one_by_one(given: list[Tensor]) -> None:
        for clip in given:
            subject.fast(clip[None])

    first = clips(0)
    errors = subject.errors(first[3][None], workbench=run_batched(subject.fast, first)[3][None])
    times: dict[str, list[float]] = {"one by one": [], "lengths repeated": [], "workbench": []}
    for given in map(clips, range(1, 6)):
        times["one by one"] += wall_times(functools.partial(one_by_one, given), x.device, 1)
        times["workbench"] += wall_times(functools.partial(run_batched, subject.fast, given), x.device, 1)
    times["lengths repeated"] = wall_times(functools.partial(one_by_one, first), x.device, 5)[2:]
    return new_case(
        f"{subject.name}, 32 clips, up to", x, {name: summary(each) for name, each in times.items()}, errors
    )


@torch.no_grad()
def cases(name: str, device: torch.device, *, quick: bool = False) -> Iterator[Case]:
    subject = _subject(name, device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    if name not in ("SNAC", "HiFi-GAN"):
        yield pushes(subject, quick)
    if device.type == "cuda" and not quick:
        yield from [an_hour(subject)] if name not in ("SNAC", "HiFi-GAN") else []
        yield a_batch(subject)


def suite(device: torch.device, *, sweep: bool, quick: bool) -> Iterator[Case]:
    on_gpu = ["BigVGAN v2", "DAC", "SNAC", "HiFi-GAN"]
    for name in ["BigVGAN tiny"] if quick else on_gpu if device.type == "cuda" else ["BigVGAN base"]:
        try:
            yield from cases(name, device, quick=quick)
        except ImportError as error:
            runtime.warn_once(f"{name} is left out: {error}")


def table(case: Case) -> str:
    peak = case.get("peak_bytes", {}).get("workbench")
    return report.table(case) + (f"\n  peak memory beside the input and output: {peak / 2**30:.2f} GiB" if peak else "")
