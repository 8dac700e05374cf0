"""The TF-GridNet block: recurrence along frequency and time, and attention between frames."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..compilation import Checkpointable, Fusible
from .settings import GridSettings


class HeadProjection(nn.Module):
    """A pointwise projection, a PReLU and a norm over each frame, or each band of it, all per head.

    (batch, frame, band, channel) -> (batch, head, frame, band * head_channels)
    """

    def __init__(self, channels: int, heads: int, head_channels: int, bands: int) -> None:
        """The norm spans `bands` bands: all of them, or 1."""
        super().__init__()
        self.heads = heads
        self.linear = nn.Linear(channels, heads * head_channels)
        self.activation = nn.PReLU(heads)
        self.gain = nn.Parameter(torch.ones(heads, 1, bands * head_channels))
        self.bias = nn.Parameter(torch.zeros(heads, 1, bands * head_channels))

    def forward(self, grid: Tensor) -> Tensor:
        by_head = self.linear(grid).unflatten(-1, (self.heads, -1)).movedim(3, 1).flatten(3)
        groups = self.activation(by_head).reshape(len(grid), self.heads, -1, self.gain.shape[-1])
        normalized = F.layer_norm(groups, groups.shape[-1:])
        return torch.addcmul(self.bias, normalized, self.gain).view_as(by_head)


class FrameAttention(nn.Module):
    """Residual self-attention between whole frames, on (batch, frame, band, channel)."""

    def __init__(self, settings: GridSettings, norm_per_band: bool) -> None:
        super().__init__()
        channels, heads = settings.channels, settings.heads
        bands = 1 if norm_per_band else settings.bands
        self.query = HeadProjection(channels, heads, settings.query_channels, bands)
        self.key = HeadProjection(channels, heads, settings.query_channels, bands)
        self.value = HeadProjection(channels, heads, channels // heads, bands)
        self.output = HeadProjection(channels, 1, channels, bands)

    def forward(self, grid: Tensor) -> Tensor:
        attended = F.scaled_dot_product_attention(
            self.query(grid), self.key(grid), self.value(grid)
        )
        joined = attended.unflatten(-1, (grid.shape[2], -1)).movedim(1, 3).flatten(3)
        return grid + self.output(joined).view_as(grid)


class AxisRecurrence(Fusible):
    """A residual BLSTM over windows of positions, on (batch, row, position, channel)."""

    def __init__(self, settings: GridSettings) -> None:
        super().__init__()
        channels, hidden = settings.channels, settings.hidden
        self.size, self.hop = settings.unfold_size, settings.unfold_hop
        self.norm = nn.LayerNorm(channels)
        self.lstm = nn.LSTM(channels * self.size, hidden, batch_first=True, bidirectional=True)
        self.projection = (
            nn.Linear(2 * hidden, channels * self.size)
            if self.size == self.hop
            else nn.ConvTranspose1d(2 * hidden, channels, self.size, stride=self.hop)
        )

    def forward(self, grid: Tensor) -> Tensor:
        rows = self.norm(grid).flatten(0, 1)
        if self.fused and _is_autocast_to_bf16(grid.device):  # cuDNN serves the other precisions
            update = self._compute_update_fused(rows.to(torch.bfloat16))
        elif self.size == self.hop:
            states, _ = self.lstm(rows.unflatten(1, (-1, self.size)).flatten(2))
            update = self.projection(states)
        else:
            states, _ = self.lstm(rows.unfold(1, self.size, self.hop).flatten(2))
            update = self.projection(states.mT).mT
        return grid + update.reshape(grid.shape)

    def _compute_update_fused(self, rows: Tensor) -> Tensor:
        """Map (row, position, channel) to its update, with positions outermost in between."""
        from ..kernels.lstm import run_bidirectional_lstm

        stacked = (torch.stack(pair) for pair in zip(*self.lstm.all_weights, strict=True))
        input_weight, state_weight, input_bias, state_bias = stacked
        input_weight = input_weight.flatten(0, 1)
        if self.size != self.hop:  # its windows are channel-major
            input_weight = input_weight.unflatten(1, (-1, self.size)).mT.flatten(1)
        windows = rows.transpose(0, 1).unfold(0, self.size, self.hop).mT.flatten(2)
        projected = F.linear(windows.contiguous(), input_weight)
        states = run_bidirectional_lstm(projected, state_weight, input_bias + state_bias)
        if self.size == self.hop:
            return self.projection(states).transpose(0, 1)
        image, kernel = states[None].permute(0, 3, 1, 2), self.projection.weight[..., None]
        image = F.conv_transpose2d(image, kernel, self.projection.bias, (self.hop, 1))
        return image[0].permute(2, 1, 0)


def _is_autocast_to_bf16(device: torch.device) -> bool:
    enabled = torch.is_autocast_enabled(device.type)
    return enabled and torch.get_autocast_dtype(device.type) == torch.bfloat16


class GridBlock(Checkpointable):
    """Recurrence along frequency, then time, then attention; on (batch, frame, band, channel).

    It is ESPnet's V2 block, or with `norm_per_band` its V3 block.
    """

    def __init__(self, settings: GridSettings, norm_per_band: bool = False) -> None:
        super().__init__()
        self.size, self.hop = settings.unfold_size, settings.unfold_hop
        self.along_frequency = AxisRecurrence(settings)
        self.along_time = AxisRecurrence(settings)
        self.attention = FrameAttention(settings, norm_per_band)

    def forward(self, grid: Tensor) -> Tensor:
        _, frames, bands, _ = grid.shape
        front = self.size - self.hop
        grid = F.pad(
            grid, (0, 0, front, self._get_end_padding(bands), front, self._get_end_padding(frames))
        )
        grid = self.run_block(self.along_frequency, grid)[:, :, front : front + bands]
        grid = self.run_block(self.along_time, grid.transpose(1, 2)).transpose(1, 2)
        return self.run_block(self.attention, grid[:, front : front + frames].contiguous())

    def _get_end_padding(self, length: int) -> int:
        """Return the padding after an axis: as much as before it, rounded up to a whole window."""
        overlap = self.size - self.hop
        return overlap + -(length + 2 * overlap - self.size) % self.hop
