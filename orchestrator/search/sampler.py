"""Chooses the parameters of a new trial: a start point, or a sampler's first valid candidate."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from ...search_spaces.dotted_keys import FlatConfig
from ..storage.study_store import Trial
from .encoding import UnitEncoding
from .optuna_sampler import OptunaSampler
from .prior_sampler import PriorSampler
from .rungs import RungSchedule
from .space import SearchSpace

_RANDOM_ATTEMPTS = 200
_MAX_ENUMERATED_POINTS = 10_000

type Candidate = tuple[FlatConfig, dict[str, Any]]
"""A point, and the state that its sampler needs stored with the trial."""


class Sampler(Protocol):
    def iter_candidates(
        self, trials: Sequence[Trial], normal_scores: np.ndarray, generator: np.random.Generator
    ) -> Iterator[Candidate]:
        """Yield finitely many points, best first. They must depend only on the arguments.

        `normal_scores` is the result of `RungSchedule.compute_normal_scores` for `trials`.
        """
        ...


class TrialFactory:
    """Creates trials that depend only on `seed` and on the earlier trials.

    Args:
        space: The sampled keys.
        schedule: Ranks the earlier trials.
        sampler_name: The value of `search.sampler`.
        seed: The value of `search.seed`.
        start_points: The points to try first, after the study's own.
        allows_params: Returns whether a point satisfies the constraints.
    """

    def __init__(
        self,
        space: SearchSpace,
        schedule: RungSchedule,
        sampler_name: str,
        seed: int,
        start_points: Sequence[FlatConfig] = (),
        allows_params: Callable[[FlatConfig], bool] = lambda params: True,
    ) -> None:
        self._space, self._schedule, self._seed = space, schedule, seed
        self._start_points, self._allows_params = [space.study_point, *start_points], allows_params
        self._rejected_keys: set[str] = set()
        self._sampler: Sampler = (
            PriorSampler(space, space.study_values)
            if sampler_name == "auto"
            else OptunaSampler(space, sampler_name)
        )

    def create_trial(self, trials: Sequence[Trial]) -> Trial | None:
        """Return the trial that follows `trials`, or None if the space is exhausted."""
        tried_keys = {get_point_key(trial.params) for trial in trials}
        for params, sampler_state in self._iter_candidates(trials):
            if (key := get_point_key(params)) in tried_keys or key in self._rejected_keys:
                continue
            if self._allows_params(params):
                return Trial(len(trials), params, sampler_state=sampler_state)
            self._rejected_keys.add(key)
        return None

    def _iter_candidates(self, trials: Sequence[Trial]) -> Iterator[Candidate]:
        yield from ((point, {}) for point in self._start_points)
        generator = np.random.default_rng([self._seed, len(trials)])
        normal_scores = self._schedule.compute_normal_scores(trials)
        yield from self._sampler.iter_candidates(trials, normal_scores, generator)
        yield from ((point, {}) for point in self._iter_random_points(generator))

    def _iter_random_points(self, generator: np.random.Generator) -> Iterator[FlatConfig]:
        space = self._space
        if space.size <= _MAX_ENUMERATED_POINTS:
            points = list(space.iter_points(lambda d: d.list_values(_MAX_ENUMERATED_POINTS)))
            return (points[index] for index in generator.permutation(len(points)))
        encoding = UnitEncoding(space, space.study_values)
        return map(encoding.decode_row, encoding.sample_rows(_RANDOM_ATTEMPTS, generator))


def get_point_key(params: FlatConfig) -> str:
    return repr(sorted(params.items()))
