"""Several recipes, test sets and kinds of row in one table, from the study file to the report."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile

from avsweep.orchestrator import load_model, load_tables
from avsweep.orchestrator.planning.study_plan import StudyPlan
from avsweep.orchestrator.stages.builder import StageBuilder
from avsweep.search_spaces.errors import BadInput
from avsweep.search_spaces.loader import load_study

STUDY = """
label: Ours
seeds: 2
data.test_mixtures: 3
train.epochs: 1
evaluate.test_sets:
  clean: {}
  SNR 0.5: {noise: simulated, snr_db: [0.5, 0.5], talkers: [0, 1, 0]}
ablations:
  main:
    mixture_row: true
    arms: {conv: {recipe: avconvtasnet, train.epochs: 2}}
"""
ESTIMATES = "ablations.main.arms.files={estimates: {SNR 0.5: %s}, params: 1e6}"
CITED = "ablations.main.cited={Other: {source: '=Doe, 2024', scores: {clean: {si_snri: 14.9}}}}"


@pytest.fixture(scope="module")
def study(create_workspace):
    """A finished study, with the estimates of its arm `conv` for seed 0 in `estimates`."""
    study = create_workspace().write_study(STUDY)
    study.compute_stages()
    study.run()
    study.run_command("export-mixtures", study.file, "--out", "exported", "--test-set", "SNR 0.5")
    model = load_model("study", study.work_directory, arm="conv", seed=0)
    (study.root / "estimates").mkdir()
    for name in pd.read_csv(study.root / "exported" / "manifest.csv", dtype={"name": str}).name:
        mixture, rate = soundfile.read(study.root / "exported" / "mixtures" / f"{name}.wav")
        (estimate,) = model.separate(
            mixture, [np.load(study.root / "exported/mouths" / f"{name}.npy")]
        )
        soundfile.write(study.root / "estimates" / f"{name}.wav", estimate, rate, "FLOAT")
    return study


@pytest.mark.slow
def test_added_rows_and_test_sets_train_nothing_and_reach_every_format(study):
    trainings = study.read_finish_times()
    additions = [ESTIMATES % (study.root / "estimates"), CITED, "ablations.main.caption=50% & more"]
    additions += ["evaluate.test_sets.room.rirs=simulated"]
    plan = study.compute_stages(*additions)
    study.run(*additions)
    assert study.read_finish_times() == trainings

    table = load_tables("study", study.work_directory)["main"].set_index(["arm", "test_set"])
    assert list(table.index.unique("arm")) == ["Mixture", "baseline", "conv", "files", "Other"]
    assert list(table.loc["conv"].index) == ["clean", "SNR 0.5", "room"]
    assert table.loc["conv"].si_snri.nunique() == 3 and table.loc["conv"].si_snri_low.notna().all()
    assert table.p_holm.dropna().index.tolist() == [("conv", "clean")]
    assert (table.loc["Mixture"].si_snri == 0).all()
    assert table.steps.dropna().groupby("arm").max().to_dict() == {"baseline": 2, "conv": 4}
    assert table.loc[("Other", "clean"), ["si_snri", "source"]].tolist() == [14.9, "=Doe, 2024"]
    assert table.loc["files"].si_snri.notna().tolist() == [False, True, False]
    own_test = plan.tables[0].rows[1].variant.replicates[0].tests["SNR 0.5"]
    expected = plan.builder.store.read_result(own_test)["means"][0]["si_snri"]
    assert table.si_snri["files", "SNR 0.5"] == pytest.approx(expected, abs=1e-4)

    report = study.work_directory / "study" / "report"
    latex = (report / "tables" / "main.tex").read_text()
    assert r"\caption{50\% \& more}\label{tab:main}" in latex and "\nOurs & " in latex
    study.run_command("report", "study", "--out", "again")
    assert (study.root / "again" / "tables" / "main.tex").read_text() == latex
    shutil.copy(report / "best.yaml", study.root)
    best = StudyPlan(
        StageBuilder(load_study(study.root / "best.yaml"), plan.builder.work_directory, None)
    )
    assert all(map(plan.builder.store.is_done, best.list_stages()))
    assert list(best.baseline.replicates[0].tests) == ["clean", "SNR 0.5", "room"]


@pytest.mark.slow
def test_missing_short_and_foreign_estimates_are_rejected(study, tmp_path):
    directory = shutil.copytree(study.root / "estimates", tmp_path / "estimates")
    with pytest.raises(BadInput, match="contains none of the 6 estimates"):
        study.build_plan((ESTIMATES % directory).replace("SNR 0.5", "clean"))
    with pytest.raises(BadInput, match="unknown test set 'noisy'"):
        study.build_plan((ESTIMATES % directory).replace("SNR 0.5", "noisy"))
    missing, short, *_ = sorted(directory.iterdir())
    missing.unlink()
    soundfile.write(short, np.ones(100), 16_000)
    causes = rf"(?s){re.escape(str(missing))}: is missing.*{short.name}: has the wrong length, 100 "
    with pytest.raises(BadInput, match=causes):
        study.build_plan(ESTIMATES % directory)


@pytest.mark.slow
def test_export_refuses_a_directory_with_another_test_set(study):
    result = study.run_command("export-mixtures", study.file, "--out", "exported", status=2)
    assert "is not of this test set" in result.stderr


@pytest.mark.slow
def test_compare_pairs_the_baselines_on_their_common_test_set(study):
    other = ["name=other", "recipe=avconvtasnet", "train.epochs=2", "label=Conv", "ablations=null"]
    other += ["evaluate.test_sets.clean=null"]
    study.compute_stages(*other)
    study.run(*other)
    assert "Conv" in study.run_command("compare", "study", "other", "--out", "compared").stdout
    compared = pd.read_csv(study.root / "compared" / "comparison.csv")
    assert compared[["arm", "test_set"]].to_numpy().tolist() == [
        ["Ours", "SNR 0.5"],
        ["Conv", "SNR 0.5"],
    ]
    table, columns = study.read_csv("tables/main.csv"), ["si_snri", "si_snri_low", "si_snri_high"]
    expected = table.query("arm == 'conv' and test_set == 'SNR 0.5'")[columns]
    assert compared[columns].iloc[1].tolist() == pytest.approx(expected.iloc[0].tolist())
    assert 0 < compared.p_holm[1] <= 1

    study.compute_stages(*other, "data.test_mixtures=2")
    study.run(*other, "data.test_mixtures=2")
    result = study.run_command("compare", "study", "other", status=2)
    assert "not scored on the same clips" in result.stderr
