"""`workbench bench timing`: the kernels of word timestamps, our median filter and DTW, against Whisper's."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ...kernels import dtw, median
from ...kernels._common.validation import Config
from ..baselines import start_numba_threads
from ..check import Function
from ..runner import Comparison, Options, Suite
from .builtin import BuiltinBenchmark, benchmark_class

WIDTH = 7  # of Whisper's median filter


class MedianBenchmark(BuiltinBenchmark):
    FUNCTIONS: ClassVar = {"median_filter": median.median_filter}
    KERNEL, AXES, RECORDED = median.KERNEL, "heads, tokens, frames", "timing-h100"
    SHAPES: ClassVar = {"cpu": [(4, 100, 1500), (10, 224, 1500)], "cuda": [(10, 224, 1500), (320, 224, 1500)]}
    TOLERANCE = 0

    def specification(self, x: Tensor) -> Tensor:
        return torch.stack([median.median_filter(head, WIDTH, backend="torch") for head in x])

    def run(self, *args: Any, **config: int) -> Tensor:
        return self.function(*args, WIDTH, config=config)

    def example(self) -> str:
        return f"{super().example()}, {WIDTH}"

    def make_launch(self, config: Config) -> Any:
        return self.KERNEL.module("triton").make_launch(self.x, self.x, WIDTH, config)

    def _baselines(self) -> dict[str, Function]:
        from whisper import timing

        return {"Whisper": lambda x: timing.median_filter(x, WIDTH)}


class DtwBenchmark(BuiltinBenchmark):
    """Times `dtw` until the paths are on the host, where Whisper leaves them. A batch's paths arrive in one copy."""

    FUNCTIONS: ClassVar = {"dtw": dtw.dtw}
    KERNEL, AXES, RECORDED = dtw.KERNEL, "batch, rows, columns", "timing-h100"
    SHAPES: ClassVar = {
        "cpu": [(1, 224, 1500), (1, 448, 1500), (8, 224, 1500)],
        "cuda": [(1, 224, 1500), (64, 224, 1500)],
    }

    _measure = BuiltinBenchmark._wall_times

    def specification(self, x: Tensor) -> Tensor:
        return torch.cat(dtw.dtw(list(x.cpu()), backend="torch"), 1)

    def run(self, *args: Any, **config: int) -> Tensor:
        paths = self.function(*args, config=config)
        return (paths[0] if len(paths) == 1 else torch.cat(paths, 1)).cpu()

    def make_launch(self, config: Config) -> Any:
        return self.KERNEL.module("triton").make_launch(self.x, config)[0]

    def _baselines(self) -> dict[str, Function]:
        from whisper import timing

        start_numba_threads()
        return {"Whisper": lambda x: [timing.dtw(cost.float()) for cost in x]}

    def bytes_moved(self) -> None:
        """Return None, as DTW is bound by the latency of its chain of additions, and not by memory."""


def _against_whisper(options: Options, kernel: str, shape: tuple[int, ...]) -> Comparison:
    threads = torch.get_num_threads()
    # On a GPU, Whisper's DTW fills a matrix on the host, which is fastest with one thread.
    torch.set_num_threads(1 if options.on_gpu else threads)
    try:
        benchmark = benchmark_class(kernel)(kernel, shape, torch.float32, options.device)
        comparison = Comparison(kernel, benchmark.x)
        return benchmark.check_and_time(comparison, benchmark._baselines(), options, compare_results=False)
    finally:
        torch.set_num_threads(threads)


SUITE = Suite(
    quick=[(_against_whisper, "dtw", (2, 20, 90)), (_against_whisper, "median_filter", (2, 20, 90))],
    cpu=[(_against_whisper, "dtw", (1, 224, 1500)), (_against_whisper, "median_filter", (10, 224, 1500))],
    cuda=[
        (_against_whisper, "dtw", (1, 224, 1500)),
        (_against_whisper, "dtw", (64, 224, 1500)),
        (_against_whisper, "median_filter", (10, 224, 1500)),
        (_against_whisper, "median_filter", (320, 224, 1500)),
    ],
)
