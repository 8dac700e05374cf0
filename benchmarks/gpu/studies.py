"""Runs a study through the command line, and reads its results."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from avsweep.search_spaces.dotted_keys import nest_config

COMMAND_TIMEOUT_SECONDS = 480
_SHUTDOWN_TIMEOUT_SECONDS = 30


class CheckError(Exception):
    """A command failed, or its result is not the expected one."""


def assert_condition(condition: object, message: str) -> None:
    if not condition:
        raise CheckError(message)


@contextmanager
def start_command(arguments: list[object], log_path: Path, **options: Any) -> Iterator[Any]:
    """Start `python -m ARGUMENTS`, append its output to `log_path`, and end it on exit."""
    command = [sys.executable, "-u", "-m", *map(str, arguments)]
    with log_path.open("a") as log:
        print("$", *command[3:], file=log, flush=True)
        process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(_SHUTDOWN_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()


def run_command(arguments: list[object], log_path: Path, **options: Any) -> str:
    """Run a command as `start_command` does, require exit status 0, and return its output."""
    offset = log_path.stat().st_size if log_path.exists() else 0
    with start_command(arguments, log_path, **options) as process:
        status = process.wait(COMMAND_TIMEOUT_SECONDS)
    output = log_path.read_bytes()[offset:].decode()
    assert_condition(status == 0, f"exit status {status}: {output.strip().splitlines()[-1]}")
    return output


class Study:
    """A study file in `directory`, with its own work directory. `settings` has dotted keys."""

    def __init__(self, directory: Path, log_path: Path, settings: dict[str, Any]) -> None:
        directory.mkdir(parents=True)
        self.log_path, self.work_directory = log_path, directory / "work"
        self.report_directory = self.work_directory / "study" / "report"
        (directory / "study.yaml").write_text(json.dumps(nest_config(settings)))
        self.run_arguments = self.get_arguments("run", directory / "study.yaml")

    def get_arguments(self, *arguments: object) -> list[object]:
        return ["avsweep.orchestrator", *arguments, "--dir", self.work_directory]

    def run(self) -> str:
        return run_command(self.run_arguments, self.log_path)

    def count_in_log(self, text: str) -> int:
        return self.log_path.read_text().count(text)

    def wait_for_log(self, process: Any, text: str, count: int = 1) -> None:
        """Wait until the log contains `text` `count` times, while `process` runs."""
        deadline = time.monotonic() + COMMAND_TIMEOUT_SECONDS
        while self.count_in_log(text) < count:
            assert_condition(process.poll() is None, f"the run ended before it printed {text!r}")
            assert_condition(time.monotonic() < deadline, f"timeout while waiting for {text!r}")
            time.sleep(0.05)

    def read_table(self, name: str) -> pd.DataFrame:
        return pd.read_csv(self.report_directory / "tables" / f"{name}.csv")

    def read_trainings(self) -> list[tuple[dict[str, Any], list[dict[str, float]]]]:
        """Return the `stage.json` and the history of each training."""
        paths = sorted(self.work_directory.glob("_store/*/*/history.json"))
        return [
            (json.loads(path.with_name("stage.json").read_text()), json.loads(path.read_text()))
            for path in paths
        ]
