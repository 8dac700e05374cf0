"""The commands, study files and programs of each page run, in the page's order."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from manual_pages import PAGES, list_code_blocks
from reduced_study import compute_study, list_reducing_overrides, run_command

import avsweep.orchestrator
from avsweep.orchestrator import load_tables, run
from avsweep.search_spaces import yaml_io

# `make` runs this test, and test_wheel.py the demo. A fixture has the checkout. The tests in
# faults/ run `--address` on real clusters, and those in cli/ run `ui`, which does not exit.
SKIPPED_LINES = re.compile(r"make |git clone |avsweep ui|avsweep run .* --address ")
FRAMES = np.zeros((25, 96, 96), np.uint8)
VARIABLES = {
    "mixture": np.sin(np.arange(16000, dtype=np.float32)),
    "lips": np.stack([FRAMES, FRAMES]),
    "lips_anna": FRAMES,
    "lips_ben": FRAMES,
    "mask": torch.ones(2),
}


def run_study_file(text):
    """Run the study `text`. A fragment gets a recipe and data."""
    document = {"recipe": "gaanet"} | yaml_io.parse_yaml(text)
    document["data"] = {"path": "../corpus"} | document.get("data", {})
    Path("study.yaml").write_text(yaml_io.dump_yaml(document), "utf-8")
    if "../dolphin-outputs" in text:
        export = "export-mixtures study.yaml ablations=null --test-set LRS2 --out ../mixtures"
        run_command(export.split())
        shutil.copytree("../mixtures/mixtures", "../dolphin-outputs")
    run_command(["run", "study.yaml"])
    scores = pd.concat(load_tables("study").values())
    assert scores.filter(["si_snri", "si_sdr"]).notna().any(axis=None)


def run_shell_line(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "pip":
        command = [sys.executable, "-m", "pip", *arguments, "--no-index", "--dry-run"]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "does not provide the extra" not in result.stderr
        return
    assert program == "avsweep"
    if arguments == ["init"]:
        Path("study.yaml").unlink()
    run_command(arguments)


def run_program(text):
    """Write a block that starts with its file's name to that file, and execute any other."""
    if name := re.match(r"# (\S+\.py)\n", text):
        Path(name[1]).parent.mkdir(exist_ok=True)
        Path(name[1]).write_text(text, "utf-8")
    else:
        exec(text, dict(VARIABLES))


def run_reduced(study, *overrides):
    overrides = [*overrides, *list_reducing_overrides(study, overrides)]
    compute_study(study, overrides)
    return run(study, *overrides)


def list_examples(page):
    """Return the function and the text of each example of `page`."""
    examples = []
    for language, text in list_code_blocks(page, "sh", "yaml", "python"):
        if language == "sh":
            lines = [line for line in text.splitlines() if not SKIPPED_LINES.match(line)]
            examples += [(run_shell_line, line) for line in lines]
        else:
            examples.append((run_study_file if language == "yaml" else run_program, text))
    return examples


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(list_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, project, monkeypatch):
    monkeypatch.setattr(avsweep.orchestrator, "run", run_reduced)
    for run_example, text in list_examples(page):
        run_example(text)
