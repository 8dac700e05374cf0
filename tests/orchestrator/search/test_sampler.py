import math

import pytest

from avsweep.orchestrator.search.objective import Objective
from avsweep.orchestrator.search.optuna_sampler import compute_importances
from avsweep.orchestrator.stages.model_cost import get_model_cost
from avsweep.search_spaces.errors import BadInput

MIXED = """
search:
  trials: 99
  space:
    model.variant: {choices: [released, paper], when: {model.gga: yes}}
    model.gga: [off, on]
    model.n1: {low: 1, high: 3}
    model.dropout: {low: 0, high: 0.5}
    train.lr: {low: 1e-5, high: 1, log: true}
"""


COUNTING_SAMPLER = """
import optuna

class CountingSampler(optuna.samplers.RandomSampler):
    def sample_independent(self, study, trial, name, distribution):
        count = study._storage.get_study_system_attrs(study._study_id).get("count", 0) + 1
        study._storage.set_study_system_attr(study._study_id, "count", count)
        return count / 10
"""


def sample_trials(search, count):
    """Sample trials whose score depends only on the learning rate, with a peak at 1e-2."""
    while len(search.trials) < count and (trial := search.start_next_trial()):
        params = trial.params
        score = -abs(math.log10(params.get("train.lr", 1)) + 2)
        trial.state, trial.objectives = "complete", [score] * len(search.objective.sums)
        search.save_trial(trial)
        means = {"means": [{"si_snri": score, "si_sdr": score}]}
        search.builder.store.mark_done(search.build_evaluation_stage(params, ""), means)
    return [trial.params for trial in search.trials]


@pytest.mark.parametrize("sampler", ["auto", "tpe"])
def test_sampler_respects_space_and_converges(workspace, sampler):
    search = workspace.write_study(MIXED).build_plan(f"search.sampler={sampler}").search
    points = sample_trials(search, 40)
    assert {point["model.n1"] for point in points} == {1, 2, 3}
    assert all(("model.variant" in point) == point["model.gga"] for point in points)
    assert all(isinstance(point["model.dropout"], float) for point in points)
    # Random draws would miss the peak by 1.3 decades on average.
    assert sum(trial.objectives[0] for trial in search.trials[20:]) / 20 > -0.8
    scores = search.schedule.compute_normal_scores(search.trials)
    importances = compute_importances(search.sampled_space, search.trials, scores)
    assert max(importances, key=importances.get) == "train.lr"


@pytest.mark.parametrize("sampler", ["auto", "tpe", "gp", "random", "optuna.samplers:QMCSampler"])
def test_restarted_sampler_repeats_its_samples(create_workspace, sampler):
    restarted, uninterrupted = (create_workspace().write_study(MIXED) for _ in range(2))
    option = f"search.sampler={sampler}"
    sample_trials(restarted.build_plan(option).search, 4)
    points = sample_trials(restarted.build_plan(option).search, 6)
    assert points == sample_trials(uninterrupted.build_plan(option).search, 6)


def test_user_sampler_keeps_its_state_across_a_restart(workspace):
    (module,) = workspace.write_modules(samplers=COUNTING_SAMPLER)
    workspace.write_study("search: {space: {train.lr: {low: 1e-3, high: 1}}}")
    option = f"search.sampler={module}:CountingSampler"
    sample_trials(workspace.build_plan(option).search, 3)
    points = sample_trials(workspace.build_plan(option).search, 5)
    assert [point["train.lr"] for point in points] == [0.001, 0.1, 0.2, 0.3, 0.4]


def test_study_values_and_start_points_come_first(workspace):
    start = "search.start=[{train: {lr: 0.5}}, {model.gga: off, model.n1: 3}]"
    search = workspace.write_study(MIXED).build_plan(start, "model.dropout=0.2").search
    own, *others = sample_trials(search, 3)
    assert (
        own == search.base.select_values(search.space.keys) and search.space.contains_study_values
    )
    own_without_variant = {key: value for key, value in own.items() if key != "model.variant"}
    assert others == [
        own | {"train.lr": 0.5},
        own_without_variant | {"model.gga": False, "model.n1": 3},
    ]


def test_study_values_outside_the_space_move_to_its_nearest_point(workspace):
    workspace.write_study(
        "search: {space: {train.lr: {low: 0.1, high: 1}, model.n1: [5, 3], "
        "model.dropout: {low: 0, high: 0.5, step: 0.25}}}"
    )
    search = workspace.build_plan("model.dropout=0.2").search
    assert sample_trials(search, 1) == [{"train.lr": 0.1, "model.n1": 3, "model.dropout": 0.25}]
    assert not search.space.contains_study_values


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("start=[{train.lr: 2}]", "point 1 of start: train.lr=2.0 is outside search.space"),
        ("start=[{}, {model.depth: 2}]", "point 2 of start: model.depth is not among the sampled"),
        ("start=[{model.gga: off, model.variant: paper}]", "its `when` is false"),
        ("sampler=TPE", "expected auto, tpe, gp, random or module:Class"),
        ("sampler=optuna.samplers:Missing", "cannot create optuna.samplers:Missing"),
        ("sampler=optuna.samplers:GridSampler", "search_space"),
        ("sampler=pathlib:Path", "not a subclass"),
        ("budget=0.5", "budget"),
    ],
)
def test_invalid_search_setting_is_rejected(workspace, override, message):
    with pytest.raises(BadInput, match=message):
        workspace.write_study(MIXED).build_plan(f"search.{override}")


def test_budget_alone_lifts_the_default_trial_limit(workspace):
    workspace.write_study("search: {early_stopping: false, space: {train.lr: {low: 0.1, high: 1}}}")
    limits = [], ["search.budget=30"], ["search.budget=30", "search.trials=25"]
    assert [workspace.build_plan(*limit).search.remaining_count for limit in limits] == [20, 30, 25]


def test_small_space_is_exhausted_without_repeats(workspace):
    workspace.write_study(
        "search: {space: {model.gga: [no, false, yes], model.n1: {low: 1, high: 2}}}"
    )
    points = sample_trials(workspace.build_plan().search, 10)
    assert sorted(tuple(p.values()) for p in points) == [(g, n) for g in (0, 1) for n in (1, 2)]


@pytest.mark.parametrize("limit", ["params", "macs"])
def test_constraints_exclude_large_models(workspace, limit):
    builder = (
        workspace.write_study("search: {space: {model.audio_channels: [4, 8, 16, 32]}}")
        .build_plan()
        .builder
    )
    max = getattr(
        get_model_cost(builder, builder.base.apply_overrides({"model.audio_channels": 8})), limit
    )
    points = sample_trials(workspace.build_plan(f"search.constraints.{limit}={max}").search, 10)
    assert sorted(point["model.audio_channels"] for point in points) == [4, 8]


def test_post_hoc_settings_cost_no_trials_unless_alone(workspace):
    workspace.write_study("search: {space: {fusion.alpha: {low: 0, high: 1}}}", "cfavss")
    alone, mixed = (
        workspace.build_plan().search,
        workspace.build_plan("search.space.refine.loss.over=[0, 1]").search,
    )
    assert [stage.kind for stage in alone.shared_stages] == ["coarse", "refine"]
    assert alone.sampled_space.keys == ["fusion.alpha"] and not alone.uses_pruning
    assert mixed.sampled_space.keys == ["refine.loss.over"]
    assert mixed.list_points({}) == [{"fusion.alpha": n / 10} for n in range(11)]
    off_grid = workspace.build_plan(
        "search.space.refine.loss.over=[0, 1]", "fusion.alpha=0.33"
    ).search
    assert {"fusion.alpha": 0.33} in off_grid.list_points(off_grid.sampled_space.study_point)


def test_objectives_combine_weighted_metrics():
    weighted = Objective([{"si_sdr": 1, "pesq": 4}])
    assert weighted.compute_values({"si_sdr": 3, "pesq": 2}) == [11]
    seeds = [[{"si_sdr": value, "pesq": 1} for value in row] for row in ([5, 4, 0], [0, 4, 5])]
    assert weighted.select_best_point(seeds) == 1
    assert weighted.get_pruning_weights({"loss"}, losses_differ=False) == {"loss": -1}
    assert weighted.get_pruning_weights({"loss"}, losses_differ=True) == {"si_sdr": 1}
    assert Objective([{"si_snri": 2}]).get_pruning_weights({"loss"}, False) == {"si_snri": 2}


def test_retuned_arm_starts_from_its_own_values_and_the_start_points(workspace):
    workspace.write_study(
        "search: {trials: 2, start: [{train.lr: 0.5, model.n1: 2}], "
        "space: {train.lr: {low: 1e-3, high: 1}, model.n1: [1, 2]}}\n"
        "ablations: {t: {vary: {model.n1: [3]}, retune: true}}"
    )
    sample_trials(workspace.build_plan().search, 2)
    (retuned,) = workspace.build_plan().retuned.values()
    assert sample_trials(retuned, 2) == [{"train.lr": 0.001}, {"train.lr": 0.5}]
