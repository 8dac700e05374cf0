"""Whether GAANet `small` trains as well in bf16 as in fp32, over three paired seeds.

    python benchmarks/precision.py data.path=GRID

It gives the best validation SI-SNRi of each training, and never reads the test split.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

from scipy import stats

from avsweep.orchestrator.stages.config import Configuration
from avsweep.search_spaces import yaml_io
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.indexing.index import build_data_index
from avsweep.trainables.training.trainer import Trainer

SEEDS = (0, 1, 2)


def measure_validation_score(
    overrides: dict[str, Any], precision: str, seed: int, cache: Path
) -> float:
    config = Configuration.from_preset(
        "gaanet", "small", overrides | {"train.precision": precision}
    )
    index = build_data_index(config.data, cache)
    trainer = Trainer(
        config.trainings[0],
        None,
        index,
        config.data,
        seed,
        DistributedContext(cache_directory=cache),
    )
    while not trainer.is_finished:
        trainer.run_epoch()
    score = trainer.history[trainer.best_epoch - 1]["si_snri"]
    print(f"seed {seed}, {precision}: {score:.2f} dB", flush=True)
    return score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as data.path=DIR")
    pairs = (override.partition("=") for override in parser.parse_args().overrides)
    overrides = {"data.path": "synthetic"} | {
        key: yaml_io.parse_yaml(value) for key, _, value in pairs
    }
    with tempfile.TemporaryDirectory() as cache:
        differences = [
            measure_validation_score(overrides, "bf16", seed, Path(cache))
            - measure_validation_score(overrides, "fp32", seed, Path(cache))
            for seed in SEEDS
        ]
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    print(
        f"bf16 minus fp32: {statistics.mean(differences):+.2f} dB (95%: {low:+.2f} to {high:+.2f})"
    )


if __name__ == "__main__":
    main()
