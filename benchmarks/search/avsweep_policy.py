"""Runs avsweep's sampler and scheduler on a surrogate task, with simulated workers."""

from types import SimpleNamespace
from typing import Any

from avsweep.orchestrator.search.promotion import PromotionScheduler
from avsweep.orchestrator.search.rungs import RungSchedule, TrialLength
from avsweep.orchestrator.search.sampler import TrialFactory
from avsweep.orchestrator.search.space import SearchSpace
from avsweep.orchestrator.storage.study_store import Trial
from avsweep.search_spaces.dotted_keys import FlatConfig
from avsweep.search_spaces.search import EarlyStopping

from .lcbench import DIMENSIONS, EPOCHS, SurrogateTask


def run_avsweep(
    task: SurrogateTask, default: FlatConfig, budget: float, worker_count: int, sampler: str
) -> float:
    """Return the regret of the winner of a search with `search.budget: budget`."""
    configuration: Any = SimpleNamespace(values=default)
    space, length = SearchSpace(configuration, DIMENSIONS), TrialLength(EPOCHS, EPOCHS)
    schedule = RungSchedule(EarlyStopping(), EPOCHS, 1, lambda trial: length)
    factory = TrialFactory(space, schedule, sampler, task.seed)
    trials: list[Trial] = []
    scheduler = PromotionScheduler(trials, schedule, space.study_point, budget * EPOCHS, length)
    running: list[tuple[Trial, list[float]]] = []
    epoch_count = 0
    while True:
        while len(running) < worker_count and (
            trial := scheduler.start_next_trial(lambda: factory.create_trial(trials))
        ):
            running.append((trial, task.observe_curve(trial.params)))
        if not running:
            break
        # All workers advance until the first of them pauses or completes its trial.
        step = min((trial.pause_epoch or EPOCHS) - len(trial.curve) for trial, _ in running)
        epoch_count += step * len(running)
        for trial, curve in running:
            trial.curve = curve[: len(trial.curve) + step]
            if len(trial.curve) == EPOCHS:
                trial.state, trial.objectives = "complete", curve[-1:]
            elif len(trial.curve) == trial.pause_epoch:
                trial.state = "paused"
        running = [entry for entry in running if entry[0].state == "running"]
    if epoch_count > budget * EPOCHS:
        raise RuntimeError(f"{epoch_count} epochs exceed budget={budget}")
    return task.compute_regret(max(trials, key=lambda trial: trial.objectives).params)
