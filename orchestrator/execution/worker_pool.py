"""Starts, assigns and retires worker groups as the queue and the cluster change."""

import asyncio
import heapq
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import ray

from ..cluster.resources import NodeResources, describe_nodes
from .messages import StageRequest, WorkerGroupConfig, make_worker_lost_failure
from .worker_group import WorkerGroup, remove_placement_groups, run_group

_POLL_SECONDS = 0.5
_ASSIGNMENT_DELAY_SECONDS = 0.05
_IDLE_TIMEOUT_SECONDS = 60  # starting a group takes a fraction of this
_SLOW_START_SECONDS = 30
_MAX_START_FAILURES = 3  # consecutive, per group of capacity


@dataclass(order=True)
class _WorkerRequest:
    is_training: bool
    sequence_number: int
    stage_id: str = field(compare=False)
    group: asyncio.Future[WorkerGroup | None] = field(compare=False)


class WorkerPool:
    """The worker groups of one run. It lives in the scheduler's event loop."""

    def __init__(self, config: WorkerGroupConfig) -> None:
        self._config, self._allocation = config, config.allocation
        self.groups: dict[str, WorkerGroup] = {}
        self.capacity = config.allocation.groups
        self.wait_reason: str | None = None
        self.halt_reason: str | None = None  # why no further request will run
        self._idle_groups: list[WorkerGroup] = []
        self._queue: list[_WorkerRequest] = []  # a heap
        self._start_errors: list[str] = []
        self._tasks: set[asyncio.Task[None]] = set()

    async def acquire_group(
        self, request: StageRequest, sequence_number: int
    ) -> WorkerGroup | None:
        """Wait for an idle group, or return None after a halt. Evaluations precede trainings."""
        if self.halt_reason:
            return None
        entry = _WorkerRequest(
            request.stage.is_training, sequence_number, request.stage.id, asyncio.Future()
        )
        heapq.heappush(self._queue, entry)
        self._assign_groups()
        return await entry.group

    def release_group(self, group: WorkerGroup) -> None:
        if group.stop_signal.done():  # it would stop the next training too
            group.send_request(None)
        elif group.name in self.groups:
            group.idle_since = time.monotonic()
            self._idle_groups.append(group)
            # The delay lets the stage that follows the finished one join the queue.
            asyncio.get_running_loop().call_later(_ASSIGNMENT_DELAY_SECONDS, self._assign_groups)

    def mark_ready(self, group: WorkerGroup) -> None:
        self._start_errors.clear()
        self.release_group(group)

    def halt_all(self, reason: str) -> None:
        self.halt_reason = self.halt_reason or reason
        while self._queue:
            self._queue.pop().group.set_result(None)
        for group in self.groups.values():
            group.send_stop_signal("stop")

    def _assign_groups(self) -> None:
        while self._queue and self._idle_groups:
            entry = heapq.heappop(self._queue)
            # Prefer the group that ran the previous epoch, which has the model in memory.
            group = max(
                self._idle_groups,
                key=lambda g: bool(g.request and g.request.stage.id == entry.stage_id),
            )
            self._idle_groups.remove(group)
            entry.group.set_result(group)

    async def run(self) -> None:
        executor, names = ThreadPoolExecutor(2 * self._allocation.max_groups), itertools.count()
        started_at = last_fit_at = last_served_at = time.monotonic()
        while not self.halt_reason:
            nodes = [
                NodeResources.from_ray_node(n)
                for n in await asyncio.to_thread(ray.nodes)
                if n["Alive"]
            ]
            now, fitting_count = time.monotonic(), self._allocation.count_groups(nodes)
            # An autoscaler adds nodes only for groups that are requested and do not fit yet.
            self.capacity = min(
                self._allocation.max_groups,
                2 * fitting_count + 1 if self._config.autoscales else fitting_count,
            )

            required_count = len(self._queue) + sum(group.is_busy for group in self.groups.values())
            # The driver is still preparing the first requests.
            if now - started_at < _SLOW_START_SECONDS:
                required_count = max(required_count, self._allocation.groups)
            is_start_failing = len(self._start_errors) >= _MAX_START_FAILURES * max(
                1, self.capacity
            )
            while len(self.groups) < min(required_count, self.capacity) and not is_start_failing:
                group = WorkerGroup(f"group-{next(names)}")
                self.groups[group.name] = group
                self._tasks.add(asyncio.create_task(self._run_group(group, executor)))
            for group in [
                g for g in self._idle_groups if now - g.idle_since > _IDLE_TIMEOUT_SECONDS
            ]:
                self._idle_groups.remove(group)
                group.send_request(None)

            is_blocked = self._queue and not any(g.request_queues for g in self.groups.values())
            last_served_at, last_fit_at = (
                last_served_at if is_blocked else now,
                last_fit_at if is_blocked and not fitting_count else now,
            )
            self.wait_reason = None
            if is_blocked and (not fitting_count or now - last_served_at > _SLOW_START_SECONDS):
                self.wait_reason = await self._describe_wait_reason(nodes, fitting_count)
            if is_blocked and is_start_failing and not self.groups:
                self.halt_all(f"no worker could start: {self._start_errors[-1]}")
            elif now - last_fit_at > self._config.wait_timeout_seconds:
                self.halt_all(f"timed out {self.wait_reason} (resources.wait_minutes)")
            await asyncio.sleep(_POLL_SECONDS)

    async def _describe_wait_reason(
        self, nodes: list[NodeResources], fitting_count: int
    ) -> str | None:
        requirement = f"a training needs {self._allocation.group_description}"
        if not fitting_count:
            return f"waiting for a node: {requirement}, and the cluster has {describe_nodes(nodes)}"
        if any(group.placement_group_id for group in self.groups.values()):
            return "waiting for the workers to copy and check the data"
        table: Any = await asyncio.to_thread(ray.util.placement_group_table)
        if any(placement["state"] == "PENDING" for placement in table.values()):
            return f"waiting for other work to free the nodes: {requirement}"
        return None

    async def _run_group(self, group: WorkerGroup, executor: ThreadPoolExecutor) -> None:
        actor, loop = ray.get_runtime_context().current_actor, asyncio.get_running_loop()
        try:
            await loop.run_in_executor(executor, run_group, group.name, self._config, actor)
        except Exception as error:
            details = str(error).strip()
            if isinstance(error, ray.exceptions.RayActorError):  # pyright: ignore[reportAttributeAccessIssue]
                other_ids = {
                    other.placement_group_id for other in self.groups.values() if other is not group
                }
                await asyncio.to_thread(
                    remove_placement_groups, group.placement_group_id, other_ids
                )
            group.set_outcome(make_worker_lost_failure(details))
            if len(group.request_queues) < self._allocation.workers:
                self._start_errors.append(details.splitlines()[-1])
        del self.groups[group.name]
        if group in self._idle_groups:
            self._idle_groups.remove(group)
        group.send_stop_signal("dismissed")
        group.send_request(None)
