"""Computes the statistics of one table, once for all output formats."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from ..results import Arm, Metric, StudyResults, Table
from .effects import Effect, compute_grid_effects
from .intervals import Difference, apply_holm_correction
from .score_matrix import ScoreMatrix, build_score_matrices

RIGHT_LIPS = "si_snri"
WRONG_LIPS = "si_snri_wrong_lips"
# A model that uses the lips extracts the other talker with the wrong ones, and loses far more.
MIN_LIP_GAIN_DB = 0.5


@dataclass(frozen=True)
class Row:
    """The statistics of one arm. A missing value is NaN."""

    arm: Arm
    seeds: int  # the number of seeds in its means; 0 without scores
    means: dict[str, float]  # by metric, with RIGHT_LIPS and WRONG_LIPS
    differences: dict[str, Difference]  # from the baseline, where the two share a finished seed
    p_holm: float
    mean_rank: float
    deviations: dict[str, float]  # the standard deviation of the seeds' means, by metric

    @property
    def ignores_video(self) -> bool:
        """Whether a model that is given the video gains nothing from it."""
        lip_gain = self.means[RIGHT_LIPS] - self.means[WRONG_LIPS]
        return lip_gain < MIN_LIP_GAIN_DB and not self.arm.is_audio_only


@dataclass(frozen=True)
class Summary:
    table: Table
    metrics: list[Metric]
    seeds: list[int]
    matrices: dict[str, ScoreMatrix]
    rows: list[Row]
    effects: list[Effect]  # on the primary metric
    timing_hardware: str | None  # of the arms' real-time factors
    test_set: str = ""
    further: list[Summary] = field(default_factory=list)  # of the other test sets, without p

    @property
    def by_test_set(self) -> list[Summary]:
        return [self, *self.further]

    @property
    def comparison_count(self) -> int:
        """The number of arms in Holm's correction."""
        return sum(row.arm.kind == "trained" for row in self.non_baseline_rows)

    @property
    def primary(self) -> Metric:
        return self.metrics[0]

    @property
    def matrix(self) -> ScoreMatrix:
        return self.matrices[self.primary.name]

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(self.table.varied + self.table.rechosen))

    @property
    def baseline(self) -> Row:
        return next(row for row in self.rows if row.arm.is_baseline)

    @property
    def non_baseline_rows(self) -> list[Row]:
        """The rows that are compared with the baseline, which the mixture is not."""
        return [r for r in self.rows if not r.arm.is_baseline and r.arm.kind != "mixture"]

    def is_undecided(self, row: Row, key: str) -> bool:
        """Return whether `key` is yet to be selected for `row`.

        Otherwise None is an ordinary value.
        """
        return key in self.table.rechosen and row.arm.values.get(key, "") is None


def summarize_table(table: Table, results: StudyResults) -> Summary:
    first, *others = (test_set.name for test_set in results.test_sets)
    further = [
        _summarize_test_set(_select_test_set(table, name), results, name, is_tested=False)
        for name in others
    ]
    return replace(_summarize_test_set(table, results, first, is_tested=True), further=further)


def _select_test_set(table: Table, name: str) -> Table:
    """Return `table` with the scores on the test set `name` as those of its runs."""
    arms = [
        replace(arm, runs=[replace(run, scores=run.further_scores.get(name)) for run in arm.runs])
        for arm in table.arms
    ]
    return replace(table, arms=arms)


def _summarize_test_set(
    table: Table, results: StudyResults, test_set: str, is_tested: bool
) -> Summary:
    names = [metric.name for metric in results.metrics]
    matrices = build_score_matrices(
        table.arms, results.seeds, dict.fromkeys([*names, RIGHT_LIPS, WRONG_LIPS])
    )
    # The primary metric is the first that has scores, which matters without references.
    primary_metric = next(
        (m for m in results.metrics if matrices[m.name].done.any()), results.metrics[0]
    )
    metrics = [
        primary_metric,
        *(metric for metric in results.metrics if metric is not primary_metric),
    ]
    primary = primary_metric.name
    arms = range(len(table.arms))
    baseline = next(i for i in arms if table.arms[i].is_baseline)
    differences = {
        i: {
            name: d
            for name in names
            if (d := matrices[name].compute_contrast({baseline: -1, i: 1}))
        }
        for i in arms
        if i != baseline and table.arms[i].kind != "mixture"
    }
    p_values = {
        i: d[primary].p if primary in d else math.nan
        for i, d in differences.items()
        if is_tested and table.arms[i].kind == "trained"
    }
    corrected = dict(zip(p_values, apply_holm_correction([*p_values.values()]), strict=True))
    means = [{name: matrix.compute_mean(i) for name, matrix in matrices.items()} for i in arms]
    unranked = dict.fromkeys(matrices, math.nan)
    ranked_means = [unranked if table.arms[i].kind == "mixture" else means[i] for i in arms]
    ranks = compute_mean_ranks(ranked_means, results.metrics)
    rows = [
        Row(
            arm=arm,
            seeds=int(matrices[primary].done[i].sum()),
            means=means[i],
            differences=differences.get(i, {}),
            p_holm=corrected.get(i, math.nan),
            mean_rank=ranks[i],
            deviations={
                name: matrices[name].compute_deviation(i) for name in names if arm.kind == "trained"
            },
        )
        for i, arm in enumerate(table.arms)
    ]
    effects = compute_grid_effects(table, matrices[primary]) if is_tested else []
    return Summary(
        table, metrics, results.seeds, matrices, rows, effects, results.timing_hardware, test_set
    )


def compute_mean_ranks(means: list[dict[str, float]], metrics: list[Metric]) -> list[float]:
    """Return each row's mean rank. Ties share the best rank; a row that lacks a metric gets NaN."""
    scores = np.array(
        [[row[m.name] * (1 if m.higher_is_better else -1) for m in metrics] for row in means]
    )
    scores = scores[:, ~np.isnan(scores).all(axis=0)]
    ranked = np.asarray(~np.isnan(scores).any(axis=1))
    return [
        1 + float((scores[ranked] > row).sum(axis=0).mean()) if is_ranked and row.size else math.nan
        for row, is_ranked in zip(scores, ranked, strict=True)
    ]
