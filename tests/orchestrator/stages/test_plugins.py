"""Optimizers, schedules, losses and lip front ends that a study names by import path."""

import json
import subprocess
import sys

import pandas as pd
import pytest
import torch

from avsweep.orchestrator import BadInput, load_model
from avsweep.orchestrator.execution.messages import StageRequest
from avsweep.orchestrator.execution.stage_runner import StageCallback, StageRunner, StopRequested
from avsweep.orchestrator.stages.source_hashing import list_user_modules
from avsweep.orchestrator.storage.stage_store import CHECKPOINT, SCORES, WEIGHTS
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.data.batch import collate_examples
from avsweep.trainables.data.datasets import EvaluationDataset
from avsweep.trainables.losses.snr import compute_si_snr

SOURCES = {
    "optimizer": """
import torch
class Momentum(torch.optim.SGD):
    def __init__(self, groups, lr, beta=0.5):
        super().__init__(groups, lr, momentum=1 * beta)
""",
    "schedule": "def decay(step, total, power=2):\n    return 1 * (1 - step / total) ** power\n",
    "loss": """
def power_error(estimate, reference, power=1):
    return 1 * (estimate - reference).abs().pow(power).mean(-1)
""",
    "front_end": """
from torch import nn
class Rows(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.features, self.project, self.dropout = width, nn.Linear(88, width), nn.Dropout(0.3)
    def forward(self, lips):
        return 1 * self.dropout(self.project(lips.float().mean(-1) / 255))
""",
}
STUDY = """
train:
  epochs: 3
  steps_per_epoch: 4
  log_every_steps: 1
  optimizer: {0}:Momentum
  optimizer_args: {{beta: 0.8}}
  schedule: {1}:decay
  schedule_args: {{power: 1}}
loss: {{terms: {{si_snr: 1, "{2}:power_error": 0.5}}, args: {{power: 2}}}}
lips: {{front_end: "{3}:Rows", args: {{width: 6}}}}
"""


def write_plugins(workspace, **replacements):
    names = workspace.write_modules(**SOURCES | replacements)
    workspace.write_study(STUDY.format(*names))
    return dict(zip(SOURCES, names, strict=True))


class StopsAfterSteps(StageCallback):
    def __init__(self, step_count):
        self.remaining = step_count

    def on_step(self, epoch):
        self.remaining -= 1

    def should_stop(self):
        return self.remaining <= 0


def train_with_stops(plan, *step_counts):
    store, stage = plan.builder.store, plan.list_stages()[0]
    for callback in map(StopsAfterSteps, step_counts):
        with pytest.raises(StopRequested):
            runner = StageRunner(store, plan.builder.indexes, DistributedContext())
            runner.run(StageRequest(stage), callback)
    StageRunner(store, plan.builder.indexes, DistributedContext()).run(StageRequest(stage))
    steps = [record for epoch in (1, 2, 3) for record in store.read_step_records(stage, epoch)]
    curves = pd.DataFrame({record["step"]: record["values"] for record in steps}).T
    assert len(steps) == len(curves)
    return curves.drop(columns="clips_per_second"), torch.load(store.get_uri(stage, CHECKPOINT))


def test_study_with_all_kinds_resumes_exactly(workspace):
    names = write_plugins(workspace)
    curves, expected = train_with_stops(workspace.build_plan())
    other_store = f"storage={workspace.root / 'other'}"
    resumed_curves, actual = train_with_stops(workspace.build_plan(other_store), 2, 3, 5)
    pd.testing.assert_frame_equal(resumed_curves, curves, check_exact=True)
    torch.testing.assert_close(actual["task"], expected["task"], rtol=0, atol=0)

    assert list(curves.lr) == pytest.approx([1e-3 * (1 - step / 12) for step in range(12)])
    assert actual["optimizer"]["param_groups"][0]["momentum"] == 0.8
    assert actual["task"]["model.front_end.module.project.bias"].shape == (6,)
    own_term = curves[f"loss/{names['loss']}:power_error"]
    assert list(curves.loss) == pytest.approx(list(curves["loss/si_snr"] + 0.5 * own_term))


@pytest.mark.parametrize("kind", SOURCES)
def test_edit_is_noticed_as_a_code_change(workspace, kind):
    names = write_plugins(workspace)
    workspace.compute_stages("train.epochs=1").builder.fingerprints.save()
    source = workspace.root / f"{names[kind]}.py"
    source.write_text(f"# A comment.\n{SOURCES[kind]}")
    plan = workspace.build_plan("train.epochs=1", "train.log_every_steps=7")
    assert all(map(plan.builder.store.is_done, plan.list_stages()))
    source.write_text(SOURCES[kind].replace("1 * ", "0.5 * "))
    with pytest.raises(BadInput, match=f"has changed since this study last ran: {names[kind]}\n"):
        workspace.build_plan("train.epochs=1")


def test_arm_with_a_plugin_is_no_code_change(workspace):
    (module,) = workspace.write_modules(loss=SOURCES["loss"])
    workspace.write_study().compute_stages().builder.fingerprints.save()
    plan = workspace.build_plan(f"ablations.t.vary.loss.kind=['{module}:power_error']")
    trainings = [stage for stage in plan.list_stages() if stage.is_training]
    assert list(map(plan.builder.store.is_done, trainings)) == [True, False]


def test_arm_removes_the_baselines_arguments_and_terms(workspace):
    write_plugins(workspace)
    with pytest.raises(BadInput, match="terms replaces"):
        workspace.build_plan("ablations.t.vary={loss.kind: [snr]}")
    arm = {"loss": {"kind": "snr", "terms": None, "args": None}, "train.optimizer_args.eps": 0.1}
    arm |= {"train.optimizer": "adam", "train.optimizer_args": None}
    for changes in (arm, arm | {"recipe": "iianet"}):
        plan = workspace.build_plan(f"ablations.t.arms.plain={json.dumps(changes)}")
        settings = plan.tables[0].rows[1].config.settings
        assert (settings.loss.weights, settings.train.optimizer_args) == ({"snr": 1}, {"eps": 0.1})


def test_more_epochs_restart_a_plugin_schedule(workspace):
    write_plugins(workspace)
    assert list(workspace.build_plan().list_stages()[0].iter_shorter_stages()) == []


def test_model_loads_without_its_training_plugins(workspace):
    names = write_plugins(workspace)
    plan = workspace.compute_stages("train.epochs=1")
    for kind in ("optimizer", "schedule", "loss"):
        (workspace.root / f"{names[kind]}.py").unlink()
    weights = plan.builder.store.get_uri(plan.list_stages()[0], WEIGHTS)
    script = f"from avsweep.orchestrator import load_model; load_model({weights!r})"
    subprocess.run([sys.executable, "-c", script], cwd=workspace.root, check=True)


def test_arguments_and_weights_are_searchable(workspace):
    package = workspace.root / f"package_{workspace.tag}"
    package.mkdir()
    (package / "losses.py").write_text(SOURCES["loss"])
    term = f"loss.terms.{package.name}.losses:power_error"
    space = {
        term: {"low": 0, "high": 1},
        "loss.args.power": {"low": 1.5, "high": 2},
        "train.optimizer_args.eps": {"low": 1e-9, "high": 1e-6, "log": True},
    }
    text = "loss: {terms: {l1: 1}, args: {power: 2.0}}\ntrain: {optimizer: 'torch.optim:RAdam'}\n"
    text += f"{term}: 1\nsearch: {{space: {json.dumps(space)}}}"
    plan = workspace.write_study(text).build_plan()
    assert list_user_modules(plan.builder.study) == [f"{package.name}.losses"]
    assert not any(dimension.integer for dimension in plan.search.space.dimensions)
    stage = plan.search.build_evaluation_stage({term: 0.25}, "trial").upstream[0]
    assert stage.spec["settings"]["loss"]["terms"][term.removeprefix("loss.terms.")] == 0.25


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        ("optimizer", "import torch", "import absent", r"(?s)line 2.*No module named 'absent'"),
        ("optimizer", "beta=0.5", "gamma=0.5", "train.optimizer: .* keyword argument 'beta'"),
        ("schedule", "def decay", "def decay:", r"(?s)line 1.*SyntaxError"),
        ("schedule", "step, total, ", "", "train.schedule: .* multiple values"),
        ("schedule", "return 1", "return -1", "at least 0, got -1.0 for step 0 of 12"),
        ("loss", "power_error", "other", "loss.terms: cannot import .* no attribute"),
        ("loss", ", power=1", "", "loss.args.power is not a parameter"),
        ("loss", ".mean(-1)", "", r"shape \(batch,\) = \(3,\), got the shape \(3, 16000\)"),
        ("loss", ".mean(-1)", ".mean(-1).detach()", "without a gradient"),
        ("loss", ".mean(-1)", ".mean(5)", r"(?s)line 3, in power_error.*IndexError"),
        ("front_end", "self.features, ", "self.width, ", "must set the attribute `features`"),
        ("front_end", "/ 255))", "/ 255)).mT", r"= \(3, 25, 6\), got \(3, 6, 25\)"),
    ],
)
def test_faulty_plugin_is_rejected_by_planning(workspace, kind, old, new, message):
    write_plugins(workspace, **{kind: SOURCES[kind].replace(old, new)})
    with pytest.raises(BadInput, match=message):
        workspace.build_plan()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.optimizer=radam", "expected adam, adamw or module:Name, got 'radam'"),
        ("train.optimizer=torch.optim:LBFGS", "closure"),
        ("train.optimizer_args.beta=1", "keyword argument 'beta'"),
        ("loss.terms={l1: 0}", "a weight above 0"),
        ("loss.terms={l2: 1}", "expected si_snr, snr, l1, mrstft or module:Name"),
        ("loss={kind: 'torch.nn:MSELoss', terms: {l1: 1}}", "terms replaces kind"),
        ("train.schedule_args.power=1", "schedule: constant takes no arguments"),
        ("lips.args.width=1", "front_end: small takes no arguments"),
        ("loss.args.power=1", "not a parameter of si_snr"),
        ("loss.terms=l1", "expected a mapping"),
        ("lips.front_end=__main__:Rows", "%%writefile"),
    ],
)
def test_invalid_setting_is_rejected(workspace, override, message):
    with pytest.raises(BadInput, match=message):
        workspace.write_study().build_plan(override)


@pytest.mark.parametrize("recipe", ["gaanet", "cfavss"])
def test_audio_only_arm_reads_no_video_and_is_scored_in_its_best_order(workspace, recipe):
    workspace.write_study("lips: {front_end: none}", recipe)
    report = workspace.run_in_process("evaluate.conditions=[no_video]").report
    assert "were assigned to the speakers in the order" in (report / "report.html").read_text()
    plan = workspace.build_plan("evaluate.conditions=[no_video]")
    scores = pd.read_parquet(plan.builder.store.get_uri(plan.baseline.replicates[0].test, SCORES))
    clean, blind = (scores[scores.condition == name] for name in ("clean", "no_video"))
    assert list(clean.si_snri) == list(blind.si_snri) == list(clean.si_snri_wrong_lips)

    model, config = load_model("study", workspace.work_directory), plan.builder.base
    mixtures = EvaluationDataset(plan.builder.get_index(config), config.data, "test")
    for number, rows in clean.groupby("mixture"):
        batch = collate_examples([mixtures[number]])
        voices = config.recipe.finish(model.network(batch.mixture, batch.lips), config.settings)
        baseline = compute_si_snr(batch.mixture[:, None], batch.reverberant)
        orders = [compute_si_snr(v, batch.reverberant) - baseline for v in (voices, voices.flip(1))]
        assert not voices[0, 0].equal(voices[0, 1])
        assert rows.si_snri.sum() == pytest.approx(max(map(torch.sum, orders)).item(), abs=1e-3)
