"""What a `small` GAANet learns in a given time on two cores: avsweep beside the authors' code.

Ours is one `avsweep run` of the `small` preset, from its start to its report, with as many steps as
`plan --estimate` says will fit. Theirs trains in this process, and its rate decays by the clock.
Both have the same split, lip encoder and validation mixtures. The best of ten validations counts.
"""

import argparse
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from command import time_command
from peer_training import build_reference_training, parse_with_sides

from avsweep.orchestrator.stages.config import Configuration
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.batch import collate_examples
from avsweep.trainables.data.indexing.index import build_data_index
from avsweep.trainables.evaluation.validator import validate_task
from avsweep.trainables.training.train_step import TrainStep
from avsweep.trainables.training.trainer import Trainer

CORES = 2
VALIDATIONS = 10
START_AND_REPORT_SECONDS = 45
FILLED_SHARE = 0.95  # an estimate from a few steps may be a little short

STUDY = f"""
recipe: gaanet
preset: small
data: {{split_by: utterance}}
train: {{epochs: {VALIDATIONS}}}
evaluate: {{metrics: [si_snri]}}
resources: {{cpus_per_worker: {CORES}}}
"""

# The sizes at which the authors' code was seen to learn within minutes.
THEIR_SETTINGS = {
    "data.split_by": "utterance",
    "data.segment_seconds": 1.6,
    "model.n1": 4,
    "model.n2": 0,
    "model.depth": 3,
    "model.bottleneck_channels": 32,
    "model.audio_channels": 64,
    "model.video_channels": 16,
    "model.window": 64,
    "train.batch_size": 4,
    "train.lr": 3e-3,
}


def run_avsweep(options: argparse.Namespace, directory: Path) -> tuple[list[float], int, float]:
    """Return the validation scores, the step count and the seconds."""
    (directory / "study.yaml").write_text(STUDY)
    study = [directory / "study.yaml", f"data.path={options.corpus}"]
    budget = FILLED_SHARE * (60 * options.minutes - START_AND_REPORT_SECONDS)
    steps = 100
    for _ in range(2):  # the second time near the final length, on which compiling depends
        command = [
            Path(sys.executable).with_name("avsweep"),
            "plan",
            *study,
            "--dir",
            directory / "p",
        ]
        command += [f"train.steps_per_epoch={steps}", "--estimate", "--json"]
        with tempfile.TemporaryDirectory() as empty, _use_compile_cache(empty):
            estimate = json.loads(subprocess.check_output(command))["estimate"]
        steps = max(1, int(steps * budget / estimate["seconds"]))
    with _use_compile_cache(str(directory / "compiled")):
        seconds = time_command(
            "run", *study, f"train.steps_per_epoch={steps}", "--dir", directory / "w"
        )
    (history,) = directory.glob("w/_store/train/*/history.json")
    scores = [epoch["si_snri"] for epoch in json.loads(history.read_text())]
    return scores, steps * VALIDATIONS, seconds


def run_reference(options: argparse.Namespace, directory: Path) -> tuple[list[float], int, float]:
    started, dist_context = time.perf_counter(), DistributedContext()
    torch.set_num_threads(CORES)
    overrides = THEIR_SETTINGS | {"data.path": options.corpus}
    config = Configuration.from_preset("gaanet", "small", overrides)
    training = build_reference_training(config, options.gaanet_checkout)
    trainer = Trainer(
        training, None, build_data_index(config.data, directory), config.data, 0, dist_context
    )
    train_step, numbers = TrainStep(trainer.task, dist_context), itertools.count()
    scores, steps = [], 0
    for tenth in range(1, VALIDATIONS + 1):
        trainer.task.train()
        while (
            share := (time.perf_counter() - started) / 60 / options.minutes
        ) < tenth / VALIDATIONS:
            clips = itertools.islice(numbers, training.settings.train.batch_size)
            batch = collate_examples([trainer.mixtures[number] for number in clips])
            train_step.step(batch, (1 + math.cos(math.pi * share)) / 2)
            steps += 1
        scores.append(validate_task(trainer.task, trainer.validation, dist_context)["si_snri"])
    return scores, steps, time.perf_counter() - started


def _use_compile_cache(directory: str) -> Any:
    """An empty cache, so that compiling counts."""
    return patch.dict(os.environ, {"TORCHINDUCTOR_CACHE_DIR": directory})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="for each side")
    options = parse_with_sides(parser)
    if options.minutes <= 0:
        parser.error("--minutes must be positive")
    for side in options.sides:
        with tempfile.TemporaryDirectory() as directory:
            scores, steps, seconds = {"ours": run_avsweep, "theirs": run_reference}[side](
                options, Path(directory)
            )
        print(
            f"{side}: {max(scores):.2f} dB SI-SNRi on validation, with {steps} steps in "
            f"{seconds:.0f} s of {60 * options.minutes:.0f}; "
            f"all validations: {' '.join(f'{score:.2f}' for score in scores)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
