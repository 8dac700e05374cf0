"""Extracts corpus clips from one video of a talking face."""

import math
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...models.constants import FRAME_RATE, SAMPLE_RATE, SAMPLES_PER_FRAME
from .audio_stream import StreamBuffer, iter_audio_blocks, read_audio_start
from .face_tracker import track_landmarks
from .mouth_crop import crop_mouths, has_face
from .video_stream import iter_gray_frames, read_video_start

MAX_GAP_FRAMES = 2 * FRAME_RATE  # without a face; a longer gap is removed, with its audio
MAX_SEGMENT_FRAMES = 20 * FRAME_RATE  # validation and test use whole clips
MIN_FACE_FRAMES = 10  # frames with a face
_SILENCE = 1 / 2**15


class FaceClip(NamedTuple):
    first: int  # its first frame in the video
    audio: np.ndarray  # (frame * 640,), within -1 and 1
    mouths: np.ndarray  # (frame, 96, 96)


class ClipExtractor:
    """Tracks the face in `video`, and finds its usable segments.

    Raises ValueError if there is none.
    """

    def __init__(self, video: Path) -> None:
        self._video, self._start = video, read_video_start(video)
        read_audio_start(video)  # rejects a video without audio before the slow face search
        self._track = track_landmarks(iter_gray_frames(video))
        self.frame_count = len(self._track)
        self.segments = _find_segments(has_face(self._track))
        if not self.segments:
            raise ValueError(
                f"shows a face for less than {MIN_FACE_FRAMES / FRAME_RATE} s at a time"
            )

    def iter_clips(self) -> Iterator[FaceClip]:
        """Yield a clip for each segment that is not silent."""
        audio_buffer, frames, position = (
            StreamBuffer(iter_audio_blocks(self._video, self._start)),
            iter_gray_frames(self._video),
            0,
        )
        for first, stop in self.segments:
            segment_frames = islice(frames, first - position, None)
            mouths, position = (
                np.stack(list(crop_mouths(segment_frames, self._track[first:stop]))),
                stop,
            )
            audio = audio_buffer.read(first * SAMPLES_PER_FRAME, stop * SAMPLES_PER_FRAME)
            missing = len(mouths) * SAMPLES_PER_FRAME - len(audio)
            if missing > SAMPLE_RATE:  # the audio track has ended
                mouths, missing = mouths[: len(audio) // SAMPLES_PER_FRAME], 0
                audio = audio[: len(mouths) * SAMPLES_PER_FRAME]
            if len(mouths) >= MIN_FACE_FRAMES and audio.size and np.ptp(audio) > 2 * _SILENCE:
                audio = np.pad(audio, (0, missing)) / max(1, abs(audio).max())
                yield FaceClip(first, audio, mouths)


def _find_segments(has_face: np.ndarray) -> list[tuple[int, int]]:
    frames = np.flatnonzero(has_face)
    segments = []
    for run in np.split(frames, np.flatnonzero(np.diff(frames) > MAX_GAP_FRAMES + 1) + 1):
        first = 0 if run[0] <= MAX_GAP_FRAMES else run[0]
        stop = len(has_face) if len(has_face) - run[-1] <= MAX_GAP_FRAMES + 1 else run[-1] + 1
        piece_count = math.ceil((stop - first) / MAX_SEGMENT_FRAMES)
        segments += pairwise(np.linspace(first, stop, piece_count + 1).round().astype(int).tolist())
    return [
        (first, stop) for first, stop in segments if has_face[first:stop].sum() >= MIN_FACE_FRAMES
    ]
