"""Formats numbers, settings and names as text."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..search_spaces.dotted_keys import get_unique_suffix
from ..search_spaces.formatting import format_value
from .results import Metric

MISSING = "–"
CITED_MARK = "†"
_GREEK_LETTERS = {"alpha": "α", "beta": "β", "gamma": "γ", "lambda": "λ"}


def to_single_line(text: str) -> str:
    """Replace line breaks and control characters, which would break a table or a terminal."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def truncate_middle(text: str, max_length: int) -> str:
    text = to_single_line(text)
    half = (max_length - 1) // 2
    return text if len(text) <= max_length else f"{text[:half]}…{text[-half:]}"


def quote_name(name: str) -> str:
    return f"“{name}”"


def join_words(items: Iterable[Any]) -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} and {last}" if first else last


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def serialize_setting(value: Any) -> str:
    """Return `value` at full precision, as in a study file. `1` and `1.0` give the same text."""
    return value if isinstance(value, str) else json.dumps(_to_builtin(value), ensure_ascii=False)


def _to_builtin(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_to_builtin(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def format_setting(value: Any, on: str = "on", off: str = "off") -> str:
    """Return `value` for display, with floats rounded and booleans as `on` or `off`."""
    value = _to_builtin(value)
    is_scalar = isinstance(value, bool | float)
    return format_value(value, 4, on, off) if is_scalar else serialize_setting(value)


def get_key_labels(keys: Sequence[str]) -> dict[str, str]:
    """Return the shortest unique suffix of each of the dotted `keys`."""
    suffixes = {key: get_unique_suffix(key, keys) for key in keys}
    return {key: _GREEK_LETTERS.get(suffix, suffix) for key, suffix in suffixes.items()}


def format_fixed(value: float, decimals: int, sign: str = "") -> str:
    return f"{value:{sign}z.{decimals}f}" if math.isfinite(value) else MISSING


def format_with_unit(value: float, metric: Metric, sign: str = "") -> str:
    return f"{format_fixed(value, metric.decimals, sign)} {metric.unit}".strip()


def format_metric_label(metric: Metric) -> str:
    return f"{metric.label} ({metric.unit})" if metric.unit else metric.label


def format_p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else format_fixed(p, 3)


def format_significant(value: float, digits: int) -> str:
    if not math.isfinite(value):
        return MISSING
    return format_fixed(value, max(0, digits - 1 - math.floor(math.log10(abs(value) or 1))))


def format_si_prefix(count: float | None) -> str:
    if count is None:
        return MISSING
    for size, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= size * 0.9995:
            return f"{count / size:#.3g}".rstrip(".") + f" {prefix}"
    return f"{count:.0f}"
