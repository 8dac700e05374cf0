"""Model files in the published formats. Except for Whisper's, their weights are random."""

import math
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

KEY_LISTS = Path(__file__).parents[1] / "trainables" / "pretrained"
WHISPER = "openai/whisper-tiny"


def generate_weight(name, shape):
    """Generate a weight by the rule that the reference features were computed with."""
    if name.endswith("num_batches_tracked"):
        return torch.tensor(0)
    u = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if len(shape) > 1:
        return torch.tensor(u * math.sqrt(3 / math.prod(shape[1:]))).float()
    is_offset = name.endswith(("bias", "running_mean"))
    return torch.tensor(0.1 * u if is_offset else 0.75 + 0.25 * u).float()


@pytest.fixture(scope="session")
def published():
    """A function that returns the weights of a list in `KEY_LISTS`."""

    def build_weights(name):
        lines = (KEY_LISTS / f"{name}_keys.tsv").read_text().splitlines()
        rows = (line.split("\t") for line in lines)
        return {
            key: generate_weight(key, [int(n) for n in shape.split("x") if n])
            for key, shape in rows
        }

    return build_weights


@pytest.fixture(scope="session")
def resnet_weights(published):
    return published("lip_resnet18")


@pytest.fixture(scope="session")
def resnet_file(resnet_weights, tmp_path_factory):
    """In the format from before torch 1.6, with the word classifier and the optimiser."""
    path = tmp_path_factory.mktemp("权重 files") / "lrw.pth.tar"
    state = resnet_weights | {"tcn.tcn_output.weight": torch.ones(500, 4)}
    saved = {"model_state_dict": state, "optimizer_state_dict": {}, "best_prec": np.float64(0.9)}
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    return path


def write_embedder(path, bins=80):
    """WeSpeaker's interface. The embedding is each band's norm over time."""
    import onnx
    from onnx import TensorProto, helper

    node = helper.make_node("ReduceL2", ["feats"], ["embs"], axes=[1], keepdims=0)
    feats = helper.make_tensor_value_info("feats", TensorProto.FLOAT, ["B", "T", bins])
    embs = helper.make_tensor_value_info("embs", TensorProto.FLOAT, ["B", bins])
    graph = helper.make_graph([node], "embedder", [feats], [embs])
    opsets = [helper.make_opsetid("", 14)]
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), path)
    return str(path)


@pytest.fixture
def embedder(tmp_path):
    return write_embedder(tmp_path / "声纹 model.onnx")


@pytest.fixture(scope="session")
def whisper():
    """The model's directory. Without a network, the model must be in the cache."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(WHISPER, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except OSError:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {WHISPER}")
