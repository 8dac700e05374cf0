"""Joins the baselines of several studies into one table."""

from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from ..search_spaces.errors import BadInput
from .results import Arm, Metric, Run, StudyResults, Table, TestSet

TABLE_NAME = "comparison"


class Baseline(NamedTuple):
    """A study's baseline. Its costs exclude the frozen lip front end."""

    results: StudyResults  # with one table of one arm
    label: str | None
    front_end_parameters: int
    front_end_macs: int


def join_baselines(baselines: list[Baseline]) -> StudyResults:
    """Return results with one table of `baselines`, whose first row the others are compared with.

    It has the test sets and the metrics that all studies share, under the first one's names.
    """
    studies = [baseline.results for baseline in baselines]
    test_sets, metrics = _find_common_test_sets(studies), _find_common_metrics(studies)
    seeds = list(dict.fromkeys(seed for study in studies for seed in study.seeds))
    for study in studies[1:]:
        if set(study.seeds).isdisjoint(studies[0].seeds):
            raise BadInput(
                f"{studies[0].name} and {study.name} have no seed in common, so their differences "
                "cannot be paired; add one to `seeds`"
            )
    labels = [baseline.label for baseline in baselines]
    front_ends = {baseline.front_end_parameters for baseline in baselines}
    with_front_end = len(front_ends) > 1
    arms = [
        replace(
            _build_arm(baseline, test_sets, seeds, with_front_end),
            name=label if label and labels.count(label) == 1 else baseline.results.name,
            is_baseline=baseline is baselines[0],
        )
        for baseline, label in zip(baselines, labels, strict=True)
    ]
    treatment = "included" if with_front_end else "excluded" if any(front_ends) else None
    table = Table(TABLE_NAME, "studies", [], [], arms, frozen_front_end=treatment)
    return replace(
        studies[0],
        tables=[table],
        seeds=seeds,
        metrics=metrics,
        test_sets=test_sets,
        timing_hardware=None,
    )


def _find_common_test_sets(studies: list[StudyResults]) -> list[TestSet]:
    common = studies[0].test_sets
    for study in studies[1:]:
        seen = {test_set.digest: test_set.speakers_seen for test_set in study.test_sets}
        common = [
            replace(test_set, speakers_seen=test_set.speakers_seen or seen[test_set.digest])
            for test_set in common
            if test_set.digest in seen
        ]
        if not common:
            raise BadInput(
                f"{study.name} was not scored on the same clips as {studies[0].name}: their test "
                "data, its split, its mixtures or evaluate.reference differ. Give all studies one "
                "entry of evaluate.test_sets, which trains nothing"
            )
    return common


def _find_common_metrics(studies: list[StudyResults]) -> list[Metric]:
    common = [m for m in studies[0].metrics if all(m in study.metrics for study in studies)]
    if not common:
        raise BadInput("the studies have no metric in common; add one to evaluate.metrics")
    return common


def _build_arm(
    baseline: Baseline, test_sets: list[TestSet], seeds: list[int], with_front_end: bool
) -> Arm:
    study = baseline.results
    (arm,), runs = study.tables[0].arms, []
    by_seed = {run.seed: run for run in arm.runs}
    for seed in seeds:
        run = by_seed.get(seed) or Run(seed, "pending")
        scores = [run.scores, *(run.further_scores.get(t.name) for t in study.test_sets[1:])]
        by_digest = dict(zip((t.digest for t in study.test_sets), scores, strict=True))
        further: dict[str, pd.DataFrame] = {
            t.name: frame for t in test_sets[1:] if (frame := by_digest[t.digest]) is not None
        }
        runs.append(replace(run, scores=by_digest[test_sets[0].digest], further_scores=further))
    return replace(
        arm,
        runs=runs,
        values={},
        recipe=study.recipe,
        preset=study.preset,
        parameters=(arm.parameters or 0) + with_front_end * baseline.front_end_parameters,
        macs_per_second=(arm.macs_per_second or 0) + with_front_end * baseline.front_end_macs,
    )
