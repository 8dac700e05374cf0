import pytest
import torch

from avsweep.trainables.data.indexing.index import build_data_index
from avsweep.trainables.data.settings import DataSettings


@pytest.fixture(scope="session")
def data():
    return DataSettings(path="synthetic", segment_seconds=0.2, validation_mixtures=1)


@pytest.fixture(scope="session")
def index(data, synthetic_cache):
    return build_data_index(data, synthetic_cache)


@pytest.fixture
def pixels():
    """(batch, speaker, frame, 88, 88)"""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (1, 2, 3, 88, 88), generator=generator).byte()
