"""Calls Slurm's commands. Users' text is passed as arguments, never through a shell."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ....search_spaces.errors import BadInput

_TIMEOUT_SECONDS = 120
_FIELDS = "JobID:|,State:|,RestartCnt:|,TimeLeft:|,PreemptTime:|,StartTime:|,Reason:"
_ENDED_STATES = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
)


class SlurmError(BadInput):
    """A Slurm command is missing or has failed."""


@dataclass(frozen=True)
class JobState:
    id: str
    state: str
    restart_count: int
    seconds_left: int | None  # None if the job has no time limit
    is_preempted: bool
    start_time: str  # Slurm's estimate while the job is pending
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED_STATES

    @property
    def is_running(self) -> bool:
        return self.state == "RUNNING"

    def __str__(self) -> str:
        text = f"Slurm job {self.id} is {self.state.lower().replace('_', ' ')}"
        if self.reason != "None" and not self.is_running:
            text += f" ({self.reason})"
        if self.state == "PENDING" and self.start_time[0].isdigit():
            text += f", and is expected to start at {self.start_time.replace('T', ' ')}"
        return text


def get_current_job_id() -> str | None:
    """Return the id of the allocation that this process is in."""
    return os.environ.get("SLURM_JOB_ID")


def submit_job(script: str, options: list[str], directory: Path) -> str:
    """Submit `script` with `directory` as its working directory, and return the job's id."""
    output = _run_command("sbatch", *options, "--parsable", stdin=script, directory=directory)
    if not output.strip():
        raise SlurmError("sbatch submitted no job; check resources.slurm.options")
    return output.splitlines()[-1].partition(";")[0]


def query_job(name: str, job_id: str) -> JobState | None:
    """Return a job's state, or None once Slurm has purged it.

    Selecting by `name` excludes a later job with the same id, and never fails for an unknown one.
    """
    selection = "--all", "--states=all", f"--name={name}"
    for line in _run_command(
        "squeue", *selection, "--noheader", f"--Format={_FIELDS}"
    ).splitlines():
        if line.startswith(f"{job_id}|"):
            _, state, restarts, time_left, preempted_at, start_time, reason = line.split("|", 6)
            return JobState(
                job_id,
                state,
                int(restarts),
                _parse_duration(time_left),
                preempted_at[0].isdigit(),
                start_time,
                reason.strip(),
            )
    return None


def requeue_job(job_id: str) -> None:
    _run_command("scontrol", "requeue", job_id)


def _parse_duration(text: str) -> int | None:
    """Convert `[DAYS-][HOURS:]MINUTES:SECONDS` to seconds. INVALID means a negative duration."""
    if not text[0].isdigit():
        return 0 if text == "INVALID" else None
    parts = reversed(text.replace("-", ":").split(":"))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


def _run_command(*command: str, stdin: str = "", directory: Path | None = None) -> str:
    # Users set these to filter and format their own listings.
    ignored = "SQUEUE_", "SLURM_TIME_FORMAT"
    environment = {name: v for name, v in os.environ.items() if not name.startswith(ignored)}
    try:
        result = subprocess.run(
            command,
            input=stdin,
            cwd=directory,
            env=environment,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on PATH; use a Slurm login node") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not respond in {_TIMEOUT_SECONDS} s") from None
    if result.returncode:
        raise SlurmError(result.stderr.strip() or f"{command[0]} failed")
    return result.stdout
