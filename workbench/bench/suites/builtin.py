"""The base class that makes one of our kernels a `KernelBenchmark`, given its name, a shape and a dtype."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar

import torch
from torch import Tensor

from ... import runtime
from ...kernels import Kernel
from ...kernels._common.validation import Config
from ..cards import CARDS, TritonKernel, inspect_kernel
from ..check import Checker, Function
from ..check.result import InputCheck
from ..kernel_benchmark import KernelBenchmark
from ..report import WrongResult, type_name
from ..roofline import Flops
from ..runner import Comparison, Options
from ..timing import Timing, measure, peak_bytes

BENCHMARKS: dict[str, type["BuiltinBenchmark"]] = {}


def check_shape(shape: Any, axes: str) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) else ()
    if len(sizes) != 3 or not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise ValueError(f"shape must be three positive sizes ({axes}), got {shape!r}")
    return tuple(map(int, sizes))


class BuiltinBenchmark(KernelBenchmark):
    """Benchmarks one of our kernels. Defining a subclass registers its FUNCTIONS for `TuningPanel(name)`."""

    FUNCTIONS: ClassVar[dict[str, Callable[..., Any]]]  # the public functions, by name
    AXES: ClassVar[str]  # the meaning of the three sizes in a shape
    SHAPES: ClassVar[Mapping[str, Sequence[tuple[int, ...]]]]  # the panel's shapes, for "cpu" and "cuda"
    KERNEL: ClassVar[Kernel[Any]]  # the functions' dispatcher. The config key "tile" is for Numba, the rest for Triton
    RECORDED: ClassVar[str | None] = None  # a shipped report that has sweeps of this kernel
    FLOOR: ClassVar[str] = "copy"  # the floor's label in reports
    TOLERANCE: ClassVar[Any] = 1e-5  # as docs/api.md promises

    def __init_subclass__(cls) -> None:
        BENCHMARKS.update(dict.fromkeys(vars(cls).get("FUNCTIONS", ()), cls))

    def __init__(self, kernel: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        if kernel not in self.FUNCTIONS:
            raise ValueError(f"kernel must be one of {list(self.FUNCTIONS)}, got {kernel!r}")
        if dtype not in runtime.KERNEL_TYPES:
            raise TypeError(f"dtype must be one of {list(runtime.KERNEL_TYPES)}, got {dtype!r}")
        self.name, self.shape, self.dtype, self.device = kernel, check_shape(shape, self.AXES), dtype, device
        self.function, self._generator = self.FUNCTIONS[kernel], torch.Generator(device).manual_seed(0)
        self.label, args = f"{self.shape} {type_name(dtype)}", self.make_inputs()
        self.run(*args)  # so that a back end that fails to build has been disabled before we ask which one runs
        self.backend = runtime.select_backend(None, args[0].device, dtype)
        if self.backend != "torch":  # force the back end, so that a failing config raises and no fallback is timed
            self.function = functools.partial(self.function, backend=self.backend)
        configs = {key: self.KERNEL.config_space[key] for key in self.config_keys(self.backend)}
        super().__init__(
            self.run, self.specification, {self.label: args}, configs, tolerance=type(self).TOLERANCE, name=kernel
        )
        self.args = self._checkers[self.label].args
        self.x, self.default = self.args[0], {key: self.default_config()[key] for key in configs}

    @staticmethod
    def dtypes(device: torch.device) -> Sequence[torch.dtype]:
        """Return the dtypes that the panel offers."""
        return runtime.KERNEL_TYPES

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device).to(self.dtype)

    def make_inputs(self) -> tuple[Tensor, ...]:
        return (self.randn(*self.shape),)

    def run(self, *args: Any, **config: int) -> Any:
        return self.function(*args, config=config)

    def specification(self, *args: Any) -> Any:
        return self.function(*args, backend="torch")

    def default_config(self) -> Config:
        return self.KERNEL.default_config

    def tuning_key(self) -> str:
        """Return the name under which `accelerate` looks for this kernel's stored config, or "" if it does not."""
        return self.name

    def make_launch(self, config: Config) -> Any:
        """Return the Triton `Launch`, so that `cross_compile` can build it for other cards."""
        return self.KERNEL.module("triton").make_launch(self.x, self.x, config)

    def example(self) -> str:
        """Return the arguments of a call, as source code."""
        return self._source("randn", *self.shape)

    def _source(self, factory: str, *shape: int) -> str:
        options = f", dtype={self.dtype}" * (self.dtype != torch.float32) + ', device="cuda"' * self.x.is_cuda
        return f"torch.{factory}({', '.join(map(str, shape))}{options})"

    def bytes_moved(self) -> int | None:
        """Return the bytes that the kernel must read and write, or None if it is not memory-bound."""
        return 2 * self.x.nbytes

    def flops(self) -> Flops:
        """Return the kernel's FLOPs. The reference does different work from the kernel, so a subclass counts them."""
        return Flops()

    def _count_work(self, checker: Checker) -> tuple[Flops, float]:
        return self.flops(), self.bytes_moved() or 2 * self.x.nbytes

    def measure(self, functions: Mapping[str, Function], seconds: float) -> dict[str, Timing]:
        return self._measure(functions, self.label, seconds)

    def _wall_times(self, functions: Mapping[str, Function], label: str, seconds: float) -> dict[str, Timing]:
        calls = {name: functools.partial(function, *self.args) for name, function in functions.items()}
        return measure(calls, self.device, seconds=seconds)

    def _error(self, found: InputCheck) -> float:
        return float(f"{found.error:.2g}")

    def require(self, function: Function | None = None) -> float:
        """Check our kernel, or another function, and return its error. Raises WrongResult if the check fails."""
        found = self._checkers[self.label].check(function or self.run, self.label, self.card, False)
        if not found.ok:
            raise WrongResult(f"{self.name} was not timed. {found}")
        return self._error(found)

    def check_and_time(
        self,
        comparison: Comparison,
        baselines: Mapping[str, Function],
        options: Options,
        *,
        compare_results: bool = True,
    ) -> Comparison:
        """Check our kernel, then time the baselines, the kernel and the floor. Fill in `comparison`, and return it.

        `compare_results` adds each baseline's error, and on a GPU the peak memory of each contender.
        """
        checker, functions = self._checkers[self.label], {**baselines, "workbench": self.run}
        if compare_results:
            comparison.errors |= {name: self._error(checker.measure_error(each)) for name, each in baselines.items()}
        comparison.errors["workbench"] = self.require()
        comparison.timings |= self.measure({**functions, self.FLOOR: self._floor(self.label)}, options.seconds)
        if self.bytes_moved():
            comparison.fields["bytes"] = self.bytes_moved()
        if compare_results and self.x.is_cuda:
            calls = {name: functools.partial(function, *self.args) for name, function in functions.items()}
            comparison.fields["peak_bytes"] = {name: peak_bytes(call, self.device) for name, call in calls.items()}
        if options.sweep:
            comparison.fields["sweep"] = self.sweep_points()
        return comparison

    def sweep_points(self) -> list[dict[str, Any]]:
        """Run a sweep, and return it in a report's format: for each config, one dict of the config and its timing."""
        points = []
        for row in self._sweep_rows([self.label]):
            if row.timing is None:
                raise WrongResult(f"{self.name} was not timed with {row.config}. {row.reason}")
            points += [{**row.config, **row.timing}] * bool(row.config)
        return points

    @classmethod
    def config_keys(cls, backend: str) -> tuple[str, ...]:
        keys = () if backend == "torch" else cls.KERNEL.config_space
        return tuple(key for key in keys if (key == "tile") == (backend == "numba"))

    def cross_compile(self, config: Config, card: str) -> TritonKernel:
        """Return our Triton kernel, compiled for a card that need not be present."""
        if problem := runtime.import_problem("triton"):
            raise runtime.BackendError(problem)
        if runtime.interpreting():
            raise runtime.BackendError("TRITON_INTERPRET is set, so Triton compiles nothing")
        from ...kernels._common.triton_internals import gpu_target

        launch = self.make_launch({**self.default_config(), **config})
        return inspect_kernel(launch.compile(gpu_target(CARDS[card].architecture)), card, launch.grid, 0)


def benchmark_class(kernel: str) -> type[BuiltinBenchmark]:
    if not isinstance(kernel, str) or kernel not in BENCHMARKS:
        raise ValueError(f"kernel must be one of {list(BENCHMARKS)}, or a KernelBenchmark, got {kernel!r}")
    return BENCHMARKS[kernel]
