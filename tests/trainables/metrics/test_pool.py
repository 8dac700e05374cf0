import numpy as np
import pandas as pd
import pytest
import torch

from avsweep.orchestrator.stages.config import Configuration
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.datasets import EvaluationDataset
from avsweep.trainables.data.indexing.index import build_data_index
from avsweep.trainables.evaluation.evaluator import score_clips
from avsweep.trainables.metrics import perceptual, pool


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_other_processes_give_the_same_rows(synthetic_cache, monkeypatch, device):
    overrides = {"data.path": "synthetic", "data.test_mixtures": 4}
    data = Configuration.from_preset("gaanet", "tiny", overrides).data
    mixtures = EvaluationDataset(build_data_index(data, synthetic_cache), data, "test")

    def score_dataset(dist_context):
        scored = score_clips(
            lambda mixture, lips: mixture[:, None].expand(-1, 2, -1),
            [lambda estimate: estimate, torch.abs],
            mixtures,
            metrics=["pesq", "si_snri", "sdri", "stoi"],
            reference="reverberant",
            wrong_lips=True,
            dist_context=dist_context,
        )
        return pd.DataFrame(scored)

    expected = score_dataset(DistributedContext())
    monkeypatch.setattr(pool, "_MIN_CLIPS", 1)
    monkeypatch.setattr(pool, "_MAX_PENDING_CLIPS", 3)
    monkeypatch.setattr(perceptual, "_compute_pesq", None)  # so that this process cannot score it
    actual = score_dataset(DistributedContext(torch.device(device), loader_processes=2))
    assert np.isfinite(expected[["pesq", "sdri", "stoi"]]).all(axis=None)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-6)
