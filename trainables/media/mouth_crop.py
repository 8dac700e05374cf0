"""Crops mouths from faces as AV-HuBERT does, which pretrained front ends expect.

A landmark track is (frame, 6, 2): five anchors and the center of the mouth as (x, y), or NaN
where no face was detected.
"""

import codecs
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.ndimage import affine_transform

from .decoding import MOUTH_PIXELS
from .video_stream import GrayFrame, iter_gray_frames

ANCHORS = [33, 36, 39, 42, 45]  # under the nose, and the corners of the eyes
MOUTH = slice(48, 68)
NO_FACE = np.full((len(ANCHORS) + 1, 2), np.nan)

_ALLOWED_GLOBALS = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
    ("numpy.core.numeric", "_frombuffer"): np.empty(0).__reduce_ex__(5)[0],
    ("_codecs", "encode"): codecs.encode,  # protocol 2 stores bytes as text
}

SMOOTHED_FRAMES = 12
LANDMARK_COUNT_TOLERANCE = 2  # decoders disagree about a video's last frames

# The anchors of the mean face in a 256x256 image, as x + iy. A similarity transform is then a
# complex factor and an offset.
MEAN_FACE = np.array(
    [128.870 + 137.303j, 92.522 + 94.369j, 112.772 + 94.944j, 145.525 + 94.535j, 166.677 + 93.566j]
)


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return _ALLOWED_GLOBALS[module.replace("numpy._core.", "numpy.core."), name]
        except KeyError:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}") from None


def select_key_points(landmarks: np.ndarray) -> np.ndarray:
    """Reduce `landmarks` (68, 2) to five anchors and the center of the mouth, (6, 2)."""
    return np.vstack([landmarks[ANCHORS], landmarks[MOUTH].mean(axis=0)])


def read_landmark_track(path: Path) -> np.ndarray:
    """Read a pickled list with a (68, 2) array or None for each frame. No pickled code is run."""
    try:
        with path.open("rb") as file:
            frames = list(_ArrayUnpickler(file).load())
        faces = [None if face is None else np.asarray(face, float) for face in frames]
    except OSError as error:
        raise ValueError(f"{path.name} cannot be read: {error.strerror}") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"{path.name} is not a pickled list of arrays: {error}") from None
    if shapes := {face.shape for face in faces if face is not None} - {(68, 2)}:
        raise ValueError(f"{path.name} contains landmarks of shape {min(shapes)}; expected (68, 2)")
    rows = [NO_FACE if face is None else select_key_points(face) for face in faces]
    return np.array(rows).reshape(-1, *NO_FACE.shape)


def has_face(track: np.ndarray) -> np.ndarray:
    """Return a mask (frame,) of detected faces. Some trackers write zeros for a lost face."""
    return np.isfinite(track).all(axis=(1, 2)) & (track != track[:, :1]).any(axis=(1, 2))


def fill_track_gaps(track: np.ndarray) -> np.ndarray:
    """Interpolate missing rows linearly, so that the video stays in sync with the audio."""
    frames, is_detected = np.arange(len(track)), has_face(track)
    return np.apply_along_axis(
        lambda x: np.interp(frames, frames[is_detected], x[is_detected]), 0, track
    )


def crop_video_with_landmarks(video: Path, landmarks: Path) -> np.ndarray:
    """Return grayscale uint8 mouths (frame, 96, 96) at 25 fps, or raise ValueError."""
    track, gray_frames = (
        read_landmark_track(landmarks),
        list(iter_gray_frames(video, square_pixels=False)),
    )
    track = resample_landmarks(track, [gray_frame.source_index for gray_frame in gray_frames])
    return np.stack(list(crop_mouths(gray_frames, track)))


def resample_landmarks(track: np.ndarray, source_indexes: list[int]) -> np.ndarray:
    """Select the rows of `track`, which has one per source frame, at `source_indexes`."""
    frame_count = source_indexes[-1] + 1 if source_indexes else 0
    if not has_face(track).any():  # a tracker that finds no face may write no rows
        track = np.broadcast_to(NO_FACE, (frame_count, *NO_FACE.shape))
    if not frame_count or abs(
        len(track) - frame_count
    ) > LANDMARK_COUNT_TOLERANCE + frame_count // len(source_indexes):
        raise ValueError(f"has {frame_count} frames, but there are landmarks for {len(track)}")
    return track[np.minimum(source_indexes, len(track) - 1)]


def crop_mouths(gray_frames: Iterable[GrayFrame], track: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a (96, 96) crop for each row of `track`, consuming as many `gray_frames`.

    A track without any face gives black frames, which also represent missing video in training.
    """
    if not has_face(track).any():
        yield from np.zeros((len(track), MOUTH_PIXELS, MOUTH_PIXELS), np.uint8)
        return
    points = fill_track_gaps(track) @ np.array([1, 1j])
    last_window = max(0, len(points) - SMOOTHED_FRAMES)
    for frame, gray_frame in zip(range(len(points)), gray_frames, strict=False):
        start = min(frame, last_window)
        anchors = points[start : start + SMOOTHED_FRAMES, :-1].mean(axis=0)
        yield _warp_mouth(gray_frame.pixels, anchors, points[frame, -1])


def _warp_mouth(pixels: np.ndarray, anchors: np.ndarray, mouth: complex) -> np.ndarray:
    centered = anchors - anchors.mean()
    factor = np.vdot(centered, MEAN_FACE) / np.vdot(centered, centered)
    offset = MEAN_FACE.mean() - factor * anchors.mean()
    corner = np.round(factor * mouth + offset) - MOUTH_PIXELS // 2 * (1 + 1j)
    # Only the crop is warped: its pixel z is at `origin + step * z` in the frame.
    step, origin = 1 / factor, (corner - offset) / factor
    matrix = [[step.real, step.imag, origin.imag], [-step.imag, step.real, origin.real]]
    return affine_transform(pixels, matrix, output_shape=(MOUTH_PIXELS, MOUTH_PIXELS), order=1)
