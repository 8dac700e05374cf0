"""Everything that a stage reads is in its id."""

import json
import os
import subprocess
import sys
import uuid

import pytest

from avsweep.orchestrator import BadInput
from avsweep.orchestrator.cluster.code_upload import copy_code
from avsweep.orchestrator.cluster.resources import ResourceAllocation
from avsweep.orchestrator.console.plan import summarize_plan
from avsweep.orchestrator.execution.messages import StageRequest
from avsweep.orchestrator.execution.stage_runner import StageRunner
from avsweep.orchestrator.planning.upgrades import list_upgrade_notices
from avsweep.trainables.common.distributed import DistributedContext

FILE_RECIPE = """
from pathlib import Path
from typing import Literal
from torch import nn
from avsweep.trainables.separator import SeparatorRecipe, Settings

class GainSettings(Settings):
    table: {annotation} = {default}
    kind: Literal["gain.txt"] = "gain.txt"
    comment: str = "no file"

class Network(nn.Linear):
    def __init__(self, settings, lip_features):
        super().__init__(1, 1)
        self.gain = float(Path(settings.table).read_text())

    def forward(self, mixture, lips):
        return mixture * self.weight[0] * self.gain

class Gain(SeparatorRecipe):
    settings, network = GainSettings, Network
"""
TASK = """
from torch import nn
from avsweep.trainables.extraction import ExtractionTask

class Network(nn.Linear):
    def forward(self, mixture, lips):
        return mixture * self.weight[0]

class Task(ExtractionTask):
    @staticmethod
    def network(settings, lip_features):
        return Network(1, {output_count})
"""
TWO_TASK_RECIPE = """
from avsweep.trainables.extraction import ExtractionSettings
from avsweep.trainables.recipe import Recipe, Training
from avsweep.trainables.separator import SeparatorRecipe
from . import first, second

class Settings(ExtractionSettings):
    wide: bool = False

class Both(Recipe):
    settings_class, presets = Settings, SeparatorRecipe.presets

    def trainings(self, settings):
        return [Training("train", second.Task if settings.wide else first.Task, settings)]
"""


@pytest.fixture
def module_name(monkeypatch):
    """One that no other test has imported."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    return f"recipe_{uuid.uuid4().hex}"


def write_file_study(workspace, module_name, annotation="str", text="model: {table: gain.txt}"):
    default = "Path()" if annotation == "Path" else "''"
    source = FILE_RECIPE.format(annotation=annotation, default=default)
    (workspace.root / f"{module_name}.py").write_text(source)
    (workspace.root / "gain.txt").write_text("1")
    return workspace.write_study(text, f"{module_name}:Gain")


@pytest.mark.parametrize("annotation", ["str", "Path"])
def test_user_file_setting_is_identified_by_content(workspace, module_name, annotation):
    first = write_file_study(workspace, module_name, annotation).compute_stages()
    assert ("model.table", str(workspace.root / "gain.txt")) in first.builder.input_files
    (workspace.root / "gain.txt").rename(workspace.root / "moved.txt")
    assert (
        workspace.build_plan(f"model.table={workspace.root}/moved.txt").list_stages()[0].id
        == first.list_stages()[0].id
    )
    (workspace.root / "gain.txt").write_text("2")
    assert workspace.build_plan().list_stages()[0].id != first.list_stages()[0].id


def test_files_of_arms_and_searches_are_relative_to_the_study_file(workspace, module_name):
    text = """model: {table: gain.txt}
search: {space: {model.table: [gain.txt, other.txt]}}
ablations: {files: {arms: {v1.0: {model.table: other.txt}}, retune: false}}"""
    (workspace.root / "other.txt").write_text("3")
    files = write_file_study(workspace, module_name, text=text).build_plan().builder.input_files
    assert {path for _, path in files} >= {str(workspace.root / "other.txt")}
    assert all(map(os.path.isabs, (path for _, path in files if path != "synthetic")))


def test_file_that_is_replaced_after_planning_trains_nothing(workspace, module_name):
    plan = write_file_study(workspace, module_name).build_plan()
    (workspace.root / "gain.txt").write_text("2.0")
    with pytest.raises(RuntimeError, match=r"gain\.txt has changed since the study started"):
        StageRunner(plan.builder.store, plan.builder.indexes, DistributedContext()).run(
            StageRequest(plan.list_stages()[0])
        )
    assert not workspace.read_finish_times()


def test_missing_file_of_a_path_setting_is_rejected(workspace, module_name):
    write_file_study(workspace, module_name, "Path")
    with pytest.raises(BadInput, match=r"model\.table: cannot read .*absent\.txt"):
        workspace.build_plan("model.table=absent.txt")


@pytest.mark.slow
def test_upgrade_notice_is_shown_only_for_old_studies(workspace, module_name):
    def list_notices():
        return [
            line
            for line in summarize_plan(workspace.build_plan(), ResourceAllocation(1, 1, 1, 0))
            if "upgrade" in line
        ]

    plan = write_file_study(workspace, module_name).build_plan()
    assert list_notices() == []
    plan.builder.fingerprints.save()  # as a run of version 0.2.0 did
    assert "The file of model.table is now identified by its content" in list_notices()[0]
    workspace.compute_stages()
    assert "Changed by the upgrade" not in workspace.run().stderr + "".join(list_notices())


@pytest.mark.slow
def test_new_defaults_of_cfavss_are_announced(workspace):
    overrides = "preset=paper", "coarse.model.input=spectrum"
    builder = workspace.write_study(recipe="cfavss").build_plan(*overrides).builder
    builder.fingerprints.save()
    (notice,) = list_upgrade_notices(builder)
    assert "; coarse.model.output=spectrum refine.model.output=spectrum keeps" in notice


def test_ablation_over_tasks_of_two_modules_is_no_code_change(workspace, module_name):
    (package := workspace.root / module_name).mkdir()
    (package / "recipe.py").write_text(TWO_TASK_RECIPE)
    for output_count, name in enumerate(["first", "second"], start=1):
        (package / f"{name}.py").write_text(TASK.format(output_count=output_count))
    workspace.write_study("ablations: {task: {vary: {wide: [true]}}}", f"{module_name}.recipe:Both")
    workspace.compute_stages().builder.fingerprints.save()
    plan = workspace.build_plan()
    assert len(workspace.read_finish_times()) == 2 and all(
        map(plan.builder.store.is_done, plan.list_stages())
    )


def test_editing_how_scores_are_averaged_repeats_only_the_evaluations(workspace):
    workspace.write_study().compute_stages()
    copy_code(workspace.root / "edited")
    path = workspace.root / "edited/avsweep/orchestrator/execution/scoring.py"
    path.write_text(path.read_text().replace('.agg("mean")', '.agg("median")'))
    command = [sys.executable, "-m", "avsweep.orchestrator", "plan", workspace.file, "--json"]
    environment = os.environ | {"PYTHONPATH": str(workspace.root / "edited")}
    output = subprocess.check_output([*command, "--dir", workspace.work_directory], env=environment)
    done = {stage["kind"]: stage["done"] for stage in json.loads(output)["stages"]}
    assert done == {"train": True, "evaluate": False}
