"""Tables with several test sets, untrained rows, cited figures and chosen columns."""

import csv
import io
import math
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from avsweep.reports import results as report_results
from avsweep.reports.builder import write_report
from avsweep.reports.content.findings import format_findings
from avsweep.reports.content.scores_table import build_scores_table
from avsweep.reports.content.tables import build_differences_table
from avsweep.reports.renderers.csv_tables import render_table_csv
from avsweep.reports.results import Arm, CitedRow, Run, Table
from avsweep.reports.statistics.intervals import compute_paired_difference, group_clips
from avsweep.reports.statistics.summary import summarize_table

TEXT = r"50% & \input{x} <b>_#"


@pytest.fixture(scope="module")
def results(simulation):
    sim = simulation()

    def add_test_set(arm):
        runs = [replace(r, further_scores={TEXT: sim.simulate_scores(5)}) for r in arm.runs]
        return replace(arm, runs=runs)

    def build_untrained_arm(name, kind, level):
        scores = sim.simulate_scores(level).drop(columns="si_snri_wrong_lips")
        runs = [Run(seed, "complete", scores=scores) for seed in sim.seeds]
        return Arm(name, {}, None, None, runs, kind=kind)

    arms = [
        build_untrained_arm("Mixture", "mixture", 30),
        replace(add_test_set(sim.build_arm("baseline", steps=400, trials=8)), name="Ours"),
        add_test_set(sim.build_arm("other", recipe="iianet", preset="small", steps=200, trials=0)),
        build_untrained_arm("files", "estimates", 12),
    ]
    cited = [CitedRow("Cited", f"={TEXT}", 7e5, None, {"first": {"si_snri": 99.5}})]
    table = Table(
        "main", "arms", [], [], arms, cited=cited, caption=TEXT, label=TEXT, deviation=True
    )
    return sim.build_results(
        replace(table, columns=["params", "si_snri", "pesq"]),
        test_sets=[report_results.TestSet(name) for name in ("first", TEXT)],
    )


def test_chosen_columns_are_grouped_and_only_measured_models_are_bold(results):
    summary = summarize_table(results.tables[0], results)
    table = build_scores_table(summary)
    assert table.groups == [("", 2), ("first", 2), (TEXT, 2)]
    names, _, first, _, second, _ = table.columns
    assert names.cells == ["Mixture", "Ours", "other", "files", "Cited†"]
    assert (first.bold, first.cells[-1], second.cells[3:]) == ({3}, "99.5", ["–", "–"])
    means = [run.scores.si_snri.mean() for run in results.tables[0].arms[1].runs]
    assert first.cells[1] == f"{np.mean(means):.2f} ± {np.std(means, ddof=1):.2f}"
    assert "±" not in first.cells[3]
    differences = build_differences_table(summary)
    assert differences.groups == [("", 1), ("first", 4), (TEXT, 4), ("", 1)]


def test_legend_names_a_labeled_baseline(results):
    table = replace(results.tables[0], columns=["si_snri", "delta"])
    caption = build_scores_table(summarize_table(table, results)).full_caption
    assert "Δ is the difference from “Ours”" in caption


def test_only_trained_arms_on_the_first_test_set_are_tested(results):
    summary = summarize_table(results.tables[0], results)
    mixture, _, other, files = summary.rows
    assert other.p_holm == other.differences["si_snri"].p  # the only one in Holm's correction
    assert math.isnan(files.p_holm) and files.differences["si_snri"].low > 1
    assert not mixture.differences and math.isnan(mixture.mean_rank)
    assert math.isnan(summary.further[0].rows[2].p_holm)
    assert "could have detected" in format_findings(summary)[1]
    rows = list(csv.DictReader(io.StringIO(render_table_csv(summary))))
    assert [row["arm"] for row in rows[2:4]] == ["baseline"] * 2 and len(rows) == 9
    assert (rows[-1]["source"], rows[-1]["p_holm"]) == (f"'={TEXT}", "")


def test_detectable_effect_is_detected_in_about_four_of_five_studies():
    rng, groups = np.random.default_rng(0), group_clips(np.arange(40), [[]] * 40)

    def simulate_difference(effect):
        scores = effect + rng.normal(0, 0.3, (8, 1)) + rng.normal(0, 0.1, (8, 40))
        return compute_paired_difference(scores, groups)

    effect = np.mean([simulate_difference(0).compute_detectable_effect(3) for _ in range(300)])
    assert 0.72 < np.mean([simulate_difference(effect).p < 0.05 / 3 for _ in range(500)]) < 0.86


def test_each_file_is_one_float_that_compiles_in_two_columns(results, program, tmp_path):
    write_report(results, tmp_path)
    files = sorted(tmp_path.glob("tables/*.tex"))
    assert [file.stem for file in files] == ["main-metrics", "main-seeds", "main"]
    assert all(file.read_text().count(r"\label{") == 1 for file in files)
    inputs = "".join(rf"\input{{tables/{file.name}}}" for file in files)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        rf"\begin{{document}}Text.{inputs}\end{{document}}"
    )
    command = [program("pdflatex"), "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "Overfull" not in log
    text = subprocess.check_output([program("pdftotext"), tmp_path / "paper.pdf", "-"], text=True)
    text = " ".join(text.split())
    assert text.count(r"50% & \input{x} <b>") >= 3  # the caption, the test set and the source
    assert "training steps, from 200 to 400" in text and "search trials, from 0 to 8" in text
    assert "<b>_#" not in (tmp_path / "report.html").read_text()
