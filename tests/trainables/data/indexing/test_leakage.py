"""Speakers and clips that several splits or sets share."""

import itertools
import shutil

import numpy as np
import pytest

from avsweep.trainables.data.datasets import DynamicMixingDataset
from avsweep.trainables.data.settings import SPLITS

VOXCELEB_CLIP = "id{:05}_a_b-c_1_2-e_00001"


@pytest.fixture
def voxceleb(empty):
    """As published: validation mixes the test clips, at other gains."""
    (empty.root / "mouths").mkdir()
    for split, speakers in (("tr", range(9)), ("cv", (12, 11, 10)), ("tt", (10, 11, 12))):
        for pair in itertools.combinations(speakers, 2):
            empty.add_mixture(split, [VOXCELEB_CLIP.format(speaker) for speaker in pair], 6)
    return empty


def get_speaker_names(index, split):
    return {speaker.rpartition("/")[2] for speaker in index.splits[split].speakers}


def assert_disjoint_speakers(index):
    for first, second in itertools.combinations(SPLITS, 2):
        assert not get_speaker_names(index, first) & get_speaker_names(index, second)


def test_leaking_validation_is_replaced_by_held_out_speakers(voxceleb):
    index = voxceleb.build_index()
    assert_disjoint_speakers(index)
    assert len(index.splits["validation"].premixed) >= 2
    assert get_speaker_names(index, "test") == {"id00010", "id00011", "id00012"}
    assert (
        "contains 3 test clips, so validation was held out" in voxceleb.describe_data()["notes"][0]
    )
    assert index.changes


def test_allowed_validation_overlap_is_reported(voxceleb):
    allowed = {"allow_validation_overlap": True}
    index = voxceleb.build_index(**allowed)
    assert get_speaker_names(index, "validation") == get_speaker_names(index, "test")
    assert "shares 3 of its recordings with test" in voxceleb.describe_data(**allowed)["notes"][0]
    assert voxceleb.get_identities(**allowed)["test"] == voxceleb.get_identities()["test"]
    assert not index.changes


def test_copies_of_test_clips_are_left_out_of_validation(corpus):
    validation, test = corpus.create_sibling("dev"), corpus.create_sibling("eval")
    for speaker in "abc":
        validation.add_clip(f"{speaker}/dev")
        test.add_clip(f"{speaker.upper()}/eval")
    sets = {"validation": str(validation.root), "test": str(test.root)}
    shutil.copy(test.root / "A/eval.wav", validation.root / "a/dev.wav")
    assert corpus.build_index(**sets).splits["validation"].speakers == {"b", "c"}
    shutil.copy(test.root / "B/eval.wav", validation.root / "b/dev.wav")
    assert (
        "dev.wav: is a validation clip that is also in test or training"
        in corpus.get_error_message(**sets)
    )


@pytest.mark.parametrize("test_first_only", [False, True])
def test_equal_speaker_names_across_datasets_share_split(empty, test_first_only):
    other = empty.create_sibling("other")
    for corpus, speakers in ((empty, range(14)), (other, range(4, 12))):
        for speaker in speakers:
            corpus.add_clip(f"s{speaker}/{corpus.root.name}", frames=6)
    values = {"path": [str(empty.root), str(other.root)]}
    values |= {"test": str(empty.root)} if test_first_only else {}
    index = empty.build_index(**values)
    assert_disjoint_speakers(index)
    assert index.changes and not empty.describe_data(**values)["speakers_identified"]


def test_remixing_covers_the_ratios_of_the_published_mixtures(empty):
    corpus = empty.write_two_mix()  # its gains are +3.29 and -3.29 dB

    def get_widest_ratio(**values):
        mixtures = DynamicMixingDataset(*corpus.open_data(remix=True, **values), seed=0)
        return np.abs(
            [mixtures.get_scene(number).compute_ratio_db(0) for number in range(200)]
        ).max()

    assert 6.58 < get_widest_ratio() <= 7
    assert 4.8 < get_widest_ratio(ratio_db=[-5, 5]) <= 5
    assert corpus.get_identities(remix=True)["train"]["ratio_db"] == [-7, 7]
    assert "-7 to 7 dB" in corpus.describe_data(remix=True)["mixing"]
