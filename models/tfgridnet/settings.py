"""The sizes of a TF-GridNet."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from ..settings import Settings


class GridSettings(Settings):
    """The sizes of a TF-GridNet. The letters are those of its paper."""

    fft_size: int = Field(default=512, ge=16)
    hop: int = Field(default=256, ge=1)
    frequency_stride: int = Field(default=1, ge=1)  # of the encoder; the head undoes it
    blocks: int = Field(default=6, ge=1)
    channels: int = Field(default=48, ge=1)  # D
    unfold_size: int = Field(default=4, ge=1)  # I
    unfold_hop: int = Field(default=1, ge=1)  # J
    hidden: int = Field(default=192, ge=1)  # H
    heads: int = Field(default=4, ge=1)
    query_size: int = Field(default=512, ge=1)  # per head and frame, rounded up to E * F
    output: Literal["spectrum", "mask"] = "spectrum"

    @property
    def bands(self) -> int:
        """F: the length of the frequency axis inside the network."""
        return self.fft_size // 2 // self.frequency_stride + 1

    @property
    def query_channels(self) -> int:
        """E"""
        return math.ceil(self.query_size / self.bands)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.fft_size % (2 * self.frequency_stride):
            raise ValueError(
                f"fft_size={self.fft_size} must be a multiple of twice "
                f"frequency_stride={self.frequency_stride}"
            )
        if self.hop > self.fft_size // 2:
            raise ValueError(f"hop={self.hop} must be at most half of fft_size={self.fft_size}")
        if self.unfold_hop > self.unfold_size:
            raise ValueError(
                f"unfold_hop={self.unfold_hop} must be at most unfold_size={self.unfold_size}"
            )
        if self.channels % self.heads:
            raise ValueError(f"channels={self.channels} must be a multiple of heads={self.heads}")
        return self
