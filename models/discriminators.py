"""The multi-period and multi-band discriminators of adversarial training."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from .settings import Settings
from .tfgridnet.stft import compute_stft

PERIODS = (2, 3, 5, 7, 11)

FFT_SIZES = (2048, 1024, 512)
_INNER_BAND_EDGES = (0.1, 0.25, 0.5, 0.75)


class DiscriminatorOutput(NamedTuple):
    """One discriminator's scores and feature maps. The first axis of each is the batch."""

    scores: Tensor
    features: list[Tensor]


def build_convolution(
    inputs: int, outputs: int, kernel: tuple[int, int], stride: tuple[int, int] = (1, 1)
) -> nn.Module:
    padding = (kernel[0] // 2, kernel[1] // 2)
    return weight_norm(nn.Conv2d(inputs, outputs, kernel, stride, padding))


def compute_feature_maps(layers: Iterable[nn.Module], image: Tensor) -> list[Tensor]:
    """Return the activation after each of `layers`."""
    activations = []
    for layer in layers:
        if image.is_cuda:  # cuDNN would convert to this layout and back in each convolution
            image = image.contiguous(memory_format=torch.channels_last)
        activations.append(image := F.leaky_relu(layer(image), 0.1))
    return activations


class PeriodDiscriminator(nn.Module):
    """Discriminates (batch, time), folded into columns of every `period`-th sample."""

    def __init__(self, period: int, width: int) -> None:
        super().__init__()
        self.period = period
        channels = [1, width, 4 * width, 16 * width, 32 * width, 32 * width]
        self.layers = nn.ModuleList(
            build_convolution(channels[i], channels[i + 1], (5, 1), (stride, 1))
            for i, stride in enumerate((3, 3, 3, 3, 1))
        )
        self.score = build_convolution(channels[-1], 1, (3, 1))

    def forward(self, signal: Tensor) -> DiscriminatorOutput:
        padded = F.pad(signal, (0, -signal.shape[-1] % self.period))
        features = compute_feature_maps(
            self.layers, padded.reshape(len(signal), 1, -1, self.period)
        )
        return DiscriminatorOutput(self.score(features[-1]), features)


class BandDiscriminator(nn.Module):
    """Discriminates the complex spectrum of (batch, time), with separate layers for five bands."""

    def __init__(self, fft_size: int, width: int) -> None:
        super().__init__()
        self.fft_size = fft_size
        self.edges = [int(edge * (fft_size // 2 + 1)) for edge in _INNER_BAND_EDGES]
        self.bands = nn.ModuleList(_build_band_layers(width) for _ in range(len(self.edges) + 1))
        self.score = build_convolution(width, 1, (3, 3))

    def forward(self, signal: Tensor) -> DiscriminatorOutput:
        planes = compute_stft(signal, self.fft_size, self.fft_size // 4).movedim(-1, 1)
        by_band = [
            compute_feature_maps(layers.children(), band)
            for layers, band in zip(self.bands, planes.tensor_split(self.edges, -1), strict=True)
        ]
        features = [torch.cat(depth, dim=-1) for depth in zip(*by_band, strict=True)]
        return DiscriminatorOutput(self.score(features[-1]), features)


def _build_band_layers(width: int) -> nn.ModuleList:
    halving = [build_convolution(width, width, (3, 9), (1, 2)) for _ in range(3)]
    return nn.ModuleList(
        [build_convolution(2, width, (3, 9)), *halving, build_convolution(width, width, (3, 3))]
    )


class EnsembleSettings(Settings):
    """A width is the channel count of the first layer; the later ones follow in proportion."""

    period_width: int = Field(default=32, ge=1)
    band_width: int = Field(default=32, ge=1)


class DiscriminatorEnsemble(nn.Module):
    """The multi-period and multi-band discriminators: (batch, time) -> eight outputs."""

    def __init__(self, settings: EnsembleSettings) -> None:
        super().__init__()
        self.periods = nn.ModuleList(
            PeriodDiscriminator(period, settings.period_width) for period in PERIODS
        )
        self.bands = nn.ModuleList(
            BandDiscriminator(fft_size, settings.band_width) for fft_size in FFT_SIZES
        )

    def forward(self, signal: Tensor) -> list[DiscriminatorOutput]:
        return [discriminator(signal) for discriminator in (*self.periods, *self.bands)]
