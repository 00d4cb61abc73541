"""One kernel on one input: checked against its specification, and only then timed."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import runtime
from ..kernels import dtw, kernels, median
from ..kernels._common.validation import Config
from ..kernels.snake import alias_free_snake, op, snake
from .baselines import start_numbas_threads
from .bigvgan import Activation, SnakeBeta
from .timing import measure

KERNELS: dict[str, Callable[..., Any]] = {
    "alias_free_snake": alias_free_snake,
    "snake": snake,
    "median_filter": median.median_filter,
    "dtw": dtw.dtw,
}
WIDTH = 7  # Whisper's median

Case = dict[str, Any]


class WrongResult(ArithmeticError):
    """A result is outside its tolerance, so its speed does not count."""


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def share(found: Tensor, exact: Tensor) -> float:
    """The error as a share of the norm, to two digits."""
    return float(f"{(found - exact).norm() / exact.norm():.2g}")


def about(name: str, x: Tensor) -> Case:
    """How a case of a whole model starts."""
    backend = runtime.choose(None, x.device, x.dtype)
    return {"name": name, "shape": list(x.shape), "dtype": type_name(x.dtype), "backend": backend}


class Trial:
    """Seeded inputs of unit scale, and the exact answer."""

    AXES: ClassVar[str]
    HINTS: ClassVar[Mapping[str, Sequence[int]]]
    BENCHMARK: ClassVar[str]  # the one whose sweep on an H100 is recorded
    LAUNCHES: ClassVar[bool] = False  # whether the host's time counts

    def __init__(self, kernel: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        if len(shape) != 3 or min(shape) < 1:
            raise ValueError(f"shape must be three positive sizes ({self.AXES}), got {shape!r}")
        if dtype not in runtime.KERNEL_TYPES:
            raise TypeError(f"dtype must be one of {list(runtime.KERNEL_TYPES)}, got {dtype!r}")
        self.kernel, self.device, self._random = kernel, device, torch.Generator(device).manual_seed(0)
        self.x = torch.randn(tuple(shape), generator=self._random, device=device).to(dtype)
        self._copy = torch.empty_like(self.x)
        self.exact = self._prepare()
        self.run()  # a back end that fails to build is retired by now
        self.backend = runtime.choose(None, self.x.device, dtype)

    def _prepare(self) -> Tensor:
        """Make any other inputs, and return the exact answer."""
        raise NotImplementedError

    def run(self, config: Config | None = None) -> Tensor:
        raise NotImplementedError

    def defaults(self) -> dict[str, int]:
        raise NotImplementedError

    def _plan(self, hints: Config) -> Any:
        raise NotImplementedError

    def peers(self) -> dict[str, Callable[[], object]]:
        """What is timed beside every config."""
        return {"copy": self.copy}

    @classmethod
    def knobs(cls, backend: str) -> tuple[str, ...]:
        return () if backend == "torch" else tuple(key for key in cls.HINTS if (key == "tile") == (backend == "numba"))

    def describe(self) -> dict[str, Any]:
        """`bytes` is the least that must move: the input and the output, once each."""
        shape, dtype = list(self.x.shape), type_name(self.x.dtype)
        return {
            "name": self.kernel,
            "shape": shape,
            "dtype": dtype,
            "backend": self.backend,
            "bytes": 2 * self.x.nbytes,
        }

    def copy(self) -> Tensor:
        return self._copy.copy_(self.x)

    def error(self, y: Tensor) -> float:
        return float(f"{(y - self.exact).abs().max():.2g}")

    def check(self, y: Tensor) -> float:
        """The largest error, which must be 0."""
        if not torch.equal(y, self.exact):
            raise WrongResult(f"{self.kernel} differs from its specification, so it was not timed")
        return 0.0

    def time(self, config: Config) -> dict[str, Any]:
        """Check one config, then time it in turns with the default one and the peers."""
        error = self.check(self.run(config))
        functions = {**self.peers(), "default": self.run, "chosen": lambda: self.run(config)}
        return {"error": error, "timings": measure(functions, self.device, launches=self.LAUNCHES)}

    def configs(self) -> list[dict[str, int]]:
        knobs = self.knobs(self.backend)
        return [dict(zip(knobs, values, strict=True)) for values in itertools.product(*(self.HINTS[k] for k in knobs))]

    def sweep(self) -> Iterator[dict[str, Any]]:
        """Check and time every config. Each point holds its hints and its timing."""
        seconds = 0.03 if self.device.type == "cuda" else 0.25  # a CPU's times scatter more
        for config in self.configs():
            run = functools.partial(self.run, config)
            self.check(run())
            yield {**config, **measure({"": run}, self.device, seconds=seconds, launches=self.LAUNCHES)[""]}

    def resources(self, config: Config, architecture: str) -> tuple[int, int]:
        """Registers and spilled bytes a thread, of the Triton kernel compiled for a card that need not be here."""
        if problem := runtime.import_problem("triton"):
            raise runtime.BackendError(problem)
        if runtime.interpreting():
            raise runtime.BackendError("TRITON_INTERPRET is set, so Triton compiles nothing")
        from ..kernels._common import launch

        return launch.resources(self._plan({**self.defaults(), **config}).compile(launch.target_named(architecture)))


class SnakeTrial(Trial):
    AXES, HINTS, BENCHMARK = "batch, channels, time", op.HINTS, "snake"

    def _draw_parameters(self) -> None:
        if self.kernel not in ("alias_free_snake", "snake"):
            raise ValueError(f"kernel must be one of ['alias_free_snake', 'snake'], got {self.kernel!r}")
        x, random = self.x, self._random
        self.alpha, self.beta = (0.3 * torch.randn(x.shape[1], generator=random, device=x.device).to(x) for _ in "αβ")

    def _prepare(self) -> Tensor:
        self._draw_parameters()
        return KERNELS[self.kernel](self.x.double(), self.alpha, self.beta, log_scale=True)

    def run(self, config: Config | None = None) -> Tensor:
        return KERNELS[self.kernel](self.x, self.alpha, self.beta, log_scale=True, config=config)

    def defaults(self) -> dict[str, int]:
        return op.default_hints(self.kernel == "alias_free_snake", self.x.dtype)

    def _plan(self, hints: Config) -> Any:
        return kernels(str(op.__package__), "triton").plan(self.x, self.x, self.parameters(), True, hints)

    def check(self, y: Tensor) -> float:
        """The largest error, which must be within 1e-5 and one rounding to the storage type."""
        allowed = 1e-5 + self.exact.abs() * (torch.finfo(y.dtype).eps / 2)
        if not ((y - self.exact).abs() <= allowed).all():
            raise WrongResult(f"{self.kernel} is off by {self.error(y)} from float64, so it was not timed")
        return self.error(y)

    def eager(self) -> nn.Module:
        """The stock module, with this trial's α and β."""
        with torch.random.fork_rng(devices=[]):
            module = (SnakeBeta if self.kernel == "snake" else Activation)(len(self.alpha)).to(self.x)
        act: Any = getattr(module, "act", module)
        act.alpha.data, act.beta.data = self.alpha, self.beta
        return module

    def parameters(self) -> tuple[Tensor, ...]:
        filters = (op.default_filter(self.x.device),) * 2 if self.kernel == "alias_free_snake" else ()
        return (self.alpha, self.beta, *filters)


class MedianTrial(Trial):
    AXES, HINTS, BENCHMARK = "heads, tokens, frames", median.HINTS, "timing"

    def _prepare(self) -> Tensor:
        return torch.stack([median.median_filter(head, WIDTH, backend="torch") for head in self.x])

    def run(self, config: Config | None = None) -> Tensor:
        return KERNELS[self.kernel](self.x, WIDTH, config=config)

    def defaults(self) -> dict[str, int]:
        return median.DEFAULTS

    def _plan(self, hints: Config) -> Any:
        return kernels(median.__name__, "triton").plan(self.x, self.x, WIDTH, hints)

    def peers(self) -> dict[str, Callable[[], object]]:
        from whisper import timing

        return {"Whisper": lambda: timing.median_filter(self.x, WIDTH), "copy": self.copy}


class DtwTrial(Trial):
    """The clock stops when the paths are on the host, where Whisper leaves them. They come in one copy."""

    AXES, HINTS, BENCHMARK, LAUNCHES = "batch, rows, columns", dtw.HINTS, "timing", True

    def _prepare(self) -> Tensor:
        return torch.cat(dtw.dtw(list(self.x.cpu()), backend="torch"), 1)

    def run(self, config: Config | None = None) -> Tensor:
        paths = KERNELS[self.kernel](self.x, config=config)
        return (paths[0] if len(paths) == 1 else torch.cat(paths, 1)).cpu()

    def defaults(self) -> dict[str, int]:
        return dtw.DEFAULTS

    def _plan(self, hints: Config) -> Any:
        return kernels(dtw.__name__, "triton").plan(self.x, hints)[0]

    def peers(self) -> dict[str, Callable[[], object]]:
        from whisper import timing

        start_numbas_threads()
        return {"Whisper": lambda: [timing.dtw(cost.float()) for cost in self.x]}

    def describe(self) -> dict[str, Any]:
        """No `bytes`, as it waits for its own chain of sums and not for memory."""
        return {key: value for key, value in super().describe().items() if key != "bytes"}


def trial_of(kernel: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Trial:
    if kernel not in KERNELS:
        raise ValueError(f"kernel must be one of {list(KERNELS)}, got {kernel!r}")
    kind = {"median_filter": MedianTrial, "dtw": DtwTrial}.get(kernel, SnakeTrial)
    return kind(kernel, shape, dtype, device)
