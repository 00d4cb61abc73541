"""The benchmark of `conv1d` for the tuning panel: a dilated layer of a vocoder, with its bias, residual and Snake."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import conv
from ...kernels._common.layout import channels_last
from ...kernels._common.validation import Config
from ...kernels.conv import op, tiling
from ...kernels.conv.weights import Geometry
from ..roofline import Flops
from .builtin import BuiltinBenchmark

DILATION = 3


class ConvBenchmark(BuiltinBenchmark):
    """Times `conv1d`. That includes packing the weight, which an accelerated model does separately."""

    FUNCTIONS: ClassVar = {"conv1d": conv.conv1d}
    KERNEL, AXES = conv.KERNEL, "channels, taps, time"
    SHAPES: ClassVar = {
        "cpu": [(96, 7, 8192), (384, 3, 1024)],
        "cuda": [(192, 11, 65536), (768, 3, 8192), (24, 11, 524288)],
    }
    TOLERANCE = None  # derive it from eager's error, as a GPU's float32 convolutions round to TF32

    def make_inputs(self) -> tuple[Tensor, ...]:
        channels, taps, length = self.shape
        x, residual = (channels_last(self.randn(1, channels, length)) for _ in range(2))
        weight = self.randn(channels, channels, taps) / (channels * taps) ** 0.5
        return x, weight, self.randn(channels), residual, self.randn(channels).abs() + 0.5

    def run(self, *args: Any, **config: int) -> Tensor:
        x, weight, bias, residual, alpha = args
        epilogue = {"residual": residual, "activation": "snake", "alpha": alpha}
        return self.function(x, weight, bias, 1, "same", DILATION, **epilogue, config=config)

    def specification(self, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, alpha: Tensor) -> Tensor:
        y = F.conv1d(x, weight, bias, 1, "same", DILATION) + residual
        return y + torch.sin(alpha[:, None] * y).square() / alpha[:, None]

    def example(self) -> str:
        channels, taps, length = self.shape
        return f"{self._source('randn', 1, channels, length)}, {self._source('randn', channels, channels, taps)}"

    def default_config(self) -> dict[str, int]:
        card = self.KERNEL.module("triton").card_of(self.device) if self.backend == "triton" else ["sm_90"]
        weight = tiling.pack(self.args[1], Geometry(dilation=DILATION))
        return tiling.default_config(weight, card[0]) | {"tile": op.DEFAULT_TILE}

    def tuning_key(self) -> str:
        channels, taps, length = self.shape
        weight = torch.zeros(channels, channels, taps, device=self.device)
        packed = op.pack(weight, Geometry(dilation=DILATION), self.dtype, self.backend)
        return op.layer_key(packed, op.Epilogue(), self.dtype, op.size_of(channels * length, self.device))

    def make_launch(self, config: Config) -> Any:
        gpu, weight = self.KERNEL.module("triton"), tiling.pack(self.args[1], Geometry(dilation=DILATION))
        return gpu.make_launch(self.x, weight, 0, 0, op.Epilogue(), self.x, self.x, config)

    def bytes_moved(self) -> int:
        return 3 * self.x.nbytes + self.args[1].nbytes

    def flops(self) -> Flops:
        return Flops(7 * self.x.numel(), 2 * self.args[1].numel() * self.shape[2], self.dtype)
