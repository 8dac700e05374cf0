"""Times the choice of a search's next trial, after 500 trials over seven keys."""

import argparse
import math
import time
from types import SimpleNamespace
from typing import Any

import numpy as np
from search.lcbench import DIMENSIONS, EPOCHS

from avsweep.orchestrator.search.promotion import PromotionScheduler
from avsweep.orchestrator.search.rungs import RungSchedule, TrialLength
from avsweep.orchestrator.search.sampler import TrialFactory
from avsweep.orchestrator.search.space import SearchSpace
from avsweep.orchestrator.storage.study_store import Trial
from avsweep.search_spaces.search import BUILT_IN_SAMPLERS, EarlyStopping


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    trial_count, generator = parser.parse_args().trials, np.random.default_rng(0)
    configuration: Any = SimpleNamespace(values={})
    space, length = SearchSpace(configuration, DIMENSIONS), TrialLength(EPOCHS, EPOCHS)
    schedule = RungSchedule(EarlyStopping(), EPOCHS, 1, lambda trial: length)

    def start_trial(trials: list[Trial], factory: TrialFactory) -> Trial | None:
        scheduler = PromotionScheduler(trials, schedule, space.study_point, math.inf, length)
        return scheduler.start_next_trial(lambda: factory.create_trial(trials))

    def train_trial(trial: Trial | None) -> None:
        assert trial
        score = -abs(math.log10(trial.params["learning_rate"]) + 2) + generator.normal(0, 0.1)
        trial.curve = [score] * (trial.pause_epoch or EPOCHS)
        trial.state, trial.objectives = (
            ("paused", []) if trial.pause_epoch else ("complete", [score])
        )

    trials: list[Trial] = []
    factory = TrialFactory(space, schedule, "auto", 0)
    while len(trials) < trial_count:
        train_trial(start_trial(trials, factory))
    for sampler in BUILT_IN_SAMPLERS:
        factory, seconds = TrialFactory(space, schedule, sampler, 0), []
        while len(seconds) < 3:
            previous_count, started = len(trials), time.perf_counter()
            trial = start_trial(trials, factory)
            if len(trials) > previous_count:
                seconds.append(time.perf_counter() - started)
            train_trial(trial)
        print(f"{sampler}: {np.median(seconds):.3f} s")


if __name__ == "__main__":
    main()
