"""Whole studies, through the command line, on a real Ray and a real MLflow."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

SEARCHED = """
train: {epochs: 3}
search:
  trials: 4
  early_stopping: {grace_epochs: 1, reduction: 2}
  space:
    train.lr: {low: 1e-5, high: 1e-2, log: true}
    model.n1: [1, 2]
ablations:
  components: {grid: {model.gga: [false, true], model.amf: [false, true]}}
seeds: 2
resources: {parallel: 1, cpus_per_worker: 1}
"""


def list_child_runs(workspace):
    return [run for run in workspace.list_runs() if "mlflow.parentRunId" in run.data.tags]


def count_stage_kinds(workspace):
    return Counter(
        marker.parts[-3] for marker in workspace.work_directory.glob("_store/*/*/done.json")
    )


@pytest.fixture(scope="module")
def searched(create_workspace):
    workspace = create_workspace().write_study(SEARCHED)
    workspace.result = workspace.run("search.trials=6")
    return workspace


@pytest.mark.slow
def test_study_ends_with_its_tables_and_files(searched):
    assert "gga=off amf=off" in searched.result.stdout
    assert "synthetic" in searched.result.stdout
    assert re.search(r"^trial 0: epoch 1/3, validation SI-SNRi", searched.result.stderr, re.M)
    assert "\x1b" not in searched.result.stderr and "ray" not in searched.result.stderr.lower()
    assert not searched.find_orphaned_processes()

    trials, table = searched.read_csv("trials.csv"), searched.read_csv("tables/components.csv")
    assert list(trials) == ["trial", "state", "train.lr", "model.n1", "objective"]
    assert set(trials.state) == {"complete", "pruned"} and len(trials) == 6
    assert trials.loc[0, ["state", "train.lr", "model.n1"]].tolist() == ["complete", 0.001, 1]
    assert re.search(r"^(trial \d): paused.*^\1: continues", searched.result.stderr, re.M | re.S)
    assert "the study's own settings" in " ".join(searched.result.stdout.split())
    assert list(table.arm) == ["gga=off amf=off", "gga=off", "amf=off", "baseline"]
    assert (table.seeds == 2).all() and table.si_snri_wrong_lips.notna().all()
    assert sorted(searched.read_finish_times("evaluate").values())[-7] < max(
        searched.read_finish_times().values()
    )
    assert table.si_snri_delta[0] == pytest.approx(table.si_snri[0] - table.si_snri[3])


@pytest.mark.slow
def test_mlflow_has_one_run_for_each_configuration_and_seed(searched):
    runs = {run.info.run_name: run for run in list_child_runs(searched)}
    assert Counter(run.data.tags["group"] for run in runs.values()) == {
        "search": 6,
        "components": 8,
    }
    for trial in searched.read_csv("trials.csv").itertuples():
        expected = {"complete": "FINISHED", "pruned": "KILLED"}[trial.state]
        assert runs[f"trial {trial.trial}"].info.status == expected

    client, run = searched.open_mlflow(), runs["gga=off amf=on seed=1"]
    assert (run.data.params["model.gga"], run.data.params["seed"]) == ("false", "1")
    assert [m.step for m in client.get_metric_history(run.info.run_id, "val_loss")] == [1, 2, 3]
    assert run.data.tags["checkpoint"].endswith("best.pt")
    both = [runs[f"gga=off amf=on seed={seed}"].data.metrics["test_si_snri"] for seed in (0, 1)]
    assert sum(both) / 2 == pytest.approx(searched.read_csv("tables/components.csv").si_snri[1])
    files = {file.path for file in client.list_artifacts(runs["baseline seed=0"].info.run_id)}
    assert {"scores.parquet", "audio", "record.json"} <= files
    parent = run.data.tags["mlflow.parentRunId"]
    assert "report/report.html" in {file.path for file in client.list_artifacts(parent, "report")}


@pytest.mark.slow
def test_rerun_and_best_yaml_train_nothing(searched):
    before, runs = searched.read_finish_times(), len(searched.list_runs())
    assert "nothing is left" in searched.run("search.trials=6").stderr
    assert len(searched.list_runs()) == runs
    assert (
        "nothing is left"
        in searched.run_command("run", searched.work_directory / "study/report/best.yaml").stderr
    )
    assert searched.read_finish_times() == before
    best = searched.read_csv("tables/baseline.csv", "study-best")
    assert best.si_snri[0] == searched.read_csv("tables/components.csv").si_snri[3]
    more = searched.run_command("plan", searched.file, "search.trials=8").stdout
    assert "2 trials to run, 6 reused" in more and "can change the best trial" in more


@pytest.mark.slow
def test_widened_space_keeps_trials_and_winner(searched):
    trials, before = searched.read_csv("trials.csv"), searched.read_finish_times()
    log = searched.run("search.trials=6", "search.space.model.n1=[1, 2, 3]").stderr
    assert "kept 6 earlier trials" in log and "raise search.trials" in log
    assert searched.read_csv("trials.csv").equals(trials) and searched.read_finish_times() == before


@pytest.mark.slow
def test_trial_failure_does_not_affect_other_trials(workspace):
    workspace.write_study("search: {trials: 10, early_stopping: false}", "own")
    faults = "search.space.fault=[none, diverges, raises, dies]"
    for cause in ("raises", "dies"):
        (workspace.root / "models" / cause).touch()
    log = workspace.run(faults, status=1).stderr
    assert "ValueError: the cause" in log and "resuming from its last checkpoint" in log
    assert "exhausted after 4 trials" in log
    states = {"none": "complete", "diverges": "diverged", "raises": "failed", "dies": "complete"}
    trials = workspace.read_csv("trials.csv").set_index("fault")
    assert trials.state.to_dict() == states
    assert trials.objective["dies"] == trials.objective["none"]
    assert workspace.read_csv("tables/baseline.csv").seeds[0] == 1
    assert "the cause" in workspace.run_command("status").stdout

    source = workspace.root / "models" / "own.py"
    source.write_text(source.read_text().replace("self.steps == 4 and", "False and"))
    assert "models.own" in workspace.run(faults, status=2).stderr
    retrained = json.loads(
        workspace.run_command(
            "plan", workspace.file, faults, "--json", "--on-code-change=retrain"
        ).stdout
    )
    assert not any(stage["done"] for stage in retrained["stages"])
    before = workspace.read_finish_times()
    log = workspace.run(faults, "--on-code-change", "reuse").stderr
    assert re.findall(r"trial \d: epoch (\d)", log) == ["2"]
    assert before.items() <= workspace.read_finish_times().items()
    assert workspace.read_csv("trials.csv").set_index("fault").state["raises"] == "complete"
    assert "0 trials to run" in workspace.run_command("plan", workspace.file, faults).stdout


@pytest.mark.slow
def test_tiny_study_trains_through_ddp(workspace, shared):
    workspace.file = shared / "studies" / "tiny.yaml"
    assert "on 2 workers" in workspace.run("resources.workers=2").stderr
    assert len(workspace.read_finish_times()) == 10
    together = workspace.read_csv("tables/components.csv", "tiny")
    alone = workspace.compute_stages(f"storage={workspace.root / 'alone'}")
    means = [alone.builder.store.read_result(r.test)["means"][0] for r in alone.baseline.replicates]
    assert together.si_snri[3] == pytest.approx(sum(m["si_snri"] for m in means) / 2, abs=0.01)


@pytest.mark.slow
def test_ddp_survives_pruning_unused_parameters_and_a_failure(workspace):
    search = "search: {trials: 6, space: {train.lr: {low: 1e-4, high: 0.1, log: true}}}\n"
    workspace.write_study(
        search + "ablations: {t: {vary: {fault: [raises, diverges, harmless]}}}", "own"
    )
    (workspace.root / "models" / "raises").touch()
    workspace.run("resources.workers=2", status=1)
    assert "pruned" in set(workspace.read_csv("trials.csv").state)
    assert list(workspace.read_csv("tables/t.csv").seeds) == [1, 0, 0, 1]
    assert not workspace.find_orphaned_processes()


@pytest.mark.slow
def test_cfavss_alpha_search_reuses_coarse_stage(workspace):
    workspace.write_study(
        """
search:
  trials: 2
  objective: [{si_sdr: 1, si_snri: 2}, sdr]
  post_hoc_points: 3
  space: {refine.loss.over: {low: 0.01, high: 1}, fusion.alpha: {low: 0.2, high: 0.8}}
ablations:
  stages: {arms: {refined: {fusion.alpha: 1}, coarse: {fusion.alpha: 0}}}
  losses: {arms: {no PESQ: {refine.loss.pesq: 0}}, retune: true}
seeds: 2
""",
        "cfavss",
    )
    workspace.run()
    # Two searches of two trials, and two arms on two seeds, all on three coarse models.
    assert (count_stage_kinds(workspace)["coarse"], count_stage_kinds(workspace)["refine"]) == (
        3,
        8,
    )
    stages, losses = (
        workspace.read_csv("tables/stages.csv"),
        workspace.read_csv("tables/losses.csv"),
    )
    assert list(stages["fusion.alpha"][1:]) == [1, 0] and stages.si_snri.nunique() == 3
    assert {"refine.loss.pesq", "refine.loss.over", "fusion.alpha"} <= set(losses)
    assert workspace.read_csv("trials.csv").objective_2.notna().all()
    stored = [
        json.loads(p.read_text()) for p in workspace.work_directory.glob("*/searches/*/1.json")
    ]
    assert [len(trial["epoch_objectives"]["1"]) for trial in stored] == [2, 2]

    client, curves = workspace.open_mlflow(), []
    for run in list_child_runs(workspace):
        if run.info.run_name.startswith("baseline"):
            record = Path(client.download_artifacts(run.info.run_id, "record.json", workspace.root))
            curves += json.loads(record.read_text())["post_hoc"]
    best = pd.DataFrame(curves).groupby("fusion.alpha").objective.mean().idxmax()
    assert stages["fusion.alpha"][0] == losses["fusion.alpha"][0] == best

    before = workspace.read_finish_times("coarse"), workspace.read_finish_times("refine")
    over = f"refine.loss.over={losses['refine.loss.over'][0]}"
    only_alpha = "search={trials: 3, space: {fusion.alpha: {low: 0, high: 1}}}"
    workspace.run(over, only_alpha, "ablations={t: {vary: {fusion.alpha: [0.123]}}}")
    assert (workspace.read_finish_times("coarse"), workspace.read_finish_times("refine")) == before
    assert list(workspace.read_csv("trials.csv").state) == ["complete"] * 3


def test_default_run_makes_no_external_connection(workspace, program):
    """Every connection attempt of every process is traced, in a network with loopback alone."""
    settings = ("RAY_", "MLFLOW_", "AWS_", "GLOO_", "DO_NOT_TRACK", "CI", "PYTEST")
    plain = {k: v for k, v in os.environ.items() if not k.startswith(settings)}
    plain = {k: v for k, v in plain.items() if not k.lower().endswith("_proxy")}
    trace = workspace.root / "trace"
    isolate = [program("unshare"), "--net", "--map-root-user", "sh", "-c"]
    isolate += [f'{program("ip")} link set lo up && exec "$@"', "sh"]
    watch = [program("strace"), "--follow-forks", "--seccomp-bpf", "-qq", "-o", trace]
    watch += ["--trace=connect,sendto,sendmsg,sendmmsg", "--signal=none"]
    workspace.write_study("search: {trials: 1, space: {model.n1: [1, 2]}}\nresources: {workers: 2}")
    workspace.run(wrapper=isolate + watch, environment=plain | {"HOME": str(workspace.root)})

    calls = re.findall(r'port=htons\((\d+)\).*?"([\da-f.:]+)"', trace.read_text())
    assert len(calls) > 10
    assert {host for _, host in calls} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "53" not in {port for port, _ in calls}
