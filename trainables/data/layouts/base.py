"""The result of listing a dataset: its entries, with their speakers, files and splits."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..settings import Split

_SPELLINGS: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training", "tr"),
    "validation": ("validation", "valid", "val", "dev", "cv"),
    "test": ("test", "testing", "tt"),
}
SPLIT_NAMES: dict[str, Split] = {
    name: split for split, names in _SPELLINGS.items() for name in names
}


class ClipEntry(NamedTuple):
    name: str  # unique in its dataset, and independent of the dataset's location
    speaker: str
    audio: str
    video: str
    text: str | None = None
    landmarks: str | None = None  # with these, the video shows a whole face


class MixtureEntry(NamedTuple):
    name: str
    audio: str
    clips: tuple[ClipEntry, ClipEntry]
    has_reference: bool = True  # if not, each clip's audio is the mixture


Entry = ClipEntry | MixtureEntry


@dataclass(frozen=True)
class DatasetListing:
    root: Path  # of the whole dataset, whichever level was given
    # Sorted by name; under None if the dataset has no splits.
    parts: dict[Split | None, list[Entry]]
    has_official_splits: bool = False  # a benchmark's splits are kept even if they overlap
    allows_shorter_audio: bool = False  # the audio may end before the video
    notes: list[str] = field(default_factory=list)  # for the report
    has_speaker_names: bool = True  # if not, a video or a face is used as the speaker
    max_ratio_db: float = 0  # between the sources of its training mixtures, if their names give it


def get_clips(entry: Entry) -> tuple[ClipEntry, ...]:
    return entry.clips if isinstance(entry, MixtureEntry) else (entry,)
