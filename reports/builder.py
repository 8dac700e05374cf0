"""Assembles a report, and writes its files."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from .content.findings import format_caveats, format_findings
from .content.methods import format_methods
from .content.overview import format_failures, format_headlines, format_notices, format_search_line
from .content.scores_table import build_scores_table
from .content.tables import (
    FILE_SUFFIXES,
    build_differences_table,
    build_effects_table,
    build_seeds_table,
    build_trials_table,
)
from .document import Document, Section
from .figures import comparisons, curves, search
from .figures.audio_samples import build_audio_section
from .figures.speaker_embeddings import plot_speaker_embeddings
from .figures.style import use_paper_style
from .formatting import quote_name
from .renderers.csv_tables import render_table_csv, render_trials_csv
from .renderers.html_page import render_html_report
from .renderers.latex import make_latex_label, render_latex_table
from .renderers.markdown import render_markdown_report, render_markdown_table
from .results import Arm, StudyResults
from .statistics.summary import Summary, summarize_table

MAX_STEM_BYTES = 180
FORBIDDEN_CHARACTERS = re.compile(r'[<>:"/\\|?*]|^[. ]|[. ]$')
WINDOWS_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def write_report(results: StudyResults, directory: Path) -> None:
    """Write the reports, tables and figures of `results` into the empty `directory`."""
    stems = make_file_stems([table.name for table in results.tables])
    summaries = {
        s: summarize_table(table, results) for s, table in zip(stems, results.tables, strict=True)
    }
    document = build_document(results, summaries)
    texts = {
        "report.html": render_html_report(document),
        "report.md": render_markdown_report(document),
    }
    if results.best_yaml is not None:
        texts["best.yaml"] = results.best_yaml
    if results.search:
        texts["trials.csv"] = render_trials_csv(results.search)
    labels: set[str] = set()
    for (stem, summary), section in zip(summaries.items(), document.sections, strict=False):
        texts |= _render_table_files(stem, summary, document, section, labels)
    files = {name: text.encode() for name, text in texts.items()}
    files |= {f"figures/{p.name}.pdf": p.pdf for s in document.sections for p in s.figures}
    _write_files(files, directory)


def write_comparison(summary: Summary, notices: list[str], directory: Path) -> None:
    """Write the files of one table, without a report, into the empty `directory`."""
    section = _build_text_section(summary)
    document = Document(section.title, "", notices, [], [section], [], {})
    texts = _render_table_files(summary.table.name, summary, document, section, set())
    _write_files({name: text.encode() for name, text in texts.items()}, directory)


def _render_table_files(
    stem: str, summary: Summary, document: Document, section: Section, used_labels: set[str]
) -> dict[str, str]:
    """Return a table's files by name, and add its LaTeX label to `used_labels`."""
    texts = {
        f"tables/{stem}.csv": render_table_csv(summary),
        f"tables/{stem}.md": render_markdown_table(document, section),
    }
    label = make_latex_label(summary.table.label or f"tab:{stem}")
    label = next(n for n in _iter_numbered_names(label) if n not in used_labels)
    for text_table in section.text_tables:
        suffix = text_table.file_suffix
        notes = [] if suffix else document.notices + section.notes
        texts[f"tables/{stem}{suffix}.tex"] = render_latex_table(text_table, label + suffix, notes)
        used_labels.add(label + suffix)
    return texts


def _write_files(files: dict[str, bytes], directory: Path) -> None:
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def build_document(results: StudyResults, summaries: dict[str, Summary]) -> Document:
    """Assemble the report. `summaries` is keyed by file stem; its sections come first, in order."""
    arms = _list_distinct_arms(results)
    if summaries:  # the methods section names the tables' primary metric
        results = replace(results, metrics=next(iter(summaries.values())).metrics)
    with use_paper_style():
        sections = [
            *(_build_table_section(summary, stem) for stem, summary in summaries.items()),
            _build_search_section(results),
            _build_speaker_section(arms),
            build_audio_section(arms),
        ]
    return Document(
        title=results.name,
        subtitle=f"{results.recipe}, preset {results.preset}, on {results.data.name}",
        notices=format_notices(results),
        headlines=format_headlines(results, list(summaries.values())),
        sections=[section for section in sections if section],
        failures=format_failures(results),
        methods=format_methods(results),
    )


def _build_text_section(summary: Summary) -> Section:
    builders = (build_scores_table, build_differences_table, build_effects_table, build_seeds_table)
    return Section(
        title=summary.table.name,
        findings=format_findings(summary),
        text_tables=[text_table for build in builders if (text_table := build(summary))],
        notes=format_caveats(summary),
    )


def _build_table_section(summary: Summary, stem: str) -> Section:
    figures = [
        comparisons.plot_forest(summary, stem),
        *curves.plot_setting_curves(summary, stem),
        comparisons.plot_cost(summary, stem),
        comparisons.plot_by_ratio(summary, stem),
        comparisons.plot_by_video_condition(summary, stem),
        comparisons.plot_wrong_lips(summary, stem),
        *curves.plot_post_hoc_curves(summary, stem),
        curves.plot_learning_curves(summary, stem),
    ]
    return replace(_build_text_section(summary), figures=[figure for figure in figures if figure])


def _build_search_section(results: StudyResults) -> Section | None:
    if results.search is None:
        return None
    text_table = build_trials_table(results.search)
    retuned_lines = [
        format_search_line(s, f"Search for {quote_name(n)}") for n, s in results.retuned.items()
    ]
    plot_functions = (search.plot_history, search.plot_importances, search.plot_pareto_front)
    return Section(
        title="Search",
        findings=[format_search_line(results.search), *retuned_lines],
        text_tables=[text_table] if text_table else [],
        figures=[figure for plot in plot_functions if (figure := plot(results.search))],
    )


def _build_speaker_section(arms: list[Arm]) -> Section | None:
    figure = plot_speaker_embeddings(arms)
    return Section("Speakers", figures=[figure]) if figure else None


def _list_distinct_arms(results: StudyResults) -> list[Arm]:
    """Return the baseline, followed by the other arms of each table."""
    has_several_tables = len(results.tables) > 1
    baselines = [arm for table in results.tables for arm in table.arms if arm.is_baseline]
    return baselines[:1] + [
        replace(arm, name=f"{table.name}: {arm.name}") if has_several_tables else arm
        for table in results.tables
        for arm in table.arms
        if not arm.is_baseline and arm.kind == "trained"
    ]


def make_file_stems(names: list[str]) -> list[str]:
    """Return stems that are valid on Linux, macOS and Windows, and distinct ignoring case."""
    stems = [_sanitize_name(name) for name in names]
    taken = set()
    # Names that needed no sanitizing are assigned first, so they stay unchanged.
    for i in sorted(range(len(names)), key=lambda i: stems[i] != names[i]):
        stems[i] = next(
            s for s in _iter_numbered_names(stems[i]) if taken.isdisjoint(_list_stems(s))
        )
        taken.update(_list_stems(stems[i]))
    return stems


def _iter_numbered_names(name: str) -> Iterator[str]:
    return chain([name], (f"{name}-{number}" for number in count(2)))


def _list_stems(stem: str) -> list[str]:
    """Return the case-folded stems of all files of the table with `stem`."""
    return [_fold_case(stem + suffix) for suffix in ("", *FILE_SUFFIXES)]


def _fold_case(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).casefold()


def _sanitize_name(name: str) -> str:
    stem = "".join("_" if unicodedata.category(c).startswith("C") else c for c in name)
    stem = FORBIDDEN_CHARACTERS.sub("_", stem.encode()[:MAX_STEM_BYTES].decode(errors="ignore"))
    return f"_{stem}" if not stem or WINDOWS_DEVICE_NAME.match(stem) else stem
