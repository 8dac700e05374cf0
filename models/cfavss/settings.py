"""The `coarse.model` section of the `cfavss` recipe."""

from typing import Literal, Self

from pydantic import Field, model_validator

from ..tfgridnet.settings import GridSettings


class CoarseModelSettings(GridSettings):
    blocks: int = Field(default=5, ge=1)
    progressive: bool = True  # a head after every block, not only the last
    input: Literal["spectrum", "compressed", "magnitude"] = "spectrum"
    symmetric: bool = False  # a stream per speaker, with shared weights
    fusion: Literal["fava", "film"] = "fava"
    lip_channels: int = Field(default=64, ge=1)
    lip_window: int = Field(default=12, ge=0)  # video frames on each side that FAVA attends to

    @model_validator(mode="after")
    def _check_lip_heads(self) -> Self:
        if self.fusion == "fava" and self.lip_channels % self.heads:
            raise ValueError(
                f"lip_channels={self.lip_channels} must be a multiple of heads={self.heads}"
            )
        return self
