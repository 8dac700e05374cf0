"""Submits a study as a Slurm job, and follows the job from a login node."""

import shlex
import shutil
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rich.text import Text

from ...search_spaces import yaml_io
from ...search_spaces.errors import BadInput
from ...search_spaces.study import Study
from ...trainables.common.logs import logger
from ..cluster.code_upload import copy_code
from ..cluster.slurm.commands import SlurmError, query_job, submit_job
from ..cluster.slurm.job_files import SlurmJobFiles, Submission
from ..cluster.slurm.request import get_requested_cluster, list_sbatch_options
from ..constants import EXIT_BAD_INPUT, SLURM_ADDRESS
from ..errors import Halted
from ..stages.source_hashing import hash_user_sources, list_user_modules
from ..storage.hashing import hash_json
from ..storage.work_directory import WorkDirectory
from . import slurm_supervisor
from .job_submission import JOB_INCOMPLETE, JOB_REJECTED, list_run_arguments
from .result import StudyResult

_LOG_POLL_SECONDS = 0.2
# The interval between queries doubles while the state is unchanged, to spare the controller.
_MIN_QUERY_SECONDS, _MAX_QUERY_SECONDS = 1, 10


def submit_to_slurm(
    study: Study,
    document: dict[str, Any],
    work_directory: WorkDirectory,
    on_code_change: str | None,
    is_verbose: bool,
) -> StudyResult:
    """Submit `study`, or attach to its active job, and wait until the job ends."""
    files = SlurmJobFiles(work_directory.get_study_directory(study.name))
    if (job := files.query_active_job()) and (submission := files.read_submission()):
        if submission.settings_hash != hash_json(document):
            raise BadInput(
                f"{study.name} is already submitted with other settings; stop it with "
                f"`scancel {job.id}`"
            )
        return _follow_job(study.name, work_directory, files, job.id)
    if urlsplit(study.tracking or "").password:
        raise BadInput(
            "the job's study file is stored, so `tracking` must not contain a password; set "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
        )

    from ..execution.resource_planning import plan_resources
    from .study_runner import StudyRunner, has_pending_work, open_study_plan

    # Planning here rejects an invalid study before it waits in the queue.
    with open_study_plan(study, work_directory, on_code_change) as plan:
        if not has_pending_work(plan):
            return StudyRunner(plan, None, is_verbose).run()
        if not study.resources.slurm.options:  # which may add cores or GPUs
            plan_resources(plan, get_requested_cluster(study.resources))
        arguments = list_run_arguments(
            str(files.study_file), SLURM_ADDRESS, on_code_change, is_verbose
        )
        arguments.append(f"--dir={work_directory.root}")
        job_id = _submit_job(study, document, files, arguments)
        plan.builder.study_store.write_local_state("storage", {"address": study.storage})
    return _follow_job(study.name, work_directory, files, job_id)


def _submit_job(
    study: Study, document: dict[str, Any], files: SlurmJobFiles, arguments: list[str]
) -> str:
    """Submit a job that runs copies of the study and its code, so later edits do not reach it."""
    shutil.rmtree(files.code_directory, ignore_errors=True)
    copy_code(files.code_directory, hash_user_sources(list_user_modules(study)))
    files.study_file.write_text(yaml_io.dump_yaml(document), "utf-8")
    supervisor = sys.executable, "-P", "-m", slurm_supervisor.__name__
    limits = str(files.directory.parent), str(study.resources.retries)
    script = (
        "#!/bin/sh\n"
        f"cd {shlex.quote(str(Path.cwd()))} || exit\n"
        f"export PYTHONPATH={shlex.quote(str(files.code_directory))}${{PYTHONPATH:+:$PYTHONPATH}}\n"
        f"exec {shlex.join([*supervisor, *limits, *arguments])}\n"
    )
    # The log's path is relative, since Slurm expands % and \ in it.
    log_options = "--output=%j.log", "--error=%j.log", "--open-mode=append"
    options = [*list_sbatch_options(study.resources), f"--job-name={files.job_name}", *log_options]
    job_id = submit_job(script, options, files.directory)
    files.write_submission(Submission(job_id, hash_json(document)))
    return job_id


def _follow_job(
    name: str, work_directory: WorkDirectory, files: SlurmJobFiles, job_id: str
) -> StudyResult:
    logger.info(
        f"{name} runs as Slurm job {job_id}. Ctrl-C leaves it running; `scancel {job_id}` stops it."
    )
    last_state = _print_log_until_end(files, job_id)
    progress = files.read_progress()
    if progress.exit_code == EXIT_BAD_INPUT:
        raise BadInput(JOB_REJECTED)
    tables, has_report, _ = progress.tables.rpartition("\nReport: ")
    if not has_report:
        raise Halted(progress.shortfall or f"{last_state} before the end of the study")
    shortfall = JOB_INCOMPLETE if progress.exit_code else None
    report = work_directory.get_report_directory(name)
    return StudyResult(name, report, Text(tables.rstrip()), shortfall)


def _print_log_until_end(files: SlurmJobFiles, job_id: str) -> str:
    """Copy the job's log to standard error until the job ends, and return its last state."""
    log_path, offset = files.get_log_path(job_id), 0
    state, interval, query_at, has_ended = "", _MIN_QUERY_SECONDS, 0.0, False
    while True:
        if time.monotonic() >= query_at:
            previous_state = state
            try:
                job = query_job(files.job_name, job_id)
                has_ended = job is None or job.has_ended
                state = str(job or f"Slurm job {job_id} has ended")
            except SlurmError as error:
                state = f"Waiting for Slurm's controller: {error}"
            if state != previous_state and not has_ended:
                logger.info(f"{state}.")
            interval = (
                min(2 * interval, _MAX_QUERY_SECONDS)
                if state == previous_state
                else _MIN_QUERY_SECONDS
            )
            query_at = time.monotonic() + interval
        files.refresh_cache()
        if files.read_progress().exit_code is not None:
            state, has_ended = f"Slurm job {job_id} has ended", True
        if log_path.exists():
            with log_path.open(encoding="utf-8", errors="replace") as log:
                log.seek(offset)
                print(log.read(), end="", file=sys.stderr, flush=True)
                offset = log.tell()
        if has_ended:
            return state
        time.sleep(_LOG_POLL_SECONDS)
