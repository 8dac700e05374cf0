"""The metrics of single training steps."""

import time
from collections import defaultdict
from contextlib import suppress
from typing import TypedDict

import torch

from ..common.distributed import DistributedContext
from .train_step import TrainStep


class StepRecord(TypedDict):
    """The metrics of one step. The keys are stored in checkpoints and in a stage's `steps/`."""

    step: int  # from 1, over all epochs
    time: float
    values: dict[str, float]


class StepMeter:
    """Builds the records of an epoch's logged steps. All ranks call it together."""

    def __init__(self, dist_context: DistributedContext, batch_size: int, first_step: int) -> None:
        self._dist_context, self._batch_size = dist_context, batch_size
        self._previous_step, self._previous_time = first_step, time.perf_counter()

    def measure_step(self, step: int, loss: torch.Tensor, train_step: TrainStep) -> StepRecord:
        """Return the record of the `step` that has just run. This waits for the device."""
        sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        scalars = [(name, float(value), weight) for name, value, weight in train_step.scalars]
        for name, value, weight in self._dist_context.all_gather_items(scalars):
            sums[name][0] += weight * value
            sums[name][1] += weight
        values = {"loss": loss.item()} | {name: total / n for name, (total, n) in sums.items()}
        now, clip_count = time.perf_counter(), (step - self._previous_step) * self._batch_size
        values["lr"] = float(train_step.optimizer.param_groups[0]["lr"])
        values["clips_per_second"] = clip_count / (now - self._previous_time)
        self._previous_step, self._previous_time = step, now
        values |= _measure_gpu(self._dist_context.device)
        return {"step": step, "time": time.time(), "values": values}


def _measure_gpu(device: torch.device) -> dict[str, float]:
    if device.type != "cuda":
        return {}
    values = {"gpu_memory_gb": torch.cuda.memory_reserved(device) / 1e9}
    with suppress(Exception):  # NVML reports none for a MIG instance, and may be inaccessible
        values["gpu_utilization"] = float(torch.cuda.utilization(device))
    return values
