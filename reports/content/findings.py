"""The sentences that state a table's findings and caveats."""

import math

from ...search_spaces.formatting import format_count
from ..formatting import (
    CITED_MARK,
    MISSING,
    format_fixed,
    format_metric_label,
    format_p_value,
    format_setting,
    format_with_unit,
    get_key_labels,
    join_words,
    quote_name,
    serialize_setting,
)
from ..results import Metric
from ..statistics.effects import Effect, LevelChange
from ..statistics.intervals import POWER, SIGNIFICANCE_LEVEL, Difference
from ..statistics.summary import Row, Summary


def format_findings(summary: Summary) -> list[str]:
    """Return a sentence for each arm and each grid effect that has a difference."""
    metric = summary.primary
    arms = [
        _format_arm_finding(row, summary)
        for row in summary.non_baseline_rows
        if metric.name in row.differences
    ]
    effects = [
        _format_finding(
            _format_effect_subject(e, summary), e.difference, e.p_holm, metric, len(summary.effects)
        )
        for e in summary.effects
        if e.difference
    ]
    if summary.further and (arms or effects):
        return [
            f"These findings are on the test set {quote_name(summary.test_set)}.",
            *arms,
            *effects,
        ]
    return arms + effects


def format_effect_label(effect: Effect, summary: Summary) -> str:
    labels = get_key_labels(summary.keys)
    return " × ".join(
        f"{labels[change.key]} on"
        if change.start is False and change.end is True
        else f"{labels[change.key]} {format_setting(change.start)}→{format_setting(change.end)}"
        for change in effect.changes
    )


def format_caveats(summary: Summary) -> list[str]:
    notes = []
    compared = [
        d for row in summary.non_baseline_rows if (d := row.differences.get(summary.primary.name))
    ]
    if any(len(d.per_seed) == 1 for d in compared):
        notes.append(
            "With one seed, an interval describes these checkpoints only, and no significance is"
            " claimed."
        )
    if compared and not summary.matrix.groups.by_speaker:
        notes.append(
            "The test speakers are too few, or unnamed, to be left out in turn. Clips are grouped"
            " by mixture, and the intervals hold for these speakers only."
        )
    done = summary.matrix.done[[row.arm.kind == "trained" for row in summary.rows]]
    if len({tuple(seeds) for seeds in done if seeds.any()}) > 1:
        notes.append(
            "The arms differ in their finished seeds. A mean uses the arm's own; a difference uses"
            " only those that both arms finished."
        )
    for part in summary.by_test_set:
        prefix = f"{part.test_set}: " if summary.further else ""
        notes += [prefix + note for note in _format_unscored_notes(part)]
    notes += _format_provenance_notes(summary)
    if ignoring_video := [
        quote_name(row.arm.name) for row in summary.non_baseline_rows if row.ignores_video
    ]:
        notes.append(
            "Little or no use of the video, by the wrong-lips control: "
            f"{join_words(ignoring_video)}."
        )
    notes += _format_model_notes(summary.metrics)
    if summary.table.rechosen:
        keys = join_words(summary.table.rechosen)
        notes.append(f"Chosen again on validation, unless an arm sets it: {keys}.")
    for kind in dict.fromkeys(key.partition(".")[0] for key in summary.table.varied):
        if names := [quote_name(r.arm.name) for r in summary.rows if kind in r.arm.skipped_stages]:
            notes.append(
                f"The output of {join_words(names)} does not use the {kind} stage, so that"
                " stage's settings have no effect there."
            )
    return notes


def _format_provenance_notes(summary: Summary) -> list[str]:
    notes, arms = [], [row.arm for row in summary.rows]
    if cited := [f"{row.name} from {row.source}" for row in summary.table.cited]:
        notes.append(
            f"{CITED_MARK} Cited, and not measured on these clips: {'; '.join(cited).rstrip('.')}."
        )
    if names := [quote_name(arm.name) for arm in arms if arm.kind == "estimates"]:
        notes.append(
            f"Scored from files that were made elsewhere, without seeds or p: {join_words(names)}."
        )
    if any(arm.recipe for arm in arms):
        for noun, counts in (
            ("training steps", {arm.steps for arm in arms} - {None}),
            ("search trials", {arm.trials for arm in arms} - {None}),
        ):
            if len(known := sorted(count or 0 for count in counts)) > 1:
                notes.append(
                    f"The rows differ in their {noun}, from {known[0]:,} to {known[-1]:,}."
                )
    return notes


def _format_unscored_notes(summary: Summary) -> list[str]:
    notes = []
    if count := summary.matrix.unreferenced:
        total = format_count(len(summary.matrix.clips) + summary.matrix.unscored, "clip")
        notes.append(
            f"Without a reference, and scored only by metrics that need none: {count:,} of {total}."
        )
    if unscored := [
        f"{format_count(count, 'clip')} for {metric.label}"
        for metric in summary.metrics
        if (count := summary.matrices[metric.name].unscored)
    ]:
        notes.append(f"Unscored, and left out of every arm: {join_words(unscored)}.")
    empty = [m.label for m in summary.metrics if not summary.matrices[m.name].done.any()]
    if empty and summary.matrix.done.any():
        notes.append(f"No clip has a score for {join_words(empty)}.")
    return notes


def _format_model_notes(metrics: list[Metric]) -> list[str]:
    labels: dict[str, list[str]] = {}
    for metric in filter(lambda metric: metric.model, metrics):
        labels.setdefault(metric.model, []).append(metric.label)
    return [f"{join_words(names)}: scored by {model}." for model, names in labels.items()]


def _format_arm_finding(row: Row, summary: Summary) -> str:
    subject = _format_arm_subject(row, summary)
    difference = row.differences[summary.primary.name]
    skipped = [k for k in row.arm.skipped_stages if k in summary.baseline.arm.skipped_stages]
    if difference.identical and skipped:
        return f"{subject} scores exactly as the baseline does: both skip the {skipped[0]} stage."
    if row.arm.kind == "estimates":
        change = format_difference(difference, summary.primary)
        return f"{subject} differs by {change} in {format_metric_label(summary.primary)}, untested."
    return _format_finding(
        subject, difference, row.p_holm, summary.primary, summary.comparison_count
    )


def _format_arm_subject(row: Row, summary: Summary) -> str:
    before, after = summary.baseline.arm.values, row.arm.values
    changes = [
        LevelChange(key, before[key], after[key])
        for key in summary.table.varied
        if key in before
        and key in after
        and serialize_setting(before[key]) != serialize_setting(after[key])
        and not summary.is_undecided(summary.baseline, key)
    ]
    if summary.table.design == "arms" or row.arm.recipe or not changes:
        return f"The arm {quote_name(row.arm.name)}"
    phrase = join_words(_format_level_change(change, summary) for change in changes)
    return phrase[0].upper() + phrase[1:]


def _format_level_change(change: LevelChange, summary: Summary) -> str:
    label = get_key_labels(summary.keys)[change.key]
    if isinstance(change.end, bool):
        return f"turning {label} {format_setting(change.end)}"
    return f"changing {label} from {format_setting(change.start)} to {format_setting(change.end)}"


def _format_effect_subject(effect: Effect, summary: Summary) -> str:
    scope = "Across the grid"
    if effect.measured < effect.possible:
        scope = f"In {effect.measured} of the {effect.possible} combinations of the other settings"
    phrase = join_words(_format_level_change(change, summary) for change in effect.changes)
    return f"{scope}, {phrase if len(effect.changes) == 1 else f'the interaction of {phrase}'}"


def _format_finding(
    subject: str, difference: Difference, p_holm: float, metric: Metric, comparison_count: int
) -> str:
    if difference.identical:
        return f"{subject} leaves {metric.label} exactly the same on every clip."
    change = format_with_unit(difference.estimate, metric, "+")
    if math.isnan(difference.low):
        return f"{subject} moves {metric.label} by {change}; one mixture gives no interval."

    def format_interval(sign: float) -> str:
        bounds = sorted((sign * difference.low, sign * difference.high))
        return " to ".join(format_fixed(bound, metric.decimals) for bound in bounds)

    if math.isnan(p_holm):
        return (
            f"{subject} moves {metric.label} by {change} ({format_interval(1)}) with this one seed."
        )
    p = f"p = {format_p_value(p_holm)}".replace("= <", "< ")
    if p_holm >= SIGNIFICANCE_LEVEL:
        detectable = format_with_unit(
            difference.compute_detectable_effect(comparison_count), metric
        )
        return (
            f"{subject} is inconclusive: {change} in {metric.label} ({format_interval(1)}; {p})."
            f" The table could have detected {detectable}, with {POWER:.0%} power."
        )
    verb = "gains" if (difference.estimate > 0) == metric.higher_is_better else "costs"
    size = format_with_unit(abs(difference.estimate), metric)
    sign = math.copysign(1, difference.estimate)
    return f"{subject} {verb} {size} in {metric.label} ({format_interval(sign)}; {p})."


def format_difference(difference: Difference | None, metric: Metric) -> str:
    if difference is None:
        return MISSING
    estimate = format_fixed(difference.estimate, metric.decimals, "+")
    if math.isnan(difference.low):
        return estimate
    low, high = (
        format_fixed(bound, metric.decimals) for bound in (difference.low, difference.high)
    )
    return f"{estimate} ({low}, {high})"
