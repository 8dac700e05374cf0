import numpy as np
import pytest

from avsweep.trainables.data.datasets import EvaluationDataset
from avsweep.trainables.media import mouth_crop


@pytest.fixture
def challenge(corpus):
    return corpus.create_sibling("挑战 赛")


def load_scenes(corpus, split, **values):
    mixtures = EvaluationDataset(*corpus.open_data(**values), split)
    return {
        (s := mixtures.describe_scene(n))["name"]: s | {"batch": m} for n, m in enumerate(mixtures)
    }


def test_test_split_includes_scenes_with_and_without_reference(corpus, challenge):
    actual = load_scenes(corpus, "test", test=str(challenge.write_challenge().root))
    assert sorted(actual) == [f"track1/dev/{k}/00{n}" for k in ("mix", "remix") for n in (0, 1)]
    for name, scene in actual.items():
        batch, referenced = scene["batch"], "remix" in name
        assert scene["referenced"] == referenced
        assert scene["speakers"] == ["王", f"李{name[-1]}"]
        assert scene["texts"] == ["你好 s1", "你好 s2"]
        assert np.isfinite(scene["ratio_db"]).tolist() == [referenced] * 2
        assert batch.mixture.std() > 0.1
        np.testing.assert_allclose(batch.dry.sum(0), batch.mixture * referenced, atol=1e-6)
        directory = challenge.root / name
        mouths = mouth_crop.crop_video_with_landmarks(directory / "s2.mp4", directory / "s2.pkl")
        np.testing.assert_array_equal(batch.lips[1], mouths[:, 4:92, 4:92])

    mixtures = EvaluationDataset(
        *corpus.open_data(test=str(challenge.root), test_mixtures=2), "test"
    )
    assert [mixtures.describe_scene(number)["referenced"] for number in (0, 1)] == [True, False]
    assert len(list(mixtures.iter_enrolment_clips("王"))) == 2


def test_any_directory_level_is_accepted(corpus, challenge):
    challenge.write_challenge()
    whole = corpus.get_identities(test=str(challenge.root))
    for level in ("track1", "track1/dev"):
        assert corpus.get_identities(test=str(challenge.root / level)) == whole
    assert len(load_scenes(corpus, "test", test=str(challenge.root / "track1/dev/remix"))) == 2
    bare = corpus.create_sibling("bare").write_challenge(level="", scenes=1)
    assert sorted(load_scenes(corpus, "test", test=str(bare.root))) == ["mix/000", "remix/000"]
    assert "no training split" in corpus.get_error_message(path=str(bare.root))
    assert "no training split" in corpus.get_error_message(path=str(challenge.root))


def test_validation_uses_referenced_scenes_of_dev(corpus, challenge):
    root = str(
        challenge.write_challenge().write_challenge("track1/test", scenes=1, sources=False).root
    )
    values = {"validation": root, "test": root}
    assert sorted(load_scenes(corpus, "validation", **values)) == [
        "track1/dev/remix/000",
        "track1/dev/remix/001",
    ]
    data = corpus.describe_data(**values)
    assert data["mixtures"]["test"] == 2
    assert data["referenced"] == {"train": True, "validation": True, "test": False}
    assert data["transcribed"] == {"train": False, "validation": True, "test": False}
    message = corpus.get_error_message(validation=f"{root}/track1/test")
    assert message.count("\n") == 1
    assert "has no scene with clean sources" in message


def test_scenes_shared_by_validation_and_test_go_to_one(corpus, challenge):
    values = dict.fromkeys(("validation", "test"), str(challenge.write_challenge().root))
    validation, test = (load_scenes(corpus, split, **values).keys() for split in values)
    assert (len(validation), len(test), len(validation | test)) == (1, 3, 4)
    assert (
        "divided between validation and test"
        in corpus.describe_data(**values)["origins"]["test"][0]
    )


def test_face_is_cropped_once(corpus, challenge, monkeypatch):
    root = str(challenge.write_challenge(scenes=1).root)
    before = corpus.get_identities(test=root)
    cropped, cut = [], mouth_crop.crop_video_with_landmarks
    monkeypatch.setattr(
        mouth_crop, "crop_video_with_landmarks", lambda *f: cropped.append(f) or cut(*f)
    )
    assert corpus.get_identities(test=root) == before
    video = challenge.root / "track1/dev/mix/000/s1.mp4"
    challenge.write_video(video, challenge.make_frames(6, side=64) + 50)
    assert corpus.get_identities(test=root)["test"] != before["test"]
    assert cropped == [(video, video.with_suffix(".pkl"))]


def test_all_errors_of_challenge_directory_are_listed(corpus, challenge):
    dev = challenge.write_challenge().root / "track1/dev"
    (dev / "mix/000/mix.wav").unlink()
    (dev / "mix/001/s1.pkl").write_bytes(b"cos\nsystem\n.")
    (dev / "remix/000/s2.wav").unlink()
    (dev / "remix/001/s1.txt").write_bytes("你好".encode("gbk"))
    (dev / "remix_manifest.json").write_text('[{"id": 1}]')
    message = corpus.get_error_message(test=str(challenge.root))
    for expected in (
        "mix/000/mix.wav: is missing",
        "mix/001/s1.mp4: cannot be cropped",
        "remix/000/s2.wav: is missing",
        "remix/001/s1.txt: is not UTF-8",
        "remix_manifest.json: expected JSON objects with mix_id",
    ):
        assert expected in message
