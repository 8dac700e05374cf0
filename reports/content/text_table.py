"""A table of text cells, which each renderer formats."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[str]
    align: Literal["left", "center", "right"] = "right"  # numbers are right-aligned
    bold: set[int] = field(default_factory=set)
    group: str = ""  # a heading that spans adjacent columns

    @property
    def full_heading(self) -> str:
        """The heading in a format without column groups."""
        return f"{self.group}: {self.heading}" if self.group else self.heading


@dataclass(frozen=True)
class TextTable:
    caption: str
    legend: str  # explains the columns
    columns: list[Column]  # the first contains the row names
    file_suffix: str = ""  # of its LaTeX file and label
    rules: set[int] = field(default_factory=set)  # the rows that start a new kind of row

    @property
    def full_caption(self) -> str:
        return f"{self.caption} {self.legend}".strip()

    @property
    def rows(self) -> list[list[tuple[Column, str, bool]]]:
        """The (column, text, is_bold) of each cell, by row."""
        count = len(self.columns[0].cells)
        return [[(c, c.cells[i], i in c.bold) for c in self.columns] for i in range(count)]

    @property
    def has_groups(self) -> bool:
        return any(column.group for column in self.columns)

    @property
    def groups(self) -> list[tuple[str, int]]:
        """The heading and the column count of each group."""
        return [(name, len(list(group))) for name, group in groupby(c.group for c in self.columns)]
