import numpy as np
import pytest
import torch

from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.data.datasets import DynamicMixingDataset, EvaluationDataset


@pytest.fixture
def features(corpus):
    """Feature 0 is the frame's number. The last frame is missing."""
    for file in corpus.root.glob("*/*.npy"):
        np.save(file, np.arange(11.0)[:, None] - np.arange(5))
    return corpus


def test_features_stay_aligned_and_are_not_augmented(features):
    index, settings = features.open_data()
    assert index.lip_features == 5
    assert features.get_identities(augment_lips=False) == features.get_identities()
    for number in range(10):
        example = DynamicMixingDataset(index, settings, 0)[number]
        assert example.lips.dtype == torch.float32
        for audio, lips in zip(example.dry, example.lips, strict=True):
            frames = features.decode_audio_indexes(audio).clip(max=10)
            np.testing.assert_array_equal(lips, frames[:, None] - np.arange(5))


def test_features_cannot_be_degraded(features):
    with pytest.raises(BadInput, match=r"data\.damage: .*disable blur"):
        features.get_identities(damage={"blur": 0.1})
    with pytest.raises(BadInput, match=r"evaluate\.conditions: .*disable mask"):
        EvaluationDataset(*features.open_data(), "test", "mask")


def test_mouth_files_must_have_same_type(features):
    np.save(features.root / "s0/c0.npy", features.make_frames(12))
    np.save(features.root / "s1/c0.npy", np.ones((12, 7)))
    np.save(features.root / "s2/c0.npy", np.full((12, 5), np.nan))
    message = features.get_error_message()
    assert (
        "s0/c0.npy: contains pixels, but most mouth files contain 5 features per frame" in message
    )
    assert "s1/c0.npy: contains 7 features per frame" in message
    assert "s2/c0.npy: cannot be read" in message
