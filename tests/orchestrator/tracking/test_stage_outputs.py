"""Step metrics in MLflow, across kills of the worker and of the driver."""

import pytest

from avsweep.orchestrator.execution import training_outputs
from avsweep.orchestrator.execution.messages import StageRequest
from avsweep.orchestrator.execution.stage_runner import StageCallback, StageRunner
from avsweep.orchestrator.storage.work_directory import WorkDirectory
from avsweep.orchestrator.tracking.client import MlflowConnection
from avsweep.orchestrator.tracking.run_specs import iter_run_specs
from avsweep.orchestrator.tracking.stage_outputs import sanitize_key
from avsweep.orchestrator.tracking.writer import MlflowWriter
from avsweep.trainables.common.distributed import DistributedContext


class Killed(Exception):
    pass


class SynchronizesThenDies(StageCallback):
    """Writes the run after each step, with a new writer as a new driver would."""

    def __init__(self, workspace, plan, step_count):
        connection = MlflowConnection(WorkDirectory(workspace.work_directory), None)
        self.writer = MlflowWriter(connection, "study", plan.builder.store)
        (self.spec,), self.remaining = iter_run_specs(plan), step_count

    def on_step_metrics(self, values, is_stored):
        self.writer.write_run(self.spec, is_live=True, has_new_outputs=True)
        self.remaining -= 1
        if not self.remaining:
            raise Killed


def read_steps(workspace, key):
    run = next(run for run in workspace.list_runs() if run.data.tags["group"] == "baseline")
    return sorted(p.step for p in workspace.open_mlflow().get_metric_history(run.info.run_id, key))


@pytest.mark.slow
def test_each_step_is_logged_once(workspace, monkeypatch):
    monkeypatch.setattr(training_outputs, "_MIN_WRITE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(training_outputs, "_MAX_WRITE_TIME_FRACTION", 1)
    plan = workspace.write_study("train: {steps_per_epoch: 4, log_every_steps: 1}").build_plan()
    # The steps after the last checkpoint are repeated, with another speed and time.
    for step_count, logged_count in [(3, 3), (2, 3), (7, 7)]:
        runner = StageRunner(plan.builder.store, plan.builder.indexes, DistributedContext())
        with pytest.raises(Killed):
            callback = SynchronizesThenDies(workspace, plan, step_count)
            runner.run(StageRequest(plan.list_stages()[0]), callback)
        assert read_steps(workspace, "step/loss") == list(range(1, logged_count + 1))
    workspace.run_in_process()
    for name in ("loss", "grad_norm", "lr", "clips_per_second"):
        assert read_steps(workspace, f"step/{name}") == list(range(1, 9))
    workspace.run_in_process("train.epochs=3")  # another run, which resumes from the first
    assert read_steps(workspace, "step/loss") == list(range(1, 13))


@pytest.mark.parametrize("name", ["step/../a", "step//", "step/PESQ(wb):x", "step/" + "a/" * 200])
def test_any_scalar_name_becomes_a_valid_key(name):
    from mlflow.utils.validation import _validate_metric_name

    assert _validate_metric_name(sanitize_key(name)) is None
