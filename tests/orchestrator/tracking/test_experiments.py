"""Studies of one name in one MLflow, and reading a work directory from elsewhere."""

import shutil
import subprocess

import pytest
from mlflow import MlflowClient

from avsweep.orchestrator import BadInput, load_model, run
from avsweep.orchestrator.driver.reporting import make_report
from avsweep.orchestrator.storage.work_directory import WorkDirectory


def run_study(workspace, *overrides):
    workspace.compute_stages(*overrides)
    assert run(workspace.file, *overrides, dir=workspace.work_directory).complete


def read_reported_size(work_directory, name="study", tracking=None):
    work = WorkDirectory(work_directory)
    make_report(work, name, str(work.root / "out"), tracking)
    return (work.root / "out/tables/baseline.csv").read_text().splitlines()[1].split(",")[2]


@pytest.fixture
def tracking(tmp_path):
    return f"sqlite:///{tmp_path}/shared.db"


def test_studies_of_one_name_keep_their_own_runs(create_workspace, tracking, tmp_path):
    workspaces = [
        create_workspace().write_study(f"tracking: {tracking}\nmodel: {{n1: {n1}}}")
        for n1 in (1, 2)
    ]
    for workspace in workspaces:
        run_study(workspace)
    sizes = [read_reported_size(workspace.work_directory) for workspace in workspaces]
    assert sizes[0] != sizes[1]
    assert [
        load_model("study", workspace.work_directory).settings.model.n1 for workspace in workspaces
    ] == [1, 2]
    client = MlflowClient(tracking)
    runs = client.search_runs([e.experiment_id for e in client.search_experiments()])
    assert "superseded" not in {run.data.tags["group"] for run in runs}

    with pytest.raises(BadInput, match="several studies are called study") as raised:
        read_reported_size(tmp_path, tracking=tracking)
    names = str(raised.value).partition("use one of ")[2].split(", ")
    assert {read_reported_size(tmp_path, name, tracking) for name in names} == set(sizes)


def test_untagged_experiment_belongs_to_study_with_its_models(create_workspace, tracking):
    workspaces = [
        create_workspace().write_study(f"tracking: {tracking}\nmodel: {{n1: {n1}}}")
        for n1 in (1, 2)
    ]
    run_study(workspaces[0])
    client = MlflowClient(tracking)
    experiment_id = client.get_experiment_by_name("study").experiment_id
    client.delete_experiment_tag(experiment_id, "avsweep.study_id")
    (workspaces[0].work_directory / "study/identity.json").unlink()
    run_study(workspaces[1])
    assert load_model("study", workspaces[0].work_directory).settings.model.n1 == 1
    run_study(workspaces[0])
    assert len(client.search_experiments(filter_string="name LIKE 'study%'")) == 2


def test_copied_work_directory_gets_its_own_experiment(workspace, tracking):
    run_study(workspace.write_study(f"tracking: {tracking}"))
    original, workspace.work_directory = (
        workspace.work_directory,
        shutil.copytree(workspace.work_directory, workspace.root / "copy", symlinks=True),
    )
    run_study(workspace, "model.n1=2")
    assert [
        load_model("study", work).settings.model.n1 for work in (original, workspace.work_directory)
    ] == [1, 2]


def test_local_study_ignores_tracking_environment_variable(workspace, tracking, monkeypatch):
    run_study(workspace.write_study())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking)
    assert read_reported_size(workspace.work_directory) and load_model(
        "study", workspace.work_directory
    )


@pytest.mark.slow
def test_read_only_work_directory_can_be_read(workspace, program):
    run_study(workspace.write_study())
    mount = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'
    before = [
        program("unshare"),
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        mount,
        workspace.work_directory,
    ]
    assert subprocess.run(
        [*before, "touch", workspace.work_directory / "file"], capture_output=True
    ).returncode
    assert "study: complete" in workspace.run_command("status", wrapper=before).stdout
    assert (
        "baseline"
        in workspace.run_command("report", "study", "--out", "out", wrapper=before).stdout
    )
    clip = next((workspace.work_directory / "_cache").resolve().glob("*/*/*.wav"))
    faces = [path for path in clip.parent.glob(f"{clip.stem}.*") if path != clip]
    assert ".wav" in workspace.run_command("separate", "study", clip, *faces, wrapper=before).stdout
    assert "Read-only file system" in workspace.run(status=2, wrapper=before).stderr
