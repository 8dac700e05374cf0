import json
import shutil
import zlib
from collections import Counter

import numpy as np
import pytest
import soundfile
import torch

from avsweep.trainables.data.datasets import DynamicMixingDataset, EvaluationDataset

AUDIO = "audio/wav16k/min"


@pytest.fixture
def lrs(empty):
    return empty.write_two_mix()


def get_corner_value(clip):
    return zlib.crc32(clip.encode()) % 256


@pytest.mark.parametrize(
    ("clip", "speaker"),
    [
        ("63{speaker:017}_{number:05}", "6300000000000000006"),
        ("-a_12_3_b{speaker}c_{number:05}", "-a_12_3_b6c"),
        ("id{speaker:05}__-1_2.x_34-_{number:05}", "id00006"),
    ],
)
def test_each_target_has_its_own_source_and_mouth(empty, clip, speaker):
    index, settings = empty.write_two_mix(clip).open_data()
    assert speaker in index.splits["test"].speakers
    mixtures = EvaluationDataset(index, settings, "test")
    assert len(mixtures) == 3
    for number, example in enumerate(mixtures):
        scene = mixtures.describe_scene(number)
        files = [
            empty.root / AUDIO / f"tt/{kind}/{scene['name']}.wav" for kind in ("mix", "s1", "s2")
        ]
        published = np.stack([soundfile.read(file, dtype="float32")[0] for file in files])
        np.testing.assert_array_equal(example.mixture, published[0])
        np.testing.assert_array_equal(example.reverberant, published[1:])
        clips = scene["name"].removesuffix("_-3.28669").split("_3.28669_")
        assert example.lips[:, 0, 0, 0].tolist() == list(map(get_corner_value, clips))
        ratio = 20 * np.log10(published[1].std() / published[2].std())
        assert scene["ratio_db"] == pytest.approx([ratio, -ratio], abs=1e-3)
    assert len(list(mixtures.iter_enrolment_clips(speaker))) == 1


def write_lists(lrs, directory, prefix):
    for split in ("tr", "cv", "tt"):
        (directory / split).mkdir(parents=True, exist_ok=True)
        names = [path.stem for path in (lrs.root / AUDIO / split / "mix").iterdir()]
        for position, kind in enumerate(("s1", "s2", "mix")):
            rows = []
            for name in names:
                clips = name.removesuffix("_-3.28669").split("_3.28669_")
                mouth = [f"{prefix}mouths/{clip}.npz" for clip in clips[position : position + 1]]
                rows.append([f"{prefix}{AUDIO}/{split}/{kind}/{name}.wav", *mouth, 7680])
            (directory / split / f"{kind}.json").write_text(json.dumps(rows[:: (-1) ** position]))


def test_any_directory_level_gives_same_data(lrs):
    whole = lrs.get_identities()
    (lrs.root / AUDIO / "tt/mix/._x.wav").touch()
    (lrs.root / "mouths/.DS_Store").touch()
    wav = next((lrs.root / AUDIO / "cv/s1").iterdir())
    wav.rename(wav.with_suffix(".WAV"))
    for level in ("", "audio", "audio/wav16k", AUDIO):
        assert lrs.get_identities(path=str(lrs.root / level)) == whole
    directories = [str(lrs.root / AUDIO / split) for split in ("tr", "cv", "tt/mix")]
    assert lrs.get_identities(path=directories) == whole
    assert (
        lrs.get_identities(path=directories[0], validation=directories[1], test=str(lrs.root))
        == whole
    )
    assert "has no validation split" in lrs.get_error_message(path=directories[0])
    assert "has no training split" in lrs.get_error_message(path=directories[2])


@pytest.mark.parametrize(
    ("position", "prefix"),
    [
        ("elsewhere", "{root}/"),
        ("elsewhere", "../../corpus/"),
        ("corpus/lists", ""),
        ("corpus/lists", "/home/someone/LRS2/"),
        ("elsewhere", "D:\\data\\corpus\\"),
    ],
)
def test_json_lists_give_the_data_of_the_tree(lrs, position, prefix):
    directory = lrs.root.parent / position
    write_lists(lrs, directory, prefix.format(root=lrs.root))
    assert lrs.get_identities(path=str(directory)) == lrs.get_identities()


def test_json_list_errors_are_reported(lrs):
    directory = lrs.root.parent / "lists"
    write_lists(lrs, directory, "/gone/")
    (directory / "cv/s1.json").write_text('[["a.wav", 3]]')
    (directory / "tt/s2.json").unlink()
    message = lrs.get_error_message(path=str(directory))
    assert "tr/s1.json: refers to the directory /gone/mouths" in message
    assert "cv/s1.json: expected a JSON list [[wav, mouth, samples], ...]" in message
    assert "tt/s2.json: cannot be read" in message


def test_all_missing_files_are_listed_once(empty):
    lrs = empty.write_two_mix("a_1_b{speaker}_{number:05}")
    removed = [lrs.root / f"mouths/a_1_b{speaker}_00004.npz" for speaker in (0, 7, 8)]
    removed += [next((lrs.root / AUDIO / directory).iterdir()) for directory in ("cv/s2", "tr/mix")]
    for path in removed:
        path.unlink()
    _, *errors = lrs.get_error_message().splitlines()
    assert sorted(errors) == sorted(f"  {path}: is missing" for path in removed)
    shutil.rmtree(lrs.root / "mouths")
    assert "no `mouths` directory" in lrs.get_error_message()


def test_mismatched_lengths_are_rejected(lrs):
    np.savez(lrs.root / "mouths/6300000000000000000_00004.npz", data=lrs.make_frames(6))
    lrs.write_audio(next((lrs.root / AUDIO / "tt/s2").iterdir()), lrs.make_tones(6))
    lrs.write_audio(
        next((lrs.root / AUDIO / "cv/mix").iterdir()), np.zeros(121_000), 1000, "PCM_16"
    )
    message = lrs.get_error_message()
    assert "is 121.00 s long; the maximum for a mixture is 120 s" in message
    assert "0_00004.npz: is 0.24 s long at 25 frames per second, but its audio is 0.48 s" in message
    assert "is 0.24 s long, but its mixture is 0.48 s" in message


def test_training_cycles_through_published_mixtures_in_both_orders(lrs):
    index, settings = lrs.open_data(augment_lips=False)
    mixtures = DynamicMixingDataset(index, settings, 0)
    scenes = [mixtures.get_scene(number) for number in range(60)]
    assert index.training_clips == 3
    assert all(len({s.premixed for s in scenes[at : at + 3]}) == 3 for at in range(0, 60, 3))
    assert 20 < sum(scene.talkers[0].clip == scene.premixed.clips[0] for scene in scenes) < 40
    assert DynamicMixingDataset(index, settings, 0).get_scene(59) == scenes[59]
    for number, scene in enumerate(scenes[:10]):
        example = mixtures[number]
        torch.testing.assert_close(example.mixture, example.dry.sum(0))
        for talker, audio, lips in zip(scene.talkers, example.dry, example.lips, strict=True):
            assert (
                lrs.decode_audio_indexes(audio).tolist() == lrs.decode_video_indexes(lips).tolist()
            )
            assert lips[0, 0, 0] == get_corner_value(talker.clip.audio.name)
            assert (audio.abs().max() > 0.17) == ("/s1/" in talker.clip.audio.path)


@pytest.mark.parametrize(
    ("values", "remixed"),
    [
        ({"noise": "simulated"}, True),
        ({"talkers": (0, 1, 0)}, True),
        ({"ratio_db": (0, 0)}, True),
        ({"remix": True}, True),
        ({"remix": False, "rirs": "simulated"}, False),
    ],
)
def test_scene_settings_remix_training_only(lrs, values, remixed):
    plain, changed = lrs.get_identities(), lrs.get_identities(**values)
    assert [plain[split] != changed[split] for split in plain] == [remixed, False, False]
    index, settings = lrs.open_data(**values)
    mixtures = DynamicMixingDataset(index, settings, 0)
    assert (mixtures.get_scene(0).premixed is None) == remixed
    assert (mixtures[0].noise.std() > 1e-4) == ("noise" in values)
    assert ("were remixed" in index.describe_data(settings)["mixing"]) == remixed
    assert EvaluationDataset(index, settings, "test")[0].noise.std() < 1e-6


def test_published_mixtures_are_scored_whole_up_to_requested_count(lrs):
    lrs.add_mixture("tt", ["a_1", "b_1"], frames=300)
    for path in (lrs.root / AUDIO).glob("tt/*/a_1*"):
        lrs.write_audio(path, soundfile.read(path)[0][:-400])

    def list_lengths(**values):
        mixtures = EvaluationDataset(*lrs.open_data(**values), "test")
        return [
            (mixtures.describe_scene(n)["name"], len(m.mixture)) for n, m in enumerate(mixtures)
        ]

    assert Counter(length for _, length in list_lengths()) == {12 * 640: 3, 300 * 640: 1}
    assert list_lengths(test_mixtures=2) == list_lengths()[:2]
    assert list_lengths(test_mixtures=50) == list_lengths()
    assert (
        "Of 4 published test mixtures, 2 were scored."
        in lrs.describe_data(test_mixtures=2)["notes"]
    )


@pytest.mark.parametrize("kind", ["mix", "s2"])
def test_replaced_test_file_changes_the_test_identity_alone(lrs, kind):
    before = lrs.get_identities()
    lrs.write_audio(next((lrs.root / AUDIO / "tt" / kind).iterdir()), lrs.make_tones(13))
    after = lrs.get_identities()
    assert [before[split] != after[split] for split in before] == [False, False, True]


def test_published_overlap_is_kept_and_reported(lrs):
    assert not lrs.describe_data()["test_speakers_seen"]
    lrs.add_mixture("tt", ["6300000000000000000_00004", "6300000000000000001_00009"])
    data = lrs.describe_data()
    assert data["test_speakers_seen"]
    assert "has 2 of its test speakers and 1 of its test clips in training too" in data["notes"][-1]
