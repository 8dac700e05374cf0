"""The scheduler and the default sampler, on curves that are functions of the parameters."""

import json
import math
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest

from avsweep.orchestrator.search.promotion import PromotionScheduler
from avsweep.orchestrator.search.rungs import RungSchedule, TrialLength
from avsweep.orchestrator.search.sampler import TrialFactory
from avsweep.orchestrator.search.space import Dimension, SearchSpace
from avsweep.orchestrator.storage.study_store import Trial
from avsweep.search_spaces.search import EarlyStopping

EPOCHS = 24  # the rungs are at epochs 3 and 9
LENGTH = TrialLength(EPOCHS, EPOCHS)


def get_length(trial):
    return TrialLength(*[trial.params.get("epochs", EPOCHS)] * 2)


def compute_score(params, epoch):
    return math.log(epoch) - (params["x"] - 0.8) ** 2 - (params["y"] - 0.8) ** 2


class SimulatedSearch:
    def __init__(self, trials=(), budget=math.inf, trial_limit=1000, seed=0, study_value=0.1):
        self.trials, self.trial_limit, self.epoch_count = list(trials), trial_limit, 0
        base = SimpleNamespace(values={"x": study_value, "y": study_value})
        space = SearchSpace(base, [Dimension(key, None, 0.0, 1.0) for key in "xy"])
        schedule = RungSchedule(EarlyStopping(), EPOCHS, 1, get_length)
        self.factory = TrialFactory(space, schedule, "auto", seed)
        self.scheduler = PromotionScheduler(
            self.trials, schedule, space.study_point, budget * EPOCHS, LENGTH
        )

    def start_next_trial(self):
        if len(self.trials) == self.trial_limit:
            return self.scheduler.start_next_trial(None)
        return self.scheduler.start_next_trial(lambda: self.factory.create_trial(self.trials))

    def train(self, trial):
        end = trial.pause_epoch or EPOCHS
        self.epoch_count += end - len(trial.curve)
        trial.curve = [compute_score(trial.params, epoch) for epoch in range(1, end + 1)]
        trial.state = "paused" if trial.pause_epoch else "complete"
        trial.objectives = [] if trial.pause_epoch else trial.curve[-1:]

    def run(self, worker_count=1):
        running = []
        while True:
            while len(running) < worker_count and (trial := self.start_next_trial()):
                running.append(trial)
            if not running:
                return self
            self.train(running.pop(0))


def create_paused_trials(*curves):
    return [Trial(n, {"x": n}, "paused", curve=curve) for n, curve in enumerate(curves)]


def create_scheduler(trials, objective_count=1, shortest_epochs=EPOCHS):
    schedule = RungSchedule(EarlyStopping(), shortest_epochs, objective_count, get_length)
    return PromotionScheduler(trials, schedule, {}, math.inf, LENGTH)


@pytest.mark.parametrize("worker_count", [1, 4])
@pytest.mark.parametrize("budget", [1, 1.9, 2, 3.5, 8])
def test_budget_is_used_and_never_exceeded(budget, worker_count):
    search = SimulatedSearch(budget=budget).run(worker_count)
    assert (budget - 1) * EPOCHS < search.epoch_count <= budget * EPOCHS
    assert search.epoch_count == search.scheduler.committed_epochs
    assert search.scheduler.affordable_trial_count == 0
    assert (search.trials[0].params, search.trials[0].state) == ({"x": 0.1, "y": 0.1}, "complete")
    if budget > 3:
        best = max(search.trials, key=lambda trial: compute_score(trial.params, EPOCHS))
        assert best.state == "complete" and len(search.trials) > budget


def test_best_challenger_is_completed_without_a_budget():
    states = [trial.state for trial in SimulatedSearch(trial_limit=3).run().trials]
    assert states[0] == "complete" and sorted(states[1:]) == ["complete", "paused"]


@pytest.mark.parametrize("limit", [{"budget": 5}, {"trial_limit": 10}])
def test_restart_before_each_decision_changes_nothing(limit):
    stored = []
    while trial := (
        search := SimulatedSearch([Trial(**t) for t in stored], **limit)
    ).start_next_trial():
        search.train(trial)
        stored = json.loads(json.dumps([asdict(trial) for trial in search.trials]))
    assert search.trials == SimulatedSearch(**limit).run().trials


def test_paused_trial_is_promoted_once_worse_trials_join_its_rung():
    trials = create_paused_trials([5.0] * 3, [1.0] * 3)
    scheduler = create_scheduler(trials)
    assert scheduler.start_next_trial(lambda: Trial(2, {"x": 2})) is trials[2]
    trials[2].state, trials[2].curve = "paused", [2.0] * 3
    assert scheduler.start_next_trial(lambda: Trial(3, {"x": 3})) is trials[0]
    assert (trials[0].state, trials[0].pause_epoch) == ("running", 9)


def test_time_limit_promotes_only_the_leader():
    trials = create_paused_trials(*([float(score)] * 3 for score in range(9)))
    scheduler = create_scheduler(trials)
    assert scheduler.start_next_trial(None, is_out_of_time=True) is trials[8]
    assert scheduler.start_next_trial(None, is_out_of_time=True) is None
    assert scheduler.start_next_trial(None) is trials[7]


def test_trials_of_different_lengths_are_compared_at_equal_fractions():
    schedule = RungSchedule(EarlyStopping(), 16, 1, get_length)
    trials = [Trial(n, {"epochs": epochs}) for n, epochs in enumerate([16, 20, 64])]
    assert [schedule.list_pause_epochs(trial) for trial in trials] == [[2, 6], [3, 8], [8, 24]]
    for trial in trials:  # the score is the fraction of the schedule
        epochs = trial.params["epochs"]
        trial.curve = [(n + 1) / epochs for n in range(schedule.list_pause_epochs(trial)[-1])]
    np.testing.assert_allclose(schedule.compute_scores(trials)[..., 0], [[2 / 16, 6 / 16]] * 3)


def test_pareto_search_promotes_the_leader_of_each_objective():
    objectives = [[9, 0], [8, -1], [0, 9], [7, -2], [-1, 8], [6, -3]]
    trials = create_paused_trials(*([float(first)] * 3 for first, _ in objectives))
    for trial, values in zip(trials, objectives, strict=True):
        trial.epoch_objectives = {"3": values}
    scheduler = create_scheduler(trials, objective_count=2)
    assert [scheduler.start_next_trial(None) for _ in range(3)] == [trials[0], trials[2], None]


def test_pareto_trial_without_objectives_at_its_rung_is_not_pruned():
    trials = create_paused_trials([0.0] * 3)
    assert create_scheduler(trials, objective_count=2).start_next_trial(lambda: None) is trials[0]


def test_ranks_follow_the_last_rung_that_trials_share():
    # Scores fall after the first rung, so a comparison across rungs would favor trial 2.
    trials = create_paused_trials([9.0] * 3 + [1.0] * 6, [8.0] * 3 + [2.0] * 6, [7.0] * 3)
    trials += [Trial(3, {}, "diverged", curve=[99.0] * 3), Trial(4, {})]
    scores = RungSchedule(EarlyStopping(), EPOCHS, 1, get_length).compute_normal_scores(trials)
    assert np.argsort(scores[:4, 0]).tolist() == [3, 2, 0, 1] and np.isnan(scores[4, 0])


def compute_mean_distance(trials, value):
    return np.mean([math.dist(trial.params.values(), [value] * 2) for trial in trials])


def test_prior_attracts_first_samples_and_yields_to_better_trials():
    searches = [SimulatedSearch(trial_limit=20, seed=seed).run() for seed in range(8)]
    # Uniform points lie 0.65 from the study's values, and 0.54 from the optimum.
    assert compute_mean_distance([search.trials[1] for search in searches], 0.1) < 0.35
    assert compute_mean_distance([t for s in searches for t in s.trials[10:]], 0.8) < 0.3


def test_samples_avoid_running_trials():
    def compute_distance(seed, is_known):
        search = SimulatedSearch(trial_limit=5, seed=seed).run()
        running = search.factory.create_trial(search.trials)
        # The control has the same trial number, with its running trial far away.
        placeholder = running if is_known else Trial(5, {"x": 0.0, "y": 0.0})
        following = search.factory.create_trial([*search.trials, placeholder])
        return math.dist(running.params.values(), following.params.values())

    known, unknown = (np.mean([compute_distance(s, k) for s in range(12)]) for k in (True, False))
    assert known > 1.5 * unknown
