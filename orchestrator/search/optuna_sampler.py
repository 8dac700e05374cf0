"""Optuna's samplers and importance estimate, on a study that is rebuilt from the stored trials."""

import inspect
import pkgutil
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import BaseSampler, GPSampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from ...search_spaces.dotted_keys import FlatConfig
from ...search_spaces.errors import BadInput
from ...trainables.common.user_code import report_user_errors
from ..storage.study_store import Trial
from .prior_sampler import select_modeled_trials
from .space import Dimension, SearchSpace

_BUILT_IN_CLASSES = {"tpe": TPESampler, "gp": GPSampler, "random": RandomSampler}
_STARTUP_TRIALS = 4
_MAX_ATTEMPTS = 10


class OptunaSampler:
    """The sampler `name`: a key of `_BUILT_IN_CLASSES`, or `module:Class`.

    It sees each trial that has a rank as complete, since most samplers ignore pruned trials.
    """

    def __init__(self, space: SearchSpace, name: str) -> None:
        self._space, self._name = space, name
        self._create_sampler(seed=0)  # reports an invalid class before any trial

    def iter_candidates(
        self, trials: Sequence[Trial], normal_scores: np.ndarray, generator: np.random.Generator
    ) -> Iterator[tuple[FlatConfig, dict[str, Any]]]:
        if self._name == "gp":
            indexes = select_modeled_trials(normal_scores.max(axis=1))
            trials, normal_scores = [trials[index] for index in indexes], normal_scores[indexes]
        study = _build_study(self._space, trials, normal_scores)
        storage, study_id = study._storage, study._study_id
        study.sampler = self._create_sampler(int(generator.integers(2**32)))
        for _ in range(_MAX_ATTEMPTS):
            with (
                report_user_errors(f"search.sampler: {self._name} failed"),
                warnings.catch_warnings(action="ignore"),
            ):
                trial = study.ask()
                params = self._space.build_point(partial(_suggest_value, trial))
            # Samplers such as NSGA-II and CMA-ES keep their state in these attributes.
            state = {
                "trial": storage.get_trial_system_attrs(trial._trial_id),
                "study": storage.get_study_system_attrs(study_id),
            }
            yield params, state if self._name not in _BUILT_IN_CLASSES else {}
            storage.set_trial_state_values(trial._trial_id, TrialState.FAIL)

    def _create_sampler(self, seed: int) -> BaseSampler:
        with report_user_errors(f"search.sampler: cannot create {self._name}"):
            sampler_class = _BUILT_IN_CLASSES.get(self._name) or pkgutil.resolve_name(self._name)
            if not (isinstance(sampler_class, type) and issubclass(sampler_class, BaseSampler)):
                raise BadInput(f"sampler: {self._name} is not a subclass of Optuna's BaseSampler")
            arguments: dict[str, Any] = {"seed": seed}
            if self._name in _BUILT_IN_CLASSES:
                arguments["n_startup_trials"] = _STARTUP_TRIALS
            accepted = inspect.signature(sampler_class).parameters
            with warnings.catch_warnings(action="ignore"):
                return sampler_class(**{k: v for k, v in arguments.items() if k in accepted})


def compute_importances(
    space: SearchSpace, trials: Sequence[Trial], normal_scores: np.ndarray
) -> dict[str, float]:
    """Return each key's importance for the first objective, or nothing with too few trials."""
    results = {(*trial.objectives[:1], *trial.curve[-1:]) for trial in trials}
    if len(results - {()}) < _STARTUP_TRIALS:
        return {}
    # Optuna warns that it minimizes a custom target, which the negation accounts for.
    with warnings.catch_warnings(action="ignore"):
        return optuna.importance.get_param_importances(
            _build_study(space, trials, normal_scores),
            evaluator=optuna.importance.PedAnovaImportanceEvaluator(),
            target=lambda trial: -trial.values[0],
        )


def _build_study(
    space: SearchSpace, trials: Sequence[Trial], normal_scores: np.ndarray
) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(directions=["maximize"] * normal_scores.shape[1])
    distributions = {d.key: _to_optuna_distribution(d) for d in space.dimensions}
    choices = {d.key: d.choices for d in space.dimensions if d.choices is not None}
    for trial, scores in zip(trials, normal_scores, strict=True):
        is_ranked = bool(np.isfinite(scores[0]))
        study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if is_ranked else TrialState.RUNNING,
                values=scores.tolist() if is_ranked else None,
                params={
                    key: choices[key].index(value) if key in choices else value
                    for key, value in trial.params.items()
                },
                distributions={key: distributions[key] for key in trial.params},
                system_attrs=trial.sampler_state.get("trial"),
            )
        )
        for key, value in trial.sampler_state.get("study", {}).items():
            study._storage.set_study_system_attr(study._study_id, key, value)
    return study


def _to_optuna_distribution(dimension: Dimension) -> BaseDistribution:
    # Choices are passed to Optuna by index, since they may be lists.
    if dimension.choices is not None:
        return CategoricalDistribution(range(len(dimension.choices)))
    low, high, step = dimension.low, dimension.list_values(2)[-1], dimension.step
    if dimension.integer:
        return IntDistribution(int(low), int(high), dimension.log, int(step or 1))
    return FloatDistribution(low, high, dimension.log, step)


def _suggest_value(trial: optuna.Trial, dimension: Dimension) -> Any:
    key, distribution = dimension.key, _to_optuna_distribution(dimension)
    if isinstance(distribution, IntDistribution):
        return trial.suggest_int(key, **vars(distribution))
    if isinstance(distribution, FloatDistribution):
        return dimension.round_value(trial.suggest_float(key, **vars(distribution)))
    choices = dimension.choices or []
    return choices[trial.suggest_categorical(key, range(len(choices)))]
