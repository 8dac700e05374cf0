"""A light lip encoder that trains with the separator and needs no pretrained weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..constants import LIP_PIXELS

POOLING = 4
APPEARANCE_WEIGHT = 0.5
GRAY_LEVEL_VARIANCE = 1.0  # keeps a still or blank clip from being amplified into noise


class SmallLipEncoder(nn.Module):
    """Two strided convolutions on 22x22 frames and their differences in time."""

    def __init__(self, features: int, widths: tuple[int, int]) -> None:
        super().__init__()
        self.features = features
        side = (LIP_PIXELS // POOLING // 2 + 1) // 2
        self.convolutions = nn.Sequential(
            nn.Conv2d(2, widths[0], 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(widths[0], widths[1], 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
        )
        self.project = nn.Linear(widths[1] * side**2, features)

    def forward(self, lips: Tensor) -> Tensor:
        """Map grayscale uint8 (batch, frame, 88, 88) to (batch, frame, feature)."""
        frames = F.avg_pool2d(lips.float(), POOLING)
        motion = frames.diff(dim=1, prepend=frames[:, :1])
        images = torch.stack(
            [_normalize_clips(x, GRAY_LEVEL_VARIANCE) for x in (frames, motion)], -1
        )
        channels_last = images.flatten(0, 1).permute(0, 3, 1, 2)
        maps = self.convolutions(channels_last).unflatten(0, lips.shape[:2])
        features = self.project(_normalize_clips(maps)).float()
        # Normalized separately, since the static appearance would otherwise dominate the motion.
        appearance = features.mean(1, keepdim=True)
        return _normalize_clips(features - appearance) + APPEARANCE_WEIGHT * _normalize_clips(
            appearance
        )


def _normalize_clips(clips: Tensor, floor: float = 1e-5) -> Tensor:
    return F.layer_norm(clips, clips.shape[1:], eps=floor)
