"""The `cfavss` recipe."""

from typing import Any

from pydantic import Field, field_validator
from torch import Tensor

from ....models.cfavss.refiner import Estimates
from ....models.lips.front_end import LipSettings, set_default_front_end
from ....models.settings import Settings
from ...recipe import Recipe, Training
from ..checks import check_phase_is_visible
from .coarse import CoarseSection, CoarseSettings, CoarseTask
from .presets import PRESETS
from .refine import RefineSettings, RefineTask


class FusionSettings(Settings):
    alpha: float = Field(default=0.34, ge=0, le=1)  # the weight of the refined estimate


class CFAVSSSettings(Settings):
    lips: LipSettings = LipSettings()
    coarse: CoarseSection = CoarseSection()
    refine: RefineSettings = RefineSettings()
    fusion: FusionSettings = FusionSettings()

    @field_validator("lips", mode="before")
    @classmethod
    def _infer_front_end(cls, section: Any) -> Any:
        return set_default_front_end("avhubert", section)


class CFAVSSRecipe(Recipe[CFAVSSSettings]):
    settings_class = CFAVSSSettings
    presets = PRESETS
    post_hoc = ("fusion",)

    def trainings(self, settings: CFAVSSSettings) -> list[Training]:
        coarse = CoarseSettings(lips=settings.lips, **dict(settings.coarse))
        chain = [Training("coarse", CoarseTask, coarse)]
        if settings.fusion.alpha > 0:
            chain.append(Training("refine", RefineTask, settings.refine))
        return chain

    def check_settings(self, settings: CFAVSSSettings) -> None:
        model = settings.coarse.model
        check_phase_is_visible("coarse.model", model.input, model.output)

    def finish(self, outputs: Tensor | Estimates, settings: CFAVSSSettings) -> Tensor:
        """Interpolate between the coarse and the refined estimate.

        A coarse-only output is unchanged.
        """
        if isinstance(outputs, Tensor):
            return outputs
        coarse, refined = outputs
        return coarse.lerp(refined, settings.fusion.alpha)
