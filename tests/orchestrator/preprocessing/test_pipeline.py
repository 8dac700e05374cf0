import csv
import functools
import shutil
import subprocess
import sys
from contextlib import nullcontext
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from scipy.signal import correlate, resample_poly

from avsweep.orchestrator.preprocessing import corpus_writer as corpus_module
from avsweep.orchestrator.preprocessing.pipeline import prepare_corpus
from avsweep.orchestrator.preprocessing.video_discovery import find_videos
from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.media import clip_extraction, face_tracker
from avsweep.trainables.media.audio_stream import iter_audio_blocks
from avsweep.trainables.media.decoding import read_audio, read_mouth
from avsweep.trainables.media.mouth_crop import select_key_points
from avsweep.trainables.media.video_stream import GrayFrame, iter_gray_frames


@pytest.fixture(scope="module")
def recording(shared):
    """Three seconds of a face, (75, 288, 360), and its sound."""
    path = shared / "data/grid-raw/s2_pwij3p.mpg"
    audio = np.concatenate(list(iter_audio_blocks(path, 0)))
    return np.stack([p.pixels for p in iter_gray_frames(path)]), np.pad(
        audio, (0, 48000 - len(audio))
    )


def write_video(path, frames, audio, rate=25, turn=0, video_at=0.0, audio_at=0.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        height, width = frames[0].shape
        options = {"crf": "14", "preset": "ultrafast"}
        video = container.add_stream("libx264", rate, options, width=width, height=height)
        if turn:
            video.set_display_rotation(turn)
        if audio is not None:
            track = container.add_stream("pcm_s24le" if turn else "aac", 48000, layout="stereo")
            stereo = np.stack([resample_poly(audio, 3, 1).astype(np.float32)] * 2)
            frame = av.AudioFrame.from_ndarray(stereo, "fltp", "stereo")
            frame.rate, frame.time_base = 48000, Fraction(1, 48000)
            frame.pts = round(audio_at * 48000)
            container.mux([*track.encode(frame), *track.encode()])
        for number, gray in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.dstack([gray] * 3), "rgb24")
            frame.pts = number + round(video_at * rate)
            container.mux(video.encode(frame))
        container.mux(video.encode())


def run_prepare(videos, out, seen=None):
    def process_serially(corpus, directory, pending):
        if seen is not None:
            seen.append([video.relative for video in pending])
        return ((video, corpus.add_video(directory, video)) for video in pending)

    return prepare_corpus(videos, out, process_serially)


def read_omissions(out):
    with (out / "left-out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return {Path(row["video"]).name: (row["left_out"], row["reason"]) for row in rows}


def measure_delay(late, early):
    return correlate(late, early).argmax() - len(early) + 1


def find_best_shift(mouths, clean):
    """Return the frame shift at which `mouths` best matches `clean`, and their distance there."""
    gaps = {
        n: abs(np.roll(mouths, -n, 0)[30:70] - clean[30:70].astype(float)) for n in range(-3, 4)
    }
    shift = min(gaps, key=lambda n: gaps[n].mean())
    return shift, gaps[shift].mean()


@pytest.fixture(scope="module")
def mixed_videos(recording, tmp_path_factory):
    """A directory of varied videos, with its corpus inside it."""
    videos = tmp_path_factory.mktemp("prepare") / "视频 100%"
    frames, audio = recording
    wall, own = np.full_like(frames, 90), videos / "张 三"
    write_video(own / "clean.mp4", frames, audio)
    write_video(
        own / "30 fps.MP4", frames[np.rint(np.arange(90) * 25 / 30).astype(int)], audio, rate=30
    )
    write_video(own / "day 1/phone.MOV", np.rot90(frames, 1, (1, 2)), audio, turn=-90)
    write_video(own / "late sound.mkv", frames, audio[3200:], audio_at=0.2)
    write_video(own / "early sound.mkv", frames, np.pad(audio, (6400, 0)), video_at=0.4)
    write_video(own / "late face.mp4", [*wall[:25], *frames[25:]], audio)
    write_video(
        own / "cutaway.mp4", [*frames, *wall, *frames], np.concatenate([audio, audio / 4, audio])
    )
    small = np.kron(frames[:, ::9, ::9], np.ones((4, 4), np.uint8))
    write_video(
        own / "background.mp4",
        np.dstack([frames, np.pad(small, [(0, 0), (80, 80), (0, 0)])]),
        audio,
    )
    write_video(own / "mute.mp4", frames[:15], None)
    write_video(own / "silent.mp4", frames[:15], np.zeros(9600))
    write_video(own / "wall.mp4", wall[:15], audio[:9600])
    write_video(own / "pair.mp4", np.dstack([frames[:15]] * 2), audio[:9600])
    (own / "broken.mp4").write_bytes(b"no video")
    for extra_file in ("._clean.mp4", ".DS_Store", "notes.txt", "../IMG_0001.MOV"):
        (own / extra_file).write_bytes(b"\0")
    assert run_prepare(videos, videos / "语料").is_complete
    return videos, videos / "语料"


@pytest.mark.parametrize(
    "name", ["30 fps", "day 1/phone", "late sound", "early sound", "late face", "background"]
)
def test_varied_videos_give_synchronized_clean_clip(mixed_videos, recording, name):
    own = mixed_videos[1] / "张 三"
    audio, mouths = read_audio(own / f"{name}.wav"), read_mouth(own / f"{name}.npz")
    assert (len(audio), len(mouths)) == (48000, 75)
    assert abs(measure_delay(audio, recording[1])) <= 16
    assert audio.std() == pytest.approx(recording[1].std(), rel=0.1)
    shift, distance = find_best_shift(mouths, read_mouth(own / "clean.npz"))
    assert shift == 0
    assert distance < 4


def test_long_gap_without_face_is_removed_with_its_audio(mixed_videos, recording):
    own = mixed_videos[1] / "张 三"
    assert sorted(p.stem for p in own.glob("cutaway*.wav")) == ["cutaway@000000", "cutaway@000150"]
    second = read_audio(own / "cutaway@000150.wav")
    assert measure_delay(second, recording[1]) == 0
    assert second.std() == pytest.approx(recording[1].std(), rel=0.1)
    clean = read_mouth(own / "clean.npz")
    assert find_best_shift(read_mouth(own / "cutaway@000150.npz"), clean)[0] == 0
    assert read_omissions(mixed_videos[1])["cutaway.mp4"] == (
        "part",
        "no face from 3.00 s to 6.00 s",
    )


def test_omissions_are_listed_with_reasons(mixed_videos):
    causes = {
        name: reason
        for name, (extent, reason) in read_omissions(mixed_videos[1]).items()
        if extent == "all"
    }
    expected = {"mute.mp4": "no audio", "silent.mp4": "silent", "wall.mp4": "no face"}
    expected |= {"pair.mp4": "several faces", "broken.mp4": "cannot be read"}
    expected |= {"IMG_0001.MOV": "speaker is unknown"}
    assert causes.keys() == expected.keys()
    assert all(expected[name] in cause for name, cause in causes.items())
    assert not list(mixed_videos[1].rglob("silent*"))
    assert (mixed_videos[1] / "contact-sheet.png").read_bytes().startswith(b"\x89PNG")


def test_finished_corpus_starts_no_work(mixed_videos):
    seen, before = [], read_omissions(mixed_videos[1])
    assert run_prepare(*mixed_videos, seen).is_complete
    assert (seen, read_omissions(mixed_videos[1])) == ([], before)


def test_only_interrupted_changed_or_deleted_videos_are_redone(recording, tmp_path, monkeypatch):
    videos, out, seen = tmp_path / "videos", tmp_path / "out", []
    short = functools.partial(
        write_video, frames=recording[0][25:40], audio=recording[1][16000:25600]
    )
    for name in ("a_1.mp4", "b_1.mp4", "c_1.mp4"):
        short(videos / name)

    def fail_on_second_video(file, *arguments, **options):
        if "b_1" in file.name:
            raise KeyboardInterrupt
        write(file, *arguments, **options)

    write = soundfile.write
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(corpus_module.soundfile, "write", fail_on_second_video)
        run_prepare(videos, out)
    temporary_path = out / f"b/.b_1.wav.{32 * '0'}"  # as a kill leaves it
    temporary_path.touch()
    run_prepare(videos, out, seen)
    short(videos / "a_1.mp4", audio=None)
    (out / "c/c_1.npz").unlink()
    run_prepare(videos.rename(tmp_path / "moved"), out, seen)
    assert seen == [["b_1.mp4", "c_1.mp4"], ["a_1.mp4", "c_1.mp4"]]
    files = {path.name for path in out.glob("[abc]/*")}
    assert files == {"b_1.wav", "b_1.npz", "c_1.wav", "c_1.npz"}

    short(videos / "c_1.mp4", rate=30)
    with pytest.raises(BadInput, match="would replace those of"):
        run_prepare(videos, out)


def test_long_video_is_cut_into_equal_clips():
    assert clip_extraction._find_segments(np.ones(1200, bool)) == [
        (0, 400),
        (400, 800),
        (800, 1200),
    ]


def test_tracking_matches_per_frame_detection(recording):
    moving = [np.roll(gray, 3 * n - 60, axis=1) for n, gray in enumerate(recording[0][:40])]
    _, detector, predictor = face_tracker._load_dlib_models()
    shapes = (predictor(gray, detector(gray)[0]).parts() for gray in moving)
    detected = [select_key_points(np.array([(p.x, p.y) for p in shape])) for shape in shapes]
    followed = face_tracker.track_landmarks(map(GrayFrame, range(40), moving))
    assert np.linalg.norm(followed - detected, axis=2).mean() < 1


def test_background_face_does_not_replace_hidden_speaker(recording):
    frames = np.dstack(
        [recording[0][:60], np.pad(recording[0][:60, ::2, ::2], [(0, 0), (72, 72), (0, 0)])]
    )
    frames[10:20, :, :360] = 90
    track = face_tracker.track_landmarks(map(GrayFrame, range(60), frames))
    assert np.isnan(track[10:20]).all()
    assert (track[[*range(10), *range(25, 60)], :, 0] < 360).all()


def test_speakers_come_from_directories_or_prefixes_and_names_stay_distinct(tmp_path):
    for name in ("mary-jane_1.mp4", "mary-jane_1.MOV", "bob-2.avi", "2026-05-01_x.mp4"):
        (tmp_path / name).touch()
    assert {video.name: video.speaker for video in find_videos(tmp_path)} == {
        "mary-jane/mary-jane_1": "mary-jane",
        "mary-jane/mary-jane_1~2": "mary-jane",
        "bob/bob-2": "bob",
        "2026-05-01_x": None,
    }


@pytest.mark.parametrize(
    ("video", "out", "cause"),
    [
        ("in/bbaf2n.mpg", "out", "cannot infer the speaker .* directory named after its speaker"),
        ("in/a_1.txt", "out", "contains no videos"),
        ("in/a_1.mp4", "in", "its own directory"),
        ("in/a/1.mp4", "in/a", "contains other files"),
        ("elsewhere/a_1.mp4", "out", "is missing"),
    ],
)
def test_errors_include_hints(tmp_path, video, out, cause):
    (tmp_path / video).parent.mkdir(parents=True)
    (tmp_path / video).touch()
    with pytest.raises(BadInput, match=cause):
        run_prepare(tmp_path / "in", tmp_path / out)


def test_missing_dlib_error_names_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "dlib", None)
    with pytest.raises(BadInput, match=r"pip install 'avsweep\[prepare\]'"):
        run_prepare(tmp_path, tmp_path / "out")


@pytest.mark.slow
def test_study_trains_and_reports_on_prepared_videos(shared, workspace):
    videos, corpus = workspace.root / "videos", workspace.root / "corpus"
    shutil.copytree(shared / "data/grid-raw", videos, copy_function=shutil.copyfile)
    command = [Path(sys.executable).with_name("avsweep"), "prepare", videos, corpus]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "from the start of the file names: s1 (1), s2 (2)" in result.stderr
    assert "clips: 8, speakers: 6" in result.stdout
    workspace.write_study().run_in_process(f"data.path={corpus}")
    assert (workspace.work_directory / "study/report/report.html").exists()


@pytest.mark.parametrize(("visible_seconds", "is_rejected"), [((1, 7), True), ((4,), False)])
def test_second_talker_in_profile_is_detected(recording, visible_seconds, is_rejected):
    speaker = recording[0][0]
    others = (
        speaker if n // 25 in visible_seconds else np.full_like(speaker, 90) for n in range(226)
    )
    displayed = (GrayFrame(n, np.hstack([speaker, other])) for n, other in enumerate(others))
    with pytest.raises(ValueError, match="several faces") if is_rejected else nullcontext():
        assert np.isfinite(face_tracker.track_landmarks(displayed)).all()
