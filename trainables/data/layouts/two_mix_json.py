"""A 2Mix set as its scripts list it: `{tr,cv,tt}/{mix,s1,s2}.json`."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from pydantic import TypeAdapter, ValidationError

from ...common.files import normalize_unicode
from .base import DatasetListing, MixtureEntry
from .parsing import find_dataset_root, find_directories, list_children, read_text
from .two_mix import KINDS, LEVELS, build_listing, build_mixture_entry

_MIXTURES = TypeAdapter(list[tuple[str, float]]), "[[wav, samples], ...]"
_SOURCES = TypeAdapter(list[tuple[str, str, float]]), "[[wav, mouth, samples], ...]"


def list_two_mix_lists(path: Path, errors: list[str]) -> DatasetListing | None:
    start = path.parent if path.name.lower() in [f"{kind}.json" for kind in KINDS] else path
    directories = list(
        find_directories(start, LEVELS, lambda directory: "mix.json" in list_children(directory))
    )
    if not directories:
        return None
    root = find_dataset_root(directories[0], LEVELS)
    return build_listing(
        root, directories, lambda directory: _iter_entries(directory, errors), errors
    )


def _iter_entries(directory: Path, errors: list[str]) -> Iterator[MixtureEntry]:
    mixtures, first, second = (_read_list(directory, kind, errors) for kind in KINDS)
    if mixtures is None or first is None or second is None:
        return
    for name, (mixture,) in mixtures.items():
        if name in first and name in second:
            audios, videos = zip(first[name], second[name], strict=True)
            yield build_mixture_entry(mixture, name, map(_get_stem, videos), audios, videos)
        else:
            incomplete_list = directory / ("s2.json" if name in first else "s1.json")
            errors.append(f"{incomplete_list}: lacks a source of {name}")


def _read_list(directory: Path, kind: str, errors: list[str]) -> dict[str, list[str]] | None:
    """Return each row's resolved files, by the name that a mixture shares with its sources."""
    path = list_children(directory).get(f"{kind}.json", directory / f"{kind}.json")
    schema, form = _MIXTURES if kind == "mix" else _SOURCES
    text = read_text(path, errors)
    if text is None:
        return None
    try:
        rows = schema.validate_json(text)
    except ValidationError as error:
        errors.append(f"{path}: expected a JSON list {form}: {error.errors()[0]['msg']}")
        return None

    get_candidates = functools.cache(lambda stored: _find_candidate_directories(stored, directory))
    missing: set[str] = set()

    def locate_file(stored: str) -> str:
        parent, _, name = stored.replace("\\", "/").rpartition("/")
        paths = [f"{candidate}/{name}" for candidate in get_candidates(parent)]
        if not paths:
            missing.add(parent)
            return stored
        return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), paths[0])

    resolved = [[locate_file(str(stored)) for stored in row[:-1]] for row in rows]
    errors += [
        f"{path}: refers to the directory {parent}, which exists neither there nor near the list; "
        "correct the paths, or move the lists into the dataset's directory"
        for parent in sorted(missing)
    ]
    return None if missing else {_get_stem(files[0]): files for files in resolved}


def _find_candidate_directories(stored: str, directory: Path) -> list[str]:
    """Return existing candidates for `stored`: as written, or a suffix of it near `directory`."""
    written = PurePosixPath(stored)
    parts = [part for part in written.parts if part != "/"]
    suffixes = [written, *(PurePosixPath(*parts[start:]) for start in range(len(parts)))]
    candidates = (base / suffix for suffix in suffixes for base in (directory, *directory.parents))
    return list(dict.fromkeys(filter(os.path.isdir, map(os.path.normpath, candidates))))


def _get_stem(path: str) -> str:
    return normalize_unicode(path.rpartition("/")[2].rpartition(".")[0])
