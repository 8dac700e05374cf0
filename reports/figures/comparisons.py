"""Plots that compare arms: differences, cost, use of the video, and scores by condition."""

import math

import numpy as np
import pandas as pd

from ..content.findings import format_effect_label
from ..document import RenderedFigure
from ..formatting import format_metric_label
from ..statistics.intervals import SIGNIFICANCE_LEVEL
from ..statistics.score_matrix import CLEAN, get_clip_ids, get_finished_scores
from ..statistics.summary import RIGHT_LIPS, WRONG_LIPS, Summary
from .style import (
    ACCENT,
    BLACK,
    FULL_WIDTH,
    GRAY,
    LIGHT,
    POINTS,
    Style,
    add_arm_legend,
    add_legend,
    create_figure,
    format_omission_note,
    get_rows_height,
    list_scored_series,
    render_figure,
    set_row_labels,
)

RATIO_BINS = 5


def plot_forest(summary: Summary, stem: str) -> RenderedFigure | None:
    metric = summary.primary
    arms = [
        (row.arm.name, d, row.p_holm)
        for row in summary.non_baseline_rows
        if (d := row.differences.get(metric.name))
    ]
    effects = [
        (f"effect: {format_effect_label(e, summary)}", e.difference, e.p_holm)
        for e in summary.effects
        if e.difference
    ]
    entries = arms + effects
    if not entries:
        return None
    figure, (axes,) = create_figure(width=FULL_WIDTH, height=get_rows_height(len(entries)))
    axes.axvline(0, color=GRAY, linewidth=0.6)
    if arms and effects:
        axes.axhline(len(arms) - 0.5, color=LIGHT, linewidth=0.6)
    for row, (_, d, p) in enumerate(entries):
        color = BLACK if row < len(arms) else ACCENT
        axes.plot([d.low, d.high], [row, row], color=color)
        axes.plot(d.per_seed, np.full(len(d.per_seed), row), "|", color=GRAY, markersize=7)
        axes.plot(
            d.estimate,
            row,
            "o",
            color=color,
            ms=5,
            mfc=color if p < SIGNIFICANCE_LEVEL else "white",
        )
    set_row_labels(axes, [name for name, _, _ in entries])
    better = "higher" if metric.higher_is_better else "lower"
    axes.set_xlabel(f"Δ {format_metric_label(metric)}; {better} is better")
    caption = (
        f"Each arm against the baseline{', then the effects of the grid' if effects else ''}, with"
        " 95% intervals. A point is filled where the Holm-corrected p is below 0.05. Ticks mark"
        " single seeds."
    )
    return render_figure(figure, f"{stem}-effects", "Effects", caption)


def plot_cost(summary: Summary, stem: str) -> RenderedFigure | None:
    series = [
        entry for entry in list_scored_series(summary) if entry.arm.macs_per_second is not None
    ]
    costs = [entry.arm.macs_per_second or 0 for entry in series]
    if len(set(costs)) < 2:
        return None
    figure, (axes,) = create_figure()
    max_macs = max(costs)
    size, prefix = (1e9, "G") if max_macs >= 1e9 else (1e6, "M")
    for entry, cost in zip(series, costs, strict=True):
        macs, seeds = cost / size, summary.matrix.compute_seed_means(entry.row)
        axes.plot([macs, macs], [seeds.min(), seeds.max()], color=entry.style["color"], lw=0.7)
        axes.plot(macs, seeds.mean(), **entry.style)
    axes.set(
        xlabel=f"{prefix}MACs per second of audio", ylabel=format_metric_label(summary.primary)
    )
    add_arm_legend(figure, series, linestyle="")
    caption = f"Test means; a bar spans the seeds.{format_omission_note(summary)}"
    return render_figure(figure, f"{stem}-cost", "Quality against cost", caption)


def plot_wrong_lips(summary: Summary, stem: str) -> RenderedFigure | None:
    rows = [r for r in summary.rows if math.isfinite(r.means[RIGHT_LIPS] + r.means[WRONG_LIPS])]
    if not rows:
        return None
    figure, (axes,) = create_figure(width=FULL_WIDTH, height=get_rows_height(len(rows)))
    right, wrong = ([row.means[name] for row in rows] for name in (RIGHT_LIPS, WRONG_LIPS))
    filled: Style = POINTS | {"color": BLACK, "marker": "o"}
    hollow: Style = filled | {"markerfacecolor": "white"}
    axes.axvline(0, color=GRAY, linewidth=0.6)
    axes.hlines(range(len(rows)), wrong, right, color=LIGHT)
    axes.plot(wrong, range(len(rows)), **hollow)
    axes.plot(right, range(len(rows)), **filled)
    set_row_labels(axes, [row.arm.name for row in rows])
    axes.set_xlabel("SI-SNRi (dB)")
    add_legend(figure, [("the wrong lips", hollow), ("the target's lips", filled)])
    caption = "A model that ignores the video scores the same with either lips."
    return render_figure(figure, f"{stem}-lips", "Wrong-lips control", caption)


def plot_by_ratio(summary: Summary, stem: str) -> RenderedFigure | None:
    matrix, series = summary.matrix, list_scored_series(summary)
    ratios = matrix.clips["ratio_db"].to_numpy(float)
    is_finite = np.isfinite(ratios)
    if not series or len(np.unique(ratios[is_finite].round(1))) < 2:
        return None
    edges = np.histogram_bin_edges(ratios[is_finite], RATIO_BINS)
    bins = np.digitize(ratios, edges[1:-1])
    members = [is_finite & (bins == number) for number in np.unique(bins[is_finite])]
    figure, (axes,) = create_figure()
    for entry in series:
        scores = matrix.scores[entry.row, matrix.done[entry.row]].mean(axis=0)
        means = [(ratios[clips].mean(), scores[clips].mean()) for clips in members]
        axes.plot(*zip(*means, strict=True), **entry.style)
    axes.set(
        xlabel="Target over the other talkers (dB)", ylabel=format_metric_label(summary.primary)
    )
    add_arm_legend(figure, series)
    caption = (
        f"Test means in {RATIO_BINS} equally wide bins of the ratio.{format_omission_note(summary)}"
    )
    return render_figure(figure, f"{stem}-ratio", "By input ratio", caption)


def plot_by_video_condition(summary: Summary, stem: str) -> RenderedFigure | None:
    metric, series = summary.primary.name, list_scored_series(summary)

    def compute_condition_means(scores: pd.DataFrame) -> pd.Series:
        scored = scores.loc[np.isin(get_clip_ids(scores), summary.matrix.clips.index)]
        return pd.Series(scored.groupby("condition", sort=False, observed=True)[metric].mean())

    means = [
        pd.DataFrame(
            compute_condition_means(s)
            for s in get_finished_scores(entry.arm).values()
            if metric in s
        )
        for entry in series
    ]
    conditions = list(dict.fromkeys([CLEAN, *(c for seeds in means for c in seeds.columns)]))
    if len(conditions) < 2:
        return None
    height = 0.6 + len(conditions) * (0.2 + 0.04 * len(series))
    figure, (axes,) = create_figure(width=FULL_WIDTH, height=height)
    positions = np.arange(len(conditions))
    axes.hlines(
        positions[1:] - 0.5, 0, 1, "0.9", linewidth=0.6, transform=axes.get_yaxis_transform()
    )
    shifts = np.linspace(-0.4, 0.4, len(series) + 2)[1:-1]
    for entry, seeds, shift in zip(series, means, shifts, strict=True):
        scores = seeds.reindex(columns=conditions).mean()
        axes.plot(scores, positions + shift, **entry.style | POINTS)
    set_row_labels(axes, conditions)
    axes.set_xlabel(format_metric_label(summary.primary))
    add_arm_legend(figure, series, linestyle="")
    caption = (
        "Test means on the same clips under each condition of the "
        f"video.{format_omission_note(summary)}"
    )
    return render_figure(figure, f"{stem}-damage", "By video damage", caption)
