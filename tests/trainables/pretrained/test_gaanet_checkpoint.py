from pathlib import Path

import numpy as np
import pytest
import torch

from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.recipe import Training, build_task
from avsweep.trainables.recipes.gaanet.importer import load_released
from avsweep.trainables.recipes.gaanet.task import GAANetTask, GAANetTaskSettings

REFERENCE = Path(__file__).parents[2] / "models" / "reference"
SMALL = {"bottleneck_channels": 12, "audio_channels": 20, "video_channels": 8, "depth": 3}
FEATURES = {"front_end": "precomputed", "features": 10}


def save_as_released(weights, path):
    infos = {"software_versions": {"torch_version": torch.__version__}}
    torch.save({"model_name": "X", "state_dict": weights, "model_args": {}, "infos": infos}, path)
    return path


def load_reference(name):
    with np.load(REFERENCE / f"{name}_small.npz") as file:
        arrays = {key: torch.from_numpy(value) for key, value in file.items()}
    return {k.removeprefix("weights/"): v for k, v in arrays.items() if "weights/" in k}, arrays


def build_initialized_model(path, **sections):
    settings = GAANetTaskSettings(start={"weights": path and str(path)}, **sections)
    return build_task(Training("train", GAANetTask, settings), None).model.eval()


@pytest.mark.parametrize(("name", "toggles"), [("gaanet", True), ("iianet", False)])
def test_authors_checkpoint_gives_their_output(name, toggles, tmp_path):
    weights, arrays = load_reference(name)
    path = save_as_released(weights, tmp_path / "best_model.pth")
    sizes = SMALL | {"n2": 2, "gga": toggles, "amf": toggles}
    for model in (
        build_initialized_model(path, model=sizes, lips=FEATURES),
        load_released(path, n2=2),
    ):
        estimate = model(arrays["a/mixture"], arrays["a/lips"].mT[:, None])
        assert (estimate - arrays["a/estimate"]).abs().max() < 1e-4 * estimate.abs().max()


@pytest.mark.parametrize("name", ["gaanet", "iianet"])
def test_both_formats_load_at_the_papers_size(
    name, published, resnet_weights, resnet_file, pixels, index, tmp_path
):
    weights, lightning = published(name), tmp_path / "last.ckpt"
    best = save_as_released(weights, tmp_path / "best_model.pth")
    state = {f"audio_model.{key}": value for key, value in weights.items()}
    state |= {f"video_model.{key}": value for key, value in resnet_weights.items()}
    torch.save({"state_dict": state, "epoch": 3}, lightning)

    sizes = {"gga": name == "gaanet", "amf": name == "gaanet"}
    sections = {"model": sizes, "lips": {"front_end": "resnet18"}}
    GAANetTask.check(GAANetTaskSettings(start={"weights": str(lightning)}, **sections), index)
    models = [build_initialized_model(lightning, **sections), load_released(lightning)]
    mixture = torch.randn(1, 200)
    expected = load_released(best, resnet_file)(mixture, pixels[:, :1])
    for model in models:
        torch.testing.assert_close(model(mixture, pixels[:, :1]), expected)

    with pytest.raises(BadInput, match=r"best_model\.pth: contains no lip front end"):
        load_released(best)
    with pytest.raises(BadInput, match=r"set lips\.weights"):
        build_initialized_model(best, **sections)
    with pytest.raises(BadInput, match=r"set lips\.front_end: resnet18$"):
        build_initialized_model(best, model=sizes, lips={"features": 512})


@pytest.mark.parametrize("lost", ["pre_v", "sm.video_blocks", "sm.video_blocks.1.last_layer"])
def test_checkpoint_without_its_visual_weights_is_rejected(lost, tmp_path):
    weights = {k: v for k, v in load_reference("gaanet")[0].items() if not k.startswith(lost)}
    path = save_as_released(weights, tmp_path / "best_model.pth")
    with pytest.raises(BadInput, match=r"best_model\.pth: .*lacks (its visual|video\.)"):
        build_initialized_model(path, model=SMALL, lips=FEATURES)


def test_mismatched_settings_are_reported(tmp_path):
    path = save_as_released(load_reference("iianet")[0], tmp_path / "best_model.pth")
    with pytest.raises(BadInput) as raised:
        build_initialized_model(path, model={"video_channels": 8})
    expected = ["depth: 3", "gga: false", "amf: false", "audio_channels: 20", "lips.features: 10"]
    assert all(change in str(raised.value) for change in expected)
    assert "video_channels" not in str(raised.value)


def test_another_models_checkpoint_is_rejected(resnet_file):
    with pytest.raises(BadInput, match=r"lrw\.pth\.tar: is not a checkpoint of GAANet"):
        load_released(resnet_file)


@pytest.mark.parametrize("model", [{"variant": "paper"}, {"filterbank": "stft", "gga": False}])
def test_avsweep_weights_initialize_training(model, pixels, tmp_path):
    path, mixture = tmp_path / "best.pt", torch.randn(1, 1920)
    sections = {"model": SMALL | {"n1": 1, "n2": 1} | model, "lips": {"widths": [2, 3]}}
    trained = build_initialized_model(None, **sections)
    torch.save(trained.state_dict(), path)
    assert torch.equal(
        build_initialized_model(path, **sections)(mixture, pixels), trained(mixture, pixels)
    )
    with pytest.raises(BadInput, match=r"set model\.n1: 1, lips\.widths: \[2, 3\]$"):
        build_initialized_model(path, model=SMALL | model)
