"""The sentences about a whole study: notices, the baseline, the search and failures."""

import math
from collections import defaultdict

import numpy as np

from ...search_spaces.formatting import format_count
from ..formatting import (
    format_fixed,
    format_setting,
    format_with_unit,
    get_key_labels,
    join_words,
    quote_name,
    truncate_middle,
)
from ..results import Search, StudyResults
from ..statistics.summary import RIGHT_LIPS, WRONG_LIPS, Summary

MAX_CAUSES = 10
MAX_NAMED_RUNS = 5
MAX_ERROR_LENGTH = 300


def format_notices(results: StudyResults) -> list[str]:
    """Return the warnings that qualify all numbers in the report."""
    notes = []
    if not results.finished:
        notes.append("Partial report: the study has not finished, and these numbers may change.")
    if results.data.synthetic:
        notes.append("The data is synthetic: these scores say nothing about real speech.")
    seen = [test_set.name for test_set in results.test_sets if test_set.speakers_seen]
    if 0 < len(seen) < len(results.test_sets):
        names = join_words(map(quote_name, seen))
        notes.append(f"Speakers of {names} were seen in training: new speakers may score lower.")
    elif seen or (results.data.test_speakers_seen and not results.test_sets[0].name):
        notes.append("Test speakers were seen in training: new speakers may score lower.")
    return notes


def format_headlines(results: StudyResults, summaries: list[Summary]) -> list[str]:
    search = results.search
    lines = [format_search_line(search), _format_winner_line(search)] if search else []
    if not summaries:
        return [*filter(None, lines), "There are no tables yet."]
    lines += [_format_validation_line(summaries[0]), _format_wrong_lips_line(summaries[0])]
    panel = summaries[0].matrix
    if panel.unreferenced and panel.unreferenced == len(panel.clips) + panel.unscored:
        lines.append("Tables are scored on test, which has no references.")
    else:
        lines.append(f"Tables are scored on test, against the {results.reference} reference.")
    return [line for line in lines if line]


def format_search_line(search: Search, title: str = "Search") -> str:
    trials = search.trials
    states = ", ".join(f"{n:,} {state}" for state, n in trials["state"].value_counts().items())
    line = f"{title}: {len(trials):,} of {format_count(search.requested, 'trial')}"
    line += f" ({states})." if states else "."
    if search.budget:
        line += f" They used {search.spent_budget:.3g} of a budget of {search.budget:g} trainings."
    if search.exhausted:
        line += " The space is exhausted."
    elif search.out_of_time:
        line += " Its time budget ended it."
    if search.winner is None:
        return f"{line} No winner has been chosen."
    objective = trials.loc[trials["trial"] == search.winner, "objective"].iloc[0]
    return (
        f"{line} Trial {search.winner} is the best, with {search.objectives[0]} ="
        f" {objective:.4g} on validation.{_format_gain(search, objective)}"
    )


def _format_winner_line(search: Search) -> str | None:
    if search.winner is None:
        return None
    winner = search.trials[search.trials["trial"] == search.winner].iloc[0]
    labels = get_key_labels(search.keys)
    settings = [
        f"{label}={format_setting(winner[key])}"
        for key, label in labels.items()
        if winner[key] is not None
    ]
    if not settings:
        return None
    line = f"Its settings are {join_words(settings)}."
    if search.keys_at_bounds:
        keys = join_words(labels[key] for key in search.keys_at_bounds)
        line += f" It lies at a bound of the range of {keys}, so a wider range may score higher."
    return line


def _format_gain(search: Search, best_objective: float) -> str:
    objectives = search.trials.loc[search.trials["trial"] == search.study_trial, "objective"]
    if objectives.isna().all():
        return ""
    settings = "the study's own settings"
    settings = settings if search.contains_study_values else f"the point nearest to {settings}"
    if search.winner == search.study_trial:
        return f" It has {settings}, so the gain over them is 0."
    gain = best_objective - objectives.iloc[0]
    return f" Its gain over trial {search.study_trial}, {settings}, is {gain:.3g}."


def format_failures(results: StudyResults) -> list[str]:
    """Return a line for each cause of failure, with the runs and trials that it affected."""
    labels_by_cause: dict[tuple[str, str], list[str]] = defaultdict(list)
    for table in results.tables:
        for arm in table.arms:
            location = "" if arm.is_baseline or len(results.tables) == 1 else f" in {table.name}"
            for run in arm.runs:
                seed = f" seed {run.seed}" if arm.kind == "trained" else ""
                labels = f"{quote_name(arm.name)}{location}{seed}"
                labels_by_cause[run.state, run.error or ""].append(labels)
    searches = [("", results.search)] if results.search else []
    searches += [(f" of {quote_name(name)}", search) for name, search in results.retuned.items()]
    for location, search in searches:
        for trial, state, error in search.trials[["trial", "state", "error"]].to_numpy():
            labels_by_cause[state, error if isinstance(error, str) else ""].append(
                f"trial {trial}{location}"
            )
    lines = [
        _format_failure_line(state, error, list(dict.fromkeys(labels)))
        for (state, error), labels in labels_by_cause.items()
        if state in ("failed", "diverged")
    ]
    if len(lines) > MAX_CAUSES:
        lines[MAX_CAUSES:] = [f"And {format_count(len(lines) - MAX_CAUSES, 'other cause')}."]
    return lines


def _format_failure_line(state: str, error: str, labels: list[str]) -> str:
    if len(labels) > MAX_NAMED_RUNS:
        labels = [*labels[:MAX_NAMED_RUNS], f"{len(labels) - MAX_NAMED_RUNS:,} more"]
    reason = truncate_middle(error, MAX_ERROR_LENGTH)
    return f"{state.capitalize()}: {join_words(labels)}. {reason}".strip()


def _format_validation_line(summary: Summary) -> str | None:
    runs = [r for r in summary.baseline.arm.runs if r.state == "complete" and r.validation]
    if not runs or runs[0].curves is None:
        return None
    means = {
        name: float(np.mean([r.validation[name] for r in runs])) for name in runs[0].validation
    }
    metrics = {metric.name: metric for metric in summary.metrics}
    parts = [
        f"{m.label} {format_with_unit(means[name], m)}"
        for name, m in metrics.items()
        if name in means
    ]
    if RIGHT_LIPS not in metrics:
        parts.append(f"SI-SNRi {format_fixed(means[RIGHT_LIPS], 2)} dB")
    stage = runs[0].curves["stage"].iloc[-1]
    subject = "Baseline" if stage == "train" else f"The baseline's {stage} stage"
    return (
        f"{subject} on validation, against its training target, over"
        f" {format_count(len(runs), 'seed')}: {', '.join(parts)}."
    )


def _format_wrong_lips_line(summary: Summary) -> str | None:
    right, wrong = (summary.baseline.means[name] for name in (RIGHT_LIPS, WRONG_LIPS))
    if math.isnan(right - wrong):
        if summary.matrix.unreferenced and not summary.matrices[RIGHT_LIPS].done.any():
            return "There is no wrong-lips control, since it needs references."
        return None
    line = (
        f"Wrong-lips control: the baseline's SI-SNRi is {format_fixed(right, 2)} dB with the "
        "target's lips"
        f" and {format_fixed(wrong, 2)} dB with the wrong ones."
    )
    if summary.baseline.ignores_video:
        line += " The model makes little or no use of the video."
    return line
