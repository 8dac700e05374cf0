import copy
import math
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from avsweep.models.lips.resnet import LipResNet
from avsweep.orchestrator.stages.config import Configuration
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.indexing.index import build_data_index
from avsweep.trainables.recipe import build_chain
from avsweep.trainables.settings import TrainSettings
from avsweep.trainables.training import lr_scheduler, trainer
from avsweep.trainables.training.trainer import Trainer, TrainingDivergedError

GAN = {"refine.train.epochs": 3, "refine.train.steps_per_epoch": 2, "refine.loss.adversarial": 0.5}


ONE_STEP = {
    "gaanet": {"train.steps_per_epoch": 1, "train.clip_norm": None, "train.log_every_steps": 1}
    | {"loss.terms.si_snr": 1, "loss.terms.l1": 1}
    | dict.fromkeys(["model.dropout", "model.drop_path", "model.token_dropout"], 0),
    "cfavss": GAN
    | {
        "refine.train.steps_per_epoch": 1,
        "refine.train.clip_norm": None,
        "refine.train.log_every_steps": 1,
    },
}


def build_trainer(cache, recipe="gaanet", dist_context=None, seed=0, **changes):
    """Return the trainer of the recipe's last stage."""
    overrides = {"data.path": "synthetic", "data.validation_mixtures": 5} | changes
    config = Configuration.from_preset(recipe, "tiny", overrides)
    *earlier, last = config.trainings
    torch.manual_seed(0)
    upstream = build_chain(earlier) if earlier else None
    index = build_data_index(config.data, cache)
    return Trainer(last, upstream, index, config.data, seed, dist_context or DistributedContext())


@pytest.fixture
def start(synthetic_cache):
    return partial(build_trainer, synthetic_cache)


def train_to_end(trainer):
    while not trainer.is_finished:
        trainer.run_epoch()
    return trainer


def get_history(trainer):
    return [{k: v for k, v in row.items() if k != "seconds"} for row in trainer.history]


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("gaanet", {"train.epochs": 3, "train.schedule": "cosine", "model.dropout": 0.3}),
        ("cfavss", GAN),
    ],
)
def test_resuming_is_exact(start, recipe, changes, tmp_path):
    whole = train_to_end(start(recipe, **changes))
    first = start(recipe, **changes)
    first.run_epoch()
    torch.save(first.state_dict(), tmp_path / "state.pt")
    resumed = start(recipe, **changes)
    torch.rand(7)
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    train_to_end(resumed)
    assert get_history(resumed) == get_history(whole)
    torch.testing.assert_close(resumed.task.state_dict(), whole.task.state_dict(), rtol=0, atol=0)


def test_seeds_differ(start):
    assert get_history(train_to_end(start(seed=0))) != get_history(train_to_end(start(seed=1)))


@pytest.mark.parametrize(("monitor", "pick"), [("loss", min), ("stoi", max)])
def test_best_epoch_is_kept(start, monitor, pick):
    # At so high a rate, the loss rises in some epochs.
    changes = {"train.epochs": 5, "train.lr": 0.3, "train.schedule": "constant"}
    trainer, weights = start(**changes, **{"train.monitor": monitor}), []
    while not trainer.is_finished:
        trainer.run_epoch()
        weights.append(copy.deepcopy(trainer.task.model.state_dict()))
    best = pick(trainer.history, key=lambda row: row[monitor])["epoch"]
    assert trainer.best_epoch == best
    torch.testing.assert_close(trainer.best_weights, weights[best - 1], rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_trains_with_other_rounding(start, precision):
    full, mixed = start(), start(**{"train.precision": precision})
    full.run_epoch(), mixed.run_epoch()
    assert mixed.history[0]["train_loss"] != full.history[0]["train_loss"]
    assert mixed.history[0]["train_loss"] == pytest.approx(full.history[0]["train_loss"], abs=3)


def test_gradients_are_clipped(start):
    trainer = start(**{"train.clip_norm": 0.01})
    trainer.run_epoch()
    assert get_gradients(trainer).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_step_metrics_describe_their_step(start):
    terms = {"loss.terms.si_snr": 1, "loss.terms.mrstft": 0.5, "train.clip_norm": None}
    # Micro-batches of two clips and of one.
    sizes = {"train.batch_size": 3, "train.micro_batch": 2, "train.steps_per_epoch": 4}
    trainer = start(**terms, **sizes, **{"train.log_every_steps": 2})
    first, last = trainer.run_epoch().step_records
    values = last["values"]
    assert (first["step"], last["step"], values["lr"]) == (2, 4, 1e-3)
    assert values["loss"] == pytest.approx(values["loss/si_snr"] + 0.5 * values["loss/mrstft"])
    assert values["grad_norm"] == pytest.approx(get_gradients(trainer).norm().item(), rel=1e-4)
    assert values["clips_per_second"] == pytest.approx(6 / (last["time"] - first["time"]), rel=0.5)


def test_logging_does_not_change_training(start):
    histories = (get_history(train_to_end(start(**{"train.log_every_steps": n}))) for n in (1, 99))
    assert next(histories) == next(histories)


@pytest.mark.gpu
def test_replayed_steps_log_the_scalars_of_eager_steps(start):
    changes = ONE_STEP["gaanet"] | {"train.steps_per_epoch": 4}
    on_gpu = DistributedContext(torch.device("cuda"))
    trainers = [
        start(dist_context=on_gpu, **changes, **{"train.compile": c}) for c in (False, True)
    ]
    eager, replayed = ([r["values"] for r in t.run_epoch().step_records] for t in trainers)
    assert trainers[1].train_step.uses_cuda_graph and replayed[0]["gpu_memory_gb"] > 0
    assert 0 <= replayed[0]["gpu_utilization"] <= 100
    expected = [values["loss/l1"] for values in eager]
    assert [values["loss/l1"] for values in replayed] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("weight", "added"), [(math.nan, 0), (0.1, math.inf), (0.1, -math.inf)])
def test_divergence_stops_within_the_epoch(start, weight, added):
    trainer, shares = start(**{"train.steps_per_epoch": 1000}), []
    next(trainer.task.parameters()).data.fill_(weight)
    trainer.task.register_forward_hook(lambda _, __, out: out._replace(loss=out.loss + added))
    with pytest.raises(TrainingDivergedError):
        trainer.run_epoch(shares.append)
    assert len(shares) < 20 and trainer.history == []


def test_schedules_give_expected_factors():
    plateau = TrainSettings(schedule="plateau", plateau_patience=2, stop_patience=5)
    worse = [3, 2, 2, 4, 5, 6, 7]
    factors = [lr_scheduler.compute_lr_factor(plateau, 0, 10, worse[:n]) for n in range(8)]
    assert factors == [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]
    assert [lr_scheduler.should_stop(plateau, worse[:n]) for n in (0, 6, 7)] == [False, False, True]
    cosine = TrainSettings(schedule="cosine", warmup_steps=3)
    assert lr_scheduler.compute_lr_factor(cosine, 0, 100, []) == 0.25
    assert lr_scheduler.compute_lr_factor(cosine, 50, 100, []) == pytest.approx(0.5)


def get_gradients(trainer):
    return torch.cat([p.grad.flatten() for p in trainer.task.parameters() if p.requires_grad])


def run_one_step(cache, recipe, dist_context=None):
    trainer = build_trainer(cache, recipe, dist_context, **ONE_STEP[recipe])
    (record,) = trainer.run_epoch().step_records
    scalars = {name: value for name, value in record["values"].items() if name.startswith("loss/")}
    return get_gradients(trainer), get_history(trainer)[0] | scalars


def test_two_workers_equal_one(synthetic_cache, tmp_path):
    alone = {recipe: run_one_step(synthetic_cache, recipe) for recipe in ONE_STEP}
    commands = [[sys.executable, __file__, rank, synthetic_cache, tmp_path] for rank in "01"]
    assert [rank.wait(120) for rank in list(map(subprocess.Popen, commands))] == [0, 0]
    for recipe, (expected, row) in alone.items():
        for rank in "01":
            actual, found_row = torch.load(tmp_path / f"{recipe}{rank}.pt")
            assert (actual - expected).norm() < 1e-4 * expected.norm()
            assert found_row == pytest.approx(row, abs=0.01)  # over 5 validation mixtures


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ONE_STEP)
def test_gpu_step_matches_the_cpu(synthetic_cache, recipe):
    on_gpu, _ = run_one_step(
        synthetic_cache, recipe, DistributedContext(torch.device("cuda"), loader_processes=2)
    )
    on_cpu, _ = run_one_step(synthetic_cache, recipe)
    assert (on_gpu.cpu() - on_cpu).norm() < 0.05 * on_cpu.norm()


class DeviceTensor(torch.Tensor):
    """Emulates a CUDA tensor: `cpu()` returns a plain tensor."""

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_frozen_weights_are_copied_from_their_device(start, monkeypatch):
    frozen = {"front_end.frozen": torch.ones(2).as_subclass(DeviceTensor)}
    monkeypatch.setattr(trainer, "get_frozen_weights", lambda model: frozen)
    built = train_to_end(start(**{"train.epochs": 1}))
    assert type(built.best_weights["front_end.frozen"]) is torch.Tensor


@pytest.mark.gpu
def test_best_weights_of_a_frozen_front_end_are_on_the_cpu(start, tmp_path):
    torch.save(LipResNet().state_dict(), tmp_path / "resnet.pt")
    weights = {"lips.weights": str(tmp_path / "resnet.pt"), "train.epochs": 1}
    trainer = train_to_end(start(dist_context=DistributedContext(torch.device("cuda")), **weights))
    assert any("frontend3D" in name for name in trainer.best_weights)
    assert all(value.is_cpu for value in trainer.best_weights.values())


if __name__ == "__main__":  # one rank of test_two_workers_equal_one
    rank, cache, out = int(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3])
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{out}/meeting", rank=rank, world_size=2)
    for recipe in ONE_STEP:
        torch.save(
            run_one_step(cache, recipe, DistributedContext(rank=rank, world_size=2)),
            out / f"{recipe}{rank}.pt",
        )
    dist.destroy_process_group()
