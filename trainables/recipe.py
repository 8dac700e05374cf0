"""The `Recipe` base class, which maps a study's settings to a chain of trainings."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from ..models.settings import Settings
from ..search_spaces.errors import prefix_errors
from .task import Task, TaskSettings, get_start_weights


class Training(NamedTuple):
    """One stage of a recipe.

    Attributes:
        kind: The stage's name in the store and in logs, such as "train".
        task: The `Task` subclass.
        settings: The settings that are passed to it.
    """

    kind: str
    task: type[Task[Any]]
    settings: TaskSettings


def build_chain(trainings: Sequence[Training]) -> nn.Module:
    """Return the untrained model of the last of `trainings`, frozen and in evaluation mode."""
    last = trainings[-1]
    model = last.task.build_model(last.settings, build_upstream(trainings))
    return model.eval().requires_grad_(False)


def build_upstream(trainings: Sequence[Training]) -> nn.Module | None:
    """Return the untrained upstream model of the last of `trainings`, or None if it has none."""
    return build_chain(trainings[:-1]) if len(trainings) > 1 else None


def build_task(training: Training, upstream: nn.Module | None) -> Task[Any]:
    """Return the task of `training` with its initial weights."""
    model = training.task.build_model(training.settings, upstream)

    def load_start_weights() -> None:
        if path := get_start_weights(training.settings):
            with prefix_errors(f"start.weights: {path}"):
                training.task.load_start_weights(Path(path), training.settings, model, upstream)

    load_start_weights()  # they may contain a frozen front end, which `initialise` then skips
    task = training.task(training.settings, model)
    load_start_weights()  # they take precedence over those that `initialise` has loaded
    return task


class Recipe[SettingsT: Settings](ABC):
    """A model family: its settings, presets, trainings and post-processing."""

    settings_class: type[SettingsT]
    """Its fields are the recipe's sections of the study file."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"paper": {}}
    """Nested values by preset name, for the recipe's sections and for `data` and `evaluate`."""

    post_hoc: ClassVar[tuple[str, ...]] = ()
    """The sections that only `finish` reads. Changing them trains nothing."""

    @abstractmethod
    def trainings(self, settings: SettingsT) -> list[Training]:
        """Return the trainings for `settings`, in order.

        Each one's model is the next one's upstream, and the last one is evaluated.
        """

    def check_settings(self, settings: SettingsT) -> None:  # noqa: B027
        """Raise BadInput if `settings` cannot learn. A search skips such a configuration."""

    def finish(self, outputs: Any, settings: SettingsT) -> Tensor:
        """Convert a model's outputs to estimates.

        Args:
            outputs: The output of any model of the chain.
            settings: The recipe's settings, including the `post_hoc` sections.

        Returns:
            The estimates, (batch, 2, time).
        """
        return outputs
