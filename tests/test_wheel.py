"""avsweep as a user installs it: from a wheel, outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("orchestrator", "trainables", "search_spaces", "models", "reports")


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_wheel_runs_the_demo_beside_a_models_package(tmp_path, monkeypatch):
    source, home = tmp_path / "source", tmp_path / "home"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    shipped = {f"avsweep/{p.relative_to(source)}" for p in source.rglob("*") if p.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip"]
    run_command(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    assert shipped <= set(zipfile.ZipFile(wheel).namelist())

    # The libraries come from this environment. A .pth file does not include the editable install.
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run_command(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    run_command(*pip, "--python", python, "install", "--no-deps", wheel)
    (libraries,) = tmp_path.glob("venv/lib/*/site-packages")
    (libraries / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    (home / "models").mkdir(parents=True)
    (home / "models" / "__init__.py").write_text("raise ImportError('this one is not ours')")
    actual = run_command(python, "-c", "import avsweep.models as m; print(m.__file__)", cwd=home)
    assert actual.startswith(str(libraries))
    quick = "preset=tiny", "search.trials=2", "seeds=1", "train={epochs: 2, steps_per_epoch: 2}"
    assert "baseline" in run_command(python.with_name("avsweep"), "run", "demo", *quick, cwd=home)
    assert (home / "avsweep-runs" / "demo" / "report" / "report.html").exists()
