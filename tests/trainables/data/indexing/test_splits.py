import shutil

import numpy as np
import pytest
import soundfile

from avsweep.trainables.data.datasets import DynamicMixingDataset, EvaluationDataset


def write_other_corpus(corpus, name, speakers):
    other = corpus.create_sibling(name)
    for speaker in speakers:
        for clip in range(2):
            other.add_clip(f"{speaker}/{name}{clip}")
    return str(other.root)


def test_combined_datasets_keep_splits_and_speakers_separate(corpus):
    paths = [str(corpus.root), write_other_corpus(corpus, "more", [f"s{n}" for n in range(6)])]
    alone, joined = corpus.build_index().splits, corpus.build_index(path=paths).splits
    for split, split_data in alone.items():
        expected = {f"{name}/{s}" for name in ("corpus", "more") for s in split_data.speakers}
        assert joined[split].speakers == expected
    assert corpus.get_identities(path=paths[:1]) == corpus.get_identities()
    assert (
        corpus.get_identities(path=paths, test=paths[0])["test"] == corpus.get_identities()["test"]
    )
    moved = shutil.copytree(paths[1], corpus.root.parent / "moved")
    assert corpus.get_identities(path=[paths[0], str(moved)]) == corpus.get_identities(path=paths)


def test_corpus_joins_a_premixed_set(corpus):
    paths = [str(corpus.root), str(corpus.create_sibling("lrs").write_two_mix().root)]
    index, settings = corpus.open_data(path=paths)
    training = DynamicMixingDataset(index, settings, 0)
    assert index.training_clips == 7
    assert sum(training.get_scene(number).premixed is not None for number in range(70)) == 30
    assert len(EvaluationDataset(index, settings, "test")) == 3 + 48
    few = EvaluationDataset(index, corpus.build_settings(path=paths, test_mixtures=4), "test")
    assert [few.describe_scene(n)["speakers"][0][:3] for n in range(len(few))] == [
        "lrs",
        *["cor"] * 3,
    ]


def test_separate_held_out_datasets_leave_corpus_for_training(corpus):
    values = {
        "validation": write_other_corpus(corpus, "dev", "ab"),
        "test": write_other_corpus(corpus, "eval", "cde"),
    }
    assert list(corpus.describe_data(**values)["speakers"].values()) == [6, 2, 3]
    assert corpus.describe_data(**values)["origins"]["test"] == ["all of eval"]
    unpaired = write_other_corpus(corpus, "lonely", "z")
    assert "test has 1. Provide 2 speakers for each split" in corpus.get_error_message(
        test=unpaired
    )
    assert "data.test: /nowhere is missing" in corpus.get_error_message(test="/nowhere")


def test_another_test_set_changes_no_training_on_a_published_set(empty):
    before = empty.write_two_mix().get_identities()
    shutil.rmtree(empty.root / "audio/wav16k/min/tt/mix")
    after = empty.get_identities(test=write_other_corpus(empty, "eval", "ab"))
    assert [before[split] != after[split] for split in before] == [False, False, True]


def test_one_corpus_for_validation_and_test_is_divided_by_speaker(corpus):
    held_out = write_other_corpus(corpus, "held out", "abcd")
    splits = corpus.build_index(validation=held_out, test=held_out).splits
    assert splits["validation"].speakers ^ splits["test"].speakers == set("abcd")


def test_training_speaker_in_the_test_set_needs_split_by_utterance(empty):
    corpus = empty.add_speakers(6, 3)
    test = write_other_corpus(corpus, "eval", [f"s{n}" for n in range(6)])
    assert "has test speakers who are also training speakers" in corpus.get_error_message(test=test)
    assert corpus.describe_data(test=test, split_by="utterance")["test_speakers_seen"]


@pytest.mark.parametrize("split_by", ["speaker", "utterance"])
def test_training_clip_under_a_test_name_is_rejected(empty, split_by):
    splits = empty.add_speakers(6, 3).build_index(split_by=split_by).splits
    trained, tested = (splits[split].clips[0].audio.path for split in ("train", "test"))
    shutil.copy(trained, tested)
    expected = f"{tested}: is a test clip with the same audio as the training clip {trained}"
    assert expected in empty.get_error_message(split_by=split_by)


def test_training_clip_within_a_test_mixture_of_another_set_is_rejected(corpus):
    lrs = corpus.create_sibling("lrs").write_two_mix()
    source = next(lrs.root.glob("audio/wav16k/min/tt/s1/*"))
    shutil.copy(lrs.root / f"mouths/{source.name[:25]}.npz", corpus.root / "s0/whole.npz")
    test = {"test": str(lrs.root), "validation": str(lrs.root)}
    corpus.write_audio("s0/whole.wav", corpus.make_tones(17)[::-1])
    corpus.build_index(**test)
    corpus.write_audio("s0/whole.wav", np.pad(0.7 * soundfile.read(source)[0], (0, 5 * 640)))
    assert "the same audio as the training clip" in corpus.get_error_message(**test)


@pytest.mark.parametrize("equal", [True, False])
def test_training_clip_in_another_set_and_container_is_rejected(corpus, equal):
    test = write_other_corpus(corpus, "eval", "ab")
    trained = corpus.build_index(test=test).splits["train"].clips[0].audio.path
    corpus.write_audio(trained, corpus.make_tones(12), subtype="PCM_16")
    samples = soundfile.read(trained, dtype="int16")[0]
    samples[0] += not equal
    shutil.copy(f"{test}/a/eval0.npy", f"{test}/a/twin.npy")
    corpus.write_audio(f"{test}/a/twin.flac", samples, subtype="PCM_16")
    if equal:
        assert "twin.flac: is a test clip" in corpus.get_error_message(test=test)
    else:
        assert corpus.describe_data(test=test)["clips"]["test"] == 5
