"""Renders a report as one self-contained HTML file."""

from base64 import b64encode

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..document import Document
from ..formatting import to_single_line


def render_html_report(document: Document) -> str:
    environment = Environment(
        loader=PackageLoader("avsweep.reports.renderers"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"data_url": _to_data_url, "one_line": to_single_line}
    return environment.get_template("report.html.jinja").render(document=document)


def _to_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"
