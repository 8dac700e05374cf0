"""The `export` command: a study's model as one file, or in the MLflow model registry."""

import tempfile
from pathlib import Path

import torch

from ...search_spaces.errors import prefix_errors
from ..cluster.code_upload import copy_source_directory, copy_user_code
from ..inference import pyfunc
from ..inference.loader import read_run_checkpoint
from ..inference.model import TrainedModel
from ..inference.run_lookup import find_run
from ..stages.fingerprint import list_model_plugin_modules
from ..stages.source_hashing import hash_user_sources
from ..storage.work_directory import WorkDirectory
from ..tracking.client import MlflowConnection
from ..tracking.model_registry import PyfuncFiles, register_model


class ModelExporter:
    """The model of an arm and a seed of the study `name`, selected as by `load_model`."""

    def __init__(
        self, work_directory: WorkDirectory, name: str, arm: str | None, seed: int | None
    ) -> None:
        self._work_directory, self._name = work_directory, name
        self._run = find_run(name, work_directory, arm, seed)
        spec, weights = read_run_checkpoint(self._run, None, {})
        with prefix_errors(self._run.label):
            self.model = TrainedModel(spec, weights, self._run.label, torch.device("cpu"))
        trainings = spec.build_trainings()
        modules = [spec.recipe.rpartition(":")[0], *(t.task.__module__ for t in trainings)]
        modules += list_model_plugin_modules(trainings)
        self.user_modules = sorted(hash_user_sources(list(filter(None, modules))))
        checkout = trainings[-1].task.get_checkout(trainings[-1].settings)
        self.checkout = checkout and Path(checkout[0])

    def register(self, model_name: str) -> str:
        """Register the model with its code where the study is tracked, and return its URI."""
        connection = MlflowConnection.from_study(self._work_directory, self._name)
        with tempfile.TemporaryDirectory() as directory:
            data, code = Path(directory, "separator"), Path(directory, "code")
            code.mkdir()
            self.model.save(data / pyfunc.MODEL_FILE)
            copy_user_code(code, self.user_modules)
            if self.checkout:
                copy_source_directory(self.checkout, data / pyfunc.CHECKOUT_DIRECTORY)
            files = PyfuncFiles(pyfunc.__name__, data, sorted(code.iterdir()))
            return register_model(connection, self._name, self._run.key, model_name, files)
