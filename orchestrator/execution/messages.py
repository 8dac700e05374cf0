"""The requests, events and failures that the driver, the scheduler and the workers exchange."""

import traceback
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ...search_spaces.study import Resources
from ...trainables.common.logs import redact_secrets
from ..cluster.preflight import PreflightCheck
from ..cluster.resources import ResourceAllocation
from ..storage.filesystem import StorageError
from ..storage.stage_store import Stage, StageStore
from ..storage.uris import open_file_system

_MEMORY_HINT = (
    "lower train.micro_batch (training resumes from its checkpoint) or data.segment_seconds"
)
_OUT_OF_MEMORY_PATTERNS = ("out of memory", "can't allocate memory", "_alloc_failed")
_DEVICE_ERROR_PATTERNS = ("cuda error", "cudnn_status", "cublas_status")
_COLLECTIVE_ERROR_PATTERNS = ("gloo", "nccl")


@dataclass(frozen=True)
class StageRequest:
    stage: Stage
    until_epoch: int | None = None  # None: all epochs
    has_checkpoint: bool = False  # a worker has saved one, which the next worker must wait to see
    trial_key: str | None = None  # of the trial that it serves, which may be stopped
    extra_metrics: tuple[str, ...] = ()  # added to the validation of each epoch that it trains


class Failure(NamedTuple):
    cause: Literal["code", "worker_lost", "device", "storage", "stop"]
    """A "code" failure would recur. A "worker_lost" failure might not. A "device" failure (out of
    memory or a CUDA error) may be caused by an earlier request on the same worker.
    """
    text: str = ""  # a summary line, then the details


@dataclass(frozen=True)
class StageEvent:
    kind: Literal[
        "started",
        "stepped",
        "saved",
        "epoch",
        "paused",
        "finished",
        "failed",
        "retried",
        "warned",
        "measured",  # the store has new step metrics
        "logged",  # the stage's log has new text
        "printed",  # a worker's output, for `run --verbose`
    ]
    stage: Stage
    group: str = ""
    epoch: float = 0  # fractional during an epoch
    metrics: dict[str, float] = field(default_factory=dict)
    text: str = ""
    origin: str = ""  # of a warning; the driver shows one for each


class SchedulerUpdate(NamedTuple):
    events: list[StageEvent]
    group_capacity: int  # on the current nodes, plus those expected from an autoscaler
    wait_reason: str | None  # why requests are waiting for nodes


@dataclass(frozen=True)
class WorkerGroupConfig:
    """The arguments for starting a worker group. Unpickling it does not import torch."""

    allocation: ResourceAllocation
    resources: Resources
    autoscales: bool
    preflight: PreflightCheck
    scratch: str
    is_private: bool  # all workers are on the driver's machine, in a Ray instance that it started
    home: str | None  # the user's HOME, if Ray was started with another
    data_indexes: Any  # a Ray object reference to the driver's `DataIndexCache`

    user_source_hashes: dict[str, str]  # of the code that the driver planned with
    avsweep_version: str
    is_verbose: bool

    @property
    def wait_timeout_seconds(self) -> float:
        return 60 * self.resources.wait_minutes

    def open_store(self) -> StageStore:
        return StageStore(open_file_system(self.preflight.storage, self.wait_timeout_seconds))


def classify_exception(error: BaseException, has_peers: bool) -> Failure:
    """Return the `Failure` for `error`. `has_peers` is true in a group of several workers."""
    summary = traceback.format_exception_only(error)[0].splitlines()[0]
    details, text = "".join(traceback.format_exception(error)), str(error).lower()
    if isinstance(error, StorageError):
        return Failure("storage", redact_secrets(str(error)))
    if isinstance(error, MemoryError) or any(
        pattern in text for pattern in _OUT_OF_MEMORY_PATTERNS
    ):
        return Failure("device", redact_secrets(f"out of memory; {_MEMORY_HINT}\n\n{details}"))
    if has_peers and any(pattern in text for pattern in _COLLECTIVE_ERROR_PATTERNS):
        return make_worker_lost_failure(details)
    cause = "device" if any(pattern in text for pattern in _DEVICE_ERROR_PATTERNS) else "code"
    return Failure(cause, redact_secrets(f"{summary}\n\n{details}"))


def make_worker_lost_failure(details: str) -> Failure:
    if "running low on memory" in details:  # the message of Ray's memory monitor
        summary = f"its node ran out of memory; lower resources.parallel, or {_MEMORY_HINT}"
    else:
        summary = "a worker or its node died (if for lack of memory, lower train.micro_batch)"
    return Failure("worker_lost", redact_secrets(f"{summary}\n\n{details}"))
