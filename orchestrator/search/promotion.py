"""Asynchronous successive halving that pauses and promotes trials within a budget of epochs."""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ...search_spaces.dotted_keys import FlatConfig
from ..storage.study_store import Trial
from .rungs import RungSchedule, TrialLength, sort_by_dominance


class PromotionScheduler:
    """Decides which trial trains next, and to which epoch. It has no state besides `trials`.

    Args:
        trials: The search's trials, to which new ones are appended.
        schedule: The rungs at which a trial pauses.
        study_params: The parameters of the trial that never pauses.
        budget_epochs: The epochs that all trials may use together.
        shortest_length: The length that a trial is assumed to have before it is sampled.
    """

    def __init__(
        self,
        trials: list[Trial],
        schedule: RungSchedule,
        study_params: FlatConfig,
        budget_epochs: float,
        shortest_length: TrialLength,
    ) -> None:
        self._trials, self._schedule, self._study_params = trials, schedule, study_params
        self._budget_epochs, self._new_total_epochs = budget_epochs, shortest_length.total_epochs
        positions = schedule.list_positions(shortest_length.monitored_epochs)
        self._new_first_epochs = math.ceil(positions[0]) if positions else self._new_total_epochs

    @property
    def committed_epochs(self) -> int:
        """The epochs that the trials have used once the running ones reach their next pause."""
        return sum(map(self._count_committed_epochs, self._trials))

    @property
    def affordable_trial_count(self) -> float:
        """An upper bound on the new trials that fit the budget, of which one must be completed."""
        if self._budget_epochs == math.inf:
            return math.inf
        spare_epochs = self._budget_epochs - self.committed_epochs - self._new_total_epochs
        return max(0, 1 + spare_epochs // self._new_first_epochs)

    def start_next_trial(
        self,
        create_trial: Callable[[], Trial | None] | None,
        is_out_of_time: bool = False,
    ) -> Trial | None:
        """Mark a paused or new trial as running, and return it. None if there is no work now.

        `create_trial` is None if no new trial is allowed, and returns None if none exists.
        """
        if trial := self._select_trial(create_trial, is_out_of_time):
            trial.state, trial.pause_epoch = "running", self._get_next_pause_epoch(trial)
        return trial

    def _select_trial(
        self, create_trial: Callable[[], Trial | None] | None, is_out_of_time: bool
    ) -> Trial | None:
        trials, scores = self._trials, self._schedule.compute_scores(self._trials)
        free_epochs = self._budget_epochs - self.committed_epochs
        paused_rungs = {t.number: self._get_rung(t) for t in trials if t.state == "paused"}
        for number, rung in paused_rungs.items():
            # An edit to the study can leave a paused trial that may not, or cannot, be ranked.
            is_unranked = rung < 0 or np.isnan(scores[number, rung, 0])
            if is_unranked or trials[number].params == self._study_params:
                return trials[number]
        paused_rungs = {
            number: rung
            for number, rung in paused_rungs.items()
            if self._count_epochs_to_completion(trials[number]) <= free_epochs
        }

        # Only a complete trial can win, so the budget always covers completing the best paused
        # trial, or instead any trial whose next score can still make it the best.
        pausing = [trial for trial in trials if trial.state == "running" and trial.pause_epoch]
        finalist = self._select_finalist(paused_rungs) if free_epochs < math.inf else None

        def count_reserved_epochs(excluded: Trial | None) -> int:
            contenders = (t for t in (finalist, *pausing) if t and t is not excluded)
            return max(map(self._count_epochs_to_completion, contenders), default=0)

        for trial in self._iter_promotable(scores, {} if is_out_of_time else paused_rungs):
            target = self._get_next_pause_epoch(trial)
            step = target - len(trial.curve) if target else self._count_epochs_to_completion(trial)
            if step + count_reserved_epochs(trial) <= free_epochs:
                return trial

        required_epochs = self._new_first_epochs + count_reserved_epochs(None)
        is_budget_reached = max(required_epochs, self._new_total_epochs) > free_epochs
        if create_trial and not is_budget_reached and (new_trial := create_trial()):
            trials.append(new_trial)
            return new_trial
        if pausing:
            return None  # their scores can change the ranking
        if create_trial and is_budget_reached:
            return finalist
        return next(self._iter_promotable(scores, paused_rungs, leaders_only=True), None)

    def _iter_promotable(
        self, scores: np.ndarray, paused_rungs: dict[int, int], leaders_only: bool = False
    ) -> Iterator[Trial]:
        """Yield the paused trials in the top fraction of their rung, from the highest rung down.

        With `leaders_only`, the top is one trial for each objective, besides the study's own.
        """
        for rung in sorted(set(paused_rungs.values()), reverse=True):
            numbers = np.flatnonzero(~np.isnan(scores[:, rung, 0]))
            ranked = [self._trials[n] for n in numbers[sort_by_dominance(scores[numbers, rung])]]
            if leaders_only:
                top = [t for t in ranked if t.params != self._study_params][: scores.shape[2]]
            else:
                top = ranked[: int(len(ranked) / self._schedule.reduction)]
            yield from (trial for trial in top if paused_rungs.get(trial.number) == rung)

    def _select_finalist(self, numbers: Iterable[int]) -> Trial | None:
        normal_scores = self._schedule.compute_normal_scores(self._trials)[:, 0]
        trials = (self._trials[number] for number in numbers)
        return max(trials, key=lambda trial: normal_scores[trial.number], default=None)

    def _get_rung(self, trial: Trial) -> int:
        """Return the index of the last rung that `trial` has reached, or -1."""
        return bisect.bisect(self._schedule.list_pause_epochs(trial), len(trial.curve)) - 1

    def _get_next_pause_epoch(self, trial: Trial) -> int | None:
        epochs = self._schedule.list_pause_epochs(trial)[self._get_rung(trial) + 1 :]
        return epochs[0] if epochs and trial.params != self._study_params else None

    def _count_epochs_to_completion(self, trial: Trial) -> int:
        return self._schedule.get_length(trial).total_epochs - self._count_committed_epochs(trial)

    def _count_committed_epochs(self, trial: Trial) -> int:
        if trial.state in ("running", "failed"):
            return trial.pause_epoch or self._schedule.get_length(trial).total_epochs
        if trial.epoch_count is not None:
            return trial.epoch_count
        if trial.state == "complete":
            return self._schedule.get_length(trial).total_epochs
        return max(1, len(trial.curve))
