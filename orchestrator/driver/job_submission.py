"""Runs a study as a Ray job, which continues after the submitting machine disconnects."""

import asyncio
import os
import shlex
import sys
import tempfile
import threading
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...search_spaces import yaml_io
from ...search_spaces.errors import BadInput
from ...search_spaces.study import Study
from ...trainables.common.logs import logger
from ..cluster.code_upload import copy_code
from ..constants import EXIT_BAD_INPUT
from ..errors import Halted
from ..stages.source_hashing import hash_user_sources, list_user_modules
from ..storage.filesystem import S3_SCHEME, LocalFileSystem
from ..storage.hashing import hash_json
from ..storage.lease import read_published_status
from ..storage.report_files import fetch_report
from ..storage.study_store import StudyStore
from ..storage.uris import open_file_system
from ..storage.work_directory import WorkDirectory, write_format_version
from .result import StudyResult

JOB_REJECTED = "the job rejected the study; see the log above"
JOB_INCOMPLETE = "The job ended with incomplete work; see the log above."
_STUDY_FILE = "study.yaml"


@dataclass(frozen=True)
class Submission:
    """A submitted job. The field names are stored in `storage.json`."""

    cluster: str
    id: str
    folder: str  # the work directory on the head node


def is_jobs_address(address: str | None) -> bool:
    return address is not None and address.startswith(("http://", "https://"))


def list_run_arguments(
    study_file: str, address: str, on_code_change: str | None, is_verbose: bool
) -> list[str]:
    """Return the arguments of the `avsweep run` in a job, except `--dir`."""
    return [
        *("run", study_file, f"--address={address}"),
        *([f"--on-code-change={on_code_change}"] * bool(on_code_change)),
        *(["--verbose"] * is_verbose),
    ]


def submit_study(
    study: Study,
    document: dict[str, Any],
    work_directory: WorkDirectory,
    on_code_change: str | None,
    address: str,
    is_verbose: bool,
) -> StudyResult:
    """Submit `study`, or attach to its running job, and wait until the job ends."""
    storage, tracking = study.storage or "", study.tracking or os.environ.get("MLFLOW_TRACKING_URI")
    if not storage.startswith(S3_SCHEME):
        raise BadInput(
            "a Ray job requires `storage: s3://...`, through which it returns its results"
        )
    if any(urlsplit(url or "").password for url in (tracking, address)):
        raise BadInput(
            "Ray's dashboard shows a job's URIs, so they must not contain a password; set "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD on the head node"
        )
    write_format_version(LocalFileSystem(work_directory.root))
    write_format_version(files := open_file_system(storage))
    study_store, client = (
        StudyStore(work_directory.get_study_directory(study.name)),
        _connect_to_jobs_server(address),
    )
    directory = f"~/avsweep-runs/{hash_json(files.get_uri())[:8]}"
    job_key = {"study": study.name, "storage": files.get_uri()}
    document = document | {"tracking": tracking}

    for job in client.list_jobs():
        if job_key.items() <= (job.metadata or {}).items() and not job.status.is_terminal():
            if job.metadata["settings"] != hash_json(document):
                raise BadInput(
                    f"{study.name} is already running with other settings; stop it with `ray job "
                    f"stop {job.submission_id} --address {address}`"
                )
            submission = Submission(address, job.submission_id, directory)
            break
    else:
        arguments = list_run_arguments(_STUDY_FILE, "auto", on_code_change, is_verbose)
        metadata = job_key | {"settings": hash_json(document)}
        job_id = _submit_job(
            client, arguments, directory, metadata, list_user_modules(study), document
        )
        submission = Submission(address, job_id, directory)
    study_store.write_local_state("storage", {"address": storage, "job": asdict(submission)})
    study_store.write_local_state("tracking", {"address": tracking, "is_local": False})
    logger.info(
        f"{study.name} runs as the job {submission.id}. Ctrl-C leaves it running; `ray job stop "
        f"{submission.id} --address {address}` stops it."
    )

    exit_code = _wait_for_job(client, submission.id)
    if exit_code == EXIT_BAD_INPUT:
        raise BadInput(JOB_REJECTED)
    state = (read_published_status(files, study.name) or {}).get("state")
    if exit_code not in (0, 1) or state not in ("complete", "failed"):
        raise Halted("the job exited before the study ended")
    tables = fetch_report(files, study.name, str(work_directory.get_report_directory(study.name)))
    shortfall = JOB_INCOMPLETE if exit_code else None
    return StudyResult(
        study.name, work_directory.get_report_directory(study.name), tables, shortfall
    )


def refresh_job_report(submission: Submission, name: str) -> None:
    """Submit a job that writes the current report of the study `name` to storage."""
    client = _connect_to_jobs_server(submission.cluster)
    job = _submit_job(client, ["report", "--", name], submission.folder, {}, [], {})
    if _wait_for_job(client, job):
        raise BadInput("the report job failed; see the log above")


def _connect_to_jobs_server(address: str) -> Any:
    from ray.job_submission import JobSubmissionClient

    try:
        return JobSubmissionClient(address)
    except Exception as error:
        raise BadInput(f"cannot connect to a Ray Jobs server at {address}: {error}") from None


def _submit_job(
    client: Any,
    arguments: list[str],
    directory: str,
    metadata: dict[str, str],
    modules: list[str],
    document: dict[str, Any],
) -> str:
    """Submit an avsweep command and return the job's id. No credentials are sent."""
    subcommand, *rest = arguments
    command = shlex.join(
        ["python", "-m", "avsweep.orchestrator", subcommand, f"--dir={directory}", *rest]
    )
    variables = {"RAY_JOB_STOP_WAIT_TIME_S": "90"}  # time to save checkpoints
    # Use this virtual environment on nodes that have it, even if Ray was started outside it.
    if sys.prefix != sys.base_prefix:
        variables["PATH"] = f"{Path(sys.executable).parent}:${{PATH}}"
    with tempfile.TemporaryDirectory() as name:
        copy_code(Path(name), hash_user_sources(modules))
        Path(name, _STUDY_FILE).write_text(yaml_io.dump_yaml(document), "utf-8")
        return client.submit_job(
            entrypoint=f"exec {command} >/dev/null",  # the tables are returned through storage
            runtime_env={"working_dir": name, "env_vars": variables},
            metadata=metadata,
        )


def _wait_for_job(client: Any, job: str) -> int | None:
    """Stream the log of `job` to standard error, and return its exit code."""

    async def print_log() -> None:
        async for lines in client.tail_job_logs(job):
            print(lines, end="", file=sys.stderr, flush=True)

    def run_loop() -> None:
        try:
            asyncio.run(print_log())
            finished.set_result(None)
        except Exception as error:
            finished.set_exception(error)

    # A notebook already runs an event loop in this thread. A daemon thread lets Ctrl-C exit.
    finished: Future[None] = Future()
    threading.Thread(target=run_loop, daemon=True).start()
    try:
        finished.result()
        job_info = client.get_job_info(job)
    except Exception as error:
        raise Halted(
            f"lost the connection to the job, which may still be running: {error}"
        ) from None
    if not job_info.status.is_terminal():
        raise Halted("lost the connection to the job, which is still running")
    return job_info.driver_exit_code
