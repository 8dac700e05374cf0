import copy
import os

import numpy as np
import pytest
import torch

from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.datasets import DynamicMixingDataset, EvaluationDataset
from avsweep.trainables.dataloading.feature_cache import SHARDS, FeatureStore, create_training_cache
from avsweep.trainables.dataloading.loader import load_batches, load_evaluation_batches
from avsweep.trainables.recipe import Training, build_chain
from avsweep.trainables.recipes.gaanet.task import GAANetTask, GAANetTaskSettings
from avsweep.trainables.settings import TrainSettings
from avsweep.trainables.training.trainer import Trainer


@pytest.fixture
def create_task(resnet_file):
    """A task, and the list of the clips whose features it computes."""

    def build_task():
        sizes = {"n1": 1, "n2": 0, "depth": 1, "audio_channels": 4}
        settings = GAANetTaskSettings(lips={"weights": str(resnet_file)}, model=sizes)
        task, computed = GAANetTask(settings, GAANetTask.build_model(settings, None)), []
        network = task.model.front_end.network
        network.register_forward_pre_hook(lambda _, inputs: computed.extend(inputs[0]))
        return task, computed

    return build_task


@pytest.fixture
def unaugmented_data(data):
    return data.model_copy(update={"augment_lips": False})


def test_second_trial_reads_cached_features(create_task, index, unaugmented_data, tmp_path):
    mixtures = DynamicMixingDataset(index, unaugmented_data, seed=0)

    def run_trial(dist_context, groups, change=0):
        task, computed = create_task()
        task.model.front_end.network.trunk[3][1].bn2.bias[0] += change
        features = create_training_cache(task, unaugmented_data, dist_context)
        computed.clear()
        batches = list(load_batches(mixtures, groups, dist_context, features))
        task(batches[0]).loss.backward()
        return torch.cat([batch.lips for batch in batches]), len(computed)

    cached = DistributedContext(cache_directory=tmp_path)
    expected, _ = run_trial(DistributedContext(), [[0, 1]])
    assert expected.shape == (2, 1, 5, 512)
    for groups, count in [([[0], [1]], 2), ([[0, 1]], 0)]:
        lips, computed = run_trial(cached, groups)
        assert torch.equal(lips, expected)
        assert computed == count
    assert run_trial(cached, [[0]], change=0.01)[1] == 1


def test_scoring_reads_the_features_of_the_pixels(create_task, index, data, tmp_path, monkeypatch):
    monkeypatch.setattr(EvaluationDataset, "_count_frames", lambda *_: 4)
    mixtures, dist_context = (
        EvaluationDataset(index, data, "validation"),
        DistributedContext(cache_directory=tmp_path),
    )
    model = create_task()[0].model.eval()
    ((_, plain),), ((_, ahead),) = (
        load_evaluation_batches(mixtures, dist_context),
        load_evaluation_batches(mixtures, dist_context, model),
    )
    torch.testing.assert_close(model(*ahead[:2]), model(*plain[:2]), atol=1e-4, rtol=1e-3)
    assert len(list(tmp_path.rglob("*.f32"))) == 2


def test_augmented_training_is_not_cached(create_task, data, unaugmented_data, tmp_path):
    damaged = unaugmented_data.model_copy(update={"damage": type(data.damage)(blur=0.1)})
    task, dist_context = create_task()[0], DistributedContext(cache_directory=tmp_path)
    assert create_training_cache(task, data, dist_context) is None
    assert create_training_cache(task, damaged, dist_context) is None


def test_store_evicts_least_recently_used(tmp_path):
    features = np.ones((2, 3), np.float32)
    store = FeatureStore(tmp_path, capacity_bytes=2 * features.nbytes * SHARDS)
    for key in b"\0a", b"\0b":
        store.put(key, features)
    for path in tmp_path.rglob("*.f32"):
        os.utime(path, (1, 1))
    store.get(b"\0a", (2, 3))
    store.put(b"\0c", features)
    retained = [store.get(key, (2, 3)) is not None for key in (b"\0a", b"\0b", b"\0c")]
    assert retained == [True, False, True]


def test_truncated_entry_or_unwritable_directory_is_miss(tmp_path):
    features, store = np.ones((2, 3), np.float32), FeatureStore(tmp_path)
    store.put(b"a", features)
    (path,) = tmp_path.rglob("*.f32")
    path.write_bytes(path.read_bytes()[:12])
    blocked = FeatureStore(path)
    blocked.put(b"a", features)
    assert store.get(b"a", (2, 3)) is None
    assert blocked.get(b"a", (2, 3)) is None


def test_checkpoint_omits_front_end(create_task, index, unaugmented_data, monkeypatch):
    monkeypatch.setattr(EvaluationDataset, "_count_frames", lambda *_: 4)
    train = TrainSettings(epochs=2, steps_per_epoch=1, batch_size=1)
    settings = create_task()[0].settings.model_copy(update={"train": train})
    training = Training("train", GAANetTask, settings)
    first, resumed = (
        Trainer(training, None, index, unaugmented_data, 0, DistributedContext()) for _ in range(2)
    )
    first.run_epoch()
    state = copy.deepcopy(first.state_dict())
    assert not any("front_end" in name for name in [*state["task"], *state["best_weights"]])
    resumed.load_state_dict(state)
    build_chain([training]).load_state_dict(resumed.best_weights)
    first.run_epoch()
    resumed.run_epoch()
    assert resumed.history[-1]["loss"] == first.history[-1]["loss"]
