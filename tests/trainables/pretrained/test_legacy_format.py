import os
import pickle
from argparse import Namespace

import numpy as np
import pytest
import torch

from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.pretrained.checkpoint import read_weights


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


def test_tensors_of_each_type_and_layout_round_trip(tmp_path):
    whole = torch.arange(24.0).view(4, 6)
    dtypes = "float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()  # noqa: SIM905
    state = {name: whole.to(getattr(torch, name)) for name in dtypes} | {
        "whole": whole,
        "view": whole[1:, ::2].T,
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(whole * 2),
    }
    weights = read_weights(save_legacy(state, tmp_path / "old.pt"))
    torch.testing.assert_close(weights, state, rtol=0, atol=0)


def test_non_tensor_objects_are_skipped(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    content = {
        "model_state_dict": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]).state_dict(),
        "args": Namespace(device=torch.device("cpu"), seen={1}, shape=torch.Size([2])),
        "best": np.float32(0.5),
    }
    weights = read_weights(save_legacy(content, tmp_path / "old.pt"))
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=0)


class CodeRunningPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    "write", [save_legacy, lambda description, path: path.write_bytes(pickle.dumps(description))]
)
def test_pickled_code_is_reported_and_not_run(write, tmp_path):
    write({"weight": 1, "note": CodeRunningPickle(tmp_path / "ran")}, tmp_path / "old.pt")
    with pytest.raises(BadInput, match=r"pickled code \(\w+\.mkdir\)"):
        read_weights(tmp_path / "old.pt")
    assert not (tmp_path / "ran").exists()


def test_truncated_file_is_rejected(tmp_path):
    content = save_legacy(
        {"a": torch.ones(3), "b": torch.ones(2)}, tmp_path / "old.pt"
    ).read_bytes()
    for length in range(len(content)):
        (cut := tmp_path / f"{length}.pt").write_bytes(content[:length])
        with pytest.raises(BadInput):
            read_weights(cut)


def test_out_of_bounds_tensor_is_rejected(tmp_path):
    path = save_legacy({"a": torch.ones(77)[:33]}, tmp_path / "old.pt")
    size, larger = (b"K" + bytes([count]) + pickle.TUPLE1 for count in (33, 99))
    assert path.read_bytes().count(size) == 1
    path.write_bytes(path.read_bytes().replace(size, larger))
    with pytest.raises(BadInput, match="damaged"):
        read_weights(path)
