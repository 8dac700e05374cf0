import pytest

from avsweep.orchestrator.console.plan import describe_carried_trials
from avsweep.orchestrator.execution.messages import StageRequest
from avsweep.orchestrator.execution.stage_runner import StageRunner
from avsweep.orchestrator.search.retention import RetentionPolicy
from avsweep.orchestrator.storage.stage_store import CHECKPOINT
from avsweep.trainables.common.distributed import DistributedContext

STUDY = """
train: {epochs: 2, lr: 0.001}
keep: {checkpoints: 1}
search:
  trials: 3
  start: [{train.lr: 0.002}, {train.lr: 0.008}]
  space: {train.lr: {low: 1e-3, high: 1e-2, log: true}}
"""
NO_START = "search.start=[]"


def run_trials(search):
    """Train the trials in this process, and leave the ones that were not promoted paused."""
    store = search.builder.store
    runner = StageRunner(store, search.builder.indexes, DistributedContext())
    search.save_carried_trials()
    while trial := search.start_next_trial():
        (training,) = search.list_trainings(trial)
        runner.run(StageRequest(training, trial.pause_epoch))
        search.record_epoch(trial, 1, store.read_history(training)[0])
        trial.state = "paused"
        if not trial.pause_epoch:
            runner.run(StageRequest(search.get_evaluation_stage(trial)))
            search.finalize_trial(trial)
        search.save_trial(trial)
    return search


@pytest.fixture(scope="module")
def searched(create_workspace):
    workspace = create_workspace().write_study(STUDY)
    workspace.search = run_trials(workspace.build_plan().search)
    assert sorted(trial.state for trial in workspace.search.trials) == [*["complete"] * 2, "paused"]
    return workspace


def list_rates(search):
    return [trial.params["train.lr"] for trial in search.trials]


def test_retention_keeps_the_checkpoints_of_paused_trials(searched):
    search = searched.search
    RetentionPolicy(search).delete_expired_files()
    for trial in search.trials:
        has_checkpoint = search.builder.store.has_artifact(
            *search.list_trainings(trial), CHECKPOINT
        )
        assert has_checkpoint == (trial.state == "paused" or trial is search.best_trial)


def test_widened_range_keeps_all_trials(searched):
    search = searched.build_plan("search.space.train.lr.high=0.1").search
    assert search.id != searched.search.id and search.trials == searched.search.trials
    assert search.spent_budget == 2.5
    assert "kept 3 earlier trials" in describe_carried_trials(search)


def test_narrowed_range_drops_the_trials_outside(searched):
    search = searched.build_plan("search.space.train.lr.high=0.005", NO_START).search
    assert list_rates(search) == [0.001, 0.002] and search.max_trial_count == 3


@pytest.mark.parametrize(("choices", "trial_count"), [("[2, 1]", 3), ("[2, 3]", 0)])
def test_added_key_has_the_study_value(searched, choices, trial_count):
    search = searched.build_plan(f"search.space.model.n1={choices}").search
    assert [trial.params["model.n1"] for trial in search.trials] == [1] * trial_count


def test_removed_key_keeps_trials_with_the_study_value(searched):
    edits = "search.space.model.n1=[1, 2]", "search.space.train.lr=null", NO_START
    search = searched.build_plan(*edits, "search.trials=null", "search.budget=1").search
    assert [trial.params for trial in search.trials] == [{"model.n1": 1}]
    assert "raise search.budget" in describe_carried_trials(search)


@pytest.mark.parametrize("edit", ["train.batch_size=4", "search.seed=7", "search.objective=si_sdr"])
def test_other_edits_start_a_new_search(searched, edit):
    assert not searched.build_plan(edit, "search.space.train.lr.high=0.1").search.trials


def test_trials_return_when_a_narrowed_range_is_widened_again(workspace):
    run_trials(workspace.write_study(STUDY).build_plan().search)
    narrowed = workspace.build_plan("search.space.train.lr.high=0.005", NO_START).search
    new_rate = list_rates(run_trials(narrowed))[-1]
    assert not workspace.build_plan(
        "search.space.train.lr.high=0.005", NO_START
    ).search.carried_trial_count
    for high in (0.01, 0.1):
        search = workspace.build_plan(
            f"search.space.train.lr.high={high}", "search.trials=9"
        ).search
        assert list_rates(search) == [0.001, 0.002, 0.008, new_rate]
