"""The stage graph of a study."""

import io
from collections import Counter
from typing import NamedTuple

import pandas as pd
from pyarrow import ArrowInvalid

from ...search_spaces.ablations import BASELINE, Ablation
from ...search_spaces.dotted_keys import FlatConfig
from ...search_spaces.errors import prefix_errors
from ..search.state import SearchState
from ..stages.builder import StageBuilder
from ..stages.config import Configuration
from ..storage.filesystem import DamagedFileError
from ..storage.hashing import hash_json
from ..storage.references import StageReferences, get_references_name
from ..storage.stage_store import SCORES, Stage
from .arms import ArmSpec, list_arm_specs, name_arms
from .provisional import build_provisional_plan
from .tables import TablePlan, TrainedRow, UntrainedRow, build_untrained_rows, check_table
from .variant import Variant


class StudyPlan:
    """The stages of a study that are known so far.

    Stages that depend on a search's best trial or on an evaluation are added by `refresh` once that
    has finished.
    """

    def __init__(self, builder: StageBuilder) -> None:
        self.builder = builder
        self.search: SearchState | None = None
        self.retuned: dict[str, SearchState] = {}
        self._retuned_by_changes: dict[str, SearchState] = {}
        # Built first, so that its errors are not attributed to the search.
        builder.build_training_stages(builder.base, [{}], 0, BASELINE)
        builder.check_testable(builder.base)
        if builder.study.search:
            with prefix_errors("search"):
                self.search = SearchState(builder, builder.study.search, "search", {})
                if self.search.settings.constraints and not self.search.trials:
                    self.search.check_feasible()
        self._arms: dict[str, list[ArmSpec]] = {}
        self._untrained_rows: dict[str, list[UntrainedRow]] = {}
        for name, ablation in builder.study.ablations.items():
            with prefix_errors(f"ablations.{name}"):
                check_table(builder, ablation)
                self._arms[name] = list_arm_specs(builder, ablation)
                self._untrained_rows[name] = build_untrained_rows(builder, ablation)
        self.provisional = build_provisional_plan(builder, self.search, self._arms)
        self.refresh()

    def refresh(self) -> None:
        self.variants: dict[str, Variant] = {}
        self.tables: list[TablePlan] = []
        self.baseline = self._get_variant(BASELINE, self.builder.base, {}, self.search)
        if self.baseline is None:
            return
        row = TrainedRow(BASELINE, self.baseline, self.baseline.final_config, self.search)
        self.baseline_table = TablePlan(BASELINE, None, [row], [])
        for name, ablation in self.builder.study.ablations.items():
            with prefix_errors(f"ablations.{name}"):
                rows = self._build_rows(name, ablation, self.baseline)
                self.tables.append(TablePlan(name, ablation, rows, self._untrained_rows[name]))
        self.tables = self.tables or [self.baseline_table]
        for table in self.tables:
            for variant in {row.variant for row in table.rows}:
                variant.tables.append(table.name)
        self._add_showcases(self.baseline)

    def list_untrained_rows(self) -> list[UntrainedRow]:
        return [row for rows in self._untrained_rows.values() for row in rows]

    @property
    def searches(self) -> list[SearchState]:
        return [*filter(None, [self.search]), *self._retuned_by_changes.values()]

    def list_stages(self) -> list[Stage]:
        """Return each known stage once, in dependency order.

        The stages of pruned trials are excluded, as are complete trials' deleted trainings.
        """
        store = self.builder.store
        stages = [stage for search in self.searches for stage in search.shared_stages]
        for search in self.searches:
            for trial in filter(lambda trial: trial.state != "pruned", search.trials):
                evaluation = search.get_evaluation_stage(trial)
                trial_stages = [*evaluation.upstream, evaluation]
                stages += (
                    filter(store.is_done, trial_stages)
                    if trial.state == "complete"
                    else trial_stages
                )
        distinct = {stage.id: stage for stage in stages + self.list_table_stages()}.values()
        return [
            stage for stage in distinct if store.is_done(stage) or not store.find_divergence(stage)
        ]

    def list_table_stages(self) -> list[Stage]:
        if self.baseline is None:
            return self.provisional.search_independent_stages
        replicates = [r for variant in self.variants.values() for r in variant.replicates]
        replicates += [row.replicate for row in self.list_untrained_rows()]
        return list({stage.id: stage for r in replicates for stage in r.stages}.values())

    def count_remaining_epochs(self) -> Counter[str]:
        """Return an upper bound on the epochs left to train, by stage kind."""
        store = self.builder.store
        epochs: Counter[str] = Counter()
        for stage in [] if self.baseline else self.provisional.placeholder_stages:
            epochs[stage.kind] += stage.epochs
        for search in self.searches:
            epochs += search.remaining_epochs
        shared = [stage for search in self.searches for stage in search.shared_stages]
        for stage in shared + self.list_table_stages():
            if not (store.is_done(stage) or store.find_divergence(stage)):
                epochs[stage.kind] += stage.epochs - len(store.read_history(stage))
        return +epochs

    def _get_variant(
        self, name: str, base: Configuration, changes: FlatConfig, search: SearchState | None
    ) -> Variant | None:
        """Return the variant for `changes` to `base`, or None until `search` has a best trial."""
        if search and (search.runnable_count or search.best_trial is None):
            return None
        config = _apply_best_trial(base, changes, search)
        points = search.list_arm_points(config, changes) if search else [{}]
        variant = Variant(self.builder, name, config, points, search.objective if search else None)
        return self.variants.setdefault(
            hash_json(variant.get_identity(variant.replicates[0])), variant
        )

    def _build_rows(self, table: str, ablation: Ablation, baseline: Variant) -> list[TrainedRow]:
        rows: dict[str, TrainedRow] = {}
        for name, arm in name_arms(
            self._arms[table], ablation, baseline.config, baseline.post_hoc_keys
        ):
            own_search = self.search if name == BASELINE else None
            if name != BASELINE and ablation.retune and self.search:
                own_search = self._get_retuned_search(f"{table}/{name}", arm, self.search)
            search = own_search or (None if arm.has_own_recipe else self.search)
            if variant := self._get_variant(arm.run_name, arm.base, arm.overrides, search):
                # Arms that share a variant may differ in settings that have no effect on it.
                point = variant.selected_point or {}
                config = _apply_best_trial(arm.base, arm.overrides | point, search)
                rows[name] = TrainedRow(name, variant, config, own_search, arm.has_own_recipe)
        return list(rows.values())

    def _get_retuned_search(
        self, name: str, arm: ArmSpec, search: SearchState
    ) -> SearchState | None:
        """Return the search of `arm`, or None if it leaves no key to search."""
        if (settings := arm.restrict_search(search.settings)) is None:
            return None
        key = hash_json([arm.base.recipe_name, arm.base.preset, arm.has_own_recipe, arm.overrides])
        if key not in self._retuned_by_changes:
            self._retuned_by_changes[key] = SearchState(
                self.builder, settings, name, arm.overrides, arm.base
            )
        self.retuned[name] = self._retuned_by_changes[key]
        return self.retuned[name]

    def _add_showcases(self, baseline: Variant) -> None:
        store = self.builder.store
        scored = {
            variant: next((r for r in variant.replicates if r.test and store.is_done(r.test)), None)
            for variant in self.variants.values()
        }
        if (first := scored[baseline]) is None or first.test is None:
            return
        try:
            clips = _select_example_clips(
                pd.read_parquet(io.BytesIO(store.read_artifact(first.test, SCORES)))
            )
        except ArrowInvalid:
            raise DamagedFileError(
                store.get_uri(first.test, SCORES), "run the study again"
            ) from None
        for variant, replicate in scored.items():
            if replicate and replicate.test:
                replicate.showcase = self.builder.build_showcase_stage(
                    variant.final_config, replicate.test, clips
                )


def _apply_best_trial(
    base: Configuration, changes: FlatConfig, search: SearchState | None
) -> Configuration:
    best_trial = search and search.best_trial
    return base.apply_overrides((best_trial.params if best_trial else {}) | changes)


def _select_example_clips(scores: pd.DataFrame) -> dict[str, list[int]]:
    clean = scores.query("condition == 'clean' and si_snri.notna()")
    ranked = clean.sort_values("si_snri", kind="stable")[["mixture", "target"]].to_numpy().tolist()
    positions = {"median": len(ranked) // 2, "best": -1, "worst": 0}
    return {rank: ranked[position] for rank, position in positions.items() if ranked}


class Estimate(NamedTuple):
    """The time and disk space that the rest of a study needs."""

    seconds: float
    disk_bytes: int
    may_stop_early: bool  # if so, both are upper bounds
    scaled_by_macs: bool


def record_stage_references(plan: StudyPlan, is_complete: bool = False) -> None:
    """Store the references of `plan`.

    Until `is_complete`, those of the last complete run remain.
    """
    builder = plan.builder
    files, name = builder.store.files, get_references_name(builder.study, builder.work_directory)
    previous = files.read_json(name, {}, ignore_damage=True)
    needed = {stage.directory for stage in plan.list_stages()}
    needed |= set() if is_complete else set(previous.get("needed", []))
    trials = [
        search.get_evaluation_stage(trial) for search in plan.searches for trial in search.trials
    ]
    pruned = {stage.directory for trial in trials for stage in trial.upstream} - needed
    evaluations = {trial.directory for trial in trials}
    ever = needed | pruned | evaluations | set(previous.get("ever", []))
    files.write_json(
        name, StageReferences(builder.study.name, *map(sorted, (needed, pruned, ever)))._asdict()
    )
