"""Renders a study's plan."""

from collections import Counter
from typing import Any

from rich import box, filesize
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ...search_spaces.ablations import BASELINE
from ...search_spaces.formatting import format_count, format_duration
from ..cluster.resources import ResourceAllocation
from ..planning.study_plan import Estimate, StudyPlan
from ..planning.upgrades import list_upgrade_notices
from ..search.state import SearchState
from ..stages.model_cost import get_model_cost, should_count_front_ends


def serialize_plan(plan: StudyPlan, estimate: Estimate | None) -> dict[str, Any]:
    store = plan.builder.store
    stages = [{"kind": s.kind, "id": s.id, "done": store.is_done(s)} for s in plan.list_stages()]
    return {"stages": stages} | ({"estimate": estimate._asdict()} if estimate else {})


def summarize_plan(plan: StudyPlan, allocation: ResourceAllocation) -> list[str]:
    builder, lines = plan.builder, []
    study, data = builder.study, builder.get_index(builder.base).describe_data(builder.base.data)
    clips = ", ".join(f"{count} {split}" for split, count in data["clips"].items())
    origin = "synthetic data" if data["synthetic"] else data["name"]
    lines.append(f"{study.name}: {study.recipe} ({study.preset}) on {origin}; clips: {clips}")
    if study.test_sets:
        counts = {
            t.name: builder.indexes.get_data(builder.base, t).count_test_mixtures()
            for t in builder.test_sets
        }
        lines.append(
            f"test mixtures: {', '.join(f'{n:,} in {name}' for name, n in counts.items())}"
        )
    lines += list_upgrade_notices(builder)
    for search in plan.searches:
        finished_count = sum(trial.is_finished for trial in search.trials)
        count, budget = search.remaining_count, search.settings.budget
        bound = "up to " if budget and count else ""
        line = f"{search.name}: {bound}{count} trials to run, {finished_count} reused"
        line += f"; {search.spent_budget:.3g} of {budget:g} trainings used" if budget else ""
        lines += filter(None, [line, describe_carried_trials(search)])
        if search.remaining_count and search.best_trial:
            lines.append(
                "More trials can change the best trial; the arms are then retrained with its "
                "settings."
            )
    counts = Counter((stage.kind, builder.store.is_done(stage)) for stage in plan.list_stages())
    for kind in dict.fromkeys(kind for kind, _ in counts):
        lines.append(f"{kind} stages: {counts[kind, False]} to run, {counts[kind, True]} reused")
    if plan.baseline is None:
        lines.append(
            f"After the search: up to {len(plan.provisional.placeholder_stages)} trainings for the "
            "tables."
        )
    return [*lines, f"Trainings run {allocation}."]


def describe_carried_trials(search: SearchState) -> str | None:
    if not search.carried_trial_count:
        return None
    trials = format_count(search.carried_trial_count, "earlier trial")
    line = f"{search.name}: kept {trials} inside the edited space."
    if search.remaining_count or search.is_exhausted:
        return line
    limits = {
        "search.trials": len(search.trials) >= search.settings.trial_limit,
        "search.budget": not search.scheduler.affordable_trial_count,
        "search.hours": search.is_out_of_time,
    }
    reached = " and ".join(name for name, is_reached in limits.items() if is_reached)
    return f"{line} No trial remains; raise {reached} to search the new space."


def render_plan(
    plan: StudyPlan, allocation: ResourceAllocation, estimate: Estimate | None
) -> RenderableType:
    builder = plan.builder
    parts: list[RenderableType] = [Text(line) for line in summarize_plan(plan, allocation)]
    tables = {
        table.name: [(row.name, row.config, row.variant.replicates) for row in table.rows]
        for table in plan.tables
    }
    if plan.baseline is None:
        parts.append(
            Text("\nThese sizes are for the configured settings; the search may change them.")
        )
        tables = {
            name: [(arm, config, []) for arm, config in arms]
            for name, arms in plan.provisional.arms.items()
        }
    for name, rows in tables.items():
        table = Table("arm", title=Text(name), title_justify="left", box=box.SIMPLE_HEAD)
        for heading in ("parameters", "GMAC/s", "seeds trained"):
            table.add_column(heading, justify="right")
        with_front_end = should_count_front_ends(builder, (config for _, config, _ in rows))
        for arm, config, replicates in rows:
            parameters, macs = get_model_cost(builder, config).get_totals(with_front_end)
            done = sum(builder.store.is_done(replicate.chain[-1]) for replicate in replicates)
            seeds = f"{done} of {len(builder.study.seeds)}"
            label = (arm == BASELINE and builder.study.label) or arm
            table.add_row(Text(label), f"{parameters:,}", f"{macs / 1e9:.3g}", seeds)
        parts += [Text(), table]
    return Group(*parts, *map(Text, _describe_estimate(estimate) if estimate else []))


def _describe_estimate(estimate: Estimate) -> list[str]:
    if not estimate.seconds:
        return ["Nothing is left to train or score."]
    lines = [
        f"Remaining: about {format_duration(estimate.seconds)}, and "
        f"{filesize.decimal(estimate.disk_bytes)} of checkpoints, weights and scores.",
        "Measured at this machine's current speed, excluding start-up and the report.",
    ]
    if estimate.may_stop_early:
        lines.append("Early stopping can shorten it: every training is counted in full.")
    if estimate.scaled_by_macs:
        lines.append("Some models were not timed, but scaled from another by their MACs.")
    return lines
