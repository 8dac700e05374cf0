"""Connects to MLflow (a tracking server, or SQLite in the work directory), and serves its UI."""

import logging
import os
import shutil
import socket
import sqlite3
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn
from urllib.parse import quote, urlsplit

from filelock import FileLock

from ...search_spaces.errors import BadInput
from ...trainables.common.logs import logger
from ..storage.filesystem import S3_SCHEME, DamagedFileError
from ..storage.study_store import StudyStore
from ..storage.work_directory import WorkDirectory

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

KEY_TAG = "avsweep.key"
LOGGED_TAG = "avsweep.logged"  # set last, after a run's artifacts are uploaded
STUDY_KEY = "study"
MANIFEST = "study.json"
RECORD = "record.json"

MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # the default retries an invalid URI for minutes
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_UV_AUTO_DETECT": "false",  # it uploads the current directory's project files
}

_HOST = "127.0.0.1"
# These features start several more processes, and download a model catalog.
_WITHOUT_LLM_FEATURES = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


class TrackingServerUnavailableError(BadInput):
    """The tracking server does not respond. A rejected request raises plain BadInput."""


class MlflowConnection:
    def __init__(
        self,
        work_directory: WorkDirectory,
        tracking_uri: str | None,
        storage: str = "",
        is_local: bool = False,
    ) -> None:
        """Use `tracking_uri`, or else MLFLOW_TRACKING_URI unless `is_local`, or else SQLite."""
        for name, value in MLFLOW_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        self.work_directory = work_directory
        self.tracking_uri = (
            tracking_uri or (None if is_local else os.environ.get("MLFLOW_TRACKING_URI")) or None
        )
        self.database = work_directory.mlflow / "mlflow.db"
        if (
            not self.tracking_uri
            and self.database.exists()
            and not os.access(work_directory.mlflow, os.W_OK)
        ):
            # Opening the database takes a lock, and may write.
            self._scratch = tempfile.TemporaryDirectory()
            self.database = Path(
                shutil.copyfile(self.database, Path(self._scratch.name, "copy.db"))
            )
        self.uri = self.tracking_uri or f"sqlite:///{quote(str(self.database))}"
        # A server stores its own artifacts. A database URI would put them in the current directory.
        is_server = self.uri.startswith(("http", "databricks"))
        self.artifact_location = None if is_server else self._local_artifact_location
        if storage.startswith(S3_SCHEME) and not is_server:
            self.artifact_location = f"{storage.rstrip('/')}/_mlflow"

    @classmethod
    def from_study(
        cls, work_directory: WorkDirectory, name: str, tracking_uri: str | None = None
    ) -> MlflowConnection:
        """Connect to `tracking_uri`, or else to where the study `name` was last tracked."""
        state = StudyStore(work_directory.get_study_directory(name)).read_local_state("tracking")
        # Up to version 0.2.0, the state did not record whether MLFLOW_TRACKING_URI was in use.
        is_local = bool(state) and state.get(
            "is_local", (work_directory.mlflow / "mlflow.db").exists()
        )
        return cls(work_directory, tracking_uri or state.get("address"), is_local=is_local)

    def save_tracking_uri(self, study_store: StudyStore) -> None:
        """Store the tracking URI for `from_study`, unless it contains a password."""
        tracking_uri = None if urlsplit(self.tracking_uri or "").password else self.tracking_uri
        study_store.write_local_state(
            "tracking", {"address": tracking_uri, "is_local": self.tracking_uri is None}
        )

    def rename_damaged_database(self) -> None:
        """Rename a damaged SQLite database, so that the run rebuilds it from the store."""
        if self.tracking_uri is None and self.database.exists():
            try:
                with FileLock(self.database.with_name("lock")):
                    self._relocate_artifacts()
            except DamagedFileError:
                self.database.replace(backup := self.database.with_suffix(".damaged"))
                logger.warning(
                    f"{self.database} was damaged, and is rebuilt. It is kept as {backup.name}."
                )

    @property
    def _local_artifact_location(self) -> str:
        return (self.work_directory.mlflow / "artifacts").as_uri()

    def check_database_exists(self) -> None:
        """Raise BadInput if the database is missing. Opening it would create an empty one."""
        if self.tracking_uri is None and not self.database.exists():
            raise BadInput(
                f"no study has run in {self.work_directory.root}; set the work directory with --dir"
            )

    def open(self) -> MlflowClient:
        from mlflow import MlflowClient, MlflowException

        logging.getLogger("mlflow").setLevel(logging.CRITICAL)  # it also raises what it logs
        if self.tracking_uri is None:
            # Two studies that start together must not both create the schema.
            with FileLock(self.database.with_name("lock")):
                self._relocate_artifacts()
                return MlflowClient(self.uri)
        try:
            client = MlflowClient(self.uri)
            client.search_experiments(max_results=1)
        except Exception as error:
            status = error.get_http_status_code() if isinstance(error, MlflowException) else 0
            error_class = (
                TrackingServerUnavailableError
                if self.uri.startswith("http") and status >= 500
                else BadInput
            )
            reason = str(error).replace(urlsplit(self.uri).password or "\0", "***")
            raise error_class(f"cannot use the MLflow tracking URI: {reason}") from None
        return client

    def _relocate_artifacts(self) -> None:
        """Update MLflow's absolute artifact paths after the work directory was moved or copied."""
        if not self.database.exists():
            return
        suffix = "/".join(Path(self._local_artifact_location).parts[-2:])
        with closing(sqlite3.connect(self.database, timeout=30)) as database, database:
            try:
                tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    raise
                raise DamagedFileError(str(self.database), "run the study again") from None
            if not {"experiments", "runs"} <= tables:
                return
            for (old_location,) in database.execute(
                "SELECT DISTINCT artifact_location FROM experiments "
                "WHERE artifact_location LIKE ? AND artifact_location != ?",
                (f"file:%/{suffix}", self._local_artifact_location),
            ).fetchall():
                for table, column in [
                    ("experiments", "artifact_location"),
                    ("runs", "artifact_uri"),
                    ("logged_models", "artifact_location"),
                    ("model_versions", "storage_location"),
                ]:
                    database.execute(
                        f"UPDATE {table} SET {column} = ? || substr({column}, ?) "
                        f"WHERE instr({column}, ?) = 1",
                        (self._local_artifact_location, len(old_location) + 1, old_location),
                    )


def iter_avsweep_runs(client: MlflowClient, experiment_id: str) -> Iterator[Run]:
    """Yield avsweep's runs in the experiment, across all result pages."""
    token = None
    while True:
        page = client.search_runs([experiment_id], page_token=token)
        yield from (run for run in page if KEY_TAG in run.data.tags)
        if not (token := page.token):
            return


def index_runs_by_key(runs: Iterable[Run]) -> dict[str, Run]:
    """Return `runs` by key. Of duplicates from a retried request, the logged one is kept."""
    ranked = sorted(runs, key=lambda run: LOGGED_TAG in run.data.tags)
    return {run.data.tags[KEY_TAG]: run for run in ranked}


def serve_ui(connection: MlflowConnection, port: int) -> NoReturn:
    if connection.tracking_uri:
        raise BadInput("MLFLOW_TRACKING_URI is set, so the runs are on that server; open its URL")
    connection.check_database_exists()
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise BadInput(f"port {port} is not free ({error.strerror}); use --port") from None
    logger.info("The MLflow UI is starting. Ctrl-C stops it.")
    # The front page opens LLM traces, so print a link to each study's runs.
    for experiment in connection.open().search_experiments(filter_string="name != 'Default'"):
        page = f"experiments/{experiment.experiment_id}/runs?workflowType=machine_learning"
        print(f"{experiment.name}: http://{_HOST}:{port}/#/{page}", flush=True)
    options = {
        "--backend-store-uri": connection.uri,
        "--default-artifact-root": connection.artifact_location,
        "--host": _HOST,
        "--port": port,
        "--workers": 1,
        "--uvicorn-opts": "--log-level critical",
    }
    command = [sys.executable, "-m", "mlflow", "server", "--no-serve-artifacts"]
    arguments = [f"{name}={value}" for name, value in options.items()]
    os.execve(sys.executable, [*command, *arguments], {**_WITHOUT_LLM_FEATURES, **os.environ})
