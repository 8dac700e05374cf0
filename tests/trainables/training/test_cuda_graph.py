import os
import random
import socket
import subprocess
import sys
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn

from avsweep.models.compilation import EagerFallbackWarning, is_compiled
from avsweep.models.gaanet.ops import resampling
from avsweep.orchestrator.stages.config import Configuration
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.batch import Batch
from avsweep.trainables.data.indexing.index import build_data_index
from avsweep.trainables.recipe import build_chain
from avsweep.trainables.training.train_step import TrainStep
from avsweep.trainables.training.trainer import Trainer

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda")
DROPOUTS = ["model.dropout", "model.drop_path", "model.token_dropout"]
TRAINING = {"steps_per_epoch": 12, "clip_norm": None, "lr": 1e-4}


class Steps(NamedTuple):
    losses: torch.Tensor
    gradients: torch.Tensor  # (step, weight)
    replayed: bool
    compiled: bool


@dataclass(frozen=True)
class AlwaysDistributedContext(DistributedContext):
    """Uses its process group even when it is alone."""

    is_distributed = True


def build_configuration(changes, recipe="gaanet"):
    sections = ["train"] if recipe == "gaanet" else ["coarse.train", "refine.train"]
    overrides = {"data.path": "synthetic"} | ({"model.n1": 2} if recipe == "gaanet" else {})
    train = TRAINING | {k.removeprefix("train."): v for k, v in changes.items() if "train." in k}
    overrides |= {f"{section}.{key}": value for section in sections for key, value in train.items()}
    overrides |= {key: value for key, value in changes.items() if "train." not in key}
    return Configuration.from_preset(recipe, "tiny", overrides)


def create_batch(clip_count, seed):
    generator = torch.Generator().manual_seed(seed)
    voices = torch.randn(clip_count, 2, 6400, generator=generator)
    lips = torch.randint(256, (clip_count, 2, 10, 88, 88), generator=generator, dtype=torch.uint8)
    return Batch(voices.sum(1), lips, voices, voices, torch.zeros(clip_count, 6400))


def run_steps(changes, dist_context=DistributedContext(GPU), recipe="gaanet", modify_task=None):  # noqa: B008
    *earlier, training = build_configuration(changes, recipe).trainings
    torch.manual_seed(0)
    upstream = build_chain(earlier) if earlier else None
    task = training.task(training.settings, training.task.build_model(training.settings, upstream))
    if modify_task:
        modify_task(task)
    train_step, losses, gradients = TrainStep(task.to(dist_context.device), dist_context), [], []
    for seed in range(3):
        torch.manual_seed(seed)
        random.seed(seed)
        batch = Batch(
            *(
                tensor[dist_context.rank :: dist_context.world_size]
                for tensor in create_batch(6, seed)
            )
        )
        losses.append(
            dist_context.all_reduce_mean(
                train_step.step(batch.to(dist_context.device), lr_factor=1)
            )
        )
        weights = [weight for weight in task.parameters() if weight.grad is not None]
        gradients.append(torch.cat([weight.grad.flatten() for weight in weights]))
    results = torch.stack(losses).cpu(), torch.stack(gradients).cpu()
    return Steps(*results, bool(train_step._graph_runner._captures), is_compiled(task))


def add_unused_weight(task):
    task.unused = nn.Parameter(torch.ones(1))


def assert_close(actual, expected, tolerance=1e-3):
    for result, reference in zip(actual[:2], expected[:2], strict=True):
        assert ((result - reference).norm(dim=-1) < tolerance * reference.norm(dim=-1)).all()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"train.micro_batch": 2},
        {"train.micro_batch": 4, "model.variant": "paper", "model.filterbank": "learned"},
        dict.fromkeys(DROPOUTS, 0.3),
        {"train.precision": "bf16"},
    ],
)
def test_replayed_steps_equal_eager_ones(changes):
    replayed = run_steps(changes, modify_task=add_unused_weight)
    eager = run_steps(changes | {"train.compile": False})
    assert (replayed.replayed, eager.replayed) == (True, False)
    assert_close(replayed, eager, 0.05 if "train.precision" in changes else 1e-3)


def test_micro_batches_of_two_sizes_are_replayed(monkeypatch):
    monkeypatch.setattr(
        "avsweep.trainables.training.train_step.select_micro_batch_size", lambda *_: 4
    )
    replayed = run_steps({})
    assert replayed.replayed
    assert_close(replayed, run_steps({"train.compile": False}))


@pytest.mark.parametrize(
    ("recipe", "changes", "tolerance"),
    [
        ("gaanet", {"model.audio_channels": 32, "model.bottleneck_channels": 16}, 0.02),
        ("cfavss", {"fusion.alpha": 0}, 0.02),
        ("cfavss", {}, 0.02),
        ("cfavss", {"fusion.alpha": 0, "train.precision": "bf16"}, 0.1),
    ],
)
def test_compiled_and_replayed_steps_equal_eager_ones(recipe, changes, tolerance):
    compiled = run_steps(changes | {"train.compile": True}, recipe=recipe)
    assert compiled.replayed and compiled.compiled
    assert_close(compiled, run_steps(changes | {"train.compile": False}, recipe=recipe), tolerance)


@pytest.mark.parametrize(
    "changes",
    [{"train.precision": "fp16"}, {"train.recompute": True}, {"train.steps_per_epoch": 2}],
)
def test_ineligible_steps_run_eagerly(changes):
    steps = run_steps(changes)
    assert not steps.replayed and steps.losses.isfinite().all()


class SpectralNetwork(nn.Module):
    """A user's network, with the idioms that a graph must survive."""

    def __init__(self):
        super().__init__()
        self.lstm, self.norm = nn.LSTM(33, 33, batch_first=True), nn.BatchNorm1d(33)
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, mixture, lips):
        window = torch.hann_window(64, device=mixture.device)
        spectrum = torch.stft(mixture, 64, 32, window=window, return_complex=True)
        self.lstm.flatten_parameters()
        mask = self.lstm(self.norm(spectrum.abs()).mT)[0].mT.add(self.compute_offset(lips))
        return torch.istft(spectrum * mask.sigmoid(), 64, 32, window=window, length=6400)

    def compute_offset(self, lips):
        return self.gain * lips.mean()


class ReadsValue(SpectralNetwork):
    def compute_offset(self, lips):
        return lips.square().mean().item()


class DrawsOnHost(SpectralNetwork):
    def compute_offset(self, lips):
        return 5 * random.random()


class WaitsForEvent(SpectralNetwork):
    def compute_offset(self, lips):
        torch.cuda.current_stream().query()
        return torch.rand(1, device=lips.device)


class HidesWeight(SpectralNetwork):
    def __init__(self):
        super().__init__()
        self.hidden = [self.gain]

    def compute_offset(self, lips):
        return self.hidden[0]


@pytest.mark.parametrize(
    ("network", "reason"),
    [
        (SpectralNetwork, None),
        (ReadsValue, r"test_cuda_graph.py:\d+: called a synchronizing"),
        (DrawsOnHost, "changes Python's random generator"),
        (WaitsForEvent, "not replayed"),
        (HidesWeight, "gain is read other than"),
    ],
)
def test_users_network_is_replayed_or_falls_back(network, reason):
    def replace_network(task):
        task.model.network = network()

    changes = {"train.lr": 0.01}  # so that stale weights would show
    expected = run_steps(changes | {"train.compile": False}, modify_task=replace_network)
    strict = warnings.catch_warnings(action="error", category=EagerFallbackWarning)
    with pytest.warns(EagerFallbackWarning, match=reason) if reason else strict:
        actual = run_steps(changes, modify_task=replace_network)
    assert actual.replayed == (reason is None)
    assert_close(actual, expected, 0.02)
    assert run_steps({}).replayed


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_distributed_workers_equal_one(tmp_path, backend):
    """Gloo lets two ranks share a GPU. NCCL has one rank for each GPU, and at most two."""
    size = 2 if backend == "gloo" else min(2, torch.cuda.device_count())
    commands = [
        [sys.executable, __file__, backend, f"{r}", f"{size}", tmp_path] for r in range(size)
    ]
    assert [rank.wait(240) for rank in list(map(subprocess.Popen, commands))] == [0] * size
    expected = run_steps({"train.compile": False})
    for rank in range(size):
        actual = Steps(*torch.load(tmp_path / f"{rank}.pt"))
        assert actual.replayed
        assert_close(actual, expected)


def test_training_survives_eviction_of_cached_tables(synthetic_cache):
    def train(changes):
        config = build_configuration(changes | {"train.epochs": 3})
        index, dist_context = (
            build_data_index(config.data, synthetic_cache),
            DistributedContext(GPU, loader_processes=2),
        )
        trainer, fillers = (
            Trainer(config.trainings[0], None, index, config.data, 0, dist_context),
            [],
        )
        while not trainer.is_finished:
            trainer.run_epoch()
            resampling._plan_upsample.cache_clear()
            resampling.get_upsample_matrix.cache_clear()
            fillers += [torch.full((64,), 7, device=GPU) for _ in range(2000)]
        return [row["train_loss"] for row in trainer.history]

    expected = train({"train.compile": False})
    assert train({"train.compile": True}) == pytest.approx(expected, abs=0.02)


def run_rank(backend, rank, size, output_directory):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
    device = torch.device("cuda", rank if backend == "nccl" else 0)
    torch.cuda.set_device(device)
    dist.init_process_group(backend, f"file://{output_directory}/store", rank=rank, world_size=size)
    dist_context = AlwaysDistributedContext(device, rank, size)
    steps = run_steps({"train.micro_batch": 2}, dist_context, modify_task=add_unused_weight)
    assert dist_context.all_gather_items([rank]) == list(range(size))
    torch.save(tuple(steps), f"{output_directory}/{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
