"""`workbench bench snake`: the forward Snake kernels, against their baselines and a copy."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ... import runtime
from ...graph.generators import PrivateDraws
from ...kernels import load_backend
from ...kernels._common.validation import Config
from ...kernels.snake import alias_free_snake, op, snake
from ..baselines import NvidiaActivation, compiled, working_baselines
from ..bigvgan import Activation, SnakeBeta
from ..check import Checker, Function
from ..report import Case
from ..roofline import Flops
from .builtin import BuiltinBenchmark


class SnakeBenchmark(BuiltinBenchmark):
    KERNELS: ClassVar = {"alias_free_snake": alias_free_snake, "snake": snake}
    AXES, CONFIG_SPACE, RECORDED = "batch, channels, time", op.CONFIG_SPACE, "snake-h100"
    SHAPES: ClassVar = {
        "cpu": [(1, 96, 32768), (1, 96, 65536), (1, 768, 1024), (1, 24, 65535)],
        "cuda": [(1, 96, 131072), (4, 96, 131072), (1, 768, 8192), (1, 24, 524287)],
    }

    def make_inputs(self) -> tuple[Tensor, ...]:
        x, self.alias_free = self.randn(*self.shape), self.name == "alias_free_snake"
        self.alpha, self.beta = 0.3 * self.randn(self.shape[1]), 0.3 * self.randn(self.shape[1])
        return x, self.alpha, self.beta

    def run(self, *args: Any, **config: int) -> Any:
        return self.function(*args, log_scale=True, config=config)

    def specification(self, x: Tensor, alpha: Tensor, beta: Tensor) -> Any:
        return self.function(x, alpha, beta, log_scale=True, backend="torch")

    def example(self) -> str:
        return f"{super().example()}, {self._source('zeros', self.shape[1])}, log_scale=True"

    def _count_flops(self, checker: Checker) -> Flops:
        return Flops(self.x.numel() * op.flops_per_output(self.alias_free))

    def _baselines(self) -> dict[str, Function]:
        return {"eager": of_x(self.eager())}

    def default_config(self) -> dict[str, int]:
        return op.default_config(self.alias_free, self.dtype)

    def make_launch(self, config: Config) -> Any:
        return load_backend(snake.__module__, "triton").make_launch(self.x, self.x, self.parameters(), True, config)

    def parameters(self) -> tuple[Tensor, ...]:
        return (self.alpha, self.beta, *[op.default_filter(self.alpha.device)] * 2 * self.alias_free)

    def eager(self) -> nn.Module:
        """BigVGAN's module, with this benchmark's α and β."""
        with PrivateDraws():
            module = (Activation if self.alias_free else SnakeBeta)(len(self.alpha)).to(self.alpha)
        act: Any = getattr(module, "act", module)
        act.alpha.data, act.beta.data = self.alpha, self.beta
        return module

    def direct(self, x: Tensor, *parameters: Tensor) -> Tensor:
        if self.backend != "triton":
            raise runtime.BackendError("it is a Triton kernel, and is timed only on a GPU")
        y = torch.empty_like(x)
        load_backend(snake.__module__, "triton").make_direct_launch(x, y, self.parameters(), True).run()
        return y


def of_x(module: Callable[[Tensor], Tensor]) -> Function:
    """A module as a function of a benchmark's arguments. It holds α and β itself."""
    return lambda x, *parameters: module(x)


@torch.no_grad()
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
    benchmark = SnakeBenchmark(kernel, shape, dtype, runtime.resolve_device(device))
    eager: Any = benchmark.eager()
    makers: dict[str, Callable[[], Any]] = {"torch.compile": lambda: of_x(compiled(eager))}
    if benchmark.alias_free:
        makers["direct"] = lambda: benchmark.direct
    if benchmark.alias_free and nvidia and benchmark.x.is_cuda:
        makers["NVIDIA"] = lambda: of_x(NvidiaActivation(eager))
    baselines, left_out = working_baselines(makers, *benchmark.args)
    if "direct" in baselines:
        benchmark.require(benchmark.direct)
    return benchmark.case({"eager": of_x(eager), **baselines}, seconds) | {"left_out": left_out}


def suite(device: torch.device, *, sweep: bool, quick: bool, nvidia: bool = False) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    batch, channels, length = (1, 8, 4096) if quick else (4, 96, 131072) if on_gpu else (1, 96, 65536)
    dtypes = (torch.float32, torch.bfloat16) if on_gpu and not quick else (torch.float32,)
    seconds = 0.25 if on_gpu or quick else 2  # CPU timings are noisier, so they need more samples
    for dtype in dtypes:
        for kernel, samples in (("alias_free_snake", length), ("alias_free_snake", length - 1), ("snake", length)):
            shape = (batch, channels, samples)
            case = compare(shape, dtype, kernel=kernel, device=device, nvidia=nvidia, seconds=seconds)
            if sweep and samples == length:
                case["sweep"] = SnakeBenchmark(kernel, shape, dtype, device).sweep_points()
            yield case
