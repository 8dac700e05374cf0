"""Builds the scorer of each target in an evaluation dataset."""

import functools
from typing import Any

import numpy as np
import torch

from ..common.distributed import DistributedContext
from ..data.datasets import EvaluationDataset
from .base import Enrolment, Target
from .metric_models import MetricModelContext, MetricModelSettings
from .registry import Scorer


class ScorerFactory:
    """Creates scorers, caching each scene's metadata and each speaker's enrolment."""

    def __init__(
        self,
        mixtures: EvaluationDataset,
        settings: MetricModelSettings | None,
        dist_context: DistributedContext,
    ) -> None:
        self.describe_scene = functools.cache(mixtures.describe_scene)
        self._get_enrolment = functools.cache(
            lambda speaker: Enrolment(functools.partial(mixtures.iter_enrolment_clips, speaker))
        )
        threads = torch.get_num_threads()
        self._metric_models = MetricModelContext(
            settings or MetricModelSettings(), threads, str(dist_context.device)
        )

    def create_scorer(
        self, index: int, target: int, reference: np.ndarray, mixture: np.ndarray
    ) -> Scorer:
        scene = self.describe_scene(index)
        speaker = scene["speakers"][target]
        target_data = Target(
            text=scene["texts"][target] or None,
            enrolment=self._get_enrolment(speaker) if speaker else None,
            metric_models=self._metric_models,
        )
        return Scorer(reference if scene["referenced"] else None, mixture, target_data)

    def get_clip_metadata(self, index: int, target: int) -> dict[str, Any]:
        """Return the metadata columns that accompany a clip's scores."""
        scene = self.describe_scene(index)
        return {
            "scene": scene["name"],
            "referenced": scene["referenced"],
            "speaker": scene["speakers"][target],
            "talkers": scene["talkers"],
            "ratio_db": scene["ratio_db"][target],
        }
