"""The objective that a search maximizes."""

import math
from collections.abc import Mapping, Sequence

from ...trainables.evaluation.validator import get_monitor_sign
from ...trainables.metrics.registry import METRICS, validate_metric_names


class Objective:
    """Weighted sums of metrics. The first sum determines the best trial.

    A metric for which lower is better is subtracted, regardless of the sign of its weight.
    """

    def __init__(self, sums: Sequence[Mapping[str, float]]) -> None:
        validate_metric_names(name for weights in sums for name in weights)
        self.sums = [
            {name: w if METRICS[name].higher_is_better else -abs(w) for name, w in weights.items()}
            for weights in sums
        ]

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for weights in self.sums for name in weights))

    @property
    def labels(self) -> list[str]:
        return [_format_label(weights) for weights in self.sums]

    def compute_values(self, means: Mapping[str, float]) -> list[float]:
        return [sum(w * means[name] for name, w in weights.items()) for weights in self.sums]

    def select_best_point(self, means_by_seed: Sequence[Sequence[Mapping[str, float]]]) -> int:
        """Return the index of the post-hoc configuration with the best objective over all seeds."""
        totals = [
            sum(self.compute_values(means)[0] for means in point)
            for point in zip(*means_by_seed, strict=True)
        ]
        totals = [-math.inf if math.isnan(total) else total for total in totals]
        return totals.index(max(totals))

    def get_pruning_weights(self, monitors: set[str], losses_differ: bool) -> dict[str, float]:
        """Return the weights of the epoch metrics that early stopping compares."""
        weights, monitor = self.sums[0], min(monitors)
        cheap = {name: weight for name, weight in weights.items() if METRICS[name].cheap}
        if cheap == weights:
            return weights
        # Comparing different losses would favor the trial with the smallest loss weights.
        if len(monitors) > 1 or (monitor == "loss" and losses_differ):
            return cheap or {"si_snri": 1}
        return {monitor: -get_monitor_sign(monitor)}


def _format_label(weights: Mapping[str, float]) -> str:
    text = ""
    for name, weight in weights.items():
        plus, minus = (" + ", " − ") if text else ("", "−")
        factor = "" if abs(weight) == 1 else f"{abs(weight):g} × "
        text += f"{minus if weight < 0 else plus}{factor}{METRICS[name].label}"
    return text
