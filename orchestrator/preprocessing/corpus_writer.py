"""Writes the output corpus. A video's record is written last, and marks it as finished."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import soundfile
from filelock import FileLock, Timeout

from ...models.constants import FRAME_RATE, SAMPLE_RATE
from ...search_spaces.errors import BadInput
from ...trainables.common.files import remove_with_temporary_files, write_atomically
from ...trainables.media.clip_extraction import ClipExtractor
from ..storage.filesystem import LocalFileSystem
from ..storage.hashing import hash_json
from ..storage.work_directory import check_format_version, write_format_version
from .video_discovery import Video

AUDIO_SUFFIX, MOUTHS_SUFFIX = ".wav", ".npz"


@dataclass
class VideoRecord:
    """The outcome for one video. The field names are stored in `.prepare/videos/`."""

    folder: str
    video: str  # relative to `folder`, which may have moved since
    name: str
    stamp: list[int] | None  # the video's size and mtime; None while its clips are being written
    clips: dict[str, int] = field(default_factory=dict)  # frame counts by clip name
    left_out: list[str] = field(default_factory=list)  # why the video or a segment of it is omitted

    def is_current(self, directory: Path, video: Video) -> bool:
        """Return whether the clips were extracted from the current content of `video`."""
        path, recorded_path = directory / video.relative, Path(self.folder, self.video)
        if not (path.exists() and self.stamp):
            return False
        has_other_source = self.folder != str(directory) and recorded_path.exists()
        if has_other_source and recorded_path.stat().st_size != path.stat().st_size:
            raise BadInput(f"the clips of {path} would replace those of {recorded_path}; rename it")
        return (self.video, self.stamp) == (video.relative, _get_stat_signature(path))


class CorpusWriter:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._state = LocalFileSystem(root / ".prepare")

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        check_format_version(LocalFileSystem(self.root))
        other_files = (path for path in self.root.glob("*") if not path.name.startswith("."))
        if not self._state.root.exists() and any(other_files):
            raise BadInput(f"{self.root} contains other files; expected a new or empty directory")
        write_format_version(self._state)
        try:
            with FileLock(self._state.root / "lock", timeout=0):
                yield
        except Timeout:
            raise BadInput(f"{self.root} is already being prepared") from None

    def read_records(self) -> dict[str, VideoRecord]:
        """Return, by `Video.name`, the records of finished videos whose clips all exist."""
        names = (name for name in self._state.list_files("videos") if name.endswith(".json"))
        records = (VideoRecord(**self._state.read_json(name)) for name in names)
        return {
            record.name: record
            for record in records
            if record.stamp and all(file.exists() for file in self._list_files(record))
        }

    def add_video(self, directory: Path, video: Video) -> VideoRecord:
        """Extract the clips of `video`.

        Invalid content is recorded; an OSError is raised, for a retry.
        """
        path, record_name = directory / video.relative, self._get_record_name(video)
        path.open("rb").close()
        record = VideoRecord(str(directory), video.relative, video.name, _get_stat_signature(path))
        if previous := self._state.read_json(record_name):
            self._remove_clips(VideoRecord(**previous))
        try:
            self._write_clips(ClipExtractor(path), record, record_name)
        except ValueError as error:
            self._remove_clips(record)
            record.clips, record.left_out = {}, [str(error)]
        self._state.write_json(record_name, asdict(record))
        return record

    def _write_clips(self, extractor: ClipExtractor, record: VideoRecord, record_name: str) -> None:
        names = {
            first: f"{record.name}@{first:06d}" if len(extractor.segments) > 1 else record.name
            for first, _ in extractor.segments
        }
        # Recorded first, so that the next run can delete the files that a kill leaves.
        planned = {"stamp": None, "clips": dict.fromkeys(names.values(), 0)}
        self._state.write_json(record_name, asdict(record) | planned)
        frame_counts = {}
        for first, audio, mouths in extractor.iter_clips():
            name = names[first]
            with write_atomically(self.root / f"{name}{MOUTHS_SUFFIX}") as file:
                np.savez_compressed(file, data=mouths)
            with write_atomically(self.root / f"{name}{AUDIO_SUFFIX}") as file:
                soundfile.write(file, audio, SAMPLE_RATE, "PCM_16", format="WAV")
            record.clips[name] = frame_counts[first] = len(mouths)
        if not frame_counts:
            raise ValueError("its audio is silent")
        record.left_out = list(_iter_omissions(extractor, frame_counts))

    def _remove_clips(self, record: VideoRecord) -> None:
        for file in self._list_files(record):
            remove_with_temporary_files(file)

    def _list_files(self, record: VideoRecord) -> list[Path]:
        return [
            self.root / f"{name}{suffix}"
            for name in record.clips
            for suffix in (AUDIO_SUFFIX, MOUTHS_SUFFIX)
        ]

    def _get_record_name(self, video: Video) -> str:
        return f"videos/{hash_json(video.name)}.json"


def _get_stat_signature(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns]


def _iter_omissions(extractor: ClipExtractor, frame_counts: dict[int, int]) -> Iterator[str]:
    def format_span(first: int, stop: int) -> str:
        return f"from {first / FRAME_RATE:.2f} s to {stop / FRAME_RATE:.2f} s"

    previous_stop = 0
    for first, stop in [*extractor.segments, (extractor.frame_count, extractor.frame_count)]:
        if first > previous_stop:
            yield f"no face {format_span(previous_stop, first)}"
        if (audio_stop := first + frame_counts.get(first, 0)) < stop:
            yield f"no sound {format_span(audio_stop, stop)}"
        previous_stop = stop
