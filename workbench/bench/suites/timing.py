"""`workbench bench timing`: the kernels of word timestamps, our median filter and DTW, against Whisper's."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...kernels import dtw, load_backend, median
from ...kernels._common.validation import Config
from ..baselines import start_numba_threads
from ..check import Function
from ..report import Case
from .builtin import BuiltinBenchmark, benchmark_class

WIDTH = 7  # of Whisper's median filter


class MedianBenchmark(BuiltinBenchmark):
    KERNELS: ClassVar = {"median_filter": median.median_filter}
    AXES, CONFIG_SPACE, RECORDED = "heads, tokens, frames", median.CONFIG_SPACE, "timing-h100"
    SHAPES: ClassVar = {"cpu": [(4, 100, 1500), (10, 224, 1500)], "cuda": [(10, 224, 1500), (320, 224, 1500)]}
    TOLERANCE = 0

    def specification(self, x: Tensor) -> Tensor:
        return torch.stack([median.median_filter(head, WIDTH, backend="torch") for head in x])

    def run(self, *args: Any, **config: int) -> Tensor:
        return self.function(*args, WIDTH, config=config)

    def example(self) -> str:
        return f"{super().example()}, {WIDTH}"

    def default_config(self) -> dict[str, int]:
        return median.DEFAULT_CONFIG

    def make_launch(self, config: Config) -> Any:
        return load_backend(median.__name__, "triton").make_launch(self.x, self.x, WIDTH, config)

    def _baselines(self) -> dict[str, Function]:
        from whisper import timing

        return {"Whisper": lambda x: timing.median_filter(x, WIDTH)}


class DtwBenchmark(BuiltinBenchmark):
    """Timed until the paths are on the host, where Whisper leaves them. A batch's paths arrive in one copy."""

    KERNELS: ClassVar = {"dtw": dtw.dtw}
    AXES, CONFIG_SPACE, RECORDED = "batch, rows, columns", dtw.CONFIG_SPACE, "timing-h100"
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

    def default_config(self) -> dict[str, int]:
        return dtw.DEFAULT_CONFIG

    def make_launch(self, config: Config) -> Any:
        return load_backend(dtw.__name__, "triton").make_launch(self.x, config)[0]

    def _baselines(self) -> dict[str, Function]:
        from whisper import timing

        start_numba_threads()
        return {"Whisper": lambda x: [timing.dtw(cost.float()) for cost in x]}

    def bytes_moved(self) -> None:
        """DTW is bound by the latency of its chain of additions, not by memory."""


def suite(device: torch.device, *, sweep: bool, quick: bool) -> Iterator[Case]:
    batches = {"dtw": (1, 64), "median_filter": (10, 320)}
    on_gpu, threads = device.type == "cuda", torch.get_num_threads()
    torch.set_num_threads(1 if on_gpu else threads)  # Whisper's GPU DTW fills a host matrix, fastest on one thread
    try:
        for kernel, sizes in batches.items():
            for shape in [(2, 20, 90)] if quick else [(size, 224, 1500) for size in sizes[: 1 + on_gpu]]:
                benchmark = benchmark_class(kernel)(kernel, shape, torch.float32, device)
                case = benchmark.case(benchmark._baselines(), 0.1 if quick else 1, compare_results=False)
                yield case | ({"sweep": benchmark.sweep_points()} if sweep else {})
    finally:
        torch.set_num_threads(threads)
