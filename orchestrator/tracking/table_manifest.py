"""Describes a table and its rows for the study manifest."""

from typing import Any

from ...search_spaces.ablations import RECIPE_KEYS, Ablation
from ...trainables.training.trainer import count_steps_per_epoch
from ..planning.arms import CellFormatter, get_row_values
from ..planning.study_plan import StudyPlan
from ..planning.tables import TablePlan, TrainedRow, UntrainedRow, get_cited_scores
from ..planning.timing import Timing, get_timing_key
from ..stages.model_cost import get_model_cost, should_count_front_ends
from .run_specs import get_replicate_key


def describe_table(plan: StudyPlan, table: TablePlan, timing: Timing) -> dict[str, Any]:
    builder, ablation = plan.builder, table.ablation or Ablation.model_construct()
    varied, formatter = ablation.keys, CellFormatter(ablation)
    searched = plan.search.space.keys if plan.search else []
    rechosen = [
        key
        for key in searched
        if key not in varied and (ablation.retune or builder.base.is_post_hoc(key))
    ]
    configs = [row.config for row in table.rows]
    with_front_end = should_count_front_ends(builder, configs)
    is_frozen = any(get_model_cost(builder, config).front_end_params for config in configs)
    arms = []
    for row in table.rows:
        values = get_row_values(row.config, [*varied, *rechosen])
        if row.variant.selected_point is None:
            values |= dict.fromkeys(values.keys() & row.variant.post_hoc_keys)
        cells = {key: formatter.abbreviate_value(value) for key, value in values.items()}
        arms.append(_describe_trained_row(plan, row, with_front_end, timing) | {"values": cells})
    for row in table.untrained_rows:
        arms.insert(len(arms) if row.arm else 0, _describe_untrained_row(row, builder.study.seeds))
    return {
        "name": table.name,
        "design": ablation.design if table.ablation else "baseline",
        "varied": varied,
        "rechosen": rechosen,
        "levels": {
            key: [formatter.abbreviate_value(_resolve_level(table, key, level)) for level in levels]
            for key, levels in ablation.levels.items()
        },
        "arms": arms,
        "frozen_front_end": ("included" if with_front_end else "excluded") if is_frozen else None,
        "cited": [
            {"name": name, "source": row.source, "scores": get_cited_scores(builder, row)}
            | {"parameters": row.params, "macs_per_second": row.macs}
            for name, row in ablation.cited.items()
        ],
        **ablation.model_dump(include={"caption", "label", "columns", "deviation"}),
    }


def _describe_trained_row(
    plan: StudyPlan, row: TrainedRow, with_front_end: bool, timing: Timing
) -> dict[str, Any]:
    builder, config = plan.builder, row.config
    parameters, macs = get_model_cost(builder, config).get_totals(with_front_end)
    train_sections = [training.settings.train for training in config.trainings]
    index = builder.get_index(config)
    description = {
        "name": row.name,
        "parameters": parameters,
        "macs_per_second": macs,
        "real_time_factor": timing.real_time_factors.get(get_timing_key(config, with_front_end)),
        "runs": [get_replicate_key(row.variant, replicate) for replicate in row.variant.replicates],
        "steps_per_epoch": [
            count_steps_per_epoch(t, index) * bool(t.epochs) for t in train_sections
        ],
        "trials": len(row.search.trials) if row.search else 0,
    }
    if any(
        f".{key}".endswith(".lips.front_end") and v == "none" for key, v in config.values.items()
    ):
        description["is_audio_only"] = True
    return description | (get_row_values(config, RECIPE_KEYS) if row.has_own_recipe else {})


def _describe_untrained_row(row: UntrainedRow, seeds: list[int]) -> dict[str, Any]:
    return {
        "name": row.name,
        "kind": "estimates" if row.arm else "mixture",
        "values": {},
        "parameters": row.arm and row.arm.params,
        "macs_per_second": row.arm and row.arm.macs,
        "runs": [row.run_key] * len(seeds),
    }


def _resolve_level(table: TablePlan, key: str, level: Any) -> Any:
    """Return `level` as the validated settings have it, in which `off` has become False."""
    config = next((row.config for row in table.rows if row.config.has_key(key)), None)
    return config.apply_overrides({key: level}).values[key] if config else level
