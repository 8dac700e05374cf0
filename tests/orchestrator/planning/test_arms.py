import pytest

from avsweep.orchestrator.storage.study_store import Trial
from avsweep.search_spaces.errors import BadInput


def get_rows(plan, table=0):
    return {row.name: row for row in plan.tables[table].rows}


def test_arm_inherits_data_lips_and_train_but_no_model_or_loss(workspace):
    workspace.write_study("""
data.segment_seconds: 0.6
lips: {features: 6}
model: {window: 128}
loss: {kind: snr}
train: {lr: 0.5, epochs: 1}
ablations:
  main:
    arms:
      conv: {recipe: avconvtasnet, train.epochs: 3}
      staged: {recipe: cfavss, train.lr: 0.25, refine.train.lr: 0.125}
      larger: {preset: small}
""")
    plan = workspace.build_plan()
    conv, staged, larger = (get_rows(plan)[n].config for n in ("conv", "staged", "larger"))
    for config in (conv, staged, larger):
        assert (config.data, config.evaluate) == (
            plan.builder.base.data,
            plan.builder.base.evaluate,
        )
        assert config.values["lips.features"] == 6
    assert (conv.values["model.window"], conv.values["loss.kind"]) == (256, "si_snr")
    assert (conv.values["train.lr"], conv.values["train.epochs"]) == (0.5, 3)
    train_sections = [training.settings.train for training in staged.trainings]
    assert [(train.lr, train.epochs) for train in train_sections] == [(0.25, 1), (0.125, 1)]
    assert (larger.values["model.window"], larger.values["train.steps_per_epoch"]) == (512, 100)


def test_staged_baseline_passes_on_the_values_of_its_first_stage(workspace):
    text = "coarse.train.lr: 0.5\nrefine.train.lr: 0.25\nablations.t: {arms.g: {recipe: gaanet}}"
    assert (
        get_rows(workspace.write_study(text, "cfavss").build_plan())["g"].config.values["train.lr"]
        == 0.5
    )


def test_iianet_shares_the_training_of_gaanet_without_both_components(workspace):
    workspace.write_study("""
ablations:
  main: {vary: {recipe: [gaanet, iianet]}}
  parts: {arms: {neither: {model.gga: false, model.amf: false}}}
""")
    plan = workspace.build_plan()
    assert list(get_rows(plan)) == ["baseline", "recipe=iianet"]
    assert get_rows(plan)["recipe=iianet"].variant is get_rows(plan, 1)["neither"].variant


def test_other_recipe_inherits_no_search_result_and_retunes_its_own_keys(workspace):
    workspace.write_study("""
search: {trials: 1, space: {train.lr: [0.5], model.n1: [2]}}
ablations:
  fixed: {arms: {conv: {recipe: avconvtasnet}, same: {model.gga: false}}}
  tuned: {retune: true, arms: {grid: {recipe: avtfgridnet}, staged: {recipe: cfavss}}}
""")
    plan = workspace.build_plan()
    assert any(s.recipe == "avconvtasnet" for s in plan.provisional.search_independent_stages)
    plan.search.trials.append(Trial(0, {"train.lr": 0.5, "model.n1": 2}))
    plan.search.trials[0].state, plan.search.trials[0].objectives = "complete", [1.0]
    plan.refresh()
    rates = {name: row.config.values["train.lr"] for name, row in get_rows(plan).items()}
    assert rates == {"baseline": 0.5, "conv": 1e-3, "same": 0.5}
    assert {name: s.space.keys for name, s in plan.retuned.items()} == {"tuned/grid": ["train.lr"]}
    assert list(get_rows(plan, 1)) == ["baseline", "staged"]  # `grid` waits for its search


def test_training_data_changes_only_the_training_split(workspace):
    workspace.write_study("""
data.noise: simulated
ablations:
  t: {vary: {data.training: {fraction: [0.5, 1], noise: [null, simulated], talkers: [[0, 1, 0]]}}}
""")
    rows = get_rows(workspace.build_plan())
    assert list(rows) == ["fraction=0.5", "baseline", "noise=none", "talkers=[0.0, 1.0, 0.0]"]
    tests = [row.variant.replicates[0].test for row in rows.values()]
    assert len({str(test.upstream[0].spec["train"]) for test in tests}) == 4
    assert len({str([t.spec["data"], t.upstream[0].spec["validation"]]) for t in tests}) == 1


def test_paths_are_abbreviated_in_row_names(workspace, shared):
    workspace.write_study(f"ablations.t: {{vary.data.training.rirs: ['{shared}/data/rirs']}}")
    assert list(get_rows(workspace.build_plan())) == ["baseline", "rirs=rirs"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("arms: {a: {recipe: iianet, data.test_mixtures: 3}}", "changes which clips are scored"),
        ("arms: {a: {recipe: cfavss, data.noise: simulated}}", "use data.training"),
        ("arms: {a: {recipe: iianet, evaluate.reference: dry}}", "changes which clips are scored"),
        ("arms: {a: {evaluate.test_sets.b.noise: simulated}}", "applies to the whole study"),
        ("arms: {a: {recipe: iianett}}", "did you mean 'iianet'"),
        ("arms: {a: {recipe: 3}}", "expected names"),
        ("arms: {a: {recipe: avconvtasnet, model.gga: false}}", "unknown setting 'model.gga'"),
        ("arms: {a: {recipe: external}}", "needs model.checkout"),
        ("arms: {a: {data.training.fraction: 0.001}}", "1 clip at fraction=0.001"),
        ("arms: {a: {estimates: out, train.lr: 1}}", "unknown setting 'train.lr'"),
        ("arms: {a: {estimates: {x: out}}}", "has no evaluate.test_sets"),
        ("vary: {estimates: [out]}", "only be set in arms"),
        ("mixture_row: true, columns: [sdri]", "'sdri' is neither in evaluate.metrics"),
        ("mixture_row: true, columns: [params]", "at least one of the metrics"),
        ("cited: {a: {source: s, scores: {pesq: 3}}}", "no column for the metric 'pesq'"),
        ("cited: {a: {scores: {si_snri: 3}}}", "source is missing"),
    ],
)
def test_invalid_table_is_rejected_with_its_cause(workspace, text, message):
    with pytest.raises(BadInput, match=message):
        workspace.write_study(f"ablations: {{t: {{{text}}}}}").build_plan()


def test_recipe_without_the_preset_is_rejected(workspace):
    workspace.write_study("ablations.t: {arms.a: {recipe: cfavss}}")
    with pytest.raises(BadInput, match="cfavss has no preset 'released'"):
        workspace.build_plan("preset=released", "lips.front_end=small")


def test_noise_of_a_test_set_may_not_be_in_training(workspace, shared):
    (copy := workspace.root / "copy").mkdir()
    for file in (shared / "data" / "rirs").iterdir():
        (copy / file.name).symlink_to(file)
    workspace.write_study(f"evaluate.test_sets.noisy.noise: {shared}/data/rirs")
    workspace.build_plan(f"data.training.noise={shared}/data/rirs")
    for number, file in enumerate(list(copy.iterdir()) * 4):  # some copy of each is in training
        (copy / f"{number}.wav").symlink_to(file)
    with pytest.raises(BadInput, match="is used in test, and in training from"):
        workspace.build_plan(f"data.training.noise={copy}")


def test_grid_cell_of_the_baseline_recipe_keeps_its_model_settings(workspace):
    text = "model.window: 128\nablations.t: {grid: {recipe: [gaanet, iianet], train.lr: [0.5]}}"
    rows = get_rows(workspace.write_study(text).build_plan())
    windows = {name: row.config.values["model.window"] for name, row in rows.items()}
    assert windows == {"baseline": 128, "lr=0.5": 128, "recipe=iianet lr=0.5": 256}
