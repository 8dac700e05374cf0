"""The plan of the tables before the search has a best trial. Building it validates every arm."""

from dataclasses import dataclass

from ...search_spaces.ablations import BASELINE
from ...search_spaces.errors import prefix_errors
from ..search.space import SearchSpace
from ..search.state import SearchState
from ..stages.builder import StageBuilder
from ..stages.config import Configuration
from ..stages.model_cost import get_model_cost
from ..storage.stage_store import Stage, find_common_prefix
from .arms import ArmSpec


@dataclass(frozen=True)
class ProvisionalPlan:
    arms: dict[str, list[tuple[str, Configuration]]]  # by table, with the configured settings
    search_independent_stages: list[Stage]  # trainings that no searched key affects
    placeholder_stages: list[Stage]  # for the other trainings; only valid for counting


def build_provisional_plan(
    builder: StageBuilder, search: SearchState | None, tables: dict[str, list[ArmSpec]]
) -> ProvisionalPlan:
    seeds = builder.study.seeds
    planned = [(BASELINE, ArmSpec(BASELINE, BASELINE, {}, builder.base, {}))]
    planned += [
        (t, arm) for t, arms in tables.items() for arm in arms if arm.raw_changes or arm.overrides
    ]
    arms: dict[str, list[tuple[str, Configuration]]] = {}
    independent_stages: dict[str, Stage] = {}
    placeholder_stages: dict[str, Stage] = {}
    for table, arm in planned:
        name = arm.run_name
        with prefix_errors(f"ablations.{table}, {name}" if arm.raw_changes else BASELINE):
            config = arm.base.apply_overrides(arm.overrides)
            config.recipe.check_settings(config.settings)
            config.check_has_effect(arm.overrides)
            builder.check_comparable(builder.base, config, arm.overrides, ["validation", "test"])
            get_model_cost(builder, config)
            configs = _list_boundary_configs(builder, search, table, arm)
            chains = (builder.build_training_stages(c, [{}], seeds[0], name) for c in configs)
            prefix_length = len(find_common_prefix(chains))
        arms.setdefault(table, []).append((name, config))
        for seed in seeds:
            chain = builder.build_training_stages(configs[-1], [{}], seed, f"{name} seed={seed}")
            for position, stage in enumerate(chain):
                stages = independent_stages if position < prefix_length else placeholder_stages
                stages.setdefault(stage.id, stage)
    return ProvisionalPlan(arms, [*independent_stages.values()], [*placeholder_stages.values()])


def _list_boundary_configs(
    builder: StageBuilder, search: SearchState | None, table: str, arm: ArmSpec
) -> list[Configuration]:
    """Return the settings of `arm` at each boundary of the search whose result it uses."""
    space = search.space if search else None
    if search and arm.has_own_recipe:
        settings = builder.study.ablations[table].retune and arm.restrict_search(search.settings)
        space = SearchSpace.from_distributions(arm.base, settings.space) if settings else None
    boundaries = space.list_boundary_configs() if space else [{}]
    return [arm.base.apply_overrides(boundary | arm.overrides) for boundary in boundaries]
