"""Files that are easy to misread, through training's readers and those of `separate`."""

import hashlib
import os
import pickle

import av
import numpy as np
import pytest
import soundfile

from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.data.datasets import EvaluationDataset
from avsweep.trainables.inference.input_streams import Recording
from avsweep.trainables.media.decoding import read_audio, read_mouth

FRAMES = np.kron(
    np.random.default_rng(0).integers(256, size=(12, 6, 6), dtype=np.uint8), np.ones((16, 16), "u1")
)


def write_video(path, frames, rate=25, **orientation):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate, {"qp": "1", "preset": "ultrafast"})
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:]
        if orientation:
            stream.set_display_rotation(**orientation)
        for frame in frames:
            image = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "gray")
            container.mux(stream.encode(image))
        container.mux(stream.encode())


def read_as_recording(audio, face):
    recording = Recording(audio, [face], lambda lips: None)
    return np.concatenate(list(recording.iter_audio())), np.concatenate(
        list(recording.get_lip_streams()[0])
    )


def find_mouth(corpus, path):
    clips = (
        clip for split_data in corpus.build_index().splits.values() for clip in split_data.clips
    )
    return next(clip.mouth for clip in clips if clip.mouth.path == str(path))


def has_plain_digest(corpus, path):
    """Return whether avsweep 0.2.0's trainings on this file are still reused."""
    return find_mouth(corpus, path).digest == hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize(("lowest", "highest"), [(0, 1), (0, 1.014), (-0.02, 1.1)])
def test_unit_range_frames_may_overshoot(corpus, lowest, highest):
    path, stored = corpus.root / "s0/c0.npy", FRAMES / 255
    stored[0, 0, :2] = lowest, highest
    np.save(path, stored)
    np.testing.assert_array_equal(read_mouth(path)[1:], FRAMES[1:])
    assert has_plain_digest(corpus, path) == (highest == 1)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_display_matrix_is_applied_by_both_readers(corpus, degrees, mirrored):
    (corpus.root / "s0/c0.npy").unlink()
    path, stored = corpus.root / "s0/c0.mp4", FRAMES[:, :, ::-1] if mirrored else FRAMES
    write_video(path, np.rot90(stored, -degrees // 90, (1, 2)), degrees=degrees, hflip=mirrored)
    assert np.abs(read_mouth(path).astype(int) - FRAMES).mean() < 2
    _, lips = read_as_recording(path.with_suffix(".wav"), path)
    np.testing.assert_array_equal(lips, read_mouth(path))
    assert has_plain_digest(corpus, path) == (degrees == 0 and not mirrored)


@pytest.mark.parametrize(("sample_rate", "frame_rate"), [(44100, 10), (8000, 30), (48000, 25)])
def test_separate_reads_a_clip_as_training_does(tmp_path, sample_rate, frame_rate):
    seconds = 23  # the stream is resampled in several blocks
    audio = np.random.default_rng(0).uniform(-0.5, 0.5, (seconds * sample_rate + 7, 2))
    soundfile.write(tmp_path / "a.flac", audio, sample_rate)
    write_video(
        tmp_path / "a.mp4",
        np.resize(FRAMES[:, :64, :64], (seconds * frame_rate, 64, 64)),
        frame_rate,
    )
    samples, lips = read_as_recording(tmp_path / "a.flac", tmp_path / "a.mp4")
    np.testing.assert_allclose(samples, read_audio(tmp_path / "a.flac"), atol=1e-6)
    np.testing.assert_array_equal(lips, read_mouth(tmp_path / "a.mp4"))


def test_black_mouths_are_rejected_only_if_all_are(corpus):
    paths = sorted(corpus.root.glob("*/*.npy"))
    np.save(paths[0], 0 * FRAMES)
    assert "1 of 12 faces are black" in corpus.describe_data()["notes"][0]
    for path in paths:
        np.save(path, 0 * FRAMES)
    assert ".npy: is black or constant" in corpus.get_error_message()


def test_channels_of_opposite_polarity_are_rejected(corpus):
    tones, path = corpus.make_tones(12), corpus.root / "s0/c0.wav"
    corpus.write_audio(path, np.stack([tones, -0.9 * tones], axis=1))
    assert (
        f"{path}: cannot be read: its channels have opposite polarity" in corpus.get_error_message()
    )
    with pytest.raises(BadInput, match=r"c0\.wav: its channels have opposite polarity"):
        read_as_recording(path, path.with_suffix(".npy"))


def test_flac_without_sample_count_is_reported(corpus):
    (corpus.root / "s0/c0.wav").unlink()
    corpus.write_audio(path := corpus.root / "s0/c0.flac", corpus.make_tones(12), subtype="PCM_16")
    content = bytearray(path.read_bytes())
    content[22:26] = bytes(4)  # in the STREAMINFO block
    path.write_bytes(content)
    assert f"{path}: cannot be read: its header has no sample count" in corpus.get_error_message()


def test_file_that_changes_after_indexing_is_not_read(empty):
    for name in (f"s{speaker}/changing" for speaker in range(6)):
        empty.add_clip(name, seed=os.getpid() + int(name[1]))  # so that no cache holds them decoded
    mixtures = EvaluationDataset(*empty.open_data(), "test")
    path = mixtures.get_scene(0).talkers[0].clip.audio.path
    empty.write_audio(path, empty.make_tones(12, seed=1))
    with pytest.raises(ValueError, match=f"{path}: has changed since the study started"):
        mixtures[0]


def test_challenge_face_without_landmarks_counts_as_missing_video(corpus):
    challenge = corpus.create_sibling("challenge").write_challenge()
    scene = challenge.root / "track1/dev/remix/000"
    (scene / "s2.pkl").write_bytes(pickle.dumps([None] * 6))
    notes = corpus.describe_data(test=str(challenge.root))["notes"]
    assert any("faces are black or have no landmarks" in note for note in notes)
    recording = Recording(scene / "mix.wav", [scene / "s1.mp4", scene / "s2.mp4"], lambda _: None)
    assert [np.concatenate(list(face)).any() for face in recording.get_lip_streams()] == [
        True,
        False,
    ]
    assert recording.get_missing_faces() == [scene / "s2.mp4"]
