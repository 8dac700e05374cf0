import subprocess
import sys

import pytest
import torch

from avsweep.models.cfavss.refiner import Estimates
from avsweep.trainables.recipes.cfavss.recipe import CFAVSSRecipe

RECIPE = CFAVSSRecipe()


@pytest.mark.parametrize(("alpha", "kinds"), [(0, ["coarse"]), (0.01, ["coarse", "refine"])])
def test_only_fusion_needs_a_refiner(build_settings, alpha, kinds):
    trainings = RECIPE.trainings(build_settings(changes={"fusion.alpha": alpha}))
    assert [training.kind for training in trainings] == kinds


@pytest.mark.parametrize(
    ("key", "value", "kinds"),
    [
        ("fusion.alpha", 0.9, []),
        ("lips.features", 6, ["coarse"]),
        ("coarse.train.lr", 0.1, ["coarse"]),
        ("refine.loss.pesq", 0.3, ["refine"]),
    ],
)
def test_training_holds_only_the_settings_that_it_reads(build_settings, key, value, kinds):
    before = RECIPE.trainings(build_settings())
    after = RECIPE.trainings(build_settings(changes={key: value}))
    assert [training.kind for training in after if training not in before] == kinds


@pytest.mark.parametrize(("alpha", "fused"), [(0, 1), (0.25, 2), (1, 5)])
def test_finish_fuses_the_outputs_of_either_model(build_settings, alpha, fused):
    settings, coarse = build_settings(changes={"fusion.alpha": alpha}), torch.ones(1, 2, 3)
    assert torch.equal(RECIPE.finish(Estimates(coarse, 5 * coarse), settings), fused * coarse)
    assert torch.equal(RECIPE.finish(coarse, settings), coarse)


def test_coarse_task_imports_nothing_of_the_refinement():
    def list_imports(module):
        script = f"import sys, avsweep.trainables.recipes.cfavss.{module}; print(*sys.modules)"
        names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
        return " ".join(name for name in names if name.startswith("avsweep."))

    coarse_imports, recipe_imports = list_imports("coarse"), list_imports("recipe")
    assert "avsweep.models.cfavss.coarse" in coarse_imports
    for word in ("refine", "discriminators", "pesq", "presets"):
        assert word in recipe_imports and word not in coarse_imports
