"""Work directories that earlier versions wrote. Add an archive for each format; never rewrite one.

Each contains a corpus of tones, without caches and rendered reports. 1.tar.xz was written by commit
2a003eb. 1-fec4013.tar.xz adds trials without weights, saved models with their outputs, and a
training that stopped within an epoch, with the losses of an uninterrupted one. 1-097d646.tar.xz
adds a Slurm job, logs, a budget, test sets, an arm of another recipe and a registered model.
"""

import gzip
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch

from avsweep.orchestrator import BadInput, load_model, load_tables, run
from avsweep.orchestrator.cli import app
from avsweep.orchestrator.cluster.code_upload import copy_code
from avsweep.orchestrator.driver.reporting import make_report
from avsweep.orchestrator.execution.messages import StageRequest
from avsweep.orchestrator.execution.stage_runner import StageCallback, StageRunner
from avsweep.orchestrator.planning.study_plan import StudyPlan
from avsweep.orchestrator.stages.builder import StageBuilder
from avsweep.orchestrator.stages.config import Configuration
from avsweep.orchestrator.stages.study_loader import open_study
from avsweep.orchestrator.storage.work_directory import WorkDirectory
from avsweep.orchestrator.tracking.client import MlflowConnection
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.recipe import build_chain

STUDIES = pytest.mark.parametrize("name", ["gaanet", "cfavss"])


def select_archives(*names):
    paths = [Path(__file__).with_name(f"{name}.tar.xz") for name in names]
    return pytest.mark.parametrize("work_directory", paths, ids=names, indirect=True)


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def work_directory(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return WorkDirectory(Path("avsweep-runs"))


def reopen_plan(work_directory, name, *overrides):
    return StudyPlan(StageBuilder(open_study(f"{name}.yaml", overrides), work_directory, "reuse"))


def rescore_stages(plan):
    builder = plan.builder
    runner = StageRunner(builder.store, builder.indexes, DistributedContext())
    while stages := [stage for stage in plan.list_stages() if not builder.store.is_done(stage)]:
        assert not any(stage.is_training for stage in stages)
        for stage in stages:
            runner.run(StageRequest(stage))
        for search in plan.searches:
            for trial in (trial for trial in search.trials if not trial.is_finished):
                search.finalize_trial(trial)
                search.save_trial(trial)
        plan.refresh()


@STUDIES
def test_stored_study_reports_and_loads_model(work_directory, name):
    (table, original), *_ = load_tables(name).items()
    make_report(work_directory, name, str(work_directory.get_report_directory(name)), None)
    pd.testing.assert_frame_equal(load_tables(name)[table], original)
    lips = np.zeros((2, 25, 96, 96), np.uint8)
    assert np.isfinite(load_model(name).separate(np.sin(np.arange(16000.0)), lips)).all()


@STUDIES
def test_stored_trainings_and_runs_are_reused(work_directory, name):
    (table, original), *_ = load_tables(name).items()
    rescore_stages(reopen_plan(work_directory, name))
    runs = len(list(work_directory.mlflow.glob("artifacts/*")))
    assert run(f"{name}.yaml", on_code_change="reuse").complete
    assert len(list(work_directory.mlflow.glob("artifacts/*"))) == runs
    np.testing.assert_allclose(load_tables(name)[table].si_snri, original.si_snri, atol=1e-3)


@select_archives("1", "1-fec4013")
@STUDIES
def test_changed_code_needs_a_decision(work_directory, name):
    with pytest.raises(BadInput, match="--on-code-change reuse"):
        run(f"{name}.yaml")


@select_archives("1-097d646")
def test_stored_logs_and_registered_model_open(work_directory, capsys):
    app(["logs", "gaanet", "--trial=0"], standalone_mode=False)
    assert "epoch 3/3" in capsys.readouterr().out
    expected = np.load("expected.npz")
    client = MlflowConnection(work_directory, None).open()
    (version,) = client.search_model_versions("name = 'separator'")
    model = mlflow.pyfunc.load_model(
        client.get_model_version_download_uri("separator", version.version)
    )
    actual = model.predict({"mixture": expected["mixture"], "lips": expected["lips"]})
    np.testing.assert_allclose(actual, expected["gaanet"], atol=1e-4)


def test_stored_checkpoints_resume(work_directory):
    original = reopen_plan(work_directory, "cfavss").list_stages()[0]
    plan = reopen_plan(work_directory, "cfavss", "coarse.train.epochs=3")
    store, longer = plan.builder.store, plan.list_stages()[0]
    StageRunner(store, plan.builder.indexes, DistributedContext()).run(StageRequest(longer))
    assert store.read_history(longer)[:-1] == store.read_history(original) != []


@select_archives("1-fec4013", "1-097d646")
@STUDIES
def test_saved_model_output_is_unchanged(work_directory, name):
    expected = np.load("expected.npz")
    actual = load_model(f"{name}.pt").separate(expected["mixture"], expected["lips"])
    np.testing.assert_allclose(actual, expected[name], atol=1e-4)


@select_archives("1-fec4013")
def test_unfinished_epoch_is_resumed_at_its_step(work_directory):
    plan, epochs = reopen_plan(work_directory, "unfinished"), []
    store, stage, callback = plan.builder.store, plan.list_stages()[0], StageCallback()
    callback.on_step = epochs.append
    StageRunner(store, plan.builder.indexes, DistributedContext()).run(
        StageRequest(stage), callback
    )
    assert epochs == [1.75, 2]
    losses = [row["train_loss"] for row in store.read_history(stage)]
    assert losses == pytest.approx(np.load("expected.npz")["unfinished_losses"], abs=1e-3)


def test_each_preset_keeps_its_state_dict_keys_in_order():
    stored = gzip.decompress(Path(__file__).with_name("state_dict_keys.json.gz").read_bytes())
    for name, expected in json.loads(stored).items():
        recipe, preset, kind = name.split()
        trainings = Configuration.from_preset(recipe, preset, {"data.path": "synthetic"}).trainings
        count = 1 + [training.kind for training in trainings].index(kind)
        with torch.device("meta"):
            assert list(build_chain(trainings[:count]).state_dict()) == expected


@select_archives("1-fec4013")
def test_moving_a_built_in_task_changes_no_stored_id(work_directory):
    code = Path("moved").resolve()
    copy_code(code)
    package = code / "avsweep/trainables/recipes/gaanet"
    (package / "task.py").rename(package / "moved_task.py")
    for path in code.rglob("*.py"):
        source = path.read_text().replace("gaanet.task import", "gaanet.moved_task import")
        path.write_text(
            source.replace("from .task ", "from .moved_task ") if path.parent == package else source
        )
    script = (
        "from avsweep.orchestrator import cli, load_model\n"
        "assert 'moved_task' in load_model('gaanet.pt').settings.__module__\n"
        "cli.main()"
    )
    command = [sys.executable, "-c", script, "plan", "gaanet.yaml", "--on-code-change=reuse"]
    environment = os.environ | {"PYTHONPATH": str(code)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "train stages: 0 to run" in result.stdout, result.stdout + result.stderr
