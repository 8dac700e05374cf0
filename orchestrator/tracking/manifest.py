"""The study manifest, which lists the runs of each search and table."""

import functools
import io
from collections.abc import Callable
from typing import Any
from zipfile import BadZipFile

from ...reports.results import get_objective_columns
from ...search_spaces import yaml_io
from ...search_spaces.dotted_keys import nest_config
from ...trainables.data.indexing.named_test_sets import describe_test_set
from ..planning.study_plan import StudyPlan
from ..planning.timing import Timing, read_timing
from ..search.optuna_sampler import compute_importances
from ..search.state import SearchState
from ..stages.builder import StageBuilder
from ..stages.model_cost import get_model_cost
from ..storage.filesystem import DamagedFileError
from ..storage.hashing import hash_json
from ..storage.run_records import RunRecord
from ..storage.stage_store import SCORES, NamedTestSet
from ..storage.work_directory import FORMAT_VERSION
from .run_specs import iter_run_specs
from .table_manifest import describe_table


class StoreRunSource:
    """The `RunSource` of a study whose run has ended in `state`, read from the store."""

    def __init__(self, plan: StudyPlan, state: str) -> None:
        self.manifest, self._store = build_manifest(plan) | {"state": state}, plan.builder.store
        self._specs = {spec.key: spec for spec in iter_run_specs(plan)}
        self.records = {key: spec.build_record(self._store) for key, spec in self._specs.items()}
        for record in self.records.values():
            record["state"] = "interrupted" if record["state"] == "running" else record["state"]
        self._read_samples = functools.lru_cache(1)(
            lambda spec_key: self._specs[spec_key].read_samples(self._store)
        )

    def get_record(self, key: str) -> RunRecord | None:
        return self.records.get(key)

    def read_artifact[T](self, key: str, name: str, parse: Callable[[io.BytesIO], T]) -> T:
        spec = self._specs[key]
        stage = spec.score_artifacts.get(name) or spec.stages.showcase
        assert stage
        try:
            if name in spec.score_artifacts:
                return parse(io.BytesIO(self._store.read_artifact(stage, SCORES)))
            return parse(io.BytesIO(self._read_samples(key)[name]))
        except ValueError, OSError, BadZipFile:
            raise DamagedFileError(
                self._store.get_uri(stage, ""), "delete it and run the study again"
            ) from None


def build_manifest(plan: StudyPlan) -> dict[str, Any]:
    builder = plan.builder
    study, base = builder.study, builder.base
    timing = read_timing(plan)
    configs = [variant.final_config for variant in plan.variants.values()] or [base]
    return {
        "format": FORMAT_VERSION,
        "about": {
            "name": study.name,
            "recipe": study.recipe,
            "preset": study.preset,
            "seeds": study.seeds,
            "reference": base.evaluate.reference,
            "monitors": {
                training.kind: training.settings.train.monitor
                for config in reversed(configs)
                for training in config.trainings
            },
            "best_yaml": _dump_best_yaml(plan),
            "timing_hardware": timing.hardware,
        },
        "metrics": base.evaluate.describe_metrics(),
        "data": builder.get_index(base).describe_data(base.data),
        "label": study.label,
        "test_sets": [_describe_test_set(builder, test_set) for test_set in builder.test_sets],
        "baseline": plan.baseline and _describe_baseline(plan),
        "search": plan.search and _describe_search(plan.search),
        "retuned": {name: _describe_search(search) for name, search in plan.retuned.items()},
        "tables": [describe_table(plan, table, timing) for table in plan.tables],
    }


def _describe_search(search: SearchState) -> dict[str, Any]:
    is_over, settings, trials = not search.runnable_count, search.settings, search.trials
    has_trial_limit = settings.trials or not settings.budget
    space, study_trial, importances = search.sampled_space, search.study_trial, {}
    winner = search.best_trial if is_over else None
    if is_over:
        normal_scores = search.schedule.compute_normal_scores(trials)
        importances = compute_importances(space, trials, normal_scores)
    return {
        "id": search.id,
        "columns": get_objective_columns(len(search.objective.sums)),
        "about": {
            "keys": search.space.keys,
            "objectives": search.objective.labels,
            "requested": settings.trial_limit if has_trial_limit else len(trials),
            "budget": settings.budget,
            "spent_budget": search.spent_budget,
            "sampler": settings.sampler,
            "study_trial": study_trial.number if study_trial else None,
            "contains_study_values": search.space.contains_study_values,
            "exhausted": search.is_exhausted,
            "out_of_time": search.is_out_of_time,
            "seed": search.settings.seed,
            "early_stopping": search.uses_pruning,
            "overrides": search.settings.overrides,
            "constraints": search.settings.constraints,
            "winner": winner.number if winner else None,
            "keys_at_bounds": [
                d.key for d in space.dimensions if winner and d.is_bound(winner.params.get(d.key))
            ],
            "importances": importances,
        },
    }


def _describe_test_set(builder: StageBuilder, test_set: NamedTestSet) -> dict[str, Any]:
    data = builder.indexes.get_data(builder.base, test_set)
    digest = hash_json([data.get_split_identity("test"), builder.base.evaluate.reference])
    return {"name": test_set.name, "digest": digest} | describe_test_set(*data)


def _describe_baseline(plan: StudyPlan) -> dict[str, Any]:
    """Describe the baseline alone, for `compare`. Its costs exclude a frozen front end."""
    (row,) = plan.baseline_table.rows
    cost = get_model_cost(plan.builder, row.config)
    return {
        "table": describe_table(plan, plan.baseline_table, Timing({}, None)),
        "front_end": [cost.front_end_params, cost.front_end_macs],
    }


def _dump_best_yaml(plan: StudyPlan) -> str | None:
    """Return the baseline as a study file that lists every setting."""
    study, baseline = plan.builder.study, plan.baseline
    if baseline is None or baseline.selected_point is None:
        return None
    settings = nest_config(baseline.final_config.portable_values)
    settings["evaluate"] |= {"test_sets": study.test_sets} if study.test_sets else {}
    return yaml_io.dump_yaml(
        {"name": f"{study.name}-best"}
        | study.model_dump(
            include={"recipe", "preset", "label", "seeds", "storage"}, exclude_none=True
        )
        | settings
    )
