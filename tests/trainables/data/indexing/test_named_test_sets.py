import shutil
from pathlib import Path

import pytest

from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.data import settings as data_settings
from avsweep.trainables.data.datasets import DynamicMixingDataset, EvaluationDataset
from avsweep.trainables.data.indexing.named_test_sets import build_test_set_index, describe_test_set


def open_test_set(corpus, **values):
    index, base = corpus.open_data()
    settings = base.apply_test_set(data_settings.TestSetSettings(**values))
    return build_test_set_index(index, settings, corpus.cache), settings


@pytest.fixture
def other(empty):
    other = empty.create_sibling("other")
    for name in ("a/1", "a/2", "b/1"):
        other.add_clip(name)
    return other


def test_other_dataset_replaces_only_the_test_split(corpus, other):
    index, settings = open_test_set(corpus, path=str(other.root), mixtures=3)
    assert index.splits["test"].speakers == {"a", "b"}
    assert len(EvaluationDataset(index, settings, "test")) == 3
    assert index.splits["train"] == corpus.build_index().splits["train"]
    with pytest.raises(BadInput, match=r"too few speakers .* 3 talkers"):
        open_test_set(corpus, path=str(other.root), talkers=(0, 1, 0))


def test_path_of_the_study_itself_gives_its_test_split(corpus):
    index, _ = open_test_set(corpus, path=str(corpus.root))
    assert index.splits["test"] == corpus.build_index().splits["test"]


@pytest.mark.parametrize(
    ("split", "message"),
    [("train", "same audio as the training clip"), ("validation", "also in validation")],
)
def test_clip_of_training_or_validation_is_rejected(corpus, other, split, message):
    shutil.copy(corpus.build_index().splits[split].clips[0].audio.path, other.root / "a/1.wav")
    with pytest.raises(BadInput, match=message):
        open_test_set(corpus, path=str(other.root))


def test_training_speaker_is_rejected(corpus, other):
    other.add_clip(f"{min(corpus.build_index().splits['train'].speakers)}/new")
    with pytest.raises(BadInput, match="also training speakers"):
        open_test_set(corpus, path=str(other.root))


def test_scene_key_mixes_published_sources_anew(empty, sounds):
    empty.write_two_mix()
    assert EvaluationDataset(*open_test_set(empty, mixtures=2), "test").get_scene(0).premixed
    data = open_test_set(empty, talkers=(0, 1, 0), **sounds)
    scene = EvaluationDataset(*data, "test").get_scene(0)
    assert (scene.premixed, len(scene.talkers)) == (None, 3)
    assert Path(scene.noise.sound.path).parent.name == "noise"
    assert "mixed anew" in describe_test_set(*data)["origins"][0]


def test_training_overrides_leave_the_held_out_splits(corpus, sounds):
    plain, changed = corpus.get_identities(), corpus.get_identities(training=sounds)
    assert [split for split in plain if plain[split] != changed[split]] == ["train"]
    data = corpus.open_data(training=sounds)
    assert DynamicMixingDataset(*data, 0).get_scene(0).noise.sound.path.startswith(sounds["noise"])
    assert EvaluationDataset(*data, "validation").get_scene(0).noise is None


def test_smaller_fraction_is_a_subset_with_as_many_steps(empty):
    empty.add_speakers(clips=10)
    subsets = []
    for fraction in (0.3, 0.5, 1):
        index, settings = empty.open_data(training={"fraction": fraction})
        dataset = DynamicMixingDataset(index, settings, seed=len(subsets))
        subsets.append(
            {t.clip.audio.name for n in range(300) for t in dataset.get_scene(n).talkers}
        )
        assert index.training_clips == 20
    assert list(map(len, subsets)) == [6, 10, 20] and subsets[0] < subsets[1] < subsets[2]


def test_fraction_of_published_mixtures_limits_their_sources(empty):
    index, settings = empty.write_two_mix().open_data(remix=True, training={"fraction": 0.3})
    assert len(index.select_training_data(settings).clips) == 2
    with pytest.raises(BadInput, match=r"data\.training\.noise cannot apply"):
        index.select_training_data(
            empty.build_settings(remix=False, training={"noise": "simulated"})
        )
