"""Plots a search's history, parameter importances and Pareto front."""

from itertools import combinations

import numpy as np

from ..document import RenderedFigure
from ..formatting import get_key_labels
from ..results import Search, get_objective_columns
from .style import (
    ACCENT,
    BLACK,
    COLORS,
    FULL_WIDTH,
    GRAY,
    POINTS,
    Style,
    add_legend,
    create_figure,
    get_rows_height,
    render_figure,
    set_integer_ticks,
    set_row_labels,
    truncate_label,
)

TRIAL_STYLE = POINTS | {"color": GRAY, "marker": "o", "markersize": 2.5}
BEST_TRIAL_STYLE = POINTS | {"color": ACCENT, "marker": "*", "markersize": 10}
STOPPED_MARKERS = {"pruned": ("|", GRAY), "diverged": ("x", COLORS[2]), "failed": ("+", COLORS[4])}


def plot_history(search: Search) -> RenderedFigure | None:
    trials = search.trials.sort_values("trial")
    complete = trials.loc[trials["state"] == "complete"]
    if complete.empty:
        return None
    numbers, values = complete["trial"].to_numpy(int), complete["objective"].to_numpy(float)
    best = np.maximum.accumulate(values)
    is_best = numbers == search.winner
    figure, (axes,) = create_figure(width=FULL_WIDTH)
    axes.step([*numbers, trials["trial"].max()], [*best, best[-1]], where="post", color=BLACK)
    axes.plot(numbers, values, **TRIAL_STYLE)
    axes.plot(numbers[is_best], values[is_best], **BEST_TRIAL_STYLE)
    styles = [("complete", TRIAL_STYLE), ("best so far", {"color": BLACK})]
    if is_best.any():
        styles.append(("winner", BEST_TRIAL_STYLE))
    for state, (marker, color) in STOPPED_MARKERS.items():
        stopped = trials.loc[trials["state"] == state, "trial"]
        style: Style = POINTS | {"color": color, "marker": marker}
        if len(stopped):
            axes.plot(stopped, [0.03] * len(stopped), transform=axes.get_xaxis_transform(), **style)
            styles.append((state, style))
    axes.margins(y=0.12)
    set_integer_ticks(axes.xaxis)
    axes.set(xlabel="Trial", ylabel=truncate_label(search.objectives[0]))
    add_legend(figure, styles)
    caption = "The objective on validation. Trials that stopped without one are marked on the axis."
    return render_figure(figure, "search_history", "Search history", caption)


def plot_importances(search: Search) -> RenderedFigure | None:
    if not search.importances:
        return None
    keys = sorted(search.importances, key=lambda key: -search.importances[key])
    figure, (axes,) = create_figure(height=get_rows_height(len(keys)))
    axes.barh(range(len(keys)), [search.importances[key] for key in keys], 0.6, color=ACCENT)
    set_row_labels(axes, list(get_key_labels(keys).values()))
    axes.set_xlabel("Importance")
    caption = "Optuna's estimate of how much each setting moves the objective, from these trials."
    return render_figure(figure, "search_importances", "Importances", caption)


def is_on_pareto_front(objectives: np.ndarray) -> np.ndarray:
    """Return a mask of the non-dominated rows of `objectives`, which are maximized."""
    return np.array(
        [not ((objectives >= m).all(1) & (objectives > m).any(1)).any() for m in objectives]
    )


def plot_pareto_front(search: Search) -> RenderedFigure | None:
    complete = search.trials.loc[search.trials["state"] == "complete"]
    pairs = list(combinations(range(len(search.objectives)), 2))
    if complete.empty or not pairs:
        return None
    values = complete[get_objective_columns(len(search.objectives))].to_numpy(float)
    front = is_on_pareto_front(values)
    front_style = TRIAL_STYLE | {"color": COLORS[2], "markersize": 4}
    layers = [
        ("dominated", TRIAL_STYLE, ~front),
        ("on the front", front_style, front),
        ("winner", BEST_TRIAL_STYLE, complete["trial"].to_numpy() == search.winner),
    ]
    titles = [f"{truncate_label(name)} (higher is better)" for name in search.objectives]
    figure, axes = create_figure(len(pairs))
    for panel, (y, x) in zip(axes, pairs, strict=True):
        for _, style, trials in layers:
            panel.plot(values[trials, x], values[trials, y], **style)
        panel.set(xlabel=titles[x], ylabel=titles[y])
    add_legend(figure, [(name, style) for name, style, trials in layers if trials.any()])
    caption = "Complete trials, on validation. No trial beats one on the front in all objectives."
    return render_figure(figure, "search_pareto", "Pareto front", caption)
