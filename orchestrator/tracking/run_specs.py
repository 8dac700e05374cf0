"""Builds the record and the artifacts of each run from the plan and the store."""

import io
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ...reports.results import get_objective_columns
from ...search_spaces.dotted_keys import FlatConfig
from ...search_spaces.paths import is_path_key
from ...trainables.evaluation.listening import encode_wav, normalize_peaks
from ..planning.study_plan import StudyPlan
from ..planning.timing import get_timing_key, read_timing
from ..planning.variant import Replicate, Variant
from ..search.objective import Objective
from ..search.state import SearchState
from ..stages.config import Configuration
from ..stages.hashed_settings import is_execution_only
from ..stages.model_cost import get_model_cost
from ..storage.hashing import hash_json
from ..storage.run_records import SIGNALS, RunRecord, get_sample_path, get_scores_name
from ..storage.stage_store import AUDIO_SAMPLES, EMBEDDINGS, SCORES, Stage, StageStore
from ..storage.study_store import Trial

# MLflow parameters are immutable, and these settings can change during one run.
_MUTABLE_KEY_PREFIXES = ("evaluate.", "data.test_mixtures")


@dataclass(frozen=True)
class RunSpec:
    """The stages and settings of one MLflow run: one configuration with one seed."""

    key: str
    name: str
    group: str
    settings: FlatConfig
    stages: Replicate
    points: list[FlatConfig]
    objective: Objective | None
    summary_metrics: dict[str, Any] = field(default_factory=dict)  # known without reading the store
    trial: dict[str, Any] | None = None
    first_test_set: str = ""

    @property
    def parameters(self) -> FlatConfig:
        post_hoc_keys = {key for point in self.points for key in point}
        return {"seed": self.stages.seed} | {
            key: value
            for key, value in self.settings.items()
            if not (key in post_hoc_keys or key.startswith(_MUTABLE_KEY_PREFIXES))
            and not (is_path_key(key) or is_execution_only(key))
        }

    def build_record(self, store: StageStore) -> RunRecord:
        stages = self.stages
        tests = stages.tests
        last = stages.test or stages.validation or stages.chain[-1]
        trainings: list[Any] = [
            {"kind": stage.kind, "id": stage.id, "epochs": stage.epochs}
            | {"history": store.read_history(stage), "versions": store.read_versions(stage)}
            | (store.read_result(stage) or {})
            for stage in stages.chain
        ]
        if self.trial:
            state, error = self.trial["state"], self.trial["error"]
        elif tests and all(map(store.is_done, tests.values())):
            state, error = "complete", None
        elif error := store.find_divergence(last):
            state = "diverged"
        elif error := next(filter(None, map(store.find_error, [last, *tests.values()])), None):
            state = "failed"
        else:
            has_started = trainings and (trainings[0]["history"] or trainings[0]["versions"])
            state = "running" if has_started else "pending"
        results = {name: _read_stage_result(stage, store) for name, stage in tests.items()}
        return {
            "state": state,
            "error": error,
            "seed": stages.seed,
            "settings": self.settings,
            "figures": self.summary_metrics,
            "trial": self.trial,
            "trainings": trainings,
            "tested_trainings": len(last.upstream),
            "post_hoc": self._read_post_hoc_scores(store),
            "recipe": last.recipe,
            "test": results.pop(self.first_test_set, None),
            "further_tests": {name: result for name, result in results.items() if result},
            "showcase": _read_stage_result(stages.showcase, store),
        }

    @property
    def score_artifacts(self) -> dict[str, Stage]:
        """The test stages, by the artifact name of their scores."""
        return {
            SCORES if name == self.first_test_set else get_scores_name(stage.id): stage
            for name, stage in self.stages.tests.items()
        }

    def read_samples(self, store: StageStore) -> dict[str, bytes]:
        """Return the artifacts of the finished showcase stage, by name, with audio as WAV."""
        stage, files = self.stages.showcase, {}
        assert stage
        if store.has_artifact(stage, EMBEDDINGS):
            files[EMBEDDINGS] = store.read_artifact(stage, EMBEDDINGS)
        for rank, signals in np.load(io.BytesIO(store.read_artifact(stage, AUDIO_SAMPLES))).items():
            for name, signal in zip(SIGNALS, normalize_peaks(signals), strict=True):
                files[get_sample_path(rank, name)] = encode_wav(signal)
        return files

    def _read_post_hoc_scores(self, store: StageStore) -> list[FlatConfig]:
        result = store.read_result(self.stages.validation) if self.stages.validation else None
        if not (result and self.objective and any(self.points)):
            return []
        return [
            point | means | {"objective": self.objective.compute_values(means)[0]}
            for point, means in zip(self.points, result["means"], strict=True)
        ]


def _read_stage_result(stage: Stage | None, store: StageStore) -> dict[str, Any] | None:
    result = stage and store.read_result(stage)
    if not (stage and result):
        return None
    return {"id": stage.id, "versions": store.read_versions(stage), **result}


def iter_run_specs(plan: StudyPlan) -> Iterator[RunSpec]:
    for search in plan.searches:
        yield from (build_trial_run_spec(search, trial) for trial in search.trials)
    objective = plan.search.objective if plan.search else None
    factors, first_test_set = read_timing(plan).real_time_factors, plan.builder.test_sets[0].name
    untrained_rows = {
        row.run_key: (table, row) for table in plan.tables for row in table.untrained_rows
    }
    for key, (table, row) in untrained_rows.items():
        yield RunSpec(
            key, row.name, table.name, {}, row.replicate, [], None, first_test_set=first_test_set
        )
    for variant in plan.variants.values():
        cost = get_model_cost(plan.builder, variant.final_config)
        point = variant.selected_point or {}
        summary_metrics = {"params": cost.params, "macs": cost.macs} | point
        summary_metrics["real_time_factor"] = factors.get(
            get_timing_key(variant.final_config, False)
        )
        for replicate in variant.replicates:
            yield RunSpec(
                get_replicate_key(variant, replicate),
                variant.get_label(replicate.seed),
                ", ".join(variant.tables),
                variant.final_config.values,
                replicate,
                variant.points,
                objective,
                summary_metrics,
                first_test_set=first_test_set,
            )


def build_trial_run_spec(search: SearchState, trial: Trial) -> RunSpec:
    stage = search.get_evaluation_stage(trial)
    objectives = dict(
        zip(get_objective_columns(len(trial.objectives)), trial.objectives, strict=False)
    )
    return RunSpec(
        search.get_key(trial),
        search.get_label(trial),
        "search" if search.name == "search" else f"search {search.name}",
        Configuration(stage.recipe, stage.values).values | trial.post_hoc,
        Replicate(search.settings.seed, stage.upstream, validation=stage),
        search.list_points(trial.params),
        search.objective,
        objectives | trial.post_hoc,
        asdict(trial),
    )


def get_replicate_key(variant: Variant, replicate: Replicate) -> str:
    return hash_json(variant.get_identity(replicate))
