"""Logs a model in MLflow's pyfunc format, and registers it."""

import importlib.metadata
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...search_spaces.errors import BadInput
from .client import KEY_TAG, MlflowConnection
from .experiments import find_experiment, read_study_identity


class PyfuncFiles(NamedTuple):
    loader_module: str
    data_directory: Path
    code_paths: Sequence[Path]


def register_model(
    connection: MlflowConnection, study: str, run_key: str, name: str, files: PyfuncFiles
) -> str:
    """Add a version to the registered model `name`, linked to a run of `study`. Return its URI."""
    import mlflow.pyfunc
    from mlflow import MlflowException
    from mlflow.models import Model

    connection.check_database_exists()
    client = connection.open()
    identity = read_study_identity(connection.work_directory, study)
    experiment_id = find_experiment(client, identity, connection, "study")
    runs = client.search_runs([experiment_id], f"tags.`{KEY_TAG}` = '{run_key}'")
    run_id = runs[0].info.run_id if runs else None
    try:
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        logged_model = client.create_logged_model(experiment_id, "model", run_id)
        model_id = logged_model.model_id
        with tempfile.TemporaryDirectory() as directory:
            mlflow.pyfunc.save_model(
                directory,
                loader_module=files.loader_module,
                data_path=str(files.data_directory),
                code_paths=list(map(str, files.code_paths)) or None,
                mlflow_model=Model(run_id=run_id, model_id=model_id),
                # avsweep is omitted: the package of that name on an index need not be this one.
                pip_requirements=[
                    f"torch=={importlib.metadata.version('torch').partition('+')[0]}"
                ],
            )
            client.log_model_artifacts(model_id, directory)
        client.finalize_logged_model(model_id, "READY")
        # A database registry would look up a `models:` URI at the default tracking URI.
        version = client.create_model_version(
            name, logged_model.artifact_location, run_id, model_id=model_id
        )
    except MlflowException as error:
        raise BadInput(f"cannot register {name!r}: {error.message}") from None
    return f"models:/{name}/{version.version}"
