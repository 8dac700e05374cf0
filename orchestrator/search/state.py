"""The state of one search: its trials, their stages and its limits."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from ...search_spaces.dotted_keys import FlatConfig
from ...search_spaces.errors import BadInput
from ...search_spaces.search import Search
from ..stages.builder import StageBuilder
from ..stages.config import Configuration
from ..stages.model_cost import get_model_cost
from ..storage.hashing import hash_json
from ..storage.stage_store import Stage, find_common_prefix
from ..storage.study_store import Trial
from .objective import Objective
from .promotion import PromotionScheduler
from .rungs import RungSchedule, TrialLength
from .sampler import TrialFactory
from .space import SearchSpace
from .space_edits import merge_earlier_trials, record_search
from .start_points import resolve_start_points, select_arm_start_points


class SearchState:
    """The trials of one search.

    Args:
        builder: The study's stage builder.
        settings: The `search` section.
        name: The search's name in messages.
        fixed: The overrides of an arm that is retuned.
        base: The settings that `fixed` overrides. Defaults to the study's.
    """

    def __init__(
        self,
        builder: StageBuilder,
        settings: Search,
        name: str,
        fixed: FlatConfig,
        base: Configuration | None = None,
    ) -> None:
        self.builder, self.settings, self.name = builder, settings, name
        self.objective = Objective(settings.objective)
        self.base = (base or builder.base).apply_overrides(fixed | settings.overrides)
        self.space = SearchSpace.from_distributions(self.base, settings.space).filter_keys(
            lambda key: key not in fixed
        )
        # A trial samples training keys and evaluates all post-hoc configurations, if it has
        # training keys.
        trained = self.space.filter_keys(lambda key: not self.base.is_post_hoc(key))
        self.sampled_space = trained if trained.dimensions else self.space
        self._boundary_stages = [
            self.build_evaluation_stage(boundary, "search")
            for boundary in self.sampled_space.list_boundary_configs()
        ]
        for boundary in self.space.list_boundary_configs():
            config = self.base.apply_overrides(boundary)
            config.check_has_effect(boundary)
            builder.check_comparable(self.base, config, boundary, ["validation"])
        test_fingerprints = (
            builder.get_split_identity(c, "test")["files"] for c in (self.base, builder.base)
        )
        if len(set(test_fingerprints)) > 1:
            raise BadInput(
                "search.overrides must not change the split, or the search could see test clips"
            )

        self._evaluations: dict[int, Stage] = {}
        self.id = hash_json(self._build_identity())[:16]
        self.trials = builder.study_store.read_trials(self.id)
        self._unsaved_trials = merge_earlier_trials(self, self.trials)
        del self.trials[settings.trial_limit :]
        self.carried_trial_count = len(self._unsaved_trials)  # from before an edit to the space
        self._build_policy(fixed)
        self.is_attempted = False  # by this process
        self.elapsed_seconds: float = builder.study_store.read_shared_state(
            f"searches/{self.id}/seconds", 0.0, ignore_damage=True
        )
        self._is_marked_exhausted = builder.study_store.read_shared_state(
            f"searches/{self.id}/exhausted", False, ignore_damage=True
        )
        for trial in filter(lambda trial: trial.state == "complete", self.trials):
            # After a change to a metric, trials are rescored but not resampled.
            if builder.store.is_done(evaluation := self.get_evaluation_stage(trial)):
                self.finalize_trial(trial)
            # A trial whose weights were deleted by `keep.weights` keeps its stored score.
            elif not builder.store.has_lost_weights(evaluation.upstream[-1]):
                trial.state, trial.objectives = "running", []

    def _build_policy(self, fixed: FlatConfig) -> None:
        settings, space = self.settings, self.sampled_space
        lengths = [*map(self._get_length, self._boundary_stages)]
        self.schedule = RungSchedule(
            settings.early_stopping if self.uses_pruning else None,
            min((stage.epochs for stage in self.first_trial_trainings), default=0),
            len(self.objective.sums),
            lambda trial: self._get_length(self.get_evaluation_stage(trial)),
        )
        start_points = (
            resolve_start_points(space, settings.start, self.allows_params)
            if self.name == "search"
            else select_arm_start_points(space, settings.start, fixed)
        )
        self._factory = TrialFactory(
            space,
            self.schedule,
            settings.sampler,
            settings.seed,
            start_points,
            self.allows_params,
        )
        self.full_epochs = max(lengths).total_epochs  # the unit of `search.budget`
        if len(set(lengths)) > 1 and self.allows_params(space.study_point):
            evaluation = self.build_evaluation_stage(space.study_point, "search")
            self.full_epochs = self._get_length(evaluation).total_epochs
        budget_epochs = (settings.budget or math.inf) * self.full_epochs + 1e-9
        self.scheduler = PromotionScheduler(
            self.trials, self.schedule, space.study_point, budget_epochs, min(lengths)
        )

    def _get_length(self, evaluation: Stage) -> TrialLength:
        epochs = [stage.epochs for stage in self.select_unshared_trainings(evaluation)]
        return TrialLength(sum(epochs[:1]), max(1, sum(epochs)))

    def check_feasible(self) -> None:
        if self._factory.create_trial([]) is None:
            raise BadInput("no point of the space satisfies search.constraints")

    def start_next_trial(self) -> Trial | None:
        """Mark the next trial to train as running, and return it. None if there is no work now."""

        def create_trial() -> Trial | None:
            if (trial := self._factory.create_trial(self.trials)) is None:
                self._mark_exhausted()
            return trial

        may_create = self._allowed_trial_count > 0
        return self.scheduler.start_next_trial(
            create_trial if may_create else None, self.is_out_of_time
        )

    def list_trainings(self, trial: Trial) -> tuple[Stage, ...]:
        return self.select_unshared_trainings(self.get_evaluation_stage(trial))

    def select_unshared_trainings(self, evaluation: Stage) -> tuple[Stage, ...]:
        return evaluation.upstream[len(self.shared_stages) :]

    def record_epoch(self, trial: Trial, epoch: int, metrics: Mapping[str, float]) -> None:
        """Add the validation `metrics` of an epoch of the monitored training to `trial`."""
        score = sum(metrics[name] * weight for name, weight in self._pruning_weights.items())
        trial.curve[epoch - 1 :] = [score]
        values = (metrics.get(name, math.nan) for name in self.objective.metrics)
        if len(self.objective.sums) > 1 and all(map(math.isfinite, values)):
            trial.epoch_objectives[str(epoch)] = self.objective.compute_values(metrics)

    @cached_property
    def _pruning_weights(self) -> dict[str, float]:
        monitored = [stage.spec["settings"] for stage in self.first_trial_trainings]
        return self.objective.get_pruning_weights(
            {settings["train"]["monitor"] for settings in monitored},
            losses_differ=any(s.get("loss") != monitored[0].get("loss") for s in monitored),
        )

    def get_evaluation_stage(self, trial: Trial) -> Stage:
        if trial.number not in self._evaluations:
            self._evaluations[trial.number] = self.build_evaluation_stage(
                trial.params, self.get_label(trial)
            )
        return self._evaluations[trial.number]

    def build_evaluation_stage(self, params: FlatConfig, label: str) -> Stage:
        """Return the evaluation stage of a trial with `params`. Its trainings are its upstream."""
        config = self.base.apply_overrides(params)
        return self.builder.build_validation_stage(
            config, self.list_points(params), self.objective.metrics, self.settings.seed, label
        )

    def list_points(self, params: FlatConfig) -> list[FlatConfig]:
        inner = self.space.filter_keys(
            lambda key: key not in self.sampled_space.keys, self.base.apply_overrides(params)
        )
        points = inner.build_grid(self.settings.post_hoc_points)
        is_study_trial = params == self.sampled_space.study_point
        if is_study_trial and inner.study_point not in points:
            points.append(inner.study_point)
        return points

    def list_arm_points(self, config: Configuration, changes: FlatConfig) -> list[FlatConfig]:
        """Return the post-hoc configurations of an arm, over the keys that are not in `changes`."""
        space = self.space.filter_keys(
            lambda key: config.is_post_hoc(key) and key not in changes, config
        )
        points = space.build_grid(self.settings.post_hoc_points)
        best_params = best.params if (best := self.best_trial) else {}
        if best and best is self.study_trial:
            best_params = best_params | best.post_hoc
        best_point = {key: best_params[key] for key in space.keys if key in best_params}
        return [*points, best_point] if best_point and best_point not in points else points

    def get_key(self, trial: Trial) -> str:
        """Return the identifier of `trial` in the study state and in MLflow."""
        return f"{self.id}/{trial.number}"

    def get_label(self, trial: Trial) -> str:
        return f"{self.name} trial {trial.number}".removeprefix("search ")

    def allows_params(self, params: FlatConfig) -> bool:
        """Return whether `params` are valid together and satisfy the constraints."""
        try:
            self.base.recipe.check_settings(self.base.apply_overrides(params).settings)
            values = self.build_evaluation_stage(params, "search").values
            if not self.settings.constraints:
                return True
            cost = get_model_cost(
                self.builder, Configuration(self.base.recipe_name, values)
            )._asdict()
        except BadInput:
            return False
        return all(cost[name] <= limit for name, limit in self.settings.constraints.items())

    @cached_property
    def shared_stages(self) -> tuple[Stage, ...]:
        """The trainings that no searched key affects."""
        chains = [stage.upstream for stage in self._boundary_stages]
        if all(map(self.base.is_post_hoc, self.sampled_space.keys)):
            return max(chains, key=len)
        return find_common_prefix(chains)

    @property
    def first_trial_trainings(self) -> list[Stage]:
        """The first unshared training of each boundary configuration; pruning monitors it."""
        chains = map(self.select_unshared_trainings, self._boundary_stages)
        return [chain[0] for chain in chains if chain]

    @property
    def uses_pruning(self) -> bool:
        return bool(self.settings.early_stopping and self.first_trial_trainings)

    @property
    def is_exhausted(self) -> bool:
        return self._is_marked_exhausted and len(self.trials) < self.settings.trial_limit

    @property
    def is_out_of_time(self) -> bool:
        """Whether `search.hours` has elapsed. At least one trial always runs."""
        hours = self.settings.hours or math.inf
        is_incomplete = 0 < len(self.trials) < self.settings.trial_limit
        return is_incomplete and self.elapsed_seconds >= 3600 * hours

    @property
    def spent_budget(self) -> float:
        """The epochs that the trials have used, in full trainings."""
        return self.scheduler.committed_epochs / self.full_epochs

    @property
    def _allowed_trial_count(self) -> int:
        """The number of new trials that the limits besides `search.budget` allow."""
        if self.is_exhausted or self.is_out_of_time:
            return 0
        return self.settings.trial_limit - len(self.trials)

    @property
    def remaining_count(self) -> int:
        """The number of trials that are unfinished or not yet sampled; at most, with a budget."""
        new_count = int(min(self._allowed_trial_count, self.scheduler.affordable_trial_count))
        return new_count + sum(not trial.is_finished for trial in self.trials)

    @property
    def max_trial_count(self) -> int:
        """The number of trials that `search.trials` and `search.budget` allow."""
        affordable_count = len(self.trials) + self.scheduler.affordable_trial_count
        return int(min(self.settings.trial_limit, affordable_count))

    @property
    def remaining_trainings(self) -> float:
        """An upper bound on the work left, in full trainings."""
        running_count = sum(trial.state == "running" for trial in self.trials)
        budget_left = (self.settings.budget or math.inf) - self.spent_budget + running_count
        return max(0, min(self.runnable_count, self.sampled_space.size, budget_left))

    @property
    def runnable_count(self) -> int:
        """`remaining_count`, or 0 once only trials that failed in this process remain."""
        return 0 if self.is_attempted else self.remaining_count

    @property
    def remaining_epochs(self) -> Counter[str]:
        count = self.remaining_trainings
        stages = self.select_unshared_trainings(self._boundary_stages[0])
        return Counter({stage.kind: round(count * stage.epochs) for stage in stages})

    @property
    def best_trial(self) -> Trial | None:
        complete = [trial for trial in self.trials if trial.state == "complete"]
        return max(complete, key=lambda trial: trial.objectives[0], default=None)

    @property
    def study_trial(self) -> Trial | None:
        """The trial with the study's own values, or the nearest ones in the space."""
        point = self.sampled_space.study_point
        return next((trial for trial in self.trials if trial.params == point), None)

    def finalize_trial(self, trial: Trial) -> None:
        """Set the final state and the objectives of `trial`, which was not pruned."""
        stage, store = self.get_evaluation_stage(trial), self.builder.store
        reason = store.find_divergence(stage)
        if trial.epoch_count is None and (reason or store.is_done(stage)):
            histories = map(store.read_history, self.list_trainings(trial))
            trial.epoch_count = max(1, sum(map(len, histories)) + bool(reason))
        if reason:
            trial.state, trial.error = "diverged", reason
        elif result := store.read_result(stage):
            best = self.objective.select_best_point([result["means"]])
            objectives = self.objective.compute_values(result["means"][best])
            if all(map(math.isfinite, objectives)):
                trial.state, trial.objectives, trial.prunable = "complete", objectives, False
                trial.post_hoc = self.list_points(trial.params)[best]
            else:
                trial.state, trial.error = "failed", "no validation clip could be scored"
        else:
            trial.state, trial.error = (
                "failed",
                store.find_error(stage) or "its Tune trial was lost",
            )

    def _build_identity(self) -> object:
        """Return the input of the search id.

        It omits the trial count, so a search can be extended.
        """
        chain = max((stage.upstream for stage in self._boundary_stages), key=len)
        unconditional_keys = {d.key for d in self.space.dimensions if not d.when}
        fixed = {
            key: value
            for key, value in self.builder.resolve_start(self.base).values.items()
            if key not in unconditional_keys and not key.startswith(("data.", "evaluate."))
        }
        last = chain[-1]
        return {
            "inputs": [stage.spec | {"settings": None} for stage in chain],
            "fixed": self.builder.select_hashed_values(
                Configuration(last.recipe, last.values), fixed
            ),
            "reference": self.base.evaluate.reference,
            "space": [vars(dimension) for dimension in self.space.dimensions],
            **self.settings.model_dump(include={"objective", "early_stopping", "constraints"}),
        }

    def save_trial(self, trial: Trial) -> None:
        self.builder.study_store.write_trial(self.id, trial)

    def save_carried_trials(self) -> None:
        """Store the trials from before an edit to the space as this search's own."""
        for trial in self._unsaved_trials:
            self.save_trial(trial)
        self._unsaved_trials = []
        record_search(self)

    def _mark_exhausted(self) -> None:
        self._is_marked_exhausted = True
        self.builder.study_store.write_shared_state(f"searches/{self.id}/exhausted", True)

    def add_elapsed_time(self, seconds: float) -> None:
        self.elapsed_seconds += seconds
        self.builder.study_store.write_shared_state(
            f"searches/{self.id}/seconds", self.elapsed_seconds
        )
