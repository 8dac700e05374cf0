"""Indexes directories of room impulse responses and noises, including OpenSLR 26 and 28."""

import re
from pathlib import Path
from typing import Literal

from ...common.files import index_by_stem, list_files
from ...media.decoding import AUDIO_SUFFIXES
from ..clips import MediaFile
from ..settings import SIMULATED, DataSettings, Split
from .file_metadata import inspect_files
from .partitioning import split_sounds

SoundKind = Literal["rirs", "noise"]
SOUND_KINDS: tuple[SoundKind, ...] = ("rirs", "noise")

# OpenSLR 28 has both kinds in one tree. These match the files that are certainly of one kind.
_OPENSLR_NOISE = re.compile(r"/pointsource_noises/|/real_rirs_isotropic_noises/[^/]*_noise_")
_OPENSLR_RIR = re.compile(r"/simulated_rirs[^/]*/|/real_rirs_isotropic_noises/(?!.*_noise_)")
_OPENSLR_ROOM = re.compile(r"(.*Room\d+)/[^/]+")


def get_sound_directory(source: str | None) -> Path | None:
    return None if source is None or source == SIMULATED else Path(source)


def index_sounds(
    kind: SoundKind, settings: DataSettings, cache: Path, errors: list[str], prefix: str = "data."
) -> dict[Split, list[MediaFile]]:
    """Return the files of the setting `kind` by split. `prefix` precedes `kind` in errors."""
    root, groups = get_sound_directory(getattr(settings, kind)), []
    if root and root.is_dir():
        groups = _find_sounds(kind, root, cache, errors, prefix)
    elif root:
        errors.append(
            f"{prefix}{kind}: {root} {'is not a directory' if root.exists() else 'is missing'}"
        )
    return split_sounds(groups, settings)


def _find_sounds(
    kind: SoundKind, root: Path, cache: Path, errors: list[str], prefix: str
) -> list[list[MediaFile]]:
    """Return the files below `root` in unsplittable groups: a room's RIRs, or one file."""
    other_kind = _OPENSLR_NOISE if kind == "rirs" else _OPENSLR_RIR
    relatives = [
        relative
        for relative in list_files(root, errors)
        if not other_kind.search(f"{root.as_posix()}/{relative}")
    ]
    paths = {
        name: f"{root}/{path}" for name, path in index_by_stem(relatives, AUDIO_SUFFIXES).items()
    }
    records = inspect_files(
        "rooms" if kind == "rirs" else "audio", root, paths.values(), cache, errors
    )
    groups: dict[str, list[MediaFile]] = {}
    for name, path in sorted(paths.items()):
        if path not in records:
            continue
        file = MediaFile(name, path, *records[path])
        if file.is_blank:
            errors.append(f"{file.path}: is silent; remove it")
        room = _OPENSLR_ROOM.fullmatch(name)
        groups.setdefault(room[1] if room else name, []).append(file)
    if len(groups) < 3:
        errors.append(
            f"{prefix}{kind}: training, validation and test need one each, but {root} contains "
            f"{len(groups)} usable {'rooms' if kind == 'rirs' else 'noises'} (.wav, .flac); add "
            f"some, or set {prefix}{kind} to simulated"
        )
    return list(groups.values())
