"""Flushes MLflow and writes the report after a run."""

from collections.abc import Callable
from typing import Any

from ...reports.renderers.terminal import render_terminal
from ...trainables.common.logs import logger
from ..planning.study_plan import StudyPlan
from ..storage.report_files import (
    build_temporary_report,
    list_report_files,
    publish_report,
    upload_report,
)
from ..storage.run_records import TABLE_RUNS_STATE
from ..tracking.manifest import StoreRunSource
from ..tracking.results import build_results
from ..tracking.sync import MlflowSynchronizer, TrackingError
from .result import StudyResult

_FAILED = "Some stages failed or diverged. Run the same command to retry the failed ones."
_UNTRACKED = (
    "Some runs are missing from MLflow. Run the same command to log them; it trains nothing."
)


def finalize_study(plan: StudyPlan, synchronizer: MlflowSynchronizer, state: str) -> StudyResult:
    """Write the report of a run that ended in `state`. It does not depend on MLflow."""
    builder, name = plan.builder, plan.builder.study.name
    directory = builder.work_directory.get_report_directory(name)
    is_tracked = _try_tracking(synchronizer.close, plan, state)
    source = StoreRunSource(plan, state)
    table_records = {key: record for key, record in source.records.items() if not record["trial"]}
    table_runs = {"manifest": source.manifest, "records": table_records}
    builder.study_store.write_shared_state(TABLE_RUNS_STATE, table_runs)
    results = build_results(source)
    tables = render_terminal(results)

    def get_signature() -> dict[str, Any]:
        shared = {"storage": builder.storage.uri} if builder.storage.shared_s3 else {}
        files = list_report_files(directory)
        times = {file: path.stat().st_mtime_ns for file, path in files.items()}
        return {"results": synchronizer.digest, "files": times} | shared

    # Plotting takes seconds, so a report that is current and unmodified is kept.
    signature = builder.study_store.read_local_state("report", ignore_damage=True)
    if not is_tracked or signature != get_signature():
        with build_temporary_report(results) as report:
            publish_report(report, str(directory))
            if builder.storage.shared_s3:
                upload_report(report, tables, builder.store.files, name)
            is_tracked = is_tracked and _try_tracking(synchronizer.attach_report, report)
        builder.study_store.write_local_state("report", get_signature() if is_tracked else {})
    shortfall = _FAILED if state != "complete" else None if is_tracked else _UNTRACKED
    return StudyResult(name, directory, tables, shortfall)


def _try_tracking(method: Callable[..., None], *arguments: Any) -> bool:
    try:
        method(*arguments)
    except TrackingError as error:
        logger.warning(f"Building the report without MLflow: {error}")
        return False
    return True
