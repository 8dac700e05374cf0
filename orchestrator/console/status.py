"""Reads and renders a study's status, for the live display and `avsweep status`."""

import math
import time
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ...search_spaces.formatting import format_duration, format_metrics
from ..cluster.slurm.job_files import SlurmJobFiles
from ..storage.lease import read_published_status
from ..storage.study_store import StudyStore
from ..storage.uris import open_file_system
from ..storage.work_directory import WorkDirectory

_MIN_REPORTED_IDLE_SECONDS = 10


def read_status(work_directory: WorkDirectory, name: str) -> dict[str, Any]:
    study_store = StudyStore(work_directory.get_study_directory(name))
    job_files = SlurmJobFiles(study_store.directory)
    if submission := job_files.read_submission():
        return _read_slurm_status(study_store, job_files, submission.job_id)
    if "job" in (storage := study_store.read_local_state("storage")):
        status = read_published_status(open_file_system(storage["address"]), name)
        if status is None or "state" not in status:
            return _create_initial_status(name, "submitted")
        return _mark_interruption(status, status["running"])
    return _mark_interruption(study_store.read_local_state("status"), study_store.is_running())


def _read_slurm_status(
    study_store: StudyStore, job_files: SlurmJobFiles, job_id: str
) -> dict[str, Any]:
    """Ask Slurm whether the study runs, since a lock may be invisible from another node."""
    status = study_store.read_local_state("status") or _create_initial_status(
        study_store.directory.name, "interrupted"
    )
    if job := job_files.query_active_job():
        if not (job.is_running and status["state"] == "running"):
            status |= {"active": [], "failures": [], "seconds": None, "waiting": None}
            status |= {"state": "running" if job.is_running else "pending", "workers_started": True}
        return status | {"job": str(job)}
    progress = job_files.read_progress()
    if progress.exit_code != 0:
        status["job"] = (
            f"Slurm job {job_id} has ended: {progress.shortfall or 'see its log'}, "
            f"{job_files.get_log_path(job_id)}"
        )
    return _mark_interruption(status, is_running=False)


def _create_initial_status(name: str, state: str) -> dict[str, Any]:
    empty_lists = {key: [] for key in ("searches", "active", "failures")}
    return {"name": name, "state": state, "trainings": 0, **empty_lists}


def _mark_interruption(status: dict[str, Any], is_running: bool) -> dict[str, Any]:
    if status["state"] == "running" and not is_running:
        return status | {"state": "interrupted", "active": []}
    return status


def render_status(status: dict[str, Any]) -> RenderableType:
    heading = Text.assemble((status["name"], "bold"), f": {status['state']}")
    if status["state"] == "running" and status["seconds"] is not None:
        heading.append(f" for {format_duration(status['seconds'])}")
        if status["seconds_left"] is not None:
            heading.append(f", about {format_duration(status['seconds_left'])} left")
    parts: list[RenderableType] = [heading]
    if "job" in status:
        parts.append(Text(f"  {status['job']}"))

    for search in status["searches"]:
        states = ", ".join(f"{count} {state}" for state, count in search["states"].items())
        if status["state"] != "running":
            states = states.replace("running", "interrupted")
        total = f"{'at most ' if search.get('has_budget') else ''}{search['trials']} trials"
        parts.append(Text(f"  {search['name']}: of {total}, {states or 'none yet'}"))
        if search["best"]:
            parts.append(Text(f"  best so far: {search['best']}"))
    if status["trainings"]:
        parts.append(
            Text(f"  tables: {status['trainings_done']} of {status['trainings']} trainings")
        )

    stalls: list[Text] = []
    for job in status["active"]:
        cells: list[RenderableType] = [Text(job["title"])]
        if job["epochs"]:
            cells.append(ProgressBar(job["epochs"], job["epoch"], width=16))
            cells.append(f"epoch {min(int(job['epoch']) + 1, job['epochs'])}/{job['epochs']}")
        if job["si_snri"] is not None:
            cells.append(f"SI-SNRi {job['si_snri']:.2f} dB")
        parts.append(row := Table.grid(padding=(0, 0, 0, 2), pad_edge=True))
        row.add_row(*cells)
        if metrics := job.get("step_metrics"):
            parts.append(Padding.indent(Text(format_metrics(metrics), style="dim"), 4))
        if (
            idle_seconds := time.time() - job.get("updated_at", math.inf)
        ) >= _MIN_REPORTED_IDLE_SECONDS:
            stalls.append(
                Text(
                    f"  {job['title']}: last step {format_duration(idle_seconds)} ago",
                    style="yellow",
                )
            )
    if status["state"] == "running" and status.get("waiting"):
        parts.append(Text(f"  {status['waiting']}", style="yellow"))
    elif status["state"] == "running" and not status["workers_started"]:
        parts.append(Text("  starting the workers", style="dim"))
    failures = [Text(f"  {failure}", style="red") for failure in status["failures"]]
    return Group(*parts, *stalls, *failures)
