"""Formats settings, counts and durations for messages, run names and reports."""

from collections.abc import Mapping
from typing import Any

FORMULA_PREFIXES = ("=", "+", "-", "@")


def format_value(value: Any, digits: int = 6, on: str = "on", off: str = "off") -> str:
    """Return a setting for display, with a float rounded to `digits` significant digits."""
    if isinstance(value, bool):
        return on if value else off
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return "none" if value is None else str(value)


def format_count(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.0f} s"


def escape_formula[T](cell: T) -> T | str:
    """Prefix text that a spreadsheet would evaluate with an apostrophe."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell


def format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
