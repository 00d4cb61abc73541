"""`workbench bench filters`: the alias-free Snake with filters of other lengths, at both ratios, centred and causal."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.snake import alias_free_snake, reference
from ...kernels.snake.filters import kaiser_sinc
from ..baselines import compiled
from ..runner import Comparison, Options, Row, Suite
from .snake import SnakeBenchmark, of_x


class _Unfused(nn.Module):
    def __init__(self, *arguments: Any) -> None:
        super().__init__()
        self.arguments = arguments

    def forward(self, x: Tensor) -> Tensor:
        """Run BigVGAN's operations, in x's own type."""
        alpha, beta, up, down, ratio, causal = self.arguments
        u = reference.upsample(x, up, ratio, causal)
        return reference.downsample(reference.snake(u, alpha, beta, True).to(x.dtype), down, ratio, causal)


@torch.no_grad()
def _filter(
    options: Options, shape: tuple[int, ...], dtype: torch.dtype, up: int, down: int, ratio: int, causal: bool | str
) -> Comparison:
    taps = [kaiser_sinc(0.5 / ratio, 0.6 / ratio, count).to(options.device, dtype) for count in (up, down)]

    class Benchmark(SnakeBenchmark):
        def make_inputs(self) -> tuple[Tensor, ...]:
            self.function = functools.partial(alias_free_snake, up=taps[0], down=taps[1], ratio=ratio, causal=causal)
            return super().make_inputs()

    benchmark = Benchmark("alias_free_snake", shape, dtype, options.device)
    eager = _Unfused(benchmark.alpha, benchmark.beta, *taps, ratio, causal)
    name = f"{up} taps up, {down} down, ratio {ratio}" + f", causal={causal!r}" * bool(causal)
    comparison = Comparison(name, benchmark.x, filter={"up": up, "down": down, "ratio": ratio, "causal": causal})
    peers = comparison.build_peers({"torch.compile": lambda: of_x(compiled(eager))}, *benchmark.args)
    return benchmark.check_and_time(comparison, {"eager": of_x(eager), **peers}, options)


def _rows(shape: tuple[int, ...], dtype: torch.dtype, *filters: tuple[int, int, int, bool | str]) -> list[Row]:
    return [(_filter, shape, dtype, *each) for each in filters]


_CENTRED = [(taps, taps, ratio, False) for ratio in (2, 4) for taps in (4, 8, 12, 16, 24, 32)]
_OTHERS: list[Any] = [(12, 12, 2, True), (12, 12, 2, "down"), (32, 32, 2, True), (32, 32, 4, True)]
_OTHERS += [(6, 30, 4, False), (32, 4, 2, False)]
_EXTREMES: list[Any] = [(4, 4, 2, False), (12, 12, 2, True), (32, 32, 2, False), (32, 32, 4, False)]

SUITE = Suite(
    quick=_rows((1, 8, 4096), torch.float32, (8, 16, 4, True)),
    cpu=_rows((1, 96, 65536), torch.float32, *_EXTREMES),
    cuda=_rows((4, 96, 131072), torch.float32, *_CENTRED, *_OTHERS)
    + _rows((4, 96, 131072), torch.bfloat16, *_EXTREMES),
    seconds={"cpu": 2, "cuda": 0.15},
)
