"""Kills a running study at random moments, and checks that it loses and repeats nothing.

Each kill hits the driver, a worker, or any of the run's processes. The same command is then run
again if necessary. The results must equal those of an uninterrupted run.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil

from avsweep.orchestrator.storage.work_directory import WorkDirectory
from avsweep.orchestrator.tracking.client import MlflowConnection

STUDY = """
name: soak
recipe: gaanet
preset: tiny
data: {path: synthetic}
model: {dropout: 0.1}
train: {epochs: 4, steps_per_epoch: 50}
evaluate: {metrics: [si_snri, sdri]}
search:
  trials: 12
  early_stopping: {grace_epochs: 1, reduction: 2}
  space: {train.lr: {low: 1e-4, high: 0.1, log: true}}
ablations: {parts: {grid: {model.gga: [false, true], model.amf: [false, true]}}}
seeds: 3
resources: {parallel: 1, cpus_per_worker: 1, checkpoint_minutes: 0.003}
"""
BLOWS = ["driver"] * 4 + ["everything", "worker", "worker", "any process", "Ctrl-C", "SIGTERM"]
TIMEOUT_SECONDS = 900


class StudyUnderTest:
    def __init__(self, study: Path, work_directory: Path) -> None:
        self.study, self.work_directory, self.mark = study, work_directory, uuid.uuid4().hex
        self.log = work_directory.with_suffix(".log")
        self.driver: subprocess.Popen[bytes] | None = None
        self.finished: dict[Path, int] = {}
        self.sweeper_killed = False

    def start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "avsweep.orchestrator", "run", self.study]
        self.sweeper_killed = False
        with self.log.open("ab") as log:
            self.driver = subprocess.Popen(
                [*command, "--dir", self.work_directory],
                env=os.environ | {"AVSWEEP_SOAK": self.mark, "SPT_NOENV": "1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self.driver

    def list_processes(self) -> list[psutil.Process]:
        processes = psutil.process_iter(["environ", "cmdline"])
        return [p for p in processes if (p.info["environ"] or {}).get("AVSWEEP_SOAK") == self.mark]

    def wait_for_an_epoch(self, driver: subprocess.Popen[bytes]) -> None:
        deadline, before = time.monotonic() + TIMEOUT_SECONDS, self.log.read_text().count("epoch")
        while driver.poll() is None and self.log.read_text().count("epoch") == before:
            assert_condition(time.monotonic() < deadline, "the run hangs", self.log)
            time.sleep(0.05)

    def check_cleanup(self) -> None:
        """Once the driver has ended."""
        # With both the driver and its reaper killed, Ray's agents take a minute to exit.
        seconds = 90 if self.sweeper_killed else 20
        left = [get_title(p)[:80] for p in psutil.wait_procs(self.list_processes(), seconds)[1]]
        assert_condition(not left, f"processes are left: {left}", self.log)
        now = {
            path: path.stat().st_mtime_ns
            for path in self.work_directory.glob("_store/*/*/done.json")
        }
        assert_condition(
            self.finished.items() <= now.items(), "a stage was lost or repeated", self.log
        )
        self.finished = now

    def read_outcome(self) -> tuple[list[pd.DataFrame], list[tuple[str, str]]]:
        report = self.work_directory / "soak" / "report"
        client = MlflowConnection(WorkDirectory(self.work_directory), None).open()
        runs = sorted((run.info.run_name, run.info.status) for run in client.search_runs(["1"]))
        return [pd.read_csv(report / name) for name in ("trials.csv", "tables/parts.csv")], runs


def get_title(process: psutil.Process) -> str:
    return " ".join(process.info["cmdline"] or [])


def assert_condition(condition: object, message: str, log: Path) -> None:
    if not condition:
        sys.exit(f"{log.read_text()[-3000:]}\nFAILED: {message}")


def kill_target(
    subject: StudyUnderTest, driver: subprocess.Popen[bytes], target: str, rng: random.Random
) -> bool:
    """Kill a process of the kind `target`, and return whether there was one."""
    processes = subject.list_processes()
    workers = [p for p in processes if "RayTrainWorker" in get_title(p)[:30]]
    target_processes = {
        "driver": [p for p in processes if p.pid == driver.pid],
        "worker": workers,
        "any process": rng.sample(processes, min(1, len(processes))),
    }.get(target, processes)
    how = {"Ctrl-C": signal.SIGINT, "SIGTERM": signal.SIGTERM}.get(target, signal.SIGKILL)
    if how != signal.SIGKILL:
        os.killpg(driver.pid, how)
        return True
    if target == "any process" and target_processes:
        print(f"hit: {get_title(target_processes[0])[:100]}", file=sys.stderr)
        subject.sweeper_killed |= "sweeper.py" in get_title(target_processes[0])
    for target_process in target_processes:
        with suppress(psutil.NoSuchProcess):
            target_process.kill()
    return bool(target_processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--short", action="store_true", help="shorter epochs, one seed, two arms")
    options = parser.parse_args()
    text = STUDY
    if options.short:
        text = text.replace("seeds: 3", "seeds: 1").replace(", model.amf: [false, true]", "")
        text = text.replace("steps_per_epoch: 50", "steps_per_epoch: 20")
    rng, kill_counts, studies = random.Random(options.seed), Counter(), 0
    with tempfile.TemporaryDirectory() as name:
        (study := Path(name, "soak.yaml")).write_text(text)
        reference_run = StudyUnderTest(study, Path(name, "calm"))
        assert_condition(
            reference_run.start().wait() == 0, "the undisturbed run failed", reference_run.log
        )
        expected_tables, expected_runs = reference_run.read_outcome()

        while kill_counts.total() < options.kills:
            subject = StudyUnderTest(study, Path(name, f"disturbed-{(studies := studies + 1)}"))
            driver = subject.start()
            while kill_counts.total() < options.kills and driver.poll() != 0:
                # Most kills hit a training. The others hit the start or a recovery.
                if rng.random() < 0.75:
                    subject.wait_for_an_epoch(driver)
                    time.sleep(rng.uniform(0, 2))
                else:
                    time.sleep(rng.uniform(0, 15))
                if driver.poll() is None and kill_target(
                    subject, driver, target := rng.choice(BLOWS), rng
                ):
                    kill_counts[target] += 1
                    print(f"{kill_counts.total()}: {target}", file=sys.stderr, flush=True)
                    if target not in ("worker", "any process"):
                        driver.wait(TIMEOUT_SECONDS)
                if driver.poll() not in (None, 0):
                    subject.check_cleanup()
                    driver = subject.start()
            if driver.wait(TIMEOUT_SECONDS):
                subject.check_cleanup()
                assert_condition(subject.start().wait() == 0, "the last run failed", subject.log)
            subject.check_cleanup()
            tables, runs = subject.read_outcome()
            for table, expected in zip(tables, expected_tables, strict=True):
                pd.testing.assert_frame_equal(table, expected, rtol=0, atol=1e-5)
            assert_condition(runs == expected_runs, "the MLflow runs differ", subject.log)
    print(
        f"{kill_counts.total()} kills over {studies} studies, and nothing was lost: "
        f"{dict(kill_counts)}"
    )


if __name__ == "__main__":
    main()
