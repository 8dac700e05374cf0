"""The driver's client of the scheduler actor."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

from ..cluster.local import start_local_cluster
from ..cluster.preflight import check_node_access, create_preflight_check
from ..cluster.remote import connect_to_cluster
from ..cluster.resources import Cluster, NodeResources, ResourceAllocation
from ..cluster.slurm.allocation import start_allocation_cluster
from ..constants import SLURM_ADDRESS
from ..errors import Halted
from ..planning.study_plan import StudyPlan
from ..stages.source_hashing import hash_user_sources, list_user_modules
from ..storage.stage_store import MARKER, Stage, StageStore
from ..versions import get_avsweep_version
from .messages import SchedulerUpdate, WorkerGroupConfig
from .resource_planning import plan_resources

_POLL_SECONDS = 0.1
_SAVE_TIMEOUT_SECONDS = 60
_MAX_CONCURRENT_CALLS = 1_000_000


@contextmanager
def open_scheduler(
    plan: StudyPlan,
    address: str | None,
    is_verbose: bool,
    on_allocation: Callable[[ResourceAllocation], None],
    on_update: Callable[[SchedulerUpdate], None],
) -> Iterator[SchedulerClient]:
    """Start or connect to Ray, and yield a client of a new scheduler for `plan`."""
    builder = plan.builder
    sources = hash_user_sources(list_user_modules(builder.study))
    with ExitStack() as stack:
        preflight = stack.enter_context(
            create_preflight_check(
                builder.storage.uri, builder.work_directory.cache, builder.input_files
            )
        )
        if address:
            cluster, scratch = stack.enter_context(
                start_allocation_cluster(sources)
                if address == SLURM_ADDRESS
                else connect_to_cluster(address, sources)
            )
            allocation = plan_resources(plan, cluster)
            check_node_access(preflight, _list_eligible_nodes(allocation))
            on_allocation(allocation)
        else:
            cluster = Cluster.from_local_machine()
            on_allocation(allocation := plan_resources(plan, cluster))
            scratch = stack.enter_context(
                start_local_cluster(cluster.nodes[0].cpus, cluster.nodes[0].gpus)
            )
        import ray  # after its environment is set

        config = WorkerGroupConfig(
            allocation,
            builder.study.resources,
            cluster.autoscales,
            preflight,
            scratch=str(scratch),
            is_private=not address,
            home=str(Path.home()) if cluster.is_fixed else None,
            data_indexes=ray.put(builder.indexes),
            user_source_hashes=sources,
            avsweep_version=get_avsweep_version(),
            is_verbose=is_verbose,
        )
        client = SchedulerClient(config, builder.store, on_update)
        stack.callback(client.close)
        yield client


def _list_eligible_nodes(allocation: ResourceAllocation) -> list[str]:
    import ray

    size = allocation.cpus_per_worker, allocation.gpus_per_worker
    return [
        n["NodeID"]
        for n in ray.nodes()
        if n["Alive"] and NodeResources.from_ray_node(n).count_slots(*size)
    ]


class SchedulerClient:
    """Starts the scheduler actor, submits stages, and passes its events to `on_update`."""

    def __init__(
        self,
        config: WorkerGroupConfig,
        store: StageStore,
        on_update: Callable[[SchedulerUpdate], None],
    ) -> None:
        import ray

        from .scheduler import StageScheduler

        self.group_capacity, self.scratch, self._store = (
            config.allocation.groups,
            config.scratch,
            store,
        )
        driver_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        options = {
            "num_cpus": 0,
            "max_concurrency": _MAX_CONCURRENT_CALLS,
            "label_selector": driver_node,
        }
        self.scheduler: Any = ray.remote(**options)(StageScheduler).remote(config)  # pyright: ignore[reportCallIssue]
        self.scheduler.supervise_workers.remote()
        self._on_update = on_update
        self._closing = threading.Event()
        self._poll_thread = threading.Thread(target=self._poll_events, daemon=True)
        self._poll_thread.start()

    def submit_stages(self, stages: Sequence[Stage]) -> None:
        self.scheduler.run_stages.remote(*stages)

    def stop_trial(self, trial_key: str) -> None:
        self._get_result(self.scheduler.stop_trial.remote(trial_key))

    def run_stages(self, stages: Sequence[Stage]) -> None:
        """Run `stages`, and wait until each has finished, diverged or failed."""
        done = self._get_result(self.scheduler.run_stages.remote(*stages))
        self._store.invalidate_cache(stages)
        self.raise_if_halted()
        self.wait_until_done(list(compress(stages, done)))

    def wait_until_done(self, stages: Sequence[Stage]) -> None:
        """Wait until the completion markers of `stages` are visible to this process."""
        for stage in stages:
            for dependency in (*stage.upstream, stage):
                if not self._store.has_artifact(dependency, MARKER):
                    self._store.wait_until_visible(
                        dependency, partial(self._store.is_done, dependency)
                    )

    def raise_if_halted(self) -> None:
        if reason := self._get_result(self.scheduler.get_halt_reason.remote()):
            raise Halted(reason)

    def close(self) -> None:
        """Stop the workers, and wait for their checkpoints unless interrupted again."""
        import ray

        with suppress(KeyboardInterrupt):
            ray.wait([self.scheduler.stop.remote()], timeout=_SAVE_TIMEOUT_SECONDS)
        self._closing.set()
        self._poll_thread.join()

    def _get_result(self, object_ref: Any) -> Any:
        import ray

        try:
            return ray.get(object_ref)
        except ray.exceptions.RayActorError:  # pyright: ignore[reportAttributeAccessIssue]
            raise Halted("the scheduler actor died") from None

    def _poll_events(self) -> None:
        import ray

        request, is_last_round = self.scheduler.poll_events.remote(), False
        while True:
            if ray.wait([request], timeout=1)[0]:
                try:
                    update: SchedulerUpdate = self._get_result(request)
                except Halted:
                    return  # the main thread gets the same error, and reports it
                self.group_capacity = max(1, update.group_capacity)
                self._store.invalidate_cache(
                    e.stage for e in update.events if e.kind not in ("stepped", "printed")
                )
                self._on_update(update)
                if is_last_round:
                    return
                is_last_round = self._closing.wait(_POLL_SECONDS)
                request = self.scheduler.poll_events.remote()
            elif self._closing.is_set():
                return
