import base64
import io
import re
import subprocess
import warnings
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
import soundfile
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright
from rich.console import Console

from avsweep.reports.builder import write_report
from avsweep.reports.content.overview import format_headlines, format_search_line
from avsweep.reports.figures import audio_samples
from avsweep.reports.figures.search import is_on_pareto_front
from avsweep.reports.formatting import to_single_line
from avsweep.reports.renderers.terminal import render_terminal
from avsweep.reports.results import Metric, Run

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def build_report(results, directory):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("error", RuntimeWarning)
        write_report(results, directory)
        Console(file=io.StringIO()).print(render_terminal(results))
    return directory


def list_figure_kinds(directory):
    return {path.stem.rpartition("-")[2] for path in directory.glob("figures/*.pdf")}


@pytest.fixture(scope="module")
def report(hostile_results, tmp_path_factory):
    return build_report(hostile_results, tmp_path_factory.mktemp("study") / "report")


def test_report_directory_contains_every_output(report, hostile_results):
    assert [path.name for path in report.parent.iterdir()] == ["report"]
    files = {"report.html", "report.md", "best.yaml", "trials.csv", "tables", "figures"}
    assert {path.name for path in report.iterdir()} == files
    assert (report / "best.yaml").read_text() == hostile_results.best_yaml
    assert sorted(path.suffix for path in report.glob("tables/*")) == [".csv", ".md", *[".tex"] * 3]
    assert list_figure_kinds(report) == {
        *("effects", "cost", "ratio", "damage", "lips", "posthoc1", "learning"),
        *(
            "search_history",
            "search_importances",
            "search_pareto",
            "speaker_tokens",
            "spectrograms",
        ),
    }
    assert all(path.read_bytes().startswith(b"%PDF") for path in report.glob("figures/*"))


def test_markdown_escapes_names_and_links_resolve(report, hostile_names):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    lines = [t.children for t in parser.parse((report / "report.md").read_text()) if t.children]
    assert {to_single_line(name) for name in hostile_names} <= {
        t[0].content for t in lines if len(t) == 1
    }
    tokens = [token for line in lines for token in line]
    assert not {"html_inline", "em_open", "code_inline"} & {token.type for token in tokens}
    links = {report / unquote(t.attrs["href"]) for t in tokens if t.type == "link_open"}
    assert links == set(report.glob("figures/*"))


def test_figures_escape_names(report, hostile_names):
    frames = re.findall(r'image/svg\+xml;base64,([^"]+)', (report / "report.html").read_text())
    with_legend = base64.b64decode(frames[1]).decode()
    assert ">_a|b 50% &amp; $x^$ #{c}~\\d</text>" in with_legend
    assert "中文" in with_legend


@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx,amssymb"])
def test_latex_compiles(report, program, packages, tmp_path):
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
        + "\n"
        + "".join(path.read_text() for path in report.glob("tables/*.tex"))
        + r"\end{document}"
    )
    command = [program("pdflatex"), "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, run.stdout
    text = subprocess.check_output(
        [program("pdftotext"), "paper.pdf", "-"], cwd=tmp_path, text=True
    )
    for phrase in ("<script>alert(1)</script>", "50% & $x", "U+4E2D U+6587"):
        assert phrase in text
    assert "graphicx" not in packages or "Overfull" not in run.stdout


def test_html_report_works_offline(report, program, hostile_names):
    address, requests, errors = (report / "report.html").as_uri(), [], []
    chromium = program("chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS).new_page()
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda message: errors.append(message))
        page.goto(address)
        assert page.inner_text("h1") == hostile_names[1]
        assert {to_single_line(n) for n in hostile_names} <= set(
            page.locator("td").all_inner_texts()
        )
        assert page.locator("script").count() == 0
        assert page.locator(".figure img").count() == 11
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.locator("audio").count() == 3 * (2 + 7)
        page.click("h1")  # a browser plays sound only after a gesture
        played = page.locator("audio").last.evaluate("a => a.play().then(() => a.duration)")
        assert played == pytest.approx(0.5)
    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [address]


def test_report_of_unfinished_search(simulation, tmp_path):
    sim = simulation()
    search = sim.build_search()
    search = replace(search, trials=search.trials[:0], winner=None, importances={})
    build_report(sim.build_results(search=search, finished=False, best_yaml=None), tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"report.html", "report.md", "trials.csv"}
    assert "Partial report" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("study_trial", "contains_study_values", "expected"),
    [
        (0, True, "Its gain over trial 0, the study's own settings, is 1.5."),
        (0, False, "the point nearest to the study's own settings, is 1.5."),
        (1, True, "so the gain over them is 0."),
        (2, True, "on validation."),  # stopped on request
    ],
)
def test_search_line_gives_the_gain(simulation, study_trial, contains_study_values, expected):
    search = simulation().build_search(trials=3)
    search.trials["objective"] = [7.0, 8.5, None]
    search = replace(
        search, winner=1, study_trial=study_trial, contains_study_values=contains_study_values
    )
    assert format_search_line(search).endswith(expected)


@pytest.mark.parametrize(
    ("keys_at_bounds", "hint"),
    [
        ([], ""),
        (
            ["train.lr"],
            " It lies at a bound of the range of lr, so a wider range may score higher.",
        ),
    ],
)
def test_headlines_give_the_winners_settings(simulation, keys_at_bounds, hint):
    sim = simulation()
    search = replace(sim.build_search(trials=2), winner=1, keys_at_bounds=keys_at_bounds)
    search.trials["train.lr"] = [0.001, 0.02]
    lines = format_headlines(sim.build_results(search=search), [])
    assert lines[1] == f"Its settings are lr=0.02 and gga=off.{hint}"


def test_report_of_table_without_scores(simulation, tmp_path):
    sim = simulation()
    table = replace(sim.build_component_table(), rechosen=["fusion.alpha"])
    for arm in table.arms:
        arm.values["fusion.alpha"] = None
        arm.runs[:] = [Run(0, "pending"), Run(1, "complete"), Run(2, "failed", "Out of memory.")]
    build_report(sim.build_results(table, finished=False), tmp_path)
    baseline = (tmp_path / "tables/components.csv").read_text().splitlines()[1]
    assert baseline.rstrip(",") == "baseline,true,true,,0,3663000,21978000000"
    assert "| baseline | pending | no scores | failed |" in (tmp_path / "report.md").read_text()
    assert "Partial report" in (tmp_path / "tables/components.tex").read_text()
    assert list_figure_kinds(tmp_path) == set()


def test_report_of_arms_that_finish_before_baseline(simulation, tmp_path):
    sim = simulation()
    table = sim.build_grid({"model.n1": [1, 2, 3]}, lambda n1: n1, design="vary")
    runs = table.arms[0].runs
    runs[:] = [Run(run.seed, "running", curves=run.curves[: run.seed]) for run in runs]
    build_report(sim.build_results(table, finished=False), tmp_path)
    assert list_figure_kinds(tmp_path) == {"setting1", "cost", "ratio", "lips", "learning"}
    assert not re.search(r"\bnan\b", (tmp_path / "report.md").read_text())


@pytest.mark.parametrize("referenced_mixtures", [0, 10])
def test_report_of_scenes_without_reference(simulation, tmp_path, referenced_mixtures):
    sim = simulation(damage=["blur"])
    table = sim.build_named_table({"a": -2})
    for scores in (run.scores for arm in table.arms for run in arm.runs):
        scores["referenced"] = scores["mixture"] < referenced_mixtures
        needing = ["si_snri", "sdri", "pesq", "si_snri_wrong_lips", "ratio_db"]
        scores.loc[~scores["referenced"], needing] = np.nan
    build_report(sim.build_results(table), tmp_path)
    text, lacking = (tmp_path / "report.md").read_text(), 48 - 2 * referenced_mixtures
    row = pd.read_csv(tmp_path / "tables/arms.csv").iloc[0]
    clean = pd.concat(run.scores for run in table.arms[0].runs).query("condition == 'clean'")
    expected = [3, clean["cer"].mean(), clean["pesq"].mean()]
    assert [row.seeds, row.cer, row.pesq] == pytest.approx(expected, nan_ok=True)
    assert f"need none: {lacking} of 48 clips" in text
    assert f"{lacking} clips for PESQ" in text
    assert not re.search(r"\bnan\b", text)
    lead, more = ("SI-SNRi", {"ratio", "lips"}) if referenced_mixtures else ("CER", set())
    assert re.search(rf"costs .* in {lead}", text)
    assert f"Significance is claimed only for {lead}" in text
    assert ("no wrong-lips control" in text) == (not referenced_mixtures)
    assert list_figure_kinds(tmp_path) == {"effects", "cost", "damage", "learning", *more}


def test_user_metric_keeps_name_label_and_model(simulation, tmp_path):
    sim, name = simulation(), "my_pkg.mod:pesq"
    table = sim.add_media(sim.build_named_table({"a": -1}))
    for run in (run for arm in table.arms for run in arm.runs):
        run.scores[name], run.post_hoc[name] = run.scores["pesq"], run.post_hoc["si_snri"]
    table = replace(table, arms=[replace(a, audio_samples=[], embeddings=None) for a in table.arms])
    metric = Metric(name, "PESQ@16k (wb)", "", True, 2, "Mine", model="lab/mos_2")
    build_report(sim.build_results(table, metrics=[metric]), tmp_path)
    assert pd.read_csv(tmp_path / "tables/arms.csv")[f"{name}_delta"][1] < 0
    assert "PESQ@16k (wb): scored by lab/mos_2." in (tmp_path / "report.html").read_text()
    assert r"PESQ@16k (wb): scored by lab/mos\_2." in (tmp_path / "tables/arms.tex").read_text()
    assert {kind for kind in list_figure_kinds(tmp_path) if "posthoc" in kind} == {"posthoc1"}


def test_methods_state_what_ran(report):
    methods = (report / "report.md").read_text().partition("## Methods")[2]
    for fact in (
        "fingerprint 2abc2abc2abc",
        "No test speaker was seen in training",
        "3 seeds (0, 1, 2)",
        "20 complete and 1 failed",
        "seed 1000, which no table uses",
        "2 trials ended early",
        "PESQ: Wide-band",
        "standard order",
        "2.0 h",
        "0123abc",
    ):
        assert fact in methods


def test_audio_size_and_level_are_bounded(simulation, monkeypatch):
    monkeypatch.setattr(audio_samples, "MAX_TOTAL_SECONDS", 6)
    sim = simulation()
    arms = sim.add_media(sim.build_component_table()).arms
    median, best, worst = arms[0].audio_samples
    arms[0].audio_samples[:] = [
        replace(median, estimate=median.estimate * 1e4),
        replace(best, estimate=best.estimate * np.nan),
        worst,
    ]
    section = audio_samples.build_audio_section(arms)
    assert len(section.gallery.rows) == 4
    assert "leaves out 2 arms" in section.notes[-1]
    peaks = [
        np.abs(soundfile.read(io.BytesIO(c.flac))[0]).max() for c in section.gallery.rows[2][1]
    ]
    assert peaks == pytest.approx([0.8, 0, 0.8], abs=1e-3)


def test_pareto_front_excludes_dominated_trials():
    merits = np.array([[1, 3], [2, 2], [2, 2], [2, 1], [0, 0]])
    assert is_on_pareto_front(merits).tolist() == [True, True, True, False, False]
