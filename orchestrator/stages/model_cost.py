"""Counts and caches the parameters and MACs of a configuration."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ...trainables.common.user_code import report_user_errors, silence_user_code
from ...trainables.profiling import model_cost
from ...trainables.recipe import build_chain
from ..storage.filesystem import LocalFileSystem
from ..storage.hashing import hash_json
from .builder import StageBuilder
from .config import Configuration
from .fingerprint import hash_all_sources
from .model_limits import enforce_model_limits
from .source_hashing import hash_sources


class ModelCost(NamedTuple):
    params: int
    macs: int  # per second of audio
    front_end_params: int  # of a frozen front end, which `params` and `macs` exclude
    front_end_macs: int

    def get_totals(self, with_front_end: bool) -> tuple[int, int]:
        if not with_front_end:
            return self.params, self.macs
        return self.params + self.front_end_params, self.macs + self.front_end_macs


def compute_model_digest(config: Configuration) -> str:
    models = [
        [
            training.task.get_id(),
            hash_all_sources(training),
            training.settings.model_dump(mode="json", exclude={"train"}),
        ]
        for training in config.trainings
    ]
    return hash_json([models, hash_sources([model_cost.__name__])])


def should_count_front_ends(builder: StageBuilder, configs: Iterable[Configuration]) -> bool:
    """Return whether a table of `configs` counts frozen front ends: only if they differ."""
    return len({get_model_cost(builder, config).front_end_params for config in configs}) > 1


def get_model_cost(builder: StageBuilder, config: Configuration) -> ModelCost:
    """Return the parameter and MAC counts of `config`, cached in the work directory."""
    name = compute_model_digest(config)
    cache = LocalFileSystem(builder.work_directory.cache / "costs")
    if (counts := cache.read_json(f"{name}.json", ignore_damage=True)) is None:
        counts = _measure_cost(config)
        cache.write_json(f"{name}.json", counts)
    return ModelCost(*counts)


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Set torch's intra-op thread count to `thread_count`, and restore it on exit."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def _measure_cost(config: Configuration) -> ModelCost:
    # Several threads are much slower than one on cores that the workers keep busy.
    with (
        report_user_errors("the model does not run"),
        silence_user_code(),
        limit_threads(1),
        torch.random.fork_rng(devices=[]),
        enforce_model_limits(),
    ):
        model = build_chain(config.trainings)
        speakers = config.trainings[-1].task.speakers_per_pass
        counts = (
            model_cost.count_parameters(model),
            model_cost.count_macs_per_second(model, speakers),
        )
        return ModelCost(*counts, *model_cost.count_front_end(model, speakers))
