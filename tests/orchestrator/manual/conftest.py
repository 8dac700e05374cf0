"""The files and finished studies that the manual's examples name."""

import csv
import shutil
import sys
from contextlib import chdir

import mlflow
import numpy as np
import pytest
import soundfile
import torch
from manual_pages import ROOT
from model_files import write_embedder
from reduced_study import run_command

from avsweep.trainables.media.decoding import read_audio, read_mouth

# The layouts that these names suggest have their own tests. Here each is a directory of speakers.
CORPORA = {
    "LRS2-2Mix": ("s1", "s2", "s3", "s4", "s5", "s10", "s16", "s20", "s22", "s23", "s25", "s26"),
    "my-corpus": ("s27", "s30"),
    "Vox2-2Mix": ("s31", "s32", "s33", "s34"),
}
LINKS = {
    "corpus": "LRS2-2Mix",
    "CORPUS": "LRS2-2Mix",
    "Real-World-AVSE/track1/dev": "Vox2-2Mix",
}
FRAMES = slice(30, 45)
SAMPLES = slice(640 * FRAMES.start, 640 * FRAMES.stop)

# The constructor's arguments and the call of the class in github.com/JusperLee/IIANet.
IIANET = """
from torch import nn

class IIANet(nn.Module):
    def __init__(
        self, out_channels=128, in_channels=512, vpre_channels=512, vin_channels=64,
        vout_channels=64, num_blocks=16, upsampling_depth=4, enc_kernel_size=21, num_sources=2,
    ):
        super().__init__()
        self.video = nn.Conv1d(vpre_channels, 1, 1)
        self.audio = nn.Conv1d(1, num_sources, 2 * num_blocks + 1, padding="same")

    def forward(self, input_wav, mouth_emb):
        return self.audio(input_wav[:, None]) + self.video(mouth_emb).mean(-1, keepdim=True)
"""
STUDY = """
recipe: gaanet
preset: tiny
data: {path: synthetic, validation_mixtures: 2, test_mixtures: 2}
evaluate: {metrics: [si_snri]}
"""
ARMS = "ablations: {parts: {arms: {no attention: {model.gga: false}}}}\n"


def write_corpus(directory, recordings, speakers):
    rows = []
    for path in (p for name in speakers for p in sorted(recordings.glob(f"{name}/*.flac"))[:6]):
        target = directory / path.parent.name / path.name
        target.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(target, read_audio(path)[SAMPLES], 16000)
        np.save(target.with_suffix(".npy"), read_mouth(path.with_suffix(".mp4"))[FRAMES])
        rows.append((path.parent.name, path.stem, "at"))
    with (directory / "transcripts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("speaker", "utterance", "text"), *rows])


def write_recordings(directory, data):
    """Write the inputs of `separate` and `score`."""
    clips = [min(data.glob(f"grid/{speaker}/*.flac")) for speaker in ("s1", "s2")]
    clean, other = (0.4 * read_audio(clip) for clip in clips)
    signals = {"mix": clean + other, "clean": clean, "separated": clean + 0.1 * other}
    signals |= {"challenge/0/mix": signals["mix"]}
    signals |= {f"{name}/0": signals[name] for name in ("clean", "separated")}
    for name, signal in signals.items():
        (path := directory / f"{name}.wav").parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, signal, 16000)
    for clip, *names in zip(
        clips, ("anna", "ben"), ("challenge/0/s1", "challenge/0/s2"), strict=True
    ):
        for name in names:
            shutil.copyfile(clip.with_suffix(".mp4"), directory / f"{name}.mp4")
    (directory / "transcripts").mkdir()
    (directory / "transcripts/0.txt").write_text("bin blue at f two now")
    (directory / "interview.mov").symlink_to(min(data.glob("grid-raw/*")))
    (directory / "videos").symlink_to(data / "grid-raw")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, shared, published, resnet_file):
    """A directory with the data, weights and checkouts that the examples name."""
    directory, data = tmp_path_factory.mktemp("inputs"), shared / "data"
    for name, speakers in CORPORA.items():
        write_corpus(directory / name, data / "grid", speakers)
    links = {name: directory / target for name, target in LINKS.items()}
    links |= dict.fromkeys(("rirs", "RIRS_NOISES"), data / "rirs")
    links |= dict.fromkeys(("noise", "wham"), data / "noise")
    links["lrw_resnet18_mstcn_adamw_s3.pth.tar"] = resnet_file
    for name, target in links.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).symlink_to(target)
    torch.save({"state_dict": published("gaanet")}, directory / "best_model.pth")
    write_embedder(directory / "cnceleb_resnet34_LM.onnx")
    (package := directory / "IIANet/look2hear").mkdir(parents=True)
    (package / "models.py").write_text(IIANET)
    return directory


@pytest.fixture(scope="module")
def project_template(tmp_path_factory, shared, synthetic_cache):
    """A user's directory with recordings, a study file and the finished studies."""
    directory = tmp_path_factory.mktemp("project")
    write_recordings(directory, shared / "data")
    shutil.copytree(ROOT / "examples", directory / "examples")
    (directory / "avsweep-runs").mkdir()
    (directory / "avsweep-runs/_cache").symlink_to(synthetic_cache)
    with chdir(directory):
        (directory / "study.yaml").write_text(STUDY)
        for name in ("mine", "theirs", "lrs3"):
            run_command(["run", "study.yaml", f"name={name}"], is_reduced=False)
        (directory / "study.yaml").write_text(STUDY + ARMS)
        search = "search={trials: 4, space: {train.lr: {low: 1e-4, high: 1e-2}}}"
        run_command(["run", "study.yaml", "name=my-study", "seeds=2", search], is_reduced=False)
    return directory


@pytest.fixture
def project(tmp_path, inputs, project_template, monkeypatch):
    """A copy of `project_template` as the current directory, with `inputs` in it and beside it."""
    directory = shutil.copytree(project_template, tmp_path / "project", symlinks=True)
    for path in inputs.iterdir():
        (tmp_path / path.name).symlink_to(path)
        if path.name != "corpus":  # which `prepare` writes
            (directory / path.name).symlink_to(path)
    # Skip the real-time factors, which run each model at least four times on 2 s.
    monkeypatch.setattr("avsweep.orchestrator.planning.timing._MAX_MODELS", 0)
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    unload_user_modules()
    yield directory
    unload_user_modules()
    mlflow.set_tracking_uri(None)


def unload_user_modules():
    """Remove the modules whose names the manual shares with other tests."""
    for name in list(sys.modules):
        if name.partition(".")[0] in ("models", "parts", "joint", "my_metrics", "stft_mask"):
            del sys.modules[name]
