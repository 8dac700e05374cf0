"""LRS2-, LRS3- and VoxCeleb2-2Mix: `audio/wav16k/min/{tr,cv,tt}/{mix,s1,s2}` and `mouths`."""

import re
from collections.abc import Callable, Container, Iterable
from pathlib import Path

from ...common.files import index_by_stem, list_files
from ...media.decoding import AUDIO_SUFFIXES, MOUTH_SUFFIXES
from ..settings import Split
from .base import SPLIT_NAMES, ClipEntry, DatasetListing, Entry, MixtureEntry, get_clips
from .parsing import find_directories, list_children

KINDS = ("mix", "s1", "s2")
LEVELS = re.compile("|".join(["audio", "wav16k", "min", *SPLIT_NAMES]))

_VOXCELEB_CLIP = re.compile(r"id\d{5}_.{11}_\d{5}")
_NUMBERED_CLIP = re.compile(r".+_\d+")
_GAIN = re.compile(r"_[-+]?\d+(?:\.\d*)?(?:e[-+]?\d+)?(?=_|$)")


def list_two_mix(path: Path, errors: list[str]) -> DatasetListing | None:
    start = path.parent if path.name.lower() == "mix" else path
    directories = list(find_directories(start, LEVELS, _is_split_directory))
    if not directories:
        return None
    candidates = (
        list_children(directory).get("mouths")
        for directory in (directories[0], *directories[0].parents[:5])
    )
    mouth_directory = next(filter(None, candidates), None)
    if mouth_directory is None:
        errors.append(
            f"{path}: contains mixtures, but there is no `mouths` directory in or above it"
        )
        return DatasetListing(path, {})
    mouths = _index_paths(mouth_directory, MOUTH_SUFFIXES, errors)

    def iter_entries(directory: Path) -> Iterable[MixtureEntry]:
        kinds = [list_children(directory).get(kind, directory / kind) for kind in KINDS]
        mixtures, *sources = (_index_paths(kind, AUDIO_SUFFIXES, errors) for kind in kinds)
        for name in sorted(mixtures | sources[0] | sources[1]):
            # A missing file keeps its expected path, and is reported as missing later.
            mixture, *audios = (
                paths.get(name) or f"{kind}/{name}.wav"
                for paths, kind in zip((mixtures, *sources), kinds, strict=True)
            )
            if clips := _parse_clip_names(name, mouths):
                videos = [mouths.get(clip) or f"{mouth_directory}/{clip}.npz" for clip in clips]
                yield build_mixture_entry(mixture, name, clips, audios, videos)
            else:
                errors.append(f"{mixture}: is not named <clip>_<gain>_<clip>_<gain>")

    return build_listing(mouth_directory.parent, directories, iter_entries, errors)


def build_listing(
    root: Path,
    directories: Iterable[Path],
    list_entries: Callable[[Path], Iterable[MixtureEntry]],
    errors: list[str],
) -> DatasetListing:
    """Build the listing from `directories`, one for each split."""
    parts: dict[Split | None, list[Entry]] = {}
    for directory in directories:
        part, error_count = SPLIT_NAMES.get(directory.name.lower()), len(errors)
        if part in parts:
            errors.append(f"{directory}: is a second {part} split; give the path of only one")
        elif entries := sorted(list_entries(directory), key=lambda entry: entry.name):
            parts[part] = list(entries)
        elif len(errors) == error_count:
            errors.append(f"{directory}: contains no mixtures")
    first_entries = (entry for part in parts.values() for entry in part[:1])
    by_video = not any(_VOXCELEB_CLIP.search(entry.name) for entry in first_entries)
    notes = [f"In {root.name}, a clip's video stands in for its speaker."] if by_video else []
    max_ratio_db = max(map(_parse_ratio_db, parts.get("train", [])), default=0)
    return DatasetListing(root, parts, True, True, notes, not by_video, max_ratio_db)


def _parse_ratio_db(mixture: Entry) -> float:
    """Return the difference of the gains in `<clip>_<gain>_<clip>_<gain>`, or 0 for other names."""
    first, second = (clip.name for clip in get_clips(mixture))
    gains = mixture.name.rpartition("/")[2].removeprefix(f"{first}_").partition(f"_{second}_")[::2]
    if not all(_GAIN.fullmatch(f"_{gain}") for gain in gains):
        return 0
    return abs(float(gains[0]) - float(gains[1]))


def build_mixture_entry(
    mixture: str, name: str, clips: Iterable[str], audios: Iterable[str], videos: Iterable[str]
) -> MixtureEntry:
    first, second = (
        ClipEntry(clip, _parse_speaker(clip), audio, video)
        for clip, audio, video in zip(clips, audios, videos, strict=True)
    )
    return MixtureEntry(name, mixture, (first, second))


def _is_split_directory(directory: Path) -> bool:
    # A corpus may have speakers called s1 and s2, and a challenge directory has a `mix`.
    children = list_children(directory)
    return (
        "mix" in children and not children.keys().isdisjoint(KINDS[1:]) and children["mix"].is_dir()
    )


def _index_paths(directory: Path, suffixes: tuple[str, ...], errors: list[str]) -> dict[str, str]:
    relatives = index_by_stem(list_files(directory, errors), suffixes)
    return {name: f"{directory}/{relative}" for name, relative in relatives.items()}


def _parse_speaker(clip: str) -> str:
    return clip[:7] if _VOXCELEB_CLIP.fullmatch(clip) else clip.rpartition("_")[0] or clip


def _parse_clip_names(name: str, mouths: Container[str]) -> list[str] | None:
    """Split a mixture's `name` into two clip ids, which can contain `_`. Prefer ids in `mouths`."""
    if len(clips := _VOXCELEB_CLIP.findall(name)) == 2:
        return clips
    gains = list(_GAIN.finditer(name))
    if not gains or gains[-1].end() != len(name):
        return None
    parses = [[name[: gain.start()], name[gain.end() + 1 : gains[-1].start()]] for gain in gains]

    def score_parse(clips: list[str]) -> tuple[int, ...]:
        numbered = sum(bool(_NUMBERED_CLIP.fullmatch(clip)) for clip in clips)
        return sum(clip in mouths for clip in clips), numbered, -abs(len(clips[0]) - len(clips[1]))

    return max(filter(all, parses), key=score_parse, default=None)
