"""BigVGAN's generator with random weights, for benchmarks. It has BigVGAN's state dict and operators."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..graph.generators import PrivateDraws
from ..kernels.snake.filters import kaiser_sinc

# Channels after the first convolution, the upsampling rates, and whether it ends with a bias and tanh
SIZES = {
    "v2": (1536, (4, 4, 2, 2, 2, 2), False),
    "base": (512, (8, 8, 2, 2), True),
    "tiny": (128, (8, 8, 2, 2), True),
}
MELS = 100


class SnakeBeta(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(0.3 * torch.randn(channels))
        self.beta = nn.Parameter(0.3 * torch.randn(channels))

    def forward(self, x: Tensor) -> Tensor:
        alpha, beta = self.alpha[:, None].exp(), self.beta[:, None].exp()
        return x + 1.0 / (beta + 1e-9) * torch.sin(alpha * x).pow(2)


class _Filtering(nn.Module):
    filter: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("filter", kaiser_sinc(0.25, 0.3, 12).reshape(1, 1, 12))


class Upsample(_Filtering):
    def forward(self, x: Tensor) -> Tensor:
        taps, padded = self.filter.expand(x.shape[1], 1, 12), F.pad(x, (5, 5), mode="replicate")
        return (2 * F.conv_transpose1d(padded, taps, stride=2, groups=x.shape[1]))[..., 15:-15]


class Downsample(_Filtering):
    def forward(self, x: Tensor) -> Tensor:
        taps, padded = self.filter.expand(x.shape[1], 1, 12), F.pad(x, (5, 6), mode="replicate")
        return F.conv1d(padded, taps, stride=2, groups=x.shape[1])


class Activation(nn.Module):
    """Computes the alias-free activation unfused. It is the eager baseline of every benchmark."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.upsample = Upsample()
        self.act = SnakeBeta(channels)
        self.downsample = nn.Sequential()
        self.downsample.add_module("lowpass", Downsample())

    def forward(self, x: Tensor) -> Tensor:
        return self.downsample(self.act(self.upsample(x)))


class Block(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.convs1, self.convs2 = (
            nn.ModuleList(nn.Conv1d(channels, channels, width, dilation=d, padding=d * (width // 2)) for d in dilations)
            for dilations in ((1, 3, 5), (1, 1, 1))
        )
        self.activations = nn.ModuleList(Activation(channels) for _ in range(6))

    def forward(self, x: Tensor) -> Tensor:
        activations = iter(self.activations)
        for first, second in zip(self.convs1, self.convs2, strict=True):
            inner = first(next(activations)(x))
            x = second(next(activations)(inner)) + x
        return x


class Generator(nn.Module):
    """Maps a mel spectrogram [B, 100, frames] to a waveform [B, 1, 256 · frames]."""

    def __init__(self, channels: int, rates: tuple[int, ...], tanh: bool) -> None:
        super().__init__()
        self.tanh = tanh
        self.conv_pre = nn.Conv1d(MELS, channels, 7, padding=3)
        self.ups, self.resblocks = nn.ModuleList(), nn.ModuleList()
        for rate in rates:
            self.ups.append(nn.Sequential(nn.ConvTranspose1d(channels, channels // 2, 2 * rate, rate, rate // 2)))
            channels //= 2
            self.resblocks.extend(Block(channels, width) for width in (3, 7, 11))
        self.activation_post = Activation(channels)
        self.conv_post = nn.Conv1d(channels, 1, 7, padding=3, bias=tanh)

    def forward(self, mel: Tensor) -> Tensor:
        x, blocks = self.conv_pre(mel), iter(self.resblocks)
        for up in self.ups:
            x = up(x)
            total = next(blocks)(x)
            total += next(blocks)(x)
            total += next(blocks)(x)
            x = total / 3
        x = self.conv_post(self.activation_post(x))
        return x.tanh() if self.tanh else x.clamp(-1, 1)


def vocoder(size: str = "base") -> nn.Module:
    """Return an unaccelerated 24 kHz BigVGAN. Its weights are seeded and random, so its output is noise.

    `size` is "v2" (112 M parameters), "base" (14 M) or "tiny" (base at a quarter of the width).
    """
    if size not in SIZES:
        raise ValueError(f"size must be one of {list(SIZES)}, got {size!r}")
    with PrivateDraws():
        return Generator(*SIZES[size]).eval()
