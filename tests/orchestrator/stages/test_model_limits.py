import pytest
import torch
from torch import nn

from avsweep.orchestrator.search.space import Dimension, SearchSpace
from avsweep.orchestrator.stages import model_limits
from avsweep.search_spaces.errors import BadInput


def test_oversized_model_is_rejected_before_initialization(workspace):
    with pytest.raises(BadInput, match=r"ablations\.t.*over 2,000,000,000 parameters"):
        workspace.write_study(
            "ablations: {t: {vary: {coarse.model.hidden: [23000]}}}", "cfavss"
        ).build_plan()


@pytest.mark.parametrize(
    ("work_directory", "message"),
    [
        (lambda: [nn.Linear(1, 1) for _ in range(10**9)], "has over 100 layers"),
        (lambda: [nn.Tanh()(torch.zeros(1)) for _ in range(10**9)], "runs over 100 layers"),
        (lambda: nn.Identity()(torch.zeros(1).expand(10**9)), "250,000,000 values"),
    ],
)
def test_model_limits_apply_only_within_context(work_directory, message, monkeypatch):
    monkeypatch.setattr(model_limits, "MAX_LAYERS", 100)
    with pytest.raises(BadInput, match=message), model_limits.enforce_model_limits():
        work_directory()
    assert nn.Sequential(*(nn.Linear(1, 1) for _ in range(101)))(torch.zeros(1)).shape == (1,)


def test_too_many_post_hoc_points_are_rejected_without_enumeration():
    ranges = [Dimension(f"k{n}", None, 0, 1) for n in range(11)]
    assert all(SearchSpace(None, ranges[:keys]).build_grid(1000) for keys in range(1, 12))
    with pytest.raises(BadInput, match="over 2,500 post-hoc points"):
        SearchSpace(None, [Dimension(f"k{n}", list(range(10))) for n in range(9)]).build_grid(11)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data.test_mixtures: 1e9", "less than or equal to 1000000"),
        ("ablations: {t: {vary: {train.weight_decay: [false, true]}}}", "a number, got true"),
        ("Seeds: 2", "did you mean 'seeds'"),
        ("train: {clip_norm: None}", "write null"),
        ("model: {n1：2}", "full-width colon"),
    ],
)
def test_typos_in_recipe_settings_get_hints(workspace, text, message):
    with pytest.raises(BadInput, match=message):
        workspace.write_study(text).build_plan()
