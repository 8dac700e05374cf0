"""The main process of a submitted Slurm job: runs the study, and requeues the job if it must stop.

It is separate from the driver, so that it stays responsive while the driver saves or hangs.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from ...trainables.common.logs import logger
from ..cluster.slurm.commands import (
    JobState,
    SlurmError,
    get_current_job_id,
    query_job,
    requeue_job,
)
from ..cluster.slurm.job_files import JobProgress, SlurmJobFiles
from ..constants import EXIT_FAILURE
from ..storage.study_store import StudyStore

_MAX_SAVE_SECONDS = 180
_SAVE_FRACTION = 0.2  # of a short time limit
_QUERY_INTERVAL_SECONDS = 60  # a time limit can change, and a preemption shortens it
_POLL_SECONDS = 0.1
_SUBMISSION_TIMEOUT_SECONDS = 90
_TABLE_WIDTH = "120"


class JobSupervisor:
    def __init__(self, study_directory: Path, max_stalled_count: int) -> None:
        self._files, self._study_store = SlurmJobFiles(study_directory), StudyStore(study_directory)
        self._job_id, self._max_stalled_count = get_current_job_id() or "", max_stalled_count
        self._progress = JobProgress(self._files.read_progress().stalled_count)
        self._initial_mark = self._read_progress_mark()
        self._is_terminated = False

    def run(self, arguments: list[str]) -> int:
        """Run avsweep with `arguments`, and return the job's exit status."""
        if not self._wait_for_submission():
            logger.error(f"Slurm job {self._job_id} is not the study's latest job.")
            return EXIT_FAILURE
        self._files.write_progress(self._progress)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
            command = [sys.executable, "-P", "-m", "avsweep.orchestrator", *arguments]
            driver = subprocess.Popen(
                command, stdout=output, env=os.environ | {"COLUMNS": _TABLE_WIDTH}
            )
            if self._wait_for_stop_cause(driver):
                self._stop_driver(driver)
                if driver.wait():
                    return EXIT_FAILURE
            if driver.returncode < 0:
                logger.error(f"The driver was killed by signal {-driver.returncode}.")
            output.seek(0)
            self._progress.tables = output.read()
        self._progress.exit_code = driver.returncode
        self._files.write_progress(self._progress)
        return driver.returncode

    def _wait_for_submission(self) -> bool:
        """Wait until the submitting process has recorded this job and unlocked the study."""
        deadline = time.monotonic() + _SUBMISSION_TIMEOUT_SECONDS
        while not self._files.is_current_job() or self._study_store.is_running():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _on_sigterm(self, *_: object) -> None:
        self._is_terminated = True

    def _wait_for_stop_cause(self, driver: subprocess.Popen[bytes]) -> bool:
        """Return True when the job must stop, or False if `driver` exits before that."""
        save_seconds, query_at = None, time.monotonic()
        while driver.poll() is None and not self._is_terminated:
            if time.monotonic() >= query_at:
                interval: float = _QUERY_INTERVAL_SECONDS
                if (job := self._query_job()) and job.seconds_left is not None:
                    save_seconds = save_seconds or min(
                        _MAX_SAVE_SECONDS, _SAVE_FRACTION * job.seconds_left
                    )
                    if job.seconds_left <= save_seconds + 1:
                        logger.info("The job's time limit is near; saving.")
                        return True
                    interval = min(interval, job.seconds_left - save_seconds)
                query_at = time.monotonic() + interval
            time.sleep(_POLL_SECONDS)
        return self._is_terminated

    def _stop_driver(self, driver: subprocess.Popen[bytes]) -> None:
        """Make `driver` save, and requeue the job unless it was cancelled or the study ended."""
        driver.terminate()
        while driver.poll() is None and not self._is_terminated:
            time.sleep(_POLL_SECONDS)
        if driver.poll() == 0:
            return
        # After SIGTERM, SIGKILL follows within seconds, so the requeue cannot wait for the driver.
        if not self._is_terminated or self._should_requeue_after_sigterm():
            self._requeue_job()

    def _should_requeue_after_sigterm(self) -> bool:
        """Return False after `scancel`, and if Slurm has already requeued the job."""
        job = self._query_job()
        if job is None or job.restart_count > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
            return False
        return job.is_running or job.is_preempted or job.reason == "TimeLimit"

    def _requeue_job(self) -> None:
        progress = self._progress
        has_progressed = self._read_progress_mark() not in (None, self._initial_mark)
        progress.stalled_count = 0 if has_progressed else progress.stalled_count + 1
        if progress.stalled_count > self._max_stalled_count:
            progress.shortfall = (
                f"the job made no progress in {progress.stalled_count} consecutive runs; raise "
                "resources.slurm.time or resources.retries"
            )
        else:
            self._files.write_progress(progress)
            logger.info(f"Requeueing Slurm job {self._job_id}.")
            try:
                return requeue_job(self._job_id)
            except SlurmError as error:
                progress.shortfall = f"Slurm did not requeue the job: {error}"
        progress.exit_code = EXIT_FAILURE
        self._files.write_progress(progress)

    def _query_job(self) -> JobState | None:
        with suppress(SlurmError):  # the controller may be restarting
            return query_job(self._files.job_name, self._job_id)

    def _read_progress_mark(self) -> float | None:
        return self._study_store.read_local_state("status", ignore_damage=True).get("progressed_at")


if __name__ == "__main__":
    directory, max_stalled_count, *driver_arguments = sys.argv[1:]
    sys.exit(JobSupervisor(Path(directory), int(max_stalled_count)).run(driver_arguments))
