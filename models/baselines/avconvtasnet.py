"""AV-ConvTasNet (Wu et al., 2019), in the form that ClearerVoice-Studio released."""

from typing import Literal

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from ..compilation import Checkpointable
from ..gaanet.filterbank import FourierFilterbank
from ..gaanet.layers import Conv, PReLU
from .layers import ConcatFusion, DepthwiseConv, VideoAdapter, VideoAdapterSettings


class AVConvTasNetSettings(VideoAdapterSettings):
    """The defaults are the released size. The letters are those of Conv-TasNet's paper."""

    filterbank: Literal["learned", "stft"] = "learned"
    window: int = Field(default=16, ge=4, multiple_of=4)  # L, in samples
    bases: int = Field(default=256, ge=1)  # N, of the learned filterbank
    bottleneck_channels: int = Field(default=256, ge=1)  # B
    hidden_channels: int = Field(default=512, ge=1)  # H
    blocks: int = Field(default=8, ge=1, le=16)  # X, in each repeat
    repeats: int = Field(default=4, ge=2)  # R; the video is fused after the first


class RectifiedFilterbank(nn.Module):
    """Learned filters with a hop of half a window, and non-negative coefficients."""

    def __init__(self, window: int, bases: int) -> None:
        super().__init__()
        self.window, self.hop, self.bases = window, window // 2, bases
        self.analysis = nn.Conv1d(1, bases, window, bias=False)
        self.synthesis = nn.Linear(bases, window, bias=False)

    def encode(self, waveform: Tensor) -> Tensor:
        """Map (batch, time) to (batch, step, basis)."""
        length = waveform.shape[1]
        padded = F.pad(waveform, (0, max(self.window - length, -length % self.hop)))
        return F.linear(padded.unfold(1, self.window, self.hop), self.analysis.weight[:, 0]).relu()

    def decode(self, coefficients: Tensor, samples: int) -> Tensor:
        """Map (batch, step, basis) to (batch, `samples`)."""
        first, second = self.synthesis(coefficients).float().split(self.hop, dim=2)
        overlapped = F.pad(first, (0, 0, 0, 1)) + F.pad(second, (0, 0, 1, 0))
        return overlapped.flatten(1)[:, :samples]

    def to_features(self, coefficients: Tensor) -> Tensor:
        return coefficients


class AVConvTasNet(Checkpointable):
    """Masks the mixture's coefficients with a temporal convolutional network."""

    def __init__(self, settings: AVConvTasNetSettings, lip_features: int) -> None:
        super().__init__()
        is_learned, channels = settings.filterbank == "learned", settings.bottleneck_channels
        self.filterbank = (
            RectifiedFilterbank(settings.window, settings.bases)
            if is_learned
            else FourierFilterbank(settings.window)
        )
        bases = self.filterbank.bases
        self.bottleneck = nn.Sequential(nn.LayerNorm(bases), Conv(bases, channels))
        self.repeats = nn.ModuleList(
            nn.ModuleList(_build_block(settings, 2**index) for index in range(settings.blocks))
            for _ in range(settings.repeats)
        )
        self.fusion = ConcatFusion(channels, settings.video_channels, bias=False)
        self.mask = Conv(channels, bases)
        if is_learned:
            for weight in filter(lambda parameter: parameter.ndim > 1, self.parameters()):
                nn.init.xavier_normal_(weight)
        else:  # a mask near one returns the mixture, so training starts from 0 dB of improvement
            self.mask.weight = nn.Parameter(0.1 * self.mask.weight)
            nn.init.ones_(self.mask.get_parameter("bias"))
        self.video = VideoAdapter(settings, lip_features)

    def forward(self, mixture: Tensor, lips: Tensor) -> Tensor:
        """Map `mixture` (batch, time) and lip features (batch, frame, feature) to (batch, time)."""
        encoded = self.filterbank.encode(mixture)
        audio = self.bottleneck(self.filterbank.to_features(encoded))
        for index, repeat in enumerate(self.repeats):
            if index == 1:
                audio = self.fusion(audio, self.video(lips))
            for block in repeat.children():
                audio = audio + self.run_block(block, audio)
        return self.filterbank.decode(self.mask(audio).relu() * encoded, mixture.shape[1])


def _build_block(settings: AVConvTasNetSettings, dilation: int) -> nn.Module:
    channels, hidden = settings.bottleneck_channels, settings.hidden_channels
    return nn.Sequential(
        Conv(channels, hidden),
        PReLU(),
        nn.LayerNorm(hidden),
        DepthwiseConv(hidden, dilation),
        PReLU(),
        nn.LayerNorm(hidden),
        Conv(hidden, channels),
    )
