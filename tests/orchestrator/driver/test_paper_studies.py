import pytest

from avsweep.orchestrator.stages.config import Configuration
from avsweep.search_spaces.errors import BadInput
from avsweep.search_spaces.loader import find_study, load_study

STUDIES = pytest.mark.parametrize(
    ("name", "front_end", "arms"),
    [("gaanet-paper", "resnet18", 13), ("cfavss-paper", "avhubert", 8)],
)


@STUDIES
def test_paper_study_requires_data_and_weights(workspace, name, front_end, arms):
    workspace.file = find_study(name)
    with pytest.raises(BadInput, match=r"data\.path"):
        workspace.build_plan()
    with pytest.raises(BadInput, match=rf"{front_end} .*set lips\.weights"):
        workspace.build_plan("data.path=synthetic")


@STUDIES
def test_paper_study_has_its_arms(workspace, name, front_end, arms):
    workspace.file = find_study(name)
    plan = workspace.build_plan(
        "data.path=synthetic", "preset=tiny", "evaluate.optional_metrics=[]"
    )
    assert len(plan.variants) == arms


def test_cfavss_paper_adds_the_metrics_whose_models_are_configured():
    def get_metrics(*overrides):
        study = load_study(find_study("cfavss-paper"), ["data.path=synthetic", *overrides])
        return Configuration.from_preset(study.recipe, "tiny", study.settings).evaluate.metrics[3:]

    assert get_metrics() == ("dnsmos_ovrl",)
    models = "evaluate.recogniser=openai/whisper-tiny", "evaluate.speaker_model=model.onnx"
    assert get_metrics(*models) == ("dnsmos_ovrl", "cer", "spk_sim")
    assert get_metrics(*models, "evaluate.optional_metrics=[]") == ()
