"""Trains the stages of a `paper` preset briefly, and checks on validation that they learn.

    python benchmarks/gpu_learning.py gaanet train.batch_size=4 --corpus GRID

Only the batch size, the clips' length, the schedule and the precision differ from the preset;
KEY=VALUE overrides any setting.

Gains are SI-SNR over the mixture against the stage's own target, at the last epoch.
The exit status is 1 unless each stage gains 3 dB, loses them with the other speaker's lips, and
improves on the stage before it.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from gpu.options import create_parser, get_data_settings
from torch import Tensor

from avsweep.orchestrator.stages.config import Configuration
from avsweep.search_spaces.dotted_keys import flatten_config
from avsweep.search_spaces.loader import apply_override
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.indexing.index import build_data_index
from avsweep.trainables.dataloading.loader import load_evaluation_batches
from avsweep.trainables.losses.snr import compute_si_snr
from avsweep.trainables.training.trainer import Trainer

MIN_GAIN_DB = 3
LOADER_PROCESSES = 4
SHORT_TRAINING = {"batch_size": 4, "schedule": "cosine", "warmup_steps": 50}
STEPS_PER_EPOCH = {"train": 600, "coarse.train": 400, "refine.train": 120}
EPOCHS = 4


def get_settings(recipe: str, precision: str) -> dict[str, Any]:
    settings: dict[str, Any] = {"data.segment_seconds": 2, "data.validation_mixtures": 40}
    for section, step_count in STEPS_PER_EPOCH.items():
        if (section == "train") == (recipe == "gaanet"):
            train = SHORT_TRAINING | {"epochs": EPOCHS, "steps_per_epoch": step_count}
            train["precision"] = precision
            settings |= {f"{section}.{key}": value for key, value in train.items()}
    return settings


@torch.no_grad()
def measure_gains(trainer: Trainer, upstream: Any) -> dict[str, float]:
    task, scores = trainer.task.eval(), []
    for _, batch in load_evaluation_batches(trainer.validation, trainer.dist_context):
        _, estimate, target = task(batch)
        estimates: dict[str, Tensor] = {
            "gain_db": estimate,
            "wrong_lips_gain_db": task(batch._replace(lips=batch.lips.flip(1))).estimate,
        }
        if upstream is not None:
            estimates["upstream_gain_db"] = upstream(batch.mixture, batch.lips)
        unprocessed = compute_si_snr(batch.mixture[:, None], target)
        scores.append(
            {name: compute_si_snr(e, target) - unprocessed for name, e in estimates.items()}
        )
    return {name: torch.cat([s[name] for s in scores]).mean().item() for name in scores[0]}


def print_row(stage: str, row: dict[str, float]) -> None:
    print(stage, json.dumps({name: round(value, 2) for name, value in row.items()}), flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("recipe", choices=["gaanet", "cfavss"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--preset", help="default: paper, or tiny on a CPU")
    options = parser.parse_intermixed_args()
    on_gpu = options.device == "cuda"
    preset = options.preset or ("paper" if on_gpu else "tiny")
    raw_values = get_data_settings(options, options.recipe)
    if preset == "paper":
        raw_values |= get_settings(options.recipe, "bf16" if on_gpu else "fp32")
    overrides = {}
    for override in options.overrides:
        apply_override(overrides, override)
    raw_values |= flatten_config(overrides)
    config = Configuration.from_preset(options.recipe, preset, raw_values)
    dist_context = DistributedContext(
        torch.device(options.device), loader_processes=LOADER_PROCESSES * on_gpu
    )
    upstream, passed = None, True
    with tempfile.TemporaryDirectory() as cache:
        index = build_data_index(config.data, Path(cache))
        for training in config.trainings:
            trainer = Trainer(training, upstream, index, config.data, 0, dist_context)
            while not trainer.is_finished:
                trainer.run_epoch()
                print_row(training.kind, trainer.history[-1])
            gains = measure_gains(trainer, upstream)
            print_row(training.kind, gains)
            passed &= gains["gain_db"] >= max(MIN_GAIN_DB, gains.get("upstream_gain_db", 0))
            passed &= gains["wrong_lips_gain_db"] <= gains["gain_db"] - MIN_GAIN_DB
            upstream = trainer.task.model.eval().requires_grad_(False)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
