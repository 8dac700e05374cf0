"""The `model` section of the `gaanet` recipe."""

from typing import Literal

from pydantic import Field

from ..settings import Settings


class GAANetSettings(Settings):
    """The defaults are the paper's size."""

    n1: int = Field(default=4, ge=1)  # audio-visual iterations
    n2: int = Field(default=12, ge=0)  # audio-only iterations, on the same audio weights
    depth: int = Field(default=4, ge=1, le=12)
    gga: bool = True  # global-guided attention: one token for the whole clip gates each stream
    amf: bool = True  # asymmetric fusion: the video pyramid keeps its frame rate
    variant: Literal["released", "paper"] = "released"

    bottleneck_channels: int = Field(default=128, ge=2)
    audio_channels: int = Field(default=512, ge=2)
    video_channels: int = Field(default=64, ge=2)
    window: int = Field(default=16, ge=4, multiple_of=4)  # samples; the hop is a quarter of it
    filterbank: Literal["learned", "stft"] = "learned"

    dropout: float = Field(default=0.1, ge=0, lt=1)
    drop_path: float = Field(default=0.1, ge=0, lt=1)
    token_dropout: float = Field(default=0.3, ge=0, lt=1)

    @property
    def levels(self) -> int:
        return self.depth + 1 if self.variant == "released" else self.depth
