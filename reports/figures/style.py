"""The style that all figures share, and their export as PDF and SVG."""

import io
import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from ..document import RenderedFigure
from ..formatting import truncate_middle
from ..results import Arm
from ..statistics.summary import Summary

Style = dict[str, Any]  # Line2D keyword arguments

FULL_WIDTH = 7.0  # inches, across a two-column paper
HALF_WIDTH = 3.5
PANEL_HEIGHT = 2.3
MAX_LABEL_LENGTH = 42
BLACK, GRAY, LIGHT, ACCENT = "#1a1a1a", "#777777", "#cccccc", "#0072b2"
# The Okabe-Ito colorblind-safe palette, and two more colors.
COLORS = [
    BLACK,
    ACCENT,
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#7b3294",
    "#999933",
]
MARKERS = "osD^vP<X>"
DASHES = ["-", "--"]
POINTS: Style = {"linestyle": ""}
MAX_SERIES = len(COLORS) * len(DASHES)
# TrueType faces only, as the PDFs embed their fonts in that form.
CHINESE_FONTS = ["WenQuanYi Micro Hei", "WenQuanYi Zen Hei", "Arial Unicode MS", "Microsoft YaHei"]

RC_PARAMS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titley": 1.0,  # a fixed position avoids measuring the axes at every draw
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "legend.frameon": False,
    "text.parse_math": False,  # keeps a $ in a name literal
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
    "svg.fonttype": "none",  # the browser renders the text, in any script
    "svg.hashsalt": "avsweep",
}


@contextmanager
def use_paper_style() -> Iterator[None]:
    """Apply the report's rcParams in place of the user's matplotlibrc."""
    installed = set(fontManager.get_font_names())
    fonts = ["DejaVu Sans", *(font for font in CHINESE_FONTS if font in installed), "sans-serif"]
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update({**RC_PARAMS, "font.family": fonts})
        yield


def create_figure(
    count: int = 1, width: float | None = None, height: float = PANEL_HEIGHT, max_columns: int = 3
) -> tuple[Figure, list[Axes]]:
    columns, rows = min(count, max_columns), math.ceil(count / max_columns)
    figure = Figure(figsize=(width or (HALF_WIDTH if count == 1 else FULL_WIDTH), height * rows))
    grid = figure.add_gridspec(rows, columns)
    axes = [figure.add_subplot(grid[index]) for index in range(count)]
    for panel in axes:
        panel.locator_params(nbins=5)
    return figure, axes


def truncate_label(text: str) -> str:
    return truncate_middle(text, MAX_LABEL_LENGTH)


def get_series_style(number: int) -> Style:
    cycle, index = divmod(number, len(COLORS))
    return {
        "color": COLORS[index],
        "marker": MARKERS[(index + cycle) % len(MARKERS)],
        "linestyle": DASHES[cycle % len(DASHES)],
    }


def add_legend(figure: Figure, styles: Sequence[tuple[str, Style]]) -> None:
    """Add a legend below the panels, and enlarge `figure` to fit it."""
    names = [truncate_label(name) for name, _ in styles]
    width, height = figure.get_size_inches()
    columns = max(1, int(width / (0.55 + 0.07 * max(map(len, names)))))
    handles = [Line2D([], [], **style) for _, style in styles]
    legend = figure.legend(handles, ["-"] * len(names), loc="outside lower center", ncols=columns)
    # Set afterwards, since Matplotlib may drop a label that starts with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)
    figure.set_size_inches(width, height + 0.1 + 0.18 * math.ceil(len(names) / columns))


def set_row_labels(axes: Axes, names: Sequence[str]) -> None:
    """Label the rows of `axes` with `names`, starting at the top."""
    axes.set_yticks(range(len(names)), [truncate_label(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)


def get_rows_height(count: int) -> float:
    return 0.6 + 0.22 * count


def set_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))


def fit_x_scale(axes: Axes, values: Sequence[float]) -> None:
    """Use a log scale if `values` span decades, or integer ticks if they are integers."""
    if min(values) > 0 and max(values) >= 50 * min(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(numticks=6))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
    elif all(float(value).is_integer() for value in values):
        set_integer_ticks(axes.xaxis)


def render_figure(
    figure: Figure, name: str, title: str, caption: str, include_svg: bool = True
) -> RenderedFigure:
    # Executed once: an engine attached to the figure would run again for each format.
    ConstrainedLayoutEngine(w_pad=0.05, h_pad=0.05).execute(figure)
    pdf, svg = io.BytesIO(), io.BytesIO()
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    if include_svg:
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return RenderedFigure(
        name, title, caption, pdf.getvalue(), svg.getvalue() if include_svg else None
    )


@dataclass(frozen=True)
class Series:
    """An arm and its style, which is the same in all figures of a table."""

    row: int
    arm: Arm
    style: Style


def list_arm_series(summary: Summary) -> list[Series]:
    """Return a series for each of the first `MAX_SERIES` arms, with the baseline first."""
    arms = [(row, arm) for row, arm in enumerate(summary.table.arms) if arm.kind != "mixture"]
    arms.sort(key=lambda entry: not entry[1].is_baseline)
    return [Series(row, arm, get_series_style(n)) for n, (row, arm) in enumerate(arms[:MAX_SERIES])]


def list_scored_series(summary: Summary) -> list[Series]:
    return [series for series in list_arm_series(summary) if summary.rows[series.row].seeds]


def add_arm_legend(figure: Figure, series: Collection[Series], **style: Any) -> None:
    arms = {entry.row: (entry.arm.name, entry.style | style) for entry in series}
    add_legend(figure, list(arms.values()))


def format_omission_note(summary: Summary) -> str:
    """Return the caption sentence about arms that are not drawn, or an empty string."""
    count = 1 + len(summary.non_baseline_rows)
    return f" Only the first {MAX_SERIES} of {count} arms are drawn." if count > MAX_SERIES else ""
