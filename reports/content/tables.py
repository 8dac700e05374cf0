"""Builds the tables that accompany a table of scores, and the table of trials."""

from ..formatting import (
    MISSING,
    format_fixed,
    format_metric_label,
    format_p_value,
    format_setting,
    format_significant,
    get_key_labels,
)
from ..results import Search, get_objective_columns
from ..statistics.summary import Summary
from .findings import format_difference, format_effect_label
from .scores_table import build_count_columns, build_difference_column, select_columns
from .text_table import Column, TextTable

MAX_LISTED_TRIALS = 10
FILE_SUFFIXES = METRICS_SUFFIX, EFFECTS_SUFFIX, SEEDS_SUFFIX = "-metrics", "-effects", "-seeds"


def build_differences_table(summary: Summary) -> TextTable | None:
    """Return the differences from the baseline that the table of scores does not show."""
    rows, shown = summary.non_baseline_rows, select_columns(summary)
    columns = [
        build_difference_column(part, part.non_baseline_rows, metric)
        for part in summary.by_test_set
        for metric in summary.metrics
        if not (part is summary and metric is summary.primary and "delta" in shown)
        and any(metric.name in row.differences for row in part.non_baseline_rows)
    ]
    if not columns:
        return None
    legend = "They are descriptive: no significance is claimed."
    if "p" not in shown and summary.comparison_count:
        scope = f" on {summary.test_set}" if summary.further else ""
        legend = (
            f"p is for {summary.primary.label}{scope}, and Holm-corrected. The rest is descriptive."
        )
        columns.append(Column("p", [format_p_value(row.p_holm) for row in rows]))
    return TextTable(
        f"{summary.table.name}: differences from the baseline, with 95% intervals.",
        legend,
        [Column("Arm", [row.arm.name for row in rows], "left"), *columns],
        METRICS_SUFFIX,
    )


def build_effects_table(summary: Summary) -> TextTable | None:
    effects, metric = summary.effects, summary.primary
    if not any(effect.difference for effect in effects):
        return None
    differences = [effect.difference for effect in effects]
    return TextTable(
        f"{summary.table.name}: main effects and interactions (×), with 95% intervals.",
        "Each is averaged over the other settings. p is Holm-corrected over these rows.",
        [
            Column("Effect", [format_effect_label(effect, summary) for effect in effects], "left"),
            Column(
                f"Δ {format_metric_label(metric)}",
                [format_difference(difference, metric) for difference in differences],
                group=summary.test_set,
            ),
            Column("p", [format_p_value(e.p_holm) for e in effects], group=summary.test_set),
            Column("Seeds", [str(len(d.per_seed) if d else 0) for d in differences]),
        ],
        EFFECTS_SUFFIX,
    )


def build_seeds_table(summary: Summary) -> TextTable:
    matrix, metric = summary.matrix, summary.primary
    rows = {index: row for index, row in enumerate(summary.rows) if row.arm.kind == "trained"}

    def format_cell(arm: int, seed_index: int) -> str:
        if matrix.done[arm, seed_index]:
            return format_fixed(matrix.scores[arm, seed_index].mean(), metric.decimals)
        state = rows[arm].arm.runs[seed_index].state
        return "no scores" if state == "complete" else state

    columns = [
        Column(f"Seed {seed}", [format_cell(arm, index) for arm in rows], group=summary.test_set)
        for index, seed in enumerate(summary.seeds)
    ]
    counts = build_count_columns([*rows.values()])
    columns += [counts[key] for key in ("steps", "trials") if set(counts[key].cells) != {MISSING}]
    return TextTable(
        f"{summary.table.name}: {format_metric_label(metric)} of each seed.",
        "",
        [Column("Arm", [row.arm.name for row in rows.values()], "left"), *columns],
        SEEDS_SUFFIX,
    )


def build_trials_table(search: Search) -> TextTable | None:
    complete = search.trials.loc[search.trials["state"] == "complete"]
    if complete.empty:
        return None
    best = complete.sort_values("objective", ascending=False, kind="stable")
    best = best.head(MAX_LISTED_TRIALS)
    winner = {i for i, trial in enumerate(best["trial"]) if trial == search.winner}
    columns = [Column("Trial", [str(trial) for trial in best["trial"]], "left", winner)]
    for key, label in get_key_labels(search.keys).items():
        values = zip(best[key], best[key].isna(), strict=True)
        cells = [MISSING if absent else format_setting(v, "✓", "✗") for v, absent in values]
        columns.append(Column(label, cells, "center"))
    for name, label in zip(
        get_objective_columns(len(search.objectives)), search.objectives, strict=True
    ):
        columns.append(Column(f"{label}↑", [format_significant(value, 4) for value in best[name]]))
    return TextTable("The best complete trials, on validation.", "The winner is in bold.", columns)
