"""Copies the step metrics, logs and validation clip of a run's stages to MLflow."""

import hashlib
import io
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import Metric

from ...trainables.evaluation.listening import encode_wav
from ..storage.run_records import SIGNALS, RunRecord
from ..storage.stage_store import LOG, VALIDATION_CLIP, Stage, StageStore
from .run_specs import RunSpec

_MAX_KEY_LENGTH = 250
_LOSS = "loss"


class StageOutputWriter:
    """The writer of one run.

    A step is logged once: a resumed training repeats the steps after its checkpoint, and those are
    skipped. `is_new` states that the run has no steps yet.
    """

    def __init__(self, client: MlflowClient, store: StageStore, run_id: str, is_new: bool) -> None:
        self._client, self._store, self._run_id, self._is_new = client, store, run_id, is_new
        self._cursors: dict[str, tuple[int, int]] = {}  # by stage id: an epoch to read, a last step
        self._digests: dict[str, bytes] = {}  # of the uploaded files, by their name in the store

    def write_outputs(self, spec: RunSpec, record: RunRecord) -> None:
        files: dict[str, bytes] = {}
        digests = dict(self._digests)

        def read_if_changed(stage: Stage, name: str) -> bytes | None:
            content = self._store.files.read(path := f"{stage.directory}/{name}")
            digests[path] = hashlib.sha256(content or b"").digest()
            return None if digests[path] == self._digests.get(path) else content

        for stage, training in zip(spec.stages.chain, record["trainings"], strict=True):
            self._write_steps(stage, len(training["history"]))
            if content := read_if_changed(stage, VALIDATION_CLIP):
                files |= _encode_validation_clip(content, stage.kind)
        for stage in spec.stages.stages:
            if content := read_if_changed(stage, LOG):
                suffix = "" if stage.is_training else f"-{stage.id[:12]}"
                files[f"logs/{stage.kind}{suffix}.log"] = content
        upload_artifacts(self._client, self._run_id, files)
        self._digests = digests

    def _write_steps(self, stage: Stage, finished_epochs: int) -> None:
        prefix = f"{get_metric_prefix(stage.kind)}step/"
        first_epoch, last_step = self._cursors.get(stage.id) or (1, self._read_last_step(prefix))
        for epoch in range(first_epoch, min(finished_epochs + 1, stage.epochs) + 1):
            records = self._store.read_step_records(stage, epoch)
            if records := [record for record in records if record["step"] > last_step]:
                self._client.log_batch(self._run_id, list(_iter_step_metrics(records, prefix)))
                last_step = records[-1]["step"]
        self._cursors[stage.id] = finished_epochs + 1, last_step

    def _read_last_step(self, prefix: str) -> int:
        key = sanitize_key(prefix + _LOSS)
        points = [] if self._is_new else self._client.get_metric_history(self._run_id, key)
        return max((point.step for point in points), default=0)


def _encode_validation_clip(content: bytes, kind: str) -> dict[str, bytes]:
    with suppress(ValueError, EOFError):  # a damaged clip must not block the run's results
        return {
            f"validation/{get_metric_prefix(kind)}{name}.wav": encode_wav(signal)
            for name, signal in zip(SIGNALS, np.load(io.BytesIO(content)), strict=True)
        }
    return {}


def _iter_step_metrics(records: list[dict[str, Any]], prefix: str) -> Iterator[Metric]:
    """Yield each step's loss last, so that it marks the step as logged."""
    for record in records:
        for name in sorted(record["values"], key=_LOSS.__eq__):
            timestamp = int(1000 * record["time"])
            yield Metric(
                sanitize_key(prefix + name), record["values"][name], timestamp, record["step"]
            )


def get_metric_prefix(kind: str) -> str:
    return "" if kind == "train" else f"{kind}."


def sanitize_key(name: str) -> str:
    """Return `name` as an MLflow key, which must also be a normalized relative path."""
    parts = re.sub(r"[^\w.\- /]", "_", name[:_MAX_KEY_LENGTH]).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:_MAX_KEY_LENGTH]


def upload_artifacts(client: MlflowClient, run_id: str, files: Mapping[str, bytes]) -> None:
    if files:
        with tempfile.TemporaryDirectory() as directory:
            for name, content in files.items():
                Path(directory, name).parent.mkdir(exist_ok=True)
                Path(directory, name).write_bytes(content)
            client.log_artifacts(run_id, directory)
