"""Video degradations, for training augmentation and as evaluation conditions.

Each one modifies one speaker's grayscale frames, (frame, height, width), in place.
"""

from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from numpy.random import Generator
from pydantic import Field

from ...models.settings import Settings

Probability = Annotated[float, Field(ge=0, le=1)]

Condition = Literal[
    "mask", "blur", "dropped_frames", "frozen_frames", "low_resolution", "shift", "no_video"
]

MAX_SHIFT_FRAMES = 10


class DamageSettings(Settings):
    """The probability of each degradation, per visible speaker of a training example."""

    mask: Probability = 0.0
    blur: Probability = 0.0
    dropped_frames: Probability = 0.0
    frozen_frames: Probability = 0.0
    low_resolution: Probability = 0.0
    shift: Probability = 0.0
    no_video: Probability = 0.0


def _sample_segment(length: int, min_fraction: float, max_fraction: float, rng: Generator) -> slice:
    size = max(1, round(length * rng.uniform(min_fraction, max_fraction)))
    start = rng.integers(length - size + 1)
    return slice(start, start + size)


def _shift_frames(lips: np.ndarray, rng: Generator) -> None:
    delay = rng.integers(1, MAX_SHIFT_FRAMES + 1) * rng.choice((-1, 1))
    lips[:] = lips.take(np.arange(len(lips)) - delay, axis=0, mode="clip")


def _mask_mouth(lips: np.ndarray, rng: Generator) -> None:
    # A box wider and taller than half the frame always covers its center, where the mouth is.
    rows, columns = (_sample_segment(side, 0.52, 0.75, rng) for side in lips.shape[1:])
    lips[_sample_segment(len(lips), 0.5, 1.0, rng), rows, columns] = rng.integers(256)


def _blur_frames(lips: np.ndarray, rng: Generator) -> None:
    from scipy.ndimage import gaussian_filter

    blurred = gaussian_filter(lips, rng.uniform(2, 5), output=np.float32, axes=(1, 2), truncate=3)
    lips[:] = np.rint(blurred)


def _reduce_resolution(lips: np.ndarray, rng: Generator) -> None:
    frames, height, width = lips.shape
    block = rng.choice((4, 8, 11))  # these divide 88
    coarse = lips.reshape(frames, height // block, block, width // block, block).mean(axis=(2, 4))
    lips[:] = np.rint(coarse).astype(np.uint8).repeat(block, axis=1).repeat(block, axis=2)


def _freeze_frames(lips: np.ndarray, rng: Generator) -> None:
    frozen = _sample_segment(len(lips), 0.2, 0.6, rng)
    lips[frozen] = lips[frozen.start]


def _drop_frames(lips: np.ndarray, rng: Generator) -> None:
    count = max(1, round(len(lips) * rng.uniform(0.1, 0.5)))
    lips[rng.choice(len(lips), count, replace=False)] = 0


def _remove_video(lips: np.ndarray, rng: Generator) -> None:
    lips[:] = 0


# In the order in which they affect a real video: scene, camera, transmission.
DEGRADATIONS: dict[Condition, Callable[[np.ndarray, Generator], None]] = {
    "shift": _shift_frames,
    "mask": _mask_mouth,
    "blur": _blur_frames,
    "low_resolution": _reduce_resolution,
    "frozen_frames": _freeze_frames,
    "dropped_frames": _drop_frames,
    "no_video": _remove_video,
}


def apply_random_degradations(lips: np.ndarray, settings: DamageSettings, rng: Generator) -> None:
    for (kind, degrade), draw in zip(
        DEGRADATIONS.items(), rng.random(len(DEGRADATIONS)), strict=True
    ):
        if draw < getattr(settings, kind):
            degrade(lips, rng)
