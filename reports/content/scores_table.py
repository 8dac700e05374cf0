"""Builds a table of scores: a row for each arm and cited model, and columns for each test set."""

import math
from dataclasses import replace

from ...search_spaces.ablations import BASELINE
from ..formatting import (
    CITED_MARK,
    MISSING,
    format_fixed,
    format_metric_label,
    format_p_value,
    format_setting,
    format_si_prefix,
    format_significant,
    get_key_labels,
    quote_name,
)
from ..results import Metric
from ..statistics.summary import Row, Summary
from .findings import format_difference
from .text_table import Column, TextTable

_COST_KEYS = ("params", "macs", "rtf")


def select_columns(summary: Summary) -> list[str]:
    """Return the metrics and the `EXTRA_COLUMNS` of the table, in order."""
    table, arms = summary.table, [row.arm for row in summary.rows if row.arm.kind == "trained"]
    if table.columns:
        return list(dict.fromkeys(["settings"] * bool(table.levels) + table.columns))
    primary, *others = (metric.name for metric in summary.metrics)
    is_compared, has_recipes = bool(summary.non_baseline_rows), any(arm.recipe for arm in arms)
    is_shown = {
        "settings": not has_recipes or bool(table.levels),
        primary: True,
        "delta": is_compared,
        "p": is_compared,
        **dict.fromkeys(others, True),
        "rank": is_compared and bool(others) and not summary.further,
        "seeds": True,
        "steps": len({arm.steps for arm in arms} - {None}) > 1,
        "trials": has_recipes and any(arm.trials for arm in arms),
        **dict.fromkeys(_COST_KEYS, True),
    }
    return [key for key in is_shown if is_shown[key]]


def build_scores_table(summary: Summary) -> TextTable:
    table, rows, keys = summary.table, summary.rows, select_columns(summary)
    if not (
        summary.timing_hardware
        and all(r.arm.real_time_factor for r in rows if r.arm.kind == "trained")
    ):
        keys = [key for key in keys if key != "rtf"]
    # The columns of the test sets stand together, at the position of the first of them.
    scored_keys = [key for key in keys if key in ("delta", "p", *(m.name for m in summary.metrics))]
    names = [row.arm.name for row in rows] + [row.name + CITED_MARK for row in table.cited]
    columns, other_columns = [Column("Arm", names, "left")], _build_other_columns(summary)
    for key in keys:
        if key == scored_keys[0]:
            columns += _build_test_set_columns(summary, scored_keys)
        columns += other_columns.get(key, [])
    # Cited rows have no value in most columns.
    columns = [replace(c, cells=c.cells + [MISSING] * (len(names) - len(c.cells))) for c in columns]
    kinds = [row.arm.kind == "mixture" for row in rows] + [None] * len(table.cited)
    rules = {index for index in range(1, len(kinds)) if kinds[index] != kinds[index - 1]}
    caption = table.caption or f"{table.name}: test scores, averaged over seeds."
    return TextTable(caption, _format_legend(summary, keys), columns, rules=rules)


def build_difference_column(summary: Summary, rows: list[Row], metric: Metric) -> Column:
    cells = [format_difference(row.differences.get(metric.name), metric) for row in rows]
    return Column(f"Δ {metric.label}", cells, group=summary.test_set)


def build_count_columns(rows: list[Row]) -> dict[str, Column]:
    counts = {
        "seeds": [row.seeds if row.arm.kind == "trained" else None for row in rows],
        "steps": [row.arm.steps for row in rows],
        "trials": [row.arm.trials for row in rows],
    }
    return {
        key: Column(key.capitalize(), [MISSING if n is None else f"{n:,}" for n in values])
        for key, values in counts.items()
    }


def _build_test_set_columns(summary: Summary, keys: list[str]) -> list[Column]:
    """Return the columns `keys` of each test set. Only the first has a difference and a p."""
    columns, metrics = [], {metric.name: metric for metric in summary.metrics}
    for part in summary.by_test_set:
        for key in keys:
            if key in metrics:
                columns.append(_build_mean_column(part, metrics[key]))
            elif part is summary and key == "delta":
                columns.append(build_difference_column(part, part.rows, summary.primary))
            elif part is summary:
                cells = [format_p_value(row.p_holm) for row in part.rows]
                columns.append(Column("p", cells, group=part.test_set))
    return columns


def _build_other_columns(summary: Summary) -> dict[str, list[Column]]:
    rows = summary.rows
    models = [*(row.arm for row in rows), *summary.table.cited]
    factors = [format_significant(row.arm.real_time_factor or math.nan, 2) for row in rows]
    ranks = [row.mean_rank for row in rows]
    columns = build_count_columns(rows) | {
        "rank": Column(
            "Mean rank↓", [format_fixed(r, 2) for r in ranks], bold=_find_best(ranks, 2, False)
        ),
        "params": Column("Params", [format_si_prefix(model.parameters) for model in models]),
        "macs": Column("MACs/s", [format_si_prefix(model.macs_per_second) for model in models]),
        "rtf": Column("RTF", factors),
    }
    settings = [
        Column(label, [_format_arm_setting(summary, row, key) for row in rows], "center")
        for key, label in get_key_labels(summary.keys).items()
    ]
    return {key: [column] for key, column in columns.items()} | {"settings": settings}


def _build_mean_column(summary: Summary, metric: Metric) -> Column:
    cells, ranked = [], []
    for row in summary.rows:
        mean, deviation = row.means[metric.name], row.deviations.get(metric.name, math.nan)
        cell = format_fixed(mean, metric.decimals)
        if summary.table.deviation and math.isfinite(deviation):
            cell += f" ± {format_fixed(deviation, metric.decimals)}"
        cells.append(cell)
        ranked.append(math.nan if row.arm.kind == "mixture" else mean)
    for cited in summary.table.cited:  # with the digits of its source
        score = cited.scores.get(summary.test_set, {}).get(metric.name)
        cells.append(MISSING if score is None else str(score))
    return Column(
        f"{format_metric_label(metric)}{'↑' if metric.higher_is_better else '↓'}",
        cells,
        bold=_find_best(ranked, metric.decimals, metric.higher_is_better),
        group=summary.test_set,
    )


def _find_best(values: list[float], decimals: int, higher_is_better: bool) -> set[int]:
    """Return the indexes of the values that round to the best of at least two."""
    finite = [value for value in values if math.isfinite(value)]
    if len(finite) < 2:
        return set()
    best = format_fixed(max(finite) if higher_is_better else min(finite), decimals)
    return {index for index, value in enumerate(values) if format_fixed(value, decimals) == best}


def _format_arm_setting(summary: Summary, row: Row, key: str) -> str:
    if key not in row.arm.values or summary.is_undecided(row, key):
        return MISSING
    return format_setting(row.arm.values[key], "✓", "✗")


def _format_legend(summary: Summary, keys: list[str]) -> str:
    table = summary.table
    name = summary.baseline.arm.name
    is_labeled = name != BASELINE and table.design in ("arms", "studies")
    baseline = quote_name(name) if is_labeled else "the baseline"
    sentences = {
        "delta": f"Δ is the difference from {baseline}, with its 95% interval.",
        "p": "p is Holm-corrected.",
        "rank": f"Ranks are on {summary.test_set}." if summary.further else "",
        "trials": "Trials are those of a search for the row itself.",
        "macs": "MACs are per second of audio.",
        "rtf": "RTF is the real-time factor for both speakers of one 2 s mixture, with the rows"
        f" timed in alternation on {summary.timing_hardware}.",
    }
    legend = [sentence for key, sentence in sentences.items() if key in keys and sentence]
    if table.frozen_front_end and any(key in keys for key in _COST_KEYS):
        legend.append(f"In these costs, a frozen lip front end is {table.frozen_front_end}.")
    if summary.non_baseline_rows:
        legend.insert(0, "The best score is in bold.")
    if table.deviation and len(summary.seeds) > 1:
        legend.insert(0, "± is the standard deviation over seeds.")
    return " ".join(legend)
