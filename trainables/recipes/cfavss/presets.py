"""The presets of CF-AVSS: the published configuration, and two that fit a CPU."""

from typing import Any

_SCENES = {
    "talkers": [0.75, 0.2, 0.05],
    "rirs": "simulated",
    "noise": "simulated",
    "damage": {"mask": 0.1, "blur": 0.1, "dropped_frames": 0.1, "no_video": 0.1},
}
_METRICS = {"metrics": ["si_sdr", "pesq", "stoi"]}

_PAPER_TRAINING = {
    "optimizer": "adamw",
    "lr": 1e-3,
    "weight_decay": 1e-4,
    "batch_size": 8,
    "epochs": 50,
}

_SMALL_GRID = {
    "frequency_stride": 4,
    "channels": 12,
    "unfold_size": 4,
    "unfold_hop": 4,
    "hidden": 24,
    "heads": 1,
    "query_size": 64,
    "output": "mask",
}
_SMALL_TRAINING = _PAPER_TRAINING | {"lr": 4e-3, "schedule": "cosine", "warmup_steps": 20}

_TINY_GRID = _SMALL_GRID | {"frequency_stride": 16, "channels": 4, "hidden": 4}
_TINY_TRAINING = _PAPER_TRAINING | {"batch_size": 2, "epochs": 2, "steps_per_epoch": 2}

_PAPER: dict[str, Any] = {
    "data": _SCENES | {"segment_seconds": 4},
    "evaluate": _METRICS,
    # With heads that map to the spectrum, the coarse stage stalls at returning the mixture.
    "coarse": {"model": {"input": "compressed", "output": "mask"}, "train": _PAPER_TRAINING},
    "refine": {"model": {"output": "mask"}, "train": _PAPER_TRAINING},
}

PRESETS: dict[str, dict[str, Any]] = {
    "paper": _PAPER,
    "published": _PAPER | {"lips": {"front_end": "avhubert"}},
    "small": {
        "data": _SCENES | {"segment_seconds": 1.6, "validation_mixtures": 24, "test_mixtures": 40},
        "evaluate": _METRICS,
        "lips": {"features": 32, "widths": [8, 16]},
        "coarse": {
            "model": _SMALL_GRID
            | {"blocks": 2, "symmetric": True, "input": "magnitude", "lip_channels": 32},
            "loss": {"first_level_db": 10},
            "train": _SMALL_TRAINING | {"batch_size": 4, "epochs": 12, "steps_per_epoch": 100},
        },
        "refine": {
            "model": _SMALL_GRID | {"blocks": 1},
            "loss": {"discriminators": {"period_width": 1, "band_width": 4, "seconds": 0.5}},
            "train": _SMALL_TRAINING | {"batch_size": 4, "epochs": 3, "steps_per_epoch": 40},
        },
    },
    "tiny": {
        "data": _SCENES | {"segment_seconds": 0.4, "validation_mixtures": 4, "test_mixtures": 4},
        "evaluate": {"metrics": ["si_sdr"]},
        "lips": {"features": 8, "widths": [2, 2]},
        "coarse": {
            "model": _TINY_GRID | {"blocks": 2, "lip_channels": 8},
            "train": _TINY_TRAINING,
        },
        "refine": {
            "model": _TINY_GRID | {"blocks": 1},
            "loss": {"discriminators": {"period_width": 1, "band_width": 1, "seconds": 0.1}},
            "train": _TINY_TRAINING,
        },
    },
}
