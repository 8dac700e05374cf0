"""The loop of a Ray Train worker: fetch a stage request, run it, and report the outcome."""

import os
import socket
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist
from ray import train
from ray.train.torch import get_device
from torch.distributed import FileStore, Store, TCPStore  # pyright: ignore[reportPrivateImportUsage]

from ...models.compilation import EagerFallbackWarning
from ...search_spaces.errors import BadInput
from ...trainables.common.distributed import DistributedContext
from ...trainables.common.logs import redact_secrets
from ...trainables.common.user_code import skip_breakpoints
from ..stages.config import Configuration
from ..stages.data_indexes import DataIndexCache
from ..stages.source_hashing import hash_user_sources
from ..storage.download_cache import get_node_cache_directory
from ..storage.filesystem import S3_SCHEME, StorageError
from ..storage.log_files import BoundedText
from ..storage.stage_store import STALL, StageStatus
from .messages import Failure, StageEvent, StageRequest, WorkerGroupConfig, classify_exception
from .output_capture import OutputCapture
from .stage_runner import StageCallback, StageRunner, StopRequested
from .watchdog import Watchdog

_STEP_EVENT_INTERVAL_SECONDS = 0.5
_MAX_WARNING_LENGTH = 1000

# Ranks can finish their shards of a large test set this far apart.
_COLLECTIVE_TIMEOUT_SECONDS = 1800


class WorkerRevoked(BaseException):
    """The driver has died or has replaced this group, so the worker must not write again."""


class Worker:
    def __init__(self, group: str, config: WorkerGroupConfig, scheduler: Any) -> None:
        if config.home:
            os.environ["HOME"] = config.home
        torch.set_num_threads(config.allocation.cpus_per_worker)
        self._group, self._config, self._scheduler = group, config, scheduler
        placement: Any = ray.util.get_current_placement_group()
        self._stop_signal = scheduler.wait_for_stop_signal.remote(group, placement.id.hex())
        if message := config.preflight.find_error(config.wait_timeout_seconds):
            raise BadInput(message)
        indexes = _load_data_indexes(config)
        dist_context = init_process_group(group, config, scheduler, indexes.cache_directory)
        self._dist_context = replace(dist_context, report_progress=self._report_progress)
        self._store, self._callback = config.open_store(), None
        seconds = 60 * config.resources.checkpoint_minutes
        self._runner = StageRunner(
            self._store, indexes, self._dist_context, seconds, config.avsweep_version
        )
        # Waiting for S3 does not count as a stall.
        outage_seconds = config.wait_timeout_seconds * config.preflight.storage.startswith(
            S3_SCHEME
        )
        timeout_seconds = 60 * config.resources.stall_minutes + outage_seconds
        self._capture = OutputCapture(f"[rank {dist_context.rank}] " * dist_context.is_distributed)
        self._watchdog = Watchdog(
            timeout_seconds, self._report_stall, self._capture.original_stderr
        )

    def serve_requests(self) -> None:
        while request := ray.get(
            self._scheduler.wait_for_request.remote(self._group, self._dist_context.rank)
        ):
            with self._watchdog.watch_thread():
                outcome = self._run_request(request)
            failure, status = (outcome, None) if isinstance(outcome, Failure) else (None, outcome)
            ray.get(self._scheduler.report_outcome.remote(self._group, failure, status))
            if failure:
                raise RuntimeError(failure.text)  # also ends the other ranks
            if self._dist_context.device.type == "cuda":
                torch.cuda.empty_cache()

    def _run_request(self, request: Any) -> Failure | StageStatus | None:
        try:
            # The user's modules may have changed since the study started.
            current_hashes = hash_user_sources(list(self._config.user_source_hashes))
            for module, digest in self._config.user_source_hashes.items():
                if current_hashes.get(module) != digest:
                    raise RuntimeError(f"{module} was edited while the study ran")
            self._callback = _SchedulerCallback(
                request, self._group, self._scheduler, self._stop_signal
            )
            with (
                self._capture.forward_output(self._callback.send_output),
                self._callback.forward_warnings(),
                skip_breakpoints(),
            ):
                self._runner.run(request, self._callback)
            return self._store.get_status(request.stage) if self._dist_context.rank == 0 else None
        except StopRequested:
            return Failure("stop")
        except (Exception, SystemExit) as error:
            return classify_exception(error, has_peers=self._dist_context.world_size > 1)

    def _report_progress(self) -> None:
        self._watchdog.reset()
        if self._callback and self._dist_context.rank == 0:
            self._callback.report_progress()

    def _report_stall(self, text: str) -> None:
        if self._callback:
            with suppress(StorageError):
                self._store.write_artifact(
                    self._callback.stage, STALL, text.encode(errors="replace")
                )
        ray.get(
            self._scheduler.report_outcome.remote(self._group, Failure("worker_lost", text), None)
        )


class _SchedulerCallback(StageCallback):
    def __init__(self, request: StageRequest, group: str, scheduler: Any, stop_signal: Any) -> None:
        self._request, self._group, self._scheduler, self._stop_signal = (
            request,
            group,
            scheduler,
            stop_signal,
        )
        self.stage, self._last_event_at, self._epoch = request.stage, 0.0, 0.0
        self._step_metrics: dict[str, float] = {}

    def send_output(self, text: BoundedText) -> None:
        self._scheduler.record_output.remote(self.stage, text)

    @contextmanager
    def forward_warnings(self) -> Iterator[None]:
        """Send the first warning from each source line to the driver's terminal."""
        show_warning, origins = warnings.showwarning, set()

        def forward(
            message: Warning | str, category: type[Warning], filename: str, line: int, *rest: Any
        ) -> None:
            text = origin = redact_secrets(str(message))
            if not issubclass(category, EagerFallbackWarning):  # which states its own cause
                origin = f"{Path(filename).name}:{line}: {category.__name__}"
                text = f"{origin}: {text[:_MAX_WARNING_LENGTH]}"
            if origin not in origins:
                origins.add(origin)
                self._send_event(
                    StageEvent("warned", self.stage, self._group, text=text, origin=origin)
                )
            show_warning(message, category, filename, line, *rest)

        with warnings.catch_warnings():
            warnings.showwarning = forward
            yield

    def on_step(self, epoch: float) -> None:
        self._epoch = epoch
        self.report_progress()

    def on_step_metrics(self, values: dict[str, float], is_stored: bool) -> None:
        self._step_metrics = values
        if is_stored:
            self._send_event(StageEvent("measured", self.stage, self._group, self._epoch, values))

    def report_progress(self) -> None:
        if time.monotonic() - self._last_event_at > _STEP_EVENT_INTERVAL_SECONDS:
            self._send_event(
                StageEvent("stepped", self.stage, self._group, self._epoch, self._step_metrics)
            )

    def on_checkpoint(self, epoch: float, metrics: dict[str, float] | None) -> None:
        self._send_event(
            StageEvent(
                "epoch" if metrics else "saved",
                self._request.stage,
                self._group,
                epoch,
                metrics or {},
            )
        )

    def should_stop(self) -> bool:
        if not ray.wait([self._stop_signal], timeout=0)[0]:
            return False
        try:
            if ray.get(self._stop_signal) == "stop":
                return True
        except ray.exceptions.RayError:  # pyright: ignore[reportAttributeAccessIssue]
            pass
        raise WorkerRevoked

    def _send_event(self, event: StageEvent) -> None:
        self._last_event_at = time.monotonic()
        self._scheduler.record_event.remote(event)


def _load_data_indexes(config: WorkerGroupConfig) -> DataIndexCache:
    """Return the data indexes for this worker.

    The driver's indexes contain paths into its cache directory, so they are rebuilt if this node
    cannot access that directory.
    """
    driver_indexes: Any = ray.get(config.data_indexes)
    shared = config.preflight.get_shared_cache()
    indexes = (
        DataIndexCache(shared, driver_indexes.by_key)
        if shared
        else DataIndexCache(get_node_cache_directory() / "work")
    )
    for recipe_name, raw_values, test_set in driver_indexes.sources:
        indexes.get_data(Configuration(recipe_name, raw_values), test_set)
    return indexes


def init_process_group(
    group: str, config: WorkerGroupConfig, scheduler: Any, cache: Path
) -> DistributedContext:
    """Initialize `torch.distributed` for a Ray Train worker, and return its context."""
    allocation = config.allocation
    rank, device = train.get_context().get_world_rank(), get_device()
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    if allocation.workers > 1:
        # Rank 0 may also be waiting for S3.
        timeout = timedelta(seconds=_COLLECTIVE_TIMEOUT_SECONDS + config.wait_timeout_seconds)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=_create_rendezvous_store(group, rank, config, scheduler),
            rank=rank,
            world_size=allocation.workers,
            timeout=timeout,
        )
    # On a CPU, the cores are better spent on the model than on loader processes.
    loader_processes = allocation.cpus_per_worker - 1 if on_gpu else 0
    return DistributedContext(
        device, rank, allocation.workers, loader_processes, cache, allocation.gpus_per_worker or 1
    )


def _create_rendezvous_store(
    group: str, rank: int, config: WorkerGroupConfig, scheduler: Any
) -> Store:
    """Return a rendezvous store on Ray's node address.

    torch's default listens on all interfaces.
    """
    host = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if host in (address.address for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if host == "127.0.0.1":  # on a cluster, NCCL selects faster interfaces itself
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    if config.is_private:  # a TCPStore does DNS lookups of its peers, even on loopback
        return FileStore(f"{config.scratch}/{group}.rendezvous", config.allocation.workers)
    if rank > 0:
        endpoint: Any = ray.get(scheduler.exchange_endpoint.remote(group, None))
        return TCPStore(*endpoint)
    listener = socket.create_server((host, 0))
    endpoint = listener.getsockname()
    store = TCPStore(
        *endpoint, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    ray.get(scheduler.exchange_endpoint.remote(group, endpoint))
    return store
