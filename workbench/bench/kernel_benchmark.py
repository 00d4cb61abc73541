"""`KernelBenchmark`: checks a kernel on one input against an exact reference, and only then times it."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import runtime
from ..kernels._common.validation import Config
from .report import Case, WrongResult, new_case
from .timing import Timing, measure, peak_bytes

Contenders = Mapping[str, Callable[[], Any]]
BENCHMARKS: dict[str, type["KernelBenchmark"]] = {}


class KernelBenchmark:
    """Defining a subclass registers its KERNELS, so that `TuningPanel(name)` has sliders and a sweep for them."""

    KERNELS: ClassVar[dict[str, Callable[..., Any]]]  # the functions, by name
    AXES: ClassVar[str]  # the meaning of the three sizes in a shape
    SHAPES: ClassVar[Mapping[str, Sequence[tuple[int, ...]]]]  # the panel's shapes, for "cpu" and "cuda"
    CONFIG_SPACE: ClassVar[Mapping[str, Sequence[int]]]  # "tile" is Numba's key, and all others are Triton's
    RECORDED: ClassVar[str | None] = None  # a shipped report that has sweeps of this kernel
    HOST_TIME: ClassVar[bool] = False  # whether timings include the host's time
    FLOOR: ClassVar[str] = "copy"  # the label of `floor` in reports

    def __init_subclass__(cls) -> None:
        BENCHMARKS.update(dict.fromkeys(vars(cls).get("KERNELS", ()), cls))

    def __init__(self, kernel: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        if kernel not in self.KERNELS:
            raise ValueError(f"kernel must be one of {list(self.KERNELS)}, got {kernel!r}")
        if len(shape) != 3 or min(shape) < 1:
            raise ValueError(f"shape must be three positive sizes ({self.AXES}), got {shape!r}")
        if dtype not in runtime.KERNEL_TYPES:
            raise TypeError(f"dtype must be one of {list(runtime.KERNEL_TYPES)}, got {dtype!r}")
        self.kernel, self.shape, self.dtype, self.device = kernel, tuple(shape), dtype, device
        self.function, self._generator = self.KERNELS[kernel], torch.Generator(device).manual_seed(0)
        self.make_inputs()
        self.exact, self._copy = self.reference(), torch.empty_like(self.x)
        self.run()  # so that a back end that fails to build has been disabled before we ask which one runs
        self.backend = runtime.select_backend(None, self.x.device, dtype)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device).to(self.dtype)

    def make_inputs(self) -> None:
        self.x = self.randn(*self.shape)

    def reference(self) -> Any:
        """The exact result for the inputs, usually in float64."""
        raise NotImplementedError

    def run(self, config: Config | None = None) -> Any:
        return self.function(self.x, config=config)

    def default_config(self) -> dict[str, int]:
        raise NotImplementedError

    def make_launch(self, config: Config) -> Any:
        """The Triton `Launch`, so that `resources` can compile it for other cards."""
        raise NotImplementedError("this benchmark has no make_launch")

    def baselines(self) -> Contenders:
        return {}

    def floor(self) -> Tensor:
        """A lower bound on the time: moving the input and the output once."""
        return self._copy.copy_(self.x)

    def bytes_moved(self) -> int | None:
        """For GB/s. None if the kernel is not memory-bound."""
        return 2 * self.x.nbytes

    def error(self, y: Any) -> float:
        return float(f"{(y - self.exact).abs().max():.2g}")

    def check(self, y: Any) -> float:
        """Returns the largest error, which must be 0 unless the reference is float64: then 1e-5 plus one rounding."""
        if self.exact.dtype != torch.float64:
            if not torch.equal(y, self.exact):
                raise WrongResult(f"{self.kernel} differs from its specification, so it was not timed")
        elif not ((y - self.exact).abs() <= 1e-5 + self.exact.abs() * (torch.finfo(y.dtype).eps / 2)).all():
            raise WrongResult(f"{self.kernel} is off by {self.error(y)} from float64, so it was not timed")
        return self.error(y)

    def measure(self, functions: Contenders, seconds: float = 0.25) -> dict[str, Timing]:
        return measure(functions, self.device, seconds=seconds, launches=self.HOST_TIME)

    def case(self, baselines: Contenders, seconds: float, *, compare_results: bool = True) -> Case:
        """Check our kernel, then time it between the baselines and the floor, as a case of a report.

        `compare_results` adds each baseline's error, and on a GPU the peak memory of each contender.
        """
        functions = {**baselines, "workbench": self.run}
        errors = {name: self.error(function()) for name, function in baselines.items() if compare_results}
        errors["workbench"] = self.check(self.run())
        case = new_case(self.kernel, self.x, self.measure({**functions, self.FLOOR: self.floor}, seconds), errors)
        case |= {"bytes": self.bytes_moved()} if self.bytes_moved() else {}
        if compare_results and self.x.is_cuda:
            case["peak_bytes"] = {name: peak_bytes(function, self.device) for name, function in functions.items()}
        return case

    def time(self, config: Config) -> dict[str, Any]:
        """Check one config, then time it with the baselines, the floor and the default config."""
        error = self.check(self.run(config))
        ours = {"default": self.run, "chosen": lambda: self.run(config)}
        return {"error": error, "timings": self.measure({**self.baselines(), self.FLOOR: self.floor, **ours})}

    @classmethod
    def config_keys(cls, backend: str) -> tuple[str, ...]:
        keys = () if backend == "torch" else cls.CONFIG_SPACE
        return tuple(key for key in keys if (key == "tile") == (backend == "numba"))

    def configs(self) -> list[dict[str, int]]:
        keys = self.config_keys(self.backend)
        grid = itertools.product(*(self.CONFIG_SPACE[key] for key in keys))
        return [dict(zip(keys, values, strict=True)) for values in grid]

    def sweep(self) -> Iterator[dict[str, Any]]:
        """Check and time every config. Each point holds the config's keys and its timing's."""
        seconds = 0.03 if self.device.type == "cuda" else 0.25  # CPU timings are noisier
        for config in self.configs():
            run = functools.partial(self.run, config)
            self.check(run())
            yield {**config, **self.measure({"": run}, seconds)[""]}

    def resources(self, config: Config, architecture: str) -> tuple[int, int]:
        """Registers and spilled bytes per thread, when compiled for a card that need not be present."""
        if problem := runtime.import_problem("triton"):
            raise runtime.BackendError(problem)
        if runtime.interpreting():
            raise runtime.BackendError("TRITON_INTERPRET is set, so Triton compiles nothing")
        from ..kernels._common.triton_internals import gpu_target, resources

        return resources(self.make_launch({**self.default_config(), **config}).compile(gpu_target(architecture)))


def benchmark_class(kernel: str) -> type[KernelBenchmark]:
    if kernel not in BENCHMARKS:
        raise ValueError(f"kernel must be one of {list(BENCHMARKS)}, got {kernel!r}")
    return BENCHMARKS[kernel]
