"""The run records that reports and `load_model` read, from the store or from MLflow."""

import io
from collections.abc import Callable
from typing import Any, NotRequired, Protocol, TypedDict

from ...search_spaces.dotted_keys import FlatConfig

SIGNALS = ("mixture", "reference", "estimate")
TABLE_RUNS_STATE = "table_runs"  # the shared state that `load_model` reads


class TrainingRecord(TypedDict):
    kind: str
    id: str
    epochs: int
    history: list[dict[str, Any]]  # the metrics of each finished epoch
    versions: NotRequired[list[dict[str, str]]]
    best_epoch: NotRequired[int]  # once it is done


class RunRecord(TypedDict):
    """One configuration with one seed. The keys are stored in the MLflow artifact `record.json`."""

    state: str
    error: str | None
    seed: int
    settings: FlatConfig
    figures: dict[str, Any]  # summary metrics, such as the parameter count
    trial: Any  # the fields of a `Trial`, or None for a run of a table
    trainings: list[TrainingRecord]
    tested_trainings: int  # how many of `trainings` the scored model uses
    post_hoc: list[FlatConfig]  # each post-hoc configuration with its validation means
    test: dict[str, Any] | None  # the id and the result of the stage, once it is done
    showcase: dict[str, Any] | None
    further_tests: NotRequired[dict[str, dict[str, Any]]]  # as `test`, by the test set's name
    recipe: NotRequired[str]


class RunSource(Protocol):
    """A study's manifest, with the records and artifacts of the runs that it lists by key."""

    manifest: dict[str, Any]

    def get_record(self, key: str) -> RunRecord | None: ...

    def read_artifact[T](self, key: str, name: str, parse: Callable[[io.BytesIO], T]) -> T: ...


def get_scores_name(stage_id: str) -> str:
    """Return the artifact name of the scores on a test set after the first."""
    return f"scores-{stage_id[:12]}.parquet"


def list_tests(record: RunRecord) -> list[dict[str, Any]]:
    return [*filter(None, [record["test"]]), *record.get("further_tests", {}).values()]


def get_sample_path(rank: str, signal: str) -> str:
    return f"audio/{rank}-{signal}.wav"


def get_tested_trainings(record: RunRecord) -> list[TrainingRecord]:
    return record["trainings"][: record["tested_trainings"] or None]


def get_best_validation(record: RunRecord) -> dict[str, float]:
    """Return the validation metrics at the best epoch of the last training that the scores use."""
    trainings = get_tested_trainings(record)
    if not trainings or "best_epoch" not in (training := trainings[-1]):
        return {}
    return select_validation_scores(training["history"][training["best_epoch"] - 1])


def select_validation_scores(row: dict[str, float]) -> dict[str, float]:
    """Return the validation metrics in an epoch's `row` of a training's history."""
    return {k: v for k, v in row.items() if k not in ("epoch", "train_loss", "lr", "seconds")}
