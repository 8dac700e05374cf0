"""Plots scores against a varied setting, a post-hoc setting, or the epoch."""

from collections import defaultdict

import numpy as np
import pandas as pd

from ..document import RenderedFigure
from ..formatting import format_metric_label, format_setting, get_key_labels, is_number
from ..statistics.summary import RIGHT_LIPS, Summary
from .style import (
    GRAY,
    MAX_SERIES,
    Series,
    add_arm_legend,
    add_legend,
    create_figure,
    fit_x_scale,
    format_omission_note,
    get_series_style,
    list_arm_series,
    render_figure,
    set_integer_ticks,
    truncate_label,
)


def plot_setting_curves(summary: Summary, stem: str) -> list[RenderedFigure]:
    rendered = []
    for key in summary.table.varied:
        if lines := _group_rows_along(summary, key):
            rendered.append(
                _plot_setting_curve(summary, key, lines, f"{stem}-setting{len(rendered) + 1}")
            )
    return rendered


def _group_rows_along(summary: Summary, key: str) -> dict[str, list[tuple[float, int]]]:
    """Return the (value of `key`, row) pairs of each set of arms that differ only in `key`."""
    table = summary.table
    labels = get_key_labels(summary.keys)
    others = [other for other in table.varied if other != key and other not in table.rechosen]
    lines = defaultdict(list)
    for number, row in enumerate(summary.rows):
        values = row.arm.values
        if row.seeds and is_number(values.get(key)):
            name = " ".join(
                f"{labels[other]}={format_setting(values[other])}"
                for other in others
                if other in values
            )
            lines[name].append((float(values[key]), number))
    # Among named arms, two values are a toggle, such as a loss weight of zero.
    min_points = 3 if table.design == "arms" else 2
    return {n: sorted(line) for n, line in lines.items() if len(dict(line)) >= min_points}


def _plot_setting_curve(
    summary: Summary, key: str, lines: dict[str, list[tuple[float, int]]], name: str
) -> RenderedFigure:
    figure, (axes,) = create_figure()
    styles = [(line, get_series_style(n)) for n, line in enumerate(list(lines)[:MAX_SERIES])]
    for line, style in styles:
        seeds = [(x, summary.matrix.compute_seed_means(row)) for x, row in lines[line]]
        axes.plot([x for x, _ in seeds], [means.mean() for _, means in seeds], **style)
        points = np.array([(x, mean) for x, means in seeds for mean in means])
        axes.plot(*points.T, "_", color=style["color"], alpha=0.5, markersize=7)
    fit_x_scale(axes, [x for line in lines.values() for x, _ in line])
    key_label = get_key_labels(summary.keys)[key]
    axes.set(xlabel=truncate_label(key_label), ylabel=format_metric_label(summary.primary))
    if len(lines) > 1:
        add_legend(figure, styles)
    caption = f"Test means over {key}. Dashes mark single seeds."
    if len(lines) > len(styles):
        caption += f" Only the first {len(styles)} of {len(lines)} lines are drawn."
    return render_figure(figure, name, f"Quality against {key_label}", caption)


def plot_post_hoc_curves(summary: Summary, stem: str) -> list[RenderedFigure]:
    frames = [
        (entry, run.post_hoc)
        for entry in list_arm_series(summary)
        for run in entry.arm.runs
        if run.state == "complete" and run.post_hoc is not None
    ]
    # Settings have dotted names. A user-defined metric can too, but also has a colon.
    columns = (column for _, frame in frames for column in frame.columns)
    keys = dict.fromkeys(key for key in columns if "." in key and ":" not in key)
    rendered = []
    for key in keys:
        sweeps = [
            (entry, frame)
            for entry, frame in frames
            if key in frame and all(map(is_number, frame[key])) and len(set(frame[key])) > 1
        ]
        if sweeps:
            name = f"{stem}-posthoc{len(rendered) + 1}"
            rendered.append(_plot_post_hoc_curve(summary, key, sweeps, len(keys) == 1, name))
    return rendered


def _plot_post_hoc_curve(
    summary: Summary,
    key: str,
    sweeps: list[tuple[Series, pd.DataFrame]],
    is_only_key: bool,
    name: str,
) -> RenderedFigure:
    frames = [frame for _, frame in sweeps]
    titles = {"objective": "Objective"} | {m.name: format_metric_label(m) for m in summary.metrics}
    columns = [column for column in titles if all(column in frame for frame in frames)]
    key_label = get_key_labels([key])[key]
    figure, axes = create_figure(len(columns), max_columns=2 if len(columns) == 4 else 3)
    # If several settings vary together, a line through the points would be misleading.
    style = {"marker": "", "linewidth": 0.8} if is_only_key else {"linestyle": "", "markersize": 2}
    chosen = summary.baseline.arm.values.get(key)
    for panel, column in zip(axes, columns, strict=True):
        for entry, frame in sweeps:
            points = frame.sort_values(key)[[key, column]].to_numpy(float)
            panel.plot(*points.T, **entry.style | style)
        if chosen is not None:
            panel.axvline(chosen, color=GRAY, linewidth=0.6, linestyle=":")
        fit_x_scale(panel, [x for frame in frames for x in frame[key].dropna()])
        panel.set(xlabel=truncate_label(key_label), ylabel=titles[column])
    add_arm_legend(figure, [entry for entry, _ in sweeps], **style)
    caption = f"Validation means of each seed at the values of {key} that were tried."
    if chosen is not None:
        caption += " The dotted line is the baseline's choice."
    return render_figure(
        figure, name, f"Choice of {key_label}", caption + format_omission_note(summary)
    )


def plot_learning_curves(summary: Summary, stem: str) -> RenderedFigure | None:
    runs = [
        (entry, run.state, str(stage), frame)
        for entry in list_arm_series(summary)
        for run in entry.arm.runs
        if run.curves is not None
        for stage, frame in run.curves.groupby("stage", sort=False)
    ]
    stages = list(dict.fromkeys(stage for _, _, stage, _ in runs))
    if not stages:
        return None
    figure, axes = create_figure(2 * len(stages), max_columns=2)
    for stage, left, right in zip(stages, axes[::2], axes[1::2], strict=True):
        curves = [(entry, state, frame) for entry, state, name, frame in runs if name == stage]
        titles = {"train_loss": "Training loss"}
        if any(summary.primary.name in frame.dropna(axis=1) for _, _, frame in curves):
            titles[summary.primary.name] = f"Validation {format_metric_label(summary.primary)}"
        else:
            titles[RIGHT_LIPS] = "Validation SI-SNRi (dB)"
        for panel, (column, title) in zip((left, right), titles.items(), strict=True):
            for entry, state, frame in curves:
                points = frame.reindex(columns=["epoch", column]).to_numpy(float)
                points = points[np.isfinite(points[:, 1])]
                end_marker = (
                    "x" if state in ("failed", "diverged") else "." if len(points) == 1 else ""
                )
                style = {"marker": end_marker, "markevery": slice(-1, None), "linewidth": 0.7}
                panel.plot(*points.T, **entry.style | style)
            set_integer_ticks(panel.xaxis)
            panel.set(
                xlabel="Epoch", ylabel=title, title=truncate_label(stage) if len(stages) > 1 else ""
            )
    add_arm_legend(figure, [entry for entry, *_ in runs], marker="")
    caption = "A line for each seed. A cross ends a run that failed or diverged."
    return render_figure(
        figure, f"{stem}-learning", "Learning curves", caption + format_omission_note(summary)
    )
