"""`workbench bench timing`: the kernels of word timestamps, our median filter and DTW, against Whisper's."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...kernels import dtw, load_backend, median
from ...kernels._common.validation import Config
from ..baselines import start_numba_threads
from ..kernel_benchmark import Contenders, KernelBenchmark, benchmark_class
from ..report import Case

WIDTH = 7  # of Whisper's median filter


class MedianBenchmark(KernelBenchmark):
    KERNELS: ClassVar = {"median_filter": median.median_filter}
    AXES, CONFIG_SPACE, RECORDED = "heads, tokens, frames", median.CONFIG_SPACE, "timing-h100"
    SHAPES: ClassVar = {"cpu": [(4, 100, 1500), (10, 224, 1500)], "cuda": [(10, 224, 1500), (320, 224, 1500)]}

    def reference(self) -> Tensor:
        return torch.stack([median.median_filter(head, WIDTH, backend="torch") for head in self.x])

    def run(self, config: Config | None = None) -> Tensor:
        return self.function(self.x, WIDTH, config=config)

    def default_config(self) -> dict[str, int]:
        return median.DEFAULT_CONFIG

    def make_launch(self, config: Config) -> Any:
        return load_backend(median.__name__, "triton").make_launch(self.x, self.x, WIDTH, config)

    def baselines(self) -> Contenders:
        from whisper import timing

        return {"Whisper": lambda: timing.median_filter(self.x, WIDTH)}


class DtwBenchmark(KernelBenchmark):
    """Timed until the paths are on the host, where Whisper leaves them. A batch's paths arrive in one copy."""

    KERNELS: ClassVar = {"dtw": dtw.dtw}
    AXES, CONFIG_SPACE, RECORDED, HOST_TIME = "batch, rows, columns", dtw.CONFIG_SPACE, "timing-h100", True
    SHAPES: ClassVar = {
        "cpu": [(1, 224, 1500), (1, 448, 1500), (8, 224, 1500)],
        "cuda": [(1, 224, 1500), (64, 224, 1500)],
    }

    def reference(self) -> Tensor:
        return torch.cat(dtw.dtw(list(self.x.cpu()), backend="torch"), 1)

    def run(self, config: Config | None = None) -> Tensor:
        paths = self.function(self.x, config=config)
        return (paths[0] if len(paths) == 1 else torch.cat(paths, 1)).cpu()

    def default_config(self) -> dict[str, int]:
        return dtw.DEFAULT_CONFIG

    def make_launch(self, config: Config) -> Any:
        return load_backend(dtw.__name__, "triton").make_launch(self.x, config)[0]

    def baselines(self) -> Contenders:
        from whisper import timing

        start_numba_threads()
        return {"Whisper": lambda: [timing.dtw(cost.float()) for cost in self.x]}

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
                case = benchmark.case(benchmark.baselines(), 0.1 if quick else 1, compare_results=False)
                yield case | ({"sweep": list(benchmark.sweep())} if sweep else {})
    finally:
        torch.set_num_threads(threads)
