"""The content of a report, independent of the output format."""

from dataclasses import dataclass, field

from .content.text_table import TextTable


@dataclass(frozen=True)
class RenderedFigure:
    """A figure as PDF and SVG."""

    name: str  # the file stem
    title: str
    caption: str
    pdf: bytes
    svg: bytes | None  # None if the HTML report shows the content in another form


@dataclass(frozen=True)
class EncodedAudio:
    label: str
    flac: bytes
    jpeg: bytes  # its spectrogram


@dataclass(frozen=True)
class Gallery:
    """Audio samples, with a row for each signal."""

    headings: list[str]
    rows: list[tuple[str, list[EncodedAudio | None]]]


@dataclass(frozen=True)
class Section:
    title: str
    findings: list[str] = field(default_factory=list)
    text_tables: list[TextTable] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    figures: list[RenderedFigure] = field(default_factory=list)
    gallery: Gallery | None = None


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    notices: list[str]
    headlines: list[str]
    sections: list[Section]
    failures: list[str]
    methods: dict[str, str]
