"""Renders results for a terminal. It avoids slow imports, since every finished run uses it."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..content.findings import format_caveats
from ..content.overview import format_failures, format_headlines, format_notices
from ..content.scores_table import build_scores_table
from ..content.text_table import Column, TextTable
from ..formatting import to_single_line
from ..results import StudyResults
from ..statistics.summary import Summary, summarize_table

COLUMN_GAP = 2
MAX_HEADING_WIDTH = 13  # longer ones wrap


def render_terminal(results: StudyResults) -> RenderableType:
    summaries = [summarize_table(table, results) for table in results.tables]
    parts: list[RenderableType] = [_make_text(results.name, "bold")]
    parts += [_make_text(line, "yellow") for line in format_notices(results)]
    parts += [_make_text(line) for line in format_headlines(results, summaries)]
    for summary in summaries:
        parts += [Text(), render_terminal_table(summary)]
    if lines := format_failures(results):
        parts += [Text(), *(_make_text(line, "red") for line in lines)]
    return Group(*parts)


def render_terminal_table(summary: Summary) -> RenderableType:
    return Group(
        _make_text(summary.table.name, "bold underline"),
        _WrappedTable(build_scores_table(summary)),
        *(_make_text(line, "dim") for line in format_caveats(summary)),
    )


def _make_text(text: str, style: str = "") -> Text:
    return Text(to_single_line(text), style)


@dataclass(frozen=True)
class _WrappedTable:
    """A table that is split into blocks of columns to fit the width, so no number is truncated."""

    text_table: TextTable

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text | Table]:
        def get_width(column: Column) -> int:
            words = to_single_line(column.full_heading).split()
            natural = max(map(cell_len, [*words, *map(to_single_line, column.cells)]))
            natural = max(natural, min(cell_len(column.full_heading), MAX_HEADING_WIDTH))
            return natural if column.align == "right" else min(natural, options.max_width // 3)

        yield _make_text(self.text_table.full_caption, "dim")
        names, *others = self.text_table.columns
        blocks = [[names]]
        for column in others:
            needed = sum(get_width(c) + COLUMN_GAP for c in blocks[-1]) + get_width(column)
            if needed > options.max_width and len(blocks[-1]) > 1:
                blocks.append([names])
            blocks[-1].append(column)
        for block in blocks:
            table = Table(
                box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False
            )
            for c in block:
                table.add_column(
                    _make_text(c.full_heading), justify=c.align, width=get_width(c), overflow="fold"
                )
            for row in TextTable("", "", block).rows:
                table.add_row(*(_make_text(text, "bold" if bold else "") for _, text, bold in row))
            yield table
            yield Text()
