import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu_acceptance.py"


def run_script(*arguments):
    command = [sys.executable, SCRIPT, "--device", "cpu", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_rehearsal_passes_on_real_speech(shared, tmp_path):
    data = shared / "data"
    inputs = "--corpus", data / "grid", "--rirs", data / "rirs", "--noise", data / "noise"
    result = run_script(*inputs, "--out", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" passed  ") == len(list(tmp_path.glob("*.log"))) == 6


@pytest.mark.slow
def test_failure_is_logged_and_the_other_checks_still_run(tmp_path):
    (tmp_path / "empty").mkdir()
    checks = "--checks", "gaanet_study", "cfavss_study"
    result = run_script("--corpus", tmp_path / "empty", *checks, "--out", tmp_path)
    assert result.returncode == 1
    assert result.stdout.count("FAILED") == 2
    assert "exit status 2" in (tmp_path / "cfavss_study.log").read_text()
