"""The `avtfgridnet` recipe."""

from torch import nn

from ....models.baselines.avtfgridnet import AVTFGridNet, AVTFGridNetSettings
from ...extraction import ExtractionSettings, ExtractionTask
from ...recipe import Recipe, Training
from ..checks import check_phase_is_visible
from .presets import build_presets

_SMALL = {
    "fft_size": 512,
    "hop": 256,
    "frequency_stride": 8,
    "blocks": 2,
    "channels": 16,
    "unfold_size": 4,
    "unfold_hop": 4,
    "hidden": 24,
    "heads": 1,
    "query_size": 132,
    "input": "magnitude",
    "output": "mask",
    "video_channels": 32,
    "video_blocks": 2,
}
_TINY = _SMALL | {
    "frequency_stride": 16,
    "blocks": 1,
    "channels": 4,
    "hidden": 4,
    "query_size": 34,
    "video_channels": 4,
    "video_blocks": 1,
}


class AVTFGridNetTaskSettings(ExtractionSettings):
    model: AVTFGridNetSettings = AVTFGridNetSettings()


class AVTFGridNetTask(ExtractionTask[AVTFGridNetTaskSettings]):
    stable_id = "avsweep.avtfgridnet"

    @staticmethod
    def network(settings: AVTFGridNetTaskSettings, lip_features: int) -> nn.Module:
        return AVTFGridNet(settings.model, lip_features)


class AVTFGridNetRecipe(Recipe[AVTFGridNetTaskSettings]):
    settings_class = AVTFGridNetTaskSettings
    presets = build_presets(segment_seconds=3, small=_SMALL, small_lr=4e-3, tiny=_TINY)

    def trainings(self, settings: AVTFGridNetTaskSettings) -> list[Training]:
        return [Training("train", AVTFGridNetTask, settings)]

    def check_settings(self, settings: AVTFGridNetTaskSettings) -> None:
        check_phase_is_visible("model", settings.model.input, settings.model.output)
