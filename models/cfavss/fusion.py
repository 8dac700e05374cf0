"""Modules that fuse lip features into the audio grid."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..constants import SAMPLES_PER_FRAME
from ..tfgridnet.block import HeadProjection
from .settings import CoarseModelSettings


def get_aligned_video_frames(grid: Tensor, lips: Tensor, hop: int) -> Tensor:
    """Return the index of the video frame at the center of each audio frame."""
    centers = torch.arange(grid.shape[1], device=grid.device) * hop
    return (centers // SAMPLES_PER_FRAME).clamp(max=lips.shape[1] - 1)


class FAVA(nn.Module):
    """Cross-attention from each audio frame to nearby video frames, added to every band.

    Maps (batch, frame, band, channel) and (batch, video frame, lip channel) to the former's shape.
    """

    def __init__(self, settings: CoarseModelSettings) -> None:
        super().__init__()
        heads, bands, width = settings.heads, settings.bands, settings.lip_channels
        self.heads, self.hop, self.window = heads, settings.hop, settings.lip_window
        self.query = HeadProjection(settings.channels, heads, settings.query_channels, bands)
        self.key = nn.Linear(width, heads * settings.query_channels * bands, bias=False)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, bands * settings.channels)
        # The initial bias favors the aligned frame, so that lip sync need not be learned.
        distance = torch.arange(-self.window, self.window + 1.0).abs()
        self.offset_bias = nn.Parameter(-distance.repeat(heads, 1) / 2)

    def forward(self, grid: Tensor, lips: Tensor) -> Tensor:
        aligned = get_aligned_video_frames(grid, lips, self.hop)
        offsets = torch.arange(lips.shape[1], device=lips.device) - aligned[:, None]
        bias = self.offset_bias[:, offsets.clamp(-self.window, self.window) + self.window]
        bias = bias.masked_fill(offsets.abs() > self.window, -torch.inf)
        key, value = (
            projection(lips).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projection in (self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(self.query(grid), key, value, bias)
        return grid + self.output(attended.transpose(1, 2).flatten(2)).view_as(grid)


class FiLM(nn.Module):
    """The simultaneous video frame scales and shifts every band and channel. Shapes as in FAVA."""

    def __init__(self, settings: CoarseModelSettings) -> None:
        super().__init__()
        self.hop = settings.hop
        self.scale = nn.Linear(settings.lip_channels, settings.bands * settings.channels)
        self.shift = nn.Linear(settings.lip_channels, settings.bands * settings.channels)

    def forward(self, grid: Tensor, lips: Tensor) -> Tensor:
        lips = lips[:, get_aligned_video_frames(grid, lips, self.hop)]
        return grid * (1 + self.scale(lips).view_as(grid)) + self.shift(lips).view_as(grid)


class PairFusion(nn.Module):
    """Fuses each speaker's lips with the audio, joins the two results and reduces them.

    (batch, stream, frame, band, channel) and (batch, 2, video frame, lip channel) give one stream,
    or if symmetric one per speaker, each joined as (own, other) by the same weights.
    """

    def __init__(self, settings: CoarseModelSettings) -> None:
        super().__init__()
        self.symmetric = settings.symmetric
        fusion = FAVA if settings.fusion == "fava" else FiLM
        self.fusions = nn.ModuleList(fusion(settings) for _ in range(1 if self.symmetric else 2))
        self.reduce = nn.Linear(2 * settings.channels, settings.channels)
        # Initialized close to the identity, since all other layers of the network are residual.
        shares = torch.tensor([[1.0, 0.0] if self.symmetric else [0.5, 0.5]])
        with torch.no_grad():
            self.reduce.weight.add_(torch.kron(shares, torch.eye(settings.channels)))

    def forward(self, streams: Tensor, lips: Tensor) -> Tensor:
        if self.symmetric:
            grids = streams.expand(-1, 2, -1, -1, -1).flatten(0, 1)
            per_speaker = self.fusions[0](grids, lips.flatten(0, 1)).unflatten(0, (-1, 2))
            return self.reduce(torch.cat([per_speaker, per_speaker.flip(1)], dim=-1))
        fused = [fusion(streams[:, 0], lips[:, i]) for i, fusion in enumerate(self.fusions)]
        return self.reduce(torch.cat(fused, dim=-1)).unsqueeze(1)
