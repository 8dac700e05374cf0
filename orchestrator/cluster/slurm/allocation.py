"""Starts Ray across the Slurm allocation that this process is in."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path

from ....search_spaces.errors import BadInput
from ...errors import Halted
from ..code_upload import copy_code
from ..local import (
    AUTH_ENVIRONMENT,
    RAY_ENVIRONMENT,
    create_scratch_directory,
    set_environment,
    start_head_node,
)
from ..resources import Cluster, NodeResources
from . import node

_POLL_SECONDS = 0.2
_START_TIMEOUT_SECONDS = 600  # imports from a shared file system can take minutes
_STOP_TIMEOUT_SECONDS = 20
# `srun` reads these as options, which would restrict the step to a part of each node.
_TASK_LAYOUT_PREFIXES = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_CPU_BIND", "SLURM_CPUS_PER_", "SRUN_CPUS_PER_"),
    *("SLURM_TRES_PER_TASK", "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_DISTRIBUTION"),
)


@contextmanager
def start_allocation_cluster(user_modules: Iterable[str]) -> Iterator[tuple[Cluster, Path]]:
    """Yield the allocation's nodes and a local scratch directory.

    The head runs here and has no cores, so this process may be on a login node, as with `salloc`.
    """
    environment = RAY_ENVIRONMENT | AUTH_ENVIRONMENT | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    if not (shutil.which("srun") and "SLURM_JOB_NUM_NODES" in os.environ):
        raise BadInput(
            "SLURM_JOB_ID is set, so --address slurm uses that allocation, which requires srun on "
            "PATH and SLURM_JOB_NUM_NODES; omit --address to use this node alone"
        )
    node_count = int(os.environ["SLURM_JOB_NUM_NODES"])
    with create_scratch_directory() as scratch, set_environment(environment), ExitStack() as stack:
        import ray

        code = [str(path) for path in copy_code(scratch / "code", user_modules)]
        # Ray puts the current directory first on the workers' path, where it would hide the copy.
        with chdir(scratch / "code"):
            stack.enter_context(start_head_node(scratch, 0, 0, runtime_env={"py_modules": code}))
        step = stack.enter_context(_start_nodes(ray.get_runtime_context().gcs_address, node_count))
        yield Cluster(_wait_for_nodes(step, node_count), is_fixed=True), scratch


@contextmanager
def _start_nodes(head_address: str, node_count: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run a job step with one Ray node on each node. It also ends if this process is killed.

    The token is passed in the environment, which other users cannot read.
    """
    layout = f"--nodes={node_count}", f"--ntasks={node_count}", "--ntasks-per-node=1"
    sharing = "--overlap", "--whole", "--cpu-bind=none", "--kill-on-bad-exit=0"
    streams = "--export=ALL", "--input=all", "--quiet", "--mpi=none"
    task = sys.executable, "-P", "-m", node.__name__, head_address
    step = subprocess.Popen(
        ["srun", *layout, *sharing, *streams, *task],
        env={n: v for n, v in os.environ.items() if not n.startswith(_TASK_LAYOUT_PREFIXES)},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C must not reach it before the workers have saved
    )
    try:
        yield step
    finally:
        with suppress(subprocess.TimeoutExpired):
            step.communicate(timeout=_STOP_TIMEOUT_SECONDS)
        step.terminate()


def _wait_for_nodes(step: subprocess.Popen[bytes], node_count: int) -> list[NodeResources]:
    import ray

    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while True:
        nodes = [NodeResources.from_ray_node(n) for n in ray.nodes() if n["Alive"]]
        nodes = [node for node in nodes if node.cpus]
        if len(nodes) == node_count:
            return nodes
        if step.poll() is not None or time.monotonic() > deadline:
            raise Halted(f"Ray started on {len(nodes)} of {node_count} nodes; see the log above")
        time.sleep(_POLL_SECONDS)
