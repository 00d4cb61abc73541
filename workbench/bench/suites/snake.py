"""`workbench bench snake`: the forward Snake kernels, against their baselines and a copy."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ... import runtime
from ...graph.generators import PrivateDraws
from ...kernels._common.validation import Config
from ...kernels.snake import alias_free_snake, op, snake
from ...kernels.snake.variant import Variant
from ..baselines import NvidiaActivation, compiled
from ..bigvgan import Activation, SnakeBeta
from ..check import Function
from ..report import Case
from ..roofline import Flops
from ..runner import Comparison, Options, Row, Suite
from .builtin import BuiltinBenchmark

VARIANT = Variant(log_scale=True)  # BigVGAN's


class SnakeBenchmark(BuiltinBenchmark):
    FUNCTIONS: ClassVar = {"alias_free_snake": alias_free_snake, "snake": snake}
    KERNEL, AXES, RECORDED = op.KERNEL, "batch, channels, time", "snake-h100"
    SHAPES: ClassVar = {
        "cpu": [(1, 96, 32768), (1, 96, 65536), (1, 768, 1024), (1, 24, 65535)],
        "cuda": [(1, 96, 131072), (4, 96, 131072), (1, 768, 8192), (1, 24, 524287)],
    }

    def make_inputs(self) -> tuple[Tensor, ...]:
        x, self.alias_free = self.randn(*self.shape), self.name == "alias_free_snake"
        self.alpha, self.beta = 0.3 * self.randn(self.shape[1]), 0.3 * self.randn(self.shape[1])
        self.geometry = VARIANT.geometry(self.parameters())
        return x, self.alpha, self.beta

    def run(self, *args: Any, **config: int) -> Any:
        return self.function(*args, log_scale=True, config=config)

    def specification(self, x: Tensor, alpha: Tensor, beta: Tensor) -> Any:
        return self.function(x, alpha, beta, log_scale=True, backend="torch")

    def example(self) -> str:
        return f"{super().example()}, {self._source('zeros', self.shape[1])}, log_scale=True"

    def flops(self) -> Flops:
        return Flops(self.x.numel() * op.flops_per_output(self.geometry))

    def _baselines(self) -> dict[str, Function]:
        return {"eager": of_x(self.eager())}

    def default_config(self) -> dict[str, int]:
        return op.default_config(self.geometry, self.dtype)

    def make_launch(self, config: Config) -> Any:
        return op.KERNEL.module("triton").make_launch(self.x, self.x, self.parameters(), VARIANT, config)

    def parameters(self) -> tuple[Tensor, ...]:
        return (self.alpha, self.beta, *[op.default_filter(self.alpha.device, 2)] * 2 * self.alias_free)

    def eager(self) -> nn.Module:
        """Return BigVGAN's module, with this benchmark's α and β."""
        with PrivateDraws():
            module = (Activation if self.alias_free else SnakeBeta)(len(self.alpha)).to(self.alpha)
        act: Any = getattr(module, "act", module)
        act.alpha.data, act.beta.data = self.alpha, self.beta
        return module

    def direct(self, x: Tensor, *parameters: Tensor) -> Tensor:
        if self.backend != "triton":
            raise runtime.BackendError("it is a Triton kernel, and is timed only on a GPU")
        y = torch.empty_like(x)
        op.KERNEL.module("triton").make_direct_launch(x, y, self.parameters(), VARIANT).run()
        return y


def of_x(module: Callable[[Tensor], Tensor]) -> Function:
    """Wrap a module as a function of a benchmark's arguments. It ignores α and β, since the module holds its own."""
    return lambda x, *parameters: module(x)


@torch.no_grad()
def _forward(options: Options, kernel: str, shape: Sequence[int], dtype: torch.dtype) -> Comparison:
    benchmark = SnakeBenchmark(kernel, shape, dtype, options.device)
    eager: Any = benchmark.eager()
    makers: dict[str, Callable[[], Any]] = {"torch.compile": lambda: of_x(compiled(eager))}
    if benchmark.alias_free:
        makers["direct"] = lambda: benchmark.direct
    if benchmark.alias_free and options.nvidia and options.on_gpu:
        makers["NVIDIA"] = lambda: of_x(NvidiaActivation(eager))
    comparison = Comparison(kernel, benchmark.x)
    peers = comparison.build_peers(makers, *benchmark.args)
    if "direct" in peers:
        benchmark.require(benchmark.direct)
    return benchmark.check_and_time(comparison, {"eager": of_x(eager), **peers}, options)


def _one_sample_short(options: Options, kernel: str, shape: Sequence[int], dtype: torch.dtype) -> Comparison:
    """Time an input that is one sample shorter, so that its rows are not aligned. Its configs are not swept."""
    return _forward(options._replace(sweep=False), kernel, (*shape[:2], shape[2] - 1), dtype)


def compare(
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    *,
    kernel: str = "alias_free_snake",
    device: torch.device | str | None = None,
    nvidia: bool = False,
    seconds: float = 0.25,
) -> Case:
    """Check our kernel on one input, then time it against eager PyTorch, torch.compile, the direct kernel and a copy.

    `nvidia=True` adds NVIDIA's CUDA kernel, which needs nvcc, the `bigvgan` package and a minute to build.
    Returns a case as described in docs/benchmarks.md. What cannot run here is under "left_out", with the reason.
    """
    return _forward(Options(runtime.resolve_device(device), seconds, nvidia=nvidia), kernel, shape, dtype).record()


def _rows(shape: tuple[int, ...], dtype: torch.dtype) -> list[Row]:
    return [
        (_forward, "alias_free_snake", shape, dtype),
        (_one_sample_short, "alias_free_snake", shape, dtype),
        (_forward, "snake", shape, dtype),
    ]


SUITE = Suite(
    quick=_rows((1, 8, 4096), torch.float32),
    cpu=_rows((1, 96, 65536), torch.float32),
    cuda=_rows((4, 96, 131072), torch.float32) + _rows((4, 96, 131072), torch.bfloat16),
    seconds={"cpu": 2, "cuda": 0.25},  # CPU timings are noisier, so they need more samples
)
