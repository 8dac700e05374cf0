"""Kills the remaining processes of a private Ray instance, even if the driver is killed.

Ray's agents would otherwise spend a minute trying to report that their node has died. This module
also runs as a script, so it has no relative imports.
"""

import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_TAG_VARIABLE = "AVSWEEP_SWEEPER"
_EXEC_TIMEOUT_SECONDS = 2


@contextmanager
def reap_processes_on_exit() -> Iterator[dict[str, str]]:
    """Yield environment variables.

    Processes that have them are killed when the block or this process ends.
    """
    tag = secrets.token_hex()
    command = [sys.executable, "-P", __file__, tag]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
        try:
            # Without SPT_NOENV, setproctitle overwrites a process's environment.
            yield {_TAG_VARIABLE: tag, "SPT_NOENV": "1"}
        finally:
            process.communicate(b"\n")
            if process.returncode:  # the reaper itself was killed
                _kill_tagged_processes(tag)


def _kill_tagged_processes(tag: str) -> None:
    """Kill each process that has `tag`. Rescan after a match, for children that it just started."""
    created_at, deadline = psutil.Process().create_time(), time.monotonic() + _EXEC_TIMEOUT_SECONDS
    killed: set[psutil.Process] = set()
    should_rescan = True
    while should_rescan:
        should_rescan = False
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                environment = process.environ()
                if environment.get(_TAG_VARIABLE) == tag and process not in killed:
                    should_rescan = True
                    killed.add(process)
                    process.kill()
                elif (
                    not environment
                    and process.create_time() >= created_at
                    and process.memory_info().vms
                ):
                    # The environment is unreadable during exec, through which Ray starts each
                    # worker.
                    should_rescan |= time.monotonic() < deadline


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm and systemd signal every process
    sys.stdin.readline()  # blocks until the driver finishes or dies
    _kill_tagged_processes(sys.argv[1])
