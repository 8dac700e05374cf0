"""Training of the refiner against dry speech, behind a frozen coarse stage."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from ....models.cfavss.refiner import CoarseToFine, RefinerSettings
from ....models.constants import SAMPLE_RATE
from ....models.discriminators import DiscriminatorEnsemble, EnsembleSettings
from ...common.scalars import log_scalar
from ...data.batch import Batch
from ...losses.adversarial import compute_adversarial_losses
from ...losses.permutation import match_speakers
from ...losses.pesq import PesqLoss
from ...losses.spectral import (
    ReconstructionSettings,
    compute_loss_scale,
    compute_loss_spectrum,
    compute_over_suppression,
    compute_reconstruction_loss,
)
from ...task import Outcome, Task, TaskSettings

Beta = Annotated[float, Field(ge=0, lt=1)]


class DiscriminatorSettings(EnsembleSettings):
    lr: float = Field(default=2e-4, gt=0)
    betas: tuple[Beta, Beta] = (0.8, 0.99)
    # Discriminate only this length at the center of each clip.
    seconds: float | None = Field(default=None, ge=0.01)


class RefineLossSettings(ReconstructionSettings):
    over: float = Field(default=0.1, ge=0)
    pesq: float = Field(default=0.05, ge=0)
    adversarial: float = Field(default=0.01, ge=0)
    feature_matching: float = Field(default=0.1, ge=0)
    active_db: float = Field(default=40.0, gt=0)
    discriminators: DiscriminatorSettings = DiscriminatorSettings()


class RefineSettings(TaskSettings):
    model: RefinerSettings = RefinerSettings()
    loss: RefineLossSettings = RefineLossSettings()


class RefineTask(Task[RefineSettings]):
    """Trains the refiner. The training loss includes the discriminators' loss.

    The validation loss has no adversarial terms, which are not comparable between epochs.
    """

    stable_id = "avsweep.trainables.recipes.cfavss.refine.RefineTask"

    def __init__(self, settings: RefineSettings, model: nn.Module) -> None:
        super().__init__(settings, model)
        loss = settings.loss
        self.pesq = PesqLoss() if loss.pesq else None
        is_adversarial = loss.adversarial or loss.feature_matching
        self.discriminators = DiscriminatorEnsemble(loss.discriminators) if is_adversarial else None

    @classmethod
    def build_model(cls, settings: RefineSettings, upstream: nn.Module | None) -> CoarseToFine:
        if upstream is None:
            raise ValueError("RefineTask requires a coarse model upstream")
        return CoarseToFine(upstream, settings.model)

    def forward(self, batch: Batch) -> Outcome:
        settings = self.settings.loss
        refined = self.model(batch.mixture, batch.lips).refined
        if self.is_audio_only:
            refined = match_speakers(refined, batch.dry)
        scale = compute_loss_scale(batch.mixture, settings)
        estimate, target = (refined / scale).flatten(0, 1), (batch.dry / scale).flatten(0, 1)
        terms = {"reconstruction": (1.0, compute_reconstruction_loss(estimate, target, settings))}
        if settings.over:
            spectra = (
                compute_loss_spectrum(estimate, settings),
                compute_loss_spectrum(target, settings),
            )
            shortfall = compute_over_suppression(*spectra, settings.power, settings.active_db)
            terms["over"] = settings.over, shortfall
        if self.pesq is not None:
            terms["pesq"] = settings.pesq, self.pesq(estimate, target)
        if self.discriminators is not None and self.training:
            seconds = settings.discriminators.seconds
            losses = compute_adversarial_losses(
                self.discriminators, _crop_center(estimate, seconds), _crop_center(target, seconds)
            )
            terms["adversarial"] = settings.adversarial, losses.adversarial
            terms["feature_matching"] = settings.feature_matching, losses.feature_matching
            terms["discriminator"] = 1.0, losses.discriminator
        loss = estimate.new_zeros((), dtype=torch.float32)
        for name, (weight, value) in terms.items():
            log_scalar(f"loss/{name}", value.detach().mean())
            loss = loss + weight * value
        return Outcome(loss.mean(), refined, batch.dry)

    def parameter_groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.model.parameters() if p.requires_grad]}
        ]
        if self.discriminators is not None:
            options = self.settings.loss.discriminators
            parameters = list(self.discriminators.parameters())
            groups.append({"params": parameters, "lr": options.lr, "betas": options.betas})
        return groups


def _crop_center(signal: Tensor, seconds: float | None) -> Tensor:
    if seconds is None:
        return signal
    length = round(seconds * SAMPLE_RATE)
    start = max(0, (signal.shape[-1] - length) // 2)
    return signal[..., start : start + length]
