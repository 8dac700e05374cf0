"""Validates a task after each epoch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..common.distributed import DistributedContext
from ..data.batch import Batch
from ..data.datasets import EvaluationDataset
from ..data.simulation.scene import VISIBLE_SPEAKERS
from ..dataloading.loader import load_evaluation_batches
from ..metrics.metric_models import MetricModelSettings
from ..metrics.pool import MetricPool
from ..metrics.registry import METRICS
from ..metrics.scorer_factory import ScorerFactory
from ..task import Task


def get_monitor_sign(monitor: str) -> int:
    """Return the sign that makes lower values of `monitor` better."""
    return -1 if monitor != "loss" and METRICS[monitor].higher_is_better else 1


@torch.no_grad()
def validate_task(
    task: Task[Any],
    mixtures: EvaluationDataset,
    dist_context: DistributedContext,
    metric_settings: MetricModelSettings | None = None,
    on_first_clip: Callable[[np.ndarray], None] = lambda signals: None,
    extra_metrics: Sequence[str] = (),
) -> dict[str, float]:
    """Return the mean loss, cheap metrics, monitor and `extra_metrics` on `mixtures`, in fp32.

    Scores are against the task's own targets. A scene without a reference counts only for a
    reference-free monitor. `on_first_clip` gets the mixture, the target and the estimate of this
    rank's first clip, (3, time).
    """
    monitor = task.settings.train.monitor
    names = [name for name, metric in METRICS.items() if metric.cheap]
    names += dict.fromkeys(n for n in (monitor, *extra_metrics) if n not in ("loss", *names))
    all_need_references = all("reference" in METRICS[name].needs for name in names)
    scorers = ScorerFactory(mixtures, metric_settings, dist_context)
    pool = MetricPool(
        names,
        dist_context.loader_processes,
        VISIBLE_SPEAKERS * len(mixtures) // dist_context.world_size,
    )
    task.eval()

    def run_task() -> Iterator[tuple[list[int], list[Tensor]]]:
        for group in load_evaluation_batches(mixtures, dist_context, task.model):
            for referenced in (True,) if all_need_references else (True, False):
                numbers, batch = _select_by_reference(*group, scorers, referenced)
                if numbers:
                    yield numbers, [batch.mixture, *task(batch)]

    losses, scores = [], []
    for numbers, (inputs, loss, estimates, targets) in _copy_to_host(
        run_task(), dist_context.device
    ):
        if not scores:
            on_first_clip(np.stack([inputs[0], targets[0, 0], estimates[0, 0]]))
        if scorers.describe_scene(numbers[0])["referenced"]:
            losses += [loss.item()] * len(numbers)
        for item, target in np.ndindex(estimates.shape[:2]):
            dist_context.report_progress()
            scorer = scorers.create_scorer(
                numbers[item], target, targets[item, target], inputs[item]
            )
            scores += pool.score_estimates(scorer, [estimates[item, target]])
    pool.wait_for_results()
    means = np.nanmean(
        dist_context.all_gather_items([list(row.values()) for row in scores]), axis=0
    )
    return {
        "loss": float(np.mean(dist_context.all_gather_items(losses))),
        **dict(zip(names, means.tolist(), strict=True)),
    }


def _copy_to_host(
    outputs: Iterable[tuple[list[int], list[Tensor]]], device: torch.device
) -> Iterator[tuple[list[int], list[np.ndarray]]]:
    """Yield each batch's outputs once the next batch is launched, so that a GPU stays busy."""

    def start_copies() -> Iterator[tuple[list[int], list[Tensor], Any]]:
        for numbers, tensors in outputs:
            copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            event = torch.get_device_module(device).Event()
            event.record()
            yield numbers, copies, event

    for current, _ in pairwise(chain(start_copies(), [None])):
        assert current is not None
        numbers, copies, event = current
        event.synchronize()
        yield numbers, [copy.numpy() for copy in copies]


def _select_by_reference(
    numbers: list[int], batch: Batch, scorers: ScorerFactory, referenced: bool
) -> tuple[list[int], Batch]:
    items = [
        i for i, n in enumerate(numbers) if scorers.describe_scene(n)["referenced"] == referenced
    ]
    if len(items) < len(numbers):
        batch = Batch(*(tensor[items] for tensor in batch))
    return [numbers[item] for item in items], batch
