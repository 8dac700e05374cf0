"""What a user sees of a study while it runs: in the MLflow UI, in its logs and in a notebook."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pytest
import requests
from nbclient import NotebookClient
from playwright.sync_api import sync_playwright
from requests.adapters import HTTPAdapter, Retry

from avsweep.orchestrator.storage.log_files import HEAD_CHARACTERS, TAIL_CHARACTERS

pytestmark = pytest.mark.slow

MODEL = """
import logging, os, pdb, time, warnings
from torch import nn
from avsweep.trainables import log_scalar
from avsweep.trainables.separator import SeparatorRecipe, Settings

class Options(Settings):
    is_endless: bool = False

class Network(nn.Conv1d):
    def __init__(self, settings, lip_features):
        super().__init__(1, 1, 9, padding=4)
        self.is_endless = settings.is_endless

    def forward(self, mixture, lips):
        if self.training:
            log_scalar("bias", self.bias)
            warnings.warn(f"the bias is {self.bias.item()}")
            pdb.set_trace()
            logging.info("the key is %s", os.environ.get("SERVICE_API_KEY"))
            if self.is_endless:
                os.write(1, b"native " * 50_000 + b"\\n")
                time.sleep(0.3)
        return super().forward(mixture[:, None])[:, 0]

class Mine(SeparatorRecipe):
    settings, network = Options, Network
"""
STUDY = """
train: {log_every_steps: 2}
search:
  trials: 2
  early_stopping: false
  space:
    model.is_endless: [false, true]
    train.steps_per_epoch: {choices: [100000], when: {model.is_endless: true}}
resources: {parallel: 1}
"""
PORT = 5000  # in this module's own network namespace


def count_curve_points(study, run_id, chromium):
    """Return the points of the run's `step/loss` chart, as a browser draws it."""
    server = study.start_command("ui", f"--port={PORT}")
    try:
        experiment_url = server.stdout.readline().split()[-1].partition("/runs")[0]
        retries = HTTPAdapter(max_retries=Retry(120, backoff_factor=0.5, backoff_max=0.5))
        (session := requests.Session()).mount("http://", retries)
        session.get(experiment_url).raise_for_status()
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page(
                viewport={"width": 1600, "height": 1600}
            )  # charts are drawn when visible

            page.goto(f"{experiment_url}/runs/{run_id}/model-metrics")
            legend, line = page.get_by_text("(step/loss)"), page.locator("path.js-line")

            chart = page.locator("div", has=legend).filter(has=line).last
            return len(
                re.findall("[ML]", chart.locator(line).first.get_attribute("d", timeout=120_000))
            )
    finally:
        server.terminate()
        server.wait()


def test_endless_trial_is_watched_and_stopped(study, program, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "k3y-0f-a-service")
    (module,) = study.write_modules(model=MODEL)
    study.write_study(STUDY, f"{module}:Mine")
    with ThreadPoolExecutor() as executor, study.start_run("--verbose") as run:
        run.read_until("is_endless=on")
        trial = re.search(r"(trial \d): is_endless=on", run.log)[1]
        option = f"--trial={trial[-1]}"
        run.read_until(f"{trial}: native native")
        run_exit = executor.submit(run.wait_for_exit)  # keeps reading its output
        follower = study.start_command("logs", "study", option, "--follow")
        follower_output = executor.submit(follower.communicate, timeout=300)

        def get_run():
            return next((r for r in study.list_runs() if r.info.run_name == trial), None)

        while not ((logged := get_run()) and "step/bias" in logged.data.metrics):
            assert run.process.poll() is None
            time.sleep(0.5)
        assert count_curve_points(study, logged.info.run_id, program("chromium")) > 1
        assert "train_loss" not in get_run().data.metrics
        assert re.search(r"loss \S+, bias \S+, grad_norm", study.run_command("status").stdout)

        assert "already running" in study.run(status=2).stderr
        assert "partial" in study.run_command("report", "study").stdout.lower()
        connections = (c for process in study.list_processes() for c in process.net_connections())
        hosts = {c.laddr.ip for c in connections if c.status == "LISTEN"}
        assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1"}

        assert "no trial 7" in study.run_command("stop", "study", "--trial=7", status=2).stderr
        study.run_command("stop", "study", option)
        run_exit.result()
    followed = follower_output.result()[0]
    assert follower.returncode == 0, follower_output.result()[1]
    assert study.read_csv("trials.csv").state.tolist().count("pruned") == 1
    assert get_run().data.tags["state"] == "pruned"
    assert "already pruned" in study.run_command("stop", "study", option, status=2).stderr

    driver_log = study.run_command("logs", "study").stdout.partition("\n==> ")[0]
    assert driver_log.count("UserWarning: the bias is") == driver_log.count("is skipped") == 1
    log = study.run_command("logs", "study", option).stdout
    assert "the key is ***" in log and "characters omitted" in log and len(followed) > len(log)
    assert len(log) < HEAD_CHARACTERS + TAIL_CHARACTERS + 100 and followed.endswith(log[-1000:])
    assert "epoch 2/2" in study.run_command("logs", "study", "--arm=baseline", "--seed=0").stdout

    client, runs = study.open_mlflow(), {r.info.run_name: r.info.run_id for r in study.list_runs()}
    for name, path in [
        ("study", "logs/driver.log"),
        (trial, "logs/train.log"),
        ("baseline seed=0", "validation/estimate.wav"),
    ]:
        assert path in {f.path for f in client.list_artifacts(runs[name], path.partition("/")[0])}
    files = filter(lambda path: path.is_file(), study.work_directory.rglob("*"))
    assert "k3y" not in run.log and not any(b"k3y-0f" in path.read_bytes() for path in files)


def test_notebook_shows_progress_and_tables_and_notices_an_edit(study):
    (module,) = study.write_modules(model=MODEL)
    study.write_study(recipe=f"{module}:Mine")
    call = f"run('study.yaml', dir={str(study.work_directory)!r})"
    sources = [
        f"from avsweep.orchestrator import run\n{call}",
        f"%%writefile {module}.py\n{MODEL.replace('9, padding=4', '5, padding=2')}",
        call,
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    client, updates = NotebookClient(notebook, timeout=300, allow_errors=True), []
    process_message = client.process_message

    def record_update(message, *arguments):
        if message["msg_type"] == "update_display_data":
            updates.append(message["content"]["data"].get("text/html", ""))
        return process_message(message, *arguments)

    client.process_message = record_update
    client.execute(cwd=study.root)
    first, _, last = (cell.outputs for cell in notebook.cells)
    assert any("running for" in html for html in updates)
    assert "SI-SNRi" in first[-1].data["text/html"] and "\x1b" not in first[-1].data["text/html"]
    assert f"has changed since this study last ran: {module}" in last[-1].evalue
