from pathlib import Path

import numpy as np
import pytest

from avsweep.trainables.data.datasets import EvaluationDataset
from avsweep.trainables.data.indexing.index import build_data_index
from avsweep.trainables.data.settings import DataSettings

SETTINGS = DataSettings(path="synthetic")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def index(cache):
    return build_data_index(SETTINGS, cache)


def test_synthetic_corpus_is_written_once_and_flagged(index, cache):
    file = Path(index.splits["train"].clips[0].audio.path)
    written = file.stat().st_mtime_ns
    assert build_data_index(SETTINGS, cache) == index
    assert file.is_relative_to(cache)
    assert file.stat().st_mtime_ns == written
    assert index.describe_data(SETTINGS)["synthetic"]


@pytest.mark.parametrize("split_by", ["speaker", "utterance"])
def test_every_split_has_speakers_for_four_talkers(cache, split_by):
    settings = DataSettings(path="synthetic", split_by=split_by, talkers=(0, 0, 1))
    assert min(build_data_index(settings, cache).describe_data(settings)["speakers"].values()) >= 4


def test_mouth_correlates_with_its_own_voice(index):
    own, other = [], []
    for example in EvaluationDataset(index, SETTINGS, "validation"):
        darkness = -example.lips[0].numpy().mean(axis=(1, 2))
        loudness = example.dry.numpy().reshape(2, len(darkness), -1).std(axis=2)
        own.append(np.corrcoef(darkness, loudness[0])[0, 1])
        other.append(np.corrcoef(darkness, loudness[1])[0, 1])
    assert np.mean(own) > 0.8
    assert abs(np.mean(other)) < 0.2
