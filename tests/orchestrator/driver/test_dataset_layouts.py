"""A study trains and reports on real speech in each layout."""

import csv
import json
import pickle
import shutil

import numpy as np
import pytest
import soundfile

from avsweep.orchestrator.driver.study_runner import run_study
from avsweep.orchestrator.storage.work_directory import WorkDirectory
from avsweep.search_spaces.loader import load_study
from avsweep.trainables.media.decoding import read_audio, read_mouth

SPEAKERS = {"tr": ("s1", "s2", "s3", "s30"), "cv": ("s4", "s5"), "tt": ("s26", "s31")}
SECOND = slice(16000, 32000)


@pytest.fixture(scope="module")
def clips(shared):
    """Two audio files of each speaker."""
    names = [speaker for speakers in SPEAKERS.values() for speaker in speakers] + ["s32", "s33"]
    return {name: sorted((shared / "data/grid" / name).glob("*.flac"))[:2] for name in names}


def write_audio(path, audio):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio, 16000)


def write_manifest(root, clips):
    with (root / "clips.csv").open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file, delimiter=";")
        table.writerow(["Speaker", "Audio", "Video", "Split"])
        for split, speakers in SPEAKERS.items():
            for audio in (audio for speaker in speakers for audio in clips[speaker]):
                table.writerow([audio.parent.name, audio, audio.with_suffix(".mp4"), split])
    return root / "clips.csv"


def write_corpus(root, clips, features=False):
    for audio in (audio for speakers in SPEAKERS.values() for s in speakers for audio in clips[s]):
        target = root / "corpus" / audio.parent.name / audio.name
        write_audio(target, read_audio(audio)[SECOND])
        mouth = read_mouth(audio.with_suffix(".mp4"))[25:50]
        np.save(target.with_suffix(".npy"), mouth[:, 40:46, 48] / 255 if features else mouth)
    return root / "corpus"


def write_two_mix(root, clips, clip_name="63603225799512{speaker:05}_{number:05}"):
    """Write the tree, and below `lists` its JSON lists with another machine's paths."""
    top = root / "2Mix"
    (top / "mouths").mkdir(parents=True)
    for split, speakers in SPEAKERS.items():
        lists = {"mix": [], "s1": [], "s2": []}
        for number in range(2):
            pair = (speakers[0], speakers[-1]) if number else speakers[-3:][:2]
            ids = [clip_name.format(speaker=int(speaker[1:]), number=number) for speaker in pair]
            name, files = f"{ids[0]}_1.5_{ids[1]}_-1.5", [clips[s][number] for s in pair]
            sources = [0.4 * read_audio(file)[SECOND] for file in files]
            for kind, audio in zip(lists, (sum(sources), *sources), strict=True):
                relative = f"audio/wav16k/min/{split}/{kind}/{name}.wav"
                write_audio(top / relative, audio)
                lists[kind].append([f"/old/{relative}", len(audio)])
            for kind, clip, file in zip(("s1", "s2"), ids, files, strict=True):
                np.savez(
                    top / f"mouths/{clip}.npz", data=read_mouth(file.with_suffix(".mp4"))[25:50]
                )
                lists[kind][-1].insert(1, f"/old/mouths/{clip}.npz")
        (top / "lists" / split).mkdir(parents=True)
        for kind, rows in lists.items():
            (top / "lists" / split / f"{kind}.json").write_text(json.dumps(rows))
    return top


def write_challenge(root, clips):
    """Write a challenge tree.

    Mouth videos serve as faces, with landmarks that select the whole frame.
    """
    points = np.full((68, 2), (128, 160), np.float32)
    points[[33, 36, 39, 42, 45]] = [(129, 137), (93, 94), (113, 95), (146, 95), (167, 94)]
    landmarks = pickle.dumps([points - np.float32((80, 112))] * 75)
    dev = root / "challenge/track1/dev"
    for kind, count in (("mix", 1), ("remix", 2)):
        for number in range(count):
            scene = dev / kind / f"{number:04}"
            files = [clips["s32"][number], clips["s33"][number if kind == "remix" else 1]]
            sources = [0.4 * read_audio(file) for file in files]
            write_audio(scene / "mix.wav", sum(sources))
            for talker, file, source in zip(("s1", "s2"), files, sources, strict=True):
                shutil.copy(file.with_suffix(".mp4"), scene / f"{talker}.mp4")
                (scene / f"{talker}.pkl").write_bytes(landmarks)
                if kind == "remix":
                    write_audio(scene / f"{talker}.wav", source)
    return root / "challenge"


def run_and_read_report(workspace, recipe="gaanet", **settings):
    overrides = [f"{key.replace('_', '.', 1)}={value}" for key, value in settings.items()]
    workspace.write_study(recipe=recipe).compute_stages(*overrides)
    assert run_study(
        load_study(workspace.file, overrides), WorkDirectory(workspace.work_directory), None
    ).complete
    assert np.isfinite(workspace.read_csv("tables/baseline.csv")["si_snri"]).all()
    return (workspace.work_directory / "study/report/report.md").read_text("utf-8")


def test_study_runs_on_manifest(workspace, clips):
    report = run_and_read_report(
        workspace, data_path=write_manifest(workspace.root, clips), data_test_mixtures=2
    )
    assert "The test data is the test split of clips.csv." in report
    assert "No test speaker was seen in training." in report


def test_study_runs_on_precomputed_features(workspace, clips):
    path = write_corpus(workspace.root, clips, features=True)
    report = run_and_read_report(
        workspace, data_path=path, lips_front_end="precomputed", lips_features=6
    )
    assert "split by speaker" in report


def test_study_runs_on_lrs_tree(workspace, clips):
    report = run_and_read_report(workspace, data_path=write_two_mix(workspace.root, clips))
    assert "The test data is the published test split of 2Mix." in report
    assert "Training used the published mixtures" in report


def test_study_runs_on_voxceleb_lists_with_rirs_and_noise(workspace, clips):
    path = write_two_mix(workspace.root, clips, "id{speaker:05}_a_b-c_1_2-e_{number:05}") / "lists"
    report = run_and_read_report(workspace, "cfavss", data_path=path, data_talkers="[0.5, 0.5, 0]")
    assert "the sources of the published mixtures were remixed" in report


def test_study_runs_on_several_datasets_and_challenge(workspace, clips):
    paths = f"[{write_corpus(workspace.root, clips)}, {write_two_mix(workspace.root, clips)}]"
    held_out = write_challenge(workspace.root, clips)
    report = run_and_read_report(
        workspace, data_path=paths, data_validation=held_out, data_test=held_out
    )
    assert "divided between validation and test" in report


def test_table_remixes_all_rows_if_the_training_scenes_of_one_need_it(workspace, clips):
    workspace.write_study(
        "ablations:\n  noise: {vary: {data.training.noise: [simulated]}}\n"
        "  size: {vary: {data.training.fraction: [0.5]}}"
    )
    plan = workspace.build_plan(f"data.path={write_two_mix(workspace.root, clips)}")
    remixed = {
        table.name: [
            row.variant.replicates[0].chain[0].spec["train"]["remix"] for row in table.rows
        ]
        for table in plan.tables
    }
    assert remixed == {"noise": [True, True], "size": [False, False]}
    assert plan.tables[1].rows[0].variant is plan.baseline
