"""Loading trained models, and `avsweep separate`."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import boto3
import numpy as np
import pytest
import soundfile
import torch
from moto import mock_aws
from scipy.signal import resample_poly
from typer.testing import CliRunner

from avsweep.models.lips.resnet import LipResNet
from avsweep.orchestrator.cli import app
from avsweep.orchestrator.driver.study_runner import run_study
from avsweep.orchestrator.execution.messages import StageRequest
from avsweep.orchestrator.execution.stage_runner import StageRunner
from avsweep.orchestrator.inference.loader import load_model
from avsweep.orchestrator.storage import s3
from avsweep.orchestrator.storage.work_directory import WorkDirectory
from avsweep.orchestrator.tracking.client import MlflowConnection
from avsweep.orchestrator.tracking.reader import MlflowRunSource
from avsweep.orchestrator.tracking.results import build_results
from avsweep.search_spaces.errors import BadInput
from avsweep.search_spaces.loader import load_study
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.inference.input_streams import Recording
from avsweep.trainables.media.decoding import read_mouth
from avsweep.trainables.media.mouth_crop import ANCHORS, MEAN_FACE, crop_video_with_landmarks

RNG = np.random.default_rng(0)
MIXTURE = (0.1 * RNG.normal(size=16123)).astype(np.float32)
LIPS = RNG.integers(256, size=(2, 25, 12, 12), dtype=np.uint8).repeat(8, 2).repeat(8, 3)
STUDY = """
seeds: 2
fusion: {alpha: 0.6}
ablations: {t: {arms: {粗: {fusion.alpha: 0}}}}
"""


@pytest.fixture(scope="module")
def work_directory(create_workspace):
    """A finished study of CF-AVSS, in a work directory that has since been moved."""
    workspace = create_workspace().write_study(STUDY, recipe="cfavss")
    workspace.compute_stages("data.test_mixtures=2")
    study = load_study(workspace.file, ["data.test_mixtures=2"])
    assert run_study(study, WorkDirectory(workspace.work_directory), None).complete
    return workspace.work_directory.rename(workspace.root / "moved 100%")


@pytest.fixture(scope="module")
def saved(work_directory):
    load_model("study", work_directory).save(work_directory.parent / "模型.pt")
    return work_directory.parent / "模型.pt"


def find_stage_directory(work_directory, kind, seed):
    stages = work_directory.glob(f"_store/{kind}/*/stage.json")
    return next(path.parent for path in stages if json.loads(path.read_text())["seed"] == seed)


def separate_example(model):
    return model.separate(MIXTURE, LIPS)


def test_load_model_selects_best_validation_seed_and_post_hoc_settings(work_directory):
    histories = [
        (find_stage_directory(work_directory, "refine", seed) / "history.json") for seed in (0, 1)
    ]
    losses = [min(row["loss"] for row in json.loads(path.read_text())) for path in histories]
    best, model = int(np.argmin(losses)), load_model("study", work_directory)
    assert str(model) == f"study, baseline, seed {best}, alpha=0.6"
    for name in ("best.pt", "checkpoint.pt"):
        tag = (find_stage_directory(work_directory, "refine", best) / name).as_uri()
        same = load_model(tag, settings={"fusion.alpha": 0.6})
        assert np.array_equal(separate_example(same), separate_example(model))
    assert not np.allclose(separate_example(load_model(tag)), separate_example(model))
    assert not np.allclose(
        separate_example(load_model("study", work_directory, seed=1 - best)),
        separate_example(model),
    )


def test_load_model_imports_no_mlflow(work_directory):
    code = (
        "import sys; from avsweep.orchestrator import load_model;"
        "print(load_model('study', sys.argv[1]), 'mlflow' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, work_directory], text=True)
    assert output.strip() == f"{load_model('study', work_directory)} False"


def test_study_without_stored_records_loads_same_model_from_mlflow(work_directory, tmp_path):
    copy = shutil.copytree(work_directory, tmp_path / "copy", symlinks=True)
    (copy / "study/table_runs.json").unlink()
    for arm in ("baseline", "粗"):
        assert (
            load_model("study", copy, arm=arm).digest
            == load_model("study", work_directory, arm=arm).digest
        )


def test_upstream_stage_is_found_beside_its_lock_file(work_directory, tmp_path):
    copy = shutil.copytree(work_directory, tmp_path / "work")
    (copy / "_store/_locks").mkdir(exist_ok=True)
    (copy / "_store/_locks" / find_stage_directory(copy, "coarse", 0).name).touch()
    actual, expected = (
        load_model(find_stage_directory(root, "refine", 0) / "best.pt").digest
        for root in (copy, work_directory)
    )
    assert actual == expected


def test_results_list_the_stages_that_an_arm_skips(work_directory):
    connection = MlflowConnection.from_study(WorkDirectory(work_directory), "study")
    (table,) = build_results(MlflowRunSource(connection, "study")).tables
    assert {arm.name: arm.skipped_stages for arm in table.arms} == {
        "baseline": [],
        "粗": ["refine"],
    }


def test_arm_may_stop_before_the_end_of_the_chain(work_directory):
    coarse = load_model(find_stage_directory(work_directory, "coarse", 1) / "best.pt")
    assert np.array_equal(
        separate_example(load_model("study", work_directory, arm="粗", seed=1)),
        separate_example(coarse),
    )


def test_saved_model_is_self_contained(work_directory, saved):
    assert np.array_equal(
        separate_example(load_model(saved)), separate_example(load_model("study", work_directory))
    )


def test_checkpoint_loads_from_s3(work_directory, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    directory = find_stage_directory(work_directory, "refine", 0)
    with mock_aws():
        client = boto3.client("s3", region_name="us-east-1")
        monkeypatch.setattr(s3, "_get_client", lambda: client)
        client.create_bucket(Bucket="lab")
        for path in (directory / "best.pt", *work_directory.glob("_store/*/*/stage.json")):
            client.put_object(
                Bucket="lab", Key=str(path.relative_to(work_directory)), Body=path.read_bytes()
            )
        model = load_model(f"s3://lab/{directory.relative_to(work_directory)}/best.pt")
    assert np.array_equal(
        separate_example(model), separate_example(load_model(directory / "best.pt"))
    )


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("stdy", {}, "did you mean 'study'"),
        ("study", {"arm": "x"}, "unknown arm 'x'; expected one of 't/baseline', 't/粗'"),
        ("study", {"seed": 7}, r"seed 7 .*finished: 0, 1"),
        ("study", {"settings": {"fusion.alfa": 1}}, "did you mean 'fusion.alpha'"),
        ("study", {"arm": "粗", "settings": {"fusion.alpha": 1}}, "requires a refine stage"),
        ("study", {"device": "gpu"}, "cannot use the device gpu"),
        ("lost/best.pt", {}, "best.pt: is missing"),
    ],
)
def test_missing_model_is_rejected(work_directory, name, options, cause):
    with pytest.raises(BadInput, match=cause):
        load_model(name, work_directory, **options)


class CodeRunningPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loads_are_strict_and_run_no_pickled_code(work_directory, saved, tmp_path):
    directory, path = find_stage_directory(work_directory, "coarse", 0), tmp_path / "best.pt"
    weights = torch.load(shutil.copy(directory / "best.pt", path))
    with pytest.raises(BadInput, match=r"needs the stage\.json beside it.*\.save"):
        load_model(path)
    shutil.copy(directory / "stage.json", tmp_path)
    torch.save({k: v for k, v in weights.items() if not k.startswith("front_end")}, path)
    with pytest.raises(BadInput, match="lacks front_end"):
        load_model(path)
    torch.save(weights | {"more": CodeRunningPickle(tmp_path / "ran")}, path)
    with pytest.raises(BadInput, match="pickled code"):
        load_model(path)
    assert not (tmp_path / "ran").exists()
    torch.save(torch.load(saved) | {"avsweep_model": 2}, path)
    with pytest.raises(BadInput, match="a later avsweep"):
        load_model(path)


def test_checkpoint_of_the_users_own_recipe_loads(workspace, monkeypatch):
    workspace.write_study(recipe="own")
    (workspace.root / "models/own.py").rename(workspace.root / "own_separator.py")
    monkeypatch.syspath_prepend(workspace.root)
    workspace.compute_stages("recipe=own_separator:Own")
    (path,) = workspace.work_directory.glob("_store/train/*/best.pt")
    assert torch.equal(
        load_model(path).network.network.filter.weight, torch.load(path)["network.filter.weight"]
    )
    monkeypatch.undo()
    monkeypatch.delitem(sys.modules, "own_separator")
    with pytest.raises(BadInput, match=r"cannot import own_separator\.Task.*PYTHONPATH"):
        load_model(path)


def test_frozen_front_end_needs_no_weights_file(workspace, tmp_path):
    weights = tmp_path / "lrw.pth.tar"
    torch.save({"model_state_dict": LipResNet().state_dict()}, weights)
    sizes = ["data.validation_mixtures=1", "train.epochs=1", "train.steps_per_epoch=1"]
    builder = workspace.write_study().build_plan(f"lips.weights={weights}", *sizes).builder
    (stage,) = builder.build_training_stages(builder.base, [{}], 0, "")
    StageRunner(builder.store, builder.indexes, DistributedContext()).run(StageRequest(stage))
    weights.unlink()
    (path,) = workspace.work_directory.glob("_store/train/*/best.pt")
    assert load_model(path).separate(MIXTURE[:6400], LIPS[0, :10]).std() > 0


def test_authors_checkpoint_separates_and_can_be_saved(tmp_path):
    with np.load(Path(__file__).parents[2] / "models/reference/gaanet_small.npz") as file:
        weights = {k[8:]: torch.from_numpy(v) for k, v in file.items() if k.startswith("weights/")}
    torch.save({"model_name": "GAANet", "state_dict": weights}, tmp_path / "best_model.pth")
    load_model(tmp_path / "best_model.pth", settings={"model.n2": 2}).save(tmp_path / "ours.pt")
    model = load_model(tmp_path / "ours.pt")
    assert model.settings.model.n2 == 2
    assert model.separate(MIXTURE[:6400], RNG.normal(size=(10, 10))).shape == (6400,)
    with pytest.raises(BadInput, match=r"expected precomputed features of shape \(frame, 10\)"):
        model.separate(MIXTURE, LIPS)


def write_video(path, frames, audio=None, audio_at=0):
    with av.open(path, "w") as container:
        side = frames.shape[1]
        video = container.add_stream("libx264", 25, {"crf": "5"}, width=side, height=side)
        if audio is not None:
            track = container.add_stream("pcm_f32le", 16000, layout="mono")
            frame = av.AudioFrame.from_ndarray(audio[None], "flt", "mono")
            frame.rate, frame.time_base, frame.pts = 16000, Fraction(1, 16000), audio_at
            container.mux(track.encode(frame))
        for gray in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.dstack([gray] * 3), "rgb24")))
        container.mux(video.encode())
    return path


@pytest.fixture
def separate(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *arguments: CliRunner().invoke(
        app, ["separate", str(saved), *map(str, arguments)], catch_exceptions=False
    )


def read_wav(path):
    audio, rate = soundfile.read(path)
    assert (rate, audio.ndim) == (16000, 1)
    return audio


def test_separating_files_matches_arrays(separate, saved, tmp_path):
    soundfile.write("mix 1.WAV", MIXTURE, 16000, "FLOAT")
    np.savez("李.npz", data=LIPS[1])
    mouths = [read_mouth(write_video(tmp_path / "张.MP4", LIPS[0])), LIPS[1]]
    assert separate("mix 1.WAV", "张.MP4", "李.npz").stdout.split() == [
        "separated/张.wav",
        "separated/李.wav",
    ]
    expected = load_model(saved).separate(MIXTURE, mouths)
    for name, voice in zip("张李", expected, strict=True):
        assert abs(read_wav(f"separated/{name}.wav") - voice).max() < 1e-4

    stereo = np.stack([resample_poly(MIXTURE, 3, 1)] * 2, axis=1)
    soundfile.write("mix.flac", stereo, 48000, "PCM_24")
    separate("mix.flac", "李.npz", "李.npz")
    assert (
        len(read_wav("separated/李-1.wav")) == len(read_wav("separated/李-2.wav")) == len(MIXTURE)
    )


@pytest.mark.parametrize("late", [0, 5])
def test_videos_own_track_keeps_its_offset(separate, tmp_path, late):
    audio = MIXTURE[640 * late :]
    path = write_video(tmp_path / "own.mkv", LIPS[0], audio, audio_at=640 * late)
    (lips,) = Recording(path, [path], lambda lips: None).get_lip_streams()
    assert abs(np.concatenate(list(lips)) - LIPS[0, late:].astype(int)).mean() < 2
    separate(path)
    assert len(read_wav("separated/own.wav")) == len(audio)


def test_whole_face_is_found_and_cropped(separate, shared):
    separate(shared / "data/grid/s1/bbaf2n.flac", shared / "data/grid-raw/s1_bbaf2n.mpg")
    voice = read_wav("separated/s1_bbaf2n.wav")
    assert len(voice) == 48000
    assert 0.05 < abs(voice).max() < 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a.wav", "a.mp4", "--out", "."], r"a\.wav would be overwritten"),
        (["a.wav", "short.mp4"], r"short\.mp4: is 0\.40 s long, but the mixture is 1\.01 s"),
        (["a.mp4"], r"a\.mp4: contains no audio"),
        (["a.wav"], r"a\.wav: contains no video"),
        (["a.wav", "wall.mp4"], r"wall\.mp4: no face was detected"),
        (["a.wav", "cut.npz"], r"cut\.npz: .*zip"),
        (["a.wav", "b.mp4"], r"b\.mp4 is missing"),
        (["a.wav", "a.mp4", "a.mp4", "a.mp4"], "one or two faces"),
    ],
)
def test_invalid_recordings_are_rejected_without_output(separate, tmp_path, arguments, cause):
    soundfile.write("a.wav", MIXTURE, 16000)
    write_video(tmp_path / "a.mp4", LIPS[0])
    Path("cut.npz").write_bytes(b"PK\x03\x04")
    write_video(tmp_path / "short.mp4", LIPS[0, :10])
    write_video(tmp_path / "wall.mp4", np.zeros((25, 160, 160), np.uint8))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(BadInput, match=cause):
        separate(*arguments)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.fixture
def challenge(tmp_path):
    points = np.full(68, 129 + 158j)
    points[ANCHORS] = MEAN_FACE
    landmarks = [None, *[np.stack([points.real, points.imag], 1).astype(np.float32)] * 24]
    first = tmp_path / "challenge/track1/dev/mix/0"
    first.mkdir(parents=True)
    soundfile.write(first / "mix.wav", MIXTURE, 16000, "FLOAT")
    for speaker, lips in zip(("s1", "s2"), LIPS, strict=True):
        write_video(first / f"{speaker}.mp4", np.pad(lips, [(0, 0), (110, 50), (80, 80)]))
        (first / f"{speaker}.pkl").write_bytes(pickle.dumps(landmarks))
    second = shutil.copytree(first, first.parents[1] / "remix/1")
    shutil.copy(second / "mix.wav", second / "s1.wav")
    return tmp_path / "challenge"


def list_inodes(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.stat().st_ino for path in files}


def test_challenge_directory_gives_its_submission_tree_and_resumes(separate, saved, challenge):
    first, second = "track1/dev/mix/0", "track1/dev/remix/1"
    landmarks = (challenge / second / "s2.pkl").read_bytes()
    (challenge / second / "s2.pkl").write_bytes(b"damaged")
    result = separate(challenge)
    assert (result.exit_code, "s2.pkl is not a pickled list" in result.stderr) == (1, True)
    before = list_inodes("separated")
    assert before.keys() == {f"{first}/s1.wav", f"{first}/s2.wav"}

    (challenge / second / "s2.pkl").write_bytes(landmarks)
    assert separate(challenge).exit_code == 0
    assert list_inodes("separated").items() > before.items()
    scene = challenge / second
    lips = [crop_video_with_landmarks(scene / f"{s}.mp4", scene / f"{s}.pkl") for s in ("s1", "s2")]
    expected = load_model(saved).separate(MIXTURE, lips)
    assert abs(read_wav(f"separated/{second}/s2.wav") - expected[1]).max() < 1e-4

    separate(challenge, "--set", "fusion.alpha=0.1")
    assert abs(read_wav(f"separated/{second}/s2.wav") - expected[1]).max() > 1e-3


def test_challenge_references_are_protected_and_missing_files_listed(separate, challenge):
    with pytest.raises(BadInput, match="the challenge's input directory"):
        separate(challenge, "--out", challenge)
    shutil.copytree(challenge, "references", ignore=shutil.ignore_patterns("mix.wav"))
    with pytest.raises(BadInput, match=r"s1\.wav would be overwritten"):
        separate(challenge, "--out", "references")
    for video in challenge.rglob("s2.mp4"):
        video.unlink()
    with pytest.raises(BadInput, match=r"mix/0: lacks s2\.mp4\n.*remix/1: lacks s2\.mp4"):
        separate(challenge)
