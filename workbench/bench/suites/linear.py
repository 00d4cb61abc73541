"""Times `linear`'s GEMV kernel against BLAS, as the number of rows grows. It is part of `workbench bench decode`."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ... import runtime
from ...graph.cuda_graphs import GraphCache, GraphedCall
from ...kernels import linear
from ...kernels._common.validation import Config
from ..check import Function
from ..kernel_benchmark import KernelBenchmark
from ..report import WrongResult
from ..roofline import LARGER_THAN_CACHE, Flops, bandwidth_floor
from ..runner import Comparison, Options
from ..timing import Timing, measure, scaled
from .builtin import BuiltinBenchmark

ROWS = (1, 2, 3, 4, 8, 16, 64)
LAYERS = ((1, 1280, 1280), (1, 5120, 1280), (1, 1280, 5120), (1, 51866, 1280))  # from large-v3's decoder


class LinearBenchmark(BuiltinBenchmark):
    """Times `linear` on copies of the weight in turn, so that each is read from DRAM, as in a real decode step."""

    FUNCTIONS: ClassVar = {"linear": linear.linear}
    KERNEL, AXES, RECORDED, FLOOR = linear.KERNEL, "rows, outputs, inputs", "decode-h100", "floor"
    # On a CPU the panel starts with a larger layer, as the smallest one's time is mostly overhead.
    SHAPES: ClassVar = {"cuda": LAYERS, "cpu": (*LAYERS[1:], LAYERS[0])}

    @staticmethod
    def dtypes(device: torch.device) -> Sequence[torch.dtype]:
        return [torch.float16 if device.type == "cuda" else torch.float32]

    def make_inputs(self) -> tuple[Tensor, ...]:
        rows, outputs, inputs = self.shape
        weight, self._pool = self.randn(outputs, inputs) / inputs**0.5, GraphCache(self.device, 1).pool
        self._all_rows = self.randn(max(rows, *ROWS), inputs)
        self._weights = [weight.clone() for _ in range(min(max(LARGER_THAN_CACHE // weight.nbytes, 2), 80))]
        return self._all_rows[:rows], weight, self.randn(outputs)

    def specification(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    def run(self, *args: Any, **config: int) -> Tensor:
        """Run our kernel, whatever the number of rows."""
        return self.function(*args, backend=runtime.select_backend(None, args[0].device, args[0].dtype), config=config)

    def example(self) -> str:
        rows, outputs, inputs = self.shape
        return f"{self._source('randn', rows, inputs)}, {self._source('randn', outputs, inputs)}"

    def default_config(self) -> dict[str, int]:
        return linear.default_config(self.shape[0], self.shape[2])

    def make_launch(self, config: Config) -> Any:
        gpu, y = self.KERNEL.module("triton"), self.x.new_empty(self.shape[:2])
        return gpu.make_gemv_launch(*self.args[:2], None, None, None, None, y, config)

    def _baselines(self) -> dict[str, Function]:
        return {"library": self.specification}

    def _floor(self, label: str) -> Function:
        """Return a function that reads the weight once."""
        return lambda x, weight, bias: weight.sum()

    def bytes_moved(self) -> int:
        return self.args[1].nbytes

    def flops(self) -> Flops:
        return Flops(0, 2 * len(self.x) * self.args[1].numel(), self.dtype)

    def _measure(
        self, functions: Mapping[str, Function], label: str, seconds: float, rows: int | None = None
    ) -> dict[str, Timing]:
        """Time each function from a CUDA graph, because Python's overhead would hide the kernel's time."""
        x = self._all_rows[: rows or len(self.x)]

        def over_all_weights(function: Function) -> Callable[[], None]:
            def cycle() -> None:
                for weight in self._weights:
                    function(x, weight, self.args[2])

            return functools.partial(GraphedCall(self._pool), cycle)

        cycles = {name: over_all_weights(function) for name, function in functions.items()}
        timings = measure(cycles, self.device, seconds=seconds, launches=False)
        return {name: scaled(timing, 1 / len(self._weights)) for name, timing in timings.items()}

    @functools.cached_property
    def _for_each_row_count(self) -> KernelBenchmark:
        inputs = {f"{rows} rows": (self._all_rows[:rows], *self.args[1:]) for rows in ROWS}
        return KernelBenchmark(self.run, self.specification, inputs, tolerance=self.TOLERANCE)

    def curve(self, config: Config | None) -> list[float]:
        """Return the median time for each of ROWS, using our kernel with `config`, or BLAS if `config` is None."""
        if config is not None and not (check := self._for_each_row_count.check(**config)):  # type: ignore[arg-type]
            raise WrongResult(f"linear was not timed. {check.reason}")
        function = self.specification if config is None else functools.partial(self.run, **config)
        return [self._measure({"": function}, self.label, 0.005, rows)[""]["median"] for rows in ROWS]


def against_blas(options: Options, shape: tuple[int, ...]) -> Iterator[Comparison]:
    """Time one row against BLAS and the floor, and then each of ROWS. With neither Triton nor Numba, yield nothing."""
    device = options.device
    if runtime.why_no_kernel(device, torch.float32):
        return
    benchmark = LinearBenchmark("linear", shape, LinearBenchmark.dtypes(device)[0], device)
    comparison = Comparison("linear", benchmark.x, shape=list(shape), rows=ROWS)
    configs = [{}, *benchmark._grid()] if options.sweep and options.on_gpu else [{}]
    comparison.fields["curves"] = [{"config": each, "medians": benchmark.curve(each)} for each in configs]
    comparison.fields["library"] = benchmark.curve(None)
    comparison.timings |= benchmark.measure({**benchmark._baselines(), "workbench": benchmark.run}, 0.1)
    comparison.timings["floor"] = bandwidth_floor(benchmark.bytes_moved(), device)
    yield comparison
