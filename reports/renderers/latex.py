"""Renders LaTeX tables. They require only booktabs, and are scaled to fit if graphicx is loaded."""

import re
import unicodedata
from itertools import groupby

from ..content.text_table import Column, TextTable
from ..formatting import to_single_line

# fmt: off
SYMBOLS = {
    "\\": r"\textbackslash{}", "{": r"\{", "}": r"\}", "#": r"\#", "%": r"\%", "&": r"\&",
    "_": r"\_", "$": r"$\$$", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}",
    "[": "{[}", "*": "{*}", "`": "{`}", '"': "''", "“": "``", "”": "''", "’": "'", "–": "--",
    "✓": r"\checkmark{}", "✗": r"$\times$", "×": r"$\times$", "↑": r"$\uparrow$",
    "↓": r"$\downarrow$", "→": r"$\rightarrow$", "±": r"$\pm$", "…": r"\ldots{}",
    "†": r"$\dagger$",
    "Δ": r"$\Delta$", "α": r"$\alpha$", "β": r"$\beta$", "γ": r"$\gamma$", "λ": r"$\lambda$",
    "ß": r"\ss{}", "ø": r"\o{}", "ł": r"\l{}",
}
ACCENTS = {
    "\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0308": '"', "\u030a": "r",
    "\u030c": "v", "\u0327": "c",
}
# fmt: on

TABLE_TEMPLATE = r"""%% Needs \usepackage{booktabs}; with graphicx it fits the line.
\begin{%(environment)s}[t]
\providecommand{\checkmark}{$\surd$}
\providecommand{\unicodetext}[2]{\ifdefined\Umathcode#1\else#2\fi}
\centering\small\setlength{\tabcolsep}{4pt}
\caption{%(caption)s}\label{%(label)s}\smallskip
\sbox0{\begin{tabular}{%(alignment)s}
\toprule
%(header)s \\
\midrule
%(body)s \\
\bottomrule
\end{tabular}}
\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi
\usebox0%(notes)s
\end{%(environment)s}
"""
NOTES_TEMPLATE = "\n" r"\par\smallskip\parbox{\linewidth}{\footnotesize %s}"
MAX_ONE_COLUMN_WIDTH = 46  # in characters; a wider table spans both columns of a page


def render_latex_table(text_table: TextTable, label: str, notes: list[str]) -> str:
    """Return one float, with the table's legend and `notes` below it."""
    columns, footnote = text_table.columns, " ".join(filter(None, [text_table.legend, *notes]))
    header = " & ".join(map(_render_heading, columns))
    rows = [" & ".join(_render_cell(*cell) for cell in row) for row in text_table.rows]
    rows = [f"\\midrule\n{row}" if i in text_table.rules else row for i, row in enumerate(rows)]
    width = sum(2 + max(map(len, [*_split_heading(c), *c.cells])) for c in columns)
    return TABLE_TEMPLATE % {
        "environment": "table" if width <= MAX_ONE_COLUMN_WIDTH else "table*",
        "caption": escape_latex(text_table.caption),
        "label": label,
        "alignment": "".join(column.align[0] for column in columns),
        "header": _render_groups(text_table) + header,
        "body": " \\\\\n".join(rows),
        "notes": NOTES_TEMPLATE % escape_latex(footnote) if footnote else "",
    }


def make_latex_label(text: str) -> str:
    """Return `text` with only characters that are safe in a label, keeping distinct letters."""
    encoded = re.sub(r"[^\x00-\x7f]", lambda match: f"u{ord(match[0]):x}", text)
    return re.sub(r"[^\w:.-]+", "-", encoded)


def _render_groups(text_table: TextTable) -> str:
    if not text_table.has_groups:
        return ""
    cells, rules, first = [], [], 1
    for group, count in text_table.groups:
        cells.append(rf"\multicolumn{{{count}}}{{c}}{{{escape_latex(group)}}}")
        rules += [rf"\cmidrule(lr){{{first}-{first + count - 1}}}"] * bool(group)
        first += count
    return f"{' & '.join(cells)} \\\\\n{''.join(rules)}\n"


def escape_latex(text: str) -> str:
    """Escape `text`. Characters that pdflatex lacks are shown there as code points."""
    pieces = []
    for is_supported, run in groupby(
        to_single_line(text), lambda c: _encode_character(c) is not None
    ):
        characters = "".join(run)
        if is_supported:
            pieces += [_encode_character(c) for c in characters]
        else:
            points = " ".join(f"U+{ord(c):04X}" for c in characters)
            pieces.append(rf"\unicodetext{{{characters}}}{{({points})}}")
    return "".join(pieces)


def _encode_character(character: str) -> str | None:
    if character in SYMBOLS or character.isascii():
        return SYMBOLS.get(character, character)
    letter, *marks = unicodedata.normalize("NFD", character)
    if letter.isascii() and len(marks) == 1 and marks[0] in ACCENTS:
        return rf"\{ACCENTS[marks[0]]}{{{letter}}}"
    return None


def _split_heading(column: Column) -> list[str]:
    """Return the heading of `column`, on two lines if it is much wider than the cells."""
    if len(column.heading) <= max(map(len, column.cells)) + 3:
        return [column.heading]
    return column.heading.rsplit(maxsplit=1)


def _render_heading(column: Column) -> str:
    if len(lines := _split_heading(column)) < 2:
        return escape_latex(column.heading)
    stack = r"\\".join(map(escape_latex, lines))
    return rf"\shortstack[{column.align[0]}]{{{stack}}}"


def _render_cell(column: Column, text: str, bold: bool) -> str:
    text = escape_latex(text)
    if column.align == "right":
        text = re.sub(r"-(?=\d)", "$-$", text)
    return rf"\textbf{{{text}}}" if bold else text
