import itertools
import json

import pytest

from avsweep.orchestrator.cluster.resources import ResourceAllocation
from avsweep.orchestrator.driver import estimator
from avsweep.orchestrator.driver.estimator import estimate_study
from avsweep.orchestrator.execution.messages import StageRequest
from avsweep.orchestrator.execution.stage_runner import StageRunner
from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.profiling import throughput

ONE_CORE = ResourceAllocation(1, 1, 1, 0)
SEARCH = "search: {trials: 10, space: {train.lr: {low: 1e-4, high: 1e-2}}}\n"
# With a clock that ticks once a reading: 2 epochs of 2 steps and half a timed validation, and a
# test of twice the timed mixtures.
TRAINING, TEST = 2 * (2 + 0.5), 2


@pytest.fixture
def fake_clock(monkeypatch):
    monkeypatch.setattr(throughput, "perf_counter", itertools.count().__next__)


@pytest.fixture
def profiled_models(monkeypatch):
    """Replaces the measurements with constant times, and lists the profiled models."""
    models = []

    def measure_throughput(training, *rest):
        models.append(training.settings.model)
        return throughput.ThroughputProfile(
            0, 0.5, 0.5, checkpoint_bytes=10**9, weights_bytes=10**6
        )

    monkeypatch.setattr(throughput, "measure_throughput", measure_throughput)
    monkeypatch.setattr(throughput, "time_after_warmup", lambda action: 1)
    return models


def test_estimate_counts_all_steps_and_bytes(workspace, fake_clock):
    estimate = estimate_study(workspace.write_study().build_plan(), ONE_CORE)
    assert estimate.seconds == pytest.approx(TRAINING + TEST, rel=0.1)
    assert not estimate.may_stop_early
    assert [path.name for path in workspace.work_directory.iterdir()] == ["_cache"]

    plan = workspace.compute_stages()
    stored = sum(
        path.stat().st_size for path in workspace.work_directory.glob("_store/train/*/*.pt")
    )
    assert estimate.disk_bytes == pytest.approx(stored, rel=0.05)
    assert estimate_study(plan, ONE_CORE)[:2] == (0, 0)


def test_finished_epochs_are_not_counted(workspace, profiled_models):
    plan = workspace.write_study().build_plan()
    before = estimate_study(plan, ONE_CORE)
    runner = StageRunner(plan.builder.store, plan.builder.indexes, DistributedContext())
    runner.run(StageRequest(plan.list_stages()[0], until_epoch=1))
    after = estimate_study(plan, ONE_CORE)
    assert before.seconds - after.seconds == pytest.approx(TRAINING / 2, rel=0.1)
    assert before.disk_bytes - after.disk_bytes == 10**9


def test_groups_run_trainings_in_parallel(workspace, profiled_models):
    plan = workspace.write_study("seeds: 3").build_plan()
    one, two = (estimate_study(plan, ResourceAllocation(n, 1, 1, 0)).seconds for n in (1, 2))
    assert two == pytest.approx(one * 2 / 3)
    assert len(profiled_models) == 2  # once for each estimate


@pytest.mark.parametrize(
    ("keep", "can_pause", "checkpoints", "weights"),
    [
        ("{}", False, 5, 10),
        ("{checkpoints: all}", False, 10, 10),
        ("{checkpoints: 1, weights: 2}", False, 1, 2),
        ("{}", True, 10, 10),
    ],
)
def test_search_estimate_follows_retention(
    workspace, profiled_models, keep, can_pause, checkpoints, weights
):
    plan = workspace.write_study(f"{SEARCH}keep: {keep}").build_plan(
        f"search.early_stopping={can_pause}"
    )
    estimate = estimate_study(plan, ONE_CORE)
    assert estimate.disk_bytes // 10**6 == 1000 * (checkpoints + 1) + weights + 1
    assert estimate.seconds == pytest.approx(11 * TRAINING + 10 * 0.5 + TEST, rel=0.1)
    assert estimate.may_stop_early == can_pause
    assert len(profiled_models) == 1


def test_search_estimate_follows_budget(workspace, profiled_models):
    estimate = estimate_study(workspace.write_study(SEARCH).build_plan("search.budget=3"), ONE_CORE)
    assert estimate.seconds == pytest.approx(4 * TRAINING + 3 * 0.5 + TEST, rel=0.1)


def test_search_estimate_follows_hours_and_retuning(workspace, profiled_models):
    def count_trainings(text, *overrides):
        plan = workspace.write_study(f"{SEARCH}keep: {{checkpoints: all}}\n{text}").build_plan(
            *overrides
        )
        return estimate_study(plan, ONE_CORE).disk_bytes // 10**9

    assert count_trainings("", f"search.hours={2.5 * TRAINING / 3600}") == 3 + 1
    assert count_trainings("ablations: {a: {vary: {model.gga: [false]}, retune: true}}") == 2 * 11


def test_models_are_scaled_after_profiling_budget(workspace, profiled_models, monkeypatch):
    plan = workspace.write_study("ablations: {a: {vary: {model.n2: [8]}}}").build_plan()
    measured = estimate_study(plan, ONE_CORE)
    assert ([model.n2 for model in profiled_models], measured.scaled_by_macs) == ([0, 8], False)
    monkeypatch.setattr(estimator, "_PROFILING_BUDGET_SECONDS", -1)
    scaled = estimate_study(plan, ONE_CORE)
    assert (len(profiled_models), scaled.scaled_by_macs) == (3, True)
    assert scaled.seconds > measured.seconds


def test_gpu_study_is_not_timed_on_a_cpu(workspace, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(BadInput, match="no GPU"):
        estimate_study(workspace.write_study().build_plan(), ResourceAllocation(1, 1, 1, 1))


@pytest.mark.slow
def test_command_estimates_a_chain_with_a_post_hoc_search(workspace):
    workspace.write_study("search: {trials: 2, space: {fusion.alpha: [0, 0.5]}}", recipe="cfavss")
    output = workspace.run_command(
        "plan", workspace.file, "resources.cpus_per_worker=1", "--estimate", "--json"
    )
    estimate = json.loads(output.stdout)["estimate"]
    assert estimate["seconds"] > 0
    assert estimate["disk_bytes"] > 0
