"""The discriminators, the losses and the step with which vocoders are trained, for benchmarks.

The layers have the sizes of HiFi-GAN's and UnivNet's papers, and the step follows BigVGAN's recipe.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

Maps = list[Tensor]  # one discriminator's feature maps, of which the last is its score


class _Stack(nn.Module):
    def __init__(self, layers: Sequence[nn.Module], norm: Callable[[Any], nn.Module] = weight_norm) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(norm, layers))

    def feature_maps(self, x: Tensor) -> Maps:
        *hidden, last = self.layers
        return [*[x := F.leaky_relu(layer(x), 0.1) for layer in hidden], last(x)]


class Period(_Stack):
    """Judges the samples that lie `period` apart."""

    def __init__(self, period: int, width: int = 32) -> None:
        sizes = 1, width, 4 * width, 16 * width, 32 * width, 32 * width
        layers = [nn.Conv2d(sizes[at], sizes[at + 1], (5, 1), (3 if at < 4 else 1, 1), (2, 0)) for at in range(5)]
        super().__init__([*layers, nn.Conv2d(sizes[-1], 1, (3, 1), padding=(1, 0))])
        self.period = period

    def forward(self, audio: Tensor) -> Maps:
        padded = F.pad(audio, (0, -audio.shape[2] % self.period), "reflect")
        return self.feature_maps(padded.view(audio.shape[0], 1, -1, self.period))


class Resolution(_Stack):
    """Judges a spectrogram."""

    window: Tensor

    def __init__(self, size: int, hop: int, window: int, width: int = 32) -> None:
        strided = [nn.Conv2d(width, width, (3, 9), (1, 2), (1, 4)) for _ in range(3)]
        ends = [nn.Conv2d(width, outputs, 3, padding=1) for outputs in (width, 1)]
        super().__init__([nn.Conv2d(1, width, (3, 9), padding=(1, 4)), *strided, *ends])
        self.size, self.hop = size, hop
        self.register_buffer("window", torch.ones(window))

    def forward(self, audio: Tensor) -> Maps:
        padded = F.pad(audio.to(self.window.dtype), [(self.size - self.hop) // 2] * 2, "reflect").squeeze(1)
        bins = torch.stft(padded, self.size, self.hop, len(self.window), self.window, center=False, return_complex=True)
        return self.feature_maps(torch.view_as_real(bins).norm(dim=-1).unsqueeze(1))


class Scale(_Stack):
    """Judges the waveform after `halvings` of its rate, with grouped convolutions. The full rate has spectral norm."""

    def __init__(self, halvings: int, width: int = 128) -> None:
        shapes = [(1, 1, 2, 4), (1, 2, 2, 16), (2, 4, 4, 16), (4, 8, 4, 16), (8, 8, 1, 16)]
        grouped = [nn.Conv1d(a * width, b * width, 41, stride, 20, groups=groups) for a, b, stride, groups in shapes]
        ends = nn.Conv1d(8 * width, 8 * width, 5, padding=2), nn.Conv1d(8 * width, 1, 3, padding=1)
        super().__init__(
            [nn.Conv1d(1, width, 15, padding=7), *grouped, *ends], weight_norm if halvings else spectral_norm
        )
        self.halvings = halvings

    def forward(self, audio: Tensor) -> Maps:
        for _ in range(self.halvings):
            audio = F.avg_pool1d(audio, 4, 2, 2)
        return self.feature_maps(audio)


class Discriminators(nn.Module):
    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, real: Tensor, generated: Tensor) -> list[tuple[Maps, Maps]]:
        return [(part(real), part(generated)) for part in self.parts]


def discriminators(kinds: Sequence[str], narrower: int = 1) -> list[nn.Module]:
    """Return a multi-"period", a multi-"resolution" or a multi-"scale" discriminator for each of `kinds`."""
    makers: dict[str, Callable[[], list[nn.Module]]] = {
        "period": lambda: [Period(period, 32 // narrower) for period in (2, 3, 5, 7, 11)],
        "resolution": lambda: [
            Resolution(*each, 32 // narrower) for each in ((1024, 120, 600), (2048, 240, 1200), (512, 50, 240))
        ],
        "scale": lambda: [Scale(halvings, max(128 // narrower, 16)) for halvings in range(3)],
    }
    return [Discriminators(makers[kind]()) for kind in kinds]


def with_weight_norm(generator: nn.Module) -> nn.Module:
    for layer in list(generator.modules()):
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            weight_norm(layer)
    return generator.train()


class Step:
    """Holds copies of a generator and its discriminators. A call trains them once, on the same batch every time."""

    def __init__(
        self, models: Sequence[nn.Module], x: Tensor, audio: Tensor, autocast: torch.dtype | None, **adam: Any
    ) -> None:
        self.models: list[Any] = copy.deepcopy(list(models))
        self.x, self.audio, self._autocast = x, audio, autocast
        judging = [parameter for model in self.models[1:] for parameter in model.parameters()]
        self.optimisers = [
            torch.optim.AdamW(each, 1e-4, (0.8, 0.99), **adam) for each in (judging, self.models[0].parameters())
        ]
        self._window = torch.hann_window(1024).to(audio)
        centres = torch.linspace(0, 1, 82) ** 2 * 512  # triangular bands that widen with frequency, as mel bands do
        self._bands = (
            (1 - (torch.arange(513) - centres[1:-1, None]).abs() / centres.diff()[1:, None].clamp(min=1))
            .relu()
            .to(audio)
        )

    def casting(self) -> Any:
        return torch.autocast(self.x.device.type, self._autocast, self._autocast is not None, cache_enabled=False)

    def _judge(self, generated: Tensor) -> list[tuple[Maps, Maps]]:
        return [pair for model in self.models[1:] for pair in model(self.audio, generated)]

    def _log_mel(self, audio: Tensor) -> Tensor:
        bins = torch.stft(
            audio.to(self.audio.dtype).flatten(0, -2), 1024, 256, window=self._window, return_complex=True
        )
        return (self._bands @ bins.abs()).clamp(min=1e-5).log()

    def _generate(self) -> Tensor:
        with self.casting():
            return self.models[0](self.x).view(self.audio.shape)

    def _discriminator_loss(self, generated: Tensor) -> Any:
        with self.casting():
            return sum(
                ((1 - real[-1]) ** 2).mean() + (fake[-1] ** 2).mean() for real, fake in self._judge(generated.detach())
            )

    def _generator_loss(self, generated: Tensor) -> Any:
        loss = 45 * F.l1_loss(self._log_mel(generated), self._log_mel(self.audio))
        with self.casting():
            for real, fake in self._judge(generated):
                matching = sum((a - b).abs().mean() for a, b in zip(real, fake, strict=True))
                loss = loss + ((1 - fake[-1]) ** 2).mean() + 2 * matching
        return loss

    def gradients(self) -> Tensor:
        """Return, as one vector, the gradients that the two updates of a step would get if neither changed a weight."""
        generated, found = self._generate(), list[Tensor]()
        for optimiser, loss in zip(self.optimisers, (self._discriminator_loss, self._generator_loss), strict=True):
            found += torch.autograd.grad(loss(generated), optimiser.param_groups[0]["params"])
        return torch.cat([each.flatten() for each in found])

    def __call__(self) -> None:
        with torch.enable_grad():
            generated = self._generate()
            for optimiser, loss in zip(self.optimisers, (self._discriminator_loss, self._generator_loss), strict=True):
                optimiser.zero_grad()
                loss(generated).backward()
                optimiser.step()
