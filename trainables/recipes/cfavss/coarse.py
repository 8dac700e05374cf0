"""Training of the coarse stage, whose targets keep the room and the noise."""

import torch
from pydantic import Field
from torch import Tensor, nn

from ....models.cfavss.coarse import CoarseSeparator
from ....models.cfavss.settings import CoarseModelSettings
from ....models.lips.front_end import LipSettings
from ...common.scalars import log_scalar
from ...data.batch import Batch
from ...losses.permutation import match_speakers
from ...losses.spectral import (
    ReconstructionSettings,
    compute_loss_scale,
    compute_reconstruction_loss,
)
from ...task import Outcome, Task, TaskSettings


class CoarseLossSettings(ReconstructionSettings):
    # The first target's attenuation of the other talkers.
    first_level_db: float = Field(default=0.0, ge=0)
    level_step_db: float = Field(default=5.0, ge=0)
    early_level_weight: float = Field(default=1.0, gt=0)  # of each level before the last


class CoarseSection(TaskSettings):
    model: CoarseModelSettings = CoarseModelSettings()
    loss: CoarseLossSettings = CoarseLossSettings()


class CoarseSettings(CoarseSection):
    lips: LipSettings = LipSettings()


def build_progressive_targets(batch: Batch, levels: int, settings: CoarseLossSettings) -> Tensor:
    """Return targets (level, batch, 2, time) with ever less of the other talkers."""
    final = batch.reverberant + batch.noise.unsqueeze(1)
    others = batch.mixture.unsqueeze(1) - final
    attenuations_db = (
        settings.first_level_db + k * settings.level_step_db for k in range(levels - 1)
    )
    return torch.stack(
        [*(final + 10 ** (-attenuation / 20) * others for attenuation in attenuations_db), final]
    )


class CoarseTask(Task[CoarseSettings]):
    """Trains all levels.

    The validation loss is that of the last, the only one used in inference.
    """

    stable_id = "avsweep.trainables.recipes.cfavss.coarse.CoarseTask"

    model: CoarseSeparator

    @classmethod
    def build_model(cls, settings: CoarseSettings, upstream: nn.Module | None) -> CoarseSeparator:
        return CoarseSeparator(settings.model, settings.lips)

    def forward(self, batch: Batch) -> Outcome:
        settings = self.settings.loss
        levels = len(self.model.heads) if self.training else 1
        estimates = self.model.estimate_last_levels(batch.mixture, batch.lips, levels)
        targets = build_progressive_targets(batch, levels, settings)
        if self.is_audio_only:
            estimates = match_speakers(estimates, targets[-1])
        scale = compute_loss_scale(batch.mixture, settings)
        by_level = compute_reconstruction_loss(estimates / scale, targets / scale, settings).mean(
            dim=(1, 2)
        )
        log_scalar("loss/last_level", by_level[-1])
        early = settings.early_level_weight
        loss = (early * by_level[:-1].sum() + by_level[-1]) / (early * (levels - 1) + 1)
        return Outcome(loss, estimates[-1], targets[-1])
