"""Finds a study's MLflow experiment. Studies with the same name may share a server."""

import socket
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from ...search_spaces.errors import BadInput
from ...search_spaces.validation import format_unknown_name
from ..storage.stage_store import IDENTITY
from ..storage.study_store import StudyStore
from ..storage.work_directory import WorkDirectory, open_study_storage
from .client import MlflowConnection, iter_avsweep_runs

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

ID_TAG = "avsweep.study_id"
_STATE_NAME = "identity"
_ID_LENGTH = 12


class StudyIdentity(NamedTuple):
    name: str
    id: str | None  # None if the study predates ids, or is not in the work directory
    has_stage: Callable[[str], bool] | None  # by stage directory; None if not in the work directory


def assign_study_id(study_store: StudyStore, is_shared: bool) -> None:
    """Give the study an id, or a new one if its directory is a copy of one that still exists."""
    stored, location = (
        study_store.read_shared_state(_STATE_NAME),
        [socket.gethostname(), str(study_store.directory)],
    )
    if stored and (is_shared or stored["location"] == location):
        return
    study_id = uuid.uuid4().hex[:_ID_LENGTH]
    if stored:
        original = Path(stored["location"][1])
        # An equal path is a shared disk that is mounted on another host.
        if (
            original == study_store.directory
            or StudyStore(original).read_shared_state(_STATE_NAME) != stored
        ):
            study_id = stored["id"]
    study_store.write_shared_state(_STATE_NAME, {"id": study_id, "location": location})


def read_study_identity(work_directory: WorkDirectory, name: str) -> StudyIdentity:
    if name not in work_directory.list_studies():
        return StudyIdentity(name, None, None)
    files, study_store = open_study_storage(work_directory, name)
    stored = study_store.read_shared_state(_STATE_NAME)
    return StudyIdentity(name, stored and stored["id"], lambda f: files.exists(f"{f}/{IDENTITY}"))


def open_experiment(
    client: MlflowClient, study: StudyIdentity, connection: MlflowConnection
) -> str:
    """Return the id of the study's experiment, creating or restoring it if necessary."""
    if (experiment := _find_study_experiment(client, study, connection)) is None:
        is_taken = client.get_experiment_by_name(study.name) is not None
        name = f"{study.name}@{study.id}" if is_taken else study.name
        return client.create_experiment(
            name, connection.artifact_location, {ID_TAG: study.id or ""}
        )
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    if study.id and experiment.tags.get(ID_TAG) != study.id:
        client.set_experiment_tag(experiment.experiment_id, ID_TAG, study.id)
    return experiment.experiment_id


def find_experiment(
    client: MlflowClient, study: StudyIdentity, connection: MlflowConnection, name_kind: str
) -> str:
    """Return the id of the experiment to read. `name_kind` describes the name in an error."""
    if study.has_stage:
        if experiment := _find_study_experiment(client, study, connection):
            return experiment.experiment_id
        raise BadInput(f"MLflow has no runs of {study.name}; run the study again to restore them")
    by_full_name: dict[str, Experiment] = {}
    token: Any = None
    while True:
        page = client.search_experiments(page_token=token)
        by_full_name |= {_get_full_name(experiment): experiment for experiment in page}
        if not (token := page.token):
            break
    matches = [name for name in by_full_name if study.name in (name, name.rpartition("@")[0])]
    if len(matches) > 1:
        raise BadInput(f"several studies are called {study.name}; use one of {', '.join(matches)}")
    if not matches:
        names = {experiment.name for experiment in by_full_name.values()} - {"Default"}
        raise BadInput(format_unknown_name(name_kind, study.name, names))
    return by_full_name[matches[0]].experiment_id


def _get_full_name(experiment: Experiment) -> str:
    suffix = f"@{experiment.tags.get(ID_TAG, experiment.experiment_id)}"
    return experiment.name.removesuffix(suffix) + suffix


def _find_study_experiment(
    client: MlflowClient, study: StudyIdentity, connection: MlflowConnection
) -> Experiment | None:
    if experiment := client.get_experiment_by_name(f"{study.name}@{study.id}"):
        return experiment
    experiment = client.get_experiment_by_name(study.name)
    # Names are unique in a work directory.
    if experiment is None or connection.tracking_uri is None:
        return experiment
    if ID_TAG in experiment.tags:
        return experiment if experiment.tags[ID_TAG] == study.id else None
    # An untagged experiment belongs to this study if its checkpoints are in this study's store.
    current = (run.data.tags for run in iter_avsweep_runs(client, experiment.experiment_id))
    checkpoints = [
        t["checkpoint"] for t in current if "checkpoint" in t and t["group"] != "superseded"
    ]
    directories = ("/".join(urlsplit(uri).path.split("/")[-3:-1]) for uri in checkpoints)
    return experiment if study.has_stage and all(map(study.has_stage, directories)) else None
