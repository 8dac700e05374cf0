"""Finds a study's model through its stored run records, or else through MLflow."""

from ...search_spaces.ablations import BASELINE
from ...search_spaces.errors import BadInput
from ..stages.model_selection import (
    ArmRuns,
    SelectedRun,
    get_arm_run_keys,
    read_stored_runs,
    select_run,
)
from ..storage.study_store import StudyStore
from ..storage.work_directory import WorkDirectory
from ..tracking.client import MlflowConnection


def find_run(
    name: str, work_directory: WorkDirectory, arm: str | None, seed: int | None
) -> SelectedRun:
    arm = arm or BASELINE
    runs = read_stored_runs(name, work_directory, arm) or _read_mlflow_runs(
        name, work_directory, arm
    )
    return select_run(name, arm, seed, runs)


def _read_mlflow_runs(name: str, work_directory: WorkDirectory, arm: str) -> ArmRuns:
    """Read the records of a study that is unfinished, or has no stored records, from MLflow."""
    from ..tracking.reader import MlflowRunSource  # MLflow is slow to import

    study_store = StudyStore(work_directory.get_study_directory(name))
    tracking = study_store.read_local_state("tracking").get("address")
    if "job" in (storage := study_store.read_local_state("storage")) and not tracking:
        raise BadInput(
            f"{name} ran as a job, whose MLflow runs are on the cluster; "
            f"load a best.pt in {storage['address']} instead"
        )
    connection = MlflowConnection.from_study(work_directory, name)
    source, runs = MlflowRunSource(connection, name, "file or study"), []
    for key in get_arm_run_keys(source.manifest, arm):
        if record := source.get_record(key):
            uri = source.runs[key].data.tags.get("checkpoint")
            # The tag is stale if the work directory was moved, so its own store takes precedence.
            path = uri and work_directory.store.joinpath(*uri.split("/")[-3:])
            runs.append((key, record, str(path) if path and path.exists() else uri))
    return source.manifest, runs
