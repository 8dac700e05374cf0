"""The work directory (`--dir`). Its studies share one stage store and one MLflow database."""

from pathlib import Path

from ...search_spaces.errors import BadInput, validate_utf8
from .filesystem import S3_SCHEME, FileSystem, LocalFileSystem
from .study_store import StudyStore
from .uris import open_file_system

FORMAT_VERSION = 1
_FORMAT_FILE = "_format.json"


def write_format_version(files: FileSystem) -> None:
    """Write the format version to `files`, which also checks that they are writable."""
    check_format_version(files)
    files.write_json(_FORMAT_FILE, {"version": FORMAT_VERSION})


def check_format_version(files: FileSystem) -> None:
    if isinstance(files, LocalFileSystem) and files.root.is_file():
        raise BadInput(f"{files.root} is a file; expected a directory")
    version = files.read_json(_FORMAT_FILE, {"version": FORMAT_VERSION})["version"]
    if version > FORMAT_VERSION:
        raise BadInput(
            f"{files.get_uri()} has format {version}, from a later avsweep; please upgrade"
        )


class WorkDirectory:
    """The paths in a work directory.

    Reserved names start with an underscore, which no study name can.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        validate_utf8(str(self.root))
        check_format_version(LocalFileSystem(self.root))
        self.store = self.root / "_store"
        self.cache = self.root / "_cache"
        self.mlflow = self.root / "_mlflow"

    def list_studies(self, name: str | None = None) -> list[str]:
        """Return the studies that were run or submitted here, or only `name`."""
        state_files = [*self.root.glob("*/status.json"), *self.root.glob("*/storage.json")]
        names = sorted({path.parent.name for path in state_files})
        if name is not None and name not in names:
            suffix = f"; it contains {', '.join(names)}" if names else ""
            raise BadInput(f"no study called {name!r} has run in {self.root}{suffix}")
        return [name] if name else names

    def get_study_directory(self, name: str) -> Path:
        return self.root / name

    def get_report_directory(self, name: str) -> Path:
        return self.get_study_directory(name) / "report"


def open_study_storage(work_directory: WorkDirectory, name: str) -> tuple[FileSystem, StudyStore]:
    """Return the files of the stage store that the study `name` last used, and its state."""
    directory = work_directory.get_study_directory(name)
    uri = StudyStore(directory).read_local_state("storage").get("address") or ""
    files = open_file_system(uri or str(work_directory.store))
    return files, StudyStore(directory, files if uri.startswith(S3_SCHEME) else None)
