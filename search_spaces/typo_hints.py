"""Hints for typing errors caused by word processors, web pages and keyboard layouts."""

import re

_LINE_HINTS = {
    r"^```": "remove the lines of backticks around the study",
    r"^ *\t|:\t": "use spaces instead of the tab",
    r"[\u00a0\u2000-\u200b\u202f\u2060\u3000\ufeff]": "retype its no-break, wide or hidden space",
    r"[“”„‘’]": "use straight quotes instead of the curly ones",
    r"：": "use : and a space instead of the full-width colon",
    r"，|、": "use , instead of the full-width comma",
    r"[！-～【】。]": "retype its full-width characters",
    r"[‐-—−]": "use - instead of the long dash",
    r'"[^"]*\\': "write a path with / instead of \\",
}
_VALUE_HINTS = _LINE_HINTS | {
    r"^-?\d+,\d+(e-?\d+)?$": "write a number as in 1.5 or 1500, and a list as in [1, 5]",
    r"^[^\s,]+(, ?[^\s,]+)+$": "write a list in brackets, as in [a, b]",
    r"^[\w.]+(:[\w.-]+|=.+)$": "write `key: value`, with a colon and a space",
    r"(?i)^none$": "write null for no value",
}


def get_line_hint(line: str) -> str | None:
    return _find_hint(_LINE_HINTS, re.sub(r"(^|\s)#.*", "", line))


def get_typo_hint(value: object) -> str:
    """Return a hint to append to the error message about `value`, or an empty string."""
    hint = _find_hint(_VALUE_HINTS, value[:200]) if isinstance(value, str) else None
    return f"; {hint}" if hint else ""


def _find_hint(hints: dict[str, str], text: str) -> str | None:
    return next((hint for pattern, hint in hints.items() if re.search(pattern, text)), None)
