import shutil
import sys
from pathlib import Path

import pytest

from avsweep.orchestrator.stages.fingerprint import hash_training_sources
from avsweep.orchestrator.stages.model_cost import get_model_cost
from avsweep.orchestrator.stages.registry import load_recipe
from avsweep.search_spaces.errors import BadInput
from avsweep.trainables.common.distributed import DistributedContext
from avsweep.trainables.training.trainer import Trainer

EXAMPLES = Path(__file__).parents[3] / "examples"

FAULTY = """
from torch import nn
from avsweep.trainables.separator import SeparatorRecipe, Settings

class Sizes(Settings):
    width: int

class KeepsAnAxis(nn.Module):
    def __init__(self, settings, lip_features):
        super().__init__()

    def forward(self, mixture, lips):
        return mixture[:, None]

class Faulty(SeparatorRecipe):
    settings, network = Sizes, KeepsAnAxis
"""


@pytest.fixture
def models(workspace, monkeypatch):
    """The user's package `models`, which has the same name as one of avsweep's."""
    directory = workspace.root / "models"
    directory.mkdir()
    (directory / "__init__.py").touch()
    monkeypatch.syspath_prepend(workspace.root)
    yield directory
    for name in [name for name in sys.modules if name.partition(".")[0] == "models"]:
        del sys.modules[name]


def test_examples_settings_are_checked_and_ablated(workspace, models):
    shutil.copy(EXAMPLES / "stft_mask.py", models)
    workspace.write_study(
        "ablations: {size: {vary: {model.blocks: [1, 4]}}}\n", "models.stft_mask:StftMask"
    )
    plan = workspace.compute_stages()
    assert len(workspace.read_finish_times()) == 2
    large, small = (get_model_cost(plan.builder, v.final_config) for v in plan.variants.values())
    assert small.params < large.params
    sources = hash_training_sources(plan.builder.base.trainings[0].task)
    assert {"models.stft_mask", "avsweep.trainables.extraction"} <= set(sources)
    with pytest.raises(BadInput, match=r"did you mean 'model\.blocks'"):
        workspace.build_plan("model.blocs=2")
    with pytest.raises(BadInput, match=r"model\.blocks: .*greater than or equal to 1"):
        workspace.build_plan("model.blocks=0")


def test_separator_errors_are_reported_before_training(workspace, models):
    (models / "faulty.py").write_text(FAULTY)
    workspace.write_study(recipe="models.faulty:Faulty")
    with pytest.raises(BadInput, match=r"model\.width is missing"):
        workspace.build_plan()
    with pytest.raises(BadInput, match=r"must return the mixture's shape"):
        builder = workspace.build_plan("model.width=1").builder
        get_model_cost(builder, builder.base)
    (models / "bare.py").write_text(FAULTY.replace("settings, network = Sizes, KeepsAnAxis", "..."))
    with pytest.raises(BadInput, match="Faulty must set `network`"):
        load_recipe("models.bare:Faulty")


@pytest.mark.slow
def test_example_reaches_4_db_on_real_speech(workspace, shared, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    assert len((EXAMPLES / "stft_mask.py").read_text().splitlines()) < 60
    workspace.file = EXAMPLES / "stft-mask.yaml"
    builder = workspace.build_plan(f"data.path={shared / 'data' / 'grid'}").builder
    config = builder.base
    trainer = Trainer(
        config.trainings[0], None, builder.get_index(config), config.data, 0, DistributedContext()
    )
    while not trainer.is_finished:
        trainer.run_epoch()
        if trainer.history[-1]["si_snri"] >= 4:
            return
    pytest.fail(f"it reached only {trainer.history[-1]['si_snri']:.1f} dB")
