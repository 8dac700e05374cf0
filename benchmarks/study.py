"""A whole study: avsweep beside Ray's documented recipe running the authors' GAANet.

Both train 4 learning rates on 3 seeds at the `small` sizes, two at a time with one core each, with
validation and a checkpoint after each epoch and test scores at the end. Mixtures, lip encoder, loss
and metrics are avsweep's on both sides. Only avsweep also writes a report.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
import torch
from command import time_command
from comparison.workloads import Workload
from peer_training import build_reference_training, parse_with_sides
from ray_recipe import run_recipe, train_and_log

from avsweep.orchestrator.cluster.local import start_local_cluster
from avsweep.orchestrator.stages.config import Configuration
from avsweep.search_spaces.dotted_keys import flatten_config, nest_config
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.datasets import EvaluationDataset
from avsweep.trainables.data.indexing.index import build_data_index
from avsweep.trainables.evaluation.evaluator import score_clips
from avsweep.trainables.training.trainer import Trainer

RATES = [2e-3, 1e-3, 3e-3, 4e-3]
EPOCHS = 4
CORES = 2


def get_shared_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The model is the preset's as far as the authors' code can build it."""
    return flatten_config({"model": Workload("small", None, None, "cpu").model.model_dump()}) | {
        "data.path": options.corpus,
        "data.split_by": "utterance",
        "data.test_mixtures": options.test_mixtures,
        "train.lr": RATES[0],
        "train.epochs": EPOCHS,
        "train.steps_per_epoch": options.steps // EPOCHS,
        "train.warmup_steps": options.steps // 5,
    }


def run_avsweep(options: argparse.Namespace, directory: Path) -> list[float]:
    study = nest_config(get_shared_settings(options)) | {
        "recipe": "gaanet",
        "preset": "small",
        "ablations": {"rates": {"vary": {"train.lr": RATES[: options.rates]}}},
        "seeds": options.seeds,
        "resources": {"parallel": CORES, "cpus_per_worker": 1},
    }
    (directory / "study.yaml").write_text(json.dumps(study))
    time_command("run", directory / "study.yaml", "--dir", directory / "work")
    markers = directory.glob("work/_store/evaluate/*/done.json")
    return [json.loads(marker.read_text())["means"][0]["si_snri"] for marker in markers]


def train_function(trial: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    config = Configuration.from_preset("gaanet", "small", trial["settings"])
    training = build_reference_training(config, trial["checkout"])
    trainer = Trainer(
        training, None, trial["index"], config.data, trial["seed"], DistributedContext()
    )

    def score_test() -> dict[str, float]:
        model, metrics = trainer.task.model.eval(), list(config.evaluate.metrics)
        model.load_state_dict(trainer.best_weights)
        scored = score_clips(
            model,
            [lambda estimates: estimates],
            EvaluationDataset(trial["index"], config.data, "test"),
            metrics=metrics,
            reference=config.evaluate.reference,
            wrong_lips=True,
            dist_context=DistributedContext(),
        )
        scores = pd.DataFrame(scored)
        return {f"test_{name}": scores[name].to_numpy().mean() for name in metrics}

    train_and_log(trainer, trial, score_test)


def run_reference(options: argparse.Namespace, directory: Path) -> list[float]:
    settings = get_shared_settings(options)
    index = build_data_index(Configuration.from_preset("gaanet", "small", settings).data, directory)
    with start_local_cluster(cpus=CORES, gpus=0):
        from ray import tune

        space = {
            "settings": settings | {"train.lr": tune.grid_search(RATES[: options.rates])},
            "seed": tune.grid_search(range(options.seeds)),
            "index": index,
            "checkout": options.gaanet_checkout,
        }
        results = run_recipe(train_function, space, directory, parallel=CORES)
    return [metrics["test_si_snri"] for metrics in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80, help="of a training; the preset has 400")
    parser.add_argument("--rates", type=int, choices=range(1, len(RATES) + 1), default=len(RATES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--test-mixtures", type=int, default=100)
    options, seconds = parse_with_sides(parser), {}
    if options.steps < EPOCHS or options.steps % EPOCHS:
        parser.error(f"--steps must be a positive multiple of {EPOCHS}")
    for side in options.sides:
        with tempfile.TemporaryDirectory() as directory:
            started = time.perf_counter()
            scores = {"ours": run_avsweep, "theirs": run_reference}[side](options, Path(directory))
            seconds[side] = time.perf_counter() - started
        print(
            f"{side}: {len(scores)} trainings of {options.steps} steps in {seconds[side]:.0f} s; "
            f"mean test SI-SNRi {fmean(scores):.2f} dB",
            flush=True,
        )
    if len(seconds) == 2:
        print(f"theirs over ours: {seconds['theirs'] / seconds['ours']:.1f}x")


if __name__ == "__main__":
    main()
