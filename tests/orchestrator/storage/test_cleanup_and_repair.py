"""Models that `clean` and `keep` must not delete, and files that are lost or truncated."""

import os
import shutil

import pandas as pd
import pytest

from avsweep.orchestrator import BadInput, run
from avsweep.orchestrator.driver import study_runner
from avsweep.orchestrator.driver.cleanup import find_store_garbage
from avsweep.orchestrator.driver.reporting import make_report
from avsweep.orchestrator.execution.messages import StageRequest
from avsweep.orchestrator.execution.stage_runner import StageRunner
from avsweep.orchestrator.planning.study_plan import record_stage_references
from avsweep.orchestrator.search.retention import RetentionPolicy
from avsweep.orchestrator.storage.study_store import Trial
from avsweep.orchestrator.storage.work_directory import WorkDirectory
from avsweep.trainables.common.distributed import DistributedContext

SEARCH = "search: {trials: 2, early_stopping: false, space: {train.lr: [0.001, 0.01, 0.1]}}\n"


def compute_trials(workspace, *overrides):
    search = workspace.build_plan(*overrides).search
    runner = StageRunner(search.builder.store, search.builder.indexes, DistributedContext())
    for number, rate in enumerate([0.001, 0.01]):
        search.trials.append(trial := Trial(number, {"train.lr": rate}))
        for stage in (
            *search.get_evaluation_stage(trial).upstream,
            search.get_evaluation_stage(trial),
        ):
            runner.run(StageRequest(stage))
        search.finalize_trial(trial)
        search.save_trial(trial)
    return search


def clean_store(workspace, superseded=False):
    for group in find_store_garbage(
        WorkDirectory(workspace.work_directory), ["study"], True, superseded
    ):
        group.files.delete(group.sizes)


def count_models(workspace, name="best.pt"):
    return len(list(workspace.work_directory.glob(f"_store/train/*/{name}")))


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def test_table_models_stay_until_a_complete_run_supersedes_them(workspace):
    compute_trials(workspace.write_study(SEARCH))
    workspace.compute_stages()
    assert run(workspace.file, dir=workspace.work_directory).complete
    # As an interrupted run with more trials does.
    record_stage_references(workspace.build_plan("search.trials=3"))
    clean_store(workspace, superseded=True)
    assert count_models(workspace) == 3
    workspace.compute_stages("seeds=[5]")
    assert run(workspace.file, "seeds=[5]", dir=workspace.work_directory).complete
    clean_store(workspace, superseded=True)
    assert count_models(workspace) == 3 and len(workspace.read_finish_times()) == 4


def test_missing_model_of_a_table_is_trained_again(workspace):
    workspace.write_study().compute_stages()
    next(workspace.work_directory.glob("_store/train/*/best.pt")).unlink()
    workspace.compute_stages()
    assert count_models(workspace) == 1


def test_clean_keeps_a_checkpoint_whose_weights_are_truncated(workspace):
    workspace.write_study("seeds: 2").compute_stages()
    truncate_file(damaged := next(workspace.work_directory.glob("_store/train/*/best.pt")))
    clean_store(workspace)
    assert list(workspace.work_directory.glob("_store/train/*/checkpoint.pt")) == [
        damaged.with_name("checkpoint.pt")
    ]


@pytest.mark.parametrize(("is_shared", "expected_count"), [(False, 1), (True, 2)])
def test_retention_keeps_weights_that_another_study_needs(workspace, is_shared, expected_count):
    search = compute_trials(workspace.write_study(SEARCH), "keep.weights=1")
    worst_seed = next(trial for trial in search.trials if trial is not search.best_trial)
    if is_shared:
        rate = f"train.lr={worst_seed.params['train.lr']}"
        record_stage_references(
            workspace.build_plan("name=other", "search=null", "seeds=[1000]", rate)
        )
    RetentionPolicy(search).delete_expired_files()
    assert count_models(workspace) == expected_count


@pytest.fixture(scope="module")
def finished(create_workspace):
    compute_trials(workspace := create_workspace().write_study(SEARCH))
    workspace.compute_stages()
    assert run(workspace.file, dir=workspace.work_directory).complete
    return workspace


@pytest.fixture
def copy(finished, workspace, monkeypatch):
    """A copy of a finished study, whose pending stages `run` computes in this process."""
    shutil.rmtree(workspace.work_directory)
    shutil.copytree(finished.work_directory, workspace.work_directory, symlinks=True)
    compute = study_runner.StudyRunner._compute_stages

    def compute_without_ray(self):
        builder = self._builder
        while stages := self._list_pending_stages() + [
            search.get_evaluation_stage(trial)
            for search in study_runner._list_pending_searches(self._plan)
            for trial in search.trials
            if not builder.store.is_done(search.get_evaluation_stage(trial))
        ]:
            for stage in stages:
                StageRunner(builder.store, builder.indexes, DistributedContext()).run(
                    StageRequest(stage)
                )
            self._plan.__init__(builder)
        compute(self)

    monkeypatch.setattr(study_runner.StudyRunner, "_compute_stages", compute_without_ray)
    return workspace.write_study(SEARCH)


@pytest.mark.parametrize(
    "patterns",
    [
        ["_store/train/*/best.pt", "_store/*/*/stage.json", "_store/showcase/*/listening.npz"],
        ["_store/train/*/history.json", "_store/evaluate/*/scores.parquet", "_mlflow/mlflow.db"],
        ["_store/*/*/done.json", "_store/train/*/checkpoint.pt", "_store/*/*/versions.json"],
        ["study/[rst]*.json", "study/report/**/*.*", "_store/_uses/*", "_cache/costs/*"],
    ],
)
def test_truncated_files_are_recomputed(copy, patterns):
    expected = copy.read_csv("tables/baseline.csv")
    paths = [path for pattern in patterns for path in copy.work_directory.glob(pattern)]
    for path in paths:
        truncate_file(path)
    assert run(copy.file, dir=copy.work_directory).complete
    pd.testing.assert_frame_equal(copy.read_csv("tables/baseline.csv"), expected)
    assert count_models(copy) >= 1


@pytest.mark.parametrize(
    "pattern", ["_format.json", "study/code.json", "study/identity.json", "study/searches/*/0.json"]
)
def test_truncated_study_state_is_reported(copy, pattern):
    truncate_file(path := next(copy.work_directory.glob(pattern)))
    with pytest.raises(BadInput, match=f"{path.name} is truncated or damaged"):
        run(copy.file, dir=copy.work_directory)


@pytest.mark.parametrize("name", ["scores.parquet", "median-estimate.wav"])
def test_truncated_mlflow_artifact_is_reported(copy, name):
    truncate_file(next(copy.work_directory.glob(f"_mlflow/artifacts/**/{name}")))
    with pytest.raises(BadInput, match=f"{name} of the MLflow run 'baseline seed=0'"):
        make_report(WorkDirectory(copy.work_directory), "study", str(copy.root / "out"), None)
    expected = copy.read_csv("tables/baseline.csv")
    shutil.rmtree(copy.work_directory / "study/report")
    assert run(copy.file, dir=copy.work_directory).complete  # its report is built from the store
    assert copy.read_csv("tables/baseline.csv").equals(expected)
