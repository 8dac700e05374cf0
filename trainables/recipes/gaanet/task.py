"""The training task of GAANet."""

from pathlib import Path

from torch import nn

from ....models.gaanet.network import GAANet
from ....models.gaanet.settings import GAANetSettings
from ...extraction import ExtractionSettings, ExtractionTask, Extractor
from .checkpoint import load_checkpoint_into


class GAANetTaskSettings(ExtractionSettings):
    model: GAANetSettings = GAANetSettings()


class GAANetTask(ExtractionTask[GAANetTaskSettings]):
    stable_id = "avsweep.trainables.recipes.gaanet.task.GAANetTask"

    @staticmethod
    def network(settings: GAANetTaskSettings, lip_features: int) -> nn.Module:
        return GAANet(settings.model, lip_features)

    @classmethod
    def load_start_weights(
        cls, path: Path, settings: GAANetTaskSettings, model: nn.Module, upstream: nn.Module | None
    ) -> None:
        """Load a checkpoint of avsweep's, or of the authors' code, whose names differ."""
        assert isinstance(model, Extractor)
        load_checkpoint_into(path, model, settings.model, settings.lips)
