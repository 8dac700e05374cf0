"""Builds an external network, and adapts its inputs and its output."""

import copy
import pkgutil
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator
from torch import Tensor, nn

from ....models.lips.frozen import GRAY_MEAN, GRAY_STD
from ....models.settings import Settings
from ....search_spaces.errors import BadInput
from ...common.user_code import report_user_errors
from .checkout import open_checkout

_FEATURE_AXES = ("batch", "frame", "feature")
_PIXEL_AXES = ("batch", "frame", "height", "width")
_CHANNEL_AXIS = "channel"  # optional, and of length one


class ExternalNetworkSettings(Settings):
    checkout: str | None = Field(default=None, min_length=1)
    network: str | None = Field(default=None, pattern=r"^[\w.]+:[\w.]+$")  # MODULE:NAME
    arguments: dict[str, Any] = {}
    video_axes: tuple[str, ...] = ("batch", "feature", "frame")

    @field_validator("video_axes")
    @classmethod
    def _validate_axes(cls, axes: tuple[str, ...]) -> tuple[str, ...]:
        valid = [(*a, *c) for a in (_FEATURE_AXES, _PIXEL_AXES) for c in ((), (_CHANNEL_AXIS,))]
        if sorted(axes) not in map(sorted, valid):
            raise ValueError(
                f"expected [{', '.join(_FEATURE_AXES)}] or [{', '.join(_PIXEL_AXES)}] in any "
                f"order, with or without {_CHANNEL_AXIS}, got [{', '.join(axes)}]"
            )
        return axes

    @property
    def reads_pixels(self) -> bool:
        return "height" in self.video_axes

    def get_source(self) -> tuple[str, str]:
        """Return `checkout` and `network`, or raise BadInput."""
        if not (self.checkout and self.network):
            raise BadInput(
                "the external recipe needs model.checkout=DIRECTORY and model.network=MODULE:CLASS"
            )
        if not Path(self.checkout).is_dir():
            raise BadInput(f"model.checkout: {self.checkout} is not a directory")
        return self.checkout, self.network


class PixelNormalizer(nn.Module):
    """The front end of a network that reads pixels. It normalizes them as for LRW."""

    def forward(self, lips: Tensor) -> Tensor:
        return (lips / 255 - GRAY_MEAN) / GRAY_STD


class ExternalNetwork(nn.Module):
    """Maps (batch, time) and video (batch, frame, ...) to (batch, time) with the wrapped module."""

    def __init__(self, settings: ExternalNetworkSettings) -> None:
        super().__init__()
        self.directory, name = settings.get_source()
        axes = [*(_PIXEL_AXES if settings.reads_pixels else _FEATURE_AXES), _CHANNEL_AXIS]
        self.axis_order = [axes.index(axis) for axis in settings.video_axes]
        checkout, subject = (
            open_checkout(self.directory),
            f"model.network: {name} of {self.directory}",
        )
        with report_user_errors(f"{subject} cannot be imported"), checkout.activate():
            factory = pkgutil.resolve_name(name)
        with (
            report_user_errors(f"{subject} cannot be built from model.arguments"),
            checkout.activate(),
        ):
            self.wrapped = factory(**copy.deepcopy(settings.arguments))
        if not isinstance(self.wrapped, nn.Module):
            kind = type(self.wrapped).__name__
            raise BadInput(f"model.network: {name} must return a torch module, got {kind}")

    def forward(self, mixture: Tensor, video: Tensor) -> Tensor:
        video = video.unsqueeze(-1) if len(self.axis_order) > video.ndim else video
        with open_checkout(self.directory).activate():  # its forward pass may import too
            output = self.wrapped(mixture, video.permute(self.axis_order).contiguous())
        estimate = output[0] if isinstance(output, tuple | list) else output
        return estimate.squeeze(1) if estimate.ndim == 3 else estimate
