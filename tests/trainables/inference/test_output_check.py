import warnings

import pytest
import torch

from avsweep.models.compilation import EagerFallbackWarning, Fusible, is_compiled
from avsweep.orchestrator.stages.config import Configuration
from avsweep.trainables.inference.output_check import compile_for_inference
from avsweep.trainables.recipe import build_chain


class Network(Fusible):
    """Its fused form multiplies the output by `factor`, or fails if that is None."""

    def __init__(self, factor):
        super().__init__()
        self.factor, self.fused = factor, True

    def forward(self, mixture, lips):
        return mixture * (self.factor if self.fused else 1)


def test_correct_operators_stay_on_and_draw_no_random_numbers():
    model, state = Network(1.001), torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        compile_for_inference(model, 1, torch.device("cpu"))
    assert model.fused and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("factor", "reason"), [(0.9, "by 10.0%"), (None, "TypeError")])
def test_wrong_operators_stay_off_after_one_warning(factor, reason):
    model = Network(factor)
    with pytest.warns(EagerFallbackWarning, match=reason) as caught:
        for _ in range(2):
            model.fused = True
            compile_for_inference(model, 1, torch.device("cpu"))
            assert not model.fused
    assert len(caught) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["gaanet", "cfavss"])
def test_built_in_models_pass_the_check(recipe):
    config = Configuration.from_preset(recipe, "small", {"data.path": "synthetic"})
    model = build_chain(config.trainings).cuda()
    with warnings.catch_warnings(action="error", category=EagerFallbackWarning):
        compile_for_inference(model, 1, torch.device("cuda"), requested=True)
    assert is_compiled(model)
