"""The share of a `small` trial that waits for data, on a worker with one core.

All of a recipe's trainings run with their validations, and the time inside the loader is added up.
A worker decodes a file once for all its trials, so decoding is given apart from the rest.
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from avsweep.orchestrator.stages.config import Configuration
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.indexing.index import build_data_index
from avsweep.trainables.data.simulation import mixer
from avsweep.trainables.data.simulation.mixer import DECODE_CACHE_BYTES, create_cached_decoder
from avsweep.trainables.dataloading import loader
from avsweep.trainables.recipe import build_chain
from avsweep.trainables.training import trainer


class LoadingTimer:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.seconds: dict[str, float] = Counter()  # pyright: ignore[reportAttributeAccessIssue]
        self._clock, self._load, self._files = (
            clock,
            loader.load_batches,
            create_cached_decoder(DECODE_CACHE_BYTES),
        )

    def time_call(self, name: str, function: Callable[..., Any], *inputs: Any) -> Any:
        started = self._clock()
        result = function(*inputs)
        self.seconds[name] += self._clock() - started
        return result

    def load(self, *inputs: Any) -> Iterator[Any]:
        batches = self.time_call("loading", self._load, *inputs)
        while (batch := self.time_call("loading", next, batches, None)) is not None:
            yield batch

    def read_decoded(self, file: Any, read: Any) -> Any:
        return self.time_call("decoding", self._files, file, read)


def measure_trial(config: Configuration, cache: Path, timer: LoadingTimer) -> None:
    index = build_data_index(config.data, cache)
    with (
        patch.object(trainer, "load_batches", timer.load),
        patch.object(loader, "load_batches", timer.load),
        patch.object(mixer, "decode_cached", timer.read_decoded),
    ):
        for position, training in enumerate(config.trainings):
            upstream = build_chain(config.trainings[:position]) if position else None
            stage_trainer = trainer.Trainer(
                training, upstream, index, config.data, 0, DistributedContext(cache_directory=cache)
            )
            while not stage_trainer.is_finished:
                timer.time_call("trial", stage_trainer.run_epoch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", default="synthetic")
    parser.add_argument("--recipes", nargs="+", default=["gaanet", "cfavss"])
    parser.add_argument("--rirs", default="simulated", help="for cfavss")
    parser.add_argument("--noise", default="simulated", help="for cfavss")
    parser.add_argument("--epochs", type=int, help="of each training, instead of the preset's")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for recipe in options.recipes:
        overrides = {"data.path": options.corpus, "data.split_by": "utterance"}
        if recipe == "cfavss":
            overrides |= {"data.rirs": options.rirs, "data.noise": options.noise}
        config = Configuration.from_preset(recipe, "small", overrides)
        if options.epochs:
            keys = [key for key in config.values if key.endswith("train.epochs")]
            config = config.apply_overrides(dict.fromkeys(keys, options.epochs))
        timer = LoadingTimer(time.process_time if options.cpu_time else time.perf_counter)
        with tempfile.TemporaryDirectory() as cache:
            measure_trial(config, Path(cache), timer)
        trial, waited, decoding = (timer.seconds[n] for n in ("trial", "loading", "decoding"))
        print(
            f"{recipe}: a worker's first trial waits {waited / trial:.1%} of {trial:.0f} s; "
            f"without decoding ({decoding:.1f} s), {(waited - decoding) / (trial - decoding):.1%}"
        )


if __name__ == "__main__":
    main()
