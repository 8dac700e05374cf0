"""Audio-visual fusion at the top of the pyramids. Sequences are (batch, time, channel)."""

from typing import NamedTuple

from torch import Tensor, nn

from .layers import Conv, ConvNorm, Dropout, DropPath
from .ops.resampling import resample_nearest
from .settings import GAANetSettings


class Guide(NamedTuple):
    """The conditioning input of one stream's top-down pass."""

    sequence: Tensor  # (batch, time, channel), at the coarsest rate
    token: Tensor | None  # (batch, 1, channel), with `gga`


class FeedForward(nn.Module):
    def __init__(self, channels: int, mlp: nn.Module, drop_path: float) -> None:
        super().__init__()
        self.context = ConvNorm(channels, channels, kernel=3)
        self.mlp = mlp
        self.drop_path = DropPath(drop_path)

    def forward(self, sequence: Tensor) -> Tensor:
        sequence = sequence + self.drop_path(self.context(sequence))
        return sequence + self.drop_path(self.mlp(sequence))


class CrossGate(nn.Module):
    """Adds the other stream to a stream, gated by the latter."""

    def __init__(self, channels: int, other_channels: int, kernel: int) -> None:
        super().__init__()
        self.gate = ConvNorm(channels, other_channels, kernel=kernel)
        self.project = ConvNorm(other_channels, channels, bias=True)

    def forward(self, sequence: Tensor, other: Tensor) -> Tensor:
        return sequence + self.project(
            resample_nearest(other, sequence.shape[1]) * self.gate(sequence).sigmoid()
        )


class PaperToken(nn.Module):
    """One stream's token by the paper's equations, from the time means of both streams."""

    def __init__(self, channels: int, other_channels: int, kernel: int) -> None:
        super().__init__()
        self.gate = Conv(other_channels, channels, kernel=kernel)
        self.feed_forward = nn.Sequential(
            ConvNorm(channels, 2 * channels),
            ConvNorm(2 * channels, bias=True),
            nn.ReLU(),
            ConvNorm(2 * channels, channels),
        )

    def forward(self, sequence: Tensor, other: Tensor) -> Tensor:
        return self.feed_forward(sequence + sequence * self.gate(other).sigmoid())


class Fusion(nn.Module):
    """Computes both streams' guides from the sums of their pyramids."""

    def __init__(self, settings: GAANetSettings) -> None:
        super().__init__()
        self.gga, self.released = settings.gga, settings.variant == "released"
        audio, video = settings.audio_channels, settings.video_channels
        self.to_audio = CrossGate(audio, video, kernel=3)
        self.to_video = CrossGate(video, audio, kernel=5)
        audio_mlp = nn.Sequential(
            ConvNorm(audio, 2 * audio),
            Conv(2 * audio, kernel=5),
            nn.ReLU(),
            Dropout(settings.dropout),
            ConvNorm(2 * audio, audio),
            Dropout(settings.dropout),
        )
        self.audio_ffn = FeedForward(audio, audio_mlp, settings.drop_path)
        self.video_ffn = FeedForward(video, ConvNorm(video, video, kernel=3), settings.drop_path)
        self.token_dropout = nn.Dropout(settings.token_dropout)
        if self.gga and self.released:
            self.to_audio_token = CrossGate(audio, video, kernel=3)
        elif self.gga:
            self.audio_token = PaperToken(audio, video, kernel=3)
            self.video_token = PaperToken(video, audio, kernel=5)

    def forward(self, audio: Tensor, video: Tensor) -> tuple[Guide, Guide]:
        fused_audio = self.audio_ffn(self.to_audio(audio, video))
        fused_video = self.video_ffn(self.to_video(video, audio))
        if not self.gga:
            return Guide(fused_audio, None), Guide(fused_video, None)
        audio_mean, video_mean = (
            self._compute_time_mean(audio, fused_audio),
            self._compute_time_mean(video, fused_video),
        )
        if self.released:
            audio_mean = self.to_audio_token(audio_mean, video_mean)
            audio_token = self.audio_ffn(audio_mean)
            video_token = self.video_ffn(self.to_video(video_mean, audio_mean))
        else:
            audio_token = self.audio_token(audio_mean, video_mean)
            video_token = self.video_token(video_mean, audio_mean)
        return (
            Guide(fused_audio, self.token_dropout(audio_token)),
            Guide(fused_video, self.token_dropout(video_token)),
        )

    def compute_audio_guide(self, audio: Tensor) -> Guide:
        fused = self.audio_ffn(audio)
        return Guide(fused, self._compute_time_mean(audio, fused) if self.gga else None)

    def _compute_time_mean(self, summary: Tensor, fused: Tensor) -> Tensor:
        return (fused if self.released else summary).mean(1, keepdim=True)
