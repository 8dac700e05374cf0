"""A distinct configuration of the final tables, trained on each of the study's seeds."""

from dataclasses import dataclass, field

from ...search_spaces.dotted_keys import FlatConfig
from ..search.objective import Objective
from ..stages.builder import StageBuilder
from ..stages.config import Configuration
from ..storage.stage_store import Stage


@dataclass
class Replicate:
    """The stages of one seed that are known so far."""

    seed: int
    chain: tuple[Stage, ...]
    validation: Stage | None = None  # scores the post-hoc configurations
    tests: dict[str, Stage] = field(default_factory=dict)  # by test set, in the study's order
    showcase: Stage | None = None

    @property
    def test(self) -> Stage | None:
        """The evaluation on the first test set that it has one for."""
        return next(iter(self.tests.values()), None)

    @property
    def stages(self) -> list[Stage]:
        return [*self.chain, *filter(None, [self.validation, *self.tests.values(), self.showcase])]


class Variant:
    """One configuration with a replicate for each seed.

    `points` lists post-hoc configurations, of which one is selected on validation for all seeds.
    """

    def __init__(
        self,
        builder: StageBuilder,
        name: str,
        config: Configuration,
        points: list[FlatConfig],
        objective: Objective | None,
    ) -> None:
        self.name, self.config, self.points = name, config, points
        config.recipe.check_settings(config.settings)
        self.tables: list[str] = []
        self._has_base_finish = type(config.recipe).finish is type(builder.base.recipe).finish
        self.post_hoc_keys = list(dict.fromkeys(key for point in points for key in point))
        self.replicates: list[Replicate] = []
        for seed in builder.study.seeds:
            label = self.get_label(seed)
            replicate = Replicate(seed, builder.build_training_stages(config, points, seed, label))
            if objective and self.post_hoc_keys:
                replicate.validation = builder.build_validation_stage(
                    config, points, objective.metrics, seed, label
                )
            self.replicates.append(replicate)

        self.selected_point = (
            self._select_point(builder, objective) if objective and self.post_hoc_keys else {}
        )
        self.final_config = config.apply_overrides(self.selected_point or {})
        if self.selected_point is not None:
            for replicate in self.replicates:
                label = self.get_label(replicate.seed)
                stages = builder.build_test_stages(self.final_config, replicate.seed, label)
                replicate.tests = {stage.test_set.name: stage for stage in stages}

    def get_label(self, seed: int) -> str:
        return f"{self.name} seed={seed}"

    def get_identity(self, replicate: Replicate) -> object:
        """Return the identity of `replicate`, whichever post-hoc configuration is selected."""
        values = self.config.values
        fixed = [
            key for key in values if self.config.is_post_hoc(key) and key not in self.post_hoc_keys
        ]
        identity = [replicate.chain[-1].id, self.config.select_values(fixed), self.points]
        return identity if self._has_base_finish else [*identity, self.config.recipe_name]

    def _select_point(self, builder: StageBuilder, objective: Objective) -> FlatConfig | None:
        store, means = builder.store, []
        for validation in filter(None, (replicate.validation for replicate in self.replicates)):
            if result := store.read_result(validation):
                means.append(result["means"])
            elif not (store.find_divergence(validation) or store.find_error(validation)):
                return None
        return self.points[objective.select_best_point(means)] if means else None
