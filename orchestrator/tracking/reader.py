"""Reads a study's manifest, run records and artifacts from MLflow."""

import io
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException

from ...search_spaces.errors import BadInput
from ..storage.run_records import RunRecord
from ..storage.work_directory import FORMAT_VERSION
from .client import (
    LOGGED_TAG,
    MANIFEST,
    RECORD,
    STUDY_KEY,
    MlflowConnection,
    index_runs_by_key,
    iter_avsweep_runs,
)
from .experiments import find_experiment, read_study_identity


class MlflowRunSource:
    """The `RunSource` of a study in MLflow."""

    def __init__(self, connection: MlflowConnection, name: str, name_kind: str = "study") -> None:
        """Load the runs of the study `name`. `name_kind` describes the name in an error."""
        connection.check_database_exists()
        client, self._uri = connection.open(), connection.uri
        identity = read_study_identity(connection.work_directory, name)
        runs = iter_avsweep_runs(client, find_experiment(client, identity, connection, name_kind))
        self.runs = index_runs_by_key(run for run in runs if LOGGED_TAG in run.data.tags)
        self._records: dict[str, Any] = {}
        if STUDY_KEY not in self.runs:
            raise BadInput(f"MLflow has no runs of {name}; run the study again to restore them")
        self.manifest = self._read_json(STUDY_KEY, MANIFEST)
        if self.manifest["format"] > FORMAT_VERSION:
            raise BadInput(f"{name} was run by a later avsweep; please upgrade")

    def read_artifact[T](self, key: str, name: str, parse: Callable[[io.BytesIO], T]) -> T:
        """Download the artifact `name` of the run `key`, and return the result of `parse`."""
        run = self.runs[key].info
        try:
            with tempfile.TemporaryDirectory() as directory:
                uri = f"{run.artifact_uri}/{name}"
                path = download_artifacts(uri, dst_path=directory, tracking_uri=self._uri)
                return parse(io.BytesIO(Path(path).read_bytes()))
        except Exception as error:  # from MLflow, boto3, the network or the parser
            is_lost = isinstance(error, MlflowException | OSError | ValueError)
            hint = ". If it is lost or damaged, delete that run in MLflow and run the study again"
            raise BadInput(
                f"cannot read {name} of the MLflow run {run.run_name!r} "
                f"({type(error).__name__}){hint * is_lost}"
            ) from None

    def get_record(self, key: str) -> RunRecord | None:
        if key in self.runs and key not in self._records:
            self._records[key] = self._read_json(key, RECORD)
        return self._records.get(key)

    def _read_json(self, key: str, name: str) -> dict[str, Any]:
        with suppress(BadInput):  # a running study may be writing it
            return self.read_artifact(key, name, json.load)
        time.sleep(0.5)
        return self.read_artifact(key, name, json.load)
