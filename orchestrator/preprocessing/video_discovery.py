"""Finds the videos below a directory, and infers each one's speaker."""

import re
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...search_spaces.errors import BadInput
from ...trainables.common.files import list_files, normalize_unicode

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".flv", ".wmv", ".3gp", ".ogv", ".mxf"),
)
SPEAKER_HINT = "move it into a directory named after its speaker, or name it SPEAKER_anything"

# The file name prefixes of cameras and phones.
_CAMERA_PREFIX = re.compile(r"img|vid|video|mvi|mov|dsc|dji|pxl|win|20\d\d(-?\d\d-?\d\d.*)?", re.I)


class Video(NamedTuple):
    relative: str
    speaker: str | None
    name: str  # of its clips in the corpus, without a suffix


def find_videos(root: Path) -> list[Video]:
    errors: list[str] = []
    all_paths = [PurePosixPath(relative) for relative in list_files(root, errors)]
    if errors:
        raise BadInput("\n".join(errors))
    paths = [path for path in all_paths if path.suffix.lower() in VIDEO_SUFFIXES]
    if not paths:
        raise BadInput(f"{root} contains no videos ({', '.join(VIDEO_SUFFIXES)})")
    videos = [_parse_video_path(path) for path in paths]
    if not any(video.speaker for video in videos):
        raise BadInput(
            f"cannot infer the speaker of any video in {root}, such as {paths[0]}: {SPEAKER_HINT}"
        )
    return _deduplicate_names(videos)


def describe_speakers(videos: list[Video]) -> str:
    counts = Counter(video.speaker for video in videos if video.speaker)
    in_directories = {"/" in video.relative for video in videos if video.speaker}
    origins = [
        "the subdirectories" if is_nested else "the start of the file names"
        for is_nested in in_directories
    ]
    entries = [f"{speaker} ({count})" for speaker, count in sorted(counts.items())]
    suffix = f" and {len(entries) - 12} more" if len(entries) > 12 else ""
    return f"Speakers, from {' and '.join(origins)}: {', '.join(entries[:12])}{suffix}"


def _parse_video_path(path: PurePosixPath) -> Video:
    name = normalize_unicode(str(path.with_suffix("")))
    if "/" in name:
        return Video(str(path), name.partition("/")[0], name)
    prefix, separator, _ = name.partition("_" if "_" in name else "-")
    speaker = prefix.strip()
    if not (separator and speaker) or _CAMERA_PREFIX.fullmatch(speaker):
        return Video(str(path), None, name)
    return Video(str(path), speaker, f"{speaker}/{name}")


def _deduplicate_names(videos: list[Video]) -> list[Video]:
    """Add a suffix to names that differ only in extension or case, such as a.mp4 and A.MOV."""
    name_counts: Counter[str] = Counter()
    distinct = []
    for video in videos:
        name_counts[video.name.casefold()] += 1
        count = name_counts[video.name.casefold()]
        distinct.append(video._replace(name=f"{video.name}~{count}") if count > 1 else video)
    return distinct
