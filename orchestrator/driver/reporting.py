"""The `report` command, for a finished or running study, local or submitted as a job."""

from rich.console import RenderableType
from rich.text import Text

from ...search_spaces.errors import BadInput
from ...trainables.common.logs import logger
from ..storage.filesystem import S3_SCHEME
from ..storage.lease import read_published_status
from ..storage.report_files import (
    build_temporary_report,
    fetch_report,
    publish_report,
    upload_report,
)
from ..storage.study_store import StudyStore
from ..storage.uris import open_file_system
from ..storage.work_directory import WorkDirectory
from ..tracking.client import MlflowConnection


def make_report(
    work_directory: WorkDirectory, name: str, destination: str, tracking: str | None
) -> RenderableType:
    """Write the report of the study `name` to `destination`, and return its tables."""
    study_store = StudyStore(work_directory.get_study_directory(name))
    tracking = tracking or study_store.read_local_state("tracking").get("address")
    if "job" in (storage := study_store.read_local_state("storage")) and not tracking:
        return _fetch_job_report(name, destination, storage["address"], storage["job"])
    connection = MlflowConnection.from_study(work_directory, name, tracking)
    from ...reports.renderers.terminal import render_terminal
    from ..tracking.reader import MlflowRunSource
    from ..tracking.results import build_results

    results = build_results(MlflowRunSource(connection, name))
    tables, storage_uri = render_terminal(results), storage.get("address") or ""
    is_default_destination = destination == str(work_directory.get_report_directory(name))
    with build_temporary_report(results) as report:
        publish_report(report, destination)
        if is_default_destination and storage_uri.startswith(S3_SCHEME):
            upload_report(report, tables, open_file_system(storage_uri), name)
    return tables


def _fetch_job_report(name: str, destination: str, storage: str, job: dict[str, str]) -> Text:
    """Fetch a job's report from `storage`. Its MLflow runs are on the cluster's head node."""
    from .job_submission import Submission, refresh_job_report

    files = open_file_system(storage)
    status = read_published_status(files, name)
    if not status or status["running"] or status["state"] == "interrupted":
        try:
            refresh_job_report(Submission(**job), name)
        except BadInput as error:
            logger.warning(f"Using the last stored report: {error}")
    return fetch_report(files, name, destination)
