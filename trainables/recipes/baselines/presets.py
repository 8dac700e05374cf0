"""Builds the presets of the networks that ClearerVoice-Studio released."""

from typing import Any

from ..gaanet.recipe import SMALL, TINY

# Its configuration for two speakers of LRS2.
_RELEASED_TRAINING = {
    "epochs": 150,
    "batch_size": 8,
    "lr": 1e-3,
    "schedule": "plateau",
    "plateau_patience": 5,
    "stop_patience": 10,
}


def build_presets(
    segment_seconds: float, small: dict[str, Any], small_lr: float, tiny: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """Return the presets, with the `model` sections `small` and `tiny`.

    Those two have GAANet's data, lips and step count, so that their rows are comparable.
    """
    paper = {"data": {"segment_seconds": segment_seconds}, "train": _RELEASED_TRAINING}
    published = paper | {"lips": {"front_end": "resnet18"}}
    return {
        "paper": paper,
        "published": published,
        "released": published,
        "small": SMALL | {"model": small, "train": SMALL["train"] | {"lr": small_lr}},
        "tiny": TINY | {"model": tiny},
    }
