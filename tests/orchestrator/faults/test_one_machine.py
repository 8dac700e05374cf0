"""Faults injected into a study on a private Ray instance."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
from mlflow import MlflowClient

pytestmark = pytest.mark.slow


def find_ray_processes(workspace, title):
    """Wait for a process with `title`. Tune's actor has none while it is being replaced."""
    deadline = time.monotonic() + 30
    while True:
        processes = workspace.list_processes()
        if matches := [p for p in processes if read_title(p).startswith(f"ray::{title}")]:
            return matches
        assert time.monotonic() < deadline, f"no process has the title ray::{title}"
        time.sleep(0.05)


def read_title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


def read_saved_steps(workspace):
    """Return the step within an unfinished epoch of each training's checkpoint."""
    checkpoints = workspace.work_directory.glob("_store/train/*/checkpoint.pt")
    return [torch.load(path)["under_way"][0] for path in checkpoints]


def test_killed_workers_are_replaced(study, assert_matches_reference_run):
    with study.start_run() as run:
        for moment, title in [
            ("trial 0: epoch 1", "RayTrainWorker"),
            ("trial 4: lr", "ResourceTrainable"),  # Tune's wrapper of `ProxyTrainable`
            ("baseline seed=1: epoch 1", "TrainController"),
        ]:
            run.read_until(moment)
            find_ray_processes(study, "StageScheduler")  # `wait_until_free` relies on this title
            for process in find_ray_processes(study, title):
                process.kill()
        run.wait_for_exit()
    assert run.log.count("resuming from its last checkpoint") >= 1
    assert_matches_reference_run(study)


def test_killed_driver_resumes_checkpoint_search_and_ablation(study, assert_matches_reference_run):
    with study.start_run() as run:
        (study.root / "tear").write_text(str(run.process.pid))  # during a checkpoint's write
        run.wait_for_exit(-signal.SIGKILL)
    (torn,) = study.work_directory.glob("_store/train/*/.checkpoint.pt.*")
    assert torn.stat().st_size == 100
    assert not study.find_orphaned_processes(30)

    stored, scratch, logs = {}, [], []
    for moment in ("trial 3: epoch 1", "taps=3 seed=0: epoch 1"):
        with study.start_run() as run:
            run.read_until(moment)
            (raylet,) = (p for p in study.list_processes() if p.name() == "raylet")
            scratch.append(Path(re.search(r"--temp_dir=(\S+)", " ".join(raylet.cmdline()))[1]))
            assert find_ray_processes(study, "RuntimeEnvAgent")  # which Ray itself would leave
            run.process.kill()
            run.wait_for_exit(-signal.SIGKILL)
        assert not study.find_orphaned_processes(30)
        assert "study: interrupted" in study.run_command("status").stdout
        assert stored.items() <= study.read_finish_times().items()
        stored = study.read_finish_times()
        logs.append(run.log)
    assert re.findall(r"trial 0: epoch (\d)", logs[0]) == ["2", "3"]
    assert "trial 2: epoch 1" not in logs[1]
    paused = re.findall(r"(trial \d): paused", logs[0])
    assert any(re.search(f"{trial}: (continues|pruned)", logs[1]) for trial in paused)
    assert "trial" not in study.run().stderr.replace("0 trials to run", "")
    assert stored.items() <= study.read_finish_times().items()
    assert not any(directory.exists() for directory in scratch)
    assert_matches_reference_run(study)
    os.utime(torn, (0, 0))
    assert "unfinished writes" in study.run_command("clean").stdout and not torn.exists()


def test_ctrl_c_and_sigterm_save_within_the_epoch(study, assert_matches_reference_run):
    for stop, moment in [(signal.SIGINT, "trial 1: lr"), (signal.SIGTERM, "seed=1: epoch 1")]:
        with study.start_run() as run:
            if stop == signal.SIGTERM:  # Ray takes up to a second to notice; the training must last
                run.read_until("seed=0: epoch 1")
                (study.root / "crawl").touch()
            run.read_until(moment)
            os.killpg(run.process.pid, stop)  # as a terminal and Slurm do: to every process
            run.wait_for_exit(130)
        assert not study.find_orphaned_processes()
        assert "RUNNING" not in {run.info.status for run in study.list_runs()}
    unfinished = [
        torch.load(path)["under_way"][0]
        for path in study.work_directory.glob("_store/train/*/checkpoint.pt")
        if json.loads(path.with_name("stage.json").read_text())["seed"] < 2
        and not path.with_name("done.json").exists()
    ]
    assert len(unfinished) == 1 and unfinished[0] > 0
    (study.root / "crawl").unlink()
    study.run()
    assert_matches_reference_run(study)


def test_full_disk_halts_the_run(study, assert_matches_reference_run, synthetic_cache):
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=64m", "none", study.work_directory], check=True
    )
    try:
        (study.work_directory / "_cache").symlink_to(synthetic_cache)
        with study.start_run() as run:
            run.read_until("trial 2: lr")
            with (
                pytest.raises(OSError, match="No space"),
                (study.work_directory / "ballast").open("wb") as f,
            ):
                while True:
                    f.write(bytes(2**20))
            run.wait_for_exit(1)
        assert "No space left on device" in run.log and not study.find_orphaned_processes()
        assert "No space left on device" in study.run(status=2).stderr
        (study.work_directory / "ballast").unlink()
        study.run()
        assert_matches_reference_run(study)
    finally:
        subprocess.run(["umount", "--lazy", study.work_directory], check=True)


def test_s3_outage_is_retried_until_timeout(study, s3, assert_matches_reference_run):
    with study.start_run(s3.storage, "resources.wait_minutes=0.3") as run:
        run.read_until("trial 1: lr")
        s3.drop_connections()
        run.read_until("Waiting for the storage")
        s3.start_forwarding()
        run.read_until("baseline seed=1: epoch 1")
        s3.drop_connections()
        run.wait_for_exit(1)
    assert (
        "cannot access s3://" in run.log
        and "failed" not in run.log
        and not study.find_orphaned_processes()
    )
    s3.start_forwarding()
    # All that the study decided and computed is in the bucket.
    shutil.rmtree(study.work_directory / "_mlflow")
    shutil.rmtree(study.work_directory / "study")
    assert "0 trials to run, 6 reused" in study.run(s3.storage).stderr
    assert_matches_reference_run(study)
    assert not (study.work_directory / "_store").exists()
    assert all(run.info.artifact_uri.startswith("s3://") for run in study.list_runs())


def test_mlflow_is_backfilled_after_outage(study, mlflow_server, assert_matches_reference_run):
    tracking = "tracking=" + mlflow_server.address.replace("//", "//me:h1dden-w0rd@")
    client = MlflowClient(mlflow_server.address)
    mlflow_server.drop_connections()
    with study.start_run(tracking, "pause=0.05") as run:
        run.read_until("MLflow is unavailable")
        run.read_until("trial 1: lr")
        mlflow_server.start_forwarding()
        while not client.search_runs(["1"], "params.seed = '1000'"):
            assert run.process.poll() is None
        mlflow_server.drop_connections()
        run.wait_for_exit(1)
    assert "Run the same command to log them" in run.log
    table = study.read_csv("tables/taps.csv")

    mlflow_server.start_forwarding()
    log = study.run(tracking).stderr
    assert "nothing is left" in log and study.read_csv("tables/taps.csv").equals(table)
    runs = client.search_runs(["1"])
    assert_matches_reference_run(study, runs=runs)
    (first,) = (run.info.run_id for run in runs if run.info.run_name == "trial 0")
    assert [point.step for point in client.get_metric_history(first, "val_loss")] == [1, 2, 3]
    written = [
        path.read_bytes() for path in (study.work_directory / "study").rglob("*") if path.is_file()
    ]
    assert not any(b"h1dden" in text for text in [*written, f"{run.log}{log}{runs}".encode()])


def test_long_epoch_is_checkpointed_and_retries_are_limited(study):
    alone = "search=null", "ablations=null", "seeds=1", "train.steps_per_epoch=100000"
    saved = set()
    with study.start_run(*alone, "resources.checkpoint_minutes=0.01", "resources.retries=0") as run:
        # On a slow machine the first step alone outlasts the interval, so one save proves little.
        while len(saved) < 2:
            assert run.process.poll() is None
            saved.update(read_saved_steps(study))
            time.sleep(0.1)
        find_ray_processes(study, "RayTrainWorker")[0].kill()
        run.wait_for_exit(1)
    assert "failed: a worker or its node died" in run.log
    (steps,) = read_saved_steps(study)
    assert steps >= max(saved) > 1


def test_search_respects_disk_and_time_limits(study):
    quick = "pause=0", "ablations=null", "seeds=1", "search.trials=10"
    quick += ("keep={checkpoints: 2, weights: 3}", "search.early_stopping=false")
    log = study.run(*quick, "search.hours=1e-9").stderr
    assert "search.hours elapsed after 1 trials" in log and len(study.read_csv("trials.csv")) == 1
    plan = study.run_command("plan", study.file, *quick, "search.hours=1e-9").stdout
    assert "0 trials to run, 1 reused" in plan
    study.run(*quick)
    assert list(study.read_csv("trials.csv").state) == ["complete"] * 10

    def count_files(name):
        return len(list(study.work_directory.glob(f"_store/train/*/{name}")))

    # The tables had two baselines, since the winner changed.
    assert (count_files("done.json"), count_files("checkpoint.pt"), count_files("best.pt")) == (
        12,
        2 + 2,
        3 + 2,
    )
    study.run_command("clean", "--superseded")
    assert (count_files("checkpoint.pt"), count_files("best.pt")) == (0, 3 + 1)
    # Scoring again, as after an edit to a metric, brings back the weights that it needs.
    expected = study.read_csv("trials.csv")
    shutil.rmtree(study.work_directory / "_store" / "evaluate")
    study.run(*quick)
    assert study.read_csv("trials.csv").equals(expected) and count_files("best.pt") == 3 + 1
