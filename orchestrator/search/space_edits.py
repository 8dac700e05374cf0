"""Carries trials over from the searches that a study ran before an edit to `search.space`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Protocol

from ...search_spaces.dotted_keys import FlatConfig
from ...search_spaces.search import Search
from ..stages.builder import StageBuilder
from ..storage.hashing import hash_json
from ..storage.stage_store import Stage
from ..storage.study_store import Trial
from .sampler import get_point_key
from .space import SearchSpace

# For each search name, [search id, hash of the ranking settings] in the order of their last use.
_HISTORY_STATE = "search_history"


class EditedSearch(Protocol):
    """The part of `SearchState` that exists before its trials are loaded."""

    builder: StageBuilder
    settings: Search
    name: str
    id: str
    sampled_space: SearchSpace

    @property
    def uses_pruning(self) -> bool: ...
    def allows_params(self, params: FlatConfig) -> bool: ...
    def build_evaluation_stage(self, params: FlatConfig, label: str) -> Stage: ...
    def select_unshared_trainings(self, evaluation: Stage) -> tuple[Stage, ...]: ...
    def record_epoch(self, trial: Trial, epoch: int, metrics: Mapping[str, float]) -> None: ...


def merge_earlier_trials(search: EditedSearch, trials: list[Trial]) -> list[Trial]:
    """Add to `trials` those of earlier searches that lie in the space, and return them."""
    merged = {get_point_key(trial.params): trial for trial in trials}
    added: dict[int, Trial] = {}
    for trial in _iter_earlier_trials(search):
        present = merged.get(key := get_point_key(trial.params))
        if present is None or (trial.state == "complete" and present.state != "complete"):
            trial.number = present.number if present else len(trials)
            merged[key] = added[trial.number] = trial
            trials[trial.number : trial.number + 1] = [trial]
    return list(added.values())


def record_search(search: EditedSearch) -> None:
    study_store = search.builder.study_store
    history = study_store.read_shared_state(_HISTORY_STATE, {}, ignore_damage=True)
    entries, entry = history.get(search.name, []), [search.id, _hash_ranking_settings(search)]
    if entries[-1:] != [entry]:
        entries = [*(other for other in entries if other != entry), entry]
        study_store.write_shared_state(_HISTORY_STATE, history | {search.name: entries})


def _list_earlier_ids(search: EditedSearch) -> list[str]:
    study_store = search.builder.study_store
    history = study_store.read_shared_state(_HISTORY_STATE, {}, ignore_damage=True)
    if not history and search.name == "search":  # its earlier runs recorded no history
        stored_ids = study_store.list_search_ids()
        return [] if search.id in stored_ids else stored_ids
    entries, settings_hash = history.get(search.name, []), _hash_ranking_settings(search)
    if entries[-1:] == [[search.id, settings_hash]]:
        return []
    return [id_ for id_, other in entries if other == settings_hash and id_ != search.id]


def _hash_ranking_settings(search: EditedSearch) -> str:
    return hash_json(search.settings.model_dump(include={"objective", "early_stopping"}))


def _iter_earlier_trials(search: EditedSearch) -> Iterator[Trial]:
    for search_id in _list_earlier_ids(search):
        trials = search.builder.study_store.read_trials(search_id)
        yield from filter(None, (_convert_trial(search, trial) for trial in trials))


def _convert_trial(search: EditedSearch, trial: Trial) -> Trial | None:
    """Return `trial` as a trial of `search`, or None if its training is not one of that space.

    The store has a training only under the id of its settings, so a trial is also dropped after an
    edit to any setting that is not searched.
    """
    space, store = search.sampled_space, search.builder.store
    values = space.base.values | trial.params
    params = space.build_point(lambda d: d.get_nearest_value(values.get(d.key)))
    new_values = space.base.values | params
    if any(values.get(key) != new_values.get(key) for key in {*params, *trial.params}):
        return None
    if not search.allows_params(params):
        return None
    evaluation = search.build_evaluation_stage(params, "search")
    trainings = search.select_unshared_trainings(evaluation)
    histories = [store.read_history(stage) for stage in trainings]
    if trial.state == "complete":
        is_stored = all(store.read_result(stage) for stage in evaluation.upstream)
    elif trial.state == "diverged":
        is_stored = bool(store.find_divergence(evaluation))
    else:
        is_stored = search.uses_pruning and any(histories)
    if not is_stored:
        return None
    converted = replace(trial, params=params, curve=[], epoch_objectives={}, sampler_state={})
    # The edit may have changed which training is monitored, and by which metrics.
    if search.uses_pruning and histories:
        epoch_count = min(len(trial.curve) or len(histories[0]), trainings[0].epochs - 1)
        for epoch, metrics in enumerate(histories[0][:epoch_count], start=1):
            search.record_epoch(converted, epoch, metrics)
    return converted
