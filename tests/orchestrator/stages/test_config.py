"""Settings that are rejected before training, and the corrections that are suggested."""

import os

import pytest

from avsweep.orchestrator import BadInput
from avsweep.orchestrator.stages.config import Configuration
from avsweep.search_spaces.loader import find_study, load_study


@pytest.mark.parametrize(
    ("recipe", "text", "invalid_suggestion"),
    [
        ("gaanet", "ablations: {a: {arms: {b: {seeds: 2}}}}", "did you mean 'seeds'"),
        ("gaanet", "ablations: {a: {arms: {b: {sead: 1}}}}", "'seeds'"),
        ("gaanet", "search: {serch: [], space: {train.lr: [0.1]}}", "'search.search'"),
        ("cfavss", "start: {weights: best.pt}", "'search.weights'"),
    ],
)
def test_suggested_key_is_valid_in_context(workspace, recipe, text, invalid_suggestion):
    with pytest.raises(BadInput) as raised:
        workspace.write_study(text, recipe).build_plan()
    assert invalid_suggestion not in str(raised.value)


def test_mapping_head_on_magnitudes_is_rejected_or_skipped(workspace):
    workspace.write_study("coarse: {model: {input: magnitude}}", "cfavss")
    with pytest.raises(BadInput, match="must predict the phase"):
        workspace.build_plan("coarse.model.output=spectrum")
    search = workspace.build_plan("search.space={coarse.model.output: [mask, spectrum]}").search
    outputs = [{"coarse.model.output": output} for output in ("mask", "spectrum")]
    assert list(map(search.allows_params, outputs)) == [True, False]


@pytest.mark.parametrize("level", ["parent", "speaker", "work"])
def test_non_utf8_directory_name_is_reported(workspace, level):
    name = os.fsdecode(b"caf\xe9")
    corpus = workspace.root / (name if level == "parent" else "data") / "corpus"
    source = workspace.write_study().build_plan().builder
    splits = source.get_index(source.base).splits.values()
    for clip in (clip for split_data in splits for clip in split_data.clips):
        directory = corpus / (clip.speaker + name * (level == "speaker"))
        directory.mkdir(parents=True, exist_ok=True)
        for file in (clip.audio, clip.mouth):
            (directory / os.path.basename(file.path)).symlink_to(file.path)  # noqa: PTH119
    workspace.work_directory = (
        workspace.root / name if level == "work" else workspace.work_directory
    )
    with pytest.raises(BadInput, match=r"caf\\xe9.*is not UTF-8"):
        workspace.build_plan(f"data.path={corpus}")


def test_released_preset_follows_the_authors_configuration():
    config = Configuration.from_preset("gaanet", "released", {"data.path": "x"})
    train = config.settings.train
    assert config.data.should_remix and config.settings.loss.kind == "snr"
    assert 0 <= train.steps_per_epoch * train.batch_size - 40_000 < train.batch_size
    assert (train.monitor, train.plateau_patience, train.stop_patience) == ("si_sdr", 10, 20)


def test_gaanet_study_reports_the_pesq_of_its_literature():
    assert "pesq_nb_raw" in load_study(find_study("gaanet-paper")).settings["evaluate.metrics"]
