"""The rungs of successive halving, and the ranking of trials that reached different rungs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ...search_spaces.search import EarlyStopping
from ..storage.study_store import Trial


class TrialLength(NamedTuple):
    monitored_epochs: int  # of the training that can pause
    total_epochs: int  # of all trainings that the trial does not share; at least 1


class RungSchedule:
    """Rungs at equal fractions of each trial's epochs, so that schedules are compared in phase.

    Args:
        settings: None for a schedule without rungs.
        shortest_epochs: The lowest `monitored_epochs` in the space. The rungs are whole epochs of
            such a trial; the score of a longer one is interpolated between two epochs.
        objective_count: The number of scores at each rung.
        get_length: Returns the length of a trial.
    """

    def __init__(
        self,
        settings: EarlyStopping | None,
        shortest_epochs: int,
        objective_count: int,
        get_length: Callable[[Trial], TrialLength],
    ) -> None:
        self.objective_count, self._get_length = objective_count, get_length
        self.reduction = settings.reduction if settings else 1.0
        self._shortest_epochs = max(2, shortest_epochs)
        self._rung_epochs = _list_rung_epochs(settings, self._shortest_epochs) if settings else []
        self._lengths: dict[int, TrialLength] = {}
        self.list_positions = functools.cache(self._list_positions)

    @property
    def rung_count(self) -> int:
        return len(self._rung_epochs)

    def get_length(self, trial: Trial) -> TrialLength:
        if trial.number not in self._lengths:
            self._lengths[trial.number] = self._get_length(trial)
        return self._lengths[trial.number]

    def _list_positions(self, epochs: int) -> list[float]:
        """Return the fractional epoch of each rung at which a training of `epochs` can pause."""
        positions = (rung * epochs / self._shortest_epochs for rung in self._rung_epochs)
        return [position for position in positions if 1 <= position <= epochs - 1]

    def list_pause_epochs(self, trial: Trial) -> list[int]:
        return [*map(math.ceil, self.list_positions(self.get_length(trial).monitored_epochs))]

    def list_scored_epochs(self, trial: Trial) -> set[int]:
        """Return the epochs from which the scores of `trial` at the rungs are interpolated."""
        positions = self.list_positions(self.get_length(trial).monitored_epochs)
        return {*map(math.floor, positions), *map(math.ceil, positions)}

    def compute_scores(self, trials: Sequence[Trial]) -> np.ndarray:
        """Return the scores at each rung, (trial, rung, objective), with NaN where unknown."""
        scores = np.full((len(trials), self.rung_count, self.objective_count), np.nan)
        for row, trial in zip(scores, trials if self.rung_count else (), strict=False):
            if trial.state == "diverged":
                row[:] = -np.inf
                continue
            positions = self.list_positions(self.get_length(trial).monitored_epochs)
            for rung, position in enumerate(positions):
                if position > len(trial.curve):
                    break
                before = self._get_epoch_scores(trial, math.floor(position))
                after = self._get_epoch_scores(trial, math.ceil(position))
                if before and after:
                    pairs = zip(before, after, strict=True)
                    row[rung] = [a + position % 1 * (b - a) for a, b in pairs]
        return scores

    def compute_normal_scores(self, trials: Sequence[Trial]) -> np.ndarray:
        """Return an estimate of each trial's final rank as a normal score, (trial, objective).

        Trials are ranked at the first rung. Those that reach each later rung, or the end, then
        exchange their ranks by their scores there. Scores of different rungs are thus never
        compared. A trial that ended without a score is last, and one that awaits it gets NaN.
        """
        unknown = [math.nan] * self.objective_count
        final = np.reshape([t.objectives or unknown for t in trials], (-1, 1, len(unknown)))
        levels = np.concatenate([self.compute_scores(trials), final], axis=1)
        has_score = np.isfinite(levels[..., 0]).any(axis=1)
        is_ranked = has_score | np.array([trial.is_finished for trial in trials], dtype=bool)
        levels, default = levels[is_ranked], np.where(has_score, np.inf, -np.inf)[is_ranked]
        result = np.full((len(trials), self.objective_count), np.nan)
        for objective, scores in enumerate(np.moveaxis(levels, 2, 0)):
            ranks = compute_ranks(np.where(np.isnan(scores[:, 0]), default, scores[:, 0]))
            for level in scores.T[1:]:
                reached = np.isfinite(level)
                ranks[reached] = np.sort(ranks[reached])[compute_ranks(level[reached])]
            result[is_ranked, objective] = ndtri((ranks + 0.5) / len(ranks))
        return result

    def _get_epoch_scores(self, trial: Trial, epoch: int) -> list[float] | None:
        if self.objective_count == 1:
            return [trial.curve[epoch - 1]]
        return trial.epoch_objectives.get(str(epoch))


def compute_ranks(scores: np.ndarray) -> np.ndarray:
    """Return ranks along axis 0, from 0 for the lowest score. A tie favors the earlier row."""
    return len(scores) - 1 - np.argsort(np.argsort(-scores, axis=0, kind="stable"), axis=0)


def sort_by_dominance(scores: np.ndarray) -> np.ndarray:
    """Return the row indexes of `scores`, (row, objective), from best to worst.

    Rows that fewer others dominate come first, and among those the best in any one objective.
    """
    ranks = compute_ranks(scores)
    if scores.shape[1] == 1:
        return np.argsort(-ranks[:, 0])
    dominator_counts = [((scores >= row).all(1) & (scores > row).any(1)).sum() for row in scores]
    return np.lexsort((-ranks[:, 0], -ranks.max(axis=1), dominator_counts))


def _list_rung_epochs(settings: EarlyStopping, epochs: int) -> list[int]:
    # The first epoch is mostly warm-up, and predicts the final score poorly.
    rung = settings.grace_epochs or max(math.ceil(epochs / 8), min(2, epochs - 1))
    rungs: list[int] = []
    # A later rung close to the end would save too little.
    while rung < epochs and (not rungs or rung * math.sqrt(settings.reduction) <= epochs):
        rungs.append(rung)
        rung = max(rung + 1, round(rung * settings.reduction))
    return rungs
