"""Replaces `start.study` by the weights of that study's model."""

from ...search_spaces.ablations import BASELINE
from ...search_spaces.errors import BadInput, prefix_errors
from ..storage.work_directory import WorkDirectory
from .config import Configuration
from .model_selection import read_stored_runs, select_run


class StartResolver:
    """Looks up each study once, so that all stages of a run start from the same model."""

    def __init__(self, own_name: str, work_directory: WorkDirectory) -> None:
        self._own_name, self._work_directory = own_name, work_directory
        self._checkpoints: dict[str, str] = {}

    def resolve_config(self, config: Configuration) -> Configuration:
        overrides = {}
        for key, name in config.values.items():
            if name and f".{key}".endswith(".start.study") and key not in config.file_keys:
                with prefix_errors(key):
                    weights = self._find_checkpoint(name)
                overrides |= {key: None, f"{key.removesuffix('study')}weights": weights}
        return config.apply_overrides(overrides)

    def _find_checkpoint(self, name: str) -> str:
        if name == self._own_name:
            raise BadInput(f"{name} cannot start from itself; give this study another name")
        if name not in self._checkpoints:
            self._work_directory.list_studies(name)  # raises for an unknown name
            if not (runs := read_stored_runs(name, self._work_directory, BASELINE)):
                raise BadInput(f"{name} has not finished; run it to its end first")
            self._checkpoints[name] = select_run(name, BASELINE, None, runs).checkpoint
        return self._checkpoints[name]
