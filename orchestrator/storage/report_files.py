"""Builds a report in a temporary directory, and copies it to and from storage."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console, RenderableType
from rich.text import Text

from ...search_spaces.errors import BadInput
from .filesystem import FileSystem, LocalFileSystem
from .study_store import get_shared_prefix
from .uris import open_file_system

if TYPE_CHECKING:
    from ...reports.results import StudyResults

_FILE_LIST = ".files.json"


@contextmanager
def build_temporary_report(results: StudyResults) -> Iterator[Path]:
    from ...reports.builder import write_report  # Matplotlib is slow to import

    with tempfile.TemporaryDirectory() as directory:
        write_report(results, Path(directory))
        yield Path(directory)


def publish_report(report: Path, destination: str) -> None:
    source = LocalFileSystem(report)
    _copy_report(source, "", sorted(source.list_files()), open_file_system(destination), "")


def list_report_files(directory: Path) -> dict[str, Path]:
    """Return the existing files of the report in `directory` by name, without the user's files."""
    paths = {
        name: directory / name
        for name in LocalFileSystem(directory).read_json(_FILE_LIST, [], ignore_damage=True)
    }
    return {name: path for name, path in paths.items() if path.exists()}


def upload_report(report: Path, tables: RenderableType, storage: FileSystem, study: str) -> None:
    """Copy `report` and `tables` to `storage`, for a client that cannot reach the cluster."""
    source = LocalFileSystem(report)
    _copy_report(
        source, "", sorted(source.list_files()), storage, f"{get_shared_prefix(study)}/report/"
    )
    with (console := Console(width=120, color_system=None, soft_wrap=True)).capture() as text:
        console.print(tables)
    storage.write(f"{get_shared_prefix(study)}/tables.txt", text.get().encode())


def fetch_report(storage: FileSystem, study: str, destination: str) -> Text:
    """Copy the report of `study` from `storage` to `destination`, and return its tables."""
    directory = get_shared_prefix(study)
    if (tables := storage.read(f"{directory}/tables.txt")) is None:
        raise BadInput(f"{storage.get_uri(directory)} contains no report yet")
    names = storage.read_json(f"{directory}/report/{_FILE_LIST}")
    _copy_report(storage, f"{directory}/report/", names, open_file_system(destination), "")
    return Text(tables.decode().rstrip())


def _copy_report(
    source: FileSystem, source_prefix: str, names: list[str], target: FileSystem, target_prefix: str
) -> None:
    """Copy `names`, and delete the previous report's other files. The user's files are kept."""
    names = list(filter(_is_safe_name, names))
    previous_names = filter(
        _is_safe_name, target.read_json(target_prefix + _FILE_LIST, [], ignore_damage=True)
    )
    target.delete([target_prefix + name for name in previous_names if name not in names])
    for name in names:
        target.write(target_prefix + name, source.read(source_prefix + name) or b"")
    target.write_json(target_prefix + _FILE_LIST, names)


def _is_safe_name(name: str) -> bool:
    return not {"", ".."} & set(name.split("/"))
