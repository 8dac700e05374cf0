"""Target-speaker refinement: from the mixture and both coarse estimates to dry speech."""

from typing import Literal, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from ..tfgridnet.block import GridBlock
from ..tfgridnet.encoder_decoder import GridConvolution, Head
from ..tfgridnet.settings import GridSettings
from ..tfgridnet.stft import compress_spectrum, compute_std, compute_stft


class RefinerSettings(GridSettings):
    blocks: int = Field(default=4, ge=1)
    context: Literal["attention", "stack"] = "attention"
    context_power: float = Field(default=0.5, gt=0, le=1)
    shared_context: bool = True  # one context encoder for both speakers

    @model_validator(mode="after")
    def _check_even_channels(self) -> Self:
        if self.channels % 2:
            raise ValueError(
                f"channels={self.channels} must be even: each speaker's context fills half of them"
            )
        return self


class Estimates(NamedTuple):
    coarse: Tensor  # (batch, 2, time)
    refined: Tensor  # (batch, 2, time)


def align_cue(cue: Tensor, mixture: Tensor) -> Tensor:
    """Reconstruct each frame of `mixture` by attention over the frames of `cue`, per plane.

    Both inputs and the result are (batch, frame, bin, 2).
    """
    cue, mixture = cue.movedim(-1, 1).contiguous(), mixture.movedim(-1, 1).contiguous()
    return ((mixture @ cue.mT).softmax(dim=-1) @ cue).movedim(1, -1)


class ContextEncoder(nn.Module):
    """Two compressed spectra, (batch, frame, bin, 2) -> (batch, frame, band, channel / 2)."""

    def __init__(self, settings: RefinerSettings) -> None:
        super().__init__()
        self.attends = settings.context == "attention"
        self.convolution = GridConvolution(4, settings.channels // 2, 3, settings.frequency_stride)

    def forward(self, cue: Tensor, mixture: Tensor) -> Tensor:
        context = align_cue(cue, mixture) if self.attends else cue
        return self.convolution(torch.cat([mixture, context], dim=-1)).relu()


class Refiner(nn.Module):
    """(batch, time) and coarse estimates (batch, 2, time) -> (batch, 2, time), at their scale."""

    def __init__(self, settings: RefinerSettings) -> None:
        super().__init__()
        self.settings = settings
        encoders = 1 if settings.shared_context else 2
        self.encoders = nn.ModuleList(ContextEncoder(settings) for _ in range(encoders))
        self.blocks = nn.Sequential(*(GridBlock(settings) for _ in range(settings.blocks)))
        self.head = Head(settings, speakers=2)

    def forward(self, mixture: Tensor, coarse: Tensor) -> Tensor:
        scale = compute_std(mixture)
        signals = torch.cat([mixture.unsqueeze(1), coarse], dim=1) / scale
        spectra = compute_stft(signals, self.settings.fft_size, self.settings.hop)
        mixed, first, second = compress_spectrum(spectra, self.settings.context_power).unbind(1)
        grid = torch.cat([self.encoders[0](first, mixed), self.encoders[-1](second, mixed)], dim=-1)
        return self.head(self.blocks(grid), spectra[:, 1:], mixture.shape[-1]) * scale


class CoarseToFine(nn.Module):
    """A frozen coarse stage and the refiner that follows it."""

    def __init__(self, coarse: nn.Module, settings: RefinerSettings) -> None:
        super().__init__()
        self.coarse = coarse.requires_grad_(False).eval()
        self.refiner = Refiner(settings)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.coarse.eval()
        return self

    def forward(self, mixture: Tensor, lips: Tensor) -> Estimates:
        with torch.no_grad():
            coarse = self.coarse(mixture, lips)
        return Estimates(coarse, self.refiner(mixture, coarse))
