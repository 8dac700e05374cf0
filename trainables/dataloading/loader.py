"""Builds DataLoaders, and shards batches across workers."""

import copy
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, groupby, islice
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.data import DataLoader

from ...models.constants import SAMPLE_RATE
from ..common.distributed import DistributedContext
from ..data.batch import Batch, collate_examples
from ..data.datasets import EvaluationDataset
from .feature_cache import LipFeatureCache, create_evaluation_cache

_SAMPLES_PER_FIXED_BATCH = 8 * SAMPLE_RATE
_MAX_SAMPLES_PER_GPU_BATCH = 2**22  # bounds the host's memory; larger batches are no faster
_GPU_MEMORY_FRACTION = 0.4  # for the forward pass of one batch

# A loader's processes and their decode caches live as long as its dataset.
_persistent_loaders: WeakKeyDictionary[Any, DataLoader[Batch]] = WeakKeyDictionary()


def load_batches(
    mixtures: Any,
    numbers: Sequence[Sequence[int]],
    dist_context: DistributedContext,
    features: LipFeatureCache | None = None,
) -> Iterator[Batch]:
    """Yield a batch on the worker's device for each group of example indexes in `numbers`.

    A later call with the same `mixtures` invalidates the iterator.
    """
    if not dist_context.loader_processes:
        loader = _create_loader(mixtures, dist_context)
    elif (loader := _persistent_loaders.get(mixtures)) is None:
        # A copy, since the loader would otherwise keep its own weak key alive.
        loader = _persistent_loaders[mixtures] = _create_loader(copy.copy(mixtures), dist_context)
    cast(list[list[int]], loader.batch_sampler)[:] = [list(group) for group in numbers]
    batches = features.replace_lips(loader) if features else loader
    return (batch.to(dist_context.device) for batch in batches)


def load_evaluation_batches(
    mixtures: EvaluationDataset, dist_context: DistributedContext, model: nn.Module | None = None
) -> Iterator[tuple[list[int], Batch]]:
    """Yield this rank's (indexes, batch) pairs of whole clips.

    A batch has clips of one length, since padding would change a global norm. If `model` has a
    frozen front end, its features replace the pixels. On a GPU, the batch size follows the memory
    that the caller used for the previous batch.
    """
    by_length: dict[int, list[int]] = defaultdict(list)
    for number in range(len(mixtures)):
        by_length[mixtures.get_length(number)].append(number)
    groups, on_gpu = [], dist_context.device.type == "cuda"
    for length, numbers in sorted(by_length.items(), reverse=True) if on_gpu else by_length.items():
        size = max(1, _SAMPLES_PER_FIXED_BATCH // length)
        groups += map(list, batched(numbers, size))
    shard = dist_context.shard_items(groups)
    features = None if model is None else create_evaluation_cache(model, dist_context)
    batches = zip(shard, load_batches(mixtures, shard, dist_context, features), strict=True)
    return _merge_by_memory(batches, dist_context) if on_gpu else batches


def _merge_by_memory(
    batches: Iterable[tuple[list[int], Batch]], dist_context: DistributedContext
) -> Iterator[tuple[list[int], Batch]]:
    """Concatenate consecutive batches of equal length, as far as GPU memory allows.

    Lengths must be in descending order, so that the memory per sample is never underestimated.
    """
    device, max_samples = dist_context.device, 0
    for _, equal_length in groupby(batches, lambda item: item[1].mixture.shape[1]):
        for first in equal_length:
            further_count = max(0, max_samples // first[1].mixture.numel() - 1)
            numbers, parts = zip(first, *islice(equal_length, further_count), strict=True)  # noqa: B031
            batch = Batch(*map(torch.cat, zip(*parts, strict=True)))
            torch.cuda.reset_peak_memory_stats(device)
            allocated = torch.cuda.memory_allocated(device)
            yield [number for group in numbers for number in group], batch
            used = max(1, torch.cuda.max_memory_allocated(device) - allocated)
            fitting_samples = (
                _GPU_MEMORY_FRACTION * dist_context.gpu_memory_bytes * batch.mixture.numel() / used
            )
            # A power of two, so that a small change in memory seldom changes the batches.
            max_samples = min(
                _MAX_SAMPLES_PER_GPU_BATCH, int(2 ** math.floor(math.log2(fitting_samples)))
            )


def _create_loader(mixtures: Any, dist_context: DistributedContext) -> DataLoader[Batch]:
    # With the default start method, each process would import torch and unpickle the index.
    forked = dist_context.loader_processes > 0 and sys.platform == "linux"
    return DataLoader(
        mixtures,
        batch_sampler=[],
        collate_fn=collate_examples,
        num_workers=dist_context.loader_processes,
        persistent_workers=dist_context.loader_processes > 0,
        multiprocessing_context="fork" if forked else None,
        pin_memory=dist_context.device.type == "cuda",
        generator=torch.Generator(),  # otherwise the loader consumes the model's RNG stream
    )
