"""Faults are planted in a user's model, and `debug` and `plan` must name their lines."""

import json
import re
import sys
from pathlib import Path

import pexpect
import pytest
from typer.testing import CliRunner

from avsweep.orchestrator import BadInput
from avsweep.orchestrator.cli import app

MODEL = """
import torch
from torch import nn
from avsweep.trainables import log_scalar
from avsweep.trainables.separator import SeparatorRecipe

class Network(nn.Module):
    def __init__(self, settings, lip_features):
        super().__init__()
        self.filter, self.gain = nn.Conv1d(1, 1, 9, padding=4), nn.Linear(lip_features, 1)

    def forward(self, mixture, lips):
        harmless = torch.tensor([0, -torch.inf]).softmax(0).sum() + torch.zeros_like(lips).sum()
        gain = nn.functional.interpolate(self.gain(lips).mT, mixture.shape[1])[:, 0]
        estimate = self.filter(mixture[:, None])[:, 0] * harmless
        PLANTED
        log_scalar("gain", gain.mean())
        return estimate * gain.sigmoid()

class Mine(SeparatorRecipe):
    network = Network
"""
PLANTED_LINE = MODEL.splitlines().index("        PLANTED") + 1


def plant_line(workspace, line):
    (module,) = workspace.write_modules(model=MODEL.replace("PLANTED", line))
    workspace.write_study(recipe=f"{module}:Mine")
    return f'{module}.py", line {PLANTED_LINE}, in forward\n    {line}'


def run_debug(workspace, *arguments, status=0):
    directory = f"--dir={workspace.work_directory}"
    result = CliRunner().invoke(app, ["debug", str(workspace.file), directory, *arguments])
    assert result.exit_code == status, (result.output, result.exception)
    return result


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("gain = gain + lips", 1, "RuntimeError: The size of tensor"),
        ("gain = (-gain.abs()).log()", 1, "loss is nan. It originates in log"),
        ("estimate = estimate / 0", 1, "originates in div"),
        ("gain = gain if self.training else gain * torch.nan", 1, "validation loss is nan"),
        ("gain = (gain - gain).sqrt()", 1, "that of sqrt"),
        ("gain = gain.detach()", 0, "network.gain.weight, network.gain.bias. The gradient stops"),
        ("gain, estimate = gain.data, estimate.data", 1, "The loss has no gradient"),
    ],
)
def test_fault_is_reported_with_its_line(workspace, line, status, message):
    frame = plant_line(workspace, line)
    errors = run_debug(workspace, "--steps=2", status=status).stderr
    assert message in errors and frame in errors and "site-packages" not in errors


def test_plan_shows_only_the_users_frames(workspace):
    frame = plant_line(workspace, "gain = gain + lips")
    with pytest.raises(BadInput) as error:
        workspace.build_plan()
    assert frame in str(error.value) and str(error.value).count("File") == 1


def test_sound_model_prints_its_steps_and_stores_nothing(workspace):
    plant_line(workspace, "print('shape', *lips.shape)")
    result = run_debug(workspace, "--steps=3")
    assert re.findall(r"step (\d)/3: loss \S+, gain ", result.stdout) == ["1", "2", "3"]
    assert "shape 2 10 64" in result.stdout and "validation on 4 mixtures" in result.stdout
    assert result.stderr == ""
    assert [path.name for path in workspace.work_directory.iterdir()] == ["_cache"]


def test_overfit_repeats_one_batch(workspace):
    plant_line(workspace, "print('sum', mixture.sum().item()) if self.training else None")
    output = run_debug(workspace, "--overfit", "--steps=30", "train.lr=0.01").stdout
    losses = list(map(float, re.findall(r"/30: loss (\S+),", output)))
    assert len(set(re.findall(r"sum (\S+)", output))) == 1 and losses[-1] < losses[0] - 3


def test_arm_of_a_staged_recipe_is_profiled(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    workspace.write_study("ablations: {t: {vary: {refine.loss.pesq: [0]}}}", "cfavss")
    output = run_debug(workspace, "--arm=pesq=0", "--profile", "--steps=2").stdout
    assert "loss/over" in output and "loss/pesq" not in output and "Self CPU" in output
    for kind in ("coarse", "refine"):
        events = json.loads(Path(f"avsweep-trace-{kind}.json").read_bytes())["traceEvents"]
        assert any("Optimizer.step" in event["name"] for event in events)
    error = run_debug(workspace, "--arm=pesk=0", status=1).exception
    assert "did you mean 'pesq=0'" in str(error)


def test_breakpoint_stops_in_a_terminal(workspace):
    plant_line(workspace, "breakpoint()")
    arguments = ["-m", "avsweep.orchestrator", "debug", "study.yaml", "--steps=1"]
    terminal = pexpect.spawn(sys.executable, arguments, 120, cwd=workspace.root, encoding="utf-8")
    terminal.expect_exact("(Pdb)")
    assert f"({PLANTED_LINE})forward()" in terminal.before
    terminal.sendline("p 1000 * lips.shape[2]")
    terminal.expect_exact("64000")
    while terminal.expect_exact(["(Pdb)", "step 1/1"]) == 0:
        terminal.sendline("globals()['breakpoint'] = lambda: None;; continue")
    terminal.expect(pexpect.EOF)
    assert "validation on" in terminal.before and terminal.wait() == 0
    assert not (workspace.root / "avsweep-runs").exists()
