"""The task of separators that extract one speaker at a time, given that speaker's lips."""

import inspect
from abc import abstractmethod

import torch
from torch import Tensor, nn

from ..models.lips.front_end import LipSettings, build_front_end
from .data.batch import Batch
from .losses.permutation import match_speakers
from .losses.weighted import LossSettings, WeightedLoss
from .task import Outcome, Task, TaskSettings


class ExtractionSettings(TaskSettings):
    """The `lips`, `loss` and `train` sections. A subclass adds its network's, usually `model`."""

    lips: LipSettings = LipSettings()
    loss: LossSettings = LossSettings()


class Extractor(nn.Module):
    """A lip front end and a network, run once for each visible speaker."""

    def __init__(self, front_end: nn.Module, network: nn.Module) -> None:
        super().__init__()
        self.front_end = front_end
        self.network = network

    def forward(self, mixture: Tensor, lips: Tensor) -> Tensor:
        """Map (batch, time) and (batch, speaker, frame, 88, 88) to (batch, speaker, time)."""
        mixtures, features = self._expand_per_speaker(mixture, lips)
        estimates = self.network(mixtures, features)
        if estimates.shape != mixtures.shape:  # the loss would broadcast silently
            code = inspect.unwrap(type(self.network).forward).__code__
            raise ValueError(
                "the network must return the mixture's shape (batch, time) = "
                f"{tuple(mixtures.shape)}, got {tuple(estimates.shape)} from "
                f"{code.co_qualname} at {code.co_filename}:{code.co_firstlineno}"
            )
        return estimates.unflatten(0, lips.shape[:2])

    def embed(self, mixture: Tensor, lips: Tensor) -> Tensor | None:
        """Return embeddings (batch, speaker, feature), or None if the network has none."""
        embed = getattr(self.network, "embed", None)
        tokens = None if embed is None else embed(*self._expand_per_speaker(mixture, lips))
        return None if tokens is None else tokens.unflatten(0, lips.shape[:2])

    def _expand_per_speaker(self, mixture: Tensor, lips: Tensor) -> tuple[Tensor, Tensor]:
        return torch.repeat_interleave(mixture, lips.shape[1], 0), self.front_end(
            lips.flatten(0, 1)
        )


class ExtractionTask[SettingsT: ExtractionSettings](Task[SettingsT]):
    """A task that trains on each mixture's first speaker and validates on both.

    Subclasses implement `network`.
    """

    speakers_per_pass = 1
    trained_speakers = 1

    def __init__(self, settings: SettingsT, model: nn.Module) -> None:
        super().__init__(settings, model)
        if isinstance(settings.loss, LossSettings):  # a subclass may replace the section
            self.weighted_loss = WeightedLoss(settings.loss)

    @staticmethod
    @abstractmethod
    def network(settings: SettingsT, lip_features: int) -> nn.Module:
        """Build the separator network.

        Args:
            settings: The training's settings.
            lip_features: The width of the lip front end's output.

        Returns:
            A module that maps a mixture (batch, time) and lip features (batch, frame, feature) to
            an estimate (batch, time). Its optional `embed` maps the same inputs to (batch, feature)
            or None.
        """

    @classmethod
    def build_model(cls, settings: SettingsT, upstream: nn.Module | None) -> Extractor:
        front_end = build_front_end(settings.lips)
        return Extractor(front_end, cls.network(settings, front_end.features))

    def forward(self, batch: Batch) -> Outcome:
        is_partial = self.training and not self.is_audio_only
        speakers = slice(self.trained_speakers if is_partial else None)
        estimate = self.model(batch.mixture, batch.lips[:, speakers])
        target = batch.reverberant[:, speakers]
        if self.is_audio_only:
            estimate = match_speakers(estimate, target)
        loss = self.weighted_loss(estimate.flatten(0, 1), target.flatten(0, 1))
        return Outcome(loss, estimate, target)
