import math

import numpy as np
import pytest
from scipy.stats import t, ttest_1samp

from avsweep.reports.statistics.intervals import (
    apply_holm_correction,
    compute_paired_difference,
    group_clips,
)

RING = [["a", "b"], ["b", "c"], ["c", "d"], ["d", "a"]]


def compute_difference(values, talkers=RING):
    groups = group_clips(np.arange(len(talkers)), talkers)
    return compute_paired_difference(np.array(values, dtype=float), groups)


def test_interval_matches_manual_calculation():
    # Seed means 2 and 4 give V_seed = 2 / 2. Over seeds the clips are 1, 2, 3, 6; without a, b, c
    # or d their mean is 2.5, 4.5, 3.5 or 1.5, so V_speaker = 3/4 * 5.
    d = compute_difference([[0, 1, 2, 5], [2, 3, 4, 7]])
    half = math.sqrt(12.7062**2 * 1 + 3.18245**2 * 3.75)
    assert (d.estimate, d.low, d.high) == pytest.approx((3, 3 - half, 3 + half), abs=1e-3)
    assert math.hypot(t.isf(d.p / 2, 1), t.isf(d.p / 2, 3) * 3.75**0.5) == pytest.approx(3)


def test_one_seed_has_the_speaker_interval_and_no_p():
    d = compute_difference([[1, 2, 3, 6]])
    assert d.high - d.estimate == pytest.approx(3.18245 * 3.75**0.5, abs=1e-4)
    assert math.isnan(d.p)


def test_without_speaker_variance_it_is_a_t_test_over_seeds():
    seeds = [0.4, 0.9, 0.6]
    assert compute_difference([[s] * 4 for s in seeds]).p == pytest.approx(
        ttest_1samp(seeds, 0).pvalue
    )


def test_zero_variance_gives_zero_width():
    same, shifted = compute_difference([[0] * 4] * 2), compute_difference([[0.5] * 4] * 2)
    assert (same.low, same.high, same.p, same.identical) == (0, 0, 1, True)
    assert (shifted.low, shifted.high, shifted.identical) == (0.5, 0.5, False)
    assert shifted.p < 1e-20


def test_one_mixture_gives_no_interval():
    d = compute_difference([[1], [2]], [["a", "b"]])
    assert d.estimate == 1.5
    assert np.isnan([d.low, d.high, d.p]).all()


@pytest.mark.parametrize(
    "talkers",
    [
        [["a", "b"], ["b", "c"], ["c", "a"], ["a", "b"]],
        [["a", "b"], ["a", "c"], ["a", "d"], ["a", "e"]],
        [["", ""]] * 4,
        [[]] * 4,
    ],
    ids=["three speakers", "one speaker in all", "blank names", "no names"],
)
def test_clips_are_grouped_by_mixture_where_speakers_cannot_be(talkers):
    groups = group_clips(np.repeat([7, 8, 9, 10], 2), [pair for pair in talkers for _ in range(2)])
    means = np.array([1.0, 2, 3, 6])
    assert not groups.by_speaker
    assert groups.compute_variance(np.repeat(means, 2) + [1, -1] * 4) == pytest.approx(
        means.var(ddof=1) / 4
    )


def test_jackknife_equals_leaving_each_speaker_out():
    rng = np.random.default_rng(0)
    talkers = [list(rng.choice(list("abcdefg"), rng.integers(2, 4))) for _ in range(50)]
    values = rng.normal(5, 1, 50)
    means = np.array([values[[s not in audible for audible in talkers]].mean() for s in "abcdefg"])
    expected = 6 / 7 * ((means - means.mean()) ** 2).sum()
    assert group_clips(np.arange(50), talkers).compute_variance(values) == pytest.approx(expected)


def test_holm_correction_matches_manual_calculation():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert apply_holm_correction([0.7, 0.8]) == [1, 1]
    assert apply_holm_correction([math.nan, 0.02]) == pytest.approx([math.nan, 0.04], nan_ok=True)


def simulate_rejection_rate(seed_sd, speaker_sd, effect=0.0, seeds=3, repetitions=1500):
    """Return the fraction of simulated studies (200 mixtures, 20 speakers) that claim an effect."""
    rng = np.random.default_rng(1)
    pairs = np.array([rng.choice(20, 2, replace=False) for _ in range(200)])
    audible = np.stack([pairs, pairs[:, ::-1]], axis=1).reshape(-1, 2)  # the target first
    groups = group_clips(np.repeat(np.arange(200), 2), [[f"s{n}" for n in p] for p in audible])
    claims = 0
    for _ in range(repetitions):
        as_target, as_rival = rng.normal(0, speaker_sd, (2, 20))
        values = effect + as_target[audible[:, 0]] + 0.5 * as_rival[audible[:, 1]]
        values = values + rng.normal(0, seed_sd, (seeds, 1)) + rng.normal(0, 0.5, (seeds, 400))
        claims += compute_paired_difference(values, groups).p < 0.05
    return claims / repetitions


@pytest.mark.parametrize(
    ("seed_sd", "speaker_sd"),
    [(0.5, 0.05), (0.01, 1.0), (0.2, 0.5)],
    ids=["seeds dominate", "speakers dominate", "balanced"],
)
def test_false_positives_stay_below_six_percent(seed_sd, speaker_sd):
    assert simulate_rejection_rate(seed_sd, speaker_sd) <= 0.06


def test_true_effect_is_detected():
    assert simulate_rejection_rate(0.2, 0.2, effect=0.5, seeds=5, repetitions=200) > 0.85
