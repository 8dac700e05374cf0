"""The `avconvtasnet` recipe."""

from torch import nn

from ....models.baselines.avconvtasnet import AVConvTasNet, AVConvTasNetSettings
from ...extraction import ExtractionSettings, ExtractionTask
from ...recipe import Recipe, Training
from .presets import build_presets

_SMALL = {
    "filterbank": "stft",
    "window": 512,
    "bottleneck_channels": 64,
    "hidden_channels": 128,
    "blocks": 4,
    "repeats": 2,
    "video_channels": 32,
    "video_blocks": 2,
}
_TINY = _SMALL | {
    "window": 256,
    "bottleneck_channels": 4,
    "hidden_channels": 4,
    "blocks": 1,
    "video_channels": 4,
    "video_blocks": 1,
}


class AVConvTasNetTaskSettings(ExtractionSettings):
    model: AVConvTasNetSettings = AVConvTasNetSettings()


class AVConvTasNetTask(ExtractionTask[AVConvTasNetTaskSettings]):
    stable_id = "avsweep.avconvtasnet"

    @staticmethod
    def network(settings: AVConvTasNetTaskSettings, lip_features: int) -> nn.Module:
        return AVConvTasNet(settings.model, lip_features)


class AVConvTasNetRecipe(Recipe[AVConvTasNetTaskSettings]):
    settings_class = AVConvTasNetTaskSettings
    presets = build_presets(segment_seconds=6, small=_SMALL, small_lr=4e-3, tiny=_TINY)

    def trainings(self, settings: AVConvTasNetTaskSettings) -> list[Training]:
        return [Training("train", AVConvTasNetTask, settings)]
