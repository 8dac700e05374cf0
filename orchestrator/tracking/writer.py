"""Writes run records to one MLflow experiment. All writes are idempotent."""

import json
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from ..storage.filesystem import S3_SCHEME
from ..storage.hashing import hash_json
from ..storage.run_records import RunRecord, get_best_validation, get_scores_name, list_tests
from ..storage.stage_store import SCORES, WEIGHTS, StageStore
from .client import (
    KEY_TAG,
    LOGGED_TAG,
    MANIFEST,
    RECORD,
    STUDY_KEY,
    MlflowConnection,
    index_runs_by_key,
    iter_avsweep_runs,
)
from .experiments import open_experiment, read_study_identity
from .run_specs import RunSpec
from .stage_outputs import StageOutputWriter, get_metric_prefix, sanitize_key, upload_artifacts

_SUPERSEDED = "superseded"
_STATUS = {
    "running": "RUNNING",
    "paused": "SCHEDULED",
    "complete": "FINISHED",
    "pruned": "KILLED",
    "interrupted": "KILLED",
    "diverged": "FAILED",
    "failed": "FAILED",
}
_MAX_VALUE_LENGTH = 5000  # slightly below MLflow's limit; the record has the full value


class MlflowWriter:
    def __init__(self, connection: MlflowConnection, name: str, store: StageStore) -> None:
        self._client, self._store = connection.open(), store
        identity = read_study_identity(connection.work_directory, name)
        self._experiment_id = open_experiment(self._client, identity, connection)
        runs = index_runs_by_key(
            all_runs := list(iter_avsweep_runs(self._client, self._experiment_id))
        )
        for run in all_runs:
            if runs[run.data.tags[KEY_TAG]] is not run:
                self._client.delete_run(run.info.run_id)
        self._running_keys = {key for key, run in runs.items() if run.info.status == "RUNNING"}
        self._start_times = {key: run.info.start_time for key, run in runs.items()}
        self._run_ids = {key: run.info.run_id for key, run in runs.items()}
        self._tags = {key: run.data.tags for key, run in runs.items()}
        self._stored_keys = set(runs)
        self._output_writers: dict[str, StageOutputWriter] = {}
        if STUDY_KEY not in self._run_ids:
            self._create_run(STUDY_KEY, name, {"group": "study"})
        self._parent_run_id = self._run_ids[STUDY_KEY]

    def write_study(self, manifest: dict[str, Any], state: str) -> None:
        self._client.log_text(
            self._parent_run_id, json.dumps(manifest | {"state": state}), MANIFEST
        )
        self._client.set_tag(self._parent_run_id, LOGGED_TAG, state)
        self._set_state(STUDY_KEY, state)

    def compute_digest(self, keys: Iterable[str]) -> str:
        """Return a digest that changes whenever the content of the runs in `keys` does."""
        return hash_json(
            [self._parent_run_id, [self._tags.get(key, {}).get(LOGGED_TAG) for key in keys]]
        )

    def write_report(self, directory: Path) -> None:
        self._client.log_artifacts(self._parent_run_id, str(directory), "report")

    def write_driver_log(self, text: str) -> None:
        self._client.log_text(self._parent_run_id, text, "logs/driver.log")

    def write_run(self, spec: RunSpec, is_live: bool, has_new_outputs: bool) -> None:
        """Write what the run lacks. `has_new_outputs` if a worker has written to its stages."""
        record = spec.build_record(self._store)
        if record["state"] == "pending" and spec.key not in self._run_ids:
            return
        if record["state"] in ("running", "pending"):
            record["state"] = "running" if is_live else "interrupted"
        tags = {
            "mlflow.runName": spec.name,
            "mlflow.parentRunId": self._parent_run_id,
            "group": spec.group,
            "state": record["state"],
        }
        if spec.key not in self._run_ids:
            self._create_run(spec.key, spec.name, tags)
        logged = json.loads(self._tags[spec.key].get(LOGGED_TAG, "{}"))
        current = {
            "digest": hash_json([record, tags]),
            "epochs": [len(training["history"]) for training in record["trainings"]],
            **{part: (record.get(part) or {}).get("id") for part in ("test", "showcase")},
            "further_tests": [test["id"] for test in record.get("further_tests", {}).values()],
        }
        is_current = logged == current and self._tags[spec.key].get("group") == spec.group
        if has_new_outputs or not is_current or record["state"] == "interrupted":
            self._get_output_writer(spec.key).write_outputs(spec, record)
        if is_current:
            if spec.key in self._running_keys and record["state"] != "running":
                self._set_state(spec.key, record["state"])
            return

        run_id = self._run_ids[spec.key]
        self._write_artifacts(run_id, spec, record, logged)
        if record["error"]:
            tags["error"] = record["error"][:_MAX_VALUE_LENGTH]
        elif "error" in self._tags[spec.key]:
            self._client.delete_tag(run_id, "error")
        chain = spec.stages.chain[: record["tested_trainings"] or None]
        if chain and self._store.has_artifact(chain[-1], WEIGHTS):
            weights = self._store.get_uri(chain[-1], WEIGHTS)
            tags["checkpoint"] = (
                weights if weights.startswith(S3_SCHEME) else Path(weights).as_uri()
            )
        parameters = {} if logged else spec.parameters
        self._client.log_batch(
            run_id,
            metrics=list(
                iter_mlflow_metrics(record, logged.get("epochs", []), self._start_times[spec.key])
            ),
            params=[Param(key, _format_param(value)) for key, value in parameters.items()],
            tags=[RunTag(key, value) for key, value in tags.items()],
        )
        self._set_state(spec.key, record["state"])
        self._client.set_tag(run_id, LOGGED_TAG, json.dumps(current))
        self._tags[spec.key] = tags | {LOGGED_TAG: json.dumps(current)}

    def mark_superseded(self, active_keys: Collection[str]) -> None:
        """Tag all runs except `active_keys` as superseded. They are not deleted."""
        for key in self._run_ids.keys() - {STUDY_KEY, *active_keys}:
            if key in self._running_keys:
                self._client.set_tag(self._run_ids[key], "state", "interrupted")
                self._set_state(key, "interrupted")
            if self._tags[key].get("group") != _SUPERSEDED:
                self._client.set_tag(self._run_ids[key], "group", _SUPERSEDED)

    def _get_output_writer(self, key: str) -> StageOutputWriter:
        if key not in self._output_writers:
            self._output_writers[key] = StageOutputWriter(
                self._client, self._store, self._run_ids[key], is_new=key not in self._stored_keys
            )
        return self._output_writers[key]

    def _create_run(self, key: str, name: str, tags: dict[str, str]) -> None:
        run = self._client.create_run(
            self._experiment_id, run_name=name, tags=tags | {KEY_TAG: key}
        )
        self._run_ids[key], self._tags[key] = run.info.run_id, tags
        self._start_times[key] = run.info.start_time
        self._running_keys.add(key)

    def _set_state(self, key: str, state: str) -> None:
        if state != "running":
            self._client.set_terminated(self._run_ids[key], _STATUS[state])
            self._running_keys.discard(key)
        elif key not in self._running_keys:
            self._running_keys.add(key)
            self._client.update_run(self._run_ids[key], _STATUS[state])

    def _write_artifacts(
        self, run_id: str, spec: RunSpec, record: RunRecord, logged: dict[str, Any]
    ) -> None:
        finished_ids, showcase = {test["id"] for test in list_tests(record)}, record["showcase"]
        logged_ids = {
            get_scores_name(stage_id): stage_id for stage_id in logged.get("further_tests", [])
        }
        logged_ids[SCORES] = logged.get("test")
        files = {
            name: self._store.read_artifact(stage, SCORES)
            for name, stage in spec.score_artifacts.items()
            if stage.id in finished_ids and logged_ids.get(name) != stage.id
        }
        if showcase and logged.get("showcase") != showcase["id"]:
            files |= spec.read_samples(self._store)
        upload_artifacts(self._client, run_id, files)
        # Written last, since readers expect every artifact that the record refers to.
        self._client.log_text(run_id, json.dumps(record, indent=1), RECORD)


def _format_param(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:_MAX_VALUE_LENGTH]


def iter_mlflow_metrics(
    record: RunRecord, logged_epochs: list[int], created_at_ms: int
) -> Iterator[Metric]:
    # Timestamps derive from the record, so that MLflow discards a point that is logged twice.
    now, seconds = int(time.time() * 1000), 0.0
    for index, training in enumerate(record["trainings"]):
        prefix = get_metric_prefix(training["kind"])
        for row in training["history"]:
            seconds += row["seconds"]
            if logged_epochs and row["epoch"] <= logged_epochs[index]:
                continue
            for name, value in row.items():
                if name != "epoch":
                    label = name if name in ("train_loss", "lr", "seconds") else f"val_{name}"
                    yield Metric(
                        sanitize_key(prefix + label),
                        value,
                        created_at_ms + int(1000 * seconds),
                        row["epoch"],
                    )
    summary_metrics = record["figures"] | {
        f"best_val_{k}": v for k, v in get_best_validation(record).items()
    }
    if test := record["test"]:
        summary_metrics |= {f"test_{name}": value for name, value in test["means"][0].items()}
    for test_set, test in record.get("further_tests", {}).items():
        summary_metrics |= {f"test_{test_set}.{k}": v for k, v in test["means"][0].items()}
    for name, value in summary_metrics.items():
        if isinstance(value, int | float):
            yield Metric(sanitize_key(name.replace("/", "_")), float(value), now, 0)
