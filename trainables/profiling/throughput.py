"""Times a few steps and validation clips, to estimate the duration of a training."""

import io
import math
import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ...models.constants import SAMPLES_PER_FRAME
from ..common.distributed import DistributedContext
from ..data.datasets import EvaluationDataset
from ..data.indexing.index import DataIndex
from ..data.settings import DataSettings, Split
from ..data.simulation.mixer import DECODE_CACHE_BYTES
from ..evaluation.validator import validate_task
from ..media.decoding import MOUTH_PIXELS
from ..metrics.metric_models import MetricModelSettings
from ..recipe import Training
from ..settings import TrainSettings
from ..training.trainer import Trainer

SAMPLE_MIXTURE_COUNTS = {"validation_mixtures": 4, "test_mixtures": 4}

_WARM_UP_STEPS = 2
_MAX_STEPS = 12
_MIN_TIMED_SECONDS = 0.6  # of steps after the warm-up
_MAX_REPEAT_SECONDS = 5


class ThroughputProfile(NamedTuple):
    """The measured speed and file sizes of a training on one worker."""

    start_seconds: float  # the first step's extra time, such as compilation
    clip_seconds: float  # the step time per clip
    validation_seconds: float
    checkpoint_bytes: int
    weights_bytes: int


class _StopProfiling(Exception):
    pass


def measure_throughput(
    training: Training,
    upstream: nn.Module | None,
    index: DataIndex,
    data: DataSettings,
    metric_settings: MetricModelSettings,
    dist_context: DistributedContext,
    clips: int,
    seed: int,
) -> ThroughputProfile:
    """Time steps with a batch of `clips`. A new `seed` selects clips that are not yet decoded."""
    train = training.settings.train
    # Keep the real training's total clip count, which decides whether it is compiled.
    steps = math.ceil(count_clips_per_epoch(train, index) / clips)
    changes = {"batch_size": clips, "steps_per_epoch": max(steps, _MAX_STEPS)}
    settings = training.settings.model_copy(update={"train": train.model_copy(update=changes)})
    sample = data.model_copy(update=SAMPLE_MIXTURE_COUNTS)
    trainer = Trainer(
        training._replace(settings=settings), upstream, index, sample, seed, dist_context
    )
    first = median = 0.0
    if train.epochs:
        if _fits_decode_cache(index):
            for number in range(_MAX_STEPS * clips):
                trainer.mixtures[number]
        first, median = _time_steps(trainer)
    without_loaders = replace(dist_context, loader_processes=0)  # their start-up would dominate
    seconds = time_after_warmup(
        lambda: validate_task(trainer.task, trainer.validation, without_loaders, metric_settings)
    )
    trainer.best_weights = {k: v.clone() for k, v in trainer.task.model.state_dict().items()}
    return ThroughputProfile(
        max(0.0, first - median),
        median / clips,
        seconds * compute_extrapolation_factor(index, data, "validation"),
        _measure_serialized_bytes(trainer.state_dict()),
        _measure_serialized_bytes(trainer.best_weights),
    )


def count_clips_per_epoch(train: TrainSettings, index: DataIndex) -> int:
    return (
        train.steps_per_epoch * train.batch_size if train.steps_per_epoch else index.training_clips
    )


def time_after_warmup(action: Callable[[], object]) -> float:
    """Return the seconds of `action`. A fast one is timed again, without imports and decoding."""

    def time_once() -> float:
        started = perf_counter()
        action()
        return perf_counter() - started

    first = time_once()
    return time_once() if first < _MAX_REPEAT_SECONDS else first


def compute_extrapolation_factor(index: DataIndex, data: DataSettings, split: Split) -> float:
    """Return the ratio of the audio length of `split` to that of the timed sample."""
    sample = EvaluationDataset(index, data.model_copy(update=SAMPLE_MIXTURE_COUNTS), split)
    return EvaluationDataset(index, data, split).total_length / sample.total_length


def _time_steps(trainer: Trainer) -> tuple[float, float]:
    """Return the seconds of the first step, and the median after the warm-up."""
    timestamps = [perf_counter()]

    def record_step(fraction: float) -> None:
        torch.get_device_module(trainer.dist_context.device).synchronize()
        timestamps.append(perf_counter())
        timed = timestamps[_WARM_UP_STEPS:]
        if len(timestamps) > _MAX_STEPS or (timed and timed[-1] - timed[0] > _MIN_TIMED_SECONDS):
            raise _StopProfiling

    with suppress(_StopProfiling):
        trainer.run_epoch(record_step)
    seconds = np.diff(timestamps).tolist()
    return seconds[0], statistics.median(seconds[_WARM_UP_STEPS:])


def _fits_decode_cache(index: DataIndex) -> bool:
    """Return whether all training clips fit in a worker's decode cache."""
    train = index.splits["train"]
    frames = sum(clip.frames for clip in train.clips + train.sources)
    frame_bytes = 4 * index.lip_features if index.lip_features else MOUTH_PIXELS**2
    return frames * (frame_bytes + 4 * SAMPLES_PER_FRAME) <= DECODE_CACHE_BYTES


def _measure_serialized_bytes(state: dict[str, Any]) -> int:
    content = io.BytesIO()
    torch.save(state, content)
    return content.getbuffer().nbytes
