"""Stage ids of random configurations, from fixed seeds."""

import random

import pytest

from avsweep.orchestrator.stages.builder import StageBuilder
from avsweep.orchestrator.stages.config import Configuration
from avsweep.orchestrator.storage.work_directory import WorkDirectory
from avsweep.search_spaces.errors import BadInput
from avsweep.search_spaces.loader import load_study

EXECUTION = ("micro_batch", "recompute", "compile", "log_every_steps")
# Other splits would be indexed again. test_study_plan.py covers them.
SPLITTING = (
    "data.seed",
    "data.validation_share",
    "data.test_share",
    "data.allow_validation_overlap",
)


@pytest.fixture(scope="module", params=["gaanet", "cfavss"])
def builder(request, create_workspace):
    workspace = create_workspace().write_study("data.noise: simulated", request.param)
    return StageBuilder(load_study(workspace.file), WorkDirectory(workspace.work_directory), None)


def get_stage_ids(builder, overrides):
    (test,) = builder.build_test_stages(Configuration(builder.study.recipe, overrides), 0, "any")
    return {stage.kind: stage.id for stage in (*test.upstream, test)}


def iter_single_changes(config, rng):
    """Yield another valid value for each number and each toggle."""
    for key, old in config.values.items():
        if key.endswith(EXECUTION):
            options = [1] if key.endswith(("micro_batch", "steps")) else [not old]
        elif isinstance(old, bool):
            options = [not old]
        elif isinstance(old, int):
            options = [old + rng.randint(1, 3), old * 2, old // 2]
        elif isinstance(old, float):
            options = [old * rng.uniform(0.5, 0.9) or rng.uniform(0.1, 0.9)]
        else:
            continue
        for value in [value for value in options if value != old and key not in SPLITTING]:
            try:
                config.apply_overrides({key: value})
            except BadInput:
                continue
            yield key, value
            break


def sample_configuration(builder, rng):
    config = builder.base
    for key, value in rng.sample(list(iter_single_changes(config, rng)), 6):
        if not key.endswith(("hop", "heads", "stride")):  # which must fit other sizes
            config = config.apply_overrides({key: value})
    return config


@pytest.mark.parametrize("seed", range(3))
def test_value_spelling_changes_no_id(builder, seed):
    rng = random.Random(seed)
    config = sample_configuration(builder, rng)
    expected = get_stage_ids(builder, config.raw_values)

    def rewrite_value(value):
        if isinstance(value, bool):
            return rng.choice(["on", "Yes"] if value else ["Off", "no"])
        if isinstance(value, int | float):
            return rng.choice([float(value), str(value), int(value) if value % 1 == 0 else value])
        return value

    for _ in range(5):
        defaults = dict(rng.sample(list(config.values.items()), 30))
        items = list((defaults | config.raw_values).items())
        rng.shuffle(items)
        assert (
            get_stage_ids(builder, {key: rewrite_value(value) for key, value in items}) == expected
        )


def test_setting_changes_the_stages_that_read_it_and_no_other(builder):
    rng = random.Random(0)
    before = get_stage_ids(builder, builder.base.raw_values)
    changes = dict(iter_single_changes(builder.base, rng))
    assert len(changes) > 25
    for key, value in changes.items():
        after = get_stage_ids(builder, builder.base.raw_values | {key: value})
        if key.endswith(EXECUTION):
            expected = set()
        elif key in ("fusion.alpha", "data.test_mixtures"):
            expected = {"evaluate"}
        else:
            expected = {"refine", "evaluate"} if key.startswith("refine.") else set(before)
        assert {kind for kind in before if before[kind] != after[kind]} == expected, key
