"""A separator of one's own: dilated convolutions that mask an STFT. See docs/extending.md."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from avsweep.trainables.separator import SeparatorRecipe, Settings

FFT_SIZE, HOP = 512, 320  # two steps for each video frame


class MaskSettings(Settings):
    channels: int = Field(default=96, ge=1)
    blocks: int = Field(default=4, ge=1, le=12)
    gated: bool = True  # the lips scale the audio features, besides shifting them


class MaskNetwork(nn.Module):
    def __init__(self, settings: MaskSettings, lip_features: int) -> None:
        super().__init__()
        self.gated, bins, width = settings.gated, FFT_SIZE // 2 + 1, settings.channels
        self.hear = nn.Sequential(nn.GroupNorm(1, bins), nn.Conv1d(bins, width, 1))
        self.see = nn.Sequential(
            nn.Conv1d(lip_features, width, 5, padding=2), nn.ReLU(), nn.Conv1d(width, 2 * width, 1)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.GroupNorm(1, width),
                nn.Conv1d(width, width, 3, padding=2**block, dilation=2**block),
                nn.ReLU(),
                nn.Conv1d(width, width, 1),
            )
            for block in range(settings.blocks)
        )
        self.mask = nn.Sequential(nn.Conv1d(width, bins, 1), nn.Sigmoid())

    def forward(self, mixture: Tensor, lips: Tensor) -> Tensor:
        """A mixture (batch, time) and lip features (batch, frame, feature) to (batch, time)."""
        window = torch.hann_window(FFT_SIZE, device=mixture.device).sqrt()
        spectrum = torch.stft(mixture, FFT_SIZE, HOP, window=window, return_complex=True)
        level = spectrum.abs() / (mixture.std(1)[:, None, None] + 1e-8)
        features = self.hear(level.log1p())
        gain, shift = F.interpolate(self.see(lips.mT), features.shape[2]).chunk(2, 1)
        features = shift + (features * (1 + gain) if self.gated else features)
        for block in self.blocks:
            features = features + block(features)
        masked = spectrum * self.mask(features).float()
        return torch.istft(masked, FFT_SIZE, HOP, window=window, length=mixture.shape[1])


class StftMask(SeparatorRecipe):
    settings = MaskSettings
    network = MaskNetwork
