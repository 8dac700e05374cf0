import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "separators.py"
ABSENT = ["av", "soundfile", "scipy", "pandas", "ray", "mlflow", "torchaudio", "rich", "ruamel"]

SLOW_PEER = """
import time

import torch
from rich import print


class GAANet(torch.nn.Module):
    def __init__(self, **sizes):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1))

    def forward(self, mixture, lips):
        time.sleep(0.3)
        return self.gain * mixture.unsqueeze(1)
"""


@pytest.mark.slow
def test_benchmark_reports_ratios_without_optional_libraries(tmp_path):
    for name in ABSENT:
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    models = tmp_path / "peer" / "atthis" / "models"
    models.mkdir(parents=True)
    (models / "GAANet.py").write_text(SLOW_PEER)
    (models / "__init__.py").write_text("from .GAANet import GAANet")
    options = "--rows small --precisions fp32 --batch 1 --seconds 0.2 --repeats 1 --json"
    result = subprocess.run(
        [sys.executable, SCRIPT, "--gaanet-checkout", tmp_path / "peer", *options.split()],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    theirs, ours = (json.loads(result.stdout)["small"][side] for side in ("theirs", "fp32"))
    assert theirs["infer_seconds"] > 0.3
    assert ours["infer_ratio"] == theirs["infer_seconds"] / ours["infer_seconds"]
