"""Trains each stage of a recipe in one process, without Ray, and prints each epoch.

    python benchmarks/training.py cfavss small data.path=GRID data.split_by=utterance

It takes a GPU where there is one. The last line scores the final model on validation.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from ruamel.yaml import YAML

from avsweep.orchestrator.stages.config import Configuration
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.datasets import EvaluationDataset
from avsweep.trainables.data.indexing.index import build_data_index
from avsweep.trainables.evaluation.evaluator import WRONG_LIPS, score_clips
from avsweep.trainables.training.trainer import Trainer


def train(config: Configuration, dist_context: DistributedContext, cache: Path) -> dict[str, float]:
    index, model = build_data_index(config.data, cache), None
    for training in config.trainings:
        trainer = Trainer(training, model, index, config.data, 0, dist_context)
        while not trainer.is_finished:
            trainer.run_epoch()
            row = {name: round(value, 3) for name, value in trainer.history[-1].items()}
            print(training.kind, json.dumps(row), flush=True)
        model = trainer.task.model
        model.load_state_dict(trainer.best_weights)
        model.eval().requires_grad_(False)
    scored = score_clips(
        model,
        [partial(config.recipe.finish, settings=config.settings)],
        EvaluationDataset(index, config.data, "validation"),
        metrics=["si_snri"],
        reference=config.evaluate.reference,
        wrong_lips=True,
        dist_context=dist_context,
    )
    return pd.DataFrame(scored)[["si_snri", WRONG_LIPS]].mean().round(2).to_dict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("preset")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--loaders", type=int, default=7, help="processes that feed a GPU")
    options = parser.parse_args()
    overrides = {"data.path": "synthetic"}
    for key, _, value in (override.partition("=") for override in options.overrides):
        overrides[key] = YAML(typ="safe").load(value)
    dist_context = DistributedContext()
    if torch.cuda.is_available():
        dist_context = DistributedContext(torch.device("cuda"), loader_processes=options.loaders)
    with tempfile.TemporaryDirectory() as cache:
        config = Configuration.from_preset(options.recipe, options.preset, overrides)
        print(json.dumps(train(config, dist_context, Path(cache))))


if __name__ == "__main__":
    main()
