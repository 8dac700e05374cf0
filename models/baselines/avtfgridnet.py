"""AV-TFGridNet (Pan et al., 2023), in the form that ClearerVoice-Studio released."""

from typing import Literal

from pydantic import Field
from torch import Tensor, nn

from ..tfgridnet.block import GridBlock
from ..tfgridnet.encoder_decoder import Encoder, Head
from ..tfgridnet.settings import GridSettings
from ..tfgridnet.stft import compute_std, compute_stft, to_log_magnitude
from .layers import ConcatFusion, VideoAdapter, VideoAdapterSettings


class AVTFGridNetSettings(GridSettings, VideoAdapterSettings):
    """The defaults are the released size."""

    fft_size: int = Field(default=256, ge=16)
    hop: int = Field(default=128, ge=1)
    input: Literal["spectrum", "magnitude"] = "spectrum"


class AVTFGridNet(nn.Module):
    """TF-GridNet V3 blocks, with the video fused before each."""

    def __init__(self, settings: AVTFGridNetSettings, lip_features: int) -> None:
        super().__init__()
        self.settings = settings
        self.video = VideoAdapter(settings, lip_features)
        self.encoder = Encoder(settings, planes=1 if settings.input == "magnitude" else 2)
        self.fusions = nn.ModuleList(
            ConcatFusion(settings.channels, settings.video_channels, bias=True)
            for _ in range(settings.blocks)
        )
        self.blocks = nn.ModuleList(
            GridBlock(settings, norm_per_band=True) for _ in range(settings.blocks)
        )
        self.head = Head(settings, speakers=1)

    def forward(self, mixture: Tensor, lips: Tensor) -> Tensor:
        """Map `mixture` (batch, time) and lip features (batch, frame, feature) to (batch, time)."""
        settings, video = self.settings, self.video(lips)
        spectrum = compute_stft(mixture, settings.fft_size, settings.hop, padding="reflect")
        if settings.input == "magnitude":
            grid = self.encoder(to_log_magnitude(spectrum / compute_std(mixture).unsqueeze(-1)))
        else:
            grid = self.encoder(spectrum)
        for fusion, block in zip(self.fusions, self.blocks, strict=True):
            grid = block(fusion(grid, video))
        return self.head(grid, spectrum.unsqueeze(1), mixture.shape[1])[:, 0]
