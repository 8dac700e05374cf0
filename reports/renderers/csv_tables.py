"""Writes and reads the CSV files, with numbers at full precision."""

import csv
import io
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from ...search_spaces.ablations import BASELINE
from ...search_spaces.formatting import FORMULA_PREFIXES, escape_formula
from ..formatting import serialize_setting
from ..results import Search, get_objective_columns
from ..statistics.summary import WRONG_LIPS, Row, Summary


def render_table_csv(summary: Summary) -> str:
    """Return a line for each arm and test set, and for each cited figure's test set."""
    table = summary.table
    suffixes = ["", "_delta", "_low", "_high", *["_std"] * table.deviation]
    header = ["arm", *["test_set"] * bool(summary.test_set), *summary.keys]
    header += ["seeds", "params", "macs", "p_holm", WRONG_LIPS]
    header += [metric.name + suffix for metric in summary.metrics for suffix in suffixes]
    header += ["steps", "trials"] * any(arm.recipe for arm in table.arms)
    header += ["source"] * bool(table.cited)
    records = [
        _build_record(part, part.rows[index])
        for index in range(len(summary.rows))
        for part in summary.by_test_set
    ]
    records += [
        {"arm": row.name, "test_set": test_set, "source": row.source}
        | {"params": _replace_none(row.parameters), "macs": _replace_none(row.macs_per_second)}
        | scores
        for row in table.cited
        for test_set, scores in row.scores.items()
    ]
    return _format_csv([header, *([r.get(name, "") for name in header] for r in records)])


def _build_record(summary: Summary, row: Row) -> dict[str, Any]:
    arm = row.arm
    record = {key: value for key, value in arm.values.items() if not summary.is_undecided(row, key)}
    record |= row.means | {f"{name}_std": value for name, value in row.deviations.items()}
    for name, d in row.differences.items():
        record |= {f"{name}_delta": d.estimate, f"{name}_low": d.low, f"{name}_high": d.high}
    counts = {"params": arm.parameters, "macs": arm.macs_per_second}
    counts |= {"steps": arm.steps, "trials": arm.trials}
    return record | {
        "arm": BASELINE if arm.is_baseline and summary.table.design != "studies" else arm.name,
        "test_set": summary.test_set,
        "seeds": row.seeds if arm.kind == "trained" else "",
        "p_holm": row.p_holm,
        **{name: _replace_none(count) for name, count in counts.items()},
    }


def _replace_none(value: float | None) -> float | str:
    return "" if value is None else value


def render_trials_csv(search: Search) -> str:
    header = ["trial", "state", *search.keys, *get_objective_columns(len(search.objectives))]
    rows = search.trials[header].itertuples(index=False)
    return _format_csv(
        [header, *(["" if value is None else value for value in row] for row in rows)]
    )


def read_csv(path: Path) -> pd.DataFrame:
    """Read a report's CSV.

    Arm names such as `007` stay strings, and escaping apostrophes are removed.
    """
    frame = pd.read_csv(
        path,
        dtype=dict.fromkeys(["arm", "test_set", "source"], str),
        keep_default_na=False,
        na_values=[""],
    )
    starts = "|".join(map(re.escape, FORMULA_PREFIXES))
    return frame.replace(rf"^'(?=\s*(?:{starts}))", "", regex=True)


def _format_csv(lines: Iterable[list[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_format_cell, line) for line in lines)
    return text.getvalue()


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        return escape_formula(value)
    return "" if isinstance(value, float) and math.isnan(value) else serialize_setting(value)
