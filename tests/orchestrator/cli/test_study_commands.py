"""The commands that start no Ray."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import boto3
import pytest
import requests
from moto.server import ThreadedMotoServer

from avsweep.search_spaces.loader import BUILT_IN_DIRECTORY

ARM = "=<b>50% | 消融_[red]"
STUDY = f"ablations: {{t: {{arms: {{'{ARM}': {{model.n2: 1}}}}}}}}\nseeds: 2\n"


@pytest.fixture(scope="module")
def finished(create_workspace):
    workspace = create_workspace().write_study(STUDY)
    assert workspace.run_in_process().complete
    return workspace


def read_table(directory):
    return (directory / "tables" / "t.csv").read_bytes()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def wait_for_server(process, port):
    address = f"http://127.0.0.1:{port}"
    try:
        for _ in range(300):
            assert process.poll() is None, process.communicate()
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        assert requests.get(f"{address}/health", timeout=60).ok
        yield address
    finally:
        process.terminate()
        process.wait(60)


def test_light_commands_import_no_heavy_package():
    code = (
        "import sys, avsweep.orchestrator.cli, avsweep.orchestrator.console.status;"
        "print({'torch', 'ray', 'mlflow', 'pandas', 'numpy'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_init_writes_valid_study_without_overwriting(workspace):
    init = [sys.executable, "-c", "from avsweep.orchestrator.cli import main; main()", "init"]
    assert [subprocess.run(init, cwd=workspace.root).returncode for _ in range(2)] == [0, 2]
    assert "0 of 4 trainings used" in workspace.run_command("plan", "study.yaml").stdout


def test_demo_plans(workspace):
    workspace.file = BUILT_IN_DIRECTORY / "demo.yaml"
    assert workspace.build_plan().search.remaining_count > 1


def test_plan_lists_ten_trainings_for_the_tiny_study(workspace, shared):
    stages = json.loads(
        workspace.run_command("plan", shared / "studies/tiny.yaml", "--json").stdout
    )["stages"]
    assert [stage["done"] for stage in stages if stage["kind"] == "train"] == [False] * 10
    assert len({stage["id"] for stage in stages}) == len(stages)
    assert [path.name for path in workspace.work_directory.iterdir()] == ["_cache"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seeds", "KEY=VALUE"),
        ("data.path=nowhere", "nowhere is missing"),
        ("resources.workers=1000", "cannot run on this machine"),
    ],
)
def test_invalid_input_gives_one_message_and_trains_nothing(workspace, override, message):
    result = workspace.write_study().run(override, status=2)
    assert result.stderr.startswith("avsweep: ") and message in result.stderr
    assert not result.stdout and not workspace.read_finish_times()


@pytest.mark.slow
def test_deleted_experiment_and_a_lost_database_are_rebuilt(workspace):
    first = workspace.write_study(STUDY).run_in_process()
    expected, client = read_table(first.report), workspace.open_mlflow()
    client.delete_experiment(client.get_experiment_by_name("study").experiment_id)
    (first.report / "tables" / "t.csv").unlink()
    assert read_table(workspace.run_in_process().report) == expected
    (first.report / "tables" / "t.csv").unlink()
    client.delete_run(next(r for r in workspace.list_runs() if "seed" in r.data.params).info.run_id)
    assert read_table(workspace.run_in_process().report) == expected
    assert len(workspace.list_runs()) == 5

    shutil.rmtree(workspace.work_directory / "_mlflow")
    shutil.rmtree(first.report)
    workspace.run()
    assert read_table(first.report) == expected


@pytest.mark.slow
def test_new_report_replaces_only_its_own_files(workspace):
    report = workspace.write_study(STUDY).run_in_process().report
    drawn = (report / "report.html").stat().st_mtime_ns
    workspace.run_in_process()
    assert (report / "report.html").stat().st_mtime_ns == drawn
    (report / "report.md").unlink()
    workspace.run_in_process()
    assert (report / "report.md").exists()

    (report / "tables" / "mine.tex").write_text("keep")
    workspace.run_in_process("ablations=null", "seeds=1")
    stems = {path.stem for path in (report / "tables").iterdir()}
    assert stems == {"baseline", "baseline-seeds", "mine"}
    groups = sorted(run.data.tags["group"] for run in workspace.list_runs())
    assert groups == ["baseline", "study", "superseded", "superseded", "superseded"]


def test_report_needs_only_mlflow(finished, workspace):
    shutil.copytree(finished.work_directory / "_mlflow", workspace.work_directory / "_mlflow")
    assert ARM in workspace.run_command("report", "study", "--out", "out").stdout
    from_store, from_mlflow = finished.work_directory / "study/report", workspace.root / "out"
    for name in ("tables/t.csv", "report.md", "report.html"):
        assert (from_mlflow / name).read_bytes() == (from_store / name).read_bytes()
    assert all(workspace.root.name in run.info.artifact_uri for run in workspace.list_runs())
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert "baseline" in workspace.run_command("report", "study", environment=ascii_only).stdout
    assert "did you mean 'study'" in workspace.run_command("report", "stuyd", status=2).stderr


@pytest.mark.slow
def test_report_is_written_to_s3(finished, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        s3 = boto3.client("s3")
        s3.create_bucket(Bucket="papers")
        finished.run_command("report", "study", "--out", "s3://papers/one/")
        stored = s3.get_object(Bucket="papers", Key="one/tables/t.csv")["Body"].read()
        assert stored == read_table(finished.work_directory / "study" / "report")
        assert s3.head_object(Bucket="papers", Key="one/report.html")["ContentType"] == "text/html"
        rejected = finished.run_command("report", "study", "--out", "s3://absent", status=2)
        assert "NoSuchBucket" in rejected.stderr
    finally:
        server.stop()


@pytest.mark.slow
def test_ui_serves_the_runs_on_loopback(finished):
    port = find_free_port()
    with wait_for_server(finished.start_command("ui", "--port", str(port)), port) as address:
        runs = requests.post(
            f"{address}/api/2.0/mlflow/runs/search",
            json={"experiment_ids": ["1"], "filter": "params.`model.n2` = '1'"},
        ).json()["runs"]
        assert sorted(run["info"]["run_name"] for run in runs) == [f"{ARM} seed={n}" for n in "01"]
        listening = [
            c for p in finished.list_processes() for c in p.net_connections() if not c.raddr
        ]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}


@pytest.mark.slow
def test_report_is_built_from_tracking_server(finished, create_workspace, monkeypatch):
    port, first, second = (
        find_free_port(),
        create_workspace().write_study(STUDY),
        create_workspace(),
    )
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("MLFLOW_MODEL_CATALOG_URI", "")
    options = f"--backend-store-uri sqlite:///server.db --host 127.0.0.1 --port {port} --workers 1"
    server = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", *options.split()],
        cwd=first.root,
        stdout=subprocess.DEVNULL,
    )
    with wait_for_server(server, port) as address:
        first.run_in_process(f"tracking={address}")
        second.run_command("report", "study", "--tracking", address)
        assert "models:/m/1" in first.run_command("export", "study", "--register=m").stdout
        script = (
            "import mlflow; print(mlflow.pyfunc.load_model('models:/m/1').get_raw_model().settings)"
        )
        environment = os.environ | {"MLFLOW_TRACKING_URI": address}
        loaded = subprocess.check_output(
            [sys.executable, "-c", script], env=environment, cwd=second.root
        )
        assert b"GAANetSettings" in loaded
    assert not (first.work_directory / "_mlflow").exists()
    assert read_table(second.work_directory / "study" / "report") == read_table(
        finished.work_directory / "study" / "report"
    )
    assert (
        "cannot use the MLflow tracking URI"
        in second.run_command("report", "study", "--tracking", address, status=2).stderr
    )


def test_command_that_loads_torch_prints_nothing_as_it_exits(finished):
    assert finished.run_command("plan", finished.file).stderr == ""


def test_piped_plan_has_whole_sentences_and_the_label(workspace):
    name = "a long name " * 8 + "end"
    output = workspace.write_study(f"name: {name}\nlabel: Mine\n").run_command("plan", "study.yaml")
    assert output.stdout.startswith(f"{name}: gaanet (tiny) on synthetic data; clips: 160 train")
    assert " Mine " in output.stdout
