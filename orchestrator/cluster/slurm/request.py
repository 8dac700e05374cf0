"""Derives the size of an allocation, and the options of `sbatch`, from a study's resources."""

import math

from ....search_spaces.study import Resources
from ..resources import Cluster, NodeResources

_DEFAULT_CPUS_PER_GPU = 4  # Slurm's default of one core a node would starve the data loaders
_BYTES_PER_UNIT = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_UNKNOWN_MEMORY_BYTES = 2**40


def get_requested_cluster(resources: Resources) -> Cluster:
    """Return the nodes of `resources.slurm`. Sizes that it omits fit the study's workers."""
    slurm = resources.slurm
    workers_per_node = math.ceil((resources.workers or 1) * (resources.parallel or 1) / slurm.nodes)
    gpus = slurm.gpus_per_node
    if gpus is None:
        share = resources.gpus_per_worker
        gpus = math.ceil(workers_per_node / int(1 / share)) if share else 0
    cpus = slurm.cpus_per_node or max(
        workers_per_node * (resources.cpus_per_worker or 1),
        gpus * (resources.cpus_per_worker or _DEFAULT_CPUS_PER_GPU),
    )
    memory_bytes = _UNKNOWN_MEMORY_BYTES
    if slurm.memory and slurm.memory != "0":
        memory_bytes = int(slurm.memory[:-1]) * _BYTES_PER_UNIT[slurm.memory[-1]]
    return Cluster([NodeResources(cpus, gpus, memory_bytes)] * slurm.nodes, is_fixed=True)


def list_sbatch_options(resources: Resources) -> list[str]:
    """Return the options in the order of precedence: `sbatch` uses the last of each name."""
    slurm, node = resources.slurm, get_requested_cluster(resources).nodes[0]
    values = {
        "nodes": slurm.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": node.cpus,
        "gres": f"gpu:{node.gpus}" if node.gpus else None,
        "mem": slurm.memory,
        "time": slurm.time,
        "partition": slurm.partition,
        "account": slurm.account,
        "export": "ALL",
    }
    options = [f"--{name}={value}" for name, value in values.items() if value is not None]
    return [*options, "--requeue", *slurm.options]
