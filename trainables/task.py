"""The `Task` base class: a model with its loss."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from ..models.lips.front_end import LipSettings, is_audio_only
from ..models.lips.frozen import FROZEN_NETWORKS, FrozenFrontEnd
from ..models.settings import Settings
from .data.batch import Batch
from .data.indexing.index import DataIndex
from .pretrained.lip_weights import check_data_compatible, fill_front_ends, read_pretrained_weights
from .pretrained.start_weights import StartSettings, load_matching_weights
from .settings import TrainSettings


class TaskSettings(Settings):
    """The settings of one training, apart from its data."""

    train: TrainSettings = TrainSettings()
    start: StartSettings = StartSettings()


def get_start_weights(settings: TaskSettings) -> str | None:
    """Return `start.weights`. A user's settings may define a `start` of their own."""
    return settings.start.weights if isinstance(settings.start, StartSettings) else None


class Outcome(NamedTuple):
    """The result of `Task.forward`."""

    loss: Tensor  # a scalar mean over the batch, so that ranks' gradients average
    estimate: Tensor  # (batch, speaker, time)
    target: Tensor  # (batch, speaker, time)


class Task[SettingsT: TaskSettings](nn.Module, ABC):
    """A model with its loss and any other training-only modules.

    Args:
        settings: The training's settings.
        model: The result of `build_model`.
    """

    speakers_per_pass: ClassVar[int] = 2
    """The number of speakers that one forward pass separates. MACs are reported per pass."""

    trained_speakers: ClassVar[int] = 2
    """The number of speakers whose lips training reads. A frozen front end skips the others."""

    replayable: ClassVar[bool] = True
    """Whether a training step may be captured as a CUDA graph, if it passes the capture check."""

    stable_id: ClassVar[str]
    """The id of a built-in task in stage ids and saved models, independent of its module path."""

    def __init__(self, settings: SettingsT, model: nn.Module) -> None:
        super().__init__()
        self.settings = settings
        self.model = model
        self.is_audio_only = is_audio_only(model)
        self.initialise(settings, model)

    @classmethod
    def get_id(cls) -> str:
        """Return the class's own `stable_id`, or else its import path."""
        return vars(cls).get("stable_id") or f"{cls.__module__}.{cls.__qualname__}"

    @classmethod
    def get_checkout(cls, settings: SettingsT) -> tuple[str, str] | None:
        """Return the directory and the module of a network that is outside the import path."""
        return None

    @classmethod
    def check(cls, settings: SettingsT, index: DataIndex) -> None:
        """Raise BadInput, before any training, if the data or a weights file is incompatible.

        Args:
            settings: The training's settings.
            index: The index of the study's data.
        """
        for _, section in settings:
            if isinstance(section, LipSettings):
                check_data_compatible(section, index.lip_features)
                # The start weights may contain the front end.
                if section.front_end in FROZEN_NETWORKS and not get_start_weights(settings):
                    read_pretrained_weights(FrozenFrontEnd(section.front_end, section.weights))

    @classmethod
    def initialise(cls, settings: SettingsT, model: nn.Module) -> None:
        """Load the initial weights into `model`, so that `build_model` reads no file.

        Args:
            settings: The training's settings.
            model: The result of `build_model`.
        """
        fill_front_ends(model)

    @classmethod
    def load_start_weights(
        cls, path: Path, settings: SettingsT, model: nn.Module, upstream: nn.Module | None
    ) -> None:
        """Load the file of `start.weights` into `model`, and leave `upstream` unchanged."""
        load_matching_weights(path, model, upstream)

    @classmethod
    @abstractmethod
    def build_model(cls, settings: SettingsT, upstream: nn.Module | None) -> nn.Module:
        """Build the model that is saved and evaluated, without reading any file.

        Args:
            settings: The training's settings.
            upstream: The frozen model of the previous training, or None.

        Returns:
            A module that is called as `model(batch.mixture, batch.lips)`. Its optional
            `embed(mixture, lips)` returns (batch, 2, feature) for the report's speaker map.
        """

    @abstractmethod
    def forward(self, batch: Batch) -> Outcome:
        """Compute the loss of `batch`, under autocast.

        In evaluation mode, it is the validation loss.
        """

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's groups.

        Each is clipped separately, and may set `lr` or `betas`.
        """
        return [{"params": [p for p in self.parameters() if p.requires_grad]}]
