"""The peers of the search benchmark, on Optuna's TPE and the original pruners."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import optuna
from optuna.trial import TrialState
from ray.tune.schedulers import ASHAScheduler

from .lcbench import DIMENSIONS, EPOCHS, SurrogateTask

_RUNG_EPOCHS = 7, 21
_REDUCTION = 3


@dataclass
class _PeerTrial:
    handle: optuna.Trial
    curve: list[float]
    epoch: int = 0


def run_version_0_2(task: SurrogateTask, budgets: Iterable[int], worker_count: int) -> list[float]:
    """Return the regrets of TPE after four random trials, with Ray Tune's stopping ASHA.

    As in avsweep 0.2.0, the sampler does not know the running trials.
    """
    sampler = optuna.samplers.TPESampler(seed=task.seed, n_startup_trials=4, constant_liar=False)
    asha: Any = ASHAScheduler("epoch", "score", "max", EPOCHS, _RUNG_EPOCHS[0], _REDUCTION)

    def should_prune(trial: _PeerTrial) -> bool:
        tune_trial = SimpleNamespace(trial_id=trial.handle.number)
        if trial.epoch == _RUNG_EPOCHS[0]:
            asha.on_trial_add(None, tune_trial)
        result = {"epoch": trial.epoch, "score": trial.curve[trial.epoch - 1]}
        return asha.on_trial_result(None, tune_trial, result) == asha.STOP

    return _run_study(task, _create_study(sampler), should_prune, budgets, worker_count)


def run_optuna_halving(
    task: SurrogateTask, budgets: Iterable[int], worker_count: int
) -> list[float]:
    """Return the regrets of TPE with successive halving, with the good default enqueued."""
    study = _create_study(optuna.samplers.TPESampler(seed=task.seed, n_startup_trials=4))
    study.enqueue_trial(task.good_default)
    return _run_study(task, study, lambda trial: trial.handle.should_prune(), budgets, worker_count)


def _create_study(sampler: optuna.samplers.BaseSampler) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner = optuna.pruners.SuccessiveHalvingPruner(_RUNG_EPOCHS[0], _REDUCTION)
    return optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)


def _run_study(
    task: SurrogateTask,
    study: optuna.Study,
    should_prune: Callable[[_PeerTrial], bool],
    budgets: Iterable[int],
    worker_count: int,
) -> list[float]:
    """Return the winner's regret at each budget. Only whole trials are charged, in their order."""
    trials: list[_PeerTrial] = []
    running: list[_PeerTrial] = []
    while True:
        has_budget = sum(trial.epoch for trial in trials) < max(budgets) * EPOCHS
        while has_budget and len(running) < worker_count:
            trials.append(
                _PeerTrial(handle := _ask_trial(study), task.observe_curve(handle.params))
            )
            running.append(trials[-1])
        if not running:
            break
        for trial in list(running):
            trial.epoch += 1
            score = trial.curve[trial.epoch - 1]
            if trial.epoch == EPOCHS:
                study.tell(trial.handle, score)
                running.remove(trial)
            elif trial.epoch in _RUNG_EPOCHS:
                trial.handle.report(score, trial.epoch)
                if should_prune(trial):
                    study.tell(trial.handle, state=TrialState.PRUNED)
                    running.remove(trial)
    return [task.compute_regret(_select_winner(trials, budget).handle.params) for budget in budgets]


def _select_winner(trials: list[_PeerTrial], budget: int) -> _PeerTrial:
    affordable, epoch_count = [], 0
    for trial in trials:
        if (epoch_count := epoch_count + trial.epoch) <= budget * EPOCHS:
            affordable.append(trial)
    return max(affordable, key=lambda trial: (trial.epoch, trial.curve[trial.epoch - 1]))


def _ask_trial(study: optuna.Study) -> optuna.Trial:
    trial = study.ask()
    for dimension in DIMENSIONS:
        suggest: Any = trial.suggest_int if dimension.integer else trial.suggest_float
        suggest(dimension.key, dimension.low, dimension.high, log=dimension.log)
    return trial
