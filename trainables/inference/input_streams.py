"""Streams a mixture and its face videos from files, aligned to the mixture's clock."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from ...models.constants import FRAME_RATE
from ...search_spaces.errors import BadInput, prefix_errors
from ..media.audio_stream import iter_audio_blocks, read_audio_start
from ..media.decoding import MOUTH_PIXELS, is_array, read_mouth, read_mouth_video
from ..media.face_tracker import check_face_tracker_installed, track_landmarks
from ..media.mouth_crop import crop_mouths, has_face, read_landmark_track, resample_landmarks
from ..media.video_stream import (
    has_video,
    iter_gray_frames,
    open_container,
    read_duration,
    read_first_frame,
    read_video_start,
)

MAX_MOUTH_PIXELS = 128  # a square video up to this size is a mouth clip, and not a whole face
_LENGTH_TOLERANCE_SECONDS = 0.5


def check_lengths_match(face_seconds: float, mixture_seconds: float) -> None:
    if abs(face_seconds - mixture_seconds) > _LENGTH_TOLERANCE_SECONDS:
        raise BadInput(
            f"is {face_seconds:.2f} s long, but the mixture is {mixture_seconds:.2f} s; cut both "
            "from the same segment"
        )


def find_landmark_file(video: Path) -> Path | None:
    return next(filter(Path.exists, map(video.with_suffix, (".pkl", ".PKL"))), None)


class Recording:
    """A mixture and its faces. All files start together; a video's own audio keeps its offset."""

    def __init__(
        self, mixture: Path, faces: Sequence[Path], validate_lips: Callable[[np.ndarray], None]
    ) -> None:
        """Validate the files as far as possible without decoding whole videos."""
        self._mixture = mixture
        with _wrap_read_errors(mixture):
            self._start, self.seconds = read_audio_start(mixture), read_duration(mixture, "audio")
            with open_container(mixture) as container:
                skip = self._start - read_video_start(mixture) if has_video(container) else 0.0
        self._faces = [_FaceStream(path, skip) for path in faces]
        for face in self._faces:
            with prefix_errors(face.path):
                validate_lips(face.sample)
                if not face.path.samefile(mixture):
                    check_lengths_match(face.seconds, self.seconds)

    def iter_audio(self) -> Iterator[np.ndarray]:
        with _wrap_read_errors(self._mixture):
            yield from iter_audio_blocks(self._mixture, self._start)

    def get_lip_streams(self) -> list[Iterator[np.ndarray]]:
        return [face.iter_blocks() for face in self._faces]

    def get_missing_faces(self) -> list[Path]:
        """Return the faces whose landmarks are empty. Valid once the lip streams have been read."""
        return [face.path for face in self._faces if face.is_missing]


class _FaceStream:
    def __init__(self, path: Path, skip: float) -> None:
        self.path, self._skip, self.is_missing = path, skip, False
        self._array, self._landmarks = None, find_landmark_file(path)
        with _wrap_read_errors(path):
            if is_array(path.name):
                array = read_mouth(path)
                frames = np.arange(round(skip * FRAME_RATE), len(array)).clip(min=0)
                self.sample = self._array = array[frames]
                self.seconds = len(frames) / FRAME_RATE
                return
            frame = read_first_frame(path)
            self.sample = np.zeros((1, MOUTH_PIXELS, MOUTH_PIXELS), np.uint8)
            self.seconds = read_duration(path, "video") - skip
            self._is_mouth = frame.width == frame.height <= MAX_MOUTH_PIXELS
            if not (self._is_mouth or self._landmarks):
                check_face_tracker_installed()

    def iter_blocks(self) -> Iterator[np.ndarray]:
        if self._array is not None:
            yield self._array
            return
        with _wrap_read_errors(self.path):
            yield from (mouth[None] for mouth in self._iter_mouths())

    def _iter_mouths(self) -> Iterable[np.ndarray]:
        path, skip = self.path, self._skip
        if self._landmarks:
            source_indexes = [frame.source_index for frame in iter_gray_frames(path, skip)]
            track = resample_landmarks(read_landmark_track(self._landmarks), source_indexes)
            self.is_missing = not has_face(track).any()
            return crop_mouths(iter_gray_frames(path, skip, square_pixels=False), track)
        if not self._is_mouth:
            return crop_mouths(
                iter_gray_frames(path, skip), track_landmarks(iter_gray_frames(path, skip))
            )
        return read_mouth_video(path, skip)


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    with prefix_errors(path):
        try:
            yield
        except (ValueError, OSError, EOFError, BadZipFile, zlib.error) as error:
            raise BadInput(getattr(error, "strerror", None) or error) from None
