"""What reaches MLflow and comes back through the Python API."""

import json
from pathlib import Path

import pytest

from avsweep.orchestrator import BadInput, load_tables, load_trials
from avsweep.orchestrator.storage.study_store import Trial
from avsweep.trainables.common.logs import redact_secrets

OWN = """
from avsweep.trainables.metrics.own import metric
from avsweep.trainables.recipes.gaanet.recipe import GAANetRecipe
from avsweep.trainables.recipes.gaanet.task import GAANetTaskSettings

class Settings(GAANetTaskSettings):
    note: str = ""

class Noted(GAANetRecipe):
    settings_class = Settings

@metric(label="PESQ@16k (wb)")
def peak(estimate):
    return float(abs(estimate).max())
"""


def test_long_values_and_special_names_round_trip(workspace, monkeypatch):
    monkeypatch.syspath_prepend(workspace.root)
    (workspace.root / "noted.py").write_text(OWN)
    arms = "{'007': {model.n2: 1}, '-x': {model.n1: 2}, 'NA': {model.depth: 2}}"
    workspace.write_study(f"note: {'x' * 7000}\nablations: {{t: {{arms: {arms}}}}}", "noted:Noted")
    report = workspace.run_in_process("evaluate.metrics=[noted:peak]").report

    (table,) = load_tables("study", workspace.work_directory).values()
    assert list(table.arm) == ["baseline", "007", "-x", "NA"]
    assert "PESQ@16k (wb)" in (report / "report.html").read_text()
    logged = next(run for run in workspace.list_runs() if run.info.run_name == "baseline seed=0")
    assert logged.data.metrics["test_noted_peak"] == pytest.approx(table["noted:peak"][0])
    assert logged.data.params["note"].startswith("xxx")
    record = workspace.open_mlflow().download_artifacts(
        logged.info.run_id, "record.json", workspace.root
    )
    assert json.loads(Path(record).read_text())["settings"]["note"] == "x" * 7000
    with pytest.raises(BadInput, match="has no search"):
        load_trials("study", workspace.work_directory)
    with pytest.raises(BadInput, match="it contains study"):
        load_tables("stuyd", workspace.work_directory)


def test_duplicate_run_from_retried_request_is_deleted(workspace):
    workspace.write_study().run_in_process(
        tracking := f"tracking=sqlite:///{workspace.root}/own.db"
    )
    from mlflow import MlflowClient

    client = MlflowClient(tracking.partition("=")[2])
    first = client.search_runs(["1"])[0]
    client.create_run("1", tags={"avsweep.key": first.data.tags["avsweep.key"]})
    workspace.run_in_process(tracking)
    assert [run.info.status for run in client.search_runs(["1"])] == ["FINISHED"] * 2


def test_model_is_scored_without_training(workspace):
    plan = workspace.write_study().compute_stages()
    weights = plan.builder.store.get_uri(plan.list_stages()[0], "best.pt")
    workspace.run_in_process()
    assert workspace.run_in_process(
        "name=again", f"start.weights={weights}", "train.epochs=0"
    ).complete
    scores = [
        load_tables(name, workspace.work_directory)["baseline"].si_snri[0]
        for name in ("study", "again")
    ]
    assert scores[0] == scores[1]


@pytest.mark.slow
def test_report_includes_all_of_1001_trials(workspace):
    workspace.write_study("search: {trials: 1001, space: {train.lr: {low: 1e-4, high: 1}}}")
    search = workspace.build_plan().search
    search.save_trial(Trial(0, {"train.lr": 0.001}))
    search = workspace.compute_stages().search
    search.finalize_trial(search.trials[0])
    search.save_trial(search.trials[0])
    for number in range(1, 1001):
        search.save_trial(
            Trial(number, {"train.lr": 0.001 + number / 2000}, "pruned", curve=[-1.0])
        )
    report = workspace.run_in_process().report
    trials = load_trials("study", workspace.work_directory)
    assert list(trials.trial) == list(range(1001)) and trials.objective.idxmax() == 0
    assert "lr: 0.001\n" in (report / "best.yaml").read_text()


def test_redact_secrets_removes_only_credentials(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wJalr/K7MDENG")
    assert redact_secrets("key wJalr/K7MDENG at db://me:p/w@host") == "key *** at db://***@host"
    plain = "http://host:5000/api?user=a@b and s3://bucket/a@b"
    assert redact_secrets(plain) == plain
