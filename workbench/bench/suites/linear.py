"""Times `linear`'s GEMV kernel against BLAS, as the number of rows grows. It is part of `workbench bench decode`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...kernels import linear, load_backend
from ...kernels._common.validation import Config
from ...models._common.cuda_graphs import GraphCache, GraphedCall
from ..kernel_benchmark import Contenders, KernelBenchmark
from ..report import Case, new_case
from ..timing import Timing, measure, scaled

ROWS = (1, 2, 3, 4, 8, 16, 64)
_LARGER_THAN_CACHE = 256 << 20  # bytes


@functools.cache
def _time_per_byte(device: torch.device) -> Timing:
    size = _LARGER_THAN_CACHE * (4 if device.type == "cuda" else 1)
    source = torch.randint(256, (size,), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return scaled(measure({"": lambda: target.copy_(source)}, device, launches=False)[""], 1 / (2 * size))


def bandwidth_floor(size: int, device: torch.device) -> Timing:
    """The time to move `size` bytes at the bandwidth of a large copy (reads plus writes)."""
    return scaled(_time_per_byte(device), size)


class LinearBenchmark(KernelBenchmark):
    """Timings cycle through copies of the weight, so that each is read from DRAM, as in a real decode step."""

    KERNELS: ClassVar = {"linear": linear.linear}
    AXES, CONFIG_SPACE, RECORDED, FLOOR = "rows, outputs, inputs", linear.CONFIG_SPACE, "decode-h100", "floor"
    SHAPES: ClassVar = dict.fromkeys(  # the layers of large-v3's decoder
        ("cpu", "cuda"), ((1, 1280, 1280), (1, 5120, 1280), (1, 1280, 5120), (1, 51866, 1280))
    )

    def make_inputs(self) -> None:
        rows, outputs, inputs = self.shape
        self.weight, self.bias = self.randn(outputs, inputs) / inputs**0.5, self.randn(outputs)
        self._all_rows = self.randn(max(rows, *ROWS), inputs)
        self.x, self._pool = self._all_rows[:rows], GraphCache(self.device, 1).pool
        self._weights = [self.weight.clone() for _ in range(min(max(_LARGER_THAN_CACHE // self.weight.nbytes, 2), 80))]

    def reference(self) -> Tensor:
        return self.x.double() @ self.weight.double().T + self.bias

    def run(self, config: Config | None = None) -> Tensor:
        backend = "triton" if self.x.is_cuda else None
        return self.function(self.x, self.weight, self.bias, backend=backend, config=config)

    def default_config(self) -> dict[str, int]:
        return linear.default_config(self.shape[0], self.shape[2])

    def make_launch(self, config: Config) -> Any:
        gpu, y = load_backend(linear.__name__, "triton"), self.x.new_empty(self.shape[:2])
        return gpu.make_launch(self.x, self.weight, None, None, None, None, y, config)

    def baselines(self) -> Contenders:
        return {"library": lambda: torch.nn.functional.linear(self.x, self.weight, self.bias)}

    def floor(self) -> Tensor:
        """Reading the weight once."""
        return self.weight.sum()

    def bytes_moved(self) -> int:
        return self.weight.nbytes

    def measure(self, functions: Contenders, seconds: float = 0.25) -> dict[str, Timing]:
        """From a CUDA graph, because Python's overhead would hide the kernel's time."""

        def over_all_weights(function: Callable[[], Any]) -> Callable[[], None]:
            def cycle() -> None:
                for weight in self._weights:
                    self.weight = weight
                    function()

            return functools.partial(GraphedCall(self._pool), cycle)

        timings = super().measure({name: over_all_weights(each) for name, each in functions.items()}, seconds)
        return {name: scaled(timing, 1 / len(self._weights)) for name, timing in timings.items()}

    def curve(self, config: Config | None) -> list[float]:
        """The median time for each of ROWS: of our kernel with `config`, or of BLAS for None."""
        function = self.baselines()["library"] if config is None else functools.partial(self.run, config)
        medians, before = [], (self.x, self.exact)
        try:
            for rows in ROWS:
                self.x = self._all_rows[:rows]
                if config is not None:
                    self.exact = self.reference()
                    self.check(function())
                medians.append(self.measure({"": function}, 0.005)[""]["median"])
        finally:
            self.x, self.exact = before
        return medians


def crossover(library: Sequence[float], ours: Sequence[float]) -> int:
    """The number of rows up to which our kernel is faster, or 0.

    >>> crossover([5, 5, 5, 5, 5, 5, 5], [3, 4, 6, 4, 9, 9, 9])
    2
    """
    ahead = list(itertools.takewhile(lambda point: point[2] < point[1], zip(ROWS, library, ours, strict=True)))
    return ahead[-1][0] if ahead else 0


def case(shape: tuple[int, ...], device: torch.device, *, sweep: bool) -> Case:
    """One row against BLAS and the floor, and curves over ROWS. It needs a GPU with Triton."""
    benchmark = LinearBenchmark("linear", shape, torch.float16, device)
    timings = benchmark.measure({**benchmark.baselines(), "workbench": benchmark.run}, 0.1)
    timings["floor"] = bandwidth_floor(benchmark.bytes_moved(), device)
    curves = [{"config": each, "medians": benchmark.curve(each)} for each in [{}, *benchmark.configs() * sweep]]
    more = {"shape": list(shape), "rows": ROWS, "library": benchmark.curve(None), "curves": curves}
    return new_case("linear", benchmark.x, timings, {}, **more)
