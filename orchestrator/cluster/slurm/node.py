"""The task that `srun` starts on each node: a Ray node that lasts until standard input closes."""

import os
import select
import signal
import subprocess
import sys

from ..local import OBJECT_STORE_BYTES, create_scratch_directory
from ..process_reaper import reap_processes_on_exit
from ..resources import read_memory_limit

_POLL_SECONDS = 1
# With Ray's fixed default ports, two jobs on one node would collide. Port 0 selects a free one.
_PORT_OPTIONS = "min-worker-port", "max-worker-port", "dashboard-agent-listen-port"


def run_node(head_address: str) -> int:
    """Join the cluster at `head_address`, and return an exit status when the node ends."""
    # Slurm signals every task when a job ends. Ray's processes inherit the mask, and save first.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    values = {
        "address": head_address,
        "num-cpus": os.environ["SLURM_CPUS_ON_NODE"],
        "num-gpus": os.environ.get("SLURM_GPUS_ON_NODE", 0),
        "memory": _get_memory_bytes(),
        "object-store-memory": OBJECT_STORE_BYTES,
        "include-log-monitor": False,
    } | dict.fromkeys(_PORT_OPTIONS, 0)
    with create_scratch_directory() as scratch, reap_processes_on_exit() as reaper_environment:
        options = [f"--{name}={v}" for name, v in (values | {"temp-dir": scratch}).items()]
        with (log_path := scratch / "start.log").open("w") as log:
            node = subprocess.Popen(
                [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", *options],
                env=os.environ | reaper_environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        while node.poll() is None:
            if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
                return 0
        print(log_path.read_text(errors="replace"), file=sys.stderr)
        return 1


def _get_memory_bytes() -> int:
    limits = [read_memory_limit()]
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        limits.append(megabytes * 2**20)
    return min(limits)


if __name__ == "__main__":
    sys.exit(run_node(sys.argv[1]))
