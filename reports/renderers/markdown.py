"""Renders a report and its tables as Markdown."""

import html
import re
from urllib.parse import quote

from ..content.text_table import TextTable
from ..document import Document, Section
from ..formatting import to_single_line

ALIGNMENT_MARKERS = {"left": ":--", "center": ":-:", "right": "--:"}
# An underscore inside a word needs no escape, which keeps keys such as si_snri readable.
SPECIAL_CHARACTERS = re.compile(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])")


def render_markdown_report(document: Document) -> str:
    blocks = [
        f"# {escape_markdown(document.title)}",
        *_render_notices(document),
        _render_list(document.headlines),
    ]
    for section in document.sections:
        blocks += _render_section(section)
    if document.failures:
        blocks += ["## Failures", _render_list(document.failures)]
    blocks.append("## Methods")
    blocks += [
        f"**{heading}.** {escape_markdown(text)}" for heading, text in document.methods.items()
    ]
    return _join_blocks(blocks)


def render_markdown_table(document: Document, section: Section) -> str:
    return _join_blocks(
        [*_render_notices(document), *_render_section(section, include_figures=False)]
    )


def escape_markdown(text: str) -> str:
    return SPECIAL_CHARACTERS.sub(r"\\\g<0>", html.escape(to_single_line(text), quote=False))


def _join_blocks(blocks: list[str]) -> str:
    return "\n\n".join(block for block in blocks if block) + "\n"


def _render_notices(document: Document) -> list[str]:
    return [f"> **{escape_markdown(notice)}**" for notice in document.notices]


def _render_list(lines: list[str]) -> str:
    return "\n".join(f"- {escape_markdown(line)}" for line in lines)


def _render_section(section: Section, include_figures: bool = True) -> list[str]:
    blocks = [f"## {escape_markdown(section.title)}", _render_list(section.findings)]
    blocks += map(escape_markdown, section.notes)
    for text_table in section.text_tables:
        blocks += [escape_markdown(text_table.full_caption), _render_table(text_table)]
    if include_figures and section.figures:
        links = (
            f"[{escape_markdown(p.title)}](figures/{quote(p.name)}.pdf)" for p in section.figures
        )
        blocks.append(f"Figures: {', '.join(links)}.")
    return blocks


def _render_table(text_table: TextTable) -> str:
    lines = [
        [escape_markdown(c.full_heading) for c in text_table.columns],
        [ALIGNMENT_MARKERS[c.align] for c in text_table.columns],
    ]
    for row in text_table.rows:
        lines.append(
            [
                f"**{escape_markdown(text)}**" if bold else escape_markdown(text)
                for _, text, bold in row
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
