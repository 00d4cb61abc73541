"""Defines `tune`, which finds the fastest config for each layer of a model on the user's own device, and stores it."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import runtime
from ..graph import ops
from ..graph.generators import PrivateDraws
from ..graph.program import observer
from ..io.atomic import atomic_write
from ..kernels import load_backend, tuned
from ..kernels._common.torch_internals import map_tensors
from ..kernels._common.validation import Config
from ..kernels.conv import op, tiling
from ..kernels.conv.weights import PackedWeight
from ..models import accelerate
from ..models.state import installed_state
from ..models.streaming.calling import owner_of
from .display import Displayed
from .report import duration, machine_name, relative_error
from .sweep import Sweep, SweepRow, distinct
from .timing import Timing, measure

_SECONDS = 50  # for all the layers. The step that is under way then still fits in a minute


@contextlib.contextmanager
def _locked_file() -> Iterator[Path]:
    """Yield the path of the user's file, which no other process writes meanwhile."""
    from filelock import FileLock  # it comes with PyTorch

    try:
        (path := tuned.path()).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            yield path
    except OSError as error:
        raise OSError(
            f"tuned configs cannot be stored in {path.parent} ({error.strerror or error}). "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error


def store(device: torch.device, configs: Mapping[str, Config | None]) -> Path:
    """Add configs to the user's file, and return its path. None stands for the default. Other devices keep theirs."""
    with _locked_file() as path:
        devices = tuned.read()
        if path.exists() and not devices:  # a later release may have written it, so it is kept
            path.replace(path.with_suffix(".old.json"))
        own = {**devices.get(tuned.name_of(device), {}), **configs}
        devices[tuned.name_of(device)] = {key: dict(config) for key, config in sorted(own.items()) if config}
        with atomic_write(path) as partial:
            saved = {"format": tuned.FORMAT, "version": tuned.VERSION, "devices": devices}
            partial.write_text(json.dumps(saved, indent=1) + "\n", encoding="utf-8")
    tuned.forget()
    return path


class _Layer:
    """Holds one of the convolutions that share a `layer_key`, with a random input of its shape."""

    def __init__(
        self, key: str, size: str, x: Tensor, weight: PackedWeight, window: ops.Window, epilogue: op.Epilogue,
        backend: str,
    ) -> None:  # fmt: skip
        self.key, self.count, self.device, self._like = key, 0, x.device, (x.shape, x.dtype)
        left, start, length = window.locate(x.shape[2])
        self._operands = weight, left, start, length, epilogue, backend
        self._tolerance = max(2 * torch.finfo(x.dtype).eps, 1e-3 if weight.tf32 and not weight.remainders else 1e-5)
        if backend == "triton":
            self.configs = tiling.candidates(
                weight,
                load_backend(op.__package__, "triton").card_of(x.device).architecture,
                size,
                bool(epilogue.hidden),
            )
        else:
            self.configs = distinct([{"tile": tile} for tile in (op.DEFAULT_TILE, *op.CONFIG_SPACE["tile"])])
        self.sweep = Sweep("conv1d", key.partition(" ")[2], machine_name(x.device), len(self.configs))

    def _input(self) -> Tensor:
        (batch, channels, length), dtype = self._like
        generator = torch.Generator(self.device).manual_seed(0)
        return torch.randn(batch, length, channels, dtype=dtype, device=self.device, generator=generator).mT

    def _run(self, x: Tensor, config: Config) -> Tensor:
        return op.convolve(x, *self._operands, config, fall_back=False)[0]

    def times(self, configs: Sequence[Config]) -> list[Timing]:
        x = self._input()
        calls = {str(at): functools.partial(self._run, x, config) for at, config in enumerate(configs)}
        return list(measure(calls, self.device, seconds=0.005, launches=False).values())

    def try_configs(self, configs: Sequence[Config]) -> None:
        """Check these configs against the default, and time those that pass. They differ only in the order of sums."""
        expected = self._run(x := self._input(), self.configs[0])
        stream = torch.cuda.current_stream(self.device) if x.is_cuda else None

        def check(config: Config) -> SweepRow:
            try:
                with torch.cuda.stream(stream):
                    error = relative_error(self._run(x, config), expected)
            except runtime.KernelError as failure:
                return SweepRow(dict(config), False, str(failure))
            return SweepRow(
                dict(config), ok := error <= self._tolerance, "" if ok else f"It differs by {error} of its norm."
            )

        with ThreadPoolExecutor(len(configs) if x.is_cuda else 1) as pool:  # so that they are compiled at once
            rows = list(pool.map(check, configs))
        passed = [row for row in rows if row.ok]
        for row, timing in zip(passed, self.times([row.config for row in passed]), strict=True):
            row.timing = timing
        self.sweep.rows += rows

    def seconds(self, config: Any) -> float:
        """Return the time that all the layers of this kind take together."""
        return self.count * next((row.seconds or 0.0 for row in self.sweep.rows if row.config == config), 0.0)


class _Collector:
    """Observes a call, and keeps one layer of each kind. Depthwise and library convolutions have nothing to tune."""

    def __init__(self) -> None:
        self.layers: dict[str, _Layer] = {}

    def fast_path(self, module: nn.Module) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def for_backward(self) -> type[contextlib.nullcontext[None]]:
        return contextlib.nullcontext

    @contextlib.contextmanager
    def node(self, layer: str, moved: list[Any]) -> Iterator[None]:
        yield
        if moved and len(args := moved[0]) > 3 and isinstance(args[2], ops.Window):
            x, weight, window, epilogue, backend = args[:5]
            channels = op.output_channels(weight, epilogue)
            size = op.size_of(len(x) * channels * window.locate(x.shape[2])[2], x.device)
            if not (weight.depthwise or weight.library):
                if (key := op.layer_key(weight, epilogue, x.dtype, size)) not in self.layers:
                    self.layers[key] = _Layer(key, size, x, weight, window, epilogue, backend)
                self.layers[key].count += 1


@dataclass(repr=False)
class Tuning(Displayed):
    """Holds the result of `tune`: the file that it wrote, and a Sweep for each kind of layer, the slowest first."""

    path: Path
    sweeps: list[Sweep]
    _times: list[tuple[int, float, float]]  # for each kind: its layers, and their time at the default and at the best

    def summary(self) -> list[str]:
        _, before, after = map(sum, zip(*self._times, strict=True))
        lines = [
            f"On {self.sweeps[0].machine}, the convolutions took {duration(before)}, and now take {duration(after)}."
        ]
        if unfinished := sum(len(sweep.rows) < sweep.total for sweep in self.sweeps):
            kinds = f"{unfinished} of the {len(self.sweeps)} kinds of layer"
            lines.append(f"The minute ran out for {kinds}. Tune again: compiled kernels are cached.")
        return [*lines, f"The configs are in {self.path}, and accelerate uses them from now on."]

    def table(self) -> list[list[str]]:
        rows = [["layer", "count", "default", "tuned", "config"]]
        for sweep, (count, before, after) in zip(self.sweeps, self._times, strict=True):
            rows.append(
                [sweep.input, str(count), duration(before), duration(after), str(sweep.best) * (after < before)]
            )
        return rows

    def lines(self) -> list[str]:
        return [*self.summary(), *self.aligned(self.table())]


def _layers_of(model: Callable[..., Any], inputs: tuple[Any, ...], keywords: dict[str, Any]) -> list[_Layer]:
    owner, method = owner_of(model)
    collector, is_stock = _Collector(), owner is not None and not any(map(installed_state, owner.modules()))
    with contextlib.ExitStack() as block:
        if is_stock:
            block.enter_context(accelerate(owner))
        block.enter_context(PrivateDraws())
        block.callback(observer.reset, observer.set(collector))
        for _ in range(2):  # a model that fills a cache in its first call is traced in its second
            if not collector.layers:
                args, kwargs = map_tensors(Tensor.clone, (inputs, keywords))
                (model if owner is None else getattr(owner, method))(*args, **kwargs)
    return list(collector.layers.values())


@torch.no_grad()
def tune(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Tuning:
    """Find the fastest tiles for each convolution in `model(*inputs, **keywords)`, on its device and within a minute.

    `model` is a module, one of its methods, or a function that calls an accelerated module. The winners are stored in
    your cache, and every accelerated model uses them for layers and lengths like these.
    """
    from tqdm import tqdm

    runtime.check_function("model", model, "its inputs")
    with _locked_file():  # if the winners cannot be stored, say so before the minute is spent
        deadline = time.monotonic() + _SECONDS
    if not (layers := _layers_of(model, inputs, keywords)):
        raise ValueError("this call runs none of our convolutions; print(wb.accelerate(model)) after a call says why")
    for layer in layers:
        layer.try_configs(layer.configs[:1])
    layers.sort(key=lambda layer: -layer.seconds(layer.configs[0]))
    with tqdm(
        total=sum(len(layer.configs) - 1 for layer in layers), desc="tuning", unit="configs", leave=False
    ) as progress:
        for layer in layers:
            for start in range(1, len(layer.configs), 6):
                if time.monotonic() < deadline:
                    layer.try_configs(some := layer.configs[start : start + 6])
                    progress.update(len(some))
            layer.sweep._choose_best(dict(layer.configs[0]), layer.times)
    winners = {
        each.key: each.sweep.best if each.sweep.best != each.configs[0] else None
        for each in layers
        if len(each.sweep.rows) > 1
    }
    times = [(each.count, each.seconds(each.configs[0]), each.seconds(each.sweep.best)) for each in layers]
    return Tuning(store(layers[0].device, winners), [layer.sweep for layer in layers], times)
