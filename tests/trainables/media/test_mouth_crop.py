import os
import pickle

import av
import numpy as np
import pytest

from avsweep.trainables.media.mouth_crop import ANCHORS, MEAN_FACE, MOUTH, crop_video_with_landmarks

MOUTH_AT = 129 + 158j


def draw_face(factor, offset):
    """Return the moved mean face's landmarks, and a frame with a spot 20 right of the mouth."""
    points = np.zeros(68, complex)
    points[ANCHORS], points[MOUTH] = MEAN_FACE, MOUTH_AT
    points, spot = factor * points + offset, factor * (MOUTH_AT + 20 - 10j) + offset
    y, x = np.mgrid[:256, :256]
    frame = 30 + 200 * np.exp(-((abs(x + 1j * y - spot) / abs(4 * factor)) ** 2))
    return np.stack([points.real, points.imag], 1).astype(np.float32), frame.astype(np.uint8)


def write_scene(directory, frames, landmarks, rate=25, protocol=4):
    with av.open(directory / "s1.mp4", "w") as container:
        stream = container.add_stream("libx264", rate, {"crf": "5"}, width=256, height=256)
        for frame in frames:
            rgb = av.VideoFrame.from_ndarray(np.dstack([frame] * 3), "rgb24")
            container.mux(stream.encode(rgb))
        container.mux(stream.encode())
    (directory / "s1.pkl").write_bytes(pickle.dumps(landmarks, protocol))
    return directory / "s1.mp4", directory / "s1.pkl"


def locate_spots(mouths):
    return np.array([np.unravel_index(mouth.argmax(), mouth.shape) for mouth in mouths])


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_rotated_and_scaled_face_is_aligned_to_mean_face(tmp_path, protocol):
    landmarks, frame = draw_face(0.7 * np.exp(0.4j), 70 - 10j)
    mouths = crop_video_with_landmarks(
        *write_scene(tmp_path, [frame] * 5, [landmarks] * 5, 25, protocol)
    )
    assert (mouths.shape, mouths.dtype) == ((5, 96, 96), np.uint8)
    assert abs(locate_spots(mouths) - [38, 68]).max() <= 1
    assert np.median(mouths) == pytest.approx(30, abs=2)  # gray has the full range


@pytest.mark.parametrize("rate", [25, 30, 60])
def test_crop_follows_a_moving_mouth_through_gaps_at_any_rate(tmp_path, rate):
    landmarks, frames = zip(*(draw_face(1, 40 * n / rate - 20) for n in range(rate)), strict=True)
    landmarks = [None if 5 < n < 15 else points for n, points in enumerate(landmarks)]
    mouths = crop_video_with_landmarks(*write_scene(tmp_path, frames, landmarks, rate))
    assert len(mouths) == 25
    assert abs(locate_spots(mouths) - [38, 68]).max() <= 1


def test_rotation_is_averaged_over_twelve_frames(tmp_path):
    upright, frame = draw_face(1, 0)
    turned, _ = draw_face(1j, MOUTH_AT * (1 - 1j))
    mouths = crop_video_with_landmarks(
        *write_scene(tmp_path, [frame] * 30, [upright] * 15 + [turned] * 15)
    )
    changed = (abs(mouths.astype(int) - mouths[0]).max(axis=(1, 2)) > 20).tolist()
    assert changed.index(True) == 4


class CodeRunningPickle:
    def __reduce__(self):
        return os.getcwd, ()


@pytest.mark.parametrize(
    ("landmarks", "cause"),
    [
        ([CodeRunningPickle()], "refers to .*getcwd"),
        ([np.ones((5, 2))] * 10, r"shape \(5, 2\)"),
        ([draw_face(1, 0)[0]] * 20, "10 frames, but there are landmarks for 20"),
    ],
)
def test_invalid_landmarks_are_rejected(tmp_path, landmarks, cause):
    with pytest.raises(ValueError, match=cause):
        crop_video_with_landmarks(*write_scene(tmp_path, [draw_face(1, 0)[1]] * 10, landmarks))


@pytest.mark.parametrize("landmarks", [[], [None] * 10, [np.zeros((68, 2))] * 10])
def test_face_without_landmarks_gives_black_frames(tmp_path, landmarks):
    mouths = crop_video_with_landmarks(*write_scene(tmp_path, [draw_face(1, 0)[1]] * 10, landmarks))
    assert mouths.shape == (10, 96, 96) and not mouths.any()
