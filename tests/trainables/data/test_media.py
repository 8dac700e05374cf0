import zipfile

import numpy as np
import pytest

from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.data.clips import MediaFile
from avsweep.trainables.data.indexing.header_parsing import probe_audio, probe_mouth
from avsweep.trainables.data.indexing.validation import ClipValidator
from avsweep.trainables.data.layouts.speaker_directories import list_corpus
from avsweep.trainables.data.simulation.mixer import create_cached_decoder, render_scene
from avsweep.trainables.data.simulation.scene import Scene, Talker
from avsweep.trainables.media.decoding import read_audio, read_mouth


def probe_file(kind, path):
    return kind(str(path), path.read_bytes())


def decode_frame_indexes(corpus):
    """Return the frame indexes encoded in the audio and in the video of the corpus's only clip."""
    errors = []
    listing = list_corpus(corpus.root, errors)
    entries = listing.parts[None]
    (clip,) = ClipValidator(listing, entries, corpus.cache, errors).validate_clips(entries)
    assert errors == []
    example = render_scene(Scene(clip.frames, [Talker(clip, 0, 0, None)] * 2, None))
    return corpus.decode_audio_indexes(example.dry[0]), corpus.decode_video_indexes(example.lips[0])


@pytest.fixture
def two_seconds(empty):
    empty.write_audio("s/c.wav", empty.make_tones(50))
    return empty


@pytest.mark.parametrize("frames", [49, 50, 51])
def test_length_mismatch_of_one_frame_is_aligned(two_seconds, frames):
    two_seconds.write_video("s/c.mp4", two_seconds.make_frames(frames))
    audio_indexes, video_indexes = decode_frame_indexes(two_seconds)
    assert audio_indexes.tolist() == list(range(50))
    assert video_indexes.tolist() == [*range(49), min(49, frames - 1)]


def test_thirty_frames_a_second_are_resampled_in_time(two_seconds):
    two_seconds.write_video("s/c.mp4", two_seconds.make_frames(60), rate=30)
    audio_indexes, video_indexes = decode_frame_indexes(two_seconds)
    assert video_indexes.tolist() == np.rint(audio_indexes * 30 / 25).tolist()


def test_missing_video_frames_keep_sync(two_seconds):
    retained = [*range(10), *range(20, 50)]
    two_seconds.write_video("s/c.mp4", two_seconds.make_frames(50)[retained], stamps=retained)
    assert decode_frame_indexes(two_seconds)[1].tolist() == [*range(10), *[9] * 10, *range(20, 50)]


def test_late_face_keeps_sync(two_seconds):
    frames = two_seconds.make_frames(50)
    frames[:25] = 0
    two_seconds.write_video("s/c.mp4", frames)
    audio_indexes, video_indexes = decode_frame_indexes(two_seconds)
    assert video_indexes.tolist() == [0] * 25 + audio_indexes[25:].tolist()


@pytest.mark.parametrize("first", [0, 25])
def test_truncated_video_error_names_file(two_seconds, first):
    two_seconds.write_video("s/c.mp4", two_seconds.make_frames(25), stamps=range(first, first + 25))
    with pytest.raises(BadInput, match=r"s/c\.mp4: is 1\.00 s long, but its audio is 2\.00 s"):
        two_seconds.build_index()


def test_clip_of_over_twenty_minutes_is_rejected(corpus):
    frames = 21 * 60 * 25
    corpus.write_audio("s0/lecture.wav", np.arange(frames * 4) % 2 / 4, rate=100)
    np.save(corpus.root / "s0/lecture.npy", np.zeros((frames, 16, 16), np.uint8))
    assert "lecture.npy: is 21.0 minutes long; the maximum is 20" in corpus.get_error_message()


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 44100, 2, "PCM_24"),
        ("a.FLAC", 48000, 1, "PCM_24"),
        ("录音 1.WAV", 8000, 6, "PCM_16"),
    ],
)
def test_other_audio_formats_give_the_clean_samples(empty, name, rate, channels, subtype):
    empty.write_audio(name, np.tile(empty.make_tones(12, rate)[:, None], channels), rate, subtype)
    audio, clean = read_audio(empty.root / name), empty.make_tones(12)
    assert audio.dtype == np.float32
    assert probe_file(probe_audio, empty.root / name).length == len(audio)
    assert np.linalg.norm(audio - clean) < 0.005 * np.linalg.norm(clean)


@pytest.mark.parametrize(
    "save",
    [
        lambda file, frames: np.savez(file, data=frames, landmarks=np.zeros(3)),
        lambda file, frames: np.savez(file, frames),
        lambda file, frames: np.savez_compressed(file, data=frames),
        lambda file, frames: np.savez_compressed(file, landmarks=np.zeros(3), data=frames),
        lambda file, frames: np.savez(file, data=frames.astype(float)),
        lambda file, frames: np.savez(file, data=frames / 255),
        lambda file, frames: np.savez(file, data=frames[..., None]),
        lambda file, frames: np.savez(file, data=np.stack([frames] * 3, axis=-1)),
        lambda file, frames: np.savez(file, data=frames.repeat(2, 1).repeat(2, 2)),
    ],
)
def test_other_arrays_give_the_clean_frames(empty, save):
    clean = empty.make_frames(12)
    save(empty.root / "a.npz", clean)
    frames = read_mouth(empty.root / "a.npz")
    assert frames.dtype == np.uint8
    assert probe_file(probe_mouth, empty.root / "a.npz").length == len(frames)
    np.testing.assert_allclose(frames, clean.astype(int), atol=1)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"data": np.zeros((12, 512))}, "expected the shape"),
        ({"data": np.zeros((12, 288, 360), np.uint8)}, "must be square"),
        ({"data": np.full((12, 96, 96), -2.5)}, "without normalization"),
        ({"a": np.zeros(1), "b": np.zeros(1)}, "expected one called 'data'"),
        ({"data": np.full((50, 16, 16), None)}, "allow_pickle"),
    ],
)
def test_non_mouth_arrays_are_rejected(two_seconds, arrays, cause):
    np.savez(two_seconds.root / "s/c.npz", **arrays)
    with pytest.raises(BadInput, match=rf"s/c\.npz: cannot be read: .*{cause}"):
        two_seconds.build_index()


@pytest.mark.parametrize("suffix", ["flac", "mp4", "npy", "npz"])
def test_truncated_file_is_detected_without_full_decode(two_seconds, suffix):
    path, frames = two_seconds.root / f"s/c.{suffix}", two_seconds.make_frames(50)
    if suffix == "flac":
        two_seconds.write_audio(path, two_seconds.make_tones(50), subtype="PCM_16")
    elif suffix == "mp4":
        two_seconds.write_video(path, frames)
    else:
        np.save(path, frames) if suffix == "npy" else np.savez(path, data=frames)
    kind = probe_audio if suffix == "flac" else probe_mouth
    assert probe_file(kind, path).length in (50, 50 * 640)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises((ValueError, RuntimeError, zipfile.BadZipFile)):
        probe_file(kind, path)


@pytest.mark.parametrize(("sounding", "blank"), [(0, True), (1, False), (4000, False)])
def test_audio_is_blank_only_if_all_of_it_is(empty, sounding, blank):
    empty.write_audio("a.wav", 0.1 * (np.arange(8001) < sounding), 22050, "PCM_16")
    facts = probe_file(probe_audio, empty.root / "a.wav")
    assert (facts.length, facts.is_blank) == (len(read_audio(empty.root / "a.wav")), blank)


@pytest.mark.parametrize("samples", [700, 5001])
def test_equal_samples_give_equal_metadata_in_any_container(empty, samples):
    audio = np.random.default_rng(0).integers(-9000, 9000, samples, np.int16)
    forms = {"a.wav": "PCM_16", "b.wav": "PCM_24", "c.flac": "PCM_16"}
    for name, subtype in forms.items():
        empty.write_audio(name, audio, 44100, subtype)
    assert len({probe_file(probe_audio, empty.root / name) for name in forms}) == 1


def test_decode_cache_is_lru_and_keyed_by_content():
    reads = []

    def read_zeros(path):
        reads.append(path.name)
        return np.zeros(100, np.uint8)

    cache = create_cached_decoder(capacity_bytes=250)
    for name in "abacab":
        cache(MediaFile(name, name, name, 100, False), read_zeros)
    cache(MediaFile("b", "b", "replaced", 100, False), read_zeros)
    assert reads == list("abcbb")
