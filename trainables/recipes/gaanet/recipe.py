"""GAANet in one training, at three sizes."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ...recipe import Recipe, Training
from .task import GAANetTask, GAANetTaskSettings

PAPER = {
    "data": {"segment_seconds": 2.0},
    "train": {
        "epochs": 500,
        "batch_size": 24,
        "lr": 1e-3,
        "schedule": "plateau",
        "plateau_patience": 20,
        "stop_patience": 30,
    },
}

# The configuration that the authors released for LRS2-2Mix, where it differs from their paper.
RELEASED = {
    "data": PAPER["data"] | {"remix": True},
    "lips": {"front_end": "resnet18"},
    "loss": {"kind": "snr"},
    "train": PAPER["train"]
    | {
        "steps_per_epoch": 1667,  # 40,000 examples: two for each published mixture
        "monitor": "si_sdr",
        "plateau_patience": 10,
        "stop_patience": 20,
    },
}

SMALL = {
    "data": {
        "segment_seconds": 2.4,
        "augment_lips": False,
        "validation_mixtures": 40,
        "test_mixtures": 100,
    },
    "lips": {"features": 32, "widths": [16, 32]},
    "model": {
        "n1": 2,
        "n2": 1,
        "depth": 3,
        "bottleneck_channels": 96,
        "audio_channels": 96,
        "video_channels": 32,
        "window": 512,
        "filterbank": "stft",
        "dropout": 0.0,
        "drop_path": 0.0,
        "token_dropout": 0.0,
    },
    "train": {
        "epochs": 4,
        "steps_per_epoch": 100,
        "batch_size": 8,
        "lr": 2e-3,
        "schedule": "cosine",
        "warmup_steps": 80,  # with 20, a rate of 1e-2 can settle on returning the mixture
    },
}

TINY = {
    "data": {"segment_seconds": 0.4, "validation_mixtures": 2, "test_mixtures": 8},
    "lips": {"features": 4, "widths": [2, 2]},
    "model": {
        "n1": 1,
        "n2": 0,
        "depth": 1,
        "bottleneck_channels": 4,
        "audio_channels": 4,
        "video_channels": 4,
        "window": 256,
        "filterbank": "stft",
        "dropout": 0.0,
        "drop_path": 0.0,
        "token_dropout": 0.0,
    },
    "train": {"epochs": 2, "steps_per_epoch": 2, "batch_size": 2},
}


class GAANetRecipe(Recipe[GAANetTaskSettings]):
    settings_class = GAANetTaskSettings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": PAPER,
        "published": PAPER | {"lips": {"front_end": "resnet18"}},
        "released": RELEASED,
        "small": SMALL,
        "tiny": TINY,
    }

    def trainings(self, settings: GAANetTaskSettings) -> list[Training]:
        return [Training("train", GAANetTask, settings)]
