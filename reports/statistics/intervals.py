"""Confidence intervals that include the variance between seeds and between speakers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtrit

SIGNIFICANCE_LEVEL = 0.05
POWER = 0.8
MIN_SPEAKERS = 4
MIN_P_VALUE = 1e-30


@dataclass(frozen=True)
class JackknifeGroups:
    """The groups that the jackknife omits in turn: clip `clips[i]` is in group `members[i]`."""

    members: np.ndarray
    clips: np.ndarray
    by_speaker: bool

    @property
    def count(self) -> int:
        return int(self.members.max(initial=-1)) + 1

    def compute_variance(self, values: np.ndarray) -> float:
        """Return the jackknife variance of the mean of `values` (clip)."""
        centered = values - values.mean()
        remaining_counts = len(values) - np.bincount(self.members)
        means = -np.bincount(self.members, weights=centered[self.clips]) / remaining_counts
        return float((self.count - 1) * means.var())


def group_clips(mixtures: np.ndarray, talkers: Sequence[Sequence[str]]) -> JackknifeGroups:
    """Group the clips by each speaker in them, or by mixture if that is not possible."""
    numbers: dict[str, int] = {}
    pairs = [
        (numbers.setdefault(name, len(numbers)), clip)
        for clip, names in enumerate(talkers)
        for name in dict.fromkeys(names)
    ]
    are_named = all(map(len, talkers)) and all(numbers)
    if are_named and len(numbers) >= MIN_SPEAKERS:
        members, clips = np.array(pairs).T
        # Omitting a speaker who is in every mixture would leave no clips.
        if np.bincount(members).max() < len(mixtures):
            return JackknifeGroups(members, clips, by_speaker=True)
    members = np.unique(mixtures, return_inverse=True)[1]
    return JackknifeGroups(members, np.arange(len(mixtures)), by_speaker=False)


@dataclass(frozen=True)
class Difference:
    """A mean paired difference. Its bounds are NaN if all clips come from one mixture."""

    estimate: float
    per_seed: np.ndarray
    variances: list[tuple[int, float]]  # degrees of freedom and variance, for each source
    identical: bool  # zero on every clip

    def compute_half_width(self, level: float = SIGNIFICANCE_LEVEL) -> float:
        return math.sqrt(sum(stdtrit(df, level / 2) ** 2 * v for df, v in self.variances))

    def compute_detectable_effect(self, comparison_count: int) -> float:
        """Return the true difference that would be significant with a probability of `POWER`.

        It assumes these variances, and Holm's strictest level for `comparison_count` comparisons.
        """
        threshold = self.compute_half_width(SIGNIFICANCE_LEVEL / comparison_count)
        return threshold + self.compute_half_width(2 * (1 - POWER))

    @property
    def low(self) -> float:
        return self.estimate - self.compute_half_width()

    @property
    def high(self) -> float:
        return self.estimate + self.compute_half_width()

    @property
    def p(self) -> float:
        """The level at which the interval touches zero; NaN with one seed or one mixture."""
        if len(self.per_seed) < 2 or math.isnan(self.compute_half_width()):
            return math.nan
        if self.estimate == 0:
            return 1.0

        def compute_excess(log_level: float) -> float:
            return self.compute_half_width(math.exp(log_level)) - abs(self.estimate)

        if compute_excess(lowest := math.log(MIN_P_VALUE)) <= 0:
            return MIN_P_VALUE
        return math.exp(brentq(compute_excess, lowest, 0))  # pyright: ignore[reportArgumentType]


def compute_paired_difference(differences: np.ndarray, groups: JackknifeGroups) -> Difference:
    """Return the mean and the variance components of `differences` (seed, clip)."""
    per_seed = differences.mean(axis=1)
    seeds = len(per_seed)
    between_groups = (
        groups.compute_variance(differences.mean(axis=0)) if groups.count > 1 else math.nan
    )
    variances = [(groups.count - 1, between_groups)]
    if seeds > 1:
        variances.append((seeds - 1, float(per_seed.var(ddof=1)) / seeds))
    return Difference(float(per_seed.mean()), per_seed, variances, not differences.any())


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's correction. A NaN stays NaN, but counts as a comparison."""
    p = np.array(p_values, dtype=float)
    order = np.argsort(p)
    p[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return p.tolist()
