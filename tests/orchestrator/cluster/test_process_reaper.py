"""Which processes the reaper kills."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import psutil

from avsweep.orchestrator.cluster.process_reaper import reap_processes_on_exit

# While exec frees its memory, a process shows no environment. Ray starts each worker through exec.
EXEC = """
import os, sys
ballast = b"x" * int(sys.argv[1])
print(flush=True)
input()
os.execvp("sleep", ["sleep", "60"])
"""


@contextmanager
def start_process(environment, ballast=0):
    command, pipe = [sys.executable, "-c", EXEC, str(ballast)], subprocess.PIPE
    with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, bufsize=0) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_reaper_kills_process_during_exec():
    with ExitStack() as stack:
        with reap_processes_on_exit() as mark:
            process = stack.enter_context(start_process(os.environ | mark, ballast=2**30))
            process.stdin.write(b"\n")
            time.sleep(0.002)
        assert process.wait(5) == -signal.SIGKILL


def test_driver_reaps_if_reaper_is_killed():
    before = set(psutil.Process().children())
    with ExitStack() as stack:
        with reap_processes_on_exit() as mark:
            (helper,) = set(psutil.Process().children()) - before
            helper.kill()
            process = stack.enter_context(start_process(os.environ | mark))
        assert process.wait(5) == -signal.SIGKILL


def test_reaper_ignores_other_runs_and_empty_environments():
    with ExitStack() as stack, reap_processes_on_exit() as other:
        with reap_processes_on_exit():
            spared = [stack.enter_context(start_process(own)) for own in (os.environ | other, {})]
        time.sleep(0.2)
        assert [process.poll() for process in spared] == [None, None]
