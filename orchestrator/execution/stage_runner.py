"""Runs a stage and writes its outputs to the store. It does not use Ray."""

import io
import math
import socket
import time
import zipfile
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from torch import nn

from ...search_spaces.dotted_keys import flatten_config
from ...search_spaces.paths import is_path_key
from ...trainables.common.distributed import DistributedContext
from ...trainables.recipe import build_chain
from ...trainables.training.trainer import Trainer, TrainingDivergedError
from ..stages.config import Configuration
from ..stages.data_indexes import DataIndexCache, IndexedData
from ..stages.fingerprint import compute_checkout_digest
from ..stages.hashed_settings import get_file_keys, replace_files_by_digests
from ..storage.download_cache import download_remote_paths
from ..storage.filesystem import DamagedFileError
from ..storage.stage_store import CHECKPOINT, EVALUATE, WEIGHTS, Stage, StageStatus, StageStore
from ..versions import get_avsweep_version, get_library_versions
from .messages import StageRequest
from .scoring import run_evaluation, run_showcase, run_untrained_evaluation
from .training_outputs import TrainingOutputWriter


class StopRequested(Exception):
    """The training saved a checkpoint and stopped, at its callback's request."""


class StageCallback:
    """Hooks that run on rank 0. `epoch` is the fractional number of completed epochs."""

    def on_step(self, epoch: float) -> None: ...

    def on_step_metrics(self, values: dict[str, float], is_stored: bool) -> None:
        """Called with the latest logged step. `is_stored` if the store has just received it."""

    def on_checkpoint(self, epoch: float, metrics: dict[str, float] | None) -> None:
        """Called after a checkpoint is saved. `metrics` is None unless an epoch has just ended."""

    def should_stop(self) -> bool:
        """Return whether to stop.

        Also called before each write, which it can prevent by raising.
        """
        return False


class StageRunner:
    """Runs stage requests. All ranks of a worker group call `run` together; rank 0 writes."""

    def __init__(
        self,
        store: StageStore,
        indexes: DataIndexCache,
        dist_context: DistributedContext,
        checkpoint_seconds: float = math.inf,
        avsweep_version: str | None = None,
    ) -> None:
        self._versions = {
            "avsweep": avsweep_version or get_avsweep_version()
        } | get_library_versions()
        self._store, self._indexes, self._dist_context = store, indexes, dist_context
        self._checkpoint_seconds, self._saved_at = checkpoint_seconds, 0.0
        self._is_writer = dist_context.rank == 0
        self._paused_trainers: dict[str, Trainer] = {}  # at most one, by stage id

    def run(self, request: StageRequest, callback: StageCallback | None = None) -> None:
        stage, callback = request.stage, callback or StageCallback()
        trainer = self._paused_trainers.get(stage.id)
        self._paused_trainers.clear()
        # Another group or study may have advanced the stage while the request was queued.
        status = self._dist_context.broadcast_result(partial(self._get_status, request))
        if status.done:
            return
        if trainer and len(trainer.history) != len(status.history):
            trainer = None
        if self._is_writer and trainer is None:
            self._store.begin_stage(stage, self._versions)
        if stage.is_training:
            self._run_training(trainer or self._restore_trainer(stage), request, callback)
        else:
            self._run_scoring(stage, callback)

    def _get_status(self, request: StageRequest) -> StageStatus:
        stage, store = request.stage, self._store
        if request.has_checkpoint:
            store.wait_until_visible(
                stage, lambda: store.is_done(stage) or store.read_history(stage)
            )
        return store.get_status(stage)

    def _run_scoring(self, stage: Stage, callback: StageCallback) -> None:
        config = _load_configuration(stage)
        data, dist_context = self._get_data(stage, config), self._dist_context
        if not stage.upstream:
            cache = self._indexes.cache_directory
            directory = download_remote_paths({"estimates": stage.estimates})["estimates"]
            output = run_untrained_evaluation(stage, config, directory, cache, data, dist_context)
        else:
            run_stage = run_evaluation if stage.kind == EVALUATE else run_showcase
            model = self._load_upstream_model(stage, config)
            output = run_stage(stage, config, model, data, dist_context)
        result, files = output
        if self._is_writer:
            callback.should_stop()
            for name, content in files.items():
                self._store.write_artifact(stage, name, content)
            self._store.mark_done(stage, result)

    def _run_training(
        self, trainer: Trainer, request: StageRequest, callback: StageCallback
    ) -> None:
        stage, store = request.stage, self._store
        output_writer = TrainingOutputWriter(store, stage)

        def on_step(fraction: float) -> None:
            if self._is_writer:
                callback.on_step(len(trainer.history) + fraction)
                is_stopping = callback.should_stop()
                if records := trainer.step_records:
                    is_stored = output_writer.write_steps_if_due(len(trainer.history) + 1, records)
                    callback.on_step_metrics(records[-1]["values"], is_stored)
                if is_stopping or time.monotonic() - self._saved_at > self._checkpoint_seconds:
                    self._save_state(stage, CHECKPOINT, trainer.state_dict())
                    callback.on_checkpoint(len(trainer.history) + fraction, None)
                if is_stopping:
                    raise StopRequested

        self._saved_at = time.monotonic()
        while not trainer.is_finished:
            if request.until_epoch is not None and len(trainer.history) >= request.until_epoch:
                self._paused_trainers[stage.id] = trainer
                return
            try:
                outputs = trainer.run_epoch(on_step, request.extra_metrics)
            except TrainingDivergedError as reason:
                if self._is_writer:
                    epoch = len(trainer.history) + 1
                    store.write_step_records(stage, epoch, trainer.step_records)
                    store.mark_diverged(stage, f"{reason} in epoch {epoch}")
                return
            if self._is_writer:
                callback.should_stop()
                output_writer.write_epoch(len(trainer.history), outputs)
                self._save_state(stage, CHECKPOINT, trainer.state_dict())
                store.write_history(stage, trainer.history)
                callback.on_checkpoint(len(trainer.history), trainer.history[-1])
        if self._is_writer:
            self._save_state(stage, WEIGHTS, trainer.best_weights)
            store.mark_done(stage, {"best_epoch": trainer.best_epoch})

    def _restore_trainer(self, stage: Stage) -> Trainer:
        config = _load_configuration(stage)
        trainer = Trainer(
            config.trainings[len(stage.upstream)],
            self._load_upstream_model(stage, config) if stage.upstream else None,
            *self._get_data(stage, config),
            stage.spec["seed"],
            self._dist_context,
            config.evaluate,
        )
        _verify_input_files(stage, config.trainings[len(stage.upstream)].settings)
        if checkpoint := self._dist_context.broadcast_result(
            partial(self._store.prepare_resume, stage)
        ):
            trainer.load_state_dict(_load_state(checkpoint, self._store.get_uri(stage, CHECKPOINT)))
            if self._is_writer:
                # The checkpoint may be from a shorter training, or be newer than the stored
                # history.
                self._store.write_history(stage, trainer.history)
        return trainer

    def _load_upstream_model(self, stage: Stage, config: Configuration) -> nn.Module:
        model = build_chain(config.trainings[: len(stage.upstream)])
        store, upstream = self._store, stage.upstream[-1]

        def read_weights() -> bytes:
            store.wait_until_visible(upstream, partial(store.has_artifact, upstream, WEIGHTS))
            return store.read_artifact(upstream, WEIGHTS)

        _verify_input_files(upstream, config.trainings[len(stage.upstream) - 1].settings)
        content = self._dist_context.broadcast_result(read_weights)
        model.load_state_dict(_load_state(content, store.get_uri(upstream, WEIGHTS)))
        return model.to(self._dist_context.device)

    def _get_data(self, stage: Stage, config: Configuration) -> IndexedData:
        data, spec = self._indexes.get_data(config, stage.test_set), stage.spec
        planned = {s: spec[s] for s in ("train", "validation")} if stage.is_training else {}
        for split, identity in (planned or {spec["split"]: spec["data"]}).items():
            if data.get_split_identity(split)["files"] != identity["files"]:  # pyright: ignore[reportArgumentType]
                raise RuntimeError(
                    f"data fingerprint mismatch for the {split} split on {socket.gethostname()}: "
                    "its files differ from those that the driver read"
                )
        return data

    def _save_state(self, stage: Stage, name: str, state: dict[str, Any]) -> None:
        content = io.BytesIO()
        torch.save(state, content)
        self._store.write_artifact(stage, name, content.getvalue())
        self._saved_at = time.monotonic()


def _load_configuration(stage: Stage) -> Configuration:
    config = Configuration(stage.recipe, stage.values)
    if stage.checkout_digest and stage.checkout_digest != compute_checkout_digest(config.trainings):
        raise RuntimeError("model.checkout was edited while the study ran")
    return config


def _verify_input_files(stage: Stage, settings: BaseModel) -> None:
    """Raise if a file named in `settings` has changed since the driver hashed it."""
    file_keys, planned = get_file_keys(type(settings)), flatten_config(stage.spec["settings"])
    for key, value in flatten_config(settings.model_dump(mode="json")).items():
        is_file = key in planned and (key in file_keys or is_path_key(key))
        if is_file and replace_files_by_digests(key, value, file_keys) != planned[key]:
            raise RuntimeError(f"{key}: {value} has changed since the study started")


def _load_state(content: bytes, address: str) -> dict[str, Any]:
    if not zipfile.is_zipfile(io.BytesIO(content)):
        raise RuntimeError(str(DamagedFileError(address)))
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
