"""One kernel on one input: checked against float64, and only then timed."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import runtime
from ..kernels.hints import Config
from ..kernels.snake import alias_free_snake, op, snake
from .timing import measure

KERNELS: dict[str, Callable[..., Tensor]] = {"alias_free_snake": alias_free_snake, "snake": snake}
KNOBS = {"triton": ("block", "run", "warps"), "numba": ("tile",), "torch": ()}


class WrongResult(ArithmeticError):
    """A result is outside its tolerance, so its speed does not count."""


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Trial:
    """Seeded inputs of unit scale, and the exact answer."""

    def __init__(self, kernel: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        if kernel not in KERNELS:
            raise ValueError(f"kernel must be one of {list(KERNELS)}, got {kernel!r}")
        if len(shape) != 3 or min(shape) < 1:
            raise ValueError(f"shape must be three positive sizes (batch, channels, time), got {shape!r}")
        if dtype not in runtime.KERNEL_TYPES:
            raise TypeError(f"dtype must be one of {list(runtime.KERNEL_TYPES)}, got {dtype!r}")
        random = torch.Generator(device).manual_seed(0)
        self.kernel, self.device = kernel, device
        self.x = torch.randn(tuple(shape), generator=random, device=device).to(dtype)
        self.alpha, self.beta = (0.3 * torch.randn(shape[1], generator=random, device=device).to(dtype) for _ in "αβ")
        self.exact = KERNELS[kernel](self.x.double(), self.alpha, self.beta, log_scale=True)
        self._copy = torch.empty_like(self.x)
        self.run()  # a back end that fails to build is retired by now
        self.backend = runtime.choose(None, self.x.device, dtype)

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

    def defaults(self) -> dict[str, int]:
        return op.default_hints(self.kernel == "alias_free_snake", self.x.dtype)

    def run(self, config: Config | None = None) -> Tensor:
        return KERNELS[self.kernel](self.x, self.alpha, self.beta, log_scale=True, config=config)

    def copy(self) -> Tensor:
        return self._copy.copy_(self.x)

    def error(self, y: Tensor) -> float:
        return float(f"{(y - self.exact).abs().max():.2g}")

    def check(self, y: Tensor) -> float:
        """The largest error, which must be within 1e-5 and one rounding to the storage type."""
        allowed = 1e-5 + self.exact.abs() * (torch.finfo(y.dtype).eps / 2)
        if not ((y - self.exact).abs() <= allowed).all():
            raise WrongResult(f"{self.kernel} is off by {self.error(y)} from float64, so it was not timed")
        return self.error(y)

    def time(self, config: Config) -> dict[str, Any]:
        """Check one config, then time it in turns with the default one and a copy."""
        error = self.check(self.run(config))
        functions = {"copy": self.copy, "default": self.run, "chosen": lambda: self.run(config)}
        return {"error": error, "timings": measure(functions, self.device, launches=False)}

    def configs(self) -> list[dict[str, int]]:
        knobs = KNOBS[self.backend]
        return [dict(zip(knobs, values, strict=True)) for values in itertools.product(*(op.HINTS[k] for k in knobs))]

    def sweep(self) -> Iterator[dict[str, Any]]:
        """Check and time every config. Each point holds its hints and its timing."""
        seconds = 0.03 if self.device.type == "cuda" else 0.25  # a CPU's times scatter more
        for config in self.configs():
            run = functools.partial(self.run, config)
            self.check(run())
            yield {**config, **measure({"": run}, self.device, seconds=seconds, launches=False)[""]}

    def resources(self, config: Config, architecture: str) -> tuple[int, int]:
        """Registers and spilled bytes a thread, of the Triton kernel compiled for a card that need not be here."""
        if problem := runtime.import_problem("triton"):
            raise runtime.BackendError(problem)
        if runtime.interpreting():
            raise runtime.BackendError("TRITON_INTERPRET is set, so Triton compiles nothing")
        from ..kernels import launch
        from ..kernels.snake import gpu

        plan = gpu.plan(self.x, self.x, self.parameters(), True, {**self.defaults(), **config})
        return launch.resources(plan.compile(launch.target_named(architecture)))

    def parameters(self) -> tuple[Tensor, ...]:
        filters = (op.default_filter(self.x.device),) * 2 if self.kernel == "alias_free_snake" else ()
        return (self.alpha, self.beta, *filters)
