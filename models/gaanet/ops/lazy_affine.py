"""Folds norms and depthwise 1x1 convolutions into a per-channel scale and shift."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .reductions import broadcast_over_time, compute_moments


class LazyAffine(NamedTuple):
    """The sequence `(raw - mean) * scale + level`, not yet computed.

    Scaling or shifting each channel, and a norm over the whole clip, only change `scale` and
    `level`, by amounts that follow from the channels' moments. `raw` is (batch, time, channel).
    The rest are (batch, 1, channel), in fp32.
    """

    raw: Tensor
    mean: Tensor  # of `raw`
    variance: Tensor  # of `raw`
    scale: Tensor
    level: Tensor

    def add_offset(self, offsets: Tensor) -> "LazyAffine":
        return LazyAffine(*self[:4], self.level + offsets)

    def scale_by(self, factors: Tensor) -> "LazyAffine":
        return LazyAffine(*self[:3], self.scale * factors, self.level * factors)

    def apply_norm(self, norm: nn.GroupNorm) -> "LazyAffine":
        centered = self.level - self.level.mean(2, keepdim=True)
        spreads = torch.addcmul(centered * centered, self.variance * self.scale, self.scale)
        gain = norm.weight * (spreads.mean(2, keepdim=True) + norm.eps).rsqrt()
        return LazyAffine(*self[:3], self.scale * gain, torch.addcmul(norm.bias, centered, gain))

    def compute_shift(self) -> Tensor:
        """Return the term that is added to `raw * scale`."""
        return torch.addcmul(self.level, self.mean, self.scale, value=-1)

    def apply_to(self, raw: Tensor) -> Tensor:
        return torch.addcmul(
            broadcast_over_time(self.compute_shift(), raw),
            raw,
            broadcast_over_time(self.scale, raw),
        ).to(raw.dtype)

    def compute_values(self) -> Tensor:
        return self.apply_to(self.raw)


def make_lazy_affine(sequence: Tensor, weights: Tensor | None = None) -> LazyAffine:
    """Wrap `sequence` with its moments. `weights` (time, 1) weights the time steps in them."""
    mean, power = compute_moments(sequence.float(), weights)
    variance = torch.addcmul(power, mean, mean, value=-1).relu()
    return LazyAffine(sequence, mean, variance, torch.ones_like(mean), mean)
