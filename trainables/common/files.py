"""Directory listing, atomic writes and content hashes."""

import functools
import glob
import hashlib
import json
import os
import unicodedata
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def is_visible_file(name: str) -> bool:
    return name[0] != "." and name != "__MACOSX"


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC. macOS stores names decomposed, which must not change a split."""
    return unicodedata.normalize("NFC", name)


def list_files(root: Path, errors: list[str]) -> list[str]:
    """Return the relative paths of the visible files below `root`, following links."""
    paths, visited = [], set()
    prefix_length = len(str(root).rstrip("/")) + 1

    def record_error(error: OSError) -> None:
        errors.append(f"{error.filename}: cannot be listed: {error.strerror}")

    for directory, subdirectories, files in os.walk(root, onerror=record_error, followlinks=True):
        stat = os.stat(directory)  # noqa: PTH116 (a Path for each is 3 times slower)
        if (stat.st_dev, stat.st_ino) in visited:
            subdirectories.clear()
            continue
        visited.add((stat.st_dev, stat.st_ino))
        subdirectories[:] = sorted(filter(is_visible_file, subdirectories))
        prefix = f"{directory}/"[prefix_length:]
        paths += [prefix + name for name in sorted(files) if name[0] != "."]
    return paths


def index_by_stem(relatives: Sequence[str], suffixes: Sequence[str]) -> dict[str, str]:
    """Map each path with one of `suffixes` by its name without it.

    An earlier suffix takes precedence.
    """
    return {
        normalize_unicode(relative[: -len(suffix)]): relative
        for suffix in reversed(suffixes)
        for relative in relatives
        if relative.lower().endswith(suffix)
    }


def hash_sequence(values: Iterable[object]) -> str:
    """Return the SHA-256 of `values` as JSON.

    Data fingerprints and splits depend on this encoding.
    """
    return hashlib.sha256(json.dumps(list(values)).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file `path`, cached by its size and ctime."""
    stat = path.stat()
    return _hash_file_cached(path, stat.st_size, stat.st_ctime_ns)


def hash_directory(directory: Path) -> str:
    names = (name for name in list_files(directory, []) if "__pycache__" not in name)
    return hash_sequence((name, hash_file(directory / name)) for name in names)


@functools.cache
def _hash_file_cached(path: Path, size: int, ctime_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def write_atomically(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete. A cache may turn off `sync`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary_path.open("wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_with_temporary_files(path: Path) -> None:
    """Remove `path`, and the temporary files that a killed `write_atomically` left beside it."""
    for leftover in (path, *path.parent.glob(f".{glob.escape(path.name)}.{'?' * 32}")):
        leftover.unlink(missing_ok=True)


def group_by[T](items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    """Return `items` grouped by `key`, in order of first appearance."""
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
