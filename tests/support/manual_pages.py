"""Reads the code blocks of the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def list_code_blocks(page, *languages):
    """Return the language and the text of each block of `page` in one of `languages`."""
    blocks = FENCED.findall(page.read_text("utf-8"))
    return [(language, text) for language, text in blocks if language in languages]


def list_code(page, *languages):
    return [text for _, text in list_code_blocks(page, *languages)]
