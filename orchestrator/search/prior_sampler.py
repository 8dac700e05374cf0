"""The default sampler: a Gaussian process on trial ranks, with the study's values as a prior."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import ndtr

from ...search_spaces.dotted_keys import FlatConfig
from ..storage.study_store import Trial
from .encoding import UnitEncoding
from .space import SearchSpace

_CANDIDATE_COUNT = 120  # few, since a thorough optimization overtrusts the model
# The standard deviation around a point, in ranges, and the probability of redrawing a category.
_PRIOR_WIDTH, _BEST_TRIAL_WIDTH = 1 / 4, 1 / 2
_NOISE_VARIANCE = 0.1
_MAX_MODELED_TRIALS = 200


class PriorSampler:
    """Orders random candidates by their expected improvement.

    A third of the candidates is uniform. The rest lie around the best trial, except for a share
    around the study's values, which falls from a third to none with the rank of their trial.
    The kernel is fixed, since a few dozen trials are too few to fit it.
    """

    def __init__(self, space: SearchSpace, study_values: FlatConfig) -> None:
        self._encoding = UnitEncoding(space, study_values)
        (self._prior_row,) = self._encoding.encode_points([study_values])
        self._length_scale = np.sqrt(len(space.dimensions)) / 2

    def iter_candidates(
        self, trials: Sequence[Trial], normal_scores: np.ndarray, generator: np.random.Generator
    ) -> Iterator[tuple[FlatConfig, dict[str, object]]]:
        if np.isfinite(normal_scores[:, 0]).sum() < 2:
            candidates = self._sample_neighbors(
                self._prior_row, _PRIOR_WIDTH, _CANDIDATE_COUNT, generator
            )
        else:
            rows = self._encoding.encode_points([trial.params for trial in trials])
            scores = _scalarize_scores(normal_scores, generator)
            candidates = self._sample_candidates(rows, scores, generator)
            improvements = self._compute_expected_improvements(rows, scores, candidates)
            candidates = candidates[np.argsort(-improvements, kind="stable")]
        return ((self._encoding.decode_row(row), {}) for row in candidates)

    def _sample_candidates(
        self, rows: np.ndarray, scores: np.ndarray, generator: np.random.Generator
    ) -> np.ndarray:
        prior_score = scores[self._encoding.compute_distances(rows, self._prior_row[None]).argmin()]
        third = _CANDIDATE_COUNT // 3
        prior_count = round(third * float(ndtr(prior_score)))
        groups = [
            self._encoding.sample_rows(third, generator),
            self._sample_neighbors(self._prior_row, _PRIOR_WIDTH, prior_count, generator),
            self._sample_neighbors(
                rows[scores.argmax()], _BEST_TRIAL_WIDTH, 2 * third - prior_count, generator
            ),
        ]
        return self._encoding.snap_rows(np.concatenate(groups))

    def _sample_neighbors(
        self, row: np.ndarray, width: float, count: int, generator: np.random.Generator
    ) -> np.ndarray:
        shape = count, len(row)
        is_redrawn = generator.random(shape) < width
        categories = np.where(is_redrawn, self._encoding.sample_rows(count, generator), row)
        numbers = generator.normal(row, width, shape)
        return np.where(self._encoding.is_categorical, categories, numbers)

    def _compute_expected_improvements(
        self, rows: np.ndarray, scores: np.ndarray, candidates: np.ndarray
    ) -> np.ndarray:
        indexes = select_modeled_trials(scores)
        rows, scores = rows[indexes], scores[indexes]
        covariance = self._compute_kernel(rows, rows)
        factor = cho_factor(covariance + _NOISE_VARIANCE * np.eye(len(rows)))
        weights, cross = cho_solve(factor, scores), self._compute_kernel(rows, candidates)
        deviations = np.sqrt(1 - (cross * cho_solve(factor, cross)).sum(axis=0))
        gains = (weights @ cross - (covariance @ weights).max()) / deviations
        return deviations * (gains * ndtr(gains) + np.exp(-(gains**2) / 2) / np.sqrt(2 * np.pi))

    def _compute_kernel(self, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
        """Return the Matérn 5/2 covariances."""
        scaled = (
            np.sqrt(5) * self._encoding.compute_distances(rows, other_rows) / self._length_scale
        )
        return (1 + scaled + scaled**2 / 3) * np.exp(-scaled)


def select_modeled_trials(scores: np.ndarray) -> np.ndarray:
    """Return the indexes of the best and the latest trials, to bound a Gaussian process's cost."""
    half = _MAX_MODELED_TRIALS // 2
    return np.union1d(np.argsort(-scores)[:half], np.arange(len(scores))[-half:])


def _scalarize_scores(normal_scores: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return a standardized random mixture of the objectives.

    A trial without a score gets the mean, which steers parallel trials away from it.
    """
    scores = normal_scores @ generator.dirichlet(np.ones(normal_scores.shape[1]))
    return np.nan_to_num(scores / (np.nanstd(scores) or 1))
