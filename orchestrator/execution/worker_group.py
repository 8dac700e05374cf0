"""A worker group: one long-lived Ray Train run that executes stage requests in sequence."""

import asyncio
import gc
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import train
from ray.train.backend import Backend, BackendConfig
from ray.util.placement_group import PlacementGroup

from ..cluster.ray_compat import run_minimal_trainer
from ..constants import GC_THRESHOLD
from ..storage.stage_store import StageStatus
from .messages import Failure, StageRequest, WorkerGroupConfig


@dataclass(eq=False)
class WorkerGroup:
    """The scheduler's state of one worker group."""

    name: str
    # By rank.
    request_queues: dict[int, asyncio.Queue[StageRequest | None]] = field(default_factory=dict)
    placement_group_id: str | None = None
    rendezvous_barrier: asyncio.Barrier | None = None
    rendezvous_endpoint: Any = None
    stop_signal: asyncio.Future[str] = field(default_factory=asyncio.Future)  # "stop" or "revoked"
    request: StageRequest | None = None  # the current or last one
    outcome: asyncio.Future[Failure | None] | None = None
    busy_rank_count: int = 0
    has_progressed: bool = False  # the request has saved a checkpoint
    idle_since: float = 0
    stage_ids: set[str] = field(default_factory=set)  # of all its requests
    status: StageStatus | None = None  # of the request's stage, as reported by rank 0

    @property
    def is_busy(self) -> bool:
        return self.outcome is not None and not self.outcome.done()

    def send_request(self, request: StageRequest | None) -> None:
        for queue in self.request_queues.values():
            queue.put_nowait(request)

    def set_outcome(self, failure: Failure | None) -> None:
        if self.outcome and self.is_busy:
            self.outcome.set_result(failure)

    def send_stop_signal(self, signal: str) -> None:
        if not self.stop_signal.done():
            self.stop_signal.set_result(signal)


def run_group(name: str, config: WorkerGroupConfig, scheduler: Any) -> None:
    """Run the group until it is retired or its placement times out. Raises if a worker is lost."""

    def run_worker() -> None:
        gc.set_threshold(GC_THRESHOLD)
        from .worker import Worker

        Worker(name, config, scheduler).serve_requests()

    allocation = config.allocation
    resources = {"CPU": allocation.cpus_per_worker, "GPU": allocation.gpus_per_worker}
    scaling: Any = train.ScalingConfig(
        num_workers=allocation.workers,
        use_gpu=allocation.gpus_per_worker > 0,
        resources_per_worker={kind: amount for kind, amount in resources.items() if amount},
    )
    # The scheduler restarts groups itself, since it must also requeue their requests.
    limits = {"max_failures": 0, "controller_failure_limit": 0, "max_preemption_failures": 0}
    no_retries: Any = train.FailureConfig(**limits)  # pyright: ignore[reportArgumentType]
    run_config: Any = train.RunConfig(
        name=name, storage_path=config.scratch, failure_config=no_retries
    )
    backend = _NoRendezvousBackendConfig()
    run_minimal_trainer(
        run_worker,
        config.autoscales,
        backend_config=backend,
        scaling_config=scaling,
        run_config=run_config,
    )


def remove_placement_groups(orphaned_id: str | None, active_ids: set[str | None]) -> None:
    """Remove the placement group that a killed Train controller left behind.

    If no worker reported `orphaned_id`, remove all except `active_ids`; their groups restart.
    """
    for key in {orphaned_id} if orphaned_id else _list_placement_group_ids() - active_ids:
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))  # pyright: ignore[reportAttributeAccessIssue]


def _list_placement_group_ids() -> set[str]:
    """Return the ids of this job's worker placement groups. Tune's reserve no CPUs."""
    job_id = ray.get_runtime_context().get_job_id()
    table: Any = ray.util.placement_group_table()
    return {
        key for key, row in table.items() if key.endswith(job_id) and "CPU" in row["bundles"][0]
    }


class _SharedDevicesBackend(Backend):
    share_cuda_visible_devices = True  # NCCL must see the peers' GPUs


class _NoRendezvousBackendConfig(BackendConfig):
    """Replaces `TorchConfig`, which listens on all interfaces and imports torch twice more."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevicesBackend
