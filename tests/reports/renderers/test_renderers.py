import csv
import io
import subprocess
import sys
from dataclasses import replace

import pytest
from rich.cells import cell_len
from rich.console import Console

from avsweep.reports.builder import make_file_stems
from avsweep.reports.content.scores_table import build_scores_table
from avsweep.reports.renderers.csv_tables import render_table_csv, render_trials_csv
from avsweep.reports.renderers.terminal import render_terminal
from avsweep.reports.statistics.summary import summarize_table


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def render_to_text(results):
    console = Console(width=80, file=io.StringIO())
    console.print(render_terminal(results))
    return console.file.getvalue()


def test_table_csv_has_documented_columns_at_full_precision(simulation):
    sim = simulation()
    results = sim.build_results(sim.build_component_table())
    summary = summarize_table(results.tables[0], replace(results, metrics=results.metrics[::2]))
    text = render_table_csv(summary)
    assert text.splitlines()[0] == (
        "arm,model.gga,model.amf,seeds,params,macs,p_holm,si_snri_wrong_lips,"
        "si_snri,si_snri_delta,si_snri_low,si_snri_high,pesq,pesq_delta,pesq_low,pesq_high"
    )
    baseline, neither, *_ = parse_csv(text)
    assert [baseline[c] for c in ("arm", "model.gga", "seeds")] == ["baseline", "true", "3"]
    assert [c for c, cell in baseline.items() if not cell] == [
        "p_holm",
        *(f"{m}_{end}" for m in ("si_snri", "pesq") for end in ("delta", "low", "high")),
    ]
    assert neither["model.amf"] == "false"
    assert float(neither["pesq_low"]) == summary.rows[1].differences["pesq"].low < 0


def test_csv_text_is_never_a_formula(hostile_results, hostile_names):
    rows = parse_csv(render_table_csv(summarize_table(hostile_results.tables[0], hostile_results)))
    assert [row["arm"] for row in rows[1:]] == ["'=1+1", *hostile_names[1:4], "'@home", "'-minus"]
    assert [row["model.kind"] for row in rows[:3]] == ["'-minus", "null", "[1, 2]"]


@pytest.mark.parametrize("pareto", [False, True])
def test_trials_csv_has_documented_columns(simulation, pareto):
    search = simulation().build_search(pareto=pareto)
    rows = parse_csv(render_trials_csv(search))
    assert list(rows[0]) == ["trial", "state", *search.keys, "objective"] + ["objective_2"] * pareto
    assert float(rows[0]["train.lr"]) == search.trials["train.lr"][0]
    assert [(r["model.gga"], r["model.n1"]) for r in rows[:2]] == [("true", "3"), ("false", "")]
    assert (rows[2]["state"], rows[2]["objective"]) == ("pruned", "")


def test_ordinary_table_names_stay_and_others_become_safe_and_distinct():
    ordinary = ["loss weights", "消融", "v1.2", "a_b"]
    stems = make_file_stems(["a/b", "../x", "CON", "", "长" * 200, "长" * 201, *ordinary])
    assert stems[-4:] == ordinary
    assert stems[:4] == ["a_b-2", "_._x", "_CON", "_"]
    assert stems[4] != stems[5]
    assert len(stems[5].encode()) < 200
    assert make_file_stems(["depth", "Depth"]) == ["depth", "Depth-2"]
    assert make_file_stems(["main", "main-seeds"]) == ["main", "main-seeds-2"]


def test_terminal_fits_80_columns_without_truncation(hostile_results):
    arms = [replace(a, name=a.name * 9) for a in hostile_results.tables[0].arms]
    table = replace(hostile_results.tables[0], arms=arms)
    text = render_to_text(replace(hostile_results, tables=[table]))
    assert max(map(cell_len, text.splitlines())) <= 80
    summary = summarize_table(table, hostile_results)
    columns = build_scores_table(summary).columns
    assert all(cell in text for c in columns if c.align == "right" for cell in c.cells)


def test_terminal_shows_notices(hostile_results):
    data = replace(hostile_results.data, synthetic=True, test_speakers_seen=True)
    text = render_to_text(replace(hostile_results, data=data, finished=False))
    assert "\x1b" not in text
    for phrase in (
        "[bold]*中文*",
        "Partial report",
        "synthetic",
        "seen in training",
        "Search: 12 of 12 trials",
        "on validation, against its training target, over 3 seeds:",
        "Wrong-lips control",
        "reverberant reference",
        "Failed: “=1+1” seed 0. <script>",
        "Diverged: trial 4 and trial 9",
    ):
        assert phrase in text


def test_model_that_ignores_video_is_flagged(simulation):
    sim = simulation()
    results = sim.build_results(sim.build_named_table({}))
    assert "no use of the video" not in " ".join(render_to_text(results).split())
    for run in results.tables[0].arms[0].runs:
        run.scores["si_snri_wrong_lips"] = run.scores["si_snri"]
    assert "no use of the video" in " ".join(render_to_text(results).split())


def test_terminal_imports_nothing_slow():
    code = "import sys, avsweep.reports.renderers.terminal; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "sklearn", "scipy.stats", "torch"} & set(loaded)
