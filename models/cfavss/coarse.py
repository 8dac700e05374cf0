"""The coarse stage: from a mixture and two speakers' lips to each speaker with room and noise."""

import torch
from torch import Tensor, nn

from ..lips.front_end import LipSettings, build_front_end
from ..tfgridnet.block import GridBlock
from ..tfgridnet.encoder_decoder import Encoder, Head
from ..tfgridnet.stft import compress_spectrum, compute_std, compute_stft, to_log_magnitude
from .fusion import PairFusion
from .settings import CoarseModelSettings

_INPUT_POWER = 0.5


class LipContext(nn.Module):
    """Projects lip features (batch, frame, feature), and adds context from neighboring frames."""

    def __init__(self, features: int, channels: int) -> None:
        super().__init__()
        self.narrow = nn.Linear(features, channels)
        self.neighbours = nn.Conv1d(channels, channels, 5, padding=2)
        self.norm = nn.LayerNorm(channels)

    def forward(self, features: Tensor) -> Tensor:
        projected = self.narrow(features)
        return self.norm(projected + self.neighbours(projected.mT).mT.relu())


class CoarseSeparator(nn.Module):
    """The coarse stage. Output i corresponds to video i, at that speaker's scale in the mixture."""

    def __init__(self, settings: CoarseModelSettings, lips: LipSettings) -> None:
        super().__init__()
        self.settings = settings
        self.front_end = build_front_end(lips)
        self.lip_context = LipContext(self.front_end.features, settings.lip_channels)
        self.encoder = Encoder(settings, planes=1 if settings.input == "magnitude" else 2)
        self.blocks = nn.ModuleList(GridBlock(settings) for _ in range(settings.blocks))
        self.fusions = nn.ModuleList(PairFusion(settings) for _ in range(settings.blocks))
        self.heads = nn.ModuleList(
            Head(settings, speakers=1 if settings.symmetric else 2)
            for _ in range(settings.blocks if settings.progressive else 1)
        )

    def forward(self, mixture: Tensor, lips: Tensor) -> Tensor:
        """Map (batch, time) and (batch, 2, frame, ...) to estimates (batch, 2, time)."""
        return self.estimate_last_levels(mixture, lips, 1)[0]

    def estimate_last_levels(self, mixture: Tensor, lips: Tensor, count: int) -> Tensor:
        """Return the estimates of the last `count` heads, (level, batch, 2, time)."""
        scale = compute_std(mixture)
        spectrum = compute_stft(
            mixture.unsqueeze(1) / scale, self.settings.fft_size, self.settings.hop
        )
        lip_features = self.lip_context(self.front_end(lips.flatten(0, 1))).unflatten(0, (-1, 2))
        streams = self.encoder(self._to_input_planes(spectrum[:, 0])).unsqueeze(1)
        grids = []
        for block, fusion in zip(self.blocks, self.fusions, strict=True):
            streams = fusion(block(streams.flatten(0, 1)).view_as(streams), lip_features)
            grids.append(streams.flatten(0, 1))
        levels = [self.heads[i](grids[i], spectrum, mixture.shape[-1]) for i in range(-count, 0)]
        return torch.stack(levels) * scale

    def _to_input_planes(self, spectrum: Tensor) -> Tensor:
        if self.settings.input == "spectrum":
            return spectrum
        if self.settings.input == "compressed":
            return compress_spectrum(spectrum, _INPUT_POWER)
        return to_log_magnitude(spectrum)
