"""The encoder from spectra to the blocks' grid, and the head from the grid to waveforms."""

import torch
from torch import Tensor, nn

from .settings import GridSettings
from .stft import compute_istft


class GridConvolution(nn.Conv2d):
    """(batch, frame, bin, plane) -> (batch, frame, band, channel).

    The kernel reaches `reach` frames and bins each way, and never less than one stride.
    """

    def __init__(self, planes: int, channels: int, reach: int, stride: int) -> None:
        bins = max(reach, stride)
        kernel = (2 * reach + 1, 2 * bins + 1)
        super().__init__(planes, channels, kernel, stride=(1, stride), padding=(reach, bins))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(-1, 1)).movedim(1, -1)


class Encoder(nn.Module):
    """(batch, frame, bin, plane) -> (batch, frame, band, channel)"""

    def __init__(self, settings: GridSettings, planes: int) -> None:
        super().__init__()
        self.convolution = GridConvolution(planes, settings.channels, 1, settings.frequency_stride)
        self.norm = nn.GroupNorm(1, settings.channels)

    def forward(self, planes: Tensor) -> Tensor:
        return self.norm(self.convolution(planes).movedim(-1, 1)).movedim(1, -1)


class Head(nn.Module):
    """Predicts each speaker's spectrum, or a complex mask that starts near one, and inverts it."""

    def __init__(self, settings: GridSettings, speakers: int) -> None:
        super().__init__()
        self.hop, self.masks = settings.hop, settings.output == "mask"
        stride = settings.frequency_stride
        self.deconvolution = nn.ConvTranspose2d(
            settings.channels, 2 * speakers, (3, 2 * stride + 1), (1, stride), (1, stride)
        )
        if self.masks:
            with torch.no_grad():
                for parameter in self.deconvolution.parameters():
                    parameter.mul_(0.02)

    def forward(self, grid: Tensor, source: Tensor, length: int) -> Tensor:
        """Map (batch * stream, frame, band, channel) to (batch, stream * speaker, length).

        A mask applies to `source`, (batch, 1 or stream * speaker, frame, bin, 2).
        """
        planes = self.deconvolution(grid.movedim(-1, 1)).float()
        spectrum = planes.reshape(len(source), -1, 2, *planes.shape[-2:]).movedim(2, -1)
        if self.masks:
            mask = 1 + torch.view_as_complex(spectrum.contiguous())
            spectrum = torch.view_as_real(mask * torch.view_as_complex(source))
        return compute_istft(spectrum, self.hop, length)
