"""The epoch loop."""

import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...models.lips.frozen import drop_frozen_weights, get_frozen_weights
from ..common.distributed import DistributedContext
from ..data.datasets import DynamicMixingDataset, EvaluationDataset
from ..data.indexing.index import DataIndex
from ..data.settings import DataSettings
from ..dataloading.feature_cache import create_training_cache
from ..dataloading.loader import load_batches
from ..evaluation.validator import get_monitor_sign, validate_task
from ..metrics.metric_models import MetricModelSettings
from ..recipe import Training, build_task
from ..settings import TrainSettings
from . import lr_scheduler
from .step_meter import StepMeter, StepRecord
from .train_step import TrainStep

# Reading the loss synchronizes with the device, so it is not done in every step.
_LOSS_CHECK_INTERVAL_STEPS = 20


class TrainingDivergedError(Exception):
    """The loss is not finite. All ranks raise this together."""


class EpochOutputs(NamedTuple):
    step_records: list[StepRecord]
    validation_clip: np.ndarray | None  # the mixture, the target and the estimate, (3, time)


class Trainer:
    """Trains a task one epoch at a time.

    The data and the RNG states depend only on the seed and the step, so resuming is exact.

    Attributes:
        step_records: The logged steps of the current epoch.
    """

    def __init__(
        self,
        training: Training,
        upstream: nn.Module | None,
        index: DataIndex,
        data: DataSettings,
        seed: int,
        dist_context: DistributedContext,
        metric_settings: MetricModelSettings | None = None,
    ) -> None:
        self.settings = training.settings.train
        self.seed, self.dist_context, self._metric_settings = seed, dist_context, metric_settings
        self.mixtures = DynamicMixingDataset(index, data, seed)
        self.validation = EvaluationDataset(index, data, "validation")
        self.steps_per_epoch = count_steps_per_epoch(self.settings, index)
        self.history: list[dict[str, float]] = []
        self.best_weights: dict[str, Tensor] = {}
        # State of the current epoch. It is equal on all ranks, so rank 0 can save it alone.
        self._epoch_steps, self._epoch_seconds = 0, 0.0
        self.step_records: list[StepRecord] = []
        self._loss_sum = torch.zeros((), device=dist_context.device)

        self._seed_generators(seed)
        self.task = build_task(training, upstream).to(dist_context.device)
        self._frozen_weights = {
            name: value.cpu() for name, value in get_frozen_weights(self.task.model).items()
        }
        self._features = create_training_cache(self.task, data, dist_context)
        self.train_step = TrainStep(self.task, dist_context)

    @property
    def is_finished(self) -> bool:
        return lr_scheduler.should_stop(self.settings, self._monitor_values)

    @property
    def best_epoch(self) -> int:
        return lr_scheduler.find_best_epoch(self._monitor_values)

    def run_epoch(
        self,
        on_progress: Callable[[float], None] = lambda fraction: None,
        extra_metrics: Sequence[str] = (),
    ) -> EpochOutputs:
        """Train and validate one epoch, and append its metrics to `history`.

        `on_progress` gets the epoch's completed fraction after each step. It may save a checkpoint
        or raise. `extra_metrics` are computed besides the usual ones.
        """
        self._started_at = time.perf_counter() - self._epoch_seconds
        train_loss = self._train_epoch(on_progress) if self.settings.epochs else math.nan
        self._seed_generators(self.seed, 0, len(self.history))
        clips: list[np.ndarray] = []
        scores = validate_task(
            self.task,
            self.validation,
            self.dist_context,
            self._metric_settings,
            clips.append,
            extra_metrics,
        )
        _check_finite(scores["loss"], "validation loss")
        self.history.append(
            {
                "epoch": len(self.history) + 1,
                "train_loss": train_loss,
                **scores,
                "lr": self.train_step.optimizer.param_groups[0]["lr"],
                "seconds": time.perf_counter() - self._started_at,
            }
        )
        self._epoch_steps, self._epoch_seconds = 0, 0.0
        self._loss_sum.zero_()
        if self.best_epoch == len(self.history):
            model = self.task.model
            weights = drop_frozen_weights(model.state_dict(), model)
            self.best_weights = self._frozen_weights | {
                name: value.to("cpu", copy=True) for name, value in weights.items()
            }
        step_records, self.step_records = self.step_records, []
        return EpochOutputs(step_records, next(iter(clips), None))

    def state_dict(self) -> dict[str, Any]:
        return {
            "task": drop_frozen_weights(self.task.state_dict(), self.task),
            "optimizer": self.train_step.optimizer.state_dict(),
            "scaler": self.train_step.scaler.state_dict(),
            "history": self.history,
            "best_weights": drop_frozen_weights(self.best_weights, self.task.model),
            "step_records": self.step_records,
            "under_way": (self._epoch_steps, self._epoch_seconds, self._loss_sum.item()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.task.load_state_dict(get_frozen_weights(self.task) | state["task"])
        self.train_step.optimizer.load_state_dict(state["optimizer"])
        self.train_step.scaler.load_state_dict(state["scaler"])
        self.history = state["history"]
        self.best_weights = self._frozen_weights | state["best_weights"]
        self._epoch_steps, self._epoch_seconds, loss_sum = state.get("under_way", (0, 0.0, 0.0))
        self._loss_sum.fill_(loss_sum)
        self.step_records = state.get("step_records", [])

    @property
    def _monitor_values(self) -> list[float]:
        monitor = self.settings.monitor
        return [get_monitor_sign(monitor) * epoch[monitor] for epoch in self.history]

    def _train_epoch(self, on_progress: Callable[[float], None]) -> float:
        first = len(self.history) * self.steps_per_epoch
        steps = range(first + self._epoch_steps, first + self.steps_per_epoch)
        size, monitor_values = self.settings.batch_size, self._monitor_values
        numbers = [
            self.dist_context.shard_items(range(step * size, (step + 1) * size)) for step in steps
        ]
        total_steps = self.settings.epochs * self.steps_per_epoch
        self.task.train()
        meter = StepMeter(self.dist_context, size, steps.start)
        batches = load_batches(self.mixtures, numbers, self.dist_context, self._features)
        for step, batch in zip(steps, batches, strict=True):
            self._seed_generators(self.seed, step + 1, self.dist_context.rank)
            lr_factor = lr_scheduler.compute_lr_factor(
                self.settings, step, total_steps, monitor_values
            )
            is_logged = (step + 1) % self.settings.log_every_steps == 0
            loss = self.dist_context.all_reduce_mean(
                self.train_step.step(batch, lr_factor, is_logged)
            )
            self._loss_sum += loss
            if is_logged:
                self.step_records.append(meter.measure_step(step + 1, loss, self.train_step))
            self._epoch_steps, self._epoch_seconds = (
                self._epoch_steps + 1,
                time.perf_counter() - self._started_at,
            )
            if self._epoch_steps % _LOSS_CHECK_INTERVAL_STEPS == 0:
                _check_finite(self._loss_sum.item(), "training loss")
            on_progress(self._epoch_steps / self.steps_per_epoch)
            self.dist_context.report_progress()
        self.train_step.release_graphs()
        return _check_finite(self._loss_sum.item(), "training loss") / self.steps_per_epoch

    def _seed_generators(self, *entropy: int) -> None:
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self.dist_context.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def count_steps_per_epoch(settings: TrainSettings, index: DataIndex) -> int:
    return settings.steps_per_epoch or math.ceil(index.training_clips / settings.batch_size)


def _check_finite(value: float, name: str) -> float:
    if not math.isfinite(value):
        raise TrainingDivergedError(f"the {name} became {value}")
    return value
