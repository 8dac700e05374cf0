"""What one more trial costs: avsweep beside Ray's documented recipe, on the same tiny training.

Both run one trial at a time on one core, with a checkpoint and MLflow metrics after each epoch.
The cost is the difference between a long and a short search, over the difference in trials.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

from command import time_command
from ray_recipe import run_recipe, train_and_log

from avsweep.orchestrator.cluster.local import start_local_cluster
from avsweep.orchestrator.stages.config import Configuration
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.indexing.index import build_data_index
from avsweep.trainables.data.settings import DataSettings
from avsweep.trainables.training.trainer import Trainer

STUDY = """
recipe: gaanet
preset: tiny
data: {split_by: utterance}
evaluate: {metrics: [si_snri]}
search: {early_stopping: false, space: {train.lr: {low: 1e-4, high: 1e-2, log: true}}}
resources: {parallel: 1, cpus_per_worker: 1}
"""


def time_avsweep(corpus: str, trials: int, directory: Path) -> float:
    (directory / "study.yaml").write_text(STUDY)
    settings = [f"data.path={corpus}", f"search.trials={trials}"]
    return time_command(
        "run", directory / "study.yaml", *settings, "--dir", directory / f"ours-{trials}"
    )


def train_function(config: dict[str, Any]) -> None:
    settings = Configuration.from_preset("gaanet", "tiny", config["settings"])
    trainer = Trainer(
        settings.trainings[0], None, config["index"], settings.data, 0, DistributedContext()
    )
    train_and_log(trainer, config)


def time_ray_recipe(corpus: str, trials: int, directory: Path) -> float:
    from ray import tune  # after `start_local_cluster` has set its environment

    index = build_data_index(DataSettings(path=corpus, split_by="utterance"), directory / "cache")
    rates = tune.loguniform(1e-4, 1e-2)
    settings = {"data.path": corpus, "data.split_by": "utterance", "train.lr": rates}
    started = time.perf_counter()
    run_recipe(train_function, {"settings": settings, "index": index}, directory, trials)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", help="default: the synthetic corpus")
    path = parser.parse_args().corpus
    corpus = str(Path(path).resolve()) if path else "synthetic"
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        short, long = (time_avsweep(corpus, trials, directory) for trials in (10, 110))
        avsweep_seconds_per_trial = (long - short) / 100
        with start_local_cluster(cpus=2, gpus=0):
            time_ray_recipe(corpus, 1, directory)  # warms Ray up
            short, long = (time_ray_recipe(corpus, trials, directory) for trials in (1, 4))
        recipe_seconds_per_trial = (long - short) / 3
    print(
        f"A further trial: avsweep {avsweep_seconds_per_trial:.2f} s, Ray's recipe "
        f"{recipe_seconds_per_trial:.1f} s, "
        f"{recipe_seconds_per_trial / avsweep_seconds_per_trial:.0f}x"
    )


if __name__ == "__main__":
    main()
