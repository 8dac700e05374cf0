import copy

import pytest
import torch

from avsweep.trainables.data.batch import Batch
from avsweep.trainables.recipes.cfavss.recipe import CFAVSSRecipe


@pytest.fixture
def build_settings():
    """A preset's settings, with changes by dotted key."""

    def build_preset_settings(preset="tiny", changes=()):
        values = copy.deepcopy(CFAVSSRecipe.presets[preset])
        for key, value in dict(changes).items():
            *parents, leaf = key.split(".")
            section = values
            for parent in parents:
                section[parent] = dict(section.get(parent, {}))
                section = section[parent]
            section[leaf] = value
        schema = CFAVSSRecipe.settings_class
        return schema(**{name: values[name] for name in schema.model_fields if name in values})

    return build_preset_settings


@pytest.fixture
def build_tasks(build_settings):
    """The task of each stage in turn. Building the next one freezes the model before it."""

    def iter_tasks(preset="tiny", changes=()):
        torch.manual_seed(0)
        model = None
        for training in CFAVSSRecipe().trainings(build_settings(preset, changes)):
            model = training.task.build_model(training.settings, model)
            yield training.task(training.settings, model)

    return iter_tasks


@pytest.fixture
def batch():
    """Two scenes of three video frames, each with a third talker who is not seen."""
    torch.manual_seed(1)
    dry, noise, unseen = torch.randn(2, 2, 1920), *(0.2 * torch.randn(2, 2, 1920))
    reverberant = dry + 0.3 * dry.roll(100, -1)
    lips = torch.randint(256, (2, 2, 3, 88, 88), dtype=torch.uint8)
    return Batch(reverberant.sum(1) + unseen + noise, lips, reverberant, dry, noise)
