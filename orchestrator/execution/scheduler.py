"""The Ray actor that queues, deduplicates and retries stages."""

import asyncio
import itertools
import os
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from filelock import FileLock, Timeout

from ..storage.filesystem import LocalFileSystem, StorageError
from ..storage.log_files import BoundedText
from ..storage.stage_store import Stage, StageStatus
from ..storage.uris import open_file_system
from .messages import (
    Failure,
    SchedulerUpdate,
    StageEvent,
    StageRequest,
    WorkerGroupConfig,
    make_worker_lost_failure,
)
from .stage_logs import StageLogWriter
from .worker_group import WorkerGroup
from .worker_pool import WorkerPool

_UNKNOWN_STATUS = StageStatus(False, None, [])
_LOCK_RETRY_SECONDS = 0.2


class StageScheduler:
    """Assigns stages to worker groups. A stage's failure is written to the store, never raised."""

    def __init__(self, config: WorkerGroupConfig) -> None:
        if config.home:  # boto3 reads credentials from it
            os.environ["HOME"] = config.home
        self._config, self._store, self._pool = config, config.open_store(), WorkerPool(config)
        self._stage_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._paused: dict[str, StageStatus] = {}  # by stage id, as reported by the workers
        self._failed_ids: set[str] = set()
        self._stopped_trials: set[str] = set()
        self._events: deque[StageEvent] = deque()  # the log writer's thread appends too
        self._logs = StageLogWriter(
            open_file_system(config.preflight.storage),
            lambda stage: self._events.append(StageEvent("logged", stage)),
        )
        self._sequence_numbers = itertools.count()

    # Called by the driver and by Tune trials.

    async def supervise_workers(self) -> None:
        try:
            await self._pool.run()
        except Exception as error:  # otherwise queued requests would wait forever
            self._pool.halt_all(f"the worker pool failed: {error!r}")

    async def run_stages(self, *stages: Stage, trial_key: str | None = None) -> list[bool]:
        """Run `stages` and their upstream stages, and return whether each is done."""
        results = (
            self._run_request(
                StageRequest(stage, trial_key=trial_key), next(self._sequence_numbers)
            )
            for stage in stages
        )
        return [status.done for status in await asyncio.gather(*results)]

    async def train_until_epoch(
        self, stage: Stage, epoch: int, trial_key: str, extra_metrics: tuple[str, ...] = ()
    ) -> dict[str, float] | None:
        """Train `stage` through `epoch` and return that epoch's metrics.

        Return None if the epoch did not complete or is the final one.
        """
        request = StageRequest(stage, epoch, trial_key=trial_key, extra_metrics=extra_metrics)
        done, diverged, history = await self._run_request(request, next(self._sequence_numbers))
        return history[epoch - 1] if epoch <= len(history) - (done and not diverged) else None

    async def stop_trial(self, trial_key: str) -> None:
        """End the requests of a trial, also later ones. A running training saves a checkpoint."""
        self._stopped_trials.add(trial_key)
        for group in self._pool.groups.values():
            if group.is_busy and group.request and group.request.trial_key == trial_key:
                group.send_stop_signal("stop")

    async def poll_events(self) -> SchedulerUpdate:
        events = [self._events.popleft() for _ in range(len(self._events))]
        return SchedulerUpdate(events, self._pool.capacity, self._pool.wait_reason)

    async def get_halt_reason(self) -> str | None:
        return self._pool.halt_reason

    async def stop(self) -> None:
        """Halt the pool, and return once the running trainings have saved a checkpoint."""
        self._pool.halt_all("interrupted")
        for group in list(self._pool.groups.values()):
            if group.request and group.request.stage.is_training and group.outcome:
                await group.outcome
        await asyncio.to_thread(self._logs.close)

    # Called by the workers.

    async def exchange_endpoint(self, group_name: str, endpoint: Any) -> Any:
        """Wait for all ranks of the group, and return the `endpoint` that one of them passed."""
        group = self._pool.groups[group_name]
        group.rendezvous_barrier = group.rendezvous_barrier or asyncio.Barrier(
            self._config.allocation.workers
        )
        group.rendezvous_endpoint = group.rendezvous_endpoint or endpoint
        await group.rendezvous_barrier.wait()
        return group.rendezvous_endpoint

    async def wait_for_request(self, group_name: str, rank: int) -> StageRequest | None:
        if (group := self._pool.groups.get(group_name)) is None:
            return None
        if rank not in group.request_queues:
            group.request_queues[rank] = asyncio.Queue()
            if len(group.request_queues) == self._config.allocation.workers:
                self._pool.mark_ready(group)
        return await group.request_queues[rank].get()

    async def wait_for_stop_signal(self, group_name: str, placement_group_id: str) -> str:
        self._pool.groups[group_name].placement_group_id = placement_group_id
        return await self._pool.groups[group_name].stop_signal

    async def report_outcome(
        self, group_name: str, failure: Failure | None, status: StageStatus | None
    ) -> None:
        group = self._pool.groups[group_name]
        group.status = status or group.status
        group.busy_rank_count -= 1
        if failure or not group.busy_rank_count:
            group.set_outcome(failure)

    async def record_output(self, stage: Stage, text: BoundedText) -> None:
        self._logs.append_output(stage, text)
        if self._config.is_verbose:
            self._events.append(StageEvent("printed", stage, text=str(text)))

    async def record_event(self, event: StageEvent) -> None:
        self._events.append(event)
        self._logs.append_event(event)
        if event.kind in ("saved", "epoch") and event.group in self._pool.groups:
            self._pool.groups[event.group].has_progressed = True

    async def _run_request(self, request: StageRequest, sequence_number: int) -> StageStatus:
        stage = request.stage
        async with self._stage_locks[stage.id]:
            if self._is_satisfied(request, status := await self._get_status(stage)):
                return status
            for upstream_stage in stage.upstream[-1:]:
                upstream_status = await self._run_request(
                    StageRequest(upstream_stage, trial_key=request.trial_key), sequence_number
                )
                if upstream_status.diverged or not upstream_status.done:
                    return status
            async with self._lock_across_studies(stage) as had_to_wait:
                if had_to_wait and self._is_satisfied(
                    request, status := await self._get_status(stage)
                ):
                    return status
                request = replace(request, has_checkpoint=stage.id in self._paused)
                return await self._run_with_retries(request, sequence_number, len(status.history))

    def _is_satisfied(self, request: StageRequest, status: StageStatus) -> bool:
        # After a kill, only a worker can determine whether the latest epoch was the final one.
        has_reached_epoch = request.until_epoch is not None and request.until_epoch < len(
            status.history
        )
        is_stopped = request.trial_key in self._stopped_trials
        return (
            has_reached_epoch or status.done or is_stopped or request.stage.id in self._failed_ids
        )

    @asynccontextmanager
    async def _lock_across_studies(self, stage: Stage) -> AsyncIterator[bool]:
        """Lock `stage`, and yield whether another study held the lock.

        A process exit releases it.
        """
        files, preflight = self._store.files, self._config.preflight
        directory = files.root if isinstance(files, LocalFileSystem) else preflight.cache_directory
        had_to_wait = False
        with ExitStack() as stack:
            while not self._pool.halt_reason:
                try:
                    stack.enter_context(FileLock(directory / "_locks" / stage.id, timeout=0))
                    break
                except Timeout:
                    had_to_wait = True
                    await asyncio.sleep(_LOCK_RETRY_SECONDS)
                except OSError as error:
                    self._pool.halt_all(f"cannot write to {directory}: {error.strerror}")
            yield had_to_wait

    async def _run_with_retries(
        self, request: StageRequest, sequence_number: int, epoch: int
    ) -> StageStatus:
        stage, failure_count = request.stage, 0
        while group := await self._pool.acquire_group(request, sequence_number):
            if request.trial_key in self._stopped_trials:
                self._pool.release_group(group)
                break
            await self.record_event(StageEvent("started", stage, group.name, epoch))
            failure = await self._run_attempt(request, group)
            if failure is None:
                return await self._record_success(stage, group)
            if failure.cause == "storage":
                self._pool.halt_all(failure.text)
            if self._pool.halt_reason:
                break
            if request.trial_key in self._stopped_trials:
                await self.record_event(StageEvent("paused", stage, group.name))
                break
            # Saved progress resets the count, so a long training survives many lost workers.
            failure_count = 1 if group.has_progressed else failure_count + 1

            is_deterministic = failure.cause == "code" or (
                failure.cause == "device" and group.stage_ids == {stage.id}
            )
            # A failure always ends the group, since its processes may be in an invalid state.
            if is_deterministic or failure_count > self._config.resources.retries:
                self._failed_ids.add(stage.id)
                await self._call_store(self._store.write_error, stage, failure.text)
                await self.record_event(StageEvent("failed", stage, group.name, text=failure.text))
                return await self._get_status(stage)
            await self.record_event(StageEvent("retried", stage, group.name, text=failure.text))
        return _UNKNOWN_STATUS

    async def _record_success(self, stage: Stage, group: WorkerGroup) -> StageStatus:
        status = group.status or _UNKNOWN_STATUS
        self._pool.release_group(group)
        self._paused.pop(stage.id, None)
        if status.done:
            is_done = partial(self._store.is_done, stage)
            await self._call_store(self._store.wait_until_visible, stage, is_done)
        else:
            self._paused[stage.id] = status
        kind = "finished" if status.done else "paused"
        await self.record_event(StageEvent(kind, stage, group.name, text=status.diverged or ""))
        return status

    async def _run_attempt(self, request: StageRequest, group: WorkerGroup) -> Failure | None:
        group.request, group.busy_rank_count, group.has_progressed = (
            request,
            len(group.request_queues),
            False,
        )
        group.stage_ids.add(request.stage.id)
        group.outcome = asyncio.get_running_loop().create_future()
        group.send_request(request)
        if group.name not in self._pool.groups:  # lost since it was assigned
            return make_worker_lost_failure("")
        return await group.outcome

    async def _get_status(self, stage: Stage) -> StageStatus:
        """Return the later of the stored status and the one that a worker reported.

        The store can lag behind a worker's report, or be ahead of it through another study.
        """
        stored = await self._call_store(self._store.get_status, stage) or _UNKNOWN_STATUS
        reported = self._paused.get(stage.id, stored)
        return stored if stored.done or len(stored.history) >= len(reported.history) else reported

    async def _call_store(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call `method` in a thread, since it can block during an S3 outage. Halt if it fails."""
        try:
            return None if self._pool.halt_reason else await asyncio.to_thread(method, *arguments)
        except StorageError as error:
            self._pool.halt_all(str(error))
