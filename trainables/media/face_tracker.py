"""Tracks one face through a video, with dlib's detector and 68-landmark predictor."""

import functools
import importlib
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...models.constants import FRAME_RATE
from ...search_spaces.errors import BadInput
from ...search_spaces.extras import format_install_command
from .mouth_crop import NO_FACE, has_face, select_key_points
from .video_stream import GrayFrame

_SCAN_INTERVAL_FRAMES = FRAME_RATE  # between full-frame scans, which count the faces
_SEARCH_INTERVAL_FRAMES = 5  # between scans while no face is tracked

# The detector finds faces of 80 pixels or more. These are the shorter side of its input.
_SCAN_SIDE, _FINE_SCAN_SIDE = 360, 900
_TRACKED_FACE_SIDE = 110

# A box is kept while its content has this correlation with the last detection.
_MIN_CORRELATION = 0.95
_THUMBNAIL_PIXELS = 24

_MIN_RELATIVE_FACE_SIZE = 0.6  # of the largest face; a smaller one is in the background
_MAX_MULTI_FACE_FRACTION = 0.25  # of the scans; fewer are a passer-by or false positives
_STATIONARY_SHIFT = 0.5  # of a face's width, between two scans


class _Box(NamedTuple):
    center: complex  # x + iy
    side: float

    def get_corners(self, scale: float = 1.0) -> tuple[int, int, int, int]:
        x, y, half = self.center.real, self.center.imag, scale * self.side / 2
        return round(x - half), round(y - half), round(x + half), round(y + half)


def check_face_tracker_installed() -> None:
    if not (find_spec("dlib") and find_spec("face_recognition_models")):
        raise BadInput(f"face tracking requires an extra: {format_install_command('prepare')}")


def track_landmarks(gray_frames: Iterable[GrayFrame]) -> np.ndarray:
    """Return a landmark track (frame, 6, 2). Raises ValueError if there is no face, or several."""
    tracker = _FaceTracker()
    points = (tracker.track_frame(frame.pixels) for frame in gray_frames)
    track = np.fromiter(points, np.dtype((float, NO_FACE.shape)))
    if not has_face(track).any():
        raise ValueError("no face was detected")
    if _has_several_talkers(tracker.scans):
        raise ValueError("shows several faces of similar size; crop it to the speaker's")
    track[_is_background_face(track)] = NO_FACE
    return track


def _has_several_talkers(scans: list[list[_Box]]) -> bool:
    """Return whether a second face is frequent, or recurs at one position."""
    multi_face_scans = [faces for faces in scans if len(faces) > 1]
    if len(multi_face_scans) > _MAX_MULTI_FACE_FRACTION * len(scans):
        return True
    centres = np.array([face.center for faces in scans for face in faces])

    def is_stationary(face: _Box) -> bool:
        return len(centres[abs(centres - face.center) < _STATIONARY_SHIFT * face.side]) > 1

    return any(sum(map(is_stationary, faces)) > 1 for faces in multi_face_scans)


def _is_background_face(track: np.ndarray) -> np.ndarray:
    """Return a mask (frame,) of small off-center faces, tracked while the speaker is hidden."""
    widths, positions = np.linalg.norm(np.ptp(track, axis=1), axis=1), track.mean(axis=1)
    median_width = np.nanmedian(widths)
    is_offset = np.linalg.norm(positions - np.nanmedian(positions, axis=0), axis=1) > median_width
    return is_offset & (widths < _MIN_RELATIVE_FACE_SIZE * median_width)


class _FaceTracker:
    """Tracks a face. Detection is the main cost, so it runs only where the frame has changed."""

    def __init__(self) -> None:
        self.scans: list[list[_Box]] = []  # the faces of similar size, in each scan that found any
        self._frame = -1
        self._box: _Box | None = None
        self._last: _Box | None = None  # kept after a loss, to select the same face again
        self._thumbnail = np.zeros(_THUMBNAIL_PIXELS**2)

    def track_frame(self, pixels: np.ndarray) -> np.ndarray:
        self._frame += 1
        image = Image.fromarray(pixels)
        is_scan_due = (
            self._frame % (_SCAN_INTERVAL_FRAMES if self._box else _SEARCH_INTERVAL_FRAMES) == 0
        )
        if is_scan_due or (
            self._box and _compute_thumbnail(image, self._box) @ self._thumbnail < _MIN_CORRELATION
        ):
            self._box = self._find_face(image, is_full_scan=is_scan_due)
            if self._box:
                self._last, self._thumbnail = self._box, _compute_thumbnail(image, self._box)
        if self._box is None:
            return NO_FACE
        dlib, _, predictor = _load_dlib_models()
        shape = predictor(pixels, dlib.rectangle(*self._box.get_corners()))
        return select_key_points(np.array([(point.x, point.y) for point in shape.parts()]))

    def _find_face(self, image: Image.Image, is_full_scan: bool) -> _Box | None:
        last, faces = self._last, []
        if last and not is_full_scan:
            faces = _detect_faces(
                image, last.get_corners(scale=1.7), _TRACKED_FACE_SIDE / last.side
            )
        faces = faces or self._scan_frame(image)
        if last:
            return min(faces, key=lambda face: abs(face.center - last.center), default=None)
        return max(faces, key=lambda face: face.side, default=None)

    def _scan_frame(self, image: Image.Image) -> list[_Box]:
        region, side, faces = (0, 0, *image.size), min(image.size), []
        scale, fine_scale = min(_SCAN_SIDE / side, 1), min(_FINE_SCAN_SIDE / side, 2)
        if self._box:  # at a scale that resolves this face and any of similar size
            faces = _detect_faces(
                image, region, min(_TRACKED_FACE_SIDE / self._box.side, fine_scale)
            )
        faces = faces or _detect_faces(image, region, scale)
        if not faces and self._frame % _SCAN_INTERVAL_FRAMES == 0:
            faces = _detect_faces(image, region, fine_scale)
        if faces:
            largest = max(face.side for face in faces)
            faces = [face for face in faces if face.side >= _MIN_RELATIVE_FACE_SIZE * largest]
            self.scans.append(faces)
        return faces


def _detect_faces(
    image: Image.Image, region: tuple[int, int, int, int], scale: float
) -> list[_Box]:
    part = image.crop(region)
    part = part.resize(
        (round(part.width * scale), round(part.height * scale)), Image.Resampling.BILINEAR
    )
    _, detector, _ = _load_dlib_models()
    return [
        _Box(
            complex(*region[:2]) + complex(detection.dcenter().x, detection.dcenter().y) / scale,
            detection.width() / scale,
        )
        for detection in detector(np.array(part))
    ]


def _compute_thumbnail(image: Image.Image, box: _Box) -> np.ndarray:
    """Return a zero-mean, unit-norm thumbnail of `box`, so that a dot product is a correlation."""
    small = image.crop(box.get_corners()).resize(
        (_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS), Image.Resampling.BOX
    )
    pixels = np.asarray(small, float).ravel()
    pixels -= pixels.mean()
    return pixels / (np.linalg.norm(pixels) or 1)


@functools.cache
def _load_dlib_models() -> tuple[Any, Any, Any]:
    dlib = importlib.import_module("dlib")
    # Located without importing it, since the package's code needs pkg_resources.
    package: Any = find_spec("face_recognition_models")
    file = Path(package.origin).parent / "models" / "shape_predictor_68_face_landmarks.dat"
    return dlib, dlib.get_frontal_face_detector(), dlib.shape_predictor(str(file))
