"""Selects the micro-batch size and activation checkpointing that fit a step into memory."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ...models.compilation import set_activation_checkpointing
from ..common.distributed import DistributedContext
from ..data.batch import Batch
from ..settings import TrainSettings

# The rest is for weights, optimizer state, temporaries of the backward pass and fragmentation.
GPU_MEMORY_FRACTION = 0.6
# A CPU's memory is shared with other workers, and larger micro-batches are no faster there.
_CPU_BUDGET_BYTES = 3 * 10**9


def get_activation_budget(dist_context: DistributedContext) -> float:
    if dist_context.device.type == "cuda":
        return GPU_MEMORY_FRACTION * dist_context.gpu_memory_bytes
    return _CPU_BUDGET_BYTES


def select_micro_batch_size(
    task: nn.Module, batch: Batch, settings: TrainSettings, budget: float
) -> int:
    """Set activation checkpointing on `task`, and return the micro-batch size for `budget` bytes.

    Checkpointing costs a third more time, so it is used only if a smaller micro-batch is not
    enough.
    """
    clips, max_clips, recompute = len(batch.mixture), settings.micro_batch, settings.recompute
    if max_clips is None or recompute is None:
        set_activation_checkpointing(task, False)
        fitting_clips = _count_fitting_clips(
            task, split_batch(batch, max_clips or clips)[0], budget
        )
        max_clips = max_clips or max(1, fitting_clips)
        recompute = min(max_clips, clips) > fitting_clips if recompute is None else recompute
    set_activation_checkpointing(task, recompute)
    return math.ceil(clips / math.ceil(clips / max_clips))


def _count_fitting_clips(task: nn.Module, batch: Batch, budget: float) -> int:
    """Return how many clips fit in `budget`. Two are measured first: a batch of one recompiles."""
    for clips in range(min(2, len(batch.mixture)), 0, -1):
        if (saved := measure_saved_bytes(task, split_batch(batch, clips)[0], budget)) <= budget:
            return int(clips * budget // max(1, saved))
    return 0


def split_batch(batch: Batch, clips: int) -> list[Batch]:
    return [Batch(*parts) for parts in zip(*(tensor.split(clips) for tensor in batch), strict=True)]


def measure_saved_bytes(task: nn.Module, batch: Batch, limit: float = math.inf) -> int:
    """Return the bytes of activations that a forward pass saves. Saving stops above `limit`."""
    seen = {id(storage): storage for storage in map(Tensor.untyped_storage, task.parameters())}
    total = 0

    def count_tensor(tensor: Tensor) -> Tensor | None:
        nonlocal total
        if total > limit:
            return None
        storage = tensor.untyped_storage()
        if id(storage) not in seen:
            seen[id(storage)] = storage
            total += storage.nbytes()
        return tensor.detach()

    with (
        preserve_rng_and_buffers(task, batch.mixture.device),
        saved_tensors_hooks(count_tensor, lambda t: t),
    ):
        task(batch)
    return total


@contextmanager
def preserve_rng_and_buffers(task: nn.Module, device: torch.device) -> Iterator[None]:
    """Restore the Python, NumPy and torch RNG states and the buffers of `task` on exit.

    A profiling pass then does not affect training, so a resumed run equals an uninterrupted one.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    buffers = [buffer.clone() for buffer in task.buffers()]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for buffer, original in zip(task.buffers(), buffers, strict=True):
            buffer.detach().copy_(original)
