"""Chooses the resource allocation for a study's plan."""

from collections import Counter

from ...trainables.metrics.cer import CER
from ...trainables.metrics.registry import BUILT_IN_METRICS
from ..cluster.resources import (
    Cluster,
    ResourceAllocation,
    allocate_resources,
    apply_gpu_sharing,
)
from ..planning.study_plan import StudyPlan
from ..stages.config import Configuration
from ..stages.model_cost import get_model_cost

# Below this, the host's work between steps takes longer than the GPU's.
_MAX_MACS_PER_STEP_TO_SHARE = 2e10


def plan_resources(plan: StudyPlan, cluster: Cluster) -> ResourceAllocation:
    """Allocate worker groups on `cluster` for the trainings of `plan`."""
    builder, stages = (
        plan.builder,
        plan.provisional.search_independent_stages + plan.provisional.placeholder_stages,
    )
    max_stage_count = max(Counter(stage.kind for stage in stages).values())
    trial_count = plan.search.max_trial_count if plan.search else 0
    resources, training_count = builder.study.resources, max(max_stage_count, trial_count)
    shared = apply_gpu_sharing(resources, cluster, training_count)
    if shared != resources and _has_only_small_models(plan):
        resources = shared
    return allocate_resources(resources, cluster, builder.batch_sizes, training_count)


def _has_only_small_models(plan: StudyPlan) -> bool:
    """Return whether a GPU can be shared. CER and user-defined metrics may need its memory."""

    def is_small(config: Configuration) -> bool:
        train_settings = [training.settings.train for training in config.trainings]
        seconds = max(train.batch_size for train in train_settings) * config.data.segment_seconds
        return seconds * get_model_cost(plan.builder, config).macs < _MAX_MACS_PER_STEP_TO_SHARE

    if any(
        name == CER.name or name not in BUILT_IN_METRICS
        for name in plan.builder.base.evaluate.metrics
    ):
        return False
    return all(is_small(config) for arms in plan.provisional.arms.values() for _, config in arms)
