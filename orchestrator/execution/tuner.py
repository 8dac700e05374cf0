"""Runs the remaining trials of a search under Ray Tune."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from ...search_spaces.errors import BadInput
from ..errors import Halted
from ..search.retention import RetentionPolicy
from ..search.state import SearchState
from ..storage.filesystem import StorageError
from ..storage.study_store import Trial
from .client import SchedulerClient
from .tune_trainable import EPOCH, EVALUATED, METRICS, ProxyTrainable, TrialSpec

_TIME_UPDATE_SECONDS = 60
_STOP_POLL_SECONDS = 1


def run_search(
    search: SearchState, client: SchedulerClient, on_change: Callable[[Trial], None]
) -> None:
    trainable = tune.with_parameters(ProxyTrainable, scheduler=client.scheduler)
    searcher = PersistentSearcher(search, client, on_change)
    tuner = tune.Tuner(
        # A trainable that reserved a CPU would starve the workers, and Tune rejects empty
        # resources. On the head node, it survives the loss of other nodes.
        tune.with_resources(trainable, {"memory": 2**20, "node:__internal_head__": 0.0001}),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            num_samples=-1,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name=search.id,
            storage_path=client.scratch,
            verbose=0,
            # Failures of the trainable. The scheduler retries the trainings.
            failure_config=tune.FailureConfig(max_failures=2),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    try:
        with searcher.watch_stop_requests():
            tuner.fit()
    except tune.TuneError as error:  # wraps the searcher's exceptions
        if isinstance(error.__context__, Halted | StorageError | BadInput):
            raise error.__context__ from None
        raise
    client.raise_if_halted()
    searcher.prune_paused_trials()
    search.is_attempted = True


class PersistentSearcher(Searcher):
    """A Tune searcher that stores each trial when it starts, pauses and ends."""

    def __init__(
        self, search: SearchState, client: SchedulerClient, on_change: Callable[[Trial], None]
    ) -> None:
        super().__init__()
        self._search, self._client, self._on_change = search, client, on_change
        self._retention = RetentionPolicy(search)
        self._time_updated_at = time.monotonic()
        self._retry_queue = [t for t in search.trials if t.state in ("running", "failed")]
        self._running: dict[str, Trial] = {}
        self._stopped_numbers: set[int] = set()
        self._lost_numbers: set[int] = set()  # of trials whose Tune trainable has died once
        self._is_waiting = False  # for a running trial to end

    def suggest(self, trial_id: str) -> Any:
        if self._is_waiting or len(self._running) >= self._client.group_capacity:
            return None
        self._client.raise_if_halted()
        if self._retry_queue:
            trial = self._retry_queue.pop(0)
            trial.state, trial.error = "running", None
        elif (trial := self._search.start_next_trial()) is None:
            self._is_waiting = True
            return None if self._running else Searcher.FINISHED
        self._stop_if_requested(trial)
        self._running[trial_id] = trial
        self._save_trial(trial)
        return {"spec": self._build_spec(trial)}

    def _build_spec(self, trial: Trial) -> TrialSpec:
        search = self._search
        trainings = search.list_trainings(trial) if search.uses_pruning and trial.prunable else ()
        is_pareto = len(search.objective.sums) > 1
        scored_epochs = search.schedule.list_scored_epochs(trial) if is_pareto else ()
        return TrialSpec(
            search.get_key(trial),
            search.get_evaluation_stage(trial),
            trainings[0] if trainings else None,
            # A trainable that was lost at its last epoch repeats that epoch's request.
            min(len(trial.curve), trial.pause_epoch - 1) if trial.pause_epoch else len(trial.curve),
            trial.pause_epoch,
            dict.fromkeys(scored_epochs, tuple(search.objective.metrics)),
        )

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        trial, self._is_waiting = self._running.pop(trial_id), False
        if error and trial.number not in self._lost_numbers:
            # Tune does not retry a trainable that dies between trials. Later samples depend on this
            # trial.
            self._lost_numbers.add(trial.number)
            self._retry_queue.insert(0, trial)
            return
        self._search.builder.store.invalidate_cache(
            [evaluation := self._search.get_evaluation_stage(trial)]
        )
        if result and EPOCH in result:
            self._record_epoch(trial, result)
            trial.state = "pruned" if trial.number in self._stopped_numbers else "paused"
        elif trial.number in self._stopped_numbers and not (result and result.get(EVALUATED)):
            trial.state = "pruned"
        else:
            if result and result.get(EVALUATED):
                self._client.wait_until_done([evaluation])
            else:
                self._client.raise_if_halted()  # a halt is not a failure of the trial
            self._search.finalize_trial(trial)

        self._save_trial(trial)
        self._update_elapsed_time()
        self._retention.delete_expired_files()

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if EPOCH in result:
            self._record_epoch(self._running[trial_id], result)
            if time.monotonic() - self._time_updated_at > _TIME_UPDATE_SECONDS:
                self._update_elapsed_time()

    def _record_epoch(self, trial: Trial, result: dict[str, Any]) -> None:
        self._search.record_epoch(trial, result[EPOCH], dict(result[METRICS]))

    def prune_paused_trials(self) -> None:
        for trial in filter(lambda trial: trial.state == "paused", self._search.trials):
            trial.state = "pruned"
            self._save_trial(trial)
        self._retention.delete_expired_files()

    @contextmanager
    def watch_stop_requests(self) -> Iterator[None]:
        """Stop the running trials that `avsweep stop` names, from a thread."""

        def poll_requests() -> None:
            while not closing.wait(_STOP_POLL_SECONDS):
                with suppress(Halted):  # the main thread gets the same error
                    for trial in list(self._running.values()):
                        self._stop_if_requested(trial)

        closing = threading.Event()
        (thread := threading.Thread(target=poll_requests, daemon=True)).start()
        try:
            yield
        finally:
            closing.set()
            thread.join()

    def _stop_if_requested(self, trial: Trial) -> None:
        key, study_store = (
            self._search.get_key(trial),
            self._search.builder.storage.uncached_study_store,
        )
        with suppress(StorageError):  # the next poll reads it again
            is_stoppable = trial.prunable and trial.number not in self._stopped_numbers
            if is_stoppable and study_store.is_stop_requested(key):
                self._stopped_numbers.add(trial.number)
                self._client.stop_trial(key)

    def _update_elapsed_time(self) -> None:
        now = time.monotonic()
        self._search.add_elapsed_time(now - self._time_updated_at)
        self._time_updated_at = now

    def _save_trial(self, trial: Trial) -> None:
        self._search.save_trial(trial)
        self._on_change(trial)

    def save(self, checkpoint_path: str) -> None:
        """Do nothing: the study store has all state, and Tune's snapshots are never restored."""

    def __getstate__(self) -> dict[str, Any]:
        return {}
