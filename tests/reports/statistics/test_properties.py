"""Intervals and corrections of random scores, from fixed seeds."""

import numpy as np
import pytest

from avsweep.reports.statistics.intervals import (
    SIGNIFICANCE_LEVEL,
    apply_holm_correction,
    compute_paired_difference,
    group_clips,
)


def iter_experiments():
    """Yield a generator, the differences (seed, clip), and each clip's mixture and talkers."""
    for seed in range(40):
        rng = np.random.default_rng(seed)
        speakers, count, seeds = rng.integers([2, 4, 2], [12, 40, 7])
        pairs = [rng.choice(speakers, 2, replace=False) for _ in range(count)]
        mixtures = np.repeat(np.arange(count), 2)
        talkers = [[f"s{n}" for n in pairs[mixture]] for mixture in mixtures]
        differences = rng.normal(rng.normal(), 1, (seeds, 2 * count)) + rng.normal(
            0, 0.2, (seeds, 1)
        )
        yield rng, differences, mixtures, talkers


def summarize_differences(differences, mixtures, talkers):
    actual = compute_paired_difference(differences, group_clips(mixtures, talkers))
    return np.array([actual.low, actual.estimate, actual.high]), actual.p


def test_order_and_names_change_nothing():
    for rng, differences, mixtures, talkers in iter_experiments():
        bounds, p = summarize_differences(differences, mixtures, talkers)
        order = rng.permutation(len(mixtures))
        renamed = [[name[::-1] for name in reversed(talkers[clip])] for clip in order]
        moved = summarize_differences(
            rng.permutation(differences)[:, order], 99 - mixtures[order], renamed
        )
        assert moved[0] == pytest.approx(bounds) and moved[1] == pytest.approx(p)


def test_intervals_follow_shift_and_scale():
    for rng, differences, *clips in iter_experiments():
        bounds, p = summarize_differences(differences, *clips)
        shift, scale = rng.normal(0, 100), rng.choice([-1, 1]) * 10 ** rng.uniform(-4, 4)
        assert summarize_differences(differences + shift, *clips)[0] - shift == pytest.approx(
            bounds
        )
        scaled = summarize_differences(differences * scale, *clips)
        assert np.sort(scaled[0] / scale) == pytest.approx(bounds) and scaled[1] == pytest.approx(p)


def test_interval_contains_estimate_and_agrees_with_p():
    outputs = set()
    for _, differences, *clips in iter_experiments():
        (low, estimate, high), p = summarize_differences(differences, *clips)
        assert low < estimate < high and estimate == pytest.approx(differences.mean())
        assert (p < SIGNIFICANCE_LEVEL) == (low > 0 or high < 0)
        outputs.add(p < SIGNIFICANCE_LEVEL)
    assert outputs == {False, True}


def test_holm_is_monotone_and_lies_between_no_correction_and_bonferroni():
    rng = np.random.default_rng(0)
    for _ in range(200):
        p = (rng.random(rng.integers(1, 12)) ** 4).round(3)  # with ties
        corrected, order = np.array(apply_holm_correction(p)), rng.permutation(len(p))
        assert (p <= corrected).all() and (corrected <= np.minimum(1, len(p) * p)).all()
        assert (np.diff(corrected[np.argsort(p)]) >= 0).all()
        assert apply_holm_correction(p[order]) == corrected[order].tolist()
        assert (
            apply_holm_correction(np.minimum(1, p + rng.random(len(p)) / 10)) >= corrected
        ).all()
        assert (apply_holm_correction([*p, np.nan])[:-1] >= corrected).all()
