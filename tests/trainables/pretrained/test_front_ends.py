import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torchaudio.models.wav2vec2 import components

from avsweep.models.lips.front_end import LipSettings, build_front_end
from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.data.batch import Batch
from avsweep.trainables.pretrained.lip_weights import fill_front_ends
from avsweep.trainables.profiling.model_cost import count_macs_per_second, count_parameters
from avsweep.trainables.recipe import build_chain
from avsweep.trainables.recipes.cfavss.recipe import CFAVSSRecipe
from avsweep.trainables.recipes.gaanet.recipe import GAANetRecipe

both_recipes = pytest.mark.parametrize("recipe", [GAANetRecipe(), CFAVSSRecipe()])


def build_trainings(recipe, **lips):
    schema = recipe.settings_class
    sections = {k: v for k, v in recipe.presets["tiny"].items() if k in schema.model_fields}
    return recipe.trainings(schema(**sections | {"lips": lips}))


def load_front_end(name, path):
    front_end = build_front_end(LipSettings(front_end=name, weights=str(path)))
    fill_front_ends(front_end)
    return front_end


def test_resnet_matches_the_reference(resnet_file, pixels):
    front_end = load_front_end("resnet18", resnet_file)
    with np.load(Path(__file__).with_name("lip_resnet18.npz")) as file:
        frames, expected = (torch.from_numpy(file[key]).float() for key in ("frames", "features"))
    torch.testing.assert_close(front_end.network(frames[:, 0]).mT, expected, atol=1e-4, rtol=0)
    assert sum(p.numel() for p in front_end.parameters()) == 11_186_688
    normalized = (pixels[0] / 255 - 0.421) / 0.165
    assert torch.equal(front_end(pixels[0]), front_end.network(normalized))


@pytest.mark.slow
def test_avhubert_matches_torchaudios_encoder(
    resnet_weights, resnet_file, pixels, tmp_path, monkeypatch
):
    torch.manual_seed(0)
    oracle = components._get_encoder(1536, 768, 0, 128, 16, 12, 12, 0, 3072, 0, 0, True, 0).eval()
    renames = {
        "feature_projection.projection": "post_extract_proj",
        "feature_projection.": "",
        "transformer.": "encoder.",
        "pos_conv_embed.conv": "pos_conv.0",
        "parametrizations.weight.original0": "weight_g",
        "parametrizations.weight.original1": "weight_v",
        "attention.": "self_attn.",
        "feed_forward.intermediate_dense": "fc1",
        "feed_forward.output_dense": "fc2",
    }
    state = {"mask_emb": torch.ones(104), "feature_extractor_audio.proj.bias": torch.ones(768)}
    for name, value in oracle.state_dict().items():
        if "layer_norm" in name or "original0" in name:
            value += 0.2 * torch.randn_like(value)
        for theirs, published in renames.items():
            name = name.replace(theirs, published)
        name = name.replace(".layer_norm", ".self_attn_layer_norm") if "layers" in name else name
        state[name] = value
    project = torch.nn.Linear(512, 768)
    state |= project.state_dict(prefix="feature_extractor_video.proj.")
    state |= {f"feature_extractor_video.resnet.{k}": v for k, v in resnet_weights.items()}

    path = tmp_path / "fine-tuned.pt"
    with monkeypatch.context() as patch:
        module = types.ModuleType("fairseq.data.dictionary")
        module.Dictionary = type("Dictionary", (), {"__module__": module.__name__})
        for name in ("fairseq", "fairseq.data", module.__name__):
            patch.setitem(sys.modules, name, module)
        dictionary = module.Dictionary()
        dictionary.symbols = ["<s>"]
        state = {f"encoder.w2v_model.{k}": v for k, v in state.items()}
        state["decoder.embed_out"] = torch.ones(2)
        torch.save({"model": state, "task_state": {"dictionaries": [dictionary]}}, path)

    with torch.no_grad():
        video = project(load_front_end("resnet18", resnet_file)(pixels[0]))
        expected = oracle(torch.cat([torch.zeros_like(video), video], -1))
    torch.testing.assert_close(
        load_front_end("avhubert", path)(pixels[0]), expected, atol=2e-4, rtol=0
    )
    with pytest.raises(BadInput, match=r"contains AV-HuBERT Base.*set lips\.front_end: avhubert"):
        load_front_end("resnet18", path)
    path.unlink()


@both_recipes
def test_front_end_stays_frozen_and_is_saved_with_model(
    recipe, resnet_file, resnet_weights, pixels, tmp_path
):
    path = shutil.copy(resnet_file, tmp_path)
    trainings = build_trainings(recipe, front_end="resnet18", weights=path)
    sources = torch.randn(1, 2, 1920)
    batch = Batch(sources.sum(1), pixels, sources, sources, torch.zeros(1, 1920))
    model = None
    for _, kind, settings in trainings:
        task = kind(settings, model := kind.build_model(settings, model)).train()
        task(batch).loss.backward()
        torch.optim.AdamW(task.parameter_groups()).step()
        Path(path).unlink(missing_ok=True)
    saved = model.state_dict()
    retained = {name.partition("front_end.network.")[2]: value for name, value in saved.items()}
    assert all(torch.equal(retained[name], value) for name, value in resnet_weights.items())

    rebuilt = build_chain(trainings)
    with pytest.raises(RuntimeError, match="has no weights loaded"):
        rebuilt(batch.mixture, pixels)
    rebuilt.load_state_dict(saved)
    torch.testing.assert_close(rebuilt(batch.mixture, pixels), model.eval()(batch.mixture, pixels))


@both_recipes
def test_counts_exclude_frozen_front_end(recipe):
    frozen = build_chain(build_trainings(recipe, front_end="avhubert"))
    alone = build_chain(build_trainings(recipe, front_end="precomputed", features=768))
    assert count_parameters(frozen) == count_parameters(alone)
    assert count_macs_per_second(frozen, 2) == count_macs_per_second(alone, 2)


def test_weights_select_default_front_end():
    def get_front_end_name(recipe, **lips):
        return build_trainings(recipe, **lips)[0].settings.lips.front_end

    assert get_front_end_name(GAANetRecipe(), weights="file") == "resnet18"
    assert get_front_end_name(CFAVSSRecipe(), weights="file") == "avhubert"
    assert get_front_end_name(CFAVSSRecipe(), weights="file", front_end="small") == "small"
    assert get_front_end_name(CFAVSSRecipe()) == "small"


@both_recipes
@pytest.mark.parametrize(
    ("lips", "width", "message"),
    [
        ({"front_end": "resnet18"}, None, r"set lips\.weights"),
        ({"front_end": "avhubert"}, None, r"set lips\.weights"),
        ({"front_end": "precomputed"}, None, "contain pixels"),
        ({"front_end": "precomputed", "features": 8}, 6, r"lips\.features is 8.*features: 6"),
        ({"features": 6}, 6, "small, which reads pixels.*front_end: precomputed"),
    ],
)
def test_untrainable_settings_are_rejected(recipe, lips, width, message):
    _, task, settings = build_trainings(recipe, **lips)[0]
    with pytest.raises(BadInput, match=message):
        task.check(settings, types.SimpleNamespace(lip_features=width))


def test_precomputed_features_affect_output():
    (training,) = build_trainings(GAANetRecipe(), front_end="precomputed", features=6)
    training.task.check(training.settings, types.SimpleNamespace(lip_features=6))
    model = build_chain([training])
    estimates = model(torch.randn(1, 1920), torch.randn(1, 2, 3, 6))
    assert F.mse_loss(*estimates[0]) > 0
    with pytest.raises(ValueError, match="6 precomputed features"):
        model(torch.randn(1, 1920), torch.zeros(1, 2, 3, 88, 88))


class CodeRunningPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("absent", "cannot be read"),
        ("empty", "truncated"),
        ("cut", "truncated"),
        ("cut zip", "truncated"),
        ("web page", "not a PyTorch checkpoint"),
        ("code", r"pickled code \(_?io\.open\)"),
        ("list", "contains no weights"),
        ("other", "does not contain the weights of the LRW ResNet-18"),
        ("missing", r"lacks trunk\.layer4\.1\.conv2\.weight"),
        ("extra", r"unknown trunk\.layer5\.weight"),
        ("shape", r"wrong shape in frontend3D\.2\.weight"),
    ],
)
def test_invalid_file_is_reported(fault, message, resnet_file, resnet_weights, tmp_path):
    path, weights = tmp_path / "bad.pt", resnet_weights
    raw = {"empty": b"", "web page": b"<html>", "cut": resnet_file.read_bytes()[:500_000]}
    saved = {
        "cut zip": weights,
        "code": {"model_state_dict": weights, "note": CodeRunningPickle(tmp_path / "ran")},
        "list": [1],
        "other": {"weight": torch.ones(1)},
        "missing": {k: v for k, v in weights.items() if k != "trunk.layer4.1.conv2.weight"},
        "extra": weights | {"trunk.layer5.weight": torch.ones(1)},
        "shape": weights | {"frontend3D.2.weight": torch.ones(1)},
    }
    if fault in saved:
        torch.save(saved[fault], path)
    if fault in raw or fault == "cut zip":
        path.write_bytes(raw[fault] if fault in raw else path.read_bytes()[:-100])
    with pytest.raises(BadInput, match=rf"lips\.weights: .*bad\.pt: .*{message}"):
        load_front_end("resnet18", path)
    assert not (tmp_path / "ran").exists()


def test_file_is_read_again_only_when_it_changes(resnet_weights, tmp_path, monkeypatch):
    path, reads, load = tmp_path / "lips.pt", [], torch.load
    monkeypatch.setattr(torch, "load", lambda *a, **k: reads.append(a) or load(*a, **k))
    torch.save(resnet_weights, path)
    first, _ = load_front_end("resnet18", path), load_front_end("resnet18", path)
    assert len(reads) == 1
    torch.save(resnet_weights | {"frontend3D.2.weight": torch.zeros(64)}, path)
    assert not load_front_end("resnet18", path).network.frontend3D[2].weight.any()
    assert first.network.frontend3D[2].weight.all()
