"""Estimates a study's remaining time and disk use, by running small parts of its stages."""

import heapq
import math
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

import torch

from ...search_spaces.dotted_keys import flatten_config
from ...search_spaces.errors import BadInput
from ...trainables.common.distributed import DistributedContext
from ...trainables.profiling import throughput
from ...trainables.recipe import build_chain
from ..cluster.resources import ResourceAllocation
from ..execution.scoring import run_evaluation, run_untrained_evaluation
from ..planning.study_plan import Estimate, StudyPlan
from ..planning.variant import Variant
from ..search.state import SearchState
from ..stages.builder import StageBuilder, select_longest_chain_config
from ..stages.config import Configuration
from ..stages.data_indexes import IndexedData
from ..stages.model_cost import get_model_cost, limit_threads
from ..storage.hashing import hash_json
from ..storage.stage_store import CHECKPOINT, Stage

# After this time, further models are scaled by MACs from a profiled one.
_PROFILING_BUDGET_SECONDS = 30
# On a CPU, the time per clip no longer falls above this step size.
_MAX_MACS_PER_STEP = 3e10
_BYTES_PER_SCORE_ROW = 100
_LENGTH_KEYS = "train.epochs", "train.steps_per_epoch", "train.warmup_steps"


class StageCost(NamedTuple):
    seconds: float
    checkpoint_bytes: float = 0
    result_bytes: float = 0  # weights or scores


class StageProfiler:
    def __init__(self, builder: StageBuilder, allocation: ResourceAllocation) -> None:
        if allocation.gpus_per_worker and not torch.cuda.is_available():
            raise BadInput(
                "--estimate profiles this machine, which has no GPU; run it on a GPU node"
            )
        self._builder, self._worker_count = builder, allocation.workers
        self._dist_context = DistributedContext()
        if allocation.gpus_per_worker:
            self._dist_context = DistributedContext(
                torch.device("cuda"), loader_processes=allocation.cpus_per_worker - 1
            )
        self._deadline = perf_counter() + _PROFILING_BUDGET_SECONDS
        # (measurement, MACs), by workload and by model.
        self._measurements: dict[Hashable, dict[str, tuple[Any, int]]] = {}
        self.has_scaled = False

    @property
    def start_seconds(self) -> float:
        """The start-up time, which is counted once per model and not per training."""
        measured = (
            profile for models in self._measurements.values() for profile, _ in models.values()
        )
        return sum(
            profile.start_seconds
            for profile in measured
            if isinstance(profile, throughput.ThroughputProfile)
        )

    def estimate_stage(self, stage: Stage, epochs_done: int = 0) -> StageCost:
        config = Configuration(stage.recipe, stage.values)
        index, data = self._builder.indexes.get_data(config, stage.test_set)
        if not stage.is_training:
            spec = stage.spec
            seconds, scale = self._get_measurement(stage, config)
            rows = 2 * sum(index.count_mixtures(data, spec["split"])) * len(spec["points"])
            rows *= 1 + len(spec.get("conditions", []))
            return StageCost(seconds * scale / self._worker_count, 0, rows * _BYTES_PER_SCORE_ROW)
        profile, scale = self._get_measurement(stage, config)
        clips = throughput.count_clips_per_epoch(
            config.trainings[len(stage.upstream)].settings.train, index
        )
        epoch = (
            (clips * profile.clip_seconds + profile.validation_seconds) * scale / self._worker_count
        )
        seconds = (stage.epochs - epochs_done) * epoch
        return StageCost(seconds, profile.checkpoint_bytes, profile.weights_bytes)

    def _get_measurement(self, stage: Stage, config: Configuration) -> tuple[Any, float]:
        """Return a measurement, and the factor that scales its times to the model of `stage`."""
        spec = stage.spec
        if stage.is_training:
            workload = (
                stage.kind,
                hash_json([spec["train"], spec["validation"]]),
                _has_epochs(stage),
            )
        else:
            workload = stage.kind, hash_json(spec | {"points": len(spec["points"])})
        models = self._measurements.setdefault(workload, {})
        model = hash_json(
            [
                _select_timing_settings(dependency)
                for dependency in (*stage.upstream, stage)
                if dependency.is_training
            ]
        )
        if model not in models:
            macs = max(1, get_model_cost(self._builder, config).macs)
            if models and perf_counter() > self._deadline:
                self.has_scaled = True
                profile, measured_macs = min(
                    models.values(), key=lambda entry: abs(entry[1] - macs)
                )
                return profile, macs / measured_macs
            if stage.is_training:
                models[model] = self._profile_training(stage, config, macs, seed=len(models)), macs
            else:
                models[model] = self._profile_scoring(stage, config), macs
        return models[model][0], 1.0

    def _profile_training(
        self, stage: Stage, config: Configuration, macs: int, seed: int
    ) -> throughput.ThroughputProfile:
        *upstream_trainings, training = config.trainings[: len(stage.upstream) + 1]
        clips = training.settings.train.batch_size // self._worker_count
        if self._dist_context.device.type == "cpu":
            max_clips = int(_MAX_MACS_PER_STEP / (macs * config.data.segment_seconds))
            clips = min(clips, max(1, max_clips))
        upstream, index = (
            build_chain(upstream_trainings) if upstream_trainings else None,
            self._builder.get_index(config),
        )
        return throughput.measure_throughput(
            training, upstream, index, config.data, config.evaluate, self._dist_context, clips, seed
        )

    def _profile_scoring(self, stage: Stage, config: Configuration) -> float:
        index, data = self._builder.indexes.get_data(config, stage.test_set)
        sample = IndexedData(index, data.model_copy(update=throughput.SAMPLE_MIXTURE_COUNTS))
        context, cache = (
            DistributedContext(self._dist_context.device),
            self._builder.work_directory.cache,
        )
        if stage.upstream:
            model = build_chain(config.trainings[: len(stage.upstream)]).to(context.device)
            evaluate = partial(run_evaluation, stage, config, model, sample, context)
        else:
            evaluate = partial(
                run_untrained_evaluation, stage, config, None, cache, sample, context
            )
        factor = throughput.compute_extrapolation_factor(index, data, stage.spec["split"])
        return throughput.time_after_warmup(evaluate) * factor


def _has_epochs(stage: Stage) -> bool:
    return stage.spec["settings"]["train"]["epochs"] > 0


def _select_timing_settings(training: Stage) -> dict[str, Any]:
    """Return the settings that affect step time. Of a float, only whether it is zero matters."""
    return {
        key: bool(value) if isinstance(value, float) and "seconds" not in key else value
        for key, value in flatten_config(training.spec["settings"]).items()
        if key not in _LENGTH_KEYS
    }


def estimate_study(plan: StudyPlan, allocation: ResourceAllocation) -> Estimate:
    with limit_threads(allocation.cpus_per_worker):
        return StudyEstimator(plan, allocation).estimate_total()


class StudyEstimator:
    def __init__(self, plan: StudyPlan, allocation: ResourceAllocation) -> None:
        self._plan, self._builder, self._group_count = plan, plan.builder, allocation.groups
        self._profiler = StageProfiler(plan.builder, allocation)
        self._counted_ids: set[str] = set()
        self._bytes, self._may_stop_early = 0.0, False

    def estimate_total(self) -> Estimate:
        plan, seconds = self._plan, 0.0
        for search in filter(lambda search: search.remaining_count, plan.searches):
            seconds += self._estimate_stages(search.shared_stages) + self._estimate_search(
                search, is_new=False
            )
        if plan.search and plan.baseline is None:
            # The arms' searches are only planned once the main search has a best trial.
            for ablation in filter(lambda a: a.retune, self._builder.study.ablations.values()):
                seconds += sum(
                    self._estimate_search(plan.search, is_new=True) for _ in ablation.list_changes()
                )
        durations: list[float] = []
        for variant in plan.variants.values():
            durations += [
                self._estimate_stages(stages) for stages in self._iter_stages_by_seed(variant)
            ]
        for variant in self._iter_placeholder_variants():
            durations += [
                self._estimate_stages(stages, is_placeholder=True)
                for stages in self._iter_stages_by_seed(variant)
            ]
        durations += [
            self._estimate_stages(row.replicate.stages) for row in plan.list_untrained_rows()
        ]
        seconds += _estimate_makespan(durations, self._group_count) + self._profiler.start_seconds
        return Estimate(
            seconds, round(self._bytes), self._may_stop_early, self._profiler.has_scaled
        )

    def _estimate_stages(self, stages: Iterable[Stage], is_placeholder: bool = False) -> float:
        """Return the seconds of the unfinished `stages`.

        A placeholder's stored state is ignored.
        """
        store, seconds = self._builder.store, 0.0
        search_independent_ids = {
            stage.id for stage in self._plan.provisional.search_independent_stages
        }
        for stage in filter(lambda stage: stage.id not in self._counted_ids, stages):
            self._counted_ids.add(stage.id)
            is_known = not is_placeholder or stage.id in search_independent_ids
            if is_known and (store.is_done(stage) or store.find_divergence(stage)):
                continue
            cost = self._profiler.estimate_stage(
                stage, len(store.read_history(stage)) if is_known else 0
            )
            has_checkpoint = is_known and store.has_artifact(stage, CHECKPOINT)
            self._bytes += cost.result_bytes + (0 if has_checkpoint else cost.checkpoint_bytes)
            self._may_stop_early |= _can_stop_early(stage)
            seconds += cost.seconds
        return seconds

    def _estimate_search(self, search: SearchState, is_new: bool) -> float:
        """Return the seconds left of `search`, from its boundary configurations' mean."""
        finished_count = 0 if is_new else sum(trial.is_finished for trial in search.trials)
        requested_count = search.max_trial_count if is_new else search.remaining_count
        count = int(max(0, min(requested_count, search.sampled_space.size - finished_count)))
        boundary_configs = search.sampled_space.list_boundary_configs()
        evaluations = [
            search.build_evaluation_stage(p, "search")
            for p in list(filter(search.allows_params, boundary_configs)) or boundary_configs
        ]
        chains = [
            (*search.select_unshared_trainings(evaluation), evaluation)
            for evaluation in evaluations
        ]
        trials = [[self._profiler.estimate_stage(stage) for stage in chain] for chain in chains]
        seconds = fmean(sum(cost.seconds for cost in trial) for trial in trials)
        if hours := search.settings.hours:
            seconds_left = max(0, 3600 * hours - (0 if is_new else search.elapsed_seconds))
            count = min(count, self._group_count * max(1, math.ceil(seconds_left / seconds)))

        keep = self._builder.study.keep
        # Any trial may be paused, and then keeps its checkpoint until the search ends.
        checkpoint_limit = "all" if search.schedule.rung_count else keep.checkpoints
        for trial in trials:
            checkpoints = sum(cost.checkpoint_bytes for cost in trial)
            # Only the last training's weights are deleted.
            weights = sum(cost.result_bytes for cost in trial[-2:-1])
            others = sum(cost.result_bytes for cost in trial) - weights
            self._bytes += (
                checkpoints * _count_newly_retained(checkpoint_limit, finished_count, count)
                + weights * _count_newly_retained(keep.weights, finished_count, count)
                + others * count
            ) / len(trials)
        self._may_stop_early |= search.uses_pruning or any(map(_can_stop_early, chains[0]))
        trainings = search.settings.max_trainings if is_new else search.remaining_trainings
        return _estimate_makespan([seconds] * min(count, math.ceil(trainings)), self._group_count)

    def _iter_placeholder_variants(self) -> Iterator[Variant]:
        """Yield a variant with the configured settings for each arm that waits for a search."""
        plan, search = self._plan, self._plan.search
        waiting = {name.partition("/")[0] for name, s in plan.retuned.items() if s.remaining_count}
        for table, arms in plan.provisional.arms.items():
            if search and (plan.baseline is None or table in waiting):
                for name, config in arms:
                    is_searched = config.recipe is search.base.recipe
                    points = search.list_arm_points(config, {}) if is_searched else [{}]
                    yield Variant(self._builder, name, config, points, search.objective)

    def _iter_stages_by_seed(self, variant: Variant) -> Iterator[list[Stage]]:
        for replicate in variant.replicates:
            tests = [*replicate.tests.values()] or self._builder.build_test_stages(
                select_longest_chain_config(variant.config, variant.points),
                replicate.seed,
                variant.name,
            )
            yield [*replicate.chain, *filter(None, [replicate.validation]), *tests]


def _can_stop_early(stage: Stage) -> bool:
    return stage.is_training and stage.spec["settings"]["train"]["stop_patience"] is not None


def _count_newly_retained(limit: int | str, finished_count: int, count: int) -> int:
    return min(count, max(0, limit - finished_count)) if isinstance(limit, int) else count


def _estimate_makespan(durations: Iterable[float], group_count: int) -> float:
    """Return the time at which the last job ends, if each goes to the first idle group."""
    end_times = [0.0] * group_count
    for seconds in durations:
        heapq.heapreplace(end_times, end_times[0] + seconds)
    return max(end_times)
