from typing import get_args

import numpy as np
import pytest

from avsweep.trainables.data.video_augmentation import (
    DEGRADATIONS,
    Condition,
    DamageSettings,
    apply_random_degradations,
)

CLEAN = np.random.default_rng(0).integers(1, 256, size=(25, 88, 88), dtype=np.uint8)


def iter_degraded(kind, draws=10):
    for seed in range(draws):
        lips = CLEAN.copy()
        DEGRADATIONS[kind](lips, np.random.default_rng(seed))
        yield lips


def find_source_frames(lips):
    """Return the index of the clean frame that each frame equals, or -1."""
    numbers = {frame.tobytes(): number for number, frame in enumerate(CLEAN)}
    return np.array([numbers.get(frame.tobytes(), -1) for frame in lips])


def test_conditions_settings_and_functions_name_the_same_kinds():
    assert set(get_args(Condition)) == set(DamageSettings.model_fields) == set(DEGRADATIONS)


def test_mask_covers_center_in_half_the_frames():
    for lips in iter_degraded("mask"):
        assert (np.ptp(lips[:, 42:46, 42:46], axis=(1, 2)) == 0).sum() >= 12
        assert (lips == CLEAN).mean() > 0.4


@pytest.mark.parametrize("kind", ["blur", "low_resolution"])
def test_detail_is_lost_within_each_frame_but_brightness_is_not(kind):
    for lips in iter_degraded(kind, draws=3):
        assert lips.std() < CLEAN.std() / 3
        np.testing.assert_allclose(lips.mean(axis=(1, 2)), CLEAN.mean(axis=(1, 2)), atol=0.1)


def test_dropped_frames_are_black_and_others_unchanged():
    for lips in iter_degraded("dropped_frames"):
        black = ~lips.any(axis=(1, 2))
        assert 2 <= black.sum() <= 13
        assert np.array_equal(lips[~black], CLEAN[~black])


def test_frozen_frames_repeat_one_frame():
    for lips in iter_degraded("frozen_frames"):
        displayed = find_source_frames(lips)
        late = np.flatnonzero(displayed != np.arange(25))
        assert 4 <= len(late) <= 14
        assert set(displayed[late]) == {late[0] - 1}


def test_shifts_go_either_way_by_one_to_ten_frames():
    delays = set()
    for lips in iter_degraded("shift", draws=150):
        delay = 12 - find_source_frames(lips)[12]
        assert find_source_frames(lips).tolist() == np.clip(np.arange(25) - delay, 0, 24).tolist()
        delays.add(delay)
    assert delays == set(range(-10, 11)) - {0}


def test_degradations_follow_their_probabilities():
    rng, settings = np.random.default_rng(0), DamageSettings(no_video=0.1)
    videos = np.ones((2000, 1, 1, 1), np.uint8)
    for lips in videos:
        apply_random_degradations(lips, settings, rng)
    assert 1 - videos.mean() == pytest.approx(0.1, abs=0.02)
