"""`SeparatorRecipe` and `Settings`: all that a user's network needs to become a recipe."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from pydantic import Field, create_model
from torch import nn

from ..models.settings import Settings
from ..search_spaces.errors import BadInput
from .extraction import ExtractionSettings, ExtractionTask
from .recipe import Recipe, Training

__all__ = ["SeparatorRecipe", "Settings"]


class SeparatorRecipe(Recipe[ExtractionSettings]):
    """A recipe of one training, with the sections `model`, `lips`, `loss` and `train`.

    A subclass sets `network`, and `settings` if the network has any.
    """

    network: ClassVar[Callable[[Any, int], nn.Module]]
    """A class or function of (settings, lip_features). Its module maps a mixture (batch, time) and
    one speaker's lip features (batch, frame, feature) to an estimate (batch, time).
    """

    settings: ClassVar[type[Settings]] = Settings
    """The study's `model` section."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {},
        "tiny": {
            "data": {"segment_seconds": 0.4, "validation_mixtures": 2, "test_mixtures": 8},
            "train": {"epochs": 2, "steps_per_epoch": 2, "batch_size": 2},
        },
    }

    replayable: ClassVar[bool] = True
    """False disables CUDA graph replay of training steps."""

    task: ClassVar[type[ExtractionTask[Any]]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not hasattr(cls, "network"):
            raise BadInput(f"{cls.__name__} must set `network` to the class of its network")
        if not (isinstance(cls.settings, type) and issubclass(cls.settings, Settings)):
            raise BadInput(f"{cls.__name__}.settings must be a subclass of {__name__}.Settings")

        class Task(ExtractionTask[Any]):
            replayable = cls.replayable

            @staticmethod
            def network(settings: Any, lip_features: int) -> nn.Module:
                return cls.network(settings.model, lip_features)

        # The stage id and the code fingerprint derive from this name, which must be the user's.
        Task.__module__, Task.__qualname__ = cls.__module__, f"{cls.__qualname__}.task"
        cls.task = Task
        cls.settings_class = create_model(
            f"{cls.__name__}Settings",
            __base__=ExtractionSettings,
            model=(cls.settings, Field(default={}, validate_default=True)),
        )

    def trainings(self, settings: ExtractionSettings) -> list[Training]:
        return [Training("train", self.task, settings)]
