"""The result of a run."""

from dataclasses import dataclass
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from ..console.notebook import render_mime_bundle


@dataclass(frozen=True)
class StudyResult:
    """The result of `run`.

    Attributes:
        name: The study's name.
        report: The report directory.
        tables: The tables, rendered for a terminal.
        shortfall: Why the study is incomplete, or None.
    """

    name: str
    report: Path
    tables: RenderableType
    shortfall: str | None

    @property
    def complete(self) -> bool:
        return self.shortfall is None

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Return the tables, which a notebook shows for this object."""
        lines = filter(None, [f"Report: {self.report / 'report.html'}", self.shortfall])
        return render_mime_bundle(Group(self.tables, *map(Text, lines)))
