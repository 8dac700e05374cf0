"""The Real-World AVSE Challenge: `track{1,2}/{dev,test}/{mix,remix}/<id>/mix.wav`."""

import json
import re
from itertools import islice
from pathlib import Path

from ...common.files import normalize_unicode
from ..settings import Split
from .base import SPLIT_NAMES, ClipEntry, DatasetListing, Entry, MixtureEntry
from .parsing import (
    find_dataset_root,
    find_directories,
    list_children,
    list_names,
    normalize_whitespace,
    read_text,
)

_LEVELS = re.compile(r"track[ _-]?\d|dev|test|mix|remix")
SCENE_MIXTURE = "mix.wav"
SCENE_TALKERS = ("s1", "s2")  # the stems of each talker's files
_MAX_PROBED_SCENES = 5  # so that one incomplete scene does not hide the layout


def list_challenge(path: Path, errors: list[str]) -> DatasetListing | None:
    if _is_scene(path):
        groups = {path.parent: [path]}
    else:
        groups = {
            directory: [scene for scene in list_children(directory).values() if scene.is_dir()]
            for directory in find_directories(path, _LEVELS, _contains_scenes)
        }
    if not groups:
        return None
    root = find_dataset_root(next(iter(groups)), _LEVELS)
    parts: dict[Split | None, list[Entry]] = {}
    unnamed_count, tracks = 0, set()
    for directory, scenes in groups.items():
        levels = [level.lower() for level in directory.relative_to(root).parts]
        part = SPLIT_NAMES.get(next((level for level in levels if level in SPLIT_NAMES), ""))
        tracks |= {level for level in levels if level.startswith("track")}
        speakers = _read_speakers(directory, errors)
        contents = {scene: list_children(scene) for scene in scenes}
        has_reference = directory.name.lower() != "mix" and any(
            f"{talker}.wav" in files for files in contents.values() for talker in SCENE_TALKERS
        )
        for scene, files in contents.items():
            name = normalize_unicode(scene.relative_to(root).as_posix())
            pair = speakers.get(_normalize_scene_id(scene.name))
            unnamed_count += pair is None
            entry = _build_entry(scene, name, files, pair, has_reference, errors)
            parts.setdefault(part, []).append(entry)
    notes = []
    if unnamed_count:
        notes.append(f"{root.name} does not name every scene's speakers; each counts as a new one.")
    if len(tracks) > 1:
        notes.append(f"The tracks of {root.name} were pooled.")
    return DatasetListing(
        root, parts, has_official_splits=True, notes=notes, has_speaker_names=not unnamed_count
    )


def _is_scene(directory: Path) -> bool:
    files = list_names(directory)
    return SCENE_MIXTURE in files and not files.keys().isdisjoint(("s1.mp4", "s1.pkl"))


def _contains_scenes(directory: Path) -> bool:
    directories = (path for path in list_children(directory).values() if path.is_dir())
    return any(map(_is_scene, islice(directories, _MAX_PROBED_SCENES)))


def _build_entry(
    scene: Path,
    name: str,
    files: dict[str, Path],
    speakers: list[str] | None,
    has_reference: bool,
    errors: list[str],
) -> MixtureEntry:
    def get_path(file: str) -> str:
        return str(files.get(file, scene / file))

    def build_clip(index: int, talker: str) -> ClipEntry:
        text = read_text(files[f"{talker}.txt"], errors) if f"{talker}.txt" in files else None
        return ClipEntry(
            name=f"{name}/{talker}",
            speaker=speakers[index] if speakers else f"{name}/{talker}",
            audio=get_path(f"{talker}.wav" if has_reference else SCENE_MIXTURE),
            video=get_path(f"{talker}.mp4"),
            text=normalize_whitespace(text or "") or None,
            landmarks=get_path(f"{talker}.pkl"),
        )

    first, second = (build_clip(*talker) for talker in enumerate(SCENE_TALKERS))
    return MixtureEntry(name, get_path(SCENE_MIXTURE), (first, second), has_reference)


def _read_speakers(directory: Path, errors: list[str]) -> dict[str, list[str]]:
    """Return speakers by scene, from the `{mix,remix}_manifest.json` in or beside `directory`."""
    name = f"{directory.name.lower()}_manifest.json"
    path = list_children(directory).get(name) or list_children(directory.parent).get(name)
    text = read_text(path, errors) if path else None
    if text is None:
        return {}
    rows: list[dict[str, object]] = []  # from a list or from a mapping
    try:
        json.loads(text, object_hook=lambda row: rows.append(row) if "mix_id" in row else None)
        speakers = {
            _normalize_scene_id(str(row["mix_id"])): [
                str(row[f"{talker}_speaker"]) for talker in SCENE_TALKERS
            ]
            for row in rows
        }
    except (ValueError, KeyError):
        speakers = {}
    if not speakers:
        errors.append(f"{path}: expected JSON objects with mix_id, s1_speaker and s2_speaker")
    return speakers


def _normalize_scene_id(scene: str) -> str:
    """Strip leading zeros, since a manifest may store an id as a number."""
    return normalize_unicode(scene).lstrip("0")
