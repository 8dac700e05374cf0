"""The `lips` section of a study, and the front end that it selects."""

import copy
import pkgutil
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from ..plugins import allow_plugin_or, check_arguments_are_read, is_import_path
from ..settings import Settings
from .frozen import FrozenFrontEnd
from .small import SmallLipEncoder


class PrecomputedFeatures(nn.Module):
    """An identity front end, for data that already contains features (batch, frame, feature)."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = features

    def forward(self, lips: Tensor) -> Tensor:
        if lips.shape[2:] != (self.features,):
            raise ValueError(
                f"expected {self.features} precomputed features per frame, got frames of shape "
                f"{tuple(lips.shape[2:])}"
            )
        return lips


class NoVideo(nn.Module):
    """The front end of an audio-only model. It tells two outputs apart, and reads no pixel.

    Clips alternate between the two speakers of a mixture. Each gets a learned constant.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = features
        self.slots = nn.Parameter(torch.randn(2, features))

    def forward(self, lips: Tensor) -> Tensor:
        clip_count, frame_count = lips.shape[:2]
        return self.slots[:, None].repeat((clip_count + 1) // 2, frame_count, 1)[:clip_count]


def is_audio_only(model: nn.Module) -> bool:
    return any(isinstance(module, NoVideo) for module in model.modules())


class PluginFrontEnd(nn.Module):
    """A user's front end, whose output shape is checked."""

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.name, self.module = name, pkgutil.resolve_name(name)(**copy.deepcopy(arguments))
        if not isinstance(self.module, nn.Module):
            raise TypeError(f"{name} must return a torch module, got {type(self.module).__name__}")
        features = getattr(self.module, "features", None)
        if not isinstance(features, int):
            raise TypeError(f"{name} must set the attribute `features` to its output width")
        self.features = features

    def forward(self, lips: Tensor) -> Tensor:
        output, expected = self.module(lips), (*lips.shape[:2], self.features)
        if (
            actual := tuple(output.shape) if isinstance(output, Tensor) else type(output)
        ) != expected:
            raise ValueError(
                f"{self.name} must return (batch, frame, feature) = {expected}, got {actual}"
            )
        return output


def set_default_front_end(front_end: str, section: Any) -> Any:
    """Return the `lips` section with `front_end` as its default if it sets `weights`."""
    has_weights = isinstance(section, dict) and section.get("weights")
    return {"front_end": front_end} | section if has_weights else section


class LipSettings(Settings):
    PLUGIN_FIELDS: ClassVar[tuple[str, ...]] = ("front_end",)

    front_end: Annotated[
        str, allow_plugin_or("small", "resnet18", "avhubert", "precomputed", "none")
    ] = "small"
    weights: str | None = Field(default=None, min_length=1)  # of resnet18 or avhubert
    features: int = Field(default=64, ge=2)  # of small, precomputed or none
    widths: tuple[PositiveInt, PositiveInt] = (16, 32)  # channels of small's two convolutions
    args: dict[str, Any] = {}  # the keyword arguments of a plug-in

    @model_validator(mode="before")
    @classmethod
    def _infer_front_end(cls, section: Any) -> Any:
        return set_default_front_end("resnet18", section)

    @model_validator(mode="after")
    def _validate_arguments(self) -> Self:
        check_arguments_are_read(self, "front_end", "args")
        return self


def build_front_end(
    settings: LipSettings,
) -> SmallLipEncoder | FrozenFrontEnd | PrecomputedFeatures | NoVideo | PluginFrontEnd:
    """Build the lip front end that `settings` selects.

    Args:
        settings: The `lips` section.

    Returns:
        A module that maps uint8 (batch, frame, 88, 88) to (batch, frame, feature). Its `features`
        attribute is the output width.
    """
    if settings.front_end == "small":
        return SmallLipEncoder(settings.features, settings.widths)
    if settings.front_end == "precomputed":
        return PrecomputedFeatures(settings.features)
    if settings.front_end == "none":
        return NoVideo(settings.features)
    if is_import_path(settings.front_end):
        return PluginFrontEnd(settings.front_end, settings.args)
    return FrozenFrontEnd(settings.front_end, settings.weights)
