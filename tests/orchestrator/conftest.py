import functools
import json
import os
import shutil
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import psutil
import pytest
from local_stages import compute_listed_stages, create_runner

from avsweep.orchestrator import run
from avsweep.orchestrator.planning.study_plan import StudyPlan
from avsweep.orchestrator.stages.builder import StageBuilder
from avsweep.orchestrator.stages.study_loader import open_study
from avsweep.orchestrator.storage.work_directory import WorkDirectory
from avsweep.orchestrator.tracking.client import MlflowConnection

AVSWEEP = Path(sys.executable).with_name("avsweep")
TINY = "preset: tiny\ndata: {path: synthetic}\nevaluate: {metrics: [si_snri]}\n"

# A user-defined separator that fails on request.
USER_RECIPE = """
import math, os, signal
from pathlib import Path
from torch import nn
from avsweep.trainables.extraction import ExtractionSettings, ExtractionTask
from avsweep.trainables.recipe import Recipe, Training

HERE = Path(__file__).parent


class Settings(ExtractionSettings):
    fault: str = "none"


class Network(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.steps = fault, 0
        self.filter = nn.Conv1d(1, 1, 9, padding=4)
        self.unused = nn.Linear(2, 2)

    def forward(self, mixture, lips):
        estimate = self.filter(mixture[:, None])[:, 0] + 0.01 * lips.mean()
        self.steps += self.training
        cause = HERE / self.fault
        if self.steps == 4 and cause.exists():  # in the second epoch, after a pass to size memory
            if self.fault == "raises":
                raise ValueError("the cause")
            cause.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return estimate * math.nan if self.training and self.fault == "diverges" else estimate


class Task(ExtractionTask):
    @staticmethod
    def network(settings, lip_features):
        return Network(settings.fault)


class Own(Recipe):
    settings_class = Settings
    presets = {"tiny": {
        "data": {"segment_seconds": 0.4, "validation_mixtures": 2, "test_mixtures": 4},
        "train": {"epochs": 2, "steps_per_epoch": 2, "batch_size": 2},
    }}

    def trainings(self, settings):
        return [Training("train", Task, settings)]
"""


class RunningCommand:
    """A running command whose log a test follows."""

    def __init__(self, process):
        self.process, self.log = process, ""

    def read_until(self, text):
        for line in self.process.stderr:
            self.log += line
            if text in line:
                return
        pytest.fail(f"the run ended without logging {text!r}:\n{self.log}")

    def wait_for_exit(self, status=0):
        if status >= 0:  # after a kill, orphans may hold the pipe for a moment
            self.log += self.process.stderr.read()
        assert self.process.wait() == status, self.log
        assert "Traceback" not in self.log, self.log


class StudyWorkspace:
    """A directory with a study file and a work directory, as a user has it."""

    def __init__(self, root, cache, database_template):
        self.database_template, self.bin_directory = database_template, AVSWEEP.parent
        self.root, self.file = root, root / "study.yaml"
        self.work_directory = root / "work 文件夹 100%"
        self.work_directory.mkdir()
        (self.work_directory / "_cache").symlink_to(cache)
        self.tag = uuid.uuid4().hex  # inherited by every process that a command starts

    def write_study(self, text="", recipe="gaanet"):
        if recipe == "own":  # in a package with the same name as one of avsweep's
            (self.root / "models").mkdir(exist_ok=True)
            (self.root / "models" / "own.py").write_text(USER_RECIPE)
            recipe = "models.own:Own"
        self.file.write_text(f"recipe: {recipe}\n{TINY}{text}", "utf-8")
        return self

    def build_plan(self, *overrides):
        return StudyPlan(
            StageBuilder(
                open_study(str(self.file), overrides), WorkDirectory(self.work_directory), None
            )
        )

    def compute_stages(self, *overrides):
        """Run a study's stages in this process, without a search, Ray or MLflow."""
        plan = self.build_plan(*overrides)
        compute_listed_stages(plan, create_runner(plan))
        return plan

    def run_in_process(self, *overrides):
        """Compute a study's stages as `compute_stages` does, then track and report it."""
        self.compute_stages(*overrides)
        self._copy_database(overrides)
        return run(self.file, *overrides, dir=self.work_directory)

    def _copy_database(self, overrides):
        """Give the first run an empty MLflow database, whose schema takes seconds to create."""
        directory = self.work_directory / "_mlflow"
        is_local = not any(str(override).startswith("tracking=") for override in overrides)
        if self.database_template and is_local and not directory.exists():
            directory.mkdir()
            shutil.copy(self.database_template(), directory)
        self.database_template = None

    def write_modules(self, **sources):
        """Write each of `sources` to a module with a unique name, and return the names."""
        names = [f"{name}_{self.tag}" for name in sources]
        for name, source in zip(names, sources.values(), strict=True):
            (self.root / f"{name}.py").write_text(source)
        return names

    def start_command(self, *arguments, wrapper=(), environment=None):
        # Without SPT_NOENV, Ray's agents overwrite the tag with their process titles.
        tagged = {"AVSWEEP_TEST_MARK": self.tag, "SPT_NOENV": "1"}
        return subprocess.Popen(
            [*wrapper, AVSWEEP, *arguments, "--dir", self.work_directory],
            cwd=self.root,
            env={**(environment or os.environ), **tagged},
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )

    def run_command(self, *arguments, status=0, has_traceback=False, **options):
        process = self.start_command(*arguments, **options)
        try:
            out, err = process.communicate(timeout=600)
        finally:
            process.kill()
        assert process.returncode == status, err
        assert ("Traceback" in err) == has_traceback, err
        return subprocess.CompletedProcess(arguments, status, out, err)

    def run(self, *overrides, **options):
        self._copy_database(overrides)
        return self.run_command("run", self.file, *overrides, **options)

    @contextmanager
    def start_run(self, *overrides, **options):
        self._copy_database(overrides)
        process = self.start_command("run", self.file, *overrides, **options)
        (timeout_timer := threading.Timer(600, process.kill)).start()
        try:
            yield RunningCommand(process)
        finally:
            timeout_timer.cancel()
            process.kill()

    def read_status(self):
        return json.loads((self.work_directory / "study" / "status.json").read_bytes())

    def list_processes(self):
        processes = psutil.process_iter(["environ"])
        return [
            p for p in processes if (p.info["environ"] or {}).get("AVSWEEP_TEST_MARK") == self.tag
        ]

    def find_orphaned_processes(self, seconds=5):
        """Return the tagged processes that are still alive after `seconds`."""
        return psutil.wait_procs(self.list_processes(), timeout=seconds)[1]

    def read_finish_times(self, kind="train"):
        """Return the mtime of each completion marker of `kind`, by stage id."""
        markers = self.work_directory.glob(f"_store/{kind}/*/done.json")
        return {marker.parent.name: marker.stat().st_mtime_ns for marker in markers}

    def read_csv(self, name, study="study"):
        return pd.read_csv(self.work_directory / study / "report" / name)

    def open_mlflow(self):
        return MlflowConnection(WorkDirectory(self.work_directory), None).open()

    def list_runs(self, study="study"):
        client = self.open_mlflow()
        return client.search_runs([client.get_experiment_by_name(study).experiment_id])


@pytest.fixture(scope="session")
def create_workspace(tmp_path_factory, synthetic_cache):
    @functools.cache
    def get_database_template():
        connection = MlflowConnection(WorkDirectory(tmp_path_factory.mktemp("db")), None)
        connection.open().search_experiments()
        return connection.database

    return lambda: StudyWorkspace(
        tmp_path_factory.mktemp("lab"), synthetic_cache, get_database_template
    )


@pytest.fixture
def workspace(create_workspace):
    return create_workspace()
