"""The `external` recipe and its task."""

from torch import nn

from ....search_spaces.errors import BadInput
from ...data.indexing.index import DataIndex
from ...extraction import ExtractionSettings, ExtractionTask, Extractor
from ...recipe import Recipe, Training
from ..gaanet.recipe import GAANetRecipe
from .network import ExternalNetwork, ExternalNetworkSettings, PixelNormalizer


class ExternalTaskSettings(ExtractionSettings):
    model: ExternalNetworkSettings = ExternalNetworkSettings()


class ExternalTask(ExtractionTask[ExternalTaskSettings]):
    stable_id = "avsweep.external"

    @staticmethod
    def network(settings: ExternalTaskSettings, lip_features: int) -> nn.Module:
        return ExternalNetwork(settings.model)

    @classmethod
    def get_checkout(cls, settings: ExternalTaskSettings) -> tuple[str, str]:
        directory, network = settings.model.get_source()
        return directory, network.partition(":")[0]

    @classmethod
    def check(cls, settings: ExternalTaskSettings, index: DataIndex) -> None:
        if not settings.model.reads_pixels:
            super().check(settings, index)
        elif settings.lips.front_end == "none":
            raise BadInput(
                "lips.front_end: none needs a network that reads features, but model.video_axes "
                "describes pixels"
            )
        elif index.lip_features:
            raise BadInput(
                "model.video_axes describes pixels, but the data's mouth files contain "
                f"{index.lip_features} precomputed features per frame"
            )

    @classmethod
    def build_model(cls, settings: ExternalTaskSettings, upstream: nn.Module | None) -> Extractor:
        if settings.model.reads_pixels:
            return Extractor(PixelNormalizer(), ExternalNetwork(settings.model))
        return super().build_model(settings, upstream)


class ExternalRecipe(Recipe[ExternalTaskSettings]):
    """Its presets are GAANet's, without the `model` section."""

    settings_class = ExternalTaskSettings
    presets = {
        name: {section: values for section, values in preset.items() if section != "model"}
        for name, preset in GAANetRecipe.presets.items()
    }

    def trainings(self, settings: ExternalTaskSettings) -> list[Training]:
        return [Training("train", ExternalTask, settings)]
