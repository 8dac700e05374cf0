"""Finds the files that `avsweep clean` deletes."""

import time
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from ..storage.download_cache import get_node_cache_directory
from ..storage.filesystem import FileSystem, LocalFileSystem
from ..storage.references import read_stage_references
from ..storage.repair import is_intact_archive
from ..storage.stage_store import CHECKPOINT, MARKER, WEIGHTS
from ..storage.study_store import StudyStore
from ..storage.uris import open_file_system
from ..storage.work_directory import WorkDirectory, check_format_version

_MAX_WRITE_SECONDS = 600


class DeletionGroup(NamedTuple):
    description: str
    files: FileSystem
    sizes: dict[str, int]  # by file name


def find_store_garbage(
    work_directory: WorkDirectory, studies: list[str], include_unreferenced: bool, superseded: bool
) -> list[DeletionGroup]:
    """Return the deletable files in the stores of `studies`.

    `include_unreferenced` adds the stages in the work directory's store that no study references.
    `superseded` adds the models that no study needs any more.
    """
    by_store: dict[str, list[str]] = defaultdict(list, {str(work_directory.store): []})
    for study in studies:
        uri = (
            StudyStore(work_directory.get_study_directory(study))
            .read_local_state("storage")
            .get("address")
        )
        by_store[uri or str(work_directory.store)].append(study)
    return [
        group
        for uri, names in by_store.items()
        for group in _find_garbage(
            open_file_system(uri),
            names,
            include_unreferenced and uri == str(work_directory.store),
            superseded,
        )
    ]


def find_cache_files(work_directory: WorkDirectory) -> Iterator[DeletionGroup]:
    for cache in map(
        LocalFileSystem,
        (
            work_directory.cache,
            get_node_cache_directory() / "s3",
            get_node_cache_directory() / "work",
        ),
    ):
        yield DeletionGroup(
            "caches", cache, {name: item.size for name, item in cache.list_files().items()}
        )


def _find_garbage(
    files: FileSystem, studies: list[str], include_unreferenced: bool, superseded: bool
) -> Iterator[DeletionGroup]:
    check_format_version(files)
    listing, references = files.list_files(), list(read_stage_references(files).values())
    selected = [entry for entry in references if entry.study in studies]
    needed = {directory for entry in references for directory in entry.needed}
    ever_used = {directory for entry in selected for directory in entry.ever}
    pruned = {directory for entry in selected for directory in entry.pruned} - needed
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    for name, item in listing.items():
        directory, _, file = name.rpartition("/")
        if not (include_unreferenced or directory in ever_used):
            continue
        if file.startswith(".") and time.time() - item.modified > _MAX_WRITE_SECONDS:
            groups["unfinished writes"][name] = item.size
        elif file == CHECKPOINT and (
            directory in pruned or _is_expendable(files, directory, listing)
        ):
            groups["checkpoints of finished and pruned trainings"][name] = item.size
        elif (
            superseded
            and file in (CHECKPOINT, WEIGHTS)
            and directory in ever_used
            and directory not in needed
        ):
            groups["models that no study uses any more"][name] = item.size
    return (DeletionGroup(description, files, sizes) for description, sizes in groups.items())


def _is_expendable(files: FileSystem, directory: str, listing: Container[str]) -> bool:
    """Return whether the training is finished and its weights do not depend on its checkpoint."""
    if f"{directory}/{MARKER}" not in listing:
        return False
    if not (result := files.read_json(f"{directory}/{MARKER}", ignore_damage=True)):
        return False
    return "diverged" in result or is_intact_archive(files.read(f"{directory}/{WEIGHTS}") or b"")
