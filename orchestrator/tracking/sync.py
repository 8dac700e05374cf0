"""Synchronizes MLflow from a background thread, so that no worker waits for it."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...trainables.common.logs import logger
from ..planning.study_plan import StudyPlan
from ..storage.filesystem import StorageError
from ..storage.hashing import hash_json
from ..storage.log_files import read_log
from ..storage.stage_store import StageStore
from .client import MlflowConnection, TrackingServerUnavailableError
from .manifest import build_manifest
from .run_specs import RunSpec, iter_run_specs

if TYPE_CHECKING:
    from .writer import MlflowWriter

_SYNC_INTERVAL_SECONDS = 2.0
_MAX_REASON_LENGTH = 300


class TrackingError(Exception):
    """MLflow could not be updated from the store."""


class MlflowSynchronizer:
    def __init__(self, connection: MlflowConnection, name: str, store: StageStore) -> None:
        self._connection, self._name, self._store = connection, name, store
        self.digest = ""  # of all report inputs; set by `close`
        self._writer: MlflowWriter | None = None
        self._is_unavailable = False
        self._specs: dict[str, RunSpec] = {}
        self._keys_by_stage_id: dict[str, set[str]] = defaultdict(set)
        self._dirty_keys: dict[str, None] = {}
        self._output_keys: set[str] = set()  # the dirty runs whose stages a worker has written to
        self._manifest: dict[str, Any] | None = None
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._sync_periodically, daemon=True)

    @property
    def is_started(self) -> bool:
        return self._thread.ident is not None

    def start(self) -> None:
        """Start the thread. An unavailable server is retried later; a rejected request raises."""
        try:
            self._writer = self._create_writer()
        except TrackingServerUnavailableError as error:
            self._log_outage(error)
        self._thread.start()

    def track_plan(self, plan: StudyPlan) -> None:
        self.add_runs(iter_run_specs(plan))
        self._manifest = build_manifest(plan)

    def add_runs(self, specs: Iterable[RunSpec]) -> None:
        for spec in specs:
            with self._lock:
                self._specs[spec.key], self._dirty_keys[spec.key] = spec, None
                for stage in spec.stages.stages:
                    self._keys_by_stage_id[stage.id].add(spec.key)

    def mark_dirty(self, stage_id: str) -> None:
        with self._lock:
            self._dirty_keys |= dict.fromkeys(self._keys_by_stage_id[stage_id])
            self._output_keys |= self._keys_by_stage_id[stage_id]

    def close(self, plan: StudyPlan, state: str) -> None:
        """Stop the thread, write everything that is missing, and terminate all runs."""
        self._closing.set()
        if self.is_started:
            self._thread.join()
        if self._connection.tracking_uri:  # a retried request may have created a duplicate run
            self._writer = None
        specs = {spec.key: spec for spec in iter_run_specs(plan)}
        manifest = build_manifest(plan)
        with self._open_writer() as writer:
            for spec in specs.values():
                writer.write_run(spec, is_live=False, has_new_outputs=spec.key in self._output_keys)
            writer.mark_superseded(specs)
            study_store = plan.builder.storage.uncached_study_store
            writer.write_driver_log(
                str(read_log(study_store.shared_files, study_store.driver_log_name))
            )
            writer.write_study(manifest, state)
        self.digest = hash_json([manifest, state, writer.compute_digest(specs)])

    def attach_report(self, directory: Path) -> None:
        with self._open_writer() as writer:
            writer.write_report(directory)

    def _create_writer(self) -> MlflowWriter:
        from .writer import MlflowWriter  # after `MlflowConnection` has set MLflow's environment

        return MlflowWriter(self._connection, self._name, self._store)

    @contextmanager
    def _open_writer(self) -> Iterator[MlflowWriter]:
        try:
            self._writer = self._writer or self._create_writer()
            yield self._writer
        except Exception as error:  # from MLflow, its database, boto3 or the network
            self._writer = None  # its cached run state may be stale
            if isinstance(error, StorageError):
                raise
            raise TrackingError(str(error).partition("\n")[0][:_MAX_REASON_LENGTH]) from error

    def _log_outage(self, error: Exception) -> None:
        if not self._is_unavailable:
            logger.warning(
                f"MLflow is unavailable; training continues, and is logged later: {error}"
            )
        self._is_unavailable = True

    def _sync_periodically(self) -> None:
        written_manifest = None
        while not self._closing.wait(_SYNC_INTERVAL_SECONDS):
            with self._lock:
                dirty, self._dirty_keys = [self._specs[key] for key in self._dirty_keys], {}
                output_keys, self._output_keys = self._output_keys, set()
            try:
                with self._open_writer() as writer:
                    if (
                        manifest := self._manifest
                    ) is not None and manifest is not written_manifest:
                        writer.write_study(manifest, "running")
                        written_manifest = manifest
                    for spec in dirty:
                        writer.write_run(
                            spec, is_live=True, has_new_outputs=spec.key in output_keys
                        )
            except (TrackingError, StorageError) as error:
                self._log_outage(error)
                with self._lock:
                    self._dirty_keys |= dict.fromkeys(spec.key for spec in dirty)
                    self._output_keys |= output_keys
            else:
                if self._is_unavailable and dirty:
                    logger.info("MLflow is available again, and up to date.")
                    self._is_unavailable = False
