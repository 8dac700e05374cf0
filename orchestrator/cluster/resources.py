"""Node resources, and their allocation to worker groups."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...search_spaces.errors import BadInput
from ...search_spaces.formatting import format_count
from ...search_spaces.study import Resources

# Ray's helper processes for one group, and a worker with its data.
_BYTES_PER_GROUP = 4 * 2**30
_MAX_CPU_GROUPS = 8  # per node
_MAX_CPUS_PER_GPU = 8
_CPUS_PER_FUTURE_GPU = 3  # fits the smallest cloud machines, with one core for Ray
_WORKERS_PER_SHARED_GPU = 8, 4, 2  # the largest that fits
_MIN_CPUS_PER_SHARING_WORKER = 2
_GPU_BYTES_PER_SHARING_WORKER = 3 * 2**30


@dataclass(frozen=True)
class NodeResources:
    cpus: int
    gpus: int
    memory_bytes: int
    gpu_memory_bytes: int = 16 * 2**30  # per GPU. Ray does not report it; few servers have less.

    @classmethod
    def from_local_machine(cls) -> NodeResources:
        import joblib
        import torch

        gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
        gpu_memory_bytes = min((gpu.total_memory for gpu in gpus), default=0)
        return cls(joblib.cpu_count(), len(gpus), read_memory_limit(), gpu_memory_bytes)

    @classmethod
    def from_ray_node(cls, node: dict[str, Any]) -> NodeResources:
        return cls(*(int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU", "memory")))

    def count_slots(self, cpus: int, gpus: float) -> int:
        """Return how many workers with `cpus` and `gpus` fit on this node."""
        return int(min(self.cpus // cpus, self.gpus * int(1 / gpus) if gpus else math.inf))


@dataclass(frozen=True)
class Cluster:
    nodes: list[NodeResources]
    is_fixed: bool = True  # started for this run, so no node will join
    autoscales: bool = False

    @classmethod
    def from_local_machine(cls) -> Cluster:
        return cls([NodeResources.from_local_machine()])

    def count_slots(self, cpus: int, gpus: float) -> int:
        return sum(node.count_slots(cpus, gpus) for node in self.nodes)


@dataclass(frozen=True)
class ResourceAllocation:
    """The number and the size of the worker groups. A group runs one stage at a time."""

    groups: int  # on the initial nodes
    workers: int  # per group
    cpus_per_worker: int
    gpus_per_worker: float
    max_groups: int = field(default=1, compare=False)  # if nodes join

    def count_groups(self, nodes: Iterable[NodeResources]) -> int:
        slots = sum(node.count_slots(self.cpus_per_worker, self.gpus_per_worker) for node in nodes)
        return slots // self.workers

    @property
    def group_description(self) -> str:
        per_worker = format_count(self.cpus_per_worker, "core")
        if self.gpus_per_worker:
            per_worker = f"{format_count(self.gpus_per_worker, 'GPU')} and {per_worker}"
        return f"{format_count(self.workers, 'worker')} with {per_worker}"

    def __str__(self) -> str:
        suffix = ", more if nodes join" if self.max_groups > self.groups else ""
        return f"{self.groups} at a time{suffix}, each on {self.group_description}"


def read_memory_limit() -> int:
    """Return the bytes of memory that this process may use."""
    import psutil

    return min([psutil.virtual_memory().total, *read_cgroup_memory_limits()])


def read_cgroup_memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors (Docker, Slurm)."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        for directory in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # "max" means unlimited
                yield int((root / f"sys/fs/cgroup/{mount}{directory}" / name).read_text())


def describe_nodes(nodes: list[NodeResources]) -> str:
    cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    suffix = f" on {len(nodes)} nodes" if len(nodes) > 1 else ""
    return f"{format_count(cpus, 'core')} and {format_count(gpus, 'GPU')}{suffix}"


def apply_gpu_sharing(resources: Resources, cluster: Cluster, training_count: int) -> Resources:
    """Return the resources for small models: one worker each, and several workers on each GPU.

    They are unchanged if the study sets `workers`, `gpus_per_worker` or `parallel`.
    """
    nodes = [node for node in cluster.nodes if node.gpus]
    if not nodes or {resources.workers, resources.gpus_per_worker, resources.parallel} != {None}:
        return resources
    cpus = resources.cpus_per_worker or _MIN_CPUS_PER_SHARING_WORKER
    limit = min(min(n.cpus // cpus, n.memory_bytes // _BYTES_PER_GROUP) // n.gpus for n in nodes)
    limit = min(limit, *(node.gpu_memory_bytes // _GPU_BYTES_PER_SHARING_WORKER for node in nodes))
    limit = min(limit, math.ceil(training_count / sum(node.gpus for node in nodes)))
    worker_count = next((count for count in _WORKERS_PER_SHARED_GPU if count <= limit), 1)
    return resources.model_copy(update={"workers": 1, "gpus_per_worker": 1 / worker_count})


def allocate_resources(
    requested: Resources, cluster: Cluster, batch_sizes: Collection[int], training_count: int
) -> ResourceAllocation:
    """Divide `cluster` into worker groups that satisfy `requested`, or raise BadInput.

    `training_count` covers the whole study, so that a resumed run keeps its thread count and
    therefore its rounding.
    """
    gpus, min_cpus = requested.gpus_per_worker, requested.cpus_per_worker or 1
    if gpus is None:
        gpus = int(any(node.gpus for node in cluster.nodes))
    slots = cluster.count_slots(min_cpus, gpus)

    workers = requested.workers or 1
    if requested.workers is None and gpus == 1:
        # A paper's batch rarely fits on one GPU, so a training uses all GPUs of a node.
        max_node_slots = max(node.count_slots(min_cpus, gpus) for node in cluster.nodes)
        limit, batch_size_gcd = (
            min(max_node_slots, slots // (requested.parallel or 1)),
            math.gcd(*batch_sizes),
        )
        workers = max((n for n in range(1, limit + 1) if batch_size_gcd % n == 0), default=1)

    needed = workers * ((requested.parallel or 1) if cluster.is_fixed else 1)
    may_wait = cluster.autoscales or "wait_minutes" in requested.model_fields_set
    if needed > slots and (cluster.is_fixed or not may_wait):
        description = ResourceAllocation(1, needed, min_cpus, gpus).group_description
        location = "machine" if cluster.is_fixed and len(cluster.nodes) == 1 else "cluster"
        hint = "" if cluster.is_fixed else "; set resources.wait_minutes to wait for more nodes"
        raise BadInput(
            f"resources: {description} each cannot run on this {location}, "
            f"which has {describe_nodes(cluster.nodes)}{hint}"
        )
    if 0 < gpus < 1 and workers > 1:
        raise BadInput(
            f"resources.gpus_per_worker={gpus:g} requires resources.workers=1, got {workers}: "
            "workers of one training cannot share a GPU"
        )
    if indivisible := sorted(size for size in batch_sizes if size % workers):
        raise BadInput(
            f"train.batch_size={indivisible[0]} must be divisible by resources.workers={workers}"
        )

    max_groups = min(requested.parallel or training_count, training_count)
    groups = min(max_groups, slots // workers)
    if requested.parallel is None and not gpus:
        usable = [node for node in cluster.nodes if node.cpus]
        capacity = sum(
            min(_MAX_CPU_GROUPS, n.memory_bytes // _BYTES_PER_GROUP) or 1 for n in usable
        )
        groups = min(groups, capacity)
    groups = max(1, groups)
    cpu_counts = range(1, (_MAX_CPUS_PER_GPU if gpus else max(n.cpus for n in cluster.nodes)) + 1)
    cpu_share = max(
        (n for n in cpu_counts if cluster.count_slots(n, gpus) >= groups * workers), default=0
    )
    cpus = requested.cpus_per_worker or cpu_share or (_CPUS_PER_FUTURE_GPU if gpus else 1)
    return ResourceAllocation(
        groups, workers, cpus, gpus, groups if cluster.is_fixed else max_groups
    )
