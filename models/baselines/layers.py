"""The layers that AV-ConvTasNet and AV-TFGridNet share, on (batch, time, channel)."""

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from ..gaanet.layers import Conv, PReLU
from ..gaanet.ops.convolution import as_image, as_sequence
from ..settings import Settings


class VideoAdapterSettings(Settings):
    video_channels: int = Field(default=256, ge=1)
    video_blocks: int = Field(default=5, ge=0)


class DepthwiseConv(nn.Conv1d):
    """A dilated convolution of each channel, with three taps."""

    def __init__(self, channels: int, dilation: int = 1) -> None:
        super().__init__(channels, channels, 3, dilation=dilation, groups=channels)

    def forward(self, input: Tensor) -> Tensor:
        # Rows of `dilation` steps turn the dilated kernel into a dense one along the columns.
        (batch, length, channels), (dilation,) = input.shape, self.dilation
        rows = F.pad(input, (0, 0, 0, -length % dilation)) if length % dilation else input
        image = rows.reshape(batch, -1, dilation, channels).permute(0, 3, 1, 2)
        output = F.conv2d(image, self.weight[..., None], self.bias, padding=(1, 0), groups=channels)
        return output.permute(0, 2, 3, 1).flatten(1, 2)[:, :length]


class BatchNorm(nn.BatchNorm1d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(0, 1)).view_as(input)


class VideoAdapter(nn.Module):
    """Projects lip features, and adds temporal context with residual blocks."""

    def __init__(self, settings: VideoAdapterSettings, lip_features: int) -> None:
        super().__init__()
        channels, hidden = settings.video_channels, 2 * settings.video_channels
        self.projection = Conv(lip_features, channels, bias=False)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.ReLU(),
                BatchNorm(channels),
                Conv(channels, hidden, bias=False),
                nn.ReLU(),
                BatchNorm(hidden),
                DepthwiseConv(hidden),
                PReLU(),
                BatchNorm(hidden),
                Conv(hidden, channels, bias=False),
            )
            for _ in range(settings.video_blocks)
        )

    def forward(self, lips: Tensor) -> Tensor:
        video = self.projection(lips)
        for block in self.blocks:
            video = video + block(video)
        return video


class ConcatFusion(nn.Module):
    """A linear map of the concatenated audio and video, with the video interpolated to the audio.

    The video is projected at its own frame rate, which is equivalent and much cheaper.
    """

    def __init__(self, audio_channels: int, video_channels: int, bias: bool) -> None:
        super().__init__()
        self.sizes = [audio_channels, video_channels]
        self.linear = nn.Linear(audio_channels + video_channels, audio_channels, bias)

    def forward(self, audio: Tensor, video: Tensor) -> Tensor:
        """Fuse `audio`, (batch, time, [band,] channel), and `video`, (batch, frame, channel)."""
        audio_weight, video_weight = self.linear.weight.split(self.sizes, dim=1)
        projected = as_image(F.linear(video, video_weight, self.linear.bias))
        shift = as_sequence(F.interpolate(projected, (audio.shape[1], 1), mode="bilinear"))
        return F.linear(audio, audio_weight) + (shift if audio.ndim == 3 else shift.unsqueeze(2))
