import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

from avsweep.orchestrator import load_model
from avsweep.orchestrator.cli import app

FRONT_END = """
from torch import nn
from helper_of_export import WIDTH

class Rows(nn.Linear):
    features = WIDTH

    def __init__(self):
        super().__init__(88, WIDTH)

    def forward(self, lips):
        return super().forward(lips.float().mean(-1) / 255)
"""
NETWORK = """
from torch import nn

class Network(nn.Conv1d):
    def __init__(self):
        super().__init__(1, 1, 5, padding=2)

    def forward(self, mixture, video):
        return super().forward(mixture[:, None]) + 0.01 * video.mean()
"""
STUDY = """
ablations:
  t:
    arms:
      own: {{recipe: "{recipe}:Gain", lips.front_end: "{front_end}:Rows"}}
      published: {{recipe: external, model: {{checkout: checkout, network: "exported:Network"}}}}
"""
RECIPE = f"""{NETWORK}
from avsweep.trainables.separator import SeparatorRecipe

class Own(Network):
    def forward(self, mixture, lips):
        return super().forward(mixture, lips)[:, 0]

class Gain(SeparatorRecipe):
    network = lambda settings, lip_features: Own()
"""
PREDICT = """
import sys
import mlflow, numpy as np
inputs = dict(np.load("inputs.npz"))
for arm in sys.argv[1:]:
    np.save(arm, mlflow.pyfunc.load_model(arm).predict(inputs))
"""
ARMS = ["baseline", "own", "published"]


def run_command(workspace, *arguments):
    arguments = [*map(str, arguments), f"--dir={workspace.work_directory}"]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


@pytest.mark.slow
def test_registered_models_match_separate_without_the_work_directory(
    workspace, tmp_path, monkeypatch
):
    import mlflow

    monkeypatch.chdir(workspace.root)
    recipe, front_end = workspace.write_modules(recipe=RECIPE, front_end=FRONT_END)
    (workspace.root / "helper_of_export.py").write_text("WIDTH = 3")
    (workspace.root / "checkout").mkdir()
    (workspace.root / "checkout/exported.py").write_text(NETWORK)
    workspace.write_study(STUDY.format(recipe=recipe, front_end=front_end)).run_in_process()

    generator = np.random.default_rng(0)
    mixture = generator.normal(0, 0.1, 32000).astype(np.float32)
    lips = generator.integers(256, size=(2, 50, 96, 96), dtype=np.uint8)
    np.savez(tmp_path / "inputs.npz", mixture=mixture, lips=lips)
    soundfile.write("mixture.wav", mixture, 16000, "FLOAT")
    np.save("a.npy", lips[0]), np.save("b.npy", lips[1])
    expected = {}
    for arm in ARMS:
        options = f"--arm={arm}", f"--out={arm}"
        files = run_command(
            workspace, "separate", "study", "mixture.wav", "a.npy", "b.npy", *options
        )
        expected[arm] = np.stack([soundfile.read(file)[0] for file in files.splitlines()])
        output = run_command(
            workspace, "export", "study", options[0], f"--out={arm}.pt", "--register=m"
        )
        assert f"models:/m/{1 + ARMS.index(arm)}" in output
        assert ("needs your code" in output) == (arm != "baseline")
        from_file = load_model(f"{arm}.pt").separate(mixture, lips)
        np.testing.assert_allclose(from_file, expected[arm], atol=1e-4)
    assert not (workspace.root / "mlflow.db").exists()

    # The registry follows a moved work directory.
    workspace.work_directory = workspace.work_directory.rename(workspace.root / "moved")
    client = workspace.open_mlflow()
    for version, arm in enumerate(ARMS, start=1):
        run_id = client.get_model_version("m", version).run_id
        assert client.get_run(run_id).info.run_name == f"{arm} seed=0"
        uri = client.get_model_version_download_uri("m", version)
        mlflow.artifacts.download_artifacts(
            f"{uri}/", dst_path=tmp_path / arm, tracking_uri=client.tracking_uri
        )
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(workspace.root)
    subprocess.run([sys.executable, "-c", PREDICT, *ARMS], check=True)
    for arm in ARMS:
        assert np.abs(expected[arm]).max() > 0.001
        assert np.load(f"{arm}.npy") == pytest.approx(expected[arm], abs=1e-4)
