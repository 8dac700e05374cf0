import pytest
import torch
from torch import nn

from avsweep.trainables.data.batch import Batch
from avsweep.trainables.data.settings import DataSettings
from avsweep.trainables.extraction import ExtractionSettings, ExtractionTask
from avsweep.trainables.losses.snr import compute_si_snr, compute_snr
from avsweep.trainables.recipes.gaanet.recipe import GAANetRecipe


class LipGain(nn.Module):
    def forward(self, mixture, lips):
        return mixture * lips[..., 0].repeat_interleave(640, 1).sigmoid()


class LipGainTask(ExtractionTask):
    @staticmethod
    def network(settings, lip_features):
        return LipGain()


@pytest.fixture
def batch():
    torch.manual_seed(0)
    sources, noise = torch.randn(3, 2, 3200), torch.zeros(3, 3200)
    lips = torch.randint(256, (3, 2, 5, 88, 88), dtype=torch.uint8)
    return Batch(sources.sum(1), lips, sources, torch.randn_like(sources), noise)


def build_user_task(**sections):
    settings = ExtractionSettings(**sections)
    return LipGainTask(settings, LipGainTask.build_model(settings, None))


def build_preset_task(preset, **model):
    sections = dict(GAANetRecipe.presets[preset])
    DataSettings(path="synthetic", **sections.pop("data"))
    sections["model"] = sections.get("model", {}) | model
    (training,) = GAANetRecipe().trainings(GAANetRecipe.settings_class(**sections))
    return training.task(training.settings, training.task.build_model(training.settings, None))


@pytest.mark.parametrize(("kind", "ratio"), [("si_snr", compute_si_snr), ("snr", compute_snr)])
@pytest.mark.parametrize(("training", "speakers"), [(True, 1), (False, 2)])
def test_loss_is_against_the_reverberant_speakers(batch, kind, ratio, training, speakers):
    outcome = build_user_task(loss={"kind": kind, "max_db": 10}).train(training)(batch)
    assert outcome.estimate.shape == (3, speakers, 3200)
    assert torch.equal(outcome.target, batch.reverberant[:, :speakers])
    torch.testing.assert_close(outcome.loss, -ratio(outcome.estimate, outcome.target, 10).mean())


def test_each_estimate_pairs_its_own_mixture_and_lips(batch):
    model = build_user_task().model
    alone = model(batch.mixture[1:2], batch.lips[1:2, 1:])
    torch.testing.assert_close(model(batch.mixture, batch.lips)[1:2, 1:], alone)


def test_only_a_network_with_a_token_embeds(batch):
    inputs = batch.mixture, batch.lips
    assert build_user_task().model.embed(*inputs) is None
    assert build_preset_task("tiny", gga=False).model.embed(*inputs) is None
    assert build_preset_task("tiny", audio_channels=6).model.embed(*inputs).shape == (3, 2, 6)


@pytest.mark.parametrize("preset", ["paper", "small", "tiny"])
def test_each_preset_runs_on_the_meta_device(batch, preset):
    with torch.device("meta"):
        task = build_preset_task(preset, n1=1, n2=0)
    assert task(batch.to(torch.device("meta"))).estimate.shape == (3, 1, 3200)


@pytest.mark.parametrize("bf16", [False, True])
def test_small_preset_learns_a_batch(batch, bf16):
    task = build_preset_task("small", n1=1, n2=0, depth=1)
    optimizer, losses = torch.optim.Adam(task.parameters(), 3e-3), []
    for _ in range(15):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = task(batch).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.5
    assert all(p.grad is not None for p in task.parameters())
