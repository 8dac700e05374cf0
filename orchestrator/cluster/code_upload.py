"""Copies the source code for workers, which then need no installation and see no later edits."""

import importlib.util
import shutil
from collections.abc import Iterable
from pathlib import Path

from ..stages.source_hashing import is_local_package

_PACKAGES = "models", "orchestrator", "reports", "search_spaces", "trainables"
# A directory called `models` often contains checkpoints as well as code.
_MAX_FILE_BYTES = 10 * 2**20


def copy_code(directory: Path, user_modules: Iterable[str] = ()) -> list[Path]:
    """Copy avsweep and the uninstalled top-level packages of `user_modules` into `directory`."""
    for package in _PACKAGES:
        source = Path(importlib.import_module(f"avsweep.{package}").__path__[0])
        shutil.copytree(source, directory / "avsweep" / source.name)
    copy_user_code(directory, user_modules)
    return sorted(directory.iterdir())


def copy_user_code(directory: Path, user_modules: Iterable[str]) -> None:
    for name in filter(is_local_package, {module.partition(".")[0] for module in user_modules}):
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations:
            for location in spec.submodule_search_locations:
                copy_source_directory(Path(location), directory / name)
        elif spec and spec.origin:
            shutil.copy(spec.origin, directory)


def copy_source_directory(source: Path, destination: Path) -> None:
    """Copy `source` without its hidden files, its bytecode and its large files."""
    shutil.copytree(source, destination, ignore=_list_ignored_files, dirs_exist_ok=True)


def _list_ignored_files(parent: str, names: list[str]) -> list[str]:
    paths = [Path(parent, name) for name in names]
    return [
        path.name
        for path in paths
        if path.name.startswith((".", "__pycache__"))
        or not path.exists()
        or path.stat().st_size > _MAX_FILE_BYTES
    ]
