"""Writes a training's step metrics and validation clip to the store while it runs."""

import io
import time

import numpy as np

from ...models.constants import SAMPLE_RATE
from ...trainables.evaluation.listening import normalize_peaks
from ...trainables.training.step_meter import StepRecord
from ...trainables.training.trainer import EpochOutputs
from ..storage.stage_store import VALIDATION_CLIP, Stage, StageStore

_MIN_WRITE_INTERVAL_SECONDS = 2.0
_MAX_WRITE_TIME_FRACTION = 0.005  # of the training's time; it matters on S3
_MAX_CLIP_SAMPLES = 10 * SAMPLE_RATE


class TrainingOutputWriter:
    def __init__(self, store: StageStore, stage: Stage) -> None:
        self._store, self._stage = store, stage
        self._written_step, self._next_write_at = 0, time.monotonic() + _MIN_WRITE_INTERVAL_SECONDS

    def write_steps_if_due(self, epoch: int, records: list[StepRecord]) -> bool:
        """Store the `records` of the unfinished `epoch` at intervals. Return whether it did."""
        started_at = time.monotonic()
        if (
            not records
            or records[-1]["step"] == self._written_step
            or started_at < self._next_write_at
        ):
            return False
        self._store.write_step_records(self._stage, epoch, records)
        interval = (time.monotonic() - started_at) / _MAX_WRITE_TIME_FRACTION
        self._next_write_at = started_at + max(_MIN_WRITE_INTERVAL_SECONDS, interval)
        self._written_step = records[-1]["step"]
        return True

    def write_epoch(self, epoch: int, outputs: EpochOutputs) -> None:
        self._store.write_step_records(self._stage, epoch, outputs.step_records)
        if outputs.validation_clip is not None:
            signals = normalize_peaks(outputs.validation_clip[:, :_MAX_CLIP_SAMPLES])
            np.save(content := io.BytesIO(), signals.astype(np.float16))
            self._store.write_artifact(self._stage, VALIDATION_CLIP, content.getvalue())
