"""Records which stages each study references, for `avsweep clean` and retention."""

from typing import TYPE_CHECKING, NamedTuple

from .filesystem import S3_SCHEME, FileSystem
from .hashing import hash_json

if TYPE_CHECKING:
    from ...search_spaces.study import Study
    from .work_directory import WorkDirectory

_REFERENCES_DIRECTORY = "_uses"


class StageReferences(NamedTuple):
    """The stage directories that a study references. The field names are stored in `_uses/`."""

    study: str
    needed: list[str]  # by the last complete run, and by any run since
    pruned: list[str]
    ever: list[str]


def get_references_name(study: Study, work_directory: WorkDirectory) -> str:
    # Two work directories that share a store may each have a study of this name.
    shared = study.storage and not study.storage.startswith(S3_SCHEME)
    key = hash_json([study.name, shared and str(work_directory.root)])
    return f"{_REFERENCES_DIRECTORY}/{key}.json"


def read_stage_references(files: FileSystem) -> dict[str, StageReferences]:
    """Return the references of each study that uses the store, by file name."""
    names = (name for name in files.list_files(_REFERENCES_DIRECTORY) if name.endswith(".json"))
    return {name: StageReferences(**files.read_json(name)) for name in names}
