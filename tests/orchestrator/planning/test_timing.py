"""What a report says about speed, size and versions."""

import json
import time

import pytest
import torch

from avsweep.models.lips.resnet import LipResNet
from avsweep.orchestrator import run
from avsweep.orchestrator.execution import stage_runner


def write_report(workspace, *overrides):
    workspace.compute_stages(*overrides)
    assert run(workspace.file, *overrides, dir=workspace.work_directory).complete
    return (workspace.work_directory / "study/report/report.md").read_text("utf-8")


def test_alternating_timing_ignores_outliers(monkeypatch):
    from avsweep.orchestrator.planning.timing import measure_in_alternation

    calls, clock = [], [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def run_model(name, seconds):
        calls.append(name)
        clock[0] += seconds * (8 if len(calls) <= 5 else 1)

    actions = {"a": lambda: run_model("a", 1), "b": lambda: run_model("b", 2)}
    assert measure_in_alternation(actions) == {"a": 1, "b": 2}
    assert calls == ["a", "b"] * 4


def test_real_time_factor_names_its_hardware_and_is_measured_once(workspace):
    report = write_report(workspace.write_study("ablations: {size: {vary: {model.n2: [1]}}}"))
    assert "RTF" in report and "timed in alternation on" in report
    assert "front end" not in report
    assert write_report(workspace) == report
    assert all(
        "real_time_factor" in r.data.metrics
        for r in workspace.list_runs()
        if "seed" in r.data.params
    )


def test_frozen_front_end_is_counted_where_rows_differ_in_it(workspace):
    torch.save(LipResNet().state_dict(), workspace.root / "resnet.pt")
    workspace.write_study(
        "lips: {front_end: resnet18, weights: resnet.pt}\n"
        "ablations: {lips: {vary: {lips.front_end: [small]}}, seed: {vary: {train.lr: [0.1]}}}"
    )
    report = write_report(
        workspace, "data.test_mixtures=1", "data.validation_mixtures=1", "train.epochs=0"
    )
    included, excluded = (
        workspace.read_csv(f"tables/{name}.csv").iloc[0] for name in ("lips", "seed")
    )
    assert included.params - excluded.params == pytest.approx(11.2e6, rel=0.01)
    assert included.macs - excluded.macs == pytest.approx(7.9e9, rel=0.01)
    assert "front end is included" in report and "front end is excluded" in report


def test_methods_give_the_versions_that_each_stage_ran_with(workspace, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stage_runner, "get_library_versions", lambda: {"torch": "1.0"})
        workspace.write_study().compute_stages()
    report = write_report(workspace, "seeds=2")
    assert f"torch 1.0 and {torch.__version__.partition('+')[0]}" in report
    path = next(workspace.work_directory.glob("_store/train/*/versions.json"))
    assert json.loads(path.read_text())[0]["avsweep"]
    path.unlink()
    assert "No versions were recorded for 1 earlier stage" in write_report(workspace, "seeds=2")
