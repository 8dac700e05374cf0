from pathlib import Path

import pytest
import torch

from avsweep.orchestrator import BadInput, load_model, load_tables
from avsweep.orchestrator.storage.stage_store import WEIGHTS

EXAMPLE = Path(__file__).parents[3] / "examples/stft_mask.py"
NETWORK = """
from torch import nn

class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(1, 2, 3, padding=1), nn.Conv1d(2, 1, 1)

    def forward(self, mixture, video):
        return self.second(self.first(mixture[:, None]))
"""
OWN_START = """
from pathlib import Path
from avsweep.trainables.recipe import Recipe, Training
from avsweep.trainables.recipes.baselines import avconvtasnet as base

class Settings(base.AVConvTasNetTaskSettings):
    start: Path

class Own(base.AVConvTasNetRecipe):
    settings_class = Settings
"""


def get_weights_path(plan, index=-1):
    return plan.builder.store.get_uri(plan.baseline.replicates[0].chain[index], WEIGHTS)


def assert_equal_weights(*paths):
    torch.testing.assert_close(*map(torch.load, paths), rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["iianet", "avconvtasnet", "avtfgridnet", "own", "cfavss"])
def test_each_recipe_starts_from_a_file(workspace, recipe):
    if recipe == "own":
        recipe = f"{workspace.write_modules(example=EXAMPLE.read_text())[0]}:StftMask"
    trained = get_weights_path(workspace.write_study(recipe=recipe).compute_stages())
    load_model(trained).save(exported := workspace.root / "exported.pt")
    sections = ["coarse.train", "refine.train"] if recipe == "cfavss" else ["train"]
    untrained = [f"{section}.epochs=0" for section in sections]
    for path in (trained, exported):
        plan = workspace.compute_stages(f"start.weights={path}", "seeds=[5]", *untrained)
        assert_equal_weights(get_weights_path(plan), trained)


def test_refiner_keeps_the_fine_tuned_coarse_stage(workspace):
    plan = workspace.write_study(recipe="cfavss").compute_stages()
    tuned = workspace.compute_stages(f"start.weights={get_weights_path(plan)}")
    coarse, final = (torch.load(get_weights_path(tuned, index)) for index in (0, 1))
    assert all(final[f"coarse.{name}"].equal(value) for name, value in coarse.items())
    original = torch.load(get_weights_path(plan, 0))
    assert not all(original[name].equal(value) for name, value in coarse.items())
    with pytest.raises(BadInput, match=r"start\.weights: .* lacks"):
        workspace.build_plan(f"start.weights={get_weights_path(plan, 0)}")
    workspace.build_plan(f"coarse.start.weights={get_weights_path(plan, 0)}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("repeats=4", "lacks"),
        ("repeats=2", "has the unknown"),
        ("hidden_channels=6", "wrong shape"),
    ],
)
def test_file_of_another_size_is_rejected(workspace, change, message):
    workspace.write_study("model: {repeats: 3}", "avconvtasnet")
    trained = get_weights_path(workspace.compute_stages())
    with pytest.raises(BadInput, match=message):
        workspace.build_plan(f"start.weights={trained}", f"model.{change}")


def test_external_network_starts_from_its_authors_checkpoint(workspace):
    (workspace.root / "checkout").mkdir()
    (workspace.root / "checkout/network.py").write_text(NETWORK)
    exec(NETWORK, namespace := {})
    expected = namespace["Network"]().state_dict()
    saved = {f"audio_model.{name}": value for name, value in expected.items()}
    torch.save({"state_dict": saved | {"loss.weight": torch.ones(1)}}, workspace.root / "a.ckpt")
    axes = "[batch, frame, height, width]"
    model = f"{{checkout: checkout, network: 'network:Network', video_axes: {axes}}}"
    workspace.write_study(f"model: {model}\nstart: {{weights: a.ckpt}}", "external")
    actual = torch.load(get_weights_path(workspace.compute_stages("train.epochs=0")))
    assert all(actual[f"network.wrapped.{name}"].equal(value) for name, value in expected.items())
    with pytest.raises(BadInput, match="needs a network that reads features"):
        workspace.build_plan("lips.front_end=none")


def test_arm_starts_from_a_finished_study(workspace):
    workspace.write_study(recipe="avconvtasnet").run_in_process()
    arm = "ablations.t.arms={pretrained: {start.study: study}}"
    assert workspace.run_in_process("name=tuned", "train.epochs=0", arm).complete
    (original,), (table,) = (
        load_tables(name, workspace.work_directory).values() for name in ("study", "tuned")
    )
    assert table.si_snri[1] == original.si_snri[0] != table.si_snri[0]

    def get_ids():
        search = "search={space: {train.lr: [0.1, 0.2]}}"
        plan = workspace.build_plan("name=tuned", "start.study=study", search)
        return plan.search.id, plan.provisional.placeholder_stages[0].id

    before = get_ids()
    workspace.run_in_process("train.lr=0.1")
    assert set(before).isdisjoint(get_ids())
    for overrides, message in [
        (["start.study=study"], "cannot start from itself"),
        (["name=b", "start.study=stuyd"], "no study called 'stuyd'"),
        (["name=b", "start={study: study, weights: a.pt}"], "got both"),
    ]:
        with pytest.raises(BadInput, match=message):
            workspace.build_plan(*overrides)


def test_users_own_start_setting_keeps_its_meaning(workspace):
    (module,) = workspace.write_modules(own=OWN_START)
    workspace.write_study("start: notes.txt", f"{module}:Own")
    ids = set()
    for text in ("one", "three"):
        (workspace.root / "notes.txt").write_text(text)
        ids.add(workspace.compute_stages().list_stages()[0].id)
    assert len(ids) == 2
