"""Measures the real-time factors of the tables' models together, so that they are comparable."""

import math
import platform
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...models.constants import SAMPLE_RATE
from ...models.lips.frozen import list_frozen_front_ends
from ...trainables.common.user_code import silence_user_code
from ...trainables.data.simulation.scene import VISIBLE_SPEAKERS
from ...trainables.profiling.model_cost import create_lips
from ...trainables.recipe import build_chain
from ..stages.config import Configuration
from ..stages.model_cost import (
    compute_model_digest,
    get_model_cost,
    limit_threads,
    should_count_front_ends,
)
from ..storage.hashing import hash_json
from .study_plan import StudyPlan

_CLIP_SECONDS = 2
_MIN_ROUNDS, _MAX_ROUNDS = 3, 30
_ROUND_BUDGET_SECONDS = 1
# All models are in memory at once.
_MAX_MODELS, _MAX_PARAMETERS = 100, 10**9


class Timing(NamedTuple):
    real_time_factors: dict[str, float]  # by `get_timing_key`
    hardware: str | None


def get_timing_key(config: Configuration, with_front_end: bool) -> str:
    return hash_json([compute_model_digest(config), with_front_end])


def read_timing(plan: StudyPlan) -> Timing:
    """Return the stored timing if it covers all of the tables' models, else an empty one."""
    stored = plan.builder.study_store.read_shared_state("timing", ignore_damage=True)
    if stored and _list_models(plan).keys() <= stored["real_time_factors"].keys():
        return Timing(**stored)
    return Timing({}, None)


def update_timing(plan: StudyPlan) -> None:
    """Time the models in this process unless a timing is stored. Call it while no worker runs."""
    if read_timing(plan).hardware:
        return
    builder, models = plan.builder, _list_models(plan)
    costs = [get_model_cost(builder, config) for config, _ in models.values()]
    parameter_count = sum(cost.params + cost.front_end_params for cost in costs)
    if not (0 < len(models) <= _MAX_MODELS and parameter_count <= _MAX_PARAMETERS):
        return
    on_gpu = builder.study.resources.gpus_per_worker != 0 and torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    with limit_threads(1), torch.random.fork_rng(devices=[]), silence_user_code():
        passes = {key: _prepare_pass(*model, device) for key, model in models.items()}
        seconds = measure_in_alternation(passes)
    hardware = torch.cuda.get_device_name() if on_gpu else f"one {platform.machine()} CPU core"
    factors = {key: value / _CLIP_SECONDS for key, value in seconds.items()}
    builder.study_store.write_shared_state("timing", Timing(factors, hardware)._asdict())


def measure_in_alternation(actions: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Return each action's minimum time, which is the least affected by other processes."""
    for action in actions.values():
        action()
    min_seconds = dict.fromkeys(actions, math.inf)
    deadline = time.perf_counter() + _ROUND_BUDGET_SECONDS
    for round_index in range(_MAX_ROUNDS):
        if round_index >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for key, action in actions.items():
            started = time.perf_counter()
            action()
            min_seconds[key] = min(min_seconds[key], time.perf_counter() - started)
    return min_seconds


def _list_models(plan: StudyPlan) -> dict[str, tuple[Configuration, bool]]:
    models = {}
    for table in plan.tables:
        configs = [row.config for row in table.rows]
        with_front_end = should_count_front_ends(plan.builder, configs)
        models |= {get_timing_key(c, with_front_end): (c, with_front_end) for c in configs}
    return models


def _prepare_pass(
    config: Configuration, with_front_end: bool, device: torch.device
) -> Callable[[], None]:
    """Return a function that runs one forward pass. Untrained weights take the same time."""
    model = build_chain(config.trainings)
    for front_end in list_frozen_front_ends(model):
        front_end.fill_with_zeros()
    mixture = torch.randn(1, _CLIP_SECONDS * SAMPLE_RATE).to(device)
    lips = create_lips(model, VISIBLE_SPEAKERS, _CLIP_SECONDS, with_front_end).to(device)
    model.to(device)

    @torch.no_grad()
    def run_pass() -> None:
        model(mixture, lips)
        torch.get_device_module(device).synchronize()

    return run_pass
